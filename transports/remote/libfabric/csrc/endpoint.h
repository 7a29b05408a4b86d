/* A reliable endpoint with one peer, and a thread that drives it.
 *
 *   endpoint.c  opens and closes libfabric's objects, and registers memory
 *   progress.c  the progress thread, which posts messages and reads their completions
 *   module.c    the Python module
 *
 * An endpoint has a domain to itself, so no other peer can name its memory. Any failure ends the
 * whole endpoint. Providers disagree on what becomes of a message that is cancelled or cut off, but
 * they all release its memory when the endpoint is closed.
 *
 * A status is 0 or a negated libfabric error. One thread at a time may call these functions. */
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include "device.h"
#include "completion_queue.h"
#include "threads.h"

enum { HOST = -1 };

typedef struct {
    const char *provider;
    const char *node; /* The IP address to bind, or NULL. */
    int registers;    /* Whether we are willing to register host memory. */
    int for_gpu;
} ProviderQuery;

typedef struct {
    /* The provider owns this field. It comes first, because a completion points to it. */
    struct fi_context2 context;
    struct Batch *batch;
    char *address;
    size_t bytes;
    void *descriptor;
    struct fid_mr *registration; /* Set on the first of a run of adjacent messages. */
} Message;

/* Messages under consecutive tags. The progress thread owns a batch from when it is put in
 * `Endpoint.submitted` until it is put in `Endpoint.completed`. */
typedef struct Batch {
    Completion node;
    struct Batch *next_live, **link_to_live;
    uint64_t number, first_tag;
    bool sending;
    int device; /* The GPU that its memory is on, or HOST. */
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
    int wait_fd; /* It is -1 if the provider can only be polled. */
    bool reaches_gpu;
    uint64_t last_key;
    Batch *live; /* The list of all batches that have not been freed. */

    CompletionQueue submitted, completed;
    pthread_t progress_thread;
    bool has_progress_thread;
    atomic_bool stopping;
    atomic_int failure;
    atomic_ulong completed_messages;
} Endpoint;

/* The device layer, which the module finds as it is imported. */
extern const DeviceApi *device_api;

/* endpoint.c */
int find_providers(const ProviderQuery *query, struct fi_info **found);
int endpoint_open(Endpoint *self, const ProviderQuery *query, const char **step);
int endpoint_connect(Endpoint *self, const void *address, size_t bytes);
/* Return false if the provider may still touch memory. A second call would not help. */
bool endpoint_close(Endpoint *self);

Batch *batch_new(Endpoint *self, size_t count);
bool must_register(const Endpoint *self, int device);
int batch_register(Endpoint *self, Batch *batch, int device);
int batch_unregister(Batch *batch);
void batch_free(Batch *batch);

/* progress.c */
int progress_start(Endpoint *self);
void progress_stop(Endpoint *self);
void progress_stop_all_at_exit(void);
