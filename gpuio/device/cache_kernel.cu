// The kernel that runs a task of line_cache.h. `make ptx` rebuilds the PTX.
#include "csrc/line_cache.h"

enum : unsigned { WARP = 32, FULL_MASK = ~0u, LOADS_IN_FLIGHT = 4 };

__device__ static CopySpan span_of_lane(CopySpan own, unsigned lane) {
    return {__shfl_sync(FULL_MASK, own.to, lane), __shfl_sync(FULL_MASK, own.from, lane),
            __shfl_sync(FULL_MASK, own.bytes, lane)};
}

// Each lane of the warp has looked up one span, and the whole warp copies each of them in turn. If
// all are aligned, several loads are issued before their stores, to hide their latency.
__device__ static void copy_together(CopySpan own) {
    const unsigned lane = threadIdx.x % WARP;
    if (__any_sync(FULL_MASK, (own.to | own.from | own.bytes) % sizeof(Word128))) {
#pragma unroll 1
        for (unsigned source = 0; source < WARP; source++) {
            const CopySpan span = span_of_lane(own, source);
            copy_bytes(span.to, span.from, span.bytes, {lane, WARP});
        }
        return;
    }
#pragma unroll 1
    for (unsigned source = 0; source < WARP; source += LOADS_IN_FLIGHT) {
        Word128 loaded[LOADS_IN_FLIGHT], *to[LOADS_IN_FLIGHT];
        for (unsigned k = 0; k < LOADS_IN_FLIGHT; k++) {
            const CopySpan span = span_of_lane(own, source + k);
            to[k] = lane * sizeof(Word128) < span.bytes ? (Word128 *)span.to + lane : nullptr;
            if (to[k]) loaded[k] = ((const Word128 *)span.from)[lane];
        }
        for (unsigned k = 0; k < LOADS_IN_FLIGHT; k++)
            if (to[k]) *to[k] = loaded[k];
    }
}

extern "C" __global__ void __launch_bounds__(TASK_THREADS, 4) gpuio_cache(const CacheTask task) {
    const ThreadGroup group = {threadIdx.x % threads_per_item(task.kind),
                               threads_per_item(task.kind)};
    const unsigned per_block = TASK_THREADS / group.count;
    const int64_t step = (int64_t)gridDim.x * per_block;
    for (int64_t first = (int64_t)blockIdx.x * per_block; first < task.items; first += step) {
        const int64_t item = first + threadIdx.x / group.count;
        if (task.kind == FETCH_ROWS)
            copy_together(item < task.items ? row_span(&task, item) : CopySpan{});
        else if (item < task.items) run_item(&task, item, group);
    }
}
