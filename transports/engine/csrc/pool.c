/* A target's workers and its two FIFO lanes. The urgent lane always goes first; the scheduler
 * keeps it from starving the other. Threads start when needed, and sleep when idle. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>

#include "engine.h"

enum {
    URGENT_CHUNK_BYTES = 512 << 10,
    DISK_QUEUE_BYTES = 32 << 20, /* what keeps a fast disk busy, however few the threads */
    BATCHED_JOB_BYTES = 32 << 10,
    LONG_DMA_BYTES = 32 << 20,
    DMA_WORKERS = 2, /* each keeps two chunks on the bus, and more would only wait */
    MIN_REMOTE_BYTES = 4 << 20,
    MAX_REMOTE_BYTES = 16 << 20,
    REMOTE_REQUESTS = 64,
    LINGER_NS = 60000, /* waking a thread costs more than a small read */
    COLLECT_NS = 200000,
    BULK_SLICE_NS = 20000000, /* so that the loop, or an urgent worker, need not wait for a core */
    HURRY_NS = 200000000, /* after an urgent request to a server */
};
#define MAX_WINDOW_BYTES (UINT64_C(4) << 30)

void pool_init(Pool *pool, Mailbox *finished, size_t bulk_limit) {
    *pool = (Pool){.finished = finished, .bulk_limit = bulk_limit};
    mutex_init_brief(&pool->mutex);
    pthread_cond_init(&pool->called, NULL);
}

static Queue *lane_of(Pool *pool, Job *job) { return job->urgent ? &pool->urgent : &pool->bulk; }

static void dequeue(Pool *pool, Job *job) {
    if (!job->queued) return;
    Queue *lane = lane_of(pool, job);
    *(job->previous ? &job->previous->next : &lane->first) = job->next;
    *(job->next ? &job->next->previous : &lane->last) = job->previous;
    job->queued = false;
}

static void post_if_finished(Pool *pool, Job *job) {
    if (job->queued || job->claims) return;
    pool->jobs--;
    if (job->is_back) *job->is_back = true; /* from here on the job may be freed */
    else mailbox_post(pool->finished, &job->letter);
}

