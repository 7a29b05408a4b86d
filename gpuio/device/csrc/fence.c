#define _GNU_SOURCE
#include "fence.h"

#include <errno.h>
#include <stdlib.h>

#include "capture.h"

enum { SHORTEST_NAP_NS = 20000, LONGEST_NAP_NS = 250000, REMEMBERED_STREAMS = 16 };

bool watcher_open(Watcher *watcher) {
    pthread_mutex_init(&watcher->mutex, NULL);
    pthread_cond_init(&watcher->changed, NULL);
    watcher->last_arrival = &watcher->arrivals;
    return mailbox_open(&watcher->passed);
}

/* Posts the fences that have passed, and returns the end of the list of the others. */
static Letter **poll_fences(Watcher *watcher, Letter **link) {
    Fence *blocked[REMEMBERED_STREAMS];
    size_t blocked_count = 0;
    for (Fence *fence; (fence = (Fence *)*link);) {
        bool behind = false;
        for (size_t i = 0; fence->ordered && i < blocked_count; i++)
            behind |= blocked[i]->stream == fence->stream && blocked[i]->device == fence->device;
        if (!behind) {
            driver_enter(fence->device);
            fence->status = driver_of(fence->device)->EventQuery(fence->event);
            if (fence->status != CUDA_ERROR_NOT_READY) {
                *link = fence->letter.next;
                driver_of(fence->device)->EventDestroy(fence->event);
                mailbox_post(&watcher->passed, &fence->letter);
                continue;
            }
            if (fence->ordered && blocked_count < REMEMBERED_STREAMS)
                blocked[blocked_count++] = fence;
        }
        link = &fence->letter.next;
    }
    return link;
}

static void *watch(void *argument) {
    Watcher *watcher = argument;
    settle_in_thread("gpuio-fences");
    Letter *waiting = NULL, **end = &waiting;
    long nap_ns = SHORTEST_NAP_NS;
    for (bool closing = false; !closing;) {
        pthread_mutex_lock(&watcher->mutex);
        while (!waiting && !watcher->arrivals && !watcher->closing)
            pthread_cond_wait(&watcher->changed, &watcher->mutex);
        if ((*end = watcher->arrivals)) nap_ns = SHORTEST_NAP_NS;
        watcher->arrivals = NULL;
        watcher->last_arrival = &watcher->arrivals;
        closing = watcher->closing;
        pthread_mutex_unlock(&watcher->mutex);

        end = poll_fences(watcher, &waiting);
        if (waiting) nap(nap_ns);
        nap_ns = MIN(nap_ns + nap_ns / 8, LONGEST_NAP_NS);
    }
    for (Fence *fence; (fence = (Fence *)waiting); free(fence)) {
        waiting = fence->letter.next;
        driver_of(fence->device)->EventDestroy(fence->event);
    }
    return NULL;
}

/* The application may record its event again, so take a copy of what it stands for now. */
static int copy_event(const Driver *gpu, CUevent copy, CUevent original) {
    CUstream stream;
    int status = gpu->StreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
    if (status) return status;
    status = gpu->StreamWaitEvent(stream, original, 0);
    if (!status) status = gpu->EventRecord(copy, stream);
    gpu->StreamDestroy(stream);
    return status;
}

static int enlist(Watcher *watcher, Fence *fence) {
    pthread_mutex_lock(&watcher->mutex);
    int status = watcher->running ? 0 : start_thread(&watcher->thread, watch, watcher);
    if (!status) {
        watcher->running = true;
        *watcher->last_arrival = &fence->letter;
        watcher->last_arrival = &fence->letter.next;
        pthread_cond_signal(&watcher->changed);
    }
    pthread_mutex_unlock(&watcher->mutex);
    return status;
}

static int add_in_context(Watcher *watcher, int device, void *handle, bool is_event, long number) {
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
    if (!status) status = enlist(watcher, fence);
    if (!status) return CUDA_ERROR_NOT_READY;
    if (fence->event) gpu->EventDestroy(fence->event);
    free(fence);
    return status;
}

int watcher_add(Watcher *watcher, int device, void *handle, bool is_event, long number) {
    ThreadState callers;
    int status = -driver_push(device, &callers);
    if (!status) status = add_in_context(watcher, device, handle, is_event, number);
    driver_pop(&callers);
    return status;
}

void watcher_close(Watcher *watcher) {
    pthread_mutex_lock(&watcher->mutex);
    bool running = watcher->running;
    watcher->running = false;
    watcher->closing = true;
    pthread_cond_signal(&watcher->changed);
    pthread_mutex_unlock(&watcher->mutex);
    if (running) pthread_join(watcher->thread, NULL);
    for (Letter *letter = mailbox_take_all(&watcher->passed), *next; letter; letter = next) {
        next = letter->next;
        free(letter);
    }
    mailbox_close(&watcher->passed);
}
