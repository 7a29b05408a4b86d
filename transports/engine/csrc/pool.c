/* A target's workers and its two FIFO lanes. The small lane always goes first, and the
 * scheduler keeps it from starving the large lane. Threads start when they are needed, and sleep
 * when idle.
 *
 * A worker claims a batch from the head of a lane, moves it without the mutex, and reports it.
 * Several workers may hold claims on one job. A job is finished once it has left its lane and
 * its last claim has been reported.
 *
 * Small reads into a GPU *share* a batch, because a launch takes the driver's lock, which the event
 * loop needs for each request too. They gather in the lane only while that delays nothing: while a
 * *batching* worker is about to come back for them, or while the loop is too busy to take the last
 * results.
 *
 * The event loop takes the mutex for each job. So a thread wakes workers and posts jobs only after
 * it has released the mutex, and the loop never sleeps behind those system calls.
 *
 * The static functions here expect the caller to hold the pool's mutex, unless they say
 * otherwise. */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdlib.h>

#include "file_set.h"

enum {
    /* The small lane's jobs are cut into chunks of this size, so that several workers share one.
     * That gains nothing once DEEP_LANE_JOBS are waiting, and then fewer launches are better. */
    URGENT_CHUNK_BYTES = 512 << 10,
    DEEP_LANE_JOBS = 4,
    /* A chunk of this size is still in its core's cache when the worker checksums it. */
    CHECKSUMMED_CHUNK_BYTES = 1 << 20,
    /* A fast disk needs this much direct IO in flight, however few the threads are. */
    DISK_QUEUE_BYTES = 32 << 20,
    /* A read may share a batch if it is within both of these limits. */
    MAX_SHARED_JOB_BYTES = 256 << 10,
    MAX_SHARED_JOB_PIECES = 64,
    /* The cost of such a read is its bytes, plus this for the system call of each piece. */
    PIECE_COST = 4 << 10,
    FULL_BATCH_COST = 1 << 20,
    /* Reading this much takes less time than waking another worker for the next read. */
    QUICK_PIECE_BYTES = 32 << 10,
    /* Reads gather for up to BATCH_WAIT_NS while the event loop has this many results to take. */
    BUSY_LOOP_RESULTS = 8,
    BATCH_WAIT_NS = 100000,
    DMA_CHUNK_BYTES = 32 << 20,
    /* Each of these workers keeps two chunks on the bus, and more would only wait. */
    DMA_WORKERS = 2,
    MIN_RPC_BYTES = 4 << 20,
    MAX_RPC_BYTES = 16 << 20,
    RPCS_PER_TRANSFER = 64,
    /* A worker spins for this long after urgent work, since a wake-up costs more than a small
     * read. */
    SPIN_WAIT_NS = 60000,
    /* With long time slices, a bulk worker yields its core at once to the event loop or an
     * urgent worker. */
    BULK_TIME_SLICE_NS = 20000000,
    /* The large lane is throttled for this long after a server's job of the urgent class. */
    THROTTLE_NS = 200000000,
};
#define MAX_PINNED_BYTES (UINT64_C(4) << 30)

void pool_init(Pool *pool, CompletionQueue *completions, size_t bulk_limit) {
    *pool = (Pool){.completions = completions, .bulk_limit = bulk_limit};
    mutex_init_adaptive(&pool->mutex);
    pool->to_post_end = &pool->to_post;
}

/* Release the mutex, and then make the system calls that were put off while it was held. */
static void unlock(Pool *pool) {
    Worker *worker = pool->to_wake;
    Completion *finished = pool->to_post;
    *pool->to_post_end = NULL;
    pool->to_wake = NULL;
    pool->to_post = NULL;
    pool->to_post_end = &pool->to_post;
    if (finished) pool->posting++;
    pthread_mutex_unlock(&pool->mutex);

    for (Worker *next; worker; worker = next) {
        next = worker->next_asleep;
        sem_post(&worker->wakeup);
    }
    if (!finished) return;
    completion_queue_post_all(pool->completions, finished);
    pool->posting--;
}

static Lane *lane_of(Pool *pool, Job *job) { return job->urgent ? &pool->urgent : &pool->bulk; }

static void dequeue(Pool *pool, Job *job) {
    if (!job->queued) return;
    Lane *lane = lane_of(pool, job);
    *(job->previous ? &job->previous->next : &lane->first) = job->next;
    *(job->next ? &job->next->previous : &lane->last) = job->previous;
    lane->cost -= job->cost;
    lane->by_class[job->priority]--;
    job->queued = false;
}

