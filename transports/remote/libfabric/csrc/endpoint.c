/* Opens and closes libfabric's objects, and registers memory. */
#define _GNU_SOURCE
#include "endpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_MESSAGE_BYTES = 4 << 20 }; /* This must equal wire.FABRIC_MESSAGE_BYTES. */

/* We need no FI_RMA, because we never hand out a memory key. We need no message ordering, because
 * each message has a tag of its own. */
int find_providers(const ProviderQuery *query, struct fi_info **found) {
    struct fi_info *hints = fi_allocinfo();
    if (!hints) return -FI_ENOMEM;
    hints->caps = FI_TAGGED | (query->for_gpu ? FI_HMEM : 0);
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->ep_attr->max_msg_size = MAX_MESSAGE_BYTES;
    hints->fabric_attr->prov_name = strdup(query->provider);

    struct fi_domain_attr *domain = hints->domain_attr;
    domain->threading = FI_THREAD_SAFE; /* Memory is registered while the thread runs. */
    domain->data_progress = FI_PROGRESS_MANUAL;
    domain->resource_mgmt = FI_RM_ENABLED; /* A message may arrive before its receive. */
    domain->mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_ENDPOINT |
                      (query->registers ? FI_MR_LOCAL : 0) | (query->for_gpu ? FI_MR_HMEM : 0);

    uint32_t version = MIN(fi_version(), FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION));
    int status = fi_getinfo(version, query->node, NULL, query->node ? FI_SOURCE : 0, hints, found);
    fi_freeinfo(hints);
    return status;
}

/* Match the name exactly, because a query for "tcp" also lists the providers layered on it. */
static int choose_provider(Endpoint *self, const ProviderQuery *query) {
    struct fi_info *found, *each;
    int status = find_providers(query, &found);
    if (status) return status;
    for (each = found; each && strcmp(each->fabric_attr->prov_name, query->provider);)
        each = each->next;
    self->info = each ? fi_dupinfo(each) : NULL;
    fi_freeinfo(found);
    return self->info ? 0 : -FI_ENODATA;
}

static int open_queue(Endpoint *self) {
    struct fi_cq_attr attributes = {
        .format = FI_CQ_FORMAT_MSG,
        .wait_obj = FI_WAIT_FD,
        .size = self->info->tx_attr->size + self->info->rx_attr->size,
    };
    if (!fi_cq_open(self->domain, &attributes, &self->cq, NULL)) {
        if (fi_control(&self->cq->fid, FI_GETWAIT, &self->wait_fd)) self->wait_fd = -1;
        return 0;
    }
    self->cq = NULL;
    attributes.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(self->domain, &attributes, &self->cq, NULL);
}

/* EFA claims FI_HMEM even where it would copy through the host, so we require peer-to-peer
 * access. Other providers do not know that option. */
static bool reaches_gpu(Endpoint *self) {
    if (!(self->info->caps & FI_HMEM)) return false;
    int p2p = FI_HMEM_P2P_REQUIRED;
    int status = fi_setopt(&self->ep->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &p2p, sizeof p2p);
    return !status || status == -FI_ENOPROTOOPT;
}

/* A call that fails may leave rubbish in its result, which must not be closed. */
#define STEP(name, call, undo)                                                                    \
    do {                                                                                          \
        int status_ = (call);                                                                     \
        if (status_) return *step = name, (undo), status_;                                        \
    } while (0)

int endpoint_open(Endpoint *self, const ProviderQuery *query, const char **step) {
    *self = (Endpoint){.wait_fd = -1, .submitted.fd = -1, .completed.fd = -1};
    struct fi_av_attr table = {.type = FI_AV_TABLE, .count = 1};
    STEP("eventfd", completion_queue_open(&self->submitted) && completion_queue_open(&self->completed) ? 0 : -errno,
         (void)0);
    STEP("fi_getinfo", choose_provider(self, query), (void)0);
    STEP("fi_fabric", fi_fabric(self->info->fabric_attr, &self->fabric, NULL), self->fabric = NULL);
    STEP("fi_domain", fi_domain(self->fabric, self->info, &self->domain, NULL), self->domain = NULL);
    STEP("fi_av_open", fi_av_open(self->domain, &table, &self->av, NULL), self->av = NULL);
    STEP("fi_cq_open", open_queue(self), self->cq = NULL);
    STEP("fi_endpoint", fi_endpoint(self->domain, self->info, &self->ep, NULL), self->ep = NULL);
    self->reaches_gpu = reaches_gpu(self);
    STEP("fi_ep_bind", fi_ep_bind(self->ep, &self->av->fid, 0), (void)0);
    STEP("fi_ep_bind", fi_ep_bind(self->ep, &self->cq->fid, FI_TRANSMIT | FI_RECV), (void)0);
    STEP("fi_enable", fi_enable(self->ep), (void)0);
    return 0;
}

