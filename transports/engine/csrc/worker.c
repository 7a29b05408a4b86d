/* A worker's thread, and the ways in which it moves a batch between file, staging and buffer.
 * `move_batch` chooses among them. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "engine.h"

/* Copying a piece of up to this size costs less than an operation of direct IO does. */
enum { MAX_JOINED_PIECE_BYTES = 32 << 10 };

static void fail(Batch *batch, int status) {
    FOR_EACH_PIECE(piece, batch) {
        piece->done = 0;
        piece->status = status;
    }
}

/* Wait for the batch's copies, release its slot, and report it to its jobs. */
static void retire(Worker *worker, Batch *batch) {
    int status = batch->copying ? device->finish(batch->slot) : 0;
    if (status) fail(batch, status);
    if (batch->slot && !batch->in_place) device->release(batch->slot);
    pool_report(worker->pool, batch);
}

static void retire_in_flight(Worker *worker) {
    if (worker->in_flight) retire(worker, worker->in_flight);
    worker->in_flight = NULL;
}

/* Return the GPU copy that a piece needs. With BY_STAGING the GPU's side of the copy is the
 * file, and otherwise it is the buffer. */
static Copy copy_for_piece(const Batch *batch, const Piece *piece) {
    uint64_t in_memory = piece->job->file->base + piece->offset;
    if (is_dma(batch->access)) return (Copy){piece->address, in_memory, piece->done};
    if (batch->access == BY_STAGING) return (Copy){in_memory, piece->at, piece->done};
    return (Copy){piece->address, piece->at, batch->write ? piece->bytes : piece->done};
}

/* Start the batch's GPU copies. Adjacent ones of one job are joined. Those of several are not,
 * because a long copy would wait in the copy engine's queue. */
static int start_copies(Batch *batch) {
    size_t count = 0;
    FOR_EACH_PIECE(piece, batch) {
        Copy copy = copy_for_piece(batch, piece);
        Copy *last = count ? &batch->slot->copies[count - 1] : NULL;
        if (last && piece[-1].job == piece->job && last->address + last->bytes == copy.address &&
            last->at + last->bytes == copy.at)
            last->bytes += copy.bytes;
        else if (copy.bytes) batch->slot->copies[count++] = copy;
    }
    if (!count) return 0;
    bool to_gpu = batch->write == (batch->access == BY_STAGING);
    int status = device->start(batch->slot, count, to_gpu, batch->urgent);
    batch->copying = !status;
    return status;
}

/* Get a staging slot for the batch. A worker must not wait while it holds a slot, so if none is
 * free, it first retires the batch that it has in flight. */
static int acquire_slot(Worker *worker, Batch *batch) {
    SlotQuota quota = batch->urgent ? QUOTA_URGENT : QUOTA_BULK;
    __auto_type take = is_dma(batch->access) ? device->acquire_bare : device->acquire;
    int status = take(batch->staging, quota, false, &batch->slot);
    if (status != EAGAIN) return status;
    retire_in_flight(worker);
    return take(batch->staging, quota, true, &batch->slot);
}

static void set_piece_memory(Batch *batch, char *memory) {
    FOR_EACH_PIECE(piece, batch) piece->memory = memory + piece->at;
}

bool worker_allocate_bounce(Worker *worker) {
    return worker->bounce || (worker->bounce = aligned_alloc(HUGE_PAGE_BYTES, MAX_CHUNK_BYTES));
}

/* A disk takes only so many separate pages in one request, so bulk direct IO wants huge pages. */
static void advise_huge_bounce(Worker *worker) {
    if (!worker->has_huge_bounce) madvise(worker->bounce, MAX_CHUNK_BYTES, MADV_HUGEPAGE);
    worker->has_huge_bounce = true;
}

Ring *worker_ring(Worker *worker, Batch *batch, RingKind kind) {
    if (kind && !worker->ring && !worker->ring_refused)
        worker->ring_refused = !(worker->ring = ring_open(kind));
    if (worker->ring_refused) batch->flags |= RING_REFUSED;
    return worker->ring;
}

/* Start the copies between the slot and the buffer. For a write, wait for them too, because the
 * file needs their bytes next. */
static int copy_staged(Batch *batch) {
    if (!batch->slot->pinned) batch->flags |= PINNING_REFUSED;
    int status = start_copies(batch);
    if (status || !batch->write) return status;
    batch->copying = false;
    return device->finish(batch->slot);
}

/* Move a batch of a file that may hang. The file's IO uses the worker's bounce buffer, and a
 * slot is held only for the GPU copy. */
