// This kernel computes the CRC-32 terms of pieces of GPU memory, with a warp for each piece. Its
// table and its results are in pinned host memory, so it never queues behind a copy. `make ptx`
// rebuilds the PTX.
#include "csrc/crc32.h"

static constexpr Crc32Tables make_tables() {
    Crc32Tables tables{};
    crc32_fill_tables(&tables);
    return tables;
}

static __device__ const Crc32Tables tables = make_tables();

extern "C" __global__ void gpuio_crc32(const Crc32Task task) {
    static_assert(CRC32_THREADS == 256, "each thread copies one column of the table");
    __shared__ uint32_t stride[4][256];
    for (int i = 0; i < 4; i++) stride[i][threadIdx.x] = tables.stride[i][threadIdx.x];
    __syncthreads();

    const uint32_t index = (blockIdx.x * CRC32_THREADS + threadIdx.x) / CRC32_LANES;
    const uint32_t lane = threadIdx.x % CRC32_LANES;
    if (index >= task.count) return;
    const Crc32Piece piece = reinterpret_cast<const Crc32Piece *>(task.pieces)[index];
    const auto *bytes = reinterpret_cast<const unsigned char *>(piece.address);
    uint32_t term = crc32_share(&tables, stride, piece, bytes, lane);
    for (int other = CRC32_LANES / 2; other; other /= 2) term ^= __shfl_xor_sync(~0u, term, other);
    if (!lane) reinterpret_cast<uint32_t *>(task.terms)[index] = term;
}
