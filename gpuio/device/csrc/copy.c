/* Copies between a slot and the GPU, by the copy engine or by the copy kernel.
 *
 * The engine is best for large pieces, but takes microseconds for each and serves them in turn.
 * The kernel moves hundreds at once and passes the engine's queue, but must wait when the
 * application's kernels fill the GPU. So urgent pieces go to the kernel first, and are revoked
 * and given to the engine if it does not start promptly. Only `cu` has kernels to launch. */
#define _GNU_SOURCE
#include <errno.h>

#include "staging.h"
#include "threads.h"

enum {
    KERNEL_PIECE_BYTES = 256 << 10, /* on average; larger pieces are the engine's */
    BLOCK_BYTES = COPY_THREADS * 16,
    BULK_BLOCK_BYTES = 32 << 10, /* each block first reads its table entry over the bus */
    KERNEL_PATIENCE_NS = 250000,
    CALLERS_PATIENCE_NS = 250000,
    SPIN_NS = 2000000, /* how long an urgent copy is awaited without sleeping */
    NAP_NS = 30000,
};

const char *copy_kernel_ptx;

static CUfunction kernels[MAX_DEVICES];
static atomic_bool tried[MAX_DEVICES];

/* The kernel for this device, or NULL if the driver cannot compile it. */
static CUfunction load_kernel(int device) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (!tried[device]) {
        pthread_mutex_lock(&mutex);
        CUmodule module;
        const Driver *gpu = driver_of(device);
        if (!tried[device] && !gpu->ModuleLoadData(&module, copy_kernel_ptx))
            gpu->ModuleGetFunction(&kernels[device], module, "gpuio_copy");
        tried[device] = true;
        pthread_mutex_unlock(&mutex);
    }
    return kernels[device];
}

static CUstream either_stream(Staging *staging, int first) {
    return staging->streams[first + staging->turn++ % 2];
}

static int mark_end(StagingSlot *slot, CUstream stream, int status) {
    const Driver *gpu = slot->staging->gpu;
    if (!status) status = gpu->EventRecord(slot->done, stream);
    if (status) driver_drain(gpu, stream);
    slot->stream = stream;
    return -status;
}

/* The engine serves copies in turn, so an urgent one waits for all that are queued. A few keep the
 * bus full: wait until the one that was queued that many places back is done. */
static _Atomic(CUevent) *await_place(StagingSlot *slot) {
    Backlog *backlog = &slot->staging->backlogs[slot->to_gpu];
    for (;; nap(NAP_NS)) {
        unsigned next = backlog->next;
        _Atomic(CUevent) *place = &backlog->ends[next % BACKLOG_COPIES];
        CUevent earlier = *place;
        if ((!earlier || slot->staging->gpu->EventQuery(earlier) != CUDA_ERROR_NOT_READY) &&
            atomic_compare_exchange_strong(&backlog->next, &next, next + 1))
            return place;
        slot->staging->backlogged_ns = now_ns();
    }
}

/* Without access to the other GPU's memory, a plain copy works only if that came from cuMemAlloc.
 * One that names both contexts works for memory pools and cuMemMap too. */
static int start_peer_copy(const StagingSlot *slot, Copy copy, CUstream stream) {
    const Driver *gpu = slot->staging->gpu;
    int other = -1, wanted = CU_POINTER_DEVICE_ORDINAL;
    CUcontext ours, theirs;
    int status = gpu->PointerGetAttributes(1, &wanted, &(void *){&other}, copy.at);
    if (!status) status = driver_context(other, &theirs);
    if (!status) status = driver_context(slot->staging->device, &ours);
    if (status) return status;
    return slot->to_gpu ? gpu->MemcpyPeerAsync(copy.address, ours, copy.at, theirs, copy.bytes, stream)
                        : gpu->MemcpyPeerAsync(copy.at, theirs, copy.address, ours, copy.bytes, stream);
}

static int start_copy(const StagingSlot *slot, Copy copy, CUstream stream) {
    const Driver *gpu = slot->staging->gpu;
    if (!slot->public.data && slot->public.engine_only) return start_peer_copy(slot, copy, stream);
    if (!slot->public.data)
        return slot->to_gpu ? gpu->MemcpyAsync(copy.address, copy.at, copy.bytes, stream)
                            : gpu->MemcpyAsync(copy.at, copy.address, copy.bytes, stream);
    char *host = slot->public.data + copy.at;
    return slot->to_gpu ? gpu->MemcpyHtoDAsync(copy.address, host, copy.bytes, stream)
                        : gpu->MemcpyDtoHAsync(host, copy.address, copy.bytes, stream);
}

/* Neighbouring pieces are joined, and the driver refuses a copy that spans two allocations. */
static int start_joined(const StagingSlot *slot, Copy copy, CUstream stream) {
    int status;
    while (((status = start_copy(slot, copy, stream)) & ~FROM_HIP) == CUDA_ERROR_INVALID_VALUE) {
        CUdeviceptr start;
        size_t size;
        if (slot->staging->gpu->MemGetAddressRange(&start, &size, copy.address)) break;
        size_t first = start + size - copy.address;
        if (first >= copy.bytes || (status = start_copy(slot, (Copy){copy.address, copy.at, first}, stream)))
            break;
        copy = (Copy){copy.address + first, copy.at + first, copy.bytes - first};
    }
    return status;
}

