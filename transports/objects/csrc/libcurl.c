/* Loads libcurl, and keeps a fork from copying its state while a thread is changing that. */
#define _GNU_SOURCE
#include "libcurl.h"

#include <dlfcn.h>

#include "threads.h"

enum { FORK_WAITS_S = 2 };

Libcurl curl;

static pthread_mutex_t load_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t fork_lock;
static __thread bool fork_holds_lock;

static void init_fork_lock(void) {
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
#ifdef __GLIBC__ /* Busy workers would otherwise never all be outside at once. */
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
#endif
    pthread_rwlock_init(&fork_lock, &attributes);
}

/* The wait has a limit, because a worker may be in a callback that waits for a GPU. */
static void before_fork(void) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += FORK_WAITS_S;
    fork_holds_lock = !pthread_rwlock_timedwrlock(&fork_lock, &limit);
}

static void in_parent(void) {
    if (fork_holds_lock) pthread_rwlock_unlock(&fork_lock);
}

static void in_child(void) {
    init_fork_lock();
    pthread_mutex_init(&load_mutex, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    init_fork_lock();
    pthread_atfork(before_fork, in_parent, in_child);
}

void libcurl_enter(void) { pthread_rwlock_rdlock(&fork_lock); }

void libcurl_leave(void) { pthread_rwlock_unlock(&fork_lock); }

static const char *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) return dlerror();
    Libcurl found;
#define FIND(result, name, ...)                                                                    \
    if (!(found.name = dlsym(library, "curl_" #name))) return "it has no curl_" #name;
    CURL_FUNCTIONS(FIND)
    if (found.global_init(CURL_GLOBAL_DEFAULT)) return "curl_global_init failed";
    curl = found;
    return NULL;
}

const char *libcurl_load(const char *path) {
    libcurl_enter();
    pthread_mutex_lock(&load_mutex);
    const char *failure = curl.version ? NULL : load(path);
    pthread_mutex_unlock(&load_mutex);
    libcurl_leave();
    return failure;
}
