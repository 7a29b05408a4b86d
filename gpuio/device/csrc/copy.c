/* Copies between a slot and the GPU, by the GPU's copy engine (DMA) or by gpuio's copy kernel.
 *
 * The copy engine is best for large pieces, but it takes microseconds for each piece and serves
 * them in order. The kernel moves hundreds of pieces at once and bypasses the engine's queue, but
 * it must wait while the application's kernels fill the GPU. So urgent pieces go to the kernel
 * first. If that does not start promptly, the launch is revoked and the copy engine takes over.
 *
 * Only NVIDIA's GPUs have the kernel, so the code that launches it calls `cu` directly. */
#define _GNU_SOURCE
#include <errno.h>

#include "staging.h"
#include "threads.h"

enum {
    /* If the average piece is larger than this, the copy engine is used. */
    MAX_KERNEL_PIECE_BYTES = 256 << 10,
    BLOCK_BYTES = COPY_THREADS * 16,
    /* Bulk work takes fewer, larger blocks, because each first reads its table entry over the
     * bus. */
    BULK_BLOCK_BYTES = 32 << 10,
    KERNEL_START_TIMEOUT_NS = 250000,
    CALLER_WAIT_NS = 250000,
    SPIN_NS = 2000000, /* The wait for an urgent copy spins for this long before it sleeps. */
    POLL_NS = 30000,
};

const char *copy_kernel_ptx;

static CUfunction kernels[MAX_DEVICES];
static atomic_bool load_was_tried[MAX_DEVICES];

/* Returns the copy kernel for this device, or NULL if the driver cannot compile it. */
static CUfunction load_kernel(int device) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (!load_was_tried[device]) {
        pthread_mutex_lock(&mutex);
        CUmodule module;
        const Driver *gpu = driver_of(device);
        if (!load_was_tried[device] && !gpu->ModuleLoadData(&module, copy_kernel_ptx))
            gpu->ModuleGetFunction(&kernels[device], module, "gpuio_copy");
        load_was_tried[device] = true;
        pthread_mutex_unlock(&mutex);
    }
    return kernels[device];
}

/* Alternates between the two streams that begin at the index `first`. */
static CUstream next_stream(Staging *staging, int first) {
    return staging->streams[first + staging->stream_counter++ % 2];
}

/* Records the slot's event behind the copies just queued. If queuing failed with `status`, or the
 * recording fails, it waits for the stream, so that no copy is left in flight. */
static int record_done(StagingSlot *slot, CUstream stream, int status) {
    const Driver *gpu = slot->staging->gpu;
    if (!status) status = gpu->EventRecord(slot->done, stream);
    if (status) driver_drain(gpu, stream);
    slot->stream = stream;
    return -status;
}

/* Waits until the copy that was queued BACKLOG_COPIES earlier is done, and returns its entry in the
 * backlog. The copy engine serves copies in order, so an urgent one waits for all that are queued.
 * A few are enough to keep the bus full. */
static _Atomic(CUevent) *wait_for_backlog(StagingSlot *slot) {
    Backlog *backlog = &slot->staging->backlogs[slot->to_gpu];
    for (;; sleep_ns(POLL_NS)) {
        unsigned next = backlog->next;
        _Atomic(CUevent) *entry = &backlog->ends[next % BACKLOG_COPIES];
        CUevent earlier = *entry;
        if ((!earlier || slot->staging->gpu->EventQuery(earlier) != CUDA_ERROR_NOT_READY) &&
            atomic_compare_exchange_strong(&backlog->next, &next, next + 1))
            return entry;
        slot->staging->backlogged_ns = now_ns();
    }
}

/* Starts a copy to or from another GPU's memory, to which this GPU has no access. A plain copy
 * would work only for memory from cuMemAlloc. A copy that names both contexts also works for memory
 * pools and cuMemMap. */
