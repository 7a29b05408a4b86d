/* gpuio for C99 and later: IO between files, shared memory or servers and host or GPU memory, by
 * priority and deadline. `gpuio config` prints the flags to build with; the manual has a guide.
 *
 * Any function may be called from any thread. One that fails returns a negative errno, and
 * gpuio_last_error() then says why. Handles are checked: a null or closed one returns -EBADF, and
 * no handle's value is used twice.
 *
 * GPU memory and streams must be of the primary context, as the CUDA runtime's are, and not of one
 * from cuCtxCreate. After cudaDeviceReset, gpuio cannot use that GPU again in this process. */
#ifndef GPUIO_H
#define GPUIO_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpuio_context *gpuio_context_t;
typedef struct gpuio_handle *gpuio_handle_t;
typedef struct gpuio_request *gpuio_request_t;
typedef struct gpuio_proxy *gpuio_proxy_t;

/* This is the only final result after which a buffer may still be touched: the device or server has
 * stopped answering. Neither use that buffer again nor free it. gpuio_close, gpuio_discard and
 * gpuio_finalize return this too, while any of their requests is in that state. */
#define GPUIO_STALLED (-ENOTRECOVERABLE)

/* Returns the message of this thread's latest failure. It is valid until the thread's next call. */
const char *gpuio_last_error(void);

/* Returns the time that deadlines are measured by: CLOCK_MONOTONIC, in seconds. */
double gpuio_time(void);

/* Contexts ------------------------------------------------------------------------------------- */

/* A struct that starts with its size grows only at its end, and zero is always the default:
 *
 *     gpuio_config_t config = {.size = sizeof config, .threads = 8};
 *
 * So a program that was built on an older header works with a newer library. The reverse works
 * too, unless the program sets a field that the library lacks. */
typedef struct {
    size_t size;
    const char *engine; /* "auto", "kvikio" or "native" */
    const char *device; /* where proxies cache: "cuda:N", "rocm:N" or "cpu"; by default the GPU */
    const char *token; /* the token that servers require */
    size_t staging_bytes, cache_bytes, threads;
    double stall_timeout;
    const char *python; /* the interpreter to embed, if not that of gpuio's environment */
    size_t trusted_network; /* 1 lets data go in the clear, as RDMA needs, if the server agrees */
} gpuio_config_t;

/* Creates a context. `config` may be NULL. The first call starts Python, unless the process is
 * running it already. */
int gpuio_init(gpuio_context_t *context, const gpuio_config_t *config);

/* Waits for the context's requests and callbacks, and closes everything that was made from it.
 * Returns a failure that nobody has retrieved, or -ECANCELED if it discarded a file that was
 * created and written but never closed. The context is closed in either case. */
int gpuio_finalize(gpuio_context_t context);

/* Writes the statistics as JSON, with every fallback and its reason. Like snprintf, it returns the
 * whole length, even if that did not fit. */
int64_t gpuio_stats(gpuio_context_t context, char *json, size_t size);

/* Files ---------------------------------------------------------------------------------------- */

enum {
    GPUIO_DURABLE = 1,   /* what was written would survive a power cut */
    GPUIO_PARTIAL = 2,   /* a read may stop at the end of the object */
    GPUIO_IDLE = 4,      /* no GPU work uses the buffer, so none is waited for */
    GPUIO_WRITABLE = 8,  /* a proxy may be written */
    GPUIO_UNCHECKED = 16 /* a proxy does not check whether another writer has changed its file */
};

/* Opens a path or a URI that exists. It is opened for writing only when it is first written to. If
 * the name is another file's by then, that write returns -ESTALE. */
int gpuio_open(gpuio_context_t context, const char *uri, gpuio_handle_t *handle);

/* Creates a file of `size` zeros, which grows as it is written. The file takes its name atomically
 * in gpuio_close, unless any write to it failed, was refused or was cancelled. `flags` may be
 * GPUIO_DURABLE. A mem:// region of that size is made at once, if there is none. */
int gpuio_create(gpuio_context_t context, const char *uri, uint64_t size, unsigned flags,
                 gpuio_handle_t *handle);

/* Waits for the handle's requests, and closes it. Returns a failure that nobody has retrieved. The
 * handle is closed in either case. */
int gpuio_close(gpuio_context_t context, gpuio_handle_t handle);

/* Cancels the handle's requests, and closes it. A file that it was creating is discarded. */
int gpuio_discard(gpuio_context_t context, gpuio_handle_t handle);

/* Returns the size of the open file, in bytes. */
int64_t gpuio_size(gpuio_context_t context, gpuio_handle_t handle);

/* These block until they have moved all `size` bytes, and return that count. The memory may be the
 * host's or a GPU's, and is touched only after the work on CUDA's default stream. A read past the
 * end returns -ENODATA. */
int64_t gpuio_read(gpuio_context_t context, gpuio_handle_t handle, uint64_t offset, void *dst,
                   size_t size);
int64_t gpuio_write(gpuio_context_t context, gpuio_handle_t handle, uint64_t offset,
                    const void *src, size_t size);

/* Requests ------------------------------------------------------------------------------------- */

