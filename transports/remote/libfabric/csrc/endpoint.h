/* A reliable endpoint with one peer, and a thread that drives it.
 *
 *   endpoint.c  libfabric's objects, and the registering of memory
 *   courier.c   the thread, which posts messages and sees them end
 *   module.c    the Python face
 *
 * An endpoint has a domain to itself, so no other peer can name its memory. Any failure is the whole
 * endpoint's: providers disagree on what becomes of a message that is cancelled or cut off, while all
 * let go of its memory when the endpoint is closed.
 *
 * A status is 0 or a negated libfabric error. One thread at a time may call these functions. */
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include "device.h"
#include "threads.h"

enum { HOST = -1 };

typedef struct {
    const char *provider;
    const char *node; /* the IP address to bind, or NULL */
    int registers;    /* we are willing to register host memory */
    int for_gpu;
} Query;

typedef struct {
    struct fi_context2 context; /* the provider's to scribble on; first, as completions point here */
    struct Batch *batch;
    char *address;
    size_t bytes;
    void *descriptor;
    struct fid_mr *registration; /* of this message and of those that adjoin it, or NULL */
} Message;

/* Messages under consecutive tags. The courier has it from `inbox` until `outbox`. */
typedef struct Batch {
    Letter letter;
    struct Batch *next_live, **link_to_live;
    uint64_t number, first_tag;
    bool sending;
    int device; /* the GPU that its memory is on, or HOST */
    size_t count, posted, ended;
    Message messages[];
} Batch;

typedef struct {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t peer;
    int wait_fd; /* or -1, where the provider can only be polled */
    bool reaches_gpu;
    uint64_t last_key;
    Batch *live; /* all that have not been freed */

    Mailbox inbox, outbox;
    pthread_t courier;
    bool has_courier;
    atomic_bool stopping;
    atomic_int failure;
    atomic_ulong crossed; /* messages */
} Endpoint;

/* endpoint.c */
int find_providers(const Query *query, struct fi_info **found);
int endpoint_open(Endpoint *self, const Query *query, const char **step);
int endpoint_connect(Endpoint *self, const void *address, size_t bytes);
/* False if the provider may still touch memory. It is of no use to try again. */
bool endpoint_close(Endpoint *self);

Batch *batch_new(Endpoint *self, size_t count);
/* The device layer, which the module finds as it is imported. */
extern const DeviceApi *device_api;

bool must_register(const Endpoint *self, int device);
int batch_register(Endpoint *self, Batch *batch, int device);
int batch_unregister(Batch *batch);
void batch_free(Batch *batch);

/* courier.c */
int courier_start(Endpoint *self);
void courier_stop(Endpoint *self);
void couriers_stop_at_exit(void);