static int move_through_bounce(Worker *worker, Batch *batch) {
    retire_in_flight(worker);
    if (!worker_allocate_bounce(worker)) return ENOMEM;
    set_piece_memory(batch, worker->bounce);
    if (!batch->write) file_transfer(worker, batch);

    int status = acquire_slot(worker, batch);
    if (status) return status;
    if (!batch->write) memcpy(batch->slot->data, worker->bounce, batch->bytes);
    if ((status = copy_staged(batch)) || !batch->write) return status;
    memcpy(worker->bounce, batch->slot->data, batch->bytes);
    device->release(batch->slot);
    batch->slot = NULL;
    file_transfer(worker, batch);
    return 0;
}

/* Copy and report the pieces that have been read, and keep only the others in the batch. */
static void report_cached_pieces(Worker *worker, Batch *batch) {
    Piece missed[MAX_BATCH_PIECES];
    size_t misses = 0, hits = 0;
    FOR_EACH_PIECE(piece, batch) {
        if (piece->done < piece->bytes) missed[misses++] = *piece;
        else batch->pieces[hits++] = *piece;
    }
    if ((batch->count = hits)) {
        int status = copy_staged(batch);
        if (!status) status = device->finish(batch->slot);
        if (status) fail(batch, status);
        batch->copying = false;
        pool_report(worker->pool, batch);
    }
    memcpy(batch->pieces, missed, misses * sizeof *missed);
    batch->count = misses;
}

/* Read a shared batch into its slot. Reads that are cached do not wait for those that are not, and
 * the disk works on all of the latter at once. */
static void read_shared(Worker *worker, Batch *batch) {
    file_transfer_cached(batch);
    bool has_miss = false;
    FOR_EACH_PIECE(piece, batch) has_miss |= piece->done < piece->bytes;
    if (!has_miss) return;

    pool_may_block(worker);
    report_cached_pieces(worker, batch);
    /* A read with RWF_NOWAIT starts the disk only on some kernels and file systems. */
    for (Piece *piece = batch->pieces + 1; piece < batch->pieces + batch->count; piece++)
        posix_fadvise(piece->file->fd, piece->offset, piece->bytes, POSIX_FADV_WILLNEED);
    file_transfer(worker, batch);
}

/* Move a batch between a file and a buffer on a GPU. */
static int move_through_staging(Worker *worker, Batch *batch) {
    /* Every mount shares the staging memory, so those that can hang may not hold all of it. */
    int status = batch->pieces[0].job->file->local
                     ? acquire_slot(worker, batch)
                     : device->acquire(batch->staging, QUOTA_HALF, false, &batch->slot);
    if (status) return status == EAGAIN ? move_through_bounce(worker, batch) : status;
    set_piece_memory(batch, batch->slot->data);
    if (batch->write && (status = copy_staged(batch))) return status;
    if (batch->is_shared && !batch->access) read_shared(worker, batch);
    else file_transfer(worker, batch);
    return batch->write ? 0 : copy_staged(batch);
}

/* Move a batch between a buffer on a GPU and memory that this GPU can reach. */
static int move_by_dma(Worker *worker, Batch *batch) {
    int status = acquire_slot(worker, batch);
    if (status) return status;
    batch->slot->copy_engine_only = batch->access == BY_COPY_ENGINE;
    FOR_EACH_PIECE(piece, batch) piece->done = piece_bytes_in_bounds(piece);
    return start_copies(batch);
}

/* Move a batch between a buffer on the host and a file that is GPU memory. */
static int move_with_gpu_memory(Worker *worker, Batch *batch) {
    int status = acquire_slot(worker, batch);
    if (status) return status;
    set_piece_memory(batch, batch->slot->data);
    FOR_EACH_PIECE(piece, batch) {
        piece->done = piece_bytes_in_bounds(piece);
        if (batch->write) memcpy(piece->memory, (char *)piece->address, piece->done);
    }
    if ((status = start_copies(batch)) || batch->write || !batch->copying) return status;
    batch->copying = false;
    if ((status = device->finish(batch->slot))) return status;
    FOR_EACH_PIECE(piece, batch) memcpy((char *)piece->address, piece->memory, piece->done);
    return 0;
}

/* Return whether two small pieces follow one another in a file, but not in memory. */
static bool are_scattered_neighbours(const Piece *first, const Piece *second) {
    return MAX(first->bytes, second->bytes) <= MAX_JOINED_PIECE_BYTES &&
           first->file == second->file && first->offset + first->bytes == second->offset &&
           first->address + first->bytes != second->address;
}

static bool needs_bounce(const Batch *batch, const Piece *piece, uint64_t file_bytes) {
    if (!batch->direct) return file_would_gather(batch);
    /* In the bounce buffer they are neighbours too, and so take one operation of direct IO. */
    if (piece->file->direct_fd >= 0 &&
        ((piece > batch->pieces && are_scattered_neighbours(piece - 1, piece)) ||
         (piece + 1 < batch->pieces + batch->count && are_scattered_neighbours(piece, piece + 1))))
        return true;
    /* A direct read that meets the end of the file may still fill all its memory. */
    return (piece->offset | piece->address | piece->bytes) % BLOCK_BYTES != 0 ||
           (!batch->write && piece->offset + piece->bytes > file_bytes);
}

