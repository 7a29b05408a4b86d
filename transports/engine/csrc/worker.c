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

static Copy copy_of(const Batch *batch, const Piece *piece) {
    uint64_t in_memory = piece->job->file->base + piece->offset;
    if (is_dma(batch->reach)) return (Copy){piece->address, in_memory, piece->done};
    if (batch->reach == BY_STAGING) return (Copy){in_memory, piece->at, piece->done};
    return (Copy){piece->address, piece->at, batch->write ? piece->bytes : piece->done};
}

static int start_copies(Batch *batch) {
    size_t count = 0;
    FOR_EACH_PIECE(piece, batch) {
        Copy copy = copy_of(batch, piece);
        Copy *last = count ? &batch->slot->copies[count - 1] : NULL;
        if (last && last->address + last->bytes == copy.address && last->at + last->bytes == copy.at)
            last->bytes += copy.bytes;
        else if (copy.bytes)
            batch->slot->copies[count++] = copy;
    }
    if (!count) return 0;
    bool to_gpu = batch->write == (batch->reach == BY_STAGING);
    int status = device->start(batch->slot, count, to_gpu, batch->urgent);
    batch->copying = !status;
    return status;
}

static int acquire(Worker *worker, Batch *batch) {
    Claim claim = batch->urgent ? CLAIM_URGENT : CLAIM_BULK;
    __auto_type take = is_dma(batch->reach) ? device->acquire_bare : device->acquire;
    int status = take(batch->staging, claim, false, &batch->slot);
    if (status != EAGAIN) return status;
    retire_trailing(worker);
    return take(batch->staging, claim, true, &batch->slot);
}

static void place_pieces(Batch *batch, char *memory) {
    FOR_EACH_PIECE(piece, batch) piece->memory = memory + piece->at;
}

bool worker_make_bounce(Worker *worker) {
    return worker->bounce || (worker->bounce = aligned_alloc(BLOCK, MAX_CHUNK_BYTES));
}

Ring *worker_ring(Worker *worker, Batch *batch, RingKind kind) {
    if (kind && !worker->ring && !worker->ring_refused) worker->ring_refused = !(worker->ring = ring_open(kind));
    if (worker->ring_refused) batch->notes |= RING_REFUSED;
    return worker->ring;
}

/* Starts the slot's copies, and for a write waits for them too. */
static int copy(Batch *batch) {
    if (!batch->slot->pinned) batch->notes |= PINNING_REFUSED;
    int status = start_copies(batch);
    if (status || !batch->write) return status;
    batch->copying = false;
    return device->finish(batch->slot);
}

/* The file's IO is done in the worker's own memory, with no slot held. */
static int move_beside_staging(Worker *worker, Batch *batch) {
    retire_trailing(worker);
    if (!worker_make_bounce(worker)) return ENOMEM;
    place_pieces(batch, worker->bounce);
    if (!batch->write) file_transfer(worker, batch);

    int status = acquire(worker, batch);
    if (status) return status;
    if (!batch->write) memcpy(batch->slot->data, worker->bounce, batch->bytes);
    if ((status = copy(batch)) || !batch->write) return status;
    memcpy(worker->bounce, batch->slot->data, batch->bytes);
    device->release(batch->slot);
    batch->slot = NULL;
    file_transfer(worker, batch);
    return 0;
}

static int move_through_staging(Worker *worker, Batch *batch) {
    /* Staging is shared by every mount, so those that can hang may not hold it all. */
    int status = batch->pieces[0].job->file->local
                     ? acquire(worker, batch)
                     : device->acquire(batch->staging, CLAIM_SPARE, false, &batch->slot);
    if (status) return status == EAGAIN ? move_beside_staging(worker, batch) : status;
    place_pieces(batch, batch->slot->data);
    if (batch->write && (status = copy(batch))) return status;
    file_transfer(worker, batch);
    return batch->write ? 0 : copy(batch);
}

static int move_by_dma(Worker *worker, Batch *batch) {
    int status = acquire(worker, batch);
    if (status) return status;
    batch->slot->engine_only = batch->reach == BY_ENGINE;
    FOR_EACH_PIECE(piece, batch) piece->done = file_holds(piece);
    return start_copies(batch);
}

static int move_with_gpu_memory(Worker *worker, Batch *batch) {
    int status = acquire(worker, batch);
    if (status) return status;
    place_pieces(batch, batch->slot->data);
    FOR_EACH_PIECE(piece, batch) {
        piece->done = file_holds(piece);
        if (batch->write) memcpy(piece->memory, (char *)piece->address, piece->done);
    }
    if ((status = start_copies(batch)) || batch->write || !batch->copying) return status;
    batch->copying = false;
    if ((status = device->finish(batch->slot))) return status;
    FOR_EACH_PIECE(piece, batch) memcpy((char *)piece->address, piece->memory, piece->done);
    return 0;
}

static bool needs_bounce(const Batch *batch, const Piece *piece, uint64_t file_bytes) {
    if (!batch->direct) return file_would_gather(batch);
    /* A direct read that meets the end of the file may still fill all its memory. */
    return (piece->offset | piece->address | piece->bytes) % BLOCK != 0 ||
           (!batch->write && piece->offset + piece->bytes > file_bytes);
}

static int move_on_host(Worker *worker, Batch *batch, bool must_bounce) {
    uint64_t file_bytes = batch->direct && !batch->write ? file_size(batch->pieces[0].job->file) : 0;
    FOR_EACH_PIECE(piece, batch) {
        piece->memory = (char *)piece->address;
        if (!must_bounce && !needs_bounce(batch, piece, file_bytes)) continue;
        if (!worker_make_bounce(worker)) return ENOMEM;
        piece->memory = worker->bounce + piece->at;
        if (batch->write) memcpy(piece->memory, (char *)piece->address, piece->bytes);
    }
    file_transfer(worker, batch);
    /* The kernel cannot pin every kind of memory, and a drive has no page cache to fall back on. */
    if (!must_bounce && batch->pieces[0].status == EFAULT && batch->pieces[0].job->file->drive.driver)
        return move_on_host(worker, batch, true);
    FOR_EACH_PIECE(piece, batch)
        if (!batch->write && piece->memory != (char *)piece->address)
            memcpy((char *)piece->address, piece->memory, piece->done);
    return 0;
}

static int move(Worker *worker, Batch *batch) {
    if (batch->copying) { /* the caller began it */
        batch->pieces[0].done = batch->pieces[0].bytes;
        return 0;
    }
    if (batch->pieces[0].job->socket >= 0) {
        socket_transfer(batch);
        return 0;
    }
    if (batch->pieces[0].job->file->lanes) return remote_move(worker, batch);
    if (is_dma(batch->reach)) return move_by_dma(worker, batch);
    if (batch->reach == BY_STAGING) return move_with_gpu_memory(worker, batch);
    return batch->staging ? move_through_staging(worker, batch) : move_on_host(worker, batch, false);
}

static void serve(Worker *worker, Batch *batch) {
    /* Another file may be slow to answer, and must not hold up a request that is all but done. */
    if (worker->trailing && worker->trailing->pieces[0].job->file != batch->pieces[0].job->file &&
        !batch->urgent)
        retire_trailing(worker);

    device->settle(batch->staging);
    if (batch->in_place) {
        bool pinned = in_place_start(batch);
        pool_end_pinning(worker->pool, batch, pinned);
        if (!pinned) return;
    } else {
        int status = move(worker, batch);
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
    set_time_slice(0); /* it may have been hired by one in bulk */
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