static int start_peer_copy(const StagingSlot *slot, Copy copy, CUstream stream) {
    const Driver *gpu = slot->staging->gpu;
    int other = -1, wanted = CU_POINTER_DEVICE_ORDINAL;
    CUcontext own_context, other_context;
    int status = gpu->PointerGetAttributes(1, &wanted, &(void *){&other}, copy.at);
    if (!status) status = driver_context(other, &other_context);
    if (!status) status = driver_context(slot->staging->device, &own_context);
    if (status) return status;
    return slot->to_gpu ? gpu->MemcpyPeerAsync(copy.address, own_context, copy.at, other_context,
                                               copy.bytes, stream)
                        : gpu->MemcpyPeerAsync(copy.at, other_context, copy.address, own_context,
                                               copy.bytes, stream);
}

static int start_copy(const StagingSlot *slot, Copy copy, CUstream stream) {
    const Driver *gpu = slot->staging->gpu;
    if (!slot->public.data && slot->public.copy_engine_only)
        return start_peer_copy(slot, copy, stream);
    if (!slot->public.data)
        return slot->to_gpu ? gpu->MemcpyAsync(copy.address, copy.at, copy.bytes, stream)
                            : gpu->MemcpyAsync(copy.at, copy.address, copy.bytes, stream);
    char *host = slot->public.data + copy.at;
    return slot->to_gpu ? gpu->MemcpyHtoDAsync(copy.address, host, copy.bytes, stream)
                        : gpu->MemcpyDtoHAsync(host, copy.address, copy.bytes, stream);
}

/* Starts a copy, and splits it if need be. Callers merge adjacent pieces, but the driver refuses a
 * copy that spans two allocations. */
static int start_split_copy(const StagingSlot *slot, Copy copy, CUstream stream) {
    int status;
    while (((status = start_copy(slot, copy, stream)) & ~FROM_HIP) == CUDA_ERROR_INVALID_VALUE) {
        CUdeviceptr start;
        size_t size;
        if (slot->staging->gpu->MemGetAddressRange(&start, &size, copy.address)) break;
        size_t first = start + size - copy.address;
        if (first >= copy.bytes ||
            (status = start_copy(slot, (Copy){copy.address, copy.at, first}, stream)))
            break;
        copy = (Copy){copy.address + first, copy.at + first, copy.bytes - first};
    }
    return status;
}

/* Gives the slot's copies to the copy engine. Urgent copies share the bulk streams. The engine
 * stays with one stream for as long as that has work, so on a stream of their own they could wait
 * far longer than they do in the queue. */
static int start_copy_engine(StagingSlot *slot) {
    _Atomic(CUevent) *entry = slot->urgent || slot->in_place_bytes ? NULL : wait_for_backlog(slot);
    CUstream stream = next_stream(slot->staging, slot->to_gpu ? UPLOAD : DOWNLOAD);
    int status = 0;
    for (size_t i = 0; i < slot->count && !status; i++)
        status = start_split_copy(slot, slot->public.copies[i], stream);
    status = record_done(slot, stream, status);
    if (entry) *entry = slot->done;
    return status;
}

static int start_kernel(StagingSlot *slot, CUfunction kernel, size_t piece_bytes) {
    Staging *staging = slot->staging;
    CUstream stream = staging->streams[URGENT_KERNEL];
    if (slot->urgent) slot->table->valid = slot->ticket = ++staging->last_ticket;
    else stream = next_stream(staging, BULK_KERNEL);

    int to_gpu = slot->to_gpu;
    void *arguments[] = {&slot->table_on_gpu, &slot->data_on_gpu, &slot->ticket, &to_gpu};
    size_t block_bytes = slot->urgent ? BLOCK_BYTES : BULK_BLOCK_BYTES;
    unsigned blocks_per_piece = MAX(piece_bytes / block_bytes, 1);
    int status = cu.LaunchKernel(kernel, slot->count, blocks_per_piece, 1, COPY_THREADS, 1, 1, 0,
                                 stream, arguments, NULL);
    return record_done(slot, stream, status);
}

/* Returns whether a revoked kernel is still waiting to run. A new launch would queue behind it. */
static bool gpu_is_full(Staging *staging) {
    if (staging->gpu_is_full && !cu.StreamQuery(staging->streams[URGENT_KERNEL]))
        staging->gpu_is_full = false;
    return staging->gpu_is_full;
}