enum { GPUIO_NORMAL = 0, GPUIO_URGENT = 1, GPUIO_BACKGROUND = 2 };

/* A callback is called once, when nothing touches the buffer any more. A context's callbacks run
 * one at a time, on a thread of their own. They may call any function but gpuio_finalize, and must
 * not throw. */
typedef void (*gpuio_callback_t)(gpuio_request_t request, int64_t result, void *user_data);

typedef struct {
    size_t size;
    int priority;
    unsigned flags;  /* GPUIO_DURABLE for a write, GPUIO_PARTIAL for a read, GPUIO_IDLE */
    double deadline; /* by gpuio_time(); past it, the result is -ETIMEDOUT */
    void *stream;    /* the cudaStream_t whose work comes first, if not the default one */
    gpuio_callback_t callback;
    void *user_data;
} gpuio_options_t;

/* These return 0 once the request is queued. If they fail, the callback is never called. `options`
 * may be NULL. `request` may be NULL too. If it is not, you must wait for the request, which frees
 * it. The buffer is in use until a wait gives the result, or the callback is called. */
int gpuio_read_async(gpuio_context_t context, gpuio_handle_t handle, uint64_t offset, void *dst,
                     size_t size, const gpuio_options_t *options, gpuio_request_t *request);
int gpuio_write_async(gpuio_context_t context, gpuio_handle_t handle, uint64_t offset,
                      const void *src, size_t size, const gpuio_options_t *options,
                      gpuio_request_t *request);

/* Waits for the request, frees it, and returns its result. Its callback has returned by then,
 * unless this is called from a callback. */
int64_t gpuio_wait(gpuio_request_t request);

/* As gpuio_wait, but returns -EINPROGRESS after `seconds`, and the request then goes on. With 0
 * seconds it only polls. */
int64_t gpuio_wait_for(gpuio_request_t request, double seconds);

/* The way that a request's bytes took. Each field is text that ends with a zero byte. */
typedef struct {
    size_t size;
    char transport[32]; /* usually the source's scheme, such as "file" */
    char engine[32];    /* what moved the bytes, such as "native" or "kvikio" */
    char path[32];      /* how it moved them, such as "page-cache" or "gds" */
    char reason[1024];  /* why no faster path was taken; empty unless the route is a fallback */
} gpuio_route_t;

/* Waits for the request, and fills in `route`, whose `size` must be set. It does not free the
 * request, so call gpuio_wait afterwards for the result. A callback may call it on its own request.
 * The fields are empty if the request ended before it had a route. */
int gpuio_route(gpuio_request_t request, gpuio_route_t *route);

/* Asks the request to stop. The buffer is in use until the request is done, with -ECANCELED.
 * Returns -EALREADY if it is too late to cancel. */
int gpuio_cancel(gpuio_request_t request);

/* Proxies: arrays that are fetched as they are used, through the context's cache ---------------- */

/* Creates a read-only proxy for the first `count` elements of a source. */
int gpuio_proxy_create(gpuio_context_t context, const char *uri, size_t element_size,
                       uint64_t count, gpuio_proxy_t *proxy);

/* Creates a proxy that starts `offset` bytes into the source. `flags` may have GPUIO_WRITABLE and
 * GPUIO_UNCHECKED. */
int gpuio_proxy_create_at(gpuio_context_t context, const char *uri, size_t element_size,
                          uint64_t count, uint64_t offset, unsigned flags, gpuio_proxy_t *proxy);

/* Ends the proxy's view, syncs the proxy and frees it. */
int gpuio_proxy_destroy(gpuio_proxy_t proxy);

/* Begins to bring elements into the cache of config.device, in the background. A read uses the
 * cache of the device that it reads into, so for reads into host memory, set that to "cpu". */
int gpuio_proxy_prefetch(gpuio_proxy_t proxy, uint64_t start, uint64_t count);

/* Waits for the prefetches so far, and makes what was written durable. */
int gpuio_proxy_sync(gpuio_proxy_t proxy);

/* Each pointer may be to host or GPU memory. An element out of range returns -ERANGE. */
int gpuio_proxy_read(gpuio_proxy_t proxy, uint64_t start, uint64_t count, void *dst);
int gpuio_proxy_write(gpuio_proxy_t proxy, uint64_t start, uint64_t count, const void *src);
/* Reads the elements at `indices`. A negative index counts from the end. */
int gpuio_proxy_gather(gpuio_proxy_t proxy, const int64_t *indices, uint64_t count, void *dst);

/* This holds the bytes of a gpuio::array<T> of <gpuio/device.cuh>. Pass its address to
 * cudaLaunchKernel. */
typedef struct {
    uint64_t opaque[4];
} gpuio_view_t;

/* Until the view ends, kernels can index the proxy. A proxy has one view at a time. */
int gpuio_proxy_begin_view(gpuio_proxy_t proxy, gpuio_view_t *view);

/* Waits for the GPU's work so far, writes back what kernels stored, and returns any failure of the
 * view. */
int gpuio_proxy_end_view(gpuio_proxy_t proxy);

#ifdef __cplusplus
}
#endif

#endif
