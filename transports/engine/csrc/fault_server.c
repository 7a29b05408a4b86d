/* The fault server's own thread. fault_server.h explains it. */
#define _GNU_SOURCE
#include "fault_server.h"

#include <errno.h>
#include <stdlib.h>

enum {
    FAULTS_PER_JOB = GPUIO_SLOTS / MAX_FAULT_BATCHES,
    /* The thread spins for this long before it begins to sleep. A GPU cannot wake a thread, and
     * a kernel's faults come in bursts. */
    IDLE_SPIN_NS = 2000000,
    MAX_IDLE_SLEEP_NS = 250000,
    IDLE_NS_PER_SLEEP_NS = 256,
};

FaultServer *fault_server_new(struct gpuio_fault_queue *queue, uint64_t offset, uint64_t bytes,
                              bool writable) {
    FaultServer *server = calloc(1, sizeof *server);
    if (!server) return NULL;
    server->queue = queue;
    server->offset = offset;
    server->bytes = bytes;
    server->writable = writable;
    return server;
}

void fault_server_refuse(FaultServer *server, int status) {
    atomic_compare_exchange_strong(&server->status, &(int){0}, status);
}

void fault_batch_complete(FaultBatch *batch, int status) {
    batch->job.status = status, batch->job.eof = -1;
    batch->is_finished = true;
}

static int64_t batch_bytes(const FaultBatch *batch) {
    return batch->piece_count ? batch->ends[batch->piece_count - 1] : 0;
}

/* Answer the faults of every batch that has finished, and return whether there was one. */
static bool answer_finished_batches(FaultServer *server) {
    size_t were_in_flight = server->in_flight;
    for (size_t seen = 0, i = 0; seen < were_in_flight; i++) {
        FaultBatch *batch = &server->batches[i];
        seen += batch->is_in_flight;
        if (!batch->is_in_flight || !batch->is_finished) continue;
        int status = batch->job.status ? batch->job.status : batch->job.eof >= 0 ? ERANGE : 0;
        if (status) fault_server_refuse(server, status);
        else (batch->write ? &server->written : &server->read)->bytes += batch_bytes(batch);
        if (!status && !batch->write) server->read.pages += batch->fault_count;
        for (size_t j = 0; j < batch->fault_count; j++)
            fault_answer(server, batch->slots[j], batch->faults[j], !status);
        batch->is_in_flight = batch->is_finished = false;
        server->in_flight--;
    }
    return server->in_flight < were_in_flight;
}

static void add_piece(FaultBatch *batch, uint64_t offset, char *memory, uint64_t bytes) {
    size_t i = batch->piece_count;
    batch->offsets[i] = offset, batch->addresses[i] = (int64_t)memory;
    batch->ends[i] = batch_bytes(batch) + bytes;
    batch->piece_count++;
}

/* Return the first byte from `at` on whose bit in the mask differs from the bits of `skipped`,
 * which are all 0 or all 1. Return `limit` if there is none. */
static size_t skip_bits(const gpuio_word *mask, size_t at, size_t limit, gpuio_word skipped) {
    for (gpuio_word rest; at < limit; at += 64 - at % 64)
        if ((rest = (mask[at / 64] ^ skipped) >> at % 64))
            return MIN(at + __builtin_ctzll(rest), limit);
    return limit;
}

/* Add a fault to the batch, or return false if the fault is invalid. A write takes only the
 * bytes that were stored, so that other writers of the page lose nothing. */
static bool add_fault(FaultServer *server, FaultBatch *batch, size_t slot, gpuio_word fault) {
    uint64_t offset = fault_offset(server, fault);
    size_t bytes = fault_bytes(server, fault), pieces_before = batch->piece_count;
    if (!bytes || (batch->write && !server->writable)) return false;
    char *page = server->queue->pages[slot];
    const gpuio_word *mask = server->queue->masks[slot];
    if (!batch->write) add_piece(batch, offset, page, bytes);
    for (size_t first, end = 0; batch->write && (first = skip_bits(mask, end, bytes, 0)) < bytes;
         end++) {
        end = skip_bits(mask, first + 1, bytes, ~0ull);
        add_piece(batch, offset + first, page + first, end - first);
    }
    if (batch->piece_count == pieces_before) return false;
    batch->faults[batch->fault_count] = fault;
    batch->slots[batch->fault_count++] = slot;
    return true;
}

/* Fill the batch with new faults, and return whether there were any. The scan resumes where the
 * last one ended, so that no slot is starved. */