/* Urgent copies share the bulk streams: the engine stays with a stream for as long as that has
 * work, so a stream of their own can wait far longer than a place in the queue does. */
static int start_engine(StagingSlot *slot) {
    _Atomic(CUevent) *place = slot->urgent || slot->borrowed_bytes ? NULL : await_place(slot);
    CUstream stream = either_stream(slot->staging, slot->to_gpu ? UPLOAD : DOWNLOAD);
    int status = 0;
    for (size_t i = 0; i < slot->count && !status; i++)
        status = start_joined(slot, slot->public.copies[i], stream);
    status = mark_end(slot, stream, status);
    if (place) *place = slot->done;
    return status;
}

static int start_kernel(StagingSlot *slot, CUfunction kernel, size_t piece_bytes) {
    Staging *staging = slot->staging;
    CUstream stream = staging->streams[URGENT_KERNEL];
    if (slot->urgent) slot->table->valid = slot->ticket = ++staging->last_ticket;
    else stream = either_stream(staging, BULK_KERNEL);

    int to_gpu = slot->to_gpu;
    void *arguments[] = {&slot->table_on_gpu, &slot->data_on_gpu, &slot->ticket, &to_gpu};
    size_t block_bytes = slot->urgent ? BLOCK_BYTES : BULK_BLOCK_BYTES;
    unsigned blocks_per_piece = MAX(piece_bytes / block_bytes, 1);
    int status = cu.LaunchKernel(kernel, slot->count, blocks_per_piece, 1, COPY_THREADS, 1, 1, 0,
                                 stream, arguments, NULL);
    return mark_end(slot, stream, status);
}

static bool is_crowded(Staging *staging) {
    if (staging->crowded && !cu.StreamQuery(staging->streams[URGENT_KERNEL]))
        staging->crowded = false;
    return staging->crowded;
}

static void describe(StagingSlot *slot, size_t count, bool to_gpu, bool urgent) {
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
    describe(slot, count, to_gpu, urgent);

    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) bytes += public->copies[i].bytes;
    bool in_reach = public->data ? slot->data_on_gpu != 0 : !public->engine_only;
    bool by_kernel = in_reach && slot->table_on_gpu && bytes / count <= KERNEL_PIECE_BYTES &&
                     (urgent ? !is_crowded(slot->staging) : count > 1);
    CUfunction kernel = by_kernel ? load_kernel(slot->staging->device) : NULL;
    return kernel ? start_kernel(slot, kernel, bytes / count) : start_engine(slot);
}

/* Polls, because the driver's own waits either hold a core or wake late. */
static int await_end(StagingSlot *slot, bool only_if_started) {
    const Driver *gpu = slot->staging->gpu;
    int status;
    for (uint64_t began = now_ns(); (status = gpu->EventQuery(slot->done)) == CUDA_ERROR_NOT_READY;) {
        uint64_t waited = now_ns() - began;
        if (only_if_started && waited > KERNEL_PATIENCE_NS && slot->table->started != slot->ticket)
            break;
        if (slot->urgent && waited < SPIN_NS) spin_briefly();
        else nap(NAP_NS);
    }
    /* A query that fails says nothing of the copy, which may still be running. */
    if (!status || status == CUDA_ERROR_NOT_READY || driver_is_fatal(status)) return status;
    return driver_drain(gpu, slot->stream);
}

int copy_finish(Slot *public) {
    StagingSlot *slot = (StagingSlot *)public;
    driver_enter(slot->staging->device);
    int status = await_end(slot, slot->ticket != 0);
    if (status != CUDA_ERROR_NOT_READY) return -status;

    slot->table->valid = 0;
    if (slot->table->started != slot->ticket) slot->staging->crowded = true;
    else if ((status = await_end(slot, false))) return -status; /* some blocks may be copying */
    if ((status = start_engine(slot))) return status;
    return -await_end(slot, false);
}

static int launch_and_watch(StagingSlot *slot, CUfunction kernel) {
    int status = start_kernel(slot, kernel, slot->public.copies[0].bytes);
    if (status) return EAGAIN; /* a worker will meet the error too, and report it */
    for (uint64_t until = now_ns() + CALLERS_PATIENCE_NS; now_ns() < until; spin_briefly())
        if ((status = cu.EventQuery(slot->done)) != CUDA_ERROR_NOT_READY) break;
    return status ? EINPROGRESS : 0;
}

int copy_try(Slot *public, bool to_gpu) {
    StagingSlot *slot = (StagingSlot *)public;
    int device = slot->staging->device, status = EAGAIN;
    if (!tried[device] || !kernels[device] || slot->staging->crowded) return EAGAIN;
    ThreadState callers;
    describe(slot, 1, to_gpu, true);
    if (!driver_push(device, &callers)) status = launch_and_watch(slot, kernels[device]);
    driver_pop(&callers);
    return status;
}
