// Runs one of the cache's tasks. `make ptx` rebuilds the PTX.
#include "csrc/lines.h"

extern "C" __global__ void gpuio_cache(const Task task) {
    const Lanes lanes = {threadIdx.x % lanes_of(task.verb), lanes_of(task.verb)};
    const unsigned per_block = TASK_THREADS / lanes.count;
    const int64_t first = (int64_t)blockIdx.x * per_block + threadIdx.x / lanes.count;
    for (int64_t item = first; item < task.items; item += (int64_t)gridDim.x * per_block)
        perform(&task, item, lanes);
}
