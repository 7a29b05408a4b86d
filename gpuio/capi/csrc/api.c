/* The functions of gpuio.h. Most only pass their arguments to gpuio/capi/_calls.py. A handle is a
 * number that is never used twice, so a stale one is an error and not a crash. In the format
 * strings, K is any pointer or 64-bit count, and y is text that may be NULL. */
#include "capi.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

_Static_assert(sizeof(void *) == 8, "K takes 64 bits");

enum { MAX_STRUCT_BYTES = 4096, PER_THREAD_STREAM = 2 };

static void *new_handle(void) {
    static _Atomic uintptr_t last = (uintptr_t)0x6770 << 48; /* No valid pointer is this high. */
    return (void *)++last;
}

/* Sets *out to a new handle, and then evaluates `result`, which may use *out. If that fails, *out
 * becomes NULL. */
#define MAKE_HANDLE(out, result)                                                                  \
    ({                                                                                            \
        int made = out ? (*out = new_handle(), result) : fail(EINVAL, #out " is NULL");           \
        if (made && out) *out = NULL;                                                             \
        made;                                                                                     \
    })

/* Checks the size at the start of a struct that may come from an older or a newer gpuio.h. */
static int check_struct_size(const void *theirs, const char *name) {
    const size_t given = *(const size_t *)theirs;
    if (given < sizeof given || given % sizeof given || given > MAX_STRUCT_BYTES)
        return fail(EINVAL, "the %s's size is %zu: set it to sizeof(gpuio_%s_t)", name, given, name);
    return 0;
}

/* Copies such a struct into `ours`, which must be all zeros. Fields that we do not know must be
 * zero. */
static int copy_versioned_struct(void *ours, size_t size, const void *theirs, const char *name) {
    if (!theirs) return 0;
    const int result = check_struct_size(theirs, name);
    if (result) return result;
    const size_t given = *(const size_t *)theirs;
    for (size_t at = size; at < given; at++)
        if (((const char *)theirs)[at])
            return fail(E2BIG, "the %s sets a field that only a newer gpuio has", name);
    memcpy(ours, theirs, given < size ? given : size);
    return 0;
}

double gpuio_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static int init(gpuio_context_t context, const gpuio_config_t *given) {
    gpuio_config_t config = {0};
    int result = copy_versioned_struct(&config, sizeof config, given, "config");
    if (result) return result;

    /* A pthread_cancel must wait, since other threads use this one's stack and locks meanwhile. */
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    const sigset_t before = block_program_signals();
    if (!(result = start_interpreter(config.python)) && !(result = load_bridge()))
        result = call_python("init", "(KyyyKKKdK)", context, config.engine, config.device,
                             config.token, config.staging_bytes, config.cache_bytes, config.threads,
                             config.stall_timeout, config.trusted_network);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setcancelstate(cancel_state, NULL);
    return result;
}

int gpuio_init(gpuio_context_t *context, const gpuio_config_t *config) {
    return MAKE_HANDLE(context, init(*context, config));
}

int gpuio_finalize(gpuio_context_t context) { return call_python("finalize", "(K)", context); }

int64_t gpuio_stats(gpuio_context_t context, char *json, size_t size) {
    return call_python("stats", "(KKK)", context, json, size);
}

int gpuio_open(gpuio_context_t context, const char *uri, gpuio_handle_t *handle) {
    return MAKE_HANDLE(handle, call_python("open", "(KyK)", context, uri, *handle));
}

int gpuio_create(gpuio_context_t context, const char *uri, uint64_t size, unsigned flags,
                 gpuio_handle_t *handle) {
    return MAKE_HANDLE(handle,
                       call_python("create", "(KyKIK)", context, uri, size, flags, *handle));
}

int gpuio_close(gpuio_context_t context, gpuio_handle_t handle) {
    return call_python("close", "(KKi)", context, handle, false);
}

int gpuio_discard(gpuio_context_t context, gpuio_handle_t handle) {
    return call_python("close", "(KKi)", context, handle, true);
}

int64_t gpuio_size(gpuio_context_t context, gpuio_handle_t handle) {
    return call_python("size", "(KK)", context, handle);
}

int64_t gpuio_read(gpuio_context_t context, gpuio_handle_t handle, uint64_t offset, void *dst,
                   size_t size) {
    return call_python("transfer", "(KKiKKK)", context, handle, false, offset, dst, size);
}

int64_t gpuio_write(gpuio_context_t context, gpuio_handle_t handle, uint64_t offset,
                    const void *src, size_t size) {
    return call_python("transfer", "(KKiKKK)", context, handle, true, offset, src, size);
}

/* *request is set before the callback can run. It is not touched once the callback may have run,
 * because the callback may free it. */
static int submit(gpuio_context_t context, gpuio_handle_t handle, bool write, uint64_t offset,
                  const void *memory, size_t size, const gpuio_options_t *given,
                  gpuio_request_t *request) {
    gpuio_options_t options = {0};
    gpuio_request_t request_handle = request ? *request = new_handle() : NULL;
    int result = copy_versioned_struct(&options, sizeof options, given, "options");
    if (!result && (uintptr_t)options.stream == PER_THREAD_STREAM && needs_new_thread())
        result = fail(ENOTSUP, "Python's main thread, or a thread with little stack left, cannot "
                      "give its per-thread stream: create a stream");
    if (result && write)
        call_python("note_refused_write", "(KKiy)", context, handle, -result, gpuio_last_error());
    if (!result)
        result = call_python("submit", "(KKiKKK(iIdKKK)K)", context, handle, write, offset, memory,
                             size, options.priority, options.flags, options.deadline,
                             options.stream, options.callback, options.user_data, request_handle);
    if (result && request) *request = NULL;
    return result;
}

int gpuio_read_async(gpuio_context_t context, gpuio_handle_t handle, uint64_t offset, void *dst,
                     size_t size, const gpuio_options_t *options, gpuio_request_t *request) {
    return submit(context, handle, false, offset, dst, size, options, request);
}

int gpuio_write_async(gpuio_context_t context, gpuio_handle_t handle, uint64_t offset,
                      const void *src, size_t size, const gpuio_options_t *options,
                      gpuio_request_t *request) {
    return submit(context, handle, true, offset, src, size, options, request);
}

int64_t gpuio_wait(gpuio_request_t request) { return gpuio_wait_for(request, INFINITY); }

int64_t gpuio_wait_for(gpuio_request_t request, double seconds) {
    return call_python("wait", "(Kd)", request, seconds);
}

int gpuio_route(gpuio_request_t request, gpuio_route_t *route) {
    if (!route) return fail(EFAULT, "the pointer is NULL");
    gpuio_route_t found = {.size = route->size};
    int result = check_struct_size(route, "route");
    if (!result)
        result = call_python("route", "(K(KK)(KK)(KK)(KK))", request, found.transport,
                             sizeof found.transport, found.engine, sizeof found.engine, found.path,
                             sizeof found.path, found.reason, sizeof found.reason);
    if (result) return result;
    memset(route, 0, found.size); /* This clears any fields that only a newer gpuio has. */
    memcpy(route, &found, found.size < sizeof found ? found.size : sizeof found);
    return 0;
}

int gpuio_cancel(gpuio_request_t request) { return call_python("cancel", "(K)", request); }

int gpuio_proxy_create(gpuio_context_t context, const char *uri, size_t element_size,
                       uint64_t count, gpuio_proxy_t *proxy) {
    return gpuio_proxy_create_at(context, uri, element_size, count, 0, 0, proxy);
}

int gpuio_proxy_create_at(gpuio_context_t context, const char *uri, size_t element_size,
                          uint64_t count, uint64_t offset, unsigned flags, gpuio_proxy_t *proxy) {
    return MAKE_HANDLE(proxy, call_python("proxy_create", "(KyKKKIK)", context, uri, element_size,
                                          count, offset, flags, *proxy));
}

int gpuio_proxy_destroy(gpuio_proxy_t proxy) { return call_python("proxy_destroy", "(K)", proxy); }

int gpuio_proxy_prefetch(gpuio_proxy_t proxy, uint64_t start, uint64_t count) {
    return call_python("proxy_prefetch", "(KKK)", proxy, start, count);
}

int gpuio_proxy_sync(gpuio_proxy_t proxy) { return call_python("proxy_sync", "(K)", proxy); }

int gpuio_proxy_read(gpuio_proxy_t proxy, uint64_t start, uint64_t count, void *dst) {
    return call_python("proxy_read", "(KKKK)", proxy, start, count, dst);
}

int gpuio_proxy_write(gpuio_proxy_t proxy, uint64_t start, uint64_t count, const void *src) {
    return call_python("proxy_write", "(KKKK)", proxy, start, count, src);
}

int gpuio_proxy_gather(gpuio_proxy_t proxy, const int64_t *indices, uint64_t count, void *dst) {
    return call_python("proxy_gather", "(KKKK)", proxy, indices, count, dst);
}

int gpuio_proxy_begin_view(gpuio_proxy_t proxy, gpuio_view_t *view) {
    return call_python("proxy_begin_view", "(KKK)", proxy, view, sizeof *view);
}

int gpuio_proxy_end_view(gpuio_proxy_t proxy) {
    return call_python("proxy_end_view", "(K)", proxy);
}