static bool collect_faults(FaultServer *server, FaultBatch *batch, size_t max_faults) {
    batch->fault_count = batch->piece_count = 0;
    uint64_t delegated_groups = server->delegated_groups;
    for (size_t step = 0, first = server->next_slot; step < GPUIO_SLOTS; step++) {
        size_t slot = (first + step) % GPUIO_SLOTS;
        if (delegated_groups >> slot / SLOTS_PER_GROUP & 1) continue;
        gpuio_word fault = fault_in_slot(server, slot);
        bool write = fault & GPUIO_WRITE;
        if (fault == server->last_fault[slot] || (batch->fault_count && write != batch->write))
            continue;
        server->last_fault[slot] = fault, server->next_slot = slot + 1, batch->write = write;
        if (server->status || !add_fault(server, batch, slot, fault)) {
            fault_server_refuse(server, EFAULT);
            fault_answer(server, slot, fault, false);
        }
        if (batch->fault_count == max_faults || batch->piece_count > MAX_RUNS_IN_A_PAGE) break;
    }
    return batch->fault_count;
}

FaultBatch *fault_server_next_batch(FaultServer *server, size_t max_in_flight, size_t max_faults) {
    for (uint64_t busy_ns = now_ns();;) {
        if (answer_finished_batches(server) || server->delegated_groups) busy_ns = now_ns();
        if (server->closing && !server->in_flight) return NULL;
        FaultBatch *batch = server->batches;
        while (server->in_flight < max_in_flight && batch->is_in_flight) batch++;
        if (!server->closing && server->in_flight < max_in_flight &&
            collect_faults(server, batch, max_faults)) {
            if (batch->write) server->written.pages += batch->fault_count;
            batch->is_in_flight = true;
            server->in_flight++;
            return batch;
        }
        uint64_t idle_ns = now_ns() - busy_ns;
        if (idle_ns > IDLE_SPIN_NS) sleep_ns(MIN(idle_ns / IDLE_NS_PER_SLEEP_NS, MAX_IDLE_SLEEP_NS));
    }
}

static bool may_be_cached(const FaultBatch *batch, const File *file) {
    return !batch->write && file->local && !is_direct(file);
}

/* Return the file for a batch's job. Threads that read cached pages through one descriptor slow
 * each other down, so each such batch has its own. */
static File *file_for(FaultBatch *batch, File *file) {
    if (!may_be_cached(batch, file)) return file;
    if (!batch->own_file.local) file_open_again(&batch->own_file, file);
    return batch->own_file.fd >= 0 ? &batch->own_file : file;
}

/* Waking a worker takes longer than reading one page from the page cache. */
static bool try_read_inline(FaultServer *server, FaultBatch *batch, File *file) {
    return server->in_flight == 1 && batch->fault_count == 1 && may_be_cached(batch, file) &&
           file_read_cached(file, (void *)batch->addresses[0], batch->ends[0], batch->offsets[0]);
}

void fault_server_run(FaultServer *server, Pool *pool, File *file) {
    init_thread("gpuio-faults");
    /* With two batches for each of the pool's workers, a worker that ends one finds its next. */
    size_t max_in_flight = MIN(2 * pool->bulk_limit, MAX_FAULT_BATCHES);
    for (FaultBatch *batch;
         (batch = fault_server_next_batch(server, max_in_flight, FAULTS_PER_JOB));) {
        if (try_read_inline(server, batch, file)) {
            fault_batch_complete(batch, 0);
            continue;
        }
        batch->job = (Job){
            .file = file_for(batch, file),
            .write = batch->write,
            .urgent = true,
            .socket = -1,
            .offsets = batch->offsets,
            .addresses = batch->addresses,
            .ends = batch->ends,
            .piece_count = batch->piece_count,
            .end = batch_bytes(batch),
            .is_finished = &batch->is_finished,
        };
        int status = pool_submit(pool, &batch->job);
        if (status) fault_batch_complete(batch, status);
        /* A full batch of reads is the sign of a burst. */
        if (batch->fault_count == FAULTS_PER_JOB && may_be_cached(batch, file))
            fault_workers_wake(server, file, MIN(pool->bulk_limit, MAX_FAULT_WORKERS));
    }
    fault_workers_join(server);
    for (FaultBatch *batch = server->batches; batch < server->batches + MAX_FAULT_BATCHES; batch++)
        if (batch->own_file.local) file_close(&batch->own_file);
}