static void post_if_finished(Pool *pool, Job *job) {
    if (job->queued || job->claims) return;
    pool->jobs--;
    if (job->is_finished) {
        *job->is_finished = true; /* The job's owner may reuse it from now on. */
    } else {
        *pool->to_post_end = &job->completion;
        pool->to_post_end = &job->completion.next;
    }
}

static int spawn_worker(Pool *pool) {
    Worker *worker = calloc(1, sizeof *worker);
    if (!worker) return ENOMEM;
    worker->pool = pool;
    sem_init(&worker->wakeup, 0, 0);
    int status = start_thread(&worker->thread, worker_run, worker);
    if (status) {
        free(worker);
        return status;
    }
    worker->next = pool->workers;
    pool->workers = worker;
    pool->threads++;
    return 0;
}

/* Return how many workers may do bulk work now. Bulk work on every connection keeps a server's
 * loop and the cores so busy that urgent requests queue, so a recent one halves the limit. */
static size_t current_bulk_limit(const Pool *pool) {
    bool is_throttled = pool->throttled_until_ns && now_ns() < pool->throttled_until_ns;
    return is_throttled ? (pool->bulk_limit + 1) / 2 : pool->bulk_limit;
}

/* Return the job that a worker should take next, or NULL. `in_bulk` says whether that worker is
 * already counted in `pool->in_bulk`. */
static Job *next_job(Pool *pool, bool in_bulk) {
    if (pool->urgent.first && (!pool->batching || pool->urgent.cost >= FULL_BATCH_COST))
        return pool->urgent.first;
    Job *job = pool->bulk.first;
    if (pool->in_bulk - in_bulk >= current_bulk_limit(pool)) return NULL;
    if (job && is_dma(job->file->access) && pool->in_bulk - in_bulk >= DMA_WORKERS) return NULL;
    /* The driver pins one range at a time, so a second thread would only take the first's core. */
    return job && !(job->in_place && pool->pinning) ? job : NULL;
}

/* Return a job's cost. One that cannot share a batch costs a full batch, so it never waits for
 * others. Only small reads into a GPU can, since other jobs gain more from running side by side. */
static uint32_t cost_of(const Job *job) {
    const File *file = job->file;
    bool can_share = job->urgent && job->staging && !job->launched && !job->write && file->local &&
                     !file->set && !is_direct(file) && job->piece_count <= MAX_SHARED_JOB_PIECES &&
                     job->end - job->cursor <= MAX_SHARED_JOB_BYTES;
    return can_share ? job->end - job->cursor + job->piece_count * PIECE_COST : FULL_BATCH_COST;
}

static bool can_share(const Job *job) { return job->cost < FULL_BATCH_COST; }

static void wake_one(Pool *pool) {
    Worker *worker = pool->asleep;
    pool->asleep = worker->next_asleep;
    worker->next_asleep = pool->to_wake;
    pool->to_wake = worker;
}

/* Wake or start workers until `wanted` of them are about to look at the lanes. Return an errno only
 * if the pool has no thread and cannot start one. */
static int ensure_polling(Pool *pool, size_t wanted) {
    for (; pool->polling < wanted && !pool->closing; pool->polling++) {
        if (pool->asleep) {
            wake_one(pool);
        } else {
            int status = pool->threads > pool->bulk_limit ? EAGAIN : spawn_worker(pool);
            if (status) return pool->threads ? 0 : status;
        }
    }
    return 0;
}

/* Do as `ensure_polling` does, if there is work for another worker. */
static int wake_workers(Pool *pool, size_t wanted) {
    if (!next_job(pool, false)) return 0;
    pool->signals++;
    return ensure_polling(pool, wanted);
}

int pool_submit(Pool *pool, Job *job) {
    /* Find the piece that holds the cursor, by binary search. */
    size_t low = 0;
    for (size_t high = job->piece_count - 1; low < high;) {
        size_t middle = (low + high) / 2;
        if ((uint64_t)job->ends[middle] <= job->cursor) low = middle + 1;
        else high = middle;
    }
    job->piece = low;
    job->eof = -1;
    job->queued = true;
    job->cost = cost_of(job);

    pthread_mutex_lock(&pool->mutex);
    /* Priority 0 is the urgent class. */
    if (job->file->conns && job->urgent && !job->priority)
        pool->throttled_until_ns = now_ns() + THROTTLE_NS;
    Lane *lane = lane_of(pool, job);
    job->previous = lane->last;
    *(lane->last ? &lane->last->next : &lane->first) = job;
    lane->last = job;
    lane->cost += job->cost;
    lane->by_class[job->priority]++;
    int status = pool->closing ? EBADF : wake_workers(pool, 1);
    if (status) dequeue(pool, job);
    else pool->jobs++;
    unlock(pool);
    return status;
}

