/* Does a batch's reads and writes. The fast methods go first, and may leave work undone. Plain
 * pread and pwrite then finish it. Their results, and the file's size afterwards, decide where
 * the file ends. */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include "file_set.h"

/* Reading through a mapping pays only for a transfer of many small pieces. */
enum { GATHER_MIN_PIECES = 1024, GATHER_MAX_PIECE_BYTES = 16 << 10 };

/* Move the piece through the page cache until `until` of its bytes are done, or it fails or
 * ends. */
static void finish_buffered(Piece *piece, uint32_t until) {
    Job *job = piece->job;
    while (!piece->status && piece->done < until) {
        char *memory = piece->memory + piece->done;
        size_t bytes = until - piece->done;
        off_t offset = piece->offset + piece->done;
        ssize_t moved = job->write ? pwrite(piece->file->fd, memory, bytes, offset)
                                   : pread(piece->file->fd, memory, bytes, offset);
        if (moved > 0) piece->done += moved;
        else if (moved < 0 && errno != EINTR) piece->status = errno;
        else if (moved == 0 && job->write) piece->status = EIO;
        else if (moved == 0) break;
    }
}

/* Neighbours */

/* Return the end of the run of pieces that starts at `first`, in which each piece that is not yet
 * begun follows the one before it in the same file. */
static Piece *end_of_run(Batch *batch, Piece *first) {
    Piece *next = first + 1;
    while (next < batch->pieces + batch->count && next->file == first->file &&
           !next->done && !next->status && next->offset == next[-1].offset + next[-1].bytes)
        next++;
    return next;
}

/* Move what is left of a run with one system call, and return as that does. A short count leaves
 * the later pieces undone, and an error is recorded for none, because only a call for one piece
 * shows which piece it belongs to. */
static ssize_t move_run(Piece *first, Piece *end, bool may_wait) {
    struct iovec parts[MAX_BATCH_PIECES], *last = NULL;
    size_t bytes = 0;
    for (Piece *piece = first; piece < end; piece++) {
        struct iovec part = {piece->memory + piece->done, piece->bytes - piece->done};
        if (last && (char *)last->iov_base + last->iov_len == part.iov_base)
            last->iov_len += part.iov_len;
        else *(last = last ? last + 1 : parts) = part;
        bytes += part.iov_len;
    }

    File *file = first->file;
    int fd = file->fd, count = last - parts + 1;
    off_t offset = first->offset + first->done;
    ssize_t moved;
    if (first->job->write)
        moved = count > 1 ? pwritev(fd, parts, count, offset)
                          : pwrite(fd, parts->iov_base, bytes, offset);
    else if (may_wait)
        moved = count > 1 ? preadv(fd, parts, count, offset)
                          : pread(fd, parts->iov_base, bytes, offset);
    else if (count == 1) moved = file_read_without_waiting(file, parts->iov_base, bytes, offset);
    else if (file->cache_kind == ORDINARY_CACHE)
        moved = preadv2(fd, parts, count, offset, RWF_NOWAIT);
    else moved = file_is_cached(file, offset, bytes) ? preadv(fd, parts, count, offset) : 0;

    size_t left = MAX(moved, 0);
    for (Piece *piece = first; left; piece++) {
        uint32_t share = MIN(left, piece->bytes - piece->done);
        piece->done += share;
        left -= share;
    }
    return moved;
}

/* Move whatever is undone through the page cache. */
static void finish_batch(Batch *batch) {
    Piece *end = batch->pieces;
    FOR_EACH_PIECE(piece, batch) {
        if (piece->status || piece->done == piece->bytes) continue;
        if (piece >= end && (end = end_of_run(batch, piece)) > piece + 1) move_run(piece, end, true);
        finish_buffered(piece, piece->bytes);
    }
}

/* Direct IO */

/* Return the direct part of a piece. A read takes every block that the piece touches. A write
 * takes only the units of `write_alignment` that it covers whole. Its partial ends go through
 * the page cache, where the kernel merges them with their neighbours, whoever writes those. The
 * leading end is written here, and the trailing one by `file_transfer`. */