static void begin_copies(StagingSlot *slot, size_t count, bool to_gpu, bool urgent) {
    slot->count = count;
    slot->to_gpu = to_gpu;
    slot->urgent = urgent;
    slot->ticket = 0;
    if (urgent) slot->staging->urgent_ns = now_ns();
}

int copy_start(Slot *public, size_t count, bool to_gpu, bool urgent) {
    StagingSlot *slot = (StagingSlot *)public;
    int status = driver_enter(slot->staging->device);
    if (status) return -status;
    begin_copies(slot, count, to_gpu, urgent);

    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) bytes += public->copies[i].bytes;
    bool kernel_can_reach = public->data ? slot->data_on_gpu != 0 : !public->copy_engine_only;
    bool by_kernel = kernel_can_reach && slot->table_on_gpu &&
                     bytes / count <= MAX_KERNEL_PIECE_BYTES &&
                     (urgent ? !gpu_is_full(slot->staging) : count > 1);
    CUfunction kernel = by_kernel ? load_kernel(slot->staging->device) : NULL;
    return kernel ? start_kernel(slot, kernel, bytes / count) : start_copy_engine(slot);
}

/* Waits for the slot's copies. With `only_if_started`, it returns CUDA_ERROR_NOT_READY if their
 * kernel does not start in time. It polls, because the driver's own waits either occupy a core or
 * wake late. */
static int wait_until_done(StagingSlot *slot, bool only_if_started) {
    const Driver *gpu = slot->staging->gpu;
    int status;
    for (uint64_t start_ns = now_ns();
         (status = gpu->EventQuery(slot->done)) == CUDA_ERROR_NOT_READY;) {
        uint64_t waited = now_ns() - start_ns;
        if (only_if_started && waited > KERNEL_START_TIMEOUT_NS &&
            slot->table->started != slot->ticket)
            break;
        if (slot->urgent && waited < SPIN_NS) spin_briefly();
        else sleep_ns(POLL_NS);
    }
    /* A query that fails says nothing about the copy, which may still be running. */
    if (!status || status == CUDA_ERROR_NOT_READY || driver_is_fatal(status)) return status;
    return driver_drain(gpu, slot->stream);
}

int copy_finish(Slot *public) {
    StagingSlot *slot = (StagingSlot *)public;
    driver_enter(slot->staging->device);
    int status = wait_until_done(slot, slot->ticket != 0);
    if (status != CUDA_ERROR_NOT_READY) return -status;

    /* The kernel has not started in time, so revoke it. If it has started meanwhile, some of its
     * blocks may be copying and others may not. Wait for it then, and copy everything again. */
    slot->table->valid = 0;
    if (slot->table->started != slot->ticket) slot->staging->gpu_is_full = true;
    else if ((status = wait_until_done(slot, false))) return -status;
    if ((status = start_copy_engine(slot))) return status;
    return -wait_until_done(slot, false);
}

static int launch_and_watch(StagingSlot *slot, CUfunction kernel) {
    int status = start_kernel(slot, kernel, slot->public.copies[0].bytes);
    if (status) return EAGAIN; /* A worker will meet the same error, and report it. */
    for (uint64_t until = now_ns() + CALLER_WAIT_NS; now_ns() < until; spin_briefly())
        if ((status = cu.EventQuery(slot->done)) != CUDA_ERROR_NOT_READY) break;
    return status ? EINPROGRESS : 0;
}

int copy_try(Slot *public, bool to_gpu) {
    StagingSlot *slot = (StagingSlot *)public;
    int device = slot->staging->device, status = EAGAIN;
    if (!load_was_tried[device] || !kernels[device] || slot->staging->gpu_is_full) return EAGAIN;
    SavedThreadState saved;
    begin_copies(slot, 1, to_gpu, true);
    if (!driver_push(device, &saved)) status = launch_and_watch(slot, kernels[device]);
    driver_pop(&saved);
    return status;
}
