// The tests' kernels, which run on a GPU or on the stand-in.
#include <gpuio/device.cuh>

typedef long long Id;
struct Triple { unsigned a, b, c; };
struct Long { unsigned char bytes[127]; };

#define EACH(i, count) \
    for (Id i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
#define WARPS ((blockDim.x + 31) / 32)
#define EACH_BY_WARP(i, count) \
    for (Id i = blockIdx.x * WARPS + threadIdx.x / 32; i < count; i += gridDim.x * WARPS)

template <class T> __device__ void gather(gpuio::array<T> data, const Id *ids, Id count, T *out) {
    EACH(i, count) out[i] = data[ids[i]];
}

template <class T> __device__ void scatter(gpuio::array<T> data, const Id *ids, Id count, const T *in) {
    EACH(i, count) data.store(ids[i], in[i]);
}

extern "C" {

__global__ void gather_1(gpuio::array<char> data, const Id *ids, Id count, char *out) { gather(data, ids, count, out); }
__global__ void gather_4(gpuio::array<unsigned> data, const Id *ids, Id count, unsigned *out) { gather(data, ids, count, out); }
__global__ void gather_12(gpuio::array<Triple> data, const Id *ids, Id count, Triple *out) { gather(data, ids, count, out); }
__global__ void gather_16(gpuio::array<uint4> data, const Id *ids, Id count, uint4 *out) { gather(data, ids, count, out); }
__global__ void gather_127(gpuio::array<Long> data, const Id *ids, Id count, Long *out) { gather(data, ids, count, out); }

__global__ void scatter_1(gpuio::array<char> data, const Id *ids, Id count, const char *in) { scatter(data, ids, count, in); }
__global__ void scatter_4(gpuio::array<unsigned> data, const Id *ids, Id count, const unsigned *in) { scatter(data, ids, count, in); }
__global__ void scatter_12(gpuio::array<Triple> data, const Id *ids, Id count, const Triple *in) { scatter(data, ids, count, in); }

// Each thread follows a chain of its own length, so that warps diverge.
__global__ void chase(gpuio::array<unsigned> next, const Id *steps, Id count, unsigned *out) {
    EACH(i, count) {
        unsigned at = i;
        for (Id step = 0; step < steps[i]; step++) at = step % 2 == i % 2 ? next[at] : next[next[at]];
        out[i] = at;
    }
}

// Each store must still be there after its page has been written back and read again.
__global__ void increment(gpuio::array<unsigned> data, const Id *ids, Id count, Id rounds) {
    for (Id round = 0; round < rounds; round++) EACH(i, count) data.store(ids[i], data[ids[i]] + 1);
}

// A range is three numbers: its first byte in the array, its length, and its offset in the buffer.
__global__ void read_ranges(gpuio::array<char> data, const Id *ranges, Id count, char *out) {
    EACH_BY_WARP(i, count) data.read(ranges[3 * i], ranges[3 * i + 1], out + ranges[3 * i + 2]);
}

__global__ void write_ranges(gpuio::array<char> data, const Id *ranges, Id count, const char *in) {
    EACH_BY_WARP(i, count) data.write(ranges[3 * i], ranges[3 * i + 1], in + ranges[3 * i + 2]);
}

// Each half of a warp reads ranges of its own.
__global__ void read_by_halves(gpuio::array<char> data, const Id *ranges, Id count, char *out) {
    const unsigned half = threadIdx.x / 16, mask = half % 2 ? 0xFFFF0000 : 0xFFFF;
    for (Id i = blockIdx.x * blockDim.x / 16 + half; i < count; i += gridDim.x * blockDim.x / 16)
        data.read(ranges[3 * i], ranges[3 * i + 1], out + ranges[3 * i + 2], mask);
}

__global__ void copy_across(gpuio::array<unsigned> from, gpuio::array<unsigned> to, Id step) {
    EACH(i, from.size() / step) to.store(i * step, from[i * step]);
}

// Neighbouring lanes use different views.
__global__ void gather_from_either(gpuio::array<unsigned> even, gpuio::array<unsigned> odd, Id count, unsigned *out) {
    EACH(i, count) out[i] = (i % 2 ? odd : even)[i * 50];
}

// All warps but the first keep eight pages busy, until the first has read four other pages. done[1]
// counts the threads that gave up waiting for that.
__global__ void compete_for_frames(gpuio::array<unsigned> data, Id most, unsigned *done) {
    if (blockIdx.x == 0 && threadIdx.x < 32) {
        for (Id page = 8; page < 12; page++) data[page * 1024];
        atomicAdd(done, 1u);
        return;
    }
    const Id own = threadIdx.x % 8 * 1024 + (blockIdx.x * blockDim.x + threadIdx.x) / 8;
    Id round = 0;
    for (; round < most && !atomicAdd(done, 0u); round++) data.store(own, data[own]);
    if (round == most) atomicAdd(done + 1, 1u);
}

// Count the elements that can be read before the view fails, up to a limit.
__global__ void read_until_failure(gpuio::array<unsigned> data, Id most, Id *count) {
    Id done = 0;
    for (; done < most && !data.failed(); done++) data[done * 1024 % data.size()];
    if (!threadIdx.x) *count = done;
}

}