static RingOp plan_direct(Piece *piece) {
    uint64_t start = piece->offset, end = start + piece->bytes;
    bool write = piece->job->write;
    uint64_t unit = piece->file->write_alignment;
    uint64_t first = write ? roundup(start, unit) : start / BLOCK_BYTES * BLOCK_BYTES;
    uint64_t last = write ? end / unit * unit : roundup(end, BLOCK_BYTES);
    if (write) finish_buffered(piece, MIN(first, end) - start);
    return (RingOp){
        .fd = piece->file->direct_fd,
        .write = write,
        .memory = piece->memory + (int64_t)(first - start),
        .bytes = first < last && !piece->status ? last - first : 0,
        .offset = first,
        .result = -EAGAIN,
    };
}

static bool continues(const RingOp *op, const RingOp *next) {
    return next->bytes && op->bytes && next->fd == op->fd &&
           next->offset == op->offset + op->bytes &&
           (char *)next->memory == (char *)op->memory + op->bytes;
}

/* Run the operations on the ring, each run of neighbours as one. If a run fails or is short, its
 * operations are left undone, because only a call for one piece shows which is at fault. */
static void run_joined(Ring *ring, RingOp *ops, size_t count) {
    RingOp runs[MAX_BATCH_PIECES];
    size_t run_of[MAX_BATCH_PIECES], run_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (i && continues(&runs[run_count - 1], &ops[i]))
            runs[run_count - 1].bytes += ops[i].bytes;
        else runs[run_count++] = ops[i];
        run_of[i] = run_count - 1;
    }
    ring_run(ring, runs, run_count);
    for (size_t i = 0; i < count; i++) {
        const RingOp *run = &runs[run_of[i]];
        if (run->bytes == ops[i].bytes) ops[i].result = run->result;
        else if (run->result == (int64_t)run->bytes) ops[i].result = ops[i].bytes;
    }
}

static void transfer_direct(Worker *worker, Batch *batch) {
    RingOp ops[MAX_BATCH_PIECES];
    for (size_t i = 0; i < batch->count; i++) ops[i] = plan_direct(&batch->pieces[i]);

    if (worker_ring(worker, batch, PLAIN_RING)) run_joined(worker->ring, ops, batch->count);

    for (size_t i = 0; i < batch->count; i++) {
        RingOp *op = &ops[i];
        Piece *piece = &batch->pieces[i];
        if (!op->bytes) continue;
        /* The ring did not do this one, or there is no ring. */
        if (op->result == -EAGAIN || op->result == -EINTR) {
            op->result = op->write ? pwrite(op->fd, op->memory, op->bytes, op->offset)
                                   : pread(op->fd, op->memory, op->bytes, op->offset);
            if (op->result < 0) op->result = -errno;
        }
        if (op->result == -EINVAL || op->result == -EFAULT) batch->flags |= DIRECT_REFUSED;
        else if (op->result < 0) piece->status = -op->result;
        else if (op->offset + op->result > piece->offset)
            piece->done = MIN(op->offset + op->result - piece->offset, piece->bytes);
    }
}

/* Many small reads */

bool file_would_gather(const Batch *batch) {
    const Piece *first = &batch->pieces[0], *last = &batch->pieces[batch->count - 1];
    const Job *job = first->job;
    /* Pieces that fill their range of the file are most likely one run, which one read takes. */
    bool is_dense = last->offset + last->bytes - first->offset == batch->bytes;
    return !batch->write && !batch->direct && !batch->access && can_read_by_mapping(first->file) &&
           job->piece_count >= GATHER_MIN_PIECES && !is_dense &&
           batch->bytes <= batch->count * GATHER_MAX_PIECE_BYTES;
}

/* Map the whole file unless that has been done, and return whether it is mapped. */
static bool map_file(File *file) {
    pthread_mutex_lock(&file->mutex);
    struct stat now;
    if (!file->map && !fstat(file->fd, &now)) {
        char *map = mmap(NULL, now.st_size, PROT_READ, MAP_SHARED, file->fd, 0);
        if (map != MAP_FAILED) {
            madvise(map, now.st_size, MADV_RANDOM);
            file->map = map;
            file->map_bytes = now.st_size;
        }
    }
    bool mapped = file->map != NULL;
    pthread_mutex_unlock(&file->mutex);
    return mapped;
}

