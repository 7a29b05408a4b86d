/* SPDK as a driver of the native engine. It has no thread: a worker that has commands takes a
 * channel, and polls that until they are done. So nothing polls while there is no work.
 *
 *   environment.c  SPDK's start, which is once for the process
 *   controller.c   connecting, and lending out channels
 *   channel.c      commands on one queue pair
 *   module.c       all that for Python
 *
 * A controller only ever sees a channel's own memory. So when one stops answering, a worker can give
 * up on it, and the application's buffer is free at once. A status is 0 or an errno. */
#pragma once

#define _GNU_SOURCE 1
#include <spdk/nvme.h>

#include "drive.h"
#include "threads.h"

enum { SLOTS = 32, SLOT_BYTES = 128 << 10 };

typedef struct {
    const Command *command; /* or NULL, if it is free */
    char *memory;
    bool is_done;
    int status;
} Slot;

typedef struct Channel {
    struct Channel *next;
    struct spdk_nvme_qpair *queues;
    Slot slots[SLOTS];
} Channel;

typedef struct {
    Driver driver;
    struct spdk_nvme_ctrlr *spdk;
    uint64_t timeout_ns;
    atomic_int failure; /* from then on, no channel is polled or lent */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t returned;
    Channel *idle;
    size_t lent;
} Controller;

typedef enum { READ, WRITE, FLUSH } Verb;

int environment_start(bool has_huge_pages);
/* SPDK's first complaint on this thread since the last call, or "". */
const char *environment_complaint(void);

typedef struct {
    const char *transport_id, *hostnqn, *hostaddr, *hostsvcid; /* the last three may be empty */
    double timeout_s;
} Address;

int controller_connect(Controller *, const Address *);
int controller_run(Controller *, uint32_t nsid, Verb, const Command *, size_t count);
/* Ends the calls that are running with an error, and all later ones. */
void controller_close(Controller *);

Channel *channel_open(Controller *);
int channel_run(Channel *, Controller *, struct spdk_nvme_ns *, Verb, const Command *, size_t count);
