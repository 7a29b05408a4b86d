// The copy kernel moves many small pieces between a staging slot and GPU memory in one launch.
// blockIdx.x selects the piece, and the blocks along y share it. `make ptx` rebuilds the PTX.
#include "csrc/copy_table.h"

template <class Word>
__device__ void copy_as(char *to, const char *from, uint32_t bytes) {
    const uint32_t first = blockIdx.y * COPY_THREADS + threadIdx.x;
    const uint32_t words = bytes / sizeof(Word);
#pragma unroll 1
    for (uint32_t i = first; i < words; i += gridDim.y * COPY_THREADS)
        reinterpret_cast<Word *>(to)[i] = reinterpret_cast<const Word *>(from)[i];
    const uint32_t tail = words * sizeof(Word) + first;
    if (tail < bytes) to[tail] = from[tail];
}

extern "C" __global__ void gpuio_copy(CopyTable *table, char *slot, uint64_t ticket, int to_gpu) {
    __shared__ Copy copy;
    // Reading the table entry and checking the ticket each cross the bus, so two different warps do
    // them in parallel. copy_table.h explains the ticket.
    bool is_revoked = false;
    if (threadIdx.x == 0) copy = table->copies[blockIdx.x];
    if (threadIdx.x == warpSize && ticket) {
        table->started = ticket;
        __threadfence_system();
        is_revoked = table->valid != ticket;
    }
    if (__syncthreads_or(is_revoked)) return;

    char *const gpu = reinterpret_cast<char *>(copy.address), *const host = slot + copy.at;
    char *const to = to_gpu ? gpu : host, *const from = to_gpu ? host : gpu;
    const uint64_t low_bits = copy.address | reinterpret_cast<uint64_t>(host);
    if (low_bits % 16 == 0) copy_as<uint4>(to, from, copy.bytes);
    else if (low_bits % 4 == 0) copy_as<uint32_t>(to, from, copy.bytes);
    else copy_as<char>(to, from, copy.bytes);
}