static int hire(Pool *pool) {
    Worker *worker = calloc(1, sizeof *worker);
    if (!worker) return ENOMEM;
    worker->pool = pool;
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

/* Bulk on every lane keeps the server's loop and the cores so busy that urgent requests queue. */
static size_t most_in_bulk(const Pool *pool) {
    bool is_hurried = pool->hurried_until_ns && now_ns() < pool->hurried_until_ns;
    return is_hurried ? (pool->bulk_limit + 1) / 2 : pool->bulk_limit;
}

/* The job that a worker should take next. */
static Job *next_job(Pool *pool, bool in_bulk) {
    if (pool->urgent.first) return pool->urgent.first;
    Job *job = pool->bulk.first;
    if (pool->in_bulk - in_bulk >= most_in_bulk(pool)) return NULL;
    if (job && is_dma(job->file->reach) && pool->in_bulk - in_bulk >= DMA_WORKERS) return NULL;
    /* The driver pins one range at a time, so a second thread would only take the first's core. */
    return job && !(job->in_place && pool->pinning) ? job : NULL;
}

/* Small reads for the GPU share a launch. Others gain more from running side by side. */
static bool can_batch(const Job *job) {
    return job->staging && !job->begun && !job->write && job->file->local && !is_direct(job->file) &&
           job->end - job->cursor <= BATCHED_JOB_BYTES;
}

/* Sees to it that `wanted` workers are about to look at the lanes, if there is work for them. */
static int summon(Pool *pool, size_t wanted) {
    Job *job = next_job(pool, false);
    if (pool->closing || !job || (pool->collectors && job->urgent && can_batch(job))) return 0;
    for (; pool->alert < wanted; pool->alert++) {
        if (pool->asleep) {
            pool->asleep--;
            pool->calls++;
            pthread_cond_signal(&pool->called);
        } else {
            int status = pool->threads > pool->bulk_limit ? EAGAIN : hire(pool);
            if (status) return pool->threads ? 0 : status;
        }
    }
    return 0;
}

int pool_submit(Pool *pool, Job *job) {
    size_t low = 0;
    for (size_t high = job->piece_count - 1; low < high;) {
        size_t middle = (low + high) / 2;
        if ((uint64_t)job->ends[middle] <= job->cursor) low = middle + 1;
        else high = middle;
    }
    job->piece = low;
    job->eof = -1;
    job->queued = true;

    pthread_mutex_lock(&pool->mutex);
    if (job->file->lanes && job->urgent && !job->priority) pool->hurried_until_ns = now_ns() + HURRY_NS;
    Queue *lane = lane_of(pool, job);
    job->previous = lane->last;
    *(lane->last ? &lane->last->next : &lane->first) = job;
    lane->last = job;
    int status = pool->closing ? EBADF : summon(pool, 1);
    if (status) dequeue(pool, job);
    else pool->jobs++;
    pthread_mutex_unlock(&pool->mutex);
    pool->arrivals++;
    return status;
}

void pool_stop(Pool *pool, Job *job) {
    pthread_mutex_lock(&pool->mutex);
    if (job->queued && !job->begun) {
        dequeue(pool, job);
        post_if_finished(pool, job);
        summon(pool, 1);
    }
    pthread_mutex_unlock(&pool->mutex);
}

/* Adds the piece at the job's cursor, or as much of it as fits in `room`. */
static Piece *add_piece(Batch *batch, Job *job, size_t room) {
    size_t i = job->piece;
    uint64_t into = job->cursor - (i ? job->ends[i - 1] : 0);
    uint64_t offset = job->offsets[i] + into;
    size_t lead = batch->direct ? offset % BLOCK : 0; /* so that blocks are aligned in memory too */
    Piece *piece = &batch->pieces[batch->count++];
    *piece = (Piece){
        .job = job,
        .position = job->cursor,
        .offset = offset,
        .address = job->addresses[i] + into,
        .bytes = MIN(MIN((uint64_t)job->ends[i], job->end) - job->cursor, room - lead),
        .at = batch->bytes + lead,
    };
    batch->bytes = roundup(piece->at + piece->bytes, batch->direct ? BLOCK : 1);
    job->claims++;
    return piece;
}

static void advance(Pool *pool, Job *job, size_t bytes) {
    job->cursor += bytes;
    if (job->cursor == (uint64_t)job->ends[job->piece]) job->piece++;
    if (job->cursor == job->end) dequeue(pool, job);
}

/* As long as may be, while a transfer still makes enough requests to keep every lane busy. */
static void add_remote_stretch(Pool *pool, Batch *batch, Job *job) {
    uint64_t share = roundup(job->ends[job->piece_count - 1] / REMOTE_REQUESTS, MIN_REMOTE_BYTES);
    uint64_t bytes = job->urgent ? 2 * URGENT_CHUNK_BYTES : MIN(MAX(share, MIN_REMOTE_BYTES), MAX_REMOTE_BYTES);
    uint64_t reach = job->ends[MIN(job->piece + MAX_REMOTE_PIECES, job->piece_count) - 1];
    uint64_t end = MIN(MIN(job->cursor + bytes, reach), job->end);
    batch->first_piece = job->piece;
    batch->pieces[batch->count++] = (Piece){.job = job, .position = job->cursor, .bytes = end - job->cursor};
    job->claims++;
    while ((uint64_t)job->ends[job->piece] < end) job->piece++;
    advance(pool, job, end - job->cursor);
}

static size_t chunk_bytes(const Pool *pool, const Batch *batch, const Job *job) {
    if (job->socket >= 0) return UINT32_MAX; /* its bytes must stay in order */
    size_t bytes = batch->staging ? device->chunk_bytes(batch->staging) : CHUNK_BYTES;
    if (batch->urgent) return MIN(bytes, URGENT_CHUNK_BYTES);
    if (is_dma(batch->reach)) return device->is_hurried(batch->staging) ? MAX_CHUNK_BYTES : LONG_DMA_BYTES;
    if (batch->staging || !batch->direct) return bytes;
    size_t share = DISK_QUEUE_BYTES / pool->bulk_limit / CHUNK_BYTES * CHUNK_BYTES;
    return MAX(MIN(share, MAX_CHUNK_BYTES), bytes);
}

static void fill(Pool *pool, Batch *batch, Job *job) {
    batch->staging = job->staging;
    batch->reach = job->file->reach;
    batch->write = job->write;
    batch->urgent = job->urgent;
    batch->direct = is_direct(job->file);
    batch->in_place = job->in_place;
    batch->slot = job->begun;
    batch->copying = job->begun;
    batch->notes = batch->count = batch->bytes = 0;
    if (job->in_place) {
        pool->pinning = true;
        add_piece(batch, job, UINT32_MAX);
        return;
    }
    if (job->file->lanes) {
        add_remote_stretch(pool, batch, job);
        return;
    }

    size_t capacity = chunk_bytes(pool, batch, job);
    bool batching = job->urgent && can_batch(job);
    while (batch->bytes < capacity && batch->count < MAX_PIECES) {
        advance(pool, job, add_piece(batch, job, capacity - batch->bytes)->bytes);
        if (job->queued) continue;
        job = pool->urgent.first;
        if (!batching || !job || job->staging != batch->staging || !can_batch(job) ||
            job->file->reach != batch->reach)
            break;
        batch->bytes = roundup(batch->bytes, 16); /* for the copy kernel's widest loads */
    }
}

static void release_window(Pool *pool) {
    Window *window = pool->windows;
    pool->windows = window->next;
    pool->window_bytes -= window->bytes;
    pthread_mutex_unlock(&pool->mutex);
    in_place_release(window);
    pthread_mutex_lock(&pool->mutex);
}

static void linger(Pool *pool) {
    unsigned seen = pool->arrivals;
    pool->alert++;
    pthread_mutex_unlock(&pool->mutex);
    for (uint64_t until = now_ns() + LINGER_NS; pool->arrivals == seen && now_ns() < until;) {}
    pthread_mutex_lock(&pool->mutex);
    pool->alert--;
}

static void sleep_until_called(Pool *pool) {
    pool->asleep++;
    while (!pool->calls && !pool->closing) pthread_cond_wait(&pool->called, &pool->mutex);
    if (pool->calls) {
        pool->calls--;
        pool->alert--;
    } else {
        pool->asleep--;
    }
}

static void set_in_bulk(Worker *worker, bool in_bulk) {
    if (in_bulk != worker->in_bulk) set_time_slice(in_bulk ? BULK_SLICE_NS : 0);
    worker->pool->in_bulk += in_bulk - worker->in_bulk;
    worker->in_bulk = in_bulk;
}

static void set_collecting(Worker *worker, bool collecting) {
    worker->pool->collectors += collecting - worker->collecting;
    worker->collecting = collecting;
}

/* While the loop is too busy to read the last results, waiting costs nothing, and one launch for
 * many reads keeps out of the driver's lock, which the loop needs for each. */
static void collect(Pool *pool) {
    for (uint64_t until = now_ns() + COLLECT_NS; pool->finished->unread && now_ns() < until;) {}
}

void pool_may_block(Worker *worker) {
    if (!worker->collecting) return;
    pthread_mutex_lock(&worker->pool->mutex);
    set_collecting(worker, false);
    summon(worker->pool, 1);
    pthread_mutex_unlock(&worker->pool->mutex);
}

bool pool_claim(Worker *worker, Batch *batch, bool wait, bool expect_more) {
    Pool *pool = worker->pool;
    if (worker->collecting) collect(pool);
    pthread_mutex_lock(&pool->mutex);
    pool->alert -= !worker->begun;
    worker->begun = true;
    set_collecting(worker, false);

    Job *job;
    while (!(job = next_job(pool, worker->in_bulk)) && wait) {
        set_in_bulk(worker, false);
        /* Unpinning holds up copies, so it waits for a lull. */
        if (pool->windows && !pool->jobs) release_window(pool);
        else if (pool->closing) break;
        else if (expect_more && !pool->alert) linger(pool);
        else sleep_until_called(pool);
        expect_more = false;
    }
    if (job) {
        set_in_bulk(worker, !job->urgent || worker->trailing);
        set_collecting(worker, job->urgent && can_batch(job) && !worker->trailing);
        fill(pool, batch, job);
        summon(pool, batch->urgent ? 1 : 2);
        while (batch->in_place && pool->window_bytes > MAX_WINDOW_BYTES) release_window(pool);
    }
    pthread_mutex_unlock(&pool->mutex);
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
        summon(pool, 2);
    }
    pthread_mutex_unlock(&pool->mutex);
}

void pool_report(Pool *pool, Batch *batch) {
    pthread_mutex_lock(&pool->mutex);
    if (batch->in_place) {
        batch->window->next = pool->windows;
        pool->windows = batch->window;
        pool->window_bytes += batch->window->bytes;
    }
    FOR_EACH_PIECE(piece, batch) {
        Job *job = piece->job;
        job->moved += piece->done;
        job->notes |= batch->notes;
        if (piece->status || piece->done < piece->bytes) {
            int64_t reached = piece->position + piece->done;
            if (!job->status) job->status = piece->status;
            if (!piece->status && (job->eof < 0 || reached < job->eof)) job->eof = reached;
            dequeue(pool, job);
        }
        job->claims--;
        post_if_finished(pool, job);
    }
    pthread_mutex_unlock(&pool->mutex);
}

bool pool_close(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pool->closing = true;
    pthread_cond_broadcast(&pool->called);
    bool idle = !pool->jobs;
    Worker *workers = pool->workers;
    pool->workers = NULL;
    pthread_mutex_unlock(&pool->mutex);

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