int endpoint_connect(Endpoint *self, const void *address, size_t bytes) {
    /* fi_av_insert takes no length, so a short address must not be the end of its memory. */
    char padded[2 * FI_NAME_MAX] = {0};
    if (bytes > FI_NAME_MAX || self->has_progress_thread) return -FI_EINVAL;
    memcpy(padded, address, bytes);
    int inserted = fi_av_insert(self->av, padded, 1, &self->peer, 0, NULL);
    if (inserted != 1) return inserted < 0 ? inserted : -FI_EADDRNOTAVAIL;
    return progress_start(self);
}

static bool unregister_all(Endpoint *self) {
    bool all = true;
    for (Batch *batch = self->live; batch; batch = batch->next_live) all &= !batch_unregister(batch);
    return all;
}

/* Memory should stay registered until the endpoint is closed. But under FI_MR_ENDPOINT the close is
 * refused while memory is bound to the endpoint, so then we unregister it and close again. */
static bool release_memory(Endpoint *self) {
    int status = self->ep ? fi_close(&self->ep->fid) : 0;
    bool is_unregistered = unregister_all(self);
    if (status == -FI_EBUSY) status = fi_close(&self->ep->fid);
    return !status && (is_unregistered || unregister_all(self));
}

/* Empty the completion queue before a close. Otherwise RxM handles what is left after it has closed
 * the connection, and may crash. */
static void drop_completions(Endpoint *self) {
    struct fi_cq_msg_entry completion;
    for (ssize_t count = 1; count > 0;)
        if ((count = fi_cq_read(self->cq, &completion, 1)) == -FI_EAVAIL)
            count = fi_cq_readerr(self->cq, &(struct fi_cq_err_entry){0}, 0);
}

bool endpoint_close(Endpoint *self) {
    bool is_connected = self->has_progress_thread;
    progress_stop(self);
    completion_queue_close(&self->submitted);
    completion_queue_close(&self->completed);
    if (is_connected && !self->failure) drop_completions(self);
    if (!release_memory(self)) return false;
    while (self->live) batch_free(self->live);
    if (self->cq) fi_close(&self->cq->fid);
    if (self->av) fi_close(&self->av->fid);
    if (self->domain) fi_close(&self->domain->fid);
    if (self->fabric) fi_close(&self->fabric->fid);
    fi_freeinfo(self->info);
    return true;
}

Batch *batch_new(Endpoint *self, size_t count) {
    Batch *batch = calloc(1, sizeof *batch + count * sizeof(Message));
    if (!batch) return NULL;
    batch->count = count;
    for (size_t i = 0; i < count; i++) batch->messages[i].batch = batch;
    if ((batch->next_live = self->live)) self->live->link_to_live = &batch->next_live;
    *(batch->link_to_live = &self->live) = batch;
    return batch;
}

void batch_free(Batch *batch) {
    if ((*batch->link_to_live = batch->next_live))
        batch->next_live->link_to_live = batch->link_to_live;
    free(batch);
}

/* Register adjacent messages for one direction only. The peer can then read only what is being
 * sent, and write nothing. */
static int register_run(Endpoint *self, Message *first, size_t bytes, int device) {
    struct fi_mr_attr attributes = {
        .mr_iov = &(struct iovec){first->address, bytes},
        .iov_count = 1,
        .access = first->batch->sending ? FI_SEND : FI_RECV,
        .requested_key = ++self->last_key,
        .iface = device == HOST ? FI_HMEM_SYSTEM : FI_HMEM_CUDA,
        .device.cuda = MAX(device, 0),
    };
    struct fid_mr *registration;
    int status = fi_mr_regattr(self->domain, &attributes, 0, &registration);
    if (status) return status;
    first->registration = registration;
    if (!(self->info->domain_attr->mr_mode & FI_MR_ENDPOINT)) return 0;
    status = fi_mr_bind(registration, &self->ep->fid, 0);
    return status ? status : fi_mr_enable(registration);
}

/* GPU memory is registered even if the provider does not require that. A libfabric that was built
 * without CUDA then refuses the memory, instead of treating it as host memory. */
bool must_register(const Endpoint *self, int device) {
    return device != HOST || self->info->domain_attr->mr_mode & FI_MR_LOCAL;
}

int batch_register(Endpoint *self, Batch *batch, int device) {
    if (device != HOST && !self->reaches_gpu) return -FI_EOPNOTSUPP;
    Message *const end = batch->messages + batch->count;
    for (Message *first = batch->messages, *next; first < end; first = next) {
        size_t bytes = 0;
        for (next = first; next < end && next->address == first->address + bytes; next++)
            bytes += next->bytes;
        int status = register_run(self, first, bytes, device);
        if (status) return status;
        for (Message *each = first; each < next; each++)
            each->descriptor = fi_mr_desc(first->registration);
    }
    return 0;
}

int batch_unregister(Batch *batch) {
    for (Message *each = batch->messages; each < batch->messages + batch->count; each++) {
        int status = each->registration ? fi_close(&each->registration->fid) : 0;
        if (status) return status;
        each->registration = NULL;
    }
    return 0;
}
