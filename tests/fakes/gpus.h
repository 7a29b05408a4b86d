/* The two simulated GPUs behind a stand-in driver.
 *
 * Each stream is a thread that lags behind its caller, and the host cannot touch device memory. So
 * code that forgets to wait, or that confuses the two kinds of memory, fails as it would on a
 * GPU. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { DEVICES = 2, HOST = -1, PAGE = 4096 };
enum { NOT_READY = 600, ILLEGAL_ADDRESS = 700 }; /* Both vendors use these values. */

/* Tests set these. */
atomic_int standin_lag_us = 20, standin_fail_copies, standin_pooled, standin_shares_pools;
/* While this is set, no stream runs its next piece of work. */
atomic_int standin_paused;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progressed = PTHREAD_COND_INITIALIZER;
#define LOCKED                                                                                     \
    for (int once = !pthread_mutex_lock(&mutex); once; once = pthread_mutex_unlock(&mutex))

/* Memory */

typedef struct Region {
    struct Region *next;
    /* Callers see `start`. The data is at `bytes`, which differs for device memory. */
    char *start, *bytes;
    size_t size;
    int device, context;
    bool is_pooled; /* It behaves like memory from a pool or from cuMemMap. */
    bool is_shared; /* The other GPU has been granted access to this pooled memory. */
} Region;
static Region *regions;

static Region find_region(const void *address, size_t size) {
    Region found = {0};
    const char *at = address;
    LOCKED for (Region *region = regions; region; region = region->next)
        if (region->start <= at && at + size <= region->start + region->size) found = *region;
    return found;
}

static bool is_managed(Region region) {
    return region.start && region.start == region.bytes && region.device != HOST;
}

/* Returns where the data of an address in a region really is, or NULL if there is no region. */
static char *bytes_of(Region region, const char *address) {
    return region.start ? region.bytes + (address - region.start) : NULL;
}

static int add_region(char *start, char *bytes, size_t size, int device, int context) {
    Region *region = malloc(sizeof *region);
    LOCKED {
        *region = (Region){regions,
                           start,
                           bytes,
                           size,
                           device,
                           context,
                           standin_pooled && start != bytes,
                           standin_shares_pools};
        regions = region;
    }
    return 0;
}

static Region remove_region(void *start) {
    Region found = {0};
    LOCKED for (Region **link = &regions, *region; (region = *link); link = &region->next) {
        if (region->start != start) continue;
        found = *region;
        *link = region->next;
        free(region);
        break;
    }
    return found;
}

static char *map(size_t size, int protection) {
    return mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

/* Streams. None is ever freed, since queued work may still name it. */

typedef struct Stream Stream;
/* A point in a stream: after the first `count` pieces of work. An event holds one. */
typedef struct { Stream *stream; unsigned long count; } StreamPosition;

typedef struct Work {
    struct Work *next;
    int (*run)(struct Work *);
    char *to, *from;
    size_t size;
    void (*function)(void *);
    StreamPosition position;
    uint64_t ticket;
    int to_gpu, device;
    /* On a blocking stream, the work waits for this position of the default stream. */
    StreamPosition after;
} Work;

struct Stream {
    Stream *older; /* This links all the streams that have ever had work. */
    int device, error;
    Work *first, **last;
    unsigned long queued, done;
    bool blocking, running, destroyed;
    atomic_int capture; /* This is the state that StreamIsCapturing reports. */
    pthread_cond_t has_work;
};

static Stream defaults[DEVICES] = {{.device = 0}, {.device = 1}}, *newest;

static int check_position(const StreamPosition *, bool wait);

static void *run_stream(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&mutex);
    while (stream->first || !stream->destroyed) {
        Work *work = stream->first;
        if (!work) {
            pthread_cond_wait(&stream->has_work, &mutex);
            continue;
        }
        pthread_mutex_unlock(&mutex);
        if (standin_lag_us) usleep(standin_lag_us);
        while (standin_paused) usleep(200);
        check_position(&work->after, true);
        int status = work->run(work);
        pthread_mutex_lock(&mutex);
        if (status) stream->error = status;
        stream->first = work->next;
        stream->done++;
        free(work);
        pthread_cond_broadcast(&progressed);
    }
    pthread_mutex_unlock(&mutex);
    return NULL;
}

