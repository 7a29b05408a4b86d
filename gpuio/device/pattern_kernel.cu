// This kernel fills GPU memory with the test pattern, or finds where the memory differs from it.
// `make ptx` rebuilds the PTX.
#include "csrc/pattern.h"

extern "C" __global__ void gpuio_pattern(const PatternTask task) {
    const uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
    unsigned long long first = 0, count = 0;
    for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i * 8 < task.nbytes;
         i += threads) {
        const unsigned wrong = pattern_step(&task, reinterpret_cast<uint64_t *>(task.address), i);
        if (wrong && !count) first = i * 8 + __ffs(wrong) - 1;
        count += __popc(wrong);
    }
    if (!count) return;
    auto *const result = reinterpret_cast<unsigned long long *>(task.result);
    atomicMin(result, first);
    atomicAdd(result + 1, count);
}
