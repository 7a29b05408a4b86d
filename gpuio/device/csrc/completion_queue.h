/* The queue through which a thread without the GIL reports to an event loop. */
#pragma once

#include <sys/eventfd.h>

#include "threads.h"

/* A node of the queue. It is the first member of whatever is posted, so that a cast finds that. */
typedef struct Completion {
    struct Completion *next;
} Completion;

/* A FIFO whose descriptor is readable while it holds anything. */
typedef struct {
    int fd;
    pthread_mutex_t mutex;
    Completion *first, **last;
    atomic_bool has_entries; /* This is a hint for threads that do not hold the mutex. */
} CompletionQueue;

static inline bool completion_queue_open(CompletionQueue *queue) {
    mutex_init_adaptive(&queue->mutex);
    queue->first = NULL;
    queue->last = &queue->first;
    return (queue->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0;
}

static inline void completion_queue_post(CompletionQueue *queue, Completion *completion) {
    completion->next = NULL;
    pthread_mutex_lock(&queue->mutex);
    bool was_empty = !queue->first;
    *queue->last = completion;
    queue->last = &completion->next;
    queue->has_entries = true;
    pthread_mutex_unlock(&queue->mutex);
    if (was_empty) eventfd_write(queue->fd, 1);
}

static inline Completion *completion_queue_take_all(CompletionQueue *queue) {
    eventfd_t ignored;
    eventfd_read(queue->fd, &ignored);
    pthread_mutex_lock(&queue->mutex);
    Completion *completions = queue->first;
    queue->has_entries = false;
    queue->first = NULL;
    queue->last = &queue->first;
    pthread_mutex_unlock(&queue->mutex);
    return completions;
}

/* The caller must ensure that no thread can post any more. */
static inline void completion_queue_close(CompletionQueue *queue) {
    if (queue->fd >= 0) close(queue->fd);
    queue->fd = -1;
}