void pool_stop(Pool *pool, Job *job) {
    pthread_mutex_lock(&pool->mutex);
    if (job->launched) {
        /* Copies that have been launched cannot be stopped, and need a worker to finish them. */
        job->end = job->launched_end;
    } else if (job->queued) {
        dequeue(pool, job);
        post_if_finished(pool, job);
        wake_workers(pool, 1);
    }
    unlock(pool);
}

/* Point a piece of a striped file at the file that has its first byte. Cut it at the stripe's end. */
static void locate_stripe(Piece *piece, const Stripes *stripes) {
    uint64_t stripe = piece->offset / stripes->bytes, within = piece->offset % stripes->bytes;
    piece->file = stripes->files[stripe % stripes->file_count];
    piece->offset = stripe / stripes->file_count * stripes->bytes + within;
    piece->bytes = MIN(piece->bytes, stripes->bytes - within);
}

/* Claim the piece at the job's cursor for a batch, or as much of it as fits in `room`. */
static Piece *add_piece(Batch *batch, Job *job, size_t room) {
    size_t i = job->piece;
    uint64_t skipped = job->cursor - (i ? job->ends[i - 1] : 0);
    uint64_t offset = job->offsets[i] + skipped;
    /* For direct IO, the padding aligns the file's blocks in memory too. */
    size_t padding = batch->direct ? offset % BLOCK_BYTES : 0;
    Piece *piece = &batch->pieces[batch->count++];
    *piece = (Piece){
        .job = job,
        .file = job->file,
        .position = job->cursor,
        .offset = offset,
        .address = job->addresses[i] + skipped,
        .bytes = MIN(MIN((uint64_t)job->ends[i], job->end) - job->cursor, room - padding),
        .index = i,
        .at = batch->bytes + padding,
    };
    if (job->file->stripes) locate_stripe(piece, job->file->stripes);
    batch->bytes = roundup(piece->at + piece->bytes, batch->direct ? BLOCK_BYTES : 1);
    job->claims++;
    return piece;
}

static void advance(Pool *pool, Job *job, size_t bytes) {
    job->cursor += bytes;
    if (job->cursor == (uint64_t)job->ends[job->piece]) job->piece++;
    if (job->cursor == job->end) dequeue(pool, job);
}

/* Claim the bytes for one RPC. It is as long as it can be while the transfer still makes enough
 * RPCs to keep every connection busy. */
static void add_remote_chunk(Pool *pool, Batch *batch, Job *job) {
    uint64_t share = roundup(job->ends[job->piece_count - 1] / RPCS_PER_TRANSFER, MIN_RPC_BYTES);
    uint64_t bytes =
        job->urgent ? 2 * URGENT_CHUNK_BYTES : MIN(MAX(share, MIN_RPC_BYTES), MAX_RPC_BYTES);
    uint64_t limit = job->ends[MIN(job->piece + MAX_REMOTE_PIECES, job->piece_count) - 1];
    uint64_t end = MIN(MIN(job->cursor + bytes, limit), job->end);
    batch->first_piece = job->piece;
    batch->pieces[batch->count++] =
        (Piece){.job = job, .file = job->file, .position = job->cursor, .bytes = end - job->cursor};
    job->claims++;
    while ((uint64_t)job->ends[job->piece] < end) job->piece++;
    advance(pool, job, end - job->cursor);
}

/* Return the most bytes that this batch may hold. */
static size_t chunk_bytes(const Pool *pool, const Batch *batch, const Job *job) {
    /* One worker takes all of a socket's job, because its bytes must stay in order. */
    if (job->socket >= 0) return UINT32_MAX;
    size_t bytes = batch->staging ? device->chunk_bytes(batch->staging) : CHUNK_BYTES;
    if (batch->urgent) {
        bool is_deep = batch->staging && pool->urgent.cost >= DEEP_LANE_JOBS * FULL_BATCH_COST;
        return MIN(bytes, is_deep ? CHUNK_BYTES : URGENT_CHUNK_BYTES);
    }
    if (is_dma(batch->access))
        return device->recently_urgent(batch->staging) ? MAX_CHUNK_BYTES : DMA_CHUNK_BYTES;
    if (batch->staging) return bytes;
    if (!batch->direct) return job->crc_terms ? CHECKSUMMED_CHUNK_BYTES : bytes;
    size_t share = DISK_QUEUE_BYTES / pool->bulk_limit / CHUNK_BYTES * CHUNK_BYTES;
    return MAX(MIN(share, MAX_CHUNK_BYTES), bytes);
}

