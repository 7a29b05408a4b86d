#define _GNU_SOURCE
#include "fence.h"

#include <errno.h>
#include <stdlib.h>

#include "capture.h"

enum { MIN_POLL_NS = 20000, MAX_POLL_NS = 250000, REMEMBERED_STREAMS = 16 };

bool watcher_open(FenceWatcher *watcher) {
    pthread_mutex_init(&watcher->mutex, NULL);
    pthread_cond_init(&watcher->changed, NULL);
    watcher->new_fences_end = &watcher->new_fences;
    return completion_queue_open(&watcher->passed);
}

/* Posts the fences that have passed, and returns the end of the list of the others. Once a fence of
 * a stream is found waiting, the later ones of that stream are not queried. */
static Completion **poll_fences(FenceWatcher *watcher, Completion **link) {
    Fence *blocked[REMEMBERED_STREAMS];
    size_t blocked_count = 0;
    for (Fence *fence; (fence = (Fence *)*link);) {
        bool is_blocked = false;
        for (size_t i = 0; fence->ordered && i < blocked_count; i++)
            is_blocked |=
                blocked[i]->stream == fence->stream && blocked[i]->device == fence->device;
        if (!is_blocked) {
            driver_enter(fence->device);
            fence->status = driver_of(fence->device)->EventQuery(fence->event);
            if (fence->status != CUDA_ERROR_NOT_READY) {
                *link = fence->completion.next;
                driver_of(fence->device)->EventDestroy(fence->event);
                completion_queue_post(&watcher->passed, &fence->completion);
                continue;
            }
            if (fence->ordered && blocked_count < REMEMBERED_STREAMS)
                blocked[blocked_count++] = fence;
        }
        link = &fence->completion.next;
    }
    return link;
}

static void *watch(void *argument) {
    FenceWatcher *watcher = argument;
    init_thread("gpuio-fences");
    Completion *waiting = NULL, **end = &waiting;
    long poll_ns = MIN_POLL_NS;
    for (bool closing = false; !closing;) {
        pthread_mutex_lock(&watcher->mutex);
        while (!waiting && !watcher->new_fences && !watcher->closing)
            pthread_cond_wait(&watcher->changed, &watcher->mutex);
        if ((*end = watcher->new_fences)) poll_ns = MIN_POLL_NS;
        watcher->new_fences = NULL;
        watcher->new_fences_end = &watcher->new_fences;
        closing = watcher->closing;
        pthread_mutex_unlock(&watcher->mutex);

        end = poll_fences(watcher, &waiting);
        if (waiting) sleep_ns(poll_ns);
        poll_ns = MIN(poll_ns + poll_ns / 8, MAX_POLL_NS);
    }
    for (Fence *fence; (fence = (Fence *)waiting); free(fence)) {
        waiting = fence->completion.next;
        driver_of(fence->device)->EventDestroy(fence->event);
    }
    return NULL;
}

/* Makes `copy` pass when the work that `original` stands for now is done. The application may
 * record its own event again, so the watcher cannot poll that one. */
static int copy_event(const Driver *gpu, CUevent copy, CUevent original) {
    CUstream stream;
    int status = gpu->StreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
    if (status) return status;
    status = gpu->StreamWaitEvent(stream, original, 0);
    if (!status) status = gpu->EventRecord(copy, stream);
    gpu->StreamDestroy(stream);
    return status;
}

static int register_fence(FenceWatcher *watcher, Fence *fence) {
    pthread_mutex_lock(&watcher->mutex);
    int status = watcher->running ? 0 : start_thread(&watcher->thread, watch, watcher);
    if (!status) {
        watcher->running = true;
        *watcher->new_fences_end = &fence->completion;
        watcher->new_fences_end = &fence->completion.next;
        pthread_cond_signal(&watcher->changed);
    }
    pthread_mutex_unlock(&watcher->mutex);
    return status;
}

static int add_in_context(FenceWatcher *watcher, int device, void *handle, bool is_event,
                          long number) {
    const Driver *gpu = driver_of(device);
    int status = is_event ? gpu->EventQuery(handle) : query_unless_captured(gpu, handle);
    if (status != CUDA_ERROR_NOT_READY) return -status;
    if (number < 0) return status;

    Fence *fence = malloc(sizeof *fence);
    if (!fence) return ENOMEM;
    *fence = (Fence){.number = number, .device = device, .stream = handle,
                     .ordered = !is_event && (uintptr_t)handle != CU_STREAM_PER_THREAD};
    status = -gpu->EventCreate(&fence->event, CU_EVENT_DISABLE_TIMING);
    if (!status)
        status = is_event ? -copy_event(gpu, fence->event, handle)
                          : -gpu->EventRecord(fence->event, handle);
    if (!status) status = register_fence(watcher, fence);
    if (!status) return CUDA_ERROR_NOT_READY;
    if (fence->event) gpu->EventDestroy(fence->event);
    free(fence);
    return status;
}

int watcher_add(FenceWatcher *watcher, int device, void *handle, bool is_event, long number) {
    SavedThreadState saved;
    int status = -driver_push(device, &saved);
    if (!status) status = add_in_context(watcher, device, handle, is_event, number);
    driver_pop(&saved);
    return status;
}

void watcher_close(FenceWatcher *watcher) {
    pthread_mutex_lock(&watcher->mutex);
    bool running = watcher->running;
    watcher->running = false;
    watcher->closing = true;
    pthread_cond_signal(&watcher->changed);
    pthread_mutex_unlock(&watcher->mutex);
    if (running) pthread_join(watcher->thread, NULL);
    for (Completion *completion = completion_queue_take_all(&watcher->passed), *next; completion;
         completion = next) {
        next = completion->next;
        free(completion);
    }
    completion_queue_close(&watcher->passed);
}