/* Copy the pieces out of a mapping in one system call. The kernel does the copying, so a file
 * that is truncated meanwhile gives EFAULT where memcpy would give SIGBUS. */
static void gather(Batch *batch) {
    Piece *first = &batch->pieces[0], *last = &batch->pieces[batch->count - 1];
    /* Page faults on a mapping wait for the disk one at a time, so this suits only cached data. */
    if (!file_is_cached(first->file, first->offset, first->bytes) ||
        !file_is_cached(last->file, last->offset, last->bytes))
        return;

    struct iovec rows[MAX_BATCH_PIECES], packed = {first->memory, 0};
    size_t count = 0;
    File *file = NULL;
    FOR_EACH_PIECE(piece, batch) {
        if (piece->job != first->job || (piece->file != file && !map_file(file = piece->file)) ||
            piece->offset + piece->bytes > file->map_bytes)
            break;
        rows[count++] = (struct iovec){file->map + piece->offset, piece->bytes};
        packed.iov_len += piece->bytes;
    }
    ssize_t copied = process_vm_writev(getpid(), rows, count, &packed, 1, 0);
    if (copied != (ssize_t)packed.iov_len) return;
    for (size_t i = 0; i < count; i++) batch->pieces[i].done = batch->pieces[i].bytes;
}

/* Read what is cached, and set the disk working on all the rest at once. */
static void read_without_waiting(Batch *batch) {
    for (Piece *piece = batch->pieces, *end; piece < batch->pieces + batch->count; piece = end) {
        end = piece->done ? piece + 1 : end_of_run(batch, piece);
        if (!piece->done && move_run(piece, end, false) < 0 && errno != EAGAIN) break;
    }
}

/* Discount the bytes that lie past the end of their file. A mapping gives those as zeros, and so
 * does a read that races with a truncation. */
static void clip_to_file_size(Batch *batch) {
    const File *file = NULL;
    uint64_t end = 0;
    FOR_EACH_PIECE(piece, batch) {
        if (piece->file != file) end = file_end_after_read(file = piece->file);
        piece->done = piece->offset < end ? MIN(piece->done, end - piece->offset) : 0;
    }
}

void file_transfer_cached(Batch *batch) {
    read_without_waiting(batch);
    clip_to_file_size(batch);
}

/* Memory */

uint32_t piece_bytes_in_bounds(const Piece *piece) {
    uint64_t size = piece->file->size;
    return piece->offset < size ? MIN(size - piece->offset, piece->bytes) : 0;
}

static void transfer_in_memory(Batch *batch) {
    FOR_EACH_PIECE(piece, batch) {
        char *in_file = (char *)(piece->file->base + piece->offset);
        if (!(piece->done = piece_bytes_in_bounds(piece))) continue;
        if (piece->file->maps_a_file) {
            struct iovec mapped = {in_file, piece->done}, other = {piece->memory, piece->done};
            if ((piece->status = copy_by_kernel(&mapped, 1, other, !batch->write))) piece->done = 0;
        } else if (batch->write) {
            memmove(in_file, piece->memory, piece->done);
        } else {
            memmove(piece->memory, in_file, piece->done);
        }
    }
}

void file_transfer(Worker *worker, Batch *batch) {
    if (batch->access) {
        transfer_in_memory(batch);
        return;
    }
    if (batch->pieces[0].file->set) {
        file_set_transfer(worker, batch);
        return;
    }
    if (batch->pieces[0].file->drive.driver) {
        sector_transfer(worker, batch);
        return;
    }
    if (batch->direct) {
        transfer_direct(worker, batch);
    } else if (!batch->write && batch->count > 1) {
        if (file_would_gather(batch)) gather(batch);
        /* With other kinds of cache this costs a system call for each piece and starts no disk
         * IO. */
        if (batch->pieces[0].file->cache_kind == ORDINARY_CACHE) read_without_waiting(batch);
    }
    finish_batch(batch);
    /* A direct read may be served from the page cache too, as it always is on tmpfs. */
    if (!batch->write) clip_to_file_size(batch);
}