/* Claim the job's next pieces, up to the position `end`, while the batch has room. */
static void add_pieces(Pool *pool, Batch *batch, Job *job, uint64_t end, size_t capacity) {
    while (job->cursor < end && batch->bytes < capacity && batch->count < MAX_BATCH_PIECES) {
        advance(pool, job, add_piece(batch, job, capacity - batch->bytes)->bytes);
        if (job->file->set && file_set_fills(batch)) break;
    }
}

/* Fill a batch with the small reads at the head of the small lane. */
static void add_shared_jobs(Pool *pool, Batch *batch) {
    size_t capacity = device->chunk_bytes(batch->staging), cost = 0;
    Job *job = pool->urgent.first;
    do {
        cost += job->cost;
        add_pieces(pool, batch, job, job->end, capacity);
        /* The copy kernel's widest loads need this alignment. */
        batch->bytes = roundup(batch->bytes, 16);
        job = pool->urgent.first;
    } while (job && can_share(job) && cost < FULL_BATCH_COST && job->staging == batch->staging &&
             job->file->access == batch->access &&
             batch->bytes + (job->end - job->cursor) <= capacity &&
             batch->count + job->piece_count <= MAX_BATCH_PIECES);
}

/* Fill a batch from this job, and from the small reads that follow it if it can share. */
static void fill_batch(Pool *pool, Batch *batch, Job *job) {
    batch->staging = job->staging;
    batch->access = job->file->access;
    batch->write = job->write;
    batch->urgent = job->urgent;
    batch->direct = is_direct(job->file);
    batch->in_place = job->in_place;
    batch->slot = job->launched;
    batch->copying = job->launched;
    batch->is_shared = can_share(job);
    batch->flags = batch->count = batch->bytes = 0;
    if (batch->is_shared) {
        add_shared_jobs(pool, batch);
    } else if (job->in_place) {
        /* The cursor stays where it is until `pool_end_pinning` knows whether pinning worked. */
        pool->pinning = true;
        add_piece(batch, job, UINT32_MAX);
    } else if (job->file->conns) {
        add_remote_chunk(pool, batch, job);
    } else if (job->launched) {
        job->launched = NULL;
        add_pieces(pool, batch, job, job->launched_end, UINT32_MAX);
    } else {
        add_pieces(pool, batch, job, job->end, chunk_bytes(pool, batch, job));
    }
}

/* Unpin the newest range. This releases the mutex meanwhile. */
static void release_pinned_range(Pool *pool) {
    PinnedRange *range = pool->pinned_ranges;
    pool->pinned_ranges = range->next;
    pool->pinned_bytes -= range->bytes;
    unlock(pool);
    pinned_range_release(range);
    pthread_mutex_lock(&pool->mutex);
}

/* Return whether the event loop has results to work on, which it has been too busy to take. */
static bool is_loop_busy(const CompletionQueue *completions) {
    return completions->length >= BUSY_LOOP_RESULTS;
}

/* Spin until there is work, or until the time. A batching worker spins only while the event loop is
 * busy. This releases the mutex meanwhile. */
static void spin_wait(Worker *worker, uint64_t until_ns) {
    Pool *pool = worker->pool;
    const CompletionQueue *completions = pool->completions;
    unsigned seen = pool->signals;
    pool->polling++;
    unlock(pool);
    while (pool->signals == seen && now_ns() < until_ns &&
           (!worker->is_batching || is_loop_busy(completions)))
        cpu_relax();
    pthread_mutex_lock(&pool->mutex);
    pool->polling--;
}

/* This releases the mutex meanwhile. */
static void sleep_until_woken(Worker *worker) {
    Pool *pool = worker->pool;
    worker->next_asleep = pool->asleep;
    pool->asleep = worker;
    unlock(pool);
    while (sem_wait(&worker->wakeup)) {}
    pthread_mutex_lock(&pool->mutex);
    pool->polling--;
}

static void set_in_bulk(Worker *worker, bool in_bulk) {
    if (in_bulk != worker->in_bulk) set_time_slice(in_bulk ? BULK_TIME_SLICE_NS : 0);
    worker->pool->in_bulk += in_bulk - worker->in_bulk;
    worker->in_bulk = in_bulk;
}

static void set_batching(Worker *worker, bool is_batching) {
    worker->pool->batching += is_batching - worker->is_batching;
    worker->is_batching = is_batching;
}

/* Let small reads gather in the lane. This releases the mutex meanwhile. */
static void wait_for_more_reads(Worker *worker) {
    set_in_bulk(worker, false);
    set_batching(worker, true);
    spin_wait(worker, now_ns() + BATCH_WAIT_NS);
    set_batching(worker, false);
}

