/* Queues jobs, hands their exchanges to workers, and reports each job once it is over. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "http.h"

/* Takes the pool's mutex, and brings the lane's integrals up to date before anything changes. */
static void lock(Lane *lane) {
    pthread_mutex_lock(&lane->pool->mutex);
    LaneTotals *totals = &lane->totals;
    uint64_t now = now_ns(), elapsed = now - totals->at_ns;
    totals->busy_ns += lane->exchanges * elapsed;
    totals->receiving_ns += lane->receiving * elapsed;
    if (lane->first) totals->backlog_ns += elapsed;
    totals->at_ns = now;
}

static void unlock(Lane *lane) { pthread_mutex_unlock(&lane->pool->mutex); }

static void enqueue(Job *job, bool at_front) {
    Lane *lane = job->lane;
    job->previous = at_front ? NULL : lane->last;
    job->next = at_front ? lane->first : NULL;
    *(job->previous ? &job->previous->next : &lane->first) = job;
    *(job->next ? &job->next->previous : &lane->last) = job;
    job->is_queued = true;
}

static void unqueue(Job *job) {
    if (!job->is_queued) return;
    *(job->previous ? &job->previous->next : &job->lane->first) = job->next;
    *(job->next ? &job->next->previous : &job->lane->last) = job->previous;
    job->is_queued = false;
}

static void stop(Job *job) {
    job->is_stopped = true;
    unqueue(job);
}

static void fail(Job *job, int status) {
    if (!job->status) job->status = status;
    stop(job);
}

/* Python may free the job as soon as it has been reported. */
static void report_if_over(Job *job) {
    if (job->is_queued || job->exchanges || job->is_reported) return;
    job->is_reported = true;
    completion_queue_post(job->lane->pool->completions, &job->completion);
}

/* Returns the least busy worker, or NULL with `errno` set. A tie goes to `preferred` and then to
 * the oldest, since those are the likeliest to have an idle connection. */
static Worker *choose_worker(Pool *pool, Worker *preferred) {
    Worker *best = preferred;
    for (size_t i = 0; i < pool->worker_count; i++)
        if (!best || pool->workers[i]->load < best->load) best = pool->workers[i];
    bool wants_another = !best || best->load >= pool->exchanges_per_worker;
    if (wants_another && pool->worker_count < pool->max_workers && !(errno = worker_start(pool)))
        return pool->workers[pool->worker_count - 1];
    return best;
}

static void hand_out(Job *job, Worker *caller) {
    Exchange *exchange = calloc(1, sizeof *exchange);
    Worker *worker = exchange ? choose_worker(job->lane->pool, caller) : NULL;
    if (!worker) fail(job, errno);
    if (!worker || (job->is_read && !range_cut(job, exchange))) return free(exchange);

    exchange->job = job;
    exchange->worker = worker;
    job->exchanges++;
    job->lane->exchanges++;
    worker->load++;
    if (!worker->inbox && worker != caller) worker_wake(worker);
    *worker->inbox_end = exchange;
    worker->inbox_end = &exchange->next;
}

/* Hands out exchanges until the lane is empty or full. `caller` is this thread's worker, if any. */
static void dispatch(Lane *lane, Worker *caller) {
    for (Job *job; (job = lane->first) && lane->exchanges < lane->connections;) {
        hand_out(job, caller);
        if (!job->span_count) unqueue(job);
        report_if_over(job);
    }
}

void lane_submit(Job *job) {
    Lane *lane = job->lane;
    lock(lane);
    if (lane->pool->is_closing) fail(job, ESHUTDOWN);
    else if (!job->is_read || job->span_count) enqueue(job, false);
    report_if_over(job);
    dispatch(lane, NULL);
    unlock(lane);
}

void lane_stop(Job *job, bool abandon) {
    Lane *lane = job->lane;
    lock(lane);
    stop(job);
    if (abandon && job->exchanges && !atomic_exchange(&job->is_abandoned, true))
        for (size_t i = 0; i < lane->pool->worker_count; i++)
            if (lane->pool->workers[i]->load) worker_wake(lane->pool->workers[i]);
    report_if_over(job);
    unlock(lane);
}

