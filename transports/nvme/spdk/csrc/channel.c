#include "shim.h"

enum { SPIN_NS = 1000000, LONGEST_NAP_NS = 1000000, SILENT_NS_PER_NAP_NS = 32 };

Channel *channel_open(Controller *controller) {
    Channel *channel = calloc(1, sizeof *channel);
    char *memory = spdk_dma_malloc(SLOTS * SLOT_BYTES, 4096, NULL);
    if (channel && memory && (channel->queues = spdk_nvme_ctrlr_alloc_io_qpair(controller->spdk, NULL, 0))) {
        for (size_t i = 0; i < SLOTS; i++) channel->slots[i].memory = memory + i * SLOT_BYTES;
        return channel;
    }
    spdk_dma_free(memory);
    free(channel);
    return NULL;
}

static void on_done(void *argument, const struct spdk_nvme_cpl *completion) {
    Slot *slot = argument;
    slot->status = errno_of_nvme(completion->status.sct << 8 | completion->status.sc);
    slot->is_done = true;
}

static int submit(Channel *channel, struct spdk_nvme_ns *ns, Verb verb, Slot *slot, const Command *command) {
    const uint32_t sector = spdk_nvme_ns_get_sector_size(ns);
    slot->is_done = false;
    if (verb == WRITE) memcpy(slot->memory, command->memory, command->bytes);
    int result = verb == FLUSH ? spdk_nvme_ns_cmd_flush(ns, channel->queues, on_done, slot)
                               : (verb == WRITE ? spdk_nvme_ns_cmd_write : spdk_nvme_ns_cmd_read)(
                                     ns, channel->queues, slot->memory, command->offset / sector,
                                     command->bytes / sector, on_done, slot, 0);
    if (!result) slot->command = command;
    return -result;
}

/* No command of this channel may still be sent. */
static int give_up(Channel *channel, Controller *controller, int status) {
    atomic_compare_exchange_strong(&controller->failure, &(int){0}, status);
    spdk_nvme_ctrlr_disconnect_io_qpair(channel->queues);
    return controller->failure;
}

int channel_run(Channel *channel, Controller *controller, struct spdk_nvme_ns *ns, Verb verb,
                const Command *commands, size_t count) {
    const Command *next = commands, *end = commands + count;
    size_t in_flight = 0;
    int status = 0;
    for (uint64_t heard_ns = now_ns();;) {
        for (Slot *slot = channel->slots; slot < channel->slots + SLOTS; slot++) {
            if (slot->command && slot->is_done) {
                if (verb == READ && !slot->status) memcpy(slot->command->memory, slot->memory, slot->command->bytes);
                if (!status) status = slot->status;
                slot->command = NULL;
                in_flight--;
                heard_ns = now_ns();
            }
            if (slot->command || status || next == end) continue;
            int refusal = submit(channel, ns, verb, slot, next);
            if (!refusal) next++, in_flight++;
            else if (refusal == ENXIO) return give_up(channel, controller, ECONNRESET);
            else if (refusal != ENOMEM || !in_flight) status = refusal;
        }
        if (!in_flight) return status;

        int32_t arrived = spdk_nvme_qpair_process_completions(channel->queues, 0);
        if (arrived < 0 || controller->failure || spdk_nvme_qpair_get_failure_reason(channel->queues))
            return give_up(channel, controller, ECONNRESET);
        uint64_t silent_ns = arrived ? 0 : now_ns() - heard_ns;
        if (silent_ns > controller->timeout_ns) return give_up(channel, controller, EHOSTDOWN);
        if (silent_ns > SPIN_NS) nap(MIN(silent_ns / SILENT_NS_PER_NAP_NS, LONGEST_NAP_NS));
    }
}
