/* SPDK as a driver of the native engine, whose drive.h has the interface. It has no thread of
 * its own. A worker that has commands acquires a channel, and polls it until they are done. So
 * nothing polls while there is no work.
 *
 *   environment.c  starts SPDK, once for the process
 *   controller.c   connects to a controller, and keeps its pool of channels
 *   channel.c      runs commands on one channel
 *   module.c       the Python module
 *
 * A controller only ever sees a channel's own memory. So when one stops answering, a worker can
 * give up on it, and the application's buffer is free at once. A status is 0 or an errno. */
#pragma once

#define _GNU_SOURCE 1
#include <spdk/nvme.h>

#include "drive.h"
#include "threads.h"

enum { CHANNEL_DEPTH = 32, COMMAND_BYTES = 128 << 10 };

/* The bounce buffer and the state of one command in flight. */
typedef struct {
    const Command *command; /* This is NULL while the buffer is free. */
    char *memory;
    bool is_done;
    int status;
} CommandBuffer;

/* An NVMe queue pair with its buffers. One worker uses it at a time. */
typedef struct Channel {
    struct Channel *next;
    struct spdk_nvme_qpair *qpair;
    CommandBuffer buffers[CHANNEL_DEPTH];
} Channel;

typedef struct {
    /* This must come first, since `run` casts it to the controller. */
    Driver driver;
    struct spdk_nvme_ctrlr *spdk;
    uint64_t timeout_ns;
    atomic_int failure; /* Once this is set, no channel is polled or acquired. */

    pthread_mutex_t mutex; /* This guards the rest. */
    pthread_cond_t released;
    Channel *idle;
    size_t in_use;
} Controller;

typedef enum { READ, WRITE, FLUSH } Opcode;

/* Start SPDK, unless the application has done so. */
int environment_start(bool has_huge_pages);
/* Return the first error that SPDK has logged on this thread since the last call, or "". */
const char *environment_take_error(void);

typedef struct {
    const char *transport_id, *hostnqn, *hostaddr, *hostsvcid; /* The last three may be empty. */
    double timeout_s;
} Address;

int controller_connect(Controller *, const Address *);
/* Run commands on a channel of the controller, and wait for them. Any thread may call this. */
int controller_run(Controller *, uint32_t nsid, Opcode, const Command *, size_t count);
/* Fail the calls that are running and all later ones, and detach the controller. */
void controller_close(Controller *);

/* Return a new channel, or NULL if there is no memory or the controller has no more queues. */
Channel *channel_open(Controller *);
int channel_run(Channel *, Controller *, struct spdk_nvme_ns *, Opcode, const Command *,
                size_t count);