void lane_configure(Lane *lane, size_t connections, uint64_t range_bytes, uint64_t last_range_bytes,
                    uint64_t gap_bytes) {
    lock(lane);
    lane->connections = connections;
    lane->range_bytes = range_bytes;
    lane->last_range_bytes = last_range_bytes;
    lane->gap_bytes = gap_bytes;
    dispatch(lane, NULL);
    unlock(lane);
}

void lane_read_totals(Lane *lane, LaneTotals *copy) {
    lock(lane);
    const LaneTotals *totals = &lane->totals;
    *copy = (LaneTotals){
        .at_ns = totals->at_ns,
        .busy_ns = totals->busy_ns,
        .receiving_ns = totals->receiving_ns,
        .backlog_ns = totals->backlog_ns,
        .responses = totals->responses,
        .response_bytes = totals->response_bytes,
        .latency_ns = totals->latency_ns,
        .least_latency_ns = totals->least_latency_ns,
        .bytes = atomic_load(&totals->bytes),
    };
    unlock(lane);
}

Refusal lane_accept(Exchange *exchange, const Bytes *fingerprint, int64_t size,
                    uint64_t latency_ns) {
    Job *job = exchange->job;
    Lane *lane = job->lane;
    const Bytes *head = &exchange->outcome.head;
    lock(lane);
    if (job->size < 0) {
        if (bytes_append(&job->fingerprint, fingerprint->data, fingerprint->size) &&
            bytes_append(&job->first_head, head->data, head->size))
            job->size = size;
        else fail(job, ENOMEM);
    }
    bool agrees = size == job->size && !strcmp(fingerprint->data, job->fingerprint.data);
    if (agrees) {
        exchange->is_receiving = true;
        lane->receiving++;
        job->responses++;
        LaneTotals *totals = &lane->totals;
        if (!totals->responses++ || latency_ns < totals->least_latency_ns)
            totals->least_latency_ns = latency_ns;
        totals->latency_ns += latency_ns;
        totals->response_bytes += exchange->last + 1 - exchange->offset;
    }
    unlock(lane);
    return agrees ? NOT_REFUSED : OTHER_VERSION;
}

static bool give_back(Job *job, Span span) {
    if (job->span_count == job->span_capacity) {
        Span *larger = reallocarray(job->spans, 2 * job->span_capacity + 1, sizeof(Span));
        if (!larger) return false;
        job->spans = larger;
        job->span_capacity = 2 * job->span_capacity + 1;
    }
    job->spans[job->span_count++] = span;
    return true;
}

void lane_end_exchange(Exchange *exchange) {
    Job *job = exchange->job;
    Lane *lane = job->lane;
    Outcome *outcome = &exchange->outcome;
    lock(lane);
    lane->exchanges--;
    lane->receiving -= exchange->is_receiving;
    exchange->worker->load--;

    if (!job->is_read || outcome->curl_code || outcome->refusal) {
        stop(job);
        if (!job->has_outcome) {
            job->outcome = *outcome;
            job->has_outcome = true;
            *outcome = (Outcome){0};
        }
    }
    /* A server may also send less than was asked for, and say so. That is no failure. */
    if (exchange->position < exchange->span.end) {
        if (!give_back(job, (Span){exchange->position, exchange->span.end})) fail(job, ENOMEM);
        if (!job->is_stopped && !job->is_queued) enqueue(job, true);
    }
    dispatch(lane, exchange->worker);
    unlock(lane);
}

void lane_settle(Exchange *exchange) {
    Job *job = exchange->job;
    Lane *lane = job->lane;
    lock(lane);
    if (exchange->status) fail(job, exchange->status);
    job->exchanges--;
    report_if_over(job);
    unlock(lane);
    outcome_free(&exchange->outcome);
    free(exchange);
}
