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
    atomic_size_t length; /* This is a hint for threads that do not hold the mutex. */
} CompletionQueue;

static inline bool completion_queue_open(CompletionQueue *queue) {
    mutex_init_adaptive(&queue->mutex);
    queue->first = NULL;
    queue->last = &queue->first;
    return (queue->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0;
}

/* Inserts a list of completions that ends with NULL, at either end of the queue. */
static inline void completion_queue_insert(CompletionQueue *queue, Completion *first,
                                           bool at_front) {
    size_t count = 1;
    Completion *last = first;
    for (; last->next; last = last->next) count++;
    pthread_mutex_lock(&queue->mutex);
    bool was_empty = !queue->first;
    Completion **link = at_front ? &queue->first : queue->last;
    if (!(last->next = *link)) queue->last = &last->next;
    *link = first;
    queue->length += count;
    pthread_mutex_unlock(&queue->mutex);
    if (was_empty) eventfd_write(queue->fd, 1);
}

static inline void completion_queue_post_all(CompletionQueue *queue, Completion *first) {
    completion_queue_insert(queue, first, false);
}

/* Returns completions that were taken, so that they are the first to be taken again. */
static inline void completion_queue_put_back(CompletionQueue *queue, Completion *first) {
    completion_queue_insert(queue, first, true);
}

static inline void completion_queue_post(CompletionQueue *queue, Completion *completion) {
    completion->next = NULL;
    completion_queue_post_all(queue, completion);
}

static inline Completion *completion_queue_take_all(CompletionQueue *queue) {
    eventfd_t ignored;
    eventfd_read(queue->fd, &ignored);
    pthread_mutex_lock(&queue->mutex);
    Completion *completions = queue->first;
    queue->length = 0;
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
