#include "shim.h"

#include <spdk/version.h>

enum { CONNECT_US = 10000000, CONNECT_NAP_NS = 200000, DETACH_NAP_NS = 200000 };
#define FAREWELL_NS UINT64_C(1000000000)

static int run(const Drive *drive, Ring *ring, bool write, const Command *commands, size_t count) {
    (void)ring;
    return controller_run((Controller *)drive->driver, drive->nsid, write ? WRITE : READ, commands, count);
}

#define SET_UNLESS_EMPTY(field, text) (*(text) ? snprintf(field, sizeof field, "%s", text) : 0)

/* SPDK gives the callback the address of the options, which is that of the whole attempt. */
typedef struct {
    struct spdk_nvme_ctrlr_opts options;
    struct spdk_nvme_ctrlr *attached;
} Attempt;

static void on_attached(void *attempt, const struct spdk_nvme_transport_id *id, struct spdk_nvme_ctrlr *spdk,
                        const struct spdk_nvme_ctrlr_opts *options) {
    (void)id, (void)options;
    ((Attempt *)attempt)->attached = spdk;
}

/* By default SPDK waits for a TCP connection as long as the kernel does, also for each channel's.
 * The setting is the process's, so a limit that the application has chosen is kept. */
static void limit_tcp_connects(void) {
#if SPDK_VERSION >= SPDK_VERSION_NUM(25, 5, 0)
    struct spdk_nvme_transport_opts options = {0};
    spdk_nvme_transport_get_opts(&options, sizeof options);
    if (options.tcp_connect_timeout_ms) return;
    options.tcp_connect_timeout_ms = CONNECT_US / 1000;
    spdk_nvme_transport_set_opts(&options, sizeof options);
#endif
}

/* Returns whether the attempt ended, in success or failure.
 *
 * SPDK limits each step on a PCI controller itself. On a fabric it waits for ever for the first
 * registers, and cannot cancel an attempt. So one that runs out of time is never polled again: its
 * callback cannot run, and its memory and its connection stay until the process ends. */
static bool await_attempt(struct spdk_nvme_probe_ctx *probe, bool is_pci, uint64_t timeout_ns) {
    uint64_t until = now_ns() + timeout_ns;
    while (spdk_nvme_probe_poll_async(probe) == -EAGAIN) {
        if (!is_pci && now_ns() > until) return false;
        nap(CONNECT_NAP_NS);
    }
    return true;
}

int controller_connect(Controller *controller, const Address *address) {
    *controller = (Controller){.driver = {run, NO_RING}, .timeout_ns = address->timeout_s * 1e9};
    pthread_mutex_init(&controller->mutex, NULL);
    pthread_cond_init(&controller->returned, NULL);

    struct spdk_nvme_transport_id id = {0};
    if (spdk_nvme_transport_id_parse(&id, address->transport_id)) return EINVAL;
    if (!spdk_nvme_transport_available_by_name(id.trstring)) return EPROTONOSUPPORT;
    Attempt attempt = {0};
    struct spdk_nvme_ctrlr_opts *options = &attempt.options;
    spdk_nvme_ctrlr_get_default_ctrlr_opts(options, sizeof *options);
    options->keep_alive_timeout_ms = 0; /* which would take polling while idle */
    options->fabrics_connect_timeout_us = MIN(CONNECT_US, controller->timeout_ns / 1000);
    SET_UNLESS_EMPTY(options->hostnqn, address->hostnqn);
    SET_UNLESS_EMPTY(options->src_addr, address->hostaddr);
    SET_UNLESS_EMPTY(options->src_svcid, address->hostsvcid);
    if (id.trtype == SPDK_NVME_TRANSPORT_TCP) limit_tcp_connects();

    const bool is_pci = id.trtype == SPDK_NVME_TRANSPORT_PCIE;
    struct spdk_nvme_probe_ctx *probe = spdk_nvme_connect_async(&id, options, on_attached);
    if (probe && !await_attempt(probe, is_pci, controller->timeout_ns)) return EHOSTDOWN;
    controller->spdk = attempt.attached;
    return controller->spdk ? 0 : is_pci ? ENODEV : ECONNREFUSED;
}

/* A controller may have fewer queues than we have workers, and then they take turns. */
static int borrow(Controller *controller, Channel **channel) {
    for (bool may_open = true; !controller->failure; may_open = false) {
        if ((*channel = controller->idle)) controller->idle = (*channel)->next;
        else if (may_open || !controller->lent) *channel = channel_open(controller);
        if (*channel) return controller->lent++, 0;
        if (!controller->lent) controller->failure = ENOTCONN;
        else pthread_cond_wait(&controller->returned, &controller->mutex);
    }
    return controller->failure;
}

int controller_run(Controller *controller, uint32_t nsid, Verb verb, const Command *commands, size_t count) {
    Channel *channel;
    pthread_mutex_lock(&controller->mutex);
    int status = borrow(controller, &channel);
    pthread_mutex_unlock(&controller->mutex);
    if (status) return status;

    struct spdk_nvme_ns *ns = spdk_nvme_ctrlr_get_ns(controller->spdk, nsid);
    status = ns ? channel_run(channel, controller, ns, verb, commands, count) : ENODEV;

    pthread_mutex_lock(&controller->mutex);
    channel->next = controller->idle;
    controller->idle = channel;
    controller->lent--;
    pthread_cond_broadcast(&controller->returned);
    pthread_mutex_unlock(&controller->mutex);
    return status;
}

/* A drive on the bus is given its time to shut down, and a target just a moment. */
static void detach(Controller *controller) {
    const bool is_remote = spdk_nvme_ctrlr_is_fabrics(controller->spdk);
    uint64_t until = now_ns() + (is_remote ? FAREWELL_NS : controller->timeout_ns);
    struct spdk_nvme_detach_ctx *leaving = NULL;
    if (spdk_nvme_detach_async(controller->spdk, &leaving) || !leaving) return;
    while (spdk_nvme_detach_poll_async(leaving) == -EAGAIN) {
        if (now_ns() > until) spdk_nvme_ctrlr_fail(controller->spdk), until = UINT64_MAX;
        nap(DETACH_NAP_NS);
    }
}

void controller_close(Controller *controller) {
    const int failure = atomic_exchange(&controller->failure, ECONNRESET);
    pthread_mutex_lock(&controller->mutex);
    while (controller->lent) pthread_cond_wait(&controller->returned, &controller->mutex);
    pthread_mutex_unlock(&controller->mutex);
    if (!controller->spdk) return;

    /* A drive that has hung may yet write to its channels' memory, so that is never used again. */
    const bool may_wake = failure && !spdk_nvme_ctrlr_is_fabrics(controller->spdk);
    if (failure) spdk_nvme_ctrlr_fail(controller->spdk);
    for (Channel *channel; (channel = controller->idle); free(channel)) {
        controller->idle = channel->next;
        spdk_nvme_ctrlr_free_io_qpair(channel->queues);
        if (!may_wake) spdk_dma_free(channel->slots[0].memory);
    }
    detach(controller);
    controller->spdk = NULL;
}
