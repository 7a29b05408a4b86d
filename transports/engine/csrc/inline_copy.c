/* Launches copies on the caller's own thread, where waking a worker would take longer.
 *
 * An isolated small job for a GPU is done here altogether: waking a worker, and then being woken by
 * it, takes three times as long as the copy. Jobs that come in quick succession are left to the
 * workers, which are then awake, and which give many of them one launch. Jobs of a lower class do
 * not count, so an occasional urgent read does not wait for a busy event loop to take its result.
 *
 * Of a large job that only the GPU has to work on, the first pieces are launched here. They keep
 * the bus busy until a worker is awake. */
#define _GNU_SOURCE
#include <errno.h>

#include "engine.h"

enum {
    INLINE_BYTES = 64 << 10,
    MIN_GAP_NS = 500000,
    /* The bus takes 0.3 ms for this. A worker on a busy host takes 0.2 to wake and launch more. */
    FIRST_LAUNCH_BYTES = 16 << 20,
};

/* Note the time of this small job, and return whether no other of its class or a higher one is
 * recent or queued. */
static bool is_isolated(Pool *pool, const Job *job) {
    uint64_t now = now_ns(), latest = 0;
    for (int i = 0; i <= job->priority; i++) latest = MAX(latest, pool->small_job_ns[i]);
    pool->small_job_ns[job->priority] = now;
    if (now - latest < MIN_GAP_NS) return false;

    pthread_mutex_lock(&pool->mutex);
    /* The pool must have a thread, which finishes the copy if that turns out to be slow. */
    bool isolated = pool->threads && !pool->closing;
    for (int i = 0; i <= job->priority; i++) isolated &= !pool->urgent.by_class[i];
    pthread_mutex_unlock(&pool->mutex);
    return isolated;
}

/* Describe the copy in the slot, and read its bytes into the slot if they come from a file.
 * Return false if they are not all there to be had without blocking. */
static bool prepare_slot(Job *job, Slot *slot) {
    File *file = job->file;
    uint64_t offset = job->offsets[0];
    slot->copies[0] = (Copy){job->addresses[0], file->access ? file->base + offset : 0, job->end};
    slot->copy_engine_only = false;
    if (file->access) return offset + job->end <= file->size;
    return file_read_cached(file, slot->data, job->end, offset);
}

/* Describe the job's first pieces in the slot, as far as they are whole and within the file. Return
 * how many there are. */
static size_t describe_first_pieces(const Job *job, Slot *slot) {
    size_t count = 0;
    uint64_t most = device->recently_urgent(job->staging) ? MAX_CHUNK_BYTES : FIRST_LAUNCH_BYTES;
    uint64_t limit = MIN(job->end, most), position = 0;
    for (; count < MIN(job->piece_count, MAX_COPIES); position = job->ends[count++]) {
        uint64_t end = job->ends[count], offset = job->offsets[count];
        if (end > limit || offset + (end - position) > job->file->size) break;
        slot->copies[count] =
            (Copy){job->addresses[count], job->file->base + offset, end - position};
    }
    slot->copy_engine_only = false;
    return count;
}

static void launch_first_pieces(Pool *pool, Job *job) {
    pthread_mutex_lock(&pool->mutex);
    /* The pool must have a thread to finish the copies, and no job that they would overtake. */
    bool is_idle = !pool->jobs && pool->threads && !pool->closing;
    pthread_mutex_unlock(&pool->mutex);
    Slot *slot = is_idle ? device->try_acquire(job->staging, true, QUOTA_BULK) : NULL;
    if (!slot) return;
    size_t count = describe_first_pieces(job, slot);
    if (count && device->try_start(slot, count, !job->write)) {
        job->launched = slot;
        job->launched_end = job->ends[count - 1];
    } else {
        device->release(slot);
    }
}

bool inline_copy_try(Pool *pool, Job *job) {
    File *file = job->file;
    if (file->access == BY_GPU && job->staging && !job->urgent && job->piece_count > 1 &&
        !job->cursor)
        launch_first_pieces(pool, job);
    bool is_one_local_file = file->local && !file->set && !file->stripes;
    bool is_eligible = file->access ? file->access == BY_GPU
                                    : !job->write && is_one_local_file && !is_direct(file);
    if (!is_eligible || !job->staging || !job->urgent || job->piece_count > 1 || job->cursor ||
        job->end > MIN(INLINE_BYTES, device->chunk_bytes(job->staging)) || !is_isolated(pool, job))
        return false;

    Slot *slot = device->try_acquire(job->staging, file->access == BY_GPU, QUOTA_URGENT);
    if (!slot) return false;
    int status = prepare_slot(job, slot) ? device->try_copy(slot, !job->write) : EAGAIN;
    if (status == EINPROGRESS) {
        job->launched = slot;
        job->launched_end = job->end;
    } else {
        device->release(slot);
    }
    return !status;
}
