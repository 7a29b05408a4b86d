#include "hold.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static Hold *latest; /* each leads to the earlier ones, whether those are held or wait */

static void forget_the_parent_s(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    released = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    latest = NULL;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_the_parent_s); }

static int by_start(const void *left, const void *right) {
    uint64_t a = ((const Span *)left)->start, b = ((const Span *)right)->start;
    return (a > b) - (a < b);
}

static bool overlap(const Hold *a, const Hold *b) {
    for (size_t i = 0, j = 0; i < a->count && j < b->count;) {
        if (a->spans[i].end <= b->spans[j].start) i++;
        else if (b->spans[j].end <= a->spans[i].start) j++;
        else return true;
    }
    return false;
}

static bool must_wait(const Hold *hold) {
    for (const Hold *earlier = hold->next; earlier; earlier = earlier->next)
        if (earlier->drive == hold->drive && overlap(earlier, hold)) return true;
    return false;
}

void hold_take(Hold *hold) {
    qsort(hold->spans, hold->count, sizeof(Span), by_start);
    pthread_mutex_lock(&mutex);
    hold->next = latest;
    latest = hold;
    while (must_wait(hold)) pthread_cond_wait(&released, &mutex);
    pthread_mutex_unlock(&mutex);
}

void hold_release(Hold *hold) {
    pthread_mutex_lock(&mutex);
    Hold **link = &latest;
    while (*link != hold) link = &(*link)->next;
    *link = hold->next;
    pthread_cond_broadcast(&released);
    pthread_mutex_unlock(&mutex);
}
