/* Waits for the application's GPU work without blocking anyone: one thread polls the events. */
#pragma once

#include "driver.h"
#include "threads.h"

typedef struct Fence {
    Letter letter;
    long number;
    int device, status;
    CUstream stream; /* what it was recorded on, if `ordered` */
    bool ordered;    /* it cannot pass before an earlier fence of that stream */
    CUevent event;
} Fence;

typedef struct {
    Mailbox passed;
    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    Letter *arrivals, **last_arrival;
    pthread_t thread;
    bool running, closing;
} Watcher;

bool watcher_open(Watcher *);
void watcher_close(Watcher *);

/* Marks the work that a stream or an event stands for now. Returns 0 if it is already done,
 * CUDA_ERROR_NOT_READY if `number` will come through the mailbox, and otherwise a status as in
 * device.h. A negative number only asks. Leaves the caller's current context as it was. */
int watcher_add(Watcher *, int device, void *handle, bool is_event, long number);
