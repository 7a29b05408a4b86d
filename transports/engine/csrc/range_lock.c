#include "range_lock.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
/* Each lock links to the one before it, whether that is held or still waiting. */
static RangeLock *newest;

static void reset_after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    released = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    newest = NULL;
}

__attribute__((constructor)) static void register_fork_handler(void) {
    pthread_atfork(NULL, NULL, reset_after_fork);
}

static int by_start(const void *left, const void *right) {
    uint64_t a = ((const ByteRange *)left)->start, b = ((const ByteRange *)right)->start;
    return (a > b) - (a < b);
}

/* The ranges of both locks must be sorted. */
static bool overlap(const RangeLock *a, const RangeLock *b) {
    for (size_t i = 0, j = 0; i < a->count && j < b->count;) {
        if (a->ranges[i].end <= b->ranges[j].start) i++;
        else if (b->ranges[j].end <= a->ranges[i].start) j++;
        else return true;
    }
    return false;
}

static bool must_wait(const RangeLock *lock) {
    for (const RangeLock *earlier = lock->next; earlier; earlier = earlier->next)
        if (earlier->drive == lock->drive && overlap(earlier, lock)) return true;
    return false;
}

void range_lock_acquire(RangeLock *lock) {
    qsort(lock->ranges, lock->count, sizeof(ByteRange), by_start);
    pthread_mutex_lock(&mutex);
    lock->next = newest;
    newest = lock;
    while (must_wait(lock)) pthread_cond_wait(&released, &mutex);
    pthread_mutex_unlock(&mutex);
}

void range_lock_release(RangeLock *lock) {
    pthread_mutex_lock(&mutex);
    RangeLock **link = &newest;
    while (*link != lock) link = &(*link)->next;
    *link = lock->next;
    pthread_cond_broadcast(&released);
    pthread_mutex_unlock(&mutex);
}
