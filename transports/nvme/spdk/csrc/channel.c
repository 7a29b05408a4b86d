/* Runs commands on one queue pair, by polling it. */
#include "spdk_driver.h"

/* A worker spins while completions arrive. After a silence it sleeps, for longer as the silence
 * grows. */
enum { SILENT_SPIN_NS = 1000000, MAX_SILENT_SLEEP_NS = 1000000, SILENT_NS_PER_SLEEP_NS = 32 };

Channel *channel_open(Controller *controller) {
    Channel *channel = calloc(1, sizeof *channel);
    char *memory = spdk_dma_malloc(CHANNEL_DEPTH * COMMAND_BYTES, 4096, NULL);
    if (channel && memory &&
        (channel->qpair = spdk_nvme_ctrlr_alloc_io_qpair(controller->spdk, NULL, 0))) {
        for (size_t i = 0; i < CHANNEL_DEPTH; i++)
            channel->buffers[i].memory = memory + i * COMMAND_BYTES;
        return channel;
    }
    spdk_dma_free(memory);
    free(channel);
    return NULL;
}

static void on_done(void *argument, const struct spdk_nvme_cpl *completion) {
    CommandBuffer *buffer = argument;
    buffer->status = errno_of_nvme(completion->status.sct << 8 | completion->status.sc);
    buffer->is_done = true;
}

/* Send a command through a free buffer. Return 0 or an errno. */
static int submit(Channel *channel, struct spdk_nvme_ns *ns, Opcode opcode, CommandBuffer *buffer,
                  const Command *command) {
    const uint32_t sector = spdk_nvme_ns_get_sector_size(ns);
    buffer->is_done = false;
    if (opcode == WRITE) memcpy(buffer->memory, command->memory, command->bytes);
    int result = opcode == FLUSH
                     ? spdk_nvme_ns_cmd_flush(ns, channel->qpair, on_done, buffer)
                     : (opcode == WRITE ? spdk_nvme_ns_cmd_write : spdk_nvme_ns_cmd_read)(
                           ns, channel->qpair, buffer->memory, command->offset / sector,
                           command->bytes / sector, on_done, buffer, 0);
    if (!result) buffer->command = command;
    return -result;
}

/* Mark the controller as failed, and return its first failure. The queue pair is disconnected,
 * so that none of this channel's commands can still be sent. */
static int fail_controller(Channel *channel, Controller *controller, int status) {
    atomic_compare_exchange_strong(&controller->failure, &(int){0}, status);
    spdk_nvme_ctrlr_disconnect_io_qpair(channel->qpair);
    return controller->failure;
}

int channel_run(Channel *channel, Controller *controller, struct spdk_nvme_ns *ns, Opcode opcode,
                const Command *commands, size_t count) {
    const Command *next = commands, *end = commands + count;
    size_t in_flight = 0;
    int status = 0;
    for (uint64_t last_completion_ns = now_ns();;) {
        for (CommandBuffer *buffer = channel->buffers; buffer < channel->buffers + CHANNEL_DEPTH;
             buffer++) {
            if (buffer->command && buffer->is_done) {
                if (opcode == READ && !buffer->status)
                    memcpy(buffer->command->memory, buffer->memory, buffer->command->bytes);
                if (!status) status = buffer->status;
                buffer->command = NULL;
                in_flight--;
                last_completion_ns = now_ns();
            }
            if (buffer->command || status || next == end) continue;
            int error = submit(channel, ns, opcode, buffer, next);
            if (!error) next++, in_flight++;
            else if (error == ENXIO) return fail_controller(channel, controller, ECONNRESET);
            /* ENOMEM means that the queue is full, so the command is tried again after a
             * completion. */
            else if (error != ENOMEM || !in_flight) status = error;
        }
        if (!in_flight) return status;

        int32_t arrived = spdk_nvme_qpair_process_completions(channel->qpair, 0);
        if (arrived < 0 || controller->failure ||
            spdk_nvme_qpair_get_failure_reason(channel->qpair))
            return fail_controller(channel, controller, ECONNRESET);
        uint64_t silent_ns = arrived ? 0 : now_ns() - last_completion_ns;
        if (silent_ns > controller->timeout_ns)
            return fail_controller(channel, controller, EHOSTDOWN);
        if (silent_ns > SILENT_SPIN_NS)
            sleep_ns(MIN(silent_ns / SILENT_NS_PER_SLEEP_NS, MAX_SILENT_SLEEP_NS));
    }
}