static int queue(Stream *stream, Work work) {
    Work *queued = memcpy(malloc(sizeof work), &work, sizeof work);
    LOCKED {
        Stream *default_stream = &defaults[stream->device];
        if (stream->blocking)
            queued->after = (StreamPosition){default_stream, default_stream->queued};
        *(stream->first ? stream->last : &stream->first) = queued;
        stream->last = &queued->next;
        stream->queued++;
        pthread_cond_signal(&stream->has_work);
        pthread_t thread;
        if (!stream->running && !pthread_create(&thread, NULL, run_stream, stream))
            pthread_detach(thread);
        if (!stream->running) stream->older = newest, newest = stream;
        stream->running = true;
    }
    return 0;
}

static StreamPosition current_position(Stream *stream) {
    StreamPosition position = {stream, 0};
    LOCKED position.count = stream->queued;
    return position;
}

static int check_position(const StreamPosition *shared, bool wait) {
    int status = 0;
    LOCKED {
        StreamPosition position = *shared;
        while (wait && position.stream && position.stream->done < position.count)
            pthread_cond_wait(&progressed, &mutex);
        if (position.stream)
            status = position.stream->done < position.count ? NOT_READY : position.stream->error;
    }
    return status;
}

static void drain(int device) {
    Stream *stream = NULL;
    LOCKED stream = newest;
    for (; stream; stream = stream->older) {
        StreamPosition position = current_position(stream);
        if (stream->device == device) check_position(&position, true);
    }
}

/* Graph capture, of one stream at a time and in the global mode. A call that the drivers forbid
 * during it fails, and invalidates it. No graph is built. */

enum { MODE_RELAXED = 2, ACTIVE = 1, INVALIDATED = 2 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_IMPLICIT = 906 };

/* Tests set how many of the next event queries, and of the next stream waits, are refused. */
atomic_int standin_refused_queries, standin_refused_waits;

static _Atomic(Stream *) captured;
static __thread int capture_mode;

static int exchange_capture_mode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

static int begin_capture(Stream *stream) {
    stream->capture = ACTIVE;
    captured = stream;
    return 0;
}

static int end_capture(Stream *stream) {
    captured = NULL;
    return atomic_exchange(&stream->capture, 0) == ACTIVE ? 0 : CAPTURE_INVALIDATED;
}

static int invalidate(Stream *stream, int error) {
    atomic_compare_exchange_strong(&stream->capture, &(int){ACTIVE}, INVALIDATED);
    return error;
}

static int check_unsafe_call(void) {
    Stream *stream = captured;
    return stream && capture_mode != MODE_RELAXED ? invalidate(stream, CAPTURE_UNSUPPORTED) : 0;
}

static int check_whole_device(int device) {
    Stream *stream = captured;
    return stream && stream->device == device ? invalidate(stream, CAPTURE_UNSUPPORTED) : 0;
}

static int capture_state(Stream *stream, int *state) {
    Stream *other = captured;
    *state = stream->capture;
    return other && other->blocking && stream == &defaults[other->device] ? CAPTURE_IMPLICIT : 0;
}

/* Returns the error that a capture causes in a query of this stream, or in a wait for it. */
static int check_stream(Stream *stream) {
    int state, error = capture_state(stream, &state);
    Stream *other = captured;
    if (other && (error || state)) return invalidate(other, error ? error : CAPTURE_UNSUPPORTED);
    return check_unsafe_call();
}

static int take_refusal(atomic_int *left) {
    int count = *left;
    while (count > 0 && !atomic_compare_exchange_weak(left, &count, count - 1)) {}
    return count > 0 ? CAPTURE_UNSUPPORTED : 0;
}

static int run_wait(Work *work) { return check_position(&work->position, true); }
static int run_function(Work *work) { work->function(work->to); return 0; }

static int run_copy(Work *work) {
    if (standin_fail_copies) return ILLEGAL_ADDRESS;
    memcpy(work->to, work->from, work->size);
    return 0;
}
