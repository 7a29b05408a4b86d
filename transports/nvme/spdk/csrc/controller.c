/* Connects to an NVMe controller, keeps its pool of channels, and detaches it. */
#include "spdk_driver.h"

#include <spdk/version.h>

enum { CONNECT_US = 10000000, CONNECT_POLL_NS = 200000, DETACH_POLL_NS = 200000 };
#define FABRIC_DETACH_NS UINT64_C(1000000000)

static int run(const Drive *drive, Ring *ring, bool write, const Command *commands, size_t count) {
    (void)ring;
    return controller_run((Controller *)drive->driver, drive->nsid, write ? WRITE : READ, commands,
                          count);
}

#define SET_UNLESS_EMPTY(field, text) (*(text) ? snprintf(field, sizeof field, "%s", text) : 0)

/* SPDK passes the callback the address of the options. They come first here, so that is the
 * address of the whole attempt. */
typedef struct {
    struct spdk_nvme_ctrlr_opts options;
    struct spdk_nvme_ctrlr *attached;
} Attempt;

static void on_attached(void *attempt, const struct spdk_nvme_transport_id *id,
                        struct spdk_nvme_ctrlr *spdk, const struct spdk_nvme_ctrlr_opts *options) {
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

/* Return whether the attempt ended in time, in success or failure.
 *
 * SPDK itself limits each step on a PCI controller. On a fabric it waits for ever for the first
 * registers, and cannot cancel an attempt. So an attempt that runs out of time is never polled
 * again. Its callback then cannot run, and its memory and its connection stay until the process
 * ends. */
static bool await_attempt(struct spdk_nvme_probe_ctx *probe, bool is_pci, uint64_t timeout_ns) {
    uint64_t until = now_ns() + timeout_ns;
    while (spdk_nvme_probe_poll_async(probe) == -EAGAIN) {
        if (!is_pci && now_ns() > until) return false;
        sleep_ns(CONNECT_POLL_NS);
    }
    return true;
}

int controller_connect(Controller *controller, const Address *address) {
    *controller = (Controller){.driver = {run, NO_RING}, .timeout_ns = address->timeout_s * 1e9};
    pthread_mutex_init(&controller->mutex, NULL);
    pthread_cond_init(&controller->released, NULL);

    struct spdk_nvme_transport_id id = {0};
    if (spdk_nvme_transport_id_parse(&id, address->transport_id)) return EINVAL;
    if (!spdk_nvme_transport_available_by_name(id.trstring)) return EPROTONOSUPPORT;
    Attempt attempt = {0};
    struct spdk_nvme_ctrlr_opts *options = &attempt.options;
    spdk_nvme_ctrlr_get_default_ctrlr_opts(options, sizeof *options);
    /* Keep-alives would need polling while the controller is idle. */
    options->keep_alive_timeout_ms = 0;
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

/* Take an idle channel, or open one. A controller may have fewer queues than there are workers,
 * and then this waits for a channel to be released. The caller holds the mutex. */
static int acquire_channel(Controller *controller, Channel **channel) {
    for (bool may_open = true; !controller->failure; may_open = false) {
        if ((*channel = controller->idle)) controller->idle = (*channel)->next;
        else if (may_open || !controller->in_use) *channel = channel_open(controller);
        if (*channel) return controller->in_use++, 0;
        if (!controller->in_use) controller->failure = ENOTCONN;
        else pthread_cond_wait(&controller->released, &controller->mutex);
    }
    return controller->failure;
}

int controller_run(Controller *controller, uint32_t nsid, Opcode opcode, const Command *commands,
                   size_t count) {
    Channel *channel;
    pthread_mutex_lock(&controller->mutex);
    int status = acquire_channel(controller, &channel);
    pthread_mutex_unlock(&controller->mutex);
    if (status) return status;

    struct spdk_nvme_ns *ns = spdk_nvme_ctrlr_get_ns(controller->spdk, nsid);
    status = ns ? channel_run(channel, controller, ns, opcode, commands, count) : ENODEV;

    pthread_mutex_lock(&controller->mutex);
    channel->next = controller->idle;
    controller->idle = channel;
    controller->in_use--;
    pthread_cond_broadcast(&controller->released);
    pthread_mutex_unlock(&controller->mutex);
    return status;
}

/* A PCI drive is given the whole timeout to shut down, and a controller on a fabric only a
 * moment. */
static void detach(Controller *controller) {
    const bool is_remote = spdk_nvme_ctrlr_is_fabrics(controller->spdk);
    uint64_t until = now_ns() + (is_remote ? FABRIC_DETACH_NS : controller->timeout_ns);
    struct spdk_nvme_detach_ctx *detaching = NULL;
    if (spdk_nvme_detach_async(controller->spdk, &detaching) || !detaching) return;
    while (spdk_nvme_detach_poll_async(detaching) == -EAGAIN) {
        if (now_ns() > until) spdk_nvme_ctrlr_fail(controller->spdk), until = UINT64_MAX;
        sleep_ns(DETACH_POLL_NS);
    }
}

void controller_close(Controller *controller) {
    const int failure = atomic_exchange(&controller->failure, ECONNRESET);
    pthread_mutex_lock(&controller->mutex);
    while (controller->in_use) pthread_cond_wait(&controller->released, &controller->mutex);
    pthread_mutex_unlock(&controller->mutex);
    if (!controller->spdk) return;

    /* A PCI drive that has hung may still write to its channels' memory, so that memory is never
     * freed. */
    const bool may_still_write = failure && !spdk_nvme_ctrlr_is_fabrics(controller->spdk);
    if (failure) spdk_nvme_ctrlr_fail(controller->spdk);
    for (Channel *channel; (channel = controller->idle); free(channel)) {
        controller->idle = channel->next;
        spdk_nvme_ctrlr_free_io_qpair(channel->qpair);
        if (!may_still_write) spdk_dma_free(channel->buffers[0].memory);
    }
    detach(controller);
    controller->spdk = NULL;
}
