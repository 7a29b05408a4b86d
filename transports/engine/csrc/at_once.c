/* A lone small job for a GPU, done on the caller's own thread. Waking a worker, and then being
 * woken by it, takes three times as long as the copy. Jobs that come thick and fast are left to the
 * workers, who are then awake, and who give many of them one launch. */
#define _GNU_SOURCE
#include <errno.h>

#include "engine.h"

enum { INLINE_BYTES = 64 << 10, LULL_NS = 500000 };

static bool is_lone(Pool *pool) {
    uint64_t before = pool->small_job_ns;
    pool->small_job_ns = now_ns();
    if (pool->small_job_ns - before < LULL_NS) return false;
    pthread_mutex_lock(&pool->mutex);
    bool lone = !pool->urgent.first && pool->threads && !pool->closing; /* one can finish it */
    pthread_mutex_unlock(&pool->mutex);
    return lone;
}

/* Describes the copy in the slot, and has its bytes there if they come from a file. */
static bool load(Job *job, Slot *slot) {
    File *file = job->file;
    uint64_t offset = job->offsets[0];
    slot->copies[0] = (Copy){job->addresses[0], file->reach ? file->base + offset : 0, job->end};
    slot->engine_only = false;
    if (file->reach) return offset + job->end <= file->size;
    return file_read_cached(file, slot->data, job->end, offset);
}

bool at_once_try(Pool *pool, Job *job) {
    File *file = job->file;
    bool suits = file->reach ? file->reach == BY_GPU : !job->write && file->local && !is_direct(file);
    if (!suits || !job->staging || !job->urgent || job->piece_count > 1 || job->cursor ||
        job->end > MIN(INLINE_BYTES, device->chunk_bytes(job->staging)) || !is_lone(pool))
        return false;

    Slot *slot = device->try_acquire(job->staging, file->reach == BY_GPU);
    if (!slot) return false;
    int status = load(job, slot) ? device->try_copy(slot, !job->write) : EAGAIN;
    if (status == EINPROGRESS) job->begun = slot;
    else device->release(slot);
    return !status;
}
