/* A burst of faults on cached pages is more than the server's one thread can hand out. So the
 * server delegates some groups of slots to each of several fault workers. A worker polls its
 * slots and answers them by itself. It gives them back when the burst is over, or at the first
 * fault that is anything but a read of a cached page. */
#define _GNU_SOURCE
#include "fault_server.h"

enum {
    /* A burst is over when a worker has seen no fault for this long. */
    BURST_GAP_NS = 50000,
    /* No worker is woken for this long after a miss, since more misses are likely. */
    BACK_OFF_NS = 10000000,
};

typedef enum { NO_FAULT, ANSWERED, LEFT_TO_SERVER } SlotOutcome;

static SlotOutcome serve_slot(FaultWorker *worker, size_t slot) {
    FaultServer *server = worker->server;
    gpuio_word fault = fault_in_slot(server, slot);
    if (fault == server->last_fault[slot]) return NO_FAULT;
    ssize_t bytes = fault_bytes(server, fault);
    if (server->status || !bytes || fault & GPUIO_WRITE ||
        file_read_without_waiting(&worker->file, server->queue->pages[slot], bytes,
                                  fault_offset(server, fault)) != bytes)
        return LEFT_TO_SERVER;
    worker->read.pages += 1;
    worker->read.bytes += bytes;
    fault_answer(server, slot, server->last_fault[slot] = fault, true);
    return ANSWERED;
}

static void serve_burst(FaultWorker *worker) {
    FaultServer *server = worker->server;
    for (uint64_t busy_ns = now_ns(); !server->closing && !server->status;) {
        bool was_busy = false;
        for (size_t slot = worker->first_slot; slot < worker->end_slot; slot++) {
            SlotOutcome outcome = serve_slot(worker, slot);
            was_busy |= outcome == ANSWERED;
            if (outcome != LEFT_TO_SERVER) continue;
            server->no_workers_until_ns = now_ns() + BACK_OFF_NS;
            return;
        }
        if (was_busy) busy_ns = now_ns();
        else if (now_ns() - busy_ns > BURST_GAP_NS) return;
    }
}

static void *run_worker(void *argument) {
    FaultWorker *worker = argument;
    FaultServer *server = worker->server;
    init_thread("gpuio-burst");
    while (!server->closing) {
        if (sem_wait(&worker->wakeup)) continue;
        serve_burst(worker);
        server->delegated_groups &= ~worker->groups;
    }
    return NULL;
}

/* Start the worker that has this number, out of `count` that share the slots evenly. */
static bool spawn_worker(FaultServer *server, File *file, size_t number, size_t count) {
    FaultWorker *worker = &server->workers[number];
    size_t first = SLOT_GROUPS * number / count, end = SLOT_GROUPS * (number + 1) / count;
    worker->server = server;
    worker->first_slot = first * SLOTS_PER_GROUP, worker->end_slot = end * SLOTS_PER_GROUP;
    worker->groups = UINT64_MAX >> (SLOT_GROUPS - (end - first)) << first;
    if (!file_open_again(&worker->file, file)) return false;
    sem_init(&worker->wakeup, 0, 0);
    if (!start_thread(&worker->thread, run_worker, worker)) return true;
    file_close(&worker->file);
    return false;
}

void fault_workers_wake(FaultServer *server, File *file, size_t count) {
    if (now_ns() < server->no_workers_until_ns) return;
    while (server->worker_count < count && spawn_worker(server, file, server->worker_count, count))
        server->worker_count++;
    if (server->worker_count < count) server->no_workers_until_ns = now_ns() + BACK_OFF_NS;
    for (FaultWorker *worker = server->workers; worker < server->workers + server->worker_count;
         worker++)
        if (!(server->delegated_groups & worker->groups)) {
            server->delegated_groups |= worker->groups;
            sem_post(&worker->wakeup);
        }
}

void fault_workers_join(FaultServer *server) {
    for (size_t i = 0; i < server->worker_count; i++) sem_post(&server->workers[i].wakeup);
    for (size_t i = 0; i < server->worker_count; i++) {
        pthread_join(server->workers[i].thread, NULL);
        file_close(&server->workers[i].file);
    }
}
