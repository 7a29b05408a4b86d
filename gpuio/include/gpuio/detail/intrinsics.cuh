// Everything that device.cuh needs from a GPU beyond CUDA's warp functions. The tests replace this
// one file, and compile the rest for a CPU. Each access to a word is atomic. It is ordered within
// the GPU, or with the host too if its name says "host".
#ifndef GPUIO_DETAIL_INTRINSICS_CUH
#define GPUIO_DETAIL_INTRINSICS_CUH

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "gpuio/device.cuh needs sm_70 or later, where the threads of a warp can wait for each other"
#endif

#include "view.h"

namespace gpuio {
namespace detail {

#define GPUIO_DEFINE_LOAD(name, instruction)                                                             \
    __device__ inline gpuio_word name(const gpuio_word *at) {                                     \
        gpuio_word value;                                                                         \
        asm volatile(instruction " %0, [%1];" : "=l"(value) : "l"(at) : "memory");                \
        return value;                                                                             \
    }
#define GPUIO_DEFINE_UPDATE(name, instruction)                                                           \
    __device__ inline void name(gpuio_word *at, gpuio_word value) {                               \
        asm volatile(instruction " [%0], %1;" : : "l"(at), "l"(value) : "memory");                \
    }

GPUIO_DEFINE_LOAD(load_relaxed, "ld.relaxed.gpu.u64")
GPUIO_DEFINE_LOAD(load_acquire, "ld.acquire.gpu.u64")
GPUIO_DEFINE_LOAD(load_from_host, "ld.acquire.sys.u64")
GPUIO_DEFINE_UPDATE(store_to_host, "st.release.sys.u64")
GPUIO_DEFINE_UPDATE(add_relaxed, "red.relaxed.gpu.add.u64")
GPUIO_DEFINE_UPDATE(add_release, "red.release.gpu.add.u64")
GPUIO_DEFINE_UPDATE(or_relaxed, "red.relaxed.gpu.or.b64")
GPUIO_DEFINE_UPDATE(and_relaxed, "red.relaxed.gpu.and.b64")

#undef GPUIO_DEFINE_LOAD
#undef GPUIO_DEFINE_UPDATE

// Add one, and return the old value.
__device__ inline gpuio_word increment_acquire(gpuio_word *at) {
    gpuio_word old;
    asm volatile("atom.acquire.gpu.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(at) : "memory");
    return old;
}

__device__ inline bool compare_exchange_acquire(gpuio_word *at, gpuio_word expected, gpuio_word value) {
    gpuio_word old;
    asm volatile("atom.acquire.gpu.cas.b64 %0, [%1], %2, %3;"
                 : "=l"(old)
                 : "l"(at), "l"(expected), "l"(value)
                 : "memory");
    return old == expected;
}

// Do as `add_release` does, but more cheaply, for a warp that has only loaded. `fenced` is the
// warp's vote on a value that depends on those loads. Neither instruction can be issued before the
// vote is known, so the loads are over whichever way it goes.
__device__ inline void add_after_loads(gpuio_word *at, gpuio_word value, bool fenced) {
    if (fenced) add_release(at, value);
    else add_relaxed(at, value);
}

__device__ inline void prefetch(const void *at) { asm volatile("prefetch.L2 [%0];" : : "l"(at)); }

// Load from host memory past every cache, since a cache may hold the slot's previous page.
__device__ inline uint4 load_uncached(const uint4 *at) {
    uint4 v;
    asm volatile("ld.global.cv.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at)
                 : "memory");
    return v;
}

__device__ inline long long now_ns() {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Return this thread's index in its warp.
__device__ inline unsigned lane() {
    unsigned index;
    asm("mov.u32 %0, %%laneid;" : "=r"(index));
    return index;
}

} // namespace detail
} // namespace gpuio

#endif
