/* A stand-in for a libfabric provider that can reach GPU memory. While `present` is set, it calls
 * itself efa, and the real tcp provider carries its bytes on loopback.
 *
 * It is as strict as any network card: a message must lie in memory that was registered for its
 * direction and its device, and bound to its endpoint. Load it before gpuio's libfabric binding,
 * whose calls then come here. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* Tests set these. */
atomic_int standin_present, standin_no_hmem, standin_no_p2p, standin_refuse_gpu_memory,
    standin_refuse_odd_addresses, standin_refuse_to_start, standin_refuse_to_close;
/* Tests read these. */
atomic_int standin_registered, standin_gpu_bytes, standin_last_gpu;

char *standin_device_bytes(const void *address, size_t size);
int cuCtxGetDevice(int *device);

#define REAL(name) ((typeof(name) *)dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name))
/* Points `table` at a copy of itself, which may be changed, and keeps the original in `real`. */
#define OVERRIDE(table, real)                                                                     \
    (real = (table), table = memcpy(malloc(sizeof *real), real, sizeof *real))

static struct fi_info *tcp;
static struct fi_ops_fabric *_Atomic real_fabric;
static struct fi_ops_domain *_Atomic real_domain;
static struct fi_ops_tagged *_Atomic real_tagged;
static struct fi_ops_ep *_Atomic real_options;
static struct fi_ops *_Atomic real_endpoint;

/* Memory */

typedef struct {
    struct fid_mr mr;
    struct iovec range;
    uint64_t access;
    bool on_gpu, is_enabled;
    /* The endpoint's `context` counts the registrations that are bound to it. */
    struct fid *endpoint;
} Registration;

static int bind_memory(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    ((Registration *)fid)->endpoint = endpoint;
    ++*(atomic_int *)endpoint->context;
    return 0;
}

static int enable_memory(struct fid *fid, int command, void *argument) {
    ((Registration *)fid)->is_enabled = command == FI_ENABLE;
    return 0;
}

static int close_memory(struct fid *fid) {
    --*(atomic_int *)((Registration *)fid)->endpoint->context;
    standin_registered--;
    free(fid);
    return 0;
}

static int register_memory(struct fid *domain, const struct fi_mr_attr *attributes, uint64_t flags,
                           struct fid_mr **mr) {
    static struct fi_ops ops = {sizeof ops, close_memory, bind_memory, enable_memory};
    bool on_gpu = standin_device_bytes(attributes->mr_iov->iov_base, attributes->mr_iov->iov_len);
    int current;
    if (attributes->access != FI_SEND && attributes->access != FI_RECV) return -FI_EACCES;
    if (attributes->iface != (on_gpu ? FI_HMEM_CUDA : FI_HMEM_SYSTEM)) return -FI_EINVAL;
    if (on_gpu && (cuCtxGetDevice(&current) || current != attributes->device.cuda))
        return -FI_EINVAL;
    if (on_gpu && standin_refuse_gpu_memory) return -FI_EFAULT;
    if (standin_refuse_odd_addresses && (uintptr_t)attributes->mr_iov->iov_base % 2)
        return -FI_ENOMEM;
    if (on_gpu) standin_last_gpu = current;
    Registration *registration = malloc(sizeof *registration);
    *registration = (Registration){{.fid.ops = &ops, .mem_desc = registration},
                                   *attributes->mr_iov,
                                   attributes->access,
                                   on_gpu};
    *mr = &registration->mr;
    standin_registered++;
    return 0;
}

/* Returns where the bytes really are, or NULL if the registration does not allow this access. */
static void *registered_bytes(struct fid_ep *ep, const char *at, size_t size,
                              Registration *registration, uint64_t access) {
    if (!registration || !registration->is_enabled || registration->endpoint != &ep->fid ||
        registration->access != access)
        return NULL;
    const char *start = registration->range.iov_base;
    if (at < start || at + size > start + registration->range.iov_len) return NULL;
    return registration->on_gpu ? standin_device_bytes(at, size) : (void *)at;
}

