/* Takes what a worker's connections receive to a GPU.
 *
 * A worker appends the bytes of all its connections to one slot, each with an entry in the slot's
 * table of copies. So it holds at most two slots of a GPU, however many connections it has. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "http.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { MIN_UNCACHED_BYTES = 8 << 10 };

/* Copies without filling the core's cache, which the sockets' data and the cipher need. The CPU
 * never reads these bytes again. */
static void copy_past_cache(char *to, const char *from, size_t bytes) {
    size_t done = 0;
#ifdef __SSE2__
    done = MIN(-(uintptr_t)to % CACHE_LINE_BYTES, bytes);
    memcpy(to, from, done);
    for (; done + CACHE_LINE_BYTES <= bytes; done += CACHE_LINE_BYTES)
        for (size_t at = done; at < done + CACHE_LINE_BYTES; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    _mm_sfence();
#endif
    memcpy(to + done, from + done, bytes - done);
}

/* Releases the batch's slot, and settles the exchanges that were waiting only for this batch. */
static void release(Worker *worker, Batch *batch, int status) {
    device->release(batch->slot);
    batch->slot = NULL;
    for (size_t i = 0; i < batch->count; i++) {
        Exchange *owner = batch->owners[i];
        if (status) owner->status = status;
        if (--owner->batches || !owner->is_over) continue;
        worker->unsettled--;
        lane_settle(owner);
    }
}

static void finish_copying(Worker *worker, Stage *stage) {
    Batch *batch = stage->copying;
    if (batch->slot) release(worker, batch, device->finish(batch->slot));
}

/* Starts the copies of the batch that was filling, and then frees the other to be filled. */
static void launch(Worker *worker, Stage *stage) {
    Batch *batch = stage->filling;
    if (!batch->slot) return;
    int status = device->start(batch->slot, batch->count, true, batch->is_urgent);
    if (status) release(worker, batch, status);
    batch->since_ns = now_ns();
    finish_copying(worker, stage);
    stage->filling = stage->copying;
    stage->copying = batch;
}

bool staged_flush(Worker *worker, uint64_t before_ns) {
    bool holds_slot = false;
    for (Stage *stage = worker->stages; stage; stage = stage->next) {
        if (stage->filling->since_ns < before_ns) launch(worker, stage);
        if (stage->copying->since_ns < before_ns) finish_copying(worker, stage);
        holds_slot |= stage->filling->slot || stage->copying->slot;
    }
    return holds_slot;
}

static Stage *stage_for(Worker *worker, Staging *staging) {
    Stage *stage = worker->stages;
    while (stage && stage->staging != staging) stage = stage->next;
    if (stage || !(stage = calloc(1, sizeof *stage))) return stage;
    stage->staging = staging;
    stage->filling = &stage->batches[0];
    stage->copying = &stage->batches[1];
    stage->next = worker->stages;
    return worker->stages = stage;
}

/* A thread must not wait for a slot while it holds one, so if none is free it gives up its own. */
static int begin_batch(Worker *worker, Stage *stage, bool is_urgent) {
    SlotQuota quota = is_urgent ? QUOTA_URGENT : QUOTA_BULK;
    Slot *slot;
    if (!worker->stages->next) device->bind_thread(stage->staging);
    int status = device->acquire(stage->staging, quota, false, &slot);
    if (status == EAGAIN) {
        staged_flush(worker, UINT64_MAX);
        status = device->acquire(stage->staging, quota, true, &slot);
    }
    if (status) return status;
    Batch *batch = stage->filling;
    batch->slot = slot;
    batch->count = batch->bytes = 0;
    batch->capacity = device->chunk_bytes(stage->staging);
    batch->since_ns = now_ns();
    batch->is_urgent = is_urgent;
    return 0;
}

int staged_append(Exchange *exchange, uint64_t address, const char *data, size_t bytes) {
    Worker *worker = exchange->worker;
    Job *job = exchange->job;
    Stage *stage = stage_for(worker, job->staging);
    if (!stage) return ENOMEM;
    while (bytes) {
        int status = stage->filling->slot ? 0 : begin_batch(worker, stage, job->is_urgent);
        if (status) return status;
        Batch *batch = stage->filling;
        if (!batch->slot->pinned) job->is_unpinned = true;
        size_t count = MIN(bytes, batch->capacity - batch->bytes);
        char *to = batch->slot->data + batch->bytes;
        if (count >= MIN_UNCACHED_BYTES) copy_past_cache(to, data, count);
        else memcpy(to, data, count);

        Copy *last = batch->count ? &batch->slot->copies[batch->count - 1] : NULL;
        if (last && batch->owners[batch->count - 1] == exchange &&
            last->address + last->bytes == address) {
            last->bytes += count;
        } else {
            batch->slot->copies[batch->count] = (Copy){address, batch->bytes, count};
            batch->owners[batch->count++] = exchange;
            exchange->batches++;
        }
        batch->bytes += count;
        if (batch->bytes == batch->capacity || batch->count == MAX_COPIES) launch(worker, stage);
        address += count, data += count, bytes -= count;
    }
    return 0;
}

void staged_free(Worker *worker) {
    for (Stage *stage; (stage = worker->stages); free(stage)) worker->stages = stage->next;
}
