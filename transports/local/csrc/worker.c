/* One batch's way between file, staging and buffer. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

static void fail(Batch *batch, int status) {
    FOR_EACH_PIECE(piece, batch) {
        piece->done = 0;
        piece->status = status;
    }
}

/* Waits for the batch's copies, and tells its jobs. */
static void retire(Worker *worker, Batch *batch) {
    int status = batch->copying ? device->finish(batch->slot) : 0;
    if (status) fail(batch, status);
    if (batch->slot && !batch->in_place) device->release(batch->slot);
    pool_report(worker->pool, batch);
}

static void retire_trailing(Worker *worker) {
    if (worker->trailing) retire(worker, worker->trailing);
    worker->trailing = NULL;
}

static int start_copies(Batch *batch) {
    size_t count = 0;
    FOR_EACH_PIECE(piece, batch) {
        Copy copy = {piece->address, piece->at, batch->write ? piece->bytes : piece->done};
        Copy *last = count ? &batch->slot->copies[count - 1] : NULL;
        if (last && last->address + last->bytes == copy.address && last->at + last->bytes == copy.at)
            last->bytes += copy.bytes;
        else if (copy.bytes)
            batch->slot->copies[count++] = copy;
    }
    if (!count) return 0;
    int status = device->start(batch->slot, count, !batch->write, batch->urgent);
    batch->copying = !status;
    return status;
}

static int move_through_staging(Worker *worker, Batch *batch) {
    int status = device->acquire(batch->staging, batch->urgent, false, &batch->slot);
    if (status == EAGAIN) {
        retire_trailing(worker);
        status = device->acquire(batch->staging, batch->urgent, true, &batch->slot);
    }
    if (status) return status;
    if (!batch->slot->pinned) batch->notes |= PINNING_REFUSED;
    FOR_EACH_PIECE(piece, batch) piece->memory = batch->slot->data + piece->at;

    if (batch->write) {
        if ((status = start_copies(batch))) return status;
        batch->copying = false;
        if ((status = device->finish(batch->slot))) return status;
    }
    file_transfer(worker, batch);
    return batch->write ? 0 : start_copies(batch);
}

static bool needs_bounce(const Batch *batch, const Piece *piece) {
    if (batch->direct) return (piece->offset | piece->address | piece->bytes) % BLOCK != 0;
    return file_would_gather(batch);
}

static int move_on_host(Worker *worker, Batch *batch) {
    FOR_EACH_PIECE(piece, batch) {
        piece->memory = (char *)piece->address;
        if (!needs_bounce(batch, piece)) continue;
        if (!worker->bounce && !(worker->bounce = aligned_alloc(BLOCK, MAX_CHUNK_BYTES)))
            return ENOMEM;
        piece->memory = worker->bounce + piece->at;
        if (batch->write) memcpy(piece->memory, (char *)piece->address, piece->bytes);
    }
    file_transfer(worker, batch);
    FOR_EACH_PIECE(piece, batch)
        if (!batch->write && piece->memory != (char *)piece->address)
            memcpy((char *)piece->address, piece->memory, piece->done);
    return 0;
}

static void serve(Worker *worker, Batch *batch) {
    /* Another file may be slow to answer, and must not hold up a request that is all but done. */
    if (worker->trailing && worker->trailing->pieces[0].job->file != batch->pieces[0].job->file &&
        !batch->urgent)
        retire_trailing(worker);

    if (batch->in_place) {
        bool pinned = in_place_start(batch);
        pool_end_pinning(worker->pool, batch, pinned);
        if (!pinned) return;
    } else {
        int status = (batch->staging ? move_through_staging : move_on_host)(worker, batch);
        if (status) fail(batch, status);
    }

    bool trails = batch->copying && !batch->urgent;
    if (!trails) retire(worker, batch);
    retire_trailing(worker);
    if (trails) worker->trailing = batch;
}

void *worker_run(void *argument) {
    Worker *worker = argument;
    settle_in_thread("gpuio-worker");
    for (bool was_urgent = false;;) {
        Batch *batch = &worker->batches[worker->trailing == &worker->batches[0]];
        if (pool_claim(worker, batch, !worker->trailing, was_urgent)) {
            was_urgent = batch->urgent;
            serve(worker, batch);
        } else if (worker->trailing) {
            retire_trailing(worker);
        } else {
            break;
        }
    }
    ring_close(worker->ring);
    free(worker->bounce);
    return NULL;
}