/* Add the CRC-32 term of a piece's first bytes to its job's. Another worker may be doing the same
 * for another part of the same piece. */
static void add_crc_term(const Piece *piece, uint32_t bytes) {
    Job *job = piece->job;
    if (!job->crc_terms) return;
    uint64_t following = job->ends[piece->index] - (piece->position + bytes);
    job->crc_terms[piece->index] ^=
        device->crc32_term((Crc32Piece){piece->address, bytes, following});
    job->crc_bytes[piece->index] += bytes;
}

/* Move a batch between a file and a buffer on the host. */
static int move_on_host(Worker *worker, Batch *batch, bool must_bounce) {
    File *file = NULL;
    uint64_t file_bytes = 0;
    FOR_EACH_PIECE(piece, batch) {
        if (batch->direct && !batch->write && piece->file != file)
            file_bytes = file_size(file = piece->file);
        piece->memory = (char *)piece->address;
        if (!must_bounce && !needs_bounce(batch, piece, file_bytes)) continue;
        if (!worker_allocate_bounce(worker)) return ENOMEM;
        if (batch->direct && !batch->urgent) advise_huge_bounce(worker);
        piece->memory = worker->bounce + piece->at;
        if (batch->write) memcpy(piece->memory, (char *)piece->address, piece->bytes);
    }
    file_transfer(worker, batch);
    /* The kernel cannot pin every kind of memory, and a drive has no page cache to fall back on. */
    if (!must_bounce && batch->pieces[0].status == EFAULT &&
        batch->pieces[0].job->file->drive.driver)
        return move_on_host(worker, batch, true);
    if (batch->write) return 0;
    FOR_EACH_PIECE(piece, batch) {
        if (piece->memory != (char *)piece->address)
            memcpy((char *)piece->address, piece->memory, piece->done);
        add_crc_term(piece, piece->done);
    }
    return 0;
}

/* Move the batch, and return a status that concerns all of it. Its GPU copies may still be
 * running. */
static int move_batch(Worker *worker, Batch *batch) {
    if (batch->copying) { /* `inline_copy_try` has launched the copies already. */
        FOR_EACH_PIECE(piece, batch) piece->done = piece->bytes;
        return 0;
    }
    if (batch->pieces[0].job->socket >= 0) {
        tcp_server_transfer(worker, batch);
        return 0;
    }
    if (batch->pieces[0].job->file->conns) return tcp_client_transfer(worker, batch);
    if (is_dma(batch->access)) return move_by_dma(worker, batch);
    if (batch->access == BY_STAGING) return move_with_gpu_memory(worker, batch);
    if (batch->staging) return move_through_staging(worker, batch);
    /* The checksum brings the bytes into the core's cache, so the write holds its file for less. */
    if (batch->write) FOR_EACH_PIECE(piece, batch) add_crc_term(piece, piece->bytes);
    return move_on_host(worker, batch, false);
}

static void run_batch(Worker *worker, Batch *batch) {
    /* This batch's file may be slow to answer, and must not hold up another file's request that
     * is all but done. */
    if (worker->in_flight && worker->in_flight->pieces[0].job->file != batch->pieces[0].job->file &&
        !batch->urgent)
        retire_in_flight(worker);

    device->bind_thread(batch->staging);
    if (batch->in_place) {
        bool pinned = pagecache_dma_start(batch);
        pool_end_pinning(worker->pool, batch, pinned);
        if (!pinned) return;
    } else {
        int status = move_batch(worker, batch);
        if (status) fail(batch, status);
    }

    /* A bulk batch's copy overlaps with the next batch's IO. An urgent one is finished now. */
    bool stays_in_flight = batch->copying && !batch->urgent;
    if (!stays_in_flight) retire(worker, batch);
    retire_in_flight(worker);
    if (stays_in_flight) worker->in_flight = batch;
}

void *worker_run(void *argument) {
    Worker *worker = argument;
    init_thread("gpuio-worker");
    set_time_slice(0); /* This thread may have inherited a bulk worker's long time slices. */
    for (;;) {
        Batch *batch = &worker->batches[worker->in_flight == &worker->batches[0]];
        if (pool_claim(worker, batch, !worker->in_flight)) {
            run_batch(worker, batch);
        } else if (worker->in_flight) {
            /* Nothing is queued behind this copy, so a late look at it would add to its job's time.
             * Without a CPU's copying, that time is short enough for this to matter. */
            worker->in_flight->slot->is_awaited = is_dma(worker->in_flight->access);
            retire_in_flight(worker);
        } else {
            break;
        }
    }
    ring_close(worker->ring);
    free(worker->bounce);
    return NULL;
}
