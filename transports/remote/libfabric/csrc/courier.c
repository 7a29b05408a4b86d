/* An endpoint's thread. Providers move bytes only while they are called, and the tcp one copies
 * them then, so this must neither wait for the GIL nor hold up another endpoint. */
#define _GNU_SOURCE
#include <poll.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>

#include "endpoint.h"

enum {
    COMPLETIONS_AT_ONCE = 64,
    TICK_NS = 1000000,     /* not all that a message waits for makes the descriptor readable */
    POLL_NS = 20000,       /* for a provider that has no descriptor */
    LINGER_NS = 100000000, /* the peer may still be owed an acknowledgement */
    EXIT_PATIENCE_NS = 1000000000,
};

/* Batches that have messages yet to be posted. */
typedef struct {
    Letter *first, **last;
} Line;

typedef struct {
    Endpoint *endpoint;
    Line receives, sends; /* apart, lest a full queue of the one hold up the other */
    size_t batches;
    uint64_t busy_ns;
} Courier;

const DeviceApi *device_api;

static atomic_bool is_exiting;
static atomic_int at_work;
static pid_t owner;

static void take_in(Courier *self) {
    for (Letter *letter = mailbox_take_all(&self->endpoint->inbox), *next; letter; letter = next) {
        Line *line = ((Batch *)letter)->sending ? &self->sends : &self->receives;
        /* The provider may call CUDA on this thread, which must not break a graph's capture. */
        if (((Batch *)letter)->device != HOST) device_api->enter(((Batch *)letter)->device);
        next = letter->next;
        letter->next = NULL;
        *(line->first ? line->last : &line->first) = letter;
        line->last = &letter->next;
        self->batches++;
    }
}

static int post_next(Endpoint *endpoint, Batch *batch) {
    Message *m = &batch->messages[batch->posted];
    uint64_t tag = batch->first_tag + batch->posted;
    if (batch->sending)
        return fi_tsend(endpoint->ep, m->address, m->bytes, m->descriptor, endpoint->peer, tag, m);
    return fi_trecv(endpoint->ep, m->address, m->bytes, m->descriptor, FI_ADDR_UNSPEC, tag, 0, m);
}

static int post(Endpoint *endpoint, Line *line) {
    while (line->first) {
        Batch *batch = (Batch *)line->first;
        int status = post_next(endpoint, batch);
        if (status) return status == -FI_EAGAIN ? 0 : status;
        if (++batch->posted == batch->count) line->first = line->first->next;
    }
    return 0;
}

static int end_message(Courier *self, const struct fi_cq_msg_entry *completion) {
    Message *message = completion->op_context;
    Batch *batch = message->batch;
    if (!batch->sending && completion->len != message->bytes) return -FI_EMSGSIZE;
    self->endpoint->crossed++;
    if (++batch->ended < batch->count) return 0;
    int status = batch_unregister(batch);
    if (status) return status;
    self->batches--;
    mailbox_post(&self->endpoint->outbox, &batch->letter);
    return 0;
}

/* How many messages have ended, or a status. */
static int collect(Courier *self) {
    struct fi_cq_msg_entry completions[COMPLETIONS_AT_ONCE];
    int count = fi_cq_read(self->endpoint->cq, completions, COMPLETIONS_AT_ONCE);
    if (count == -FI_EAVAIL) {
        struct fi_cq_err_entry error = {0};
        fi_cq_readerr(self->endpoint->cq, &error, 0);
        return error.err ? -abs(error.err) : -FI_EOTHER;
    }
    for (int i = 0, status; i < count; i++)
        if ((status = end_message(self, &completions[i]))) return status;
    return count == -FI_EAGAIN ? 0 : count;
}

/* Positive if there is more to do at once, 0 if it is safe to sleep, or a status. */
static int work(Courier *self) {
    Endpoint *endpoint = self->endpoint;
    if (endpoint->inbox.unread) take_in(self);
    if (self->batches) self->busy_ns = now_ns();
    int status = post(endpoint, &self->receives);
    if (!status) status = post(endpoint, &self->sends);
    if (!status) status = collect(self);
    if (status || endpoint->wait_fd < 0) return status;
    return fi_trywait(endpoint->fabric, &(struct fid *){&endpoint->cq->fid}, 1) == -FI_EAGAIN;
}

static void rest(Courier *self) {
    Endpoint *endpoint = self->endpoint;
    struct pollfd fds[] = {{endpoint->inbox.fd, POLLIN, 0}, {endpoint->wait_fd, POLLIN, 0}};
    struct timespec most = {.tv_nsec = self->batches && endpoint->wait_fd < 0 ? POLL_NS : TICK_NS};
    bool is_idle = !self->batches && now_ns() - self->busy_ns > LINGER_NS;
    if (!endpoint->stopping && ppoll(fds, 2, is_idle ? NULL : &most, NULL) > 0 && fds[0].revents)
        take_in(self);
}

static void *run(void *argument) {
    Endpoint *endpoint = argument;
    Courier self = {.endpoint = endpoint};
    settle_in_thread("gpuio-fabric");
    int status = 0;
    while (status >= 0 && !endpoint->stopping) {
        at_work++;
        status = is_exiting ? -FI_ESHUTDOWN : work(&self);
        at_work--;
        if (!status) rest(&self);
    }
    endpoint->failure = MIN(status, 0);
    eventfd_write(endpoint->outbox.fd, 1);
    return NULL;
}

int courier_start(Endpoint *self) {
    int status = start_thread(&self->courier, run, self);
    self->has_courier = !status;
    return -status;
}

void courier_stop(Endpoint *self) {
    if (!self->has_courier) return;
    self->stopping = true;
    eventfd_write(self->inbox.fd, 1);
    pthread_join(self->courier, NULL);
    self->has_courier = false;
}

static void stop_all(void) {
    is_exiting = true;
    uint64_t until = now_ns() + EXIT_PATIENCE_NS;
    while (getpid() == owner && at_work && now_ns() < until) nap(POLL_NS);
}

/* libfabric's destructor unloads its providers, whoever is inside them. This runs before that. */
void couriers_stop_at_exit(void) {
    owner = getpid();
    atexit(stop_all);
}
