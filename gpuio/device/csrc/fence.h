/* Waits for the application's GPU work without blocking any caller. Each fence is an event of
 * gpuio's own, and one thread polls them all. */
#pragma once

#include "driver.h"
#include "completion_queue.h"
#include "threads.h"

typedef struct Fence {
    Completion completion;
    long number;
    int device, status;
    CUstream stream; /* If `ordered`, the event was recorded on this stream. */
    bool ordered;    /* The fence cannot pass before an earlier fence of that stream. */
    CUevent event;
} Fence;

typedef struct {
    CompletionQueue passed;
    pthread_mutex_t mutex; /* This guards the members below. */
    pthread_cond_t changed;
    Completion *new_fences, **new_fences_end;
    pthread_t thread;
    bool running, closing;
} FenceWatcher;

bool watcher_open(FenceWatcher *);
void watcher_close(FenceWatcher *);

/* Adds a fence behind the work that a stream or an event stands for now. Returns 0 if that work is
 * already done, and CUDA_ERROR_NOT_READY if a fence with this `number` will be posted to `passed`.
 * Any other result is a status, as in device.h. With a negative `number` it only queries, and adds
 * no fence. It leaves the caller's current context unchanged. */
int watcher_add(FenceWatcher *, int device, void *handle, bool is_event, long number);