/* Endpoints */

static ssize_t send_message(struct fid_ep *ep, const void *at, size_t size, void *descriptor,
                            fi_addr_t peer, uint64_t tag, void *context) {
    void *bytes = registered_bytes(ep, at, size, descriptor, FI_SEND);
    ssize_t status =
        bytes ? real_tagged->send(ep, bytes, size, NULL, peer, tag, context) : -FI_EACCES;
    if (!status && bytes != at) standin_gpu_bytes += size;
    return status;
}

static ssize_t receive_message(struct fid_ep *ep, void *at, size_t size, void *descriptor,
                               fi_addr_t peer, uint64_t tag, uint64_t ignore, void *context) {
    void *bytes = registered_bytes(ep, at, size, descriptor, FI_RECV);
    ssize_t status =
        bytes ? real_tagged->recv(ep, bytes, size, NULL, peer, tag, ignore, context) : -FI_EACCES;
    if (!status && bytes != at) standin_gpu_bytes += size;
    return status;
}

static int set_option(fid_t fid, int level, int name, const void *value, size_t size) {
    return standin_no_p2p ? -FI_EOPNOTSUPP : 0;
}

static int close_endpoint(struct fid *fid) {
    if (standin_refuse_to_close) return -FI_EIO;
    return *(atomic_int *)fid->context ? -FI_EBUSY : real_endpoint->close(fid);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context) {
    if (standin_refuse_to_start) return -FI_ENOSPC;
    int status = real_domain->endpoint(domain, tcp, ep, calloc(1, sizeof(atomic_int)));
    if (status) return status;
    OVERRIDE((*ep)->tagged, real_tagged);
    (*ep)->tagged->send = send_message;
    (*ep)->tagged->recv = receive_message;
    OVERRIDE((*ep)->ops, real_options)->setopt = set_option;
    OVERRIDE((*ep)->fid.ops, real_endpoint)->close = close_endpoint;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    static struct fi_ops_mr memory = {sizeof memory, .regattr = register_memory};
    int status = real_fabric->domain(fabric, tcp, domain, context);
    if (status) return status;
    OVERRIDE((*domain)->ops, real_domain)->endpoint = open_endpoint;
    (*domain)->mr = &memory;
    return 0;
}

/* libfabric's own functions */

static bool is_ours(const struct fi_fabric_attr *fabric) {
    return standin_present && fabric && fabric->prov_name && !strcmp(fabric->prov_name, "efa");
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context) {
    if (!is_ours(attributes)) return REAL(fi_fabric)(attributes, fabric, context);
    int status = REAL(fi_fabric)(tcp->fabric_attr, fabric, context);
    if (!status) OVERRIDE((*fabric)->ops, real_fabric)->domain = open_domain;
    return status;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **found) {
    if (!hints || !is_ours(hints->fabric_attr))
        return REAL(fi_getinfo)(version, node, service, flags, hints, found);
    uint64_t hmem = hints->caps & FI_HMEM;
    int modes = FI_MR_LOCAL | FI_MR_ENDPOINT | (hmem ? FI_MR_HMEM : 0);
    if (modes & ~hints->domain_attr->mr_mode || (hmem && standin_no_hmem)) return -FI_ENODATA;
    if (!tcp) {
        struct fi_info *plain = REAL(fi_dupinfo)(hints);
        plain->caps &= ~FI_HMEM;
        plain->domain_attr->mr_mode = 0;
        strcpy(plain->fabric_attr->prov_name, "tcp");
        int status = REAL(fi_getinfo)(version, "127.0.0.1", NULL, FI_SOURCE, plain, &tcp);
        if (status) return status;
    }
    *found = REAL(fi_dupinfo)(tcp);
    (*found)->caps |= hmem;
    (*found)->domain_attr->mr_mode = modes;
    strcpy((*found)->fabric_attr->prov_name, "efa");
    return 0;
}