/* Return the job that a worker should take next, or NULL once the pool closes. This releases the
 * mutex while it waits. */
static Job *wait_for_job(Worker *worker) {
    Pool *pool = worker->pool;
    for (;;) {
        Job *job = next_job(pool, worker->in_bulk);
        if (job && job->urgent && pool->urgent.cost < FULL_BATCH_COST &&
            is_loop_busy(pool->completions)) {
            wait_for_more_reads(worker);
            job = next_job(pool, false);
        }
        if (job) return job;

        set_in_bulk(worker, false);
        /* Unpinning holds up copies, so it waits until the pool is idle. */
        if (pool->pinned_ranges && !pool->jobs) release_pinned_range(pool);
        else if (pool->closing) return NULL;
        else if (pool->polling || pool->batching || now_ns() >= pool->spin_until_ns)
            sleep_until_woken(worker);
        else spin_wait(worker, pool->spin_until_ns);
    }
}

void pool_may_block(Worker *worker) {
    if (!worker->is_batching) return;
    pthread_mutex_lock(&worker->pool->mutex);
    set_batching(worker, false);
    wake_workers(worker->pool, 1);
    unlock(worker->pool);
}

bool pool_claim(Worker *worker, Batch *batch, bool wait) {
    Pool *pool = worker->pool;
    pthread_mutex_lock(&pool->mutex);
    /* `ensure_polling` counted a new worker as polling when it started the thread. */
    pool->polling -= !worker->has_started;
    worker->has_started = true;
    set_batching(worker, false);

    Job *job = wait ? wait_for_job(worker) : next_job(pool, worker->in_bulk);
    if (job) {
        set_in_bulk(worker, !job->urgent || worker->in_flight);
        fill_batch(pool, batch, job);
        bool is_quick = batch->is_shared && batch->bytes <= batch->count * QUICK_PIECE_BYTES;
        set_batching(worker, is_quick && !worker->in_flight);
        wake_workers(pool, batch->urgent ? 1 : 2);
        /* Reads that came together are followed by more. Waking a worker for those now spares the
         * event loop that system call. */
        if (batch->is_shared && batch->count > 1 && !pool->batching) {
            pool->spin_until_ns = now_ns() + BATCH_WAIT_NS + SPIN_WAIT_NS;
            ensure_polling(pool, 1);
        }
        while (batch->in_place && pool->pinned_bytes > MAX_PINNED_BYTES) release_pinned_range(pool);
    }
    unlock(pool);
    return job != NULL;
}

void pool_end_pinning(Pool *pool, Batch *batch, bool pinned) {
    Job *job = batch->pieces[0].job;
    pthread_mutex_lock(&pool->mutex);
    pool->pinning = false;
    if (pinned) {
        advance(pool, job, batch->pieces[0].bytes);
    } else {
        job->in_place = false;
        job->claims--;
        post_if_finished(pool, job);
        wake_workers(pool, 2);
    }
    unlock(pool);
}

void pool_report(Pool *pool, Batch *batch) {
    pthread_mutex_lock(&pool->mutex);
    if (batch->urgent) pool->spin_until_ns = MAX(pool->spin_until_ns, now_ns() + SPIN_WAIT_NS);
    if (batch->in_place) {
        batch->range->next = pool->pinned_ranges;
        pool->pinned_ranges = batch->range;
        pool->pinned_bytes += batch->range->bytes;
    }
    FOR_EACH_PIECE(piece, batch) {
        Job *job = piece->job;
        job->moved += piece->done;
        job->flags |= batch->flags;
        if (piece->status || piece->done < piece->bytes) {
            int64_t reached = piece->position + piece->done;
            if (!job->status) job->status = piece->status;
            if (!piece->status && (job->eof < 0 || reached < job->eof)) job->eof = reached;
            dequeue(pool, job);
        }
        job->claims--;
        post_if_finished(pool, job);
    }
    unlock(pool);
}

bool pool_close(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pool->closing = true;
    for (; pool->asleep; pool->polling++) wake_one(pool);
    bool idle = !pool->jobs;
    Worker *workers = pool->workers;
    pool->workers = NULL;
    unlock(pool);

    /* The caller may close the completion queue next. */
    while (pool->posting) sched_yield();
    for (Worker *worker; (worker = workers);) {
        workers = worker->next;
        if (idle) {
            pthread_join(worker->thread, NULL);
            free(worker);
        } else {
            pthread_detach(worker->thread);
        }
    }
    return idle;
}
