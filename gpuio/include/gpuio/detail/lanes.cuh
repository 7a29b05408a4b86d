// Some lanes of a warp that work as one.
#ifndef GPUIO_DETAIL_LANES_CUH
#define GPUIO_DETAIL_LANES_CUH

#include "hardware.cuh"

namespace gpuio {
namespace detail {

struct lanes {
    unsigned mask;

    __device__ unsigned size() const { return __popc(mask); }
    __device__ unsigned rank() const { return __popc(mask & ((1u << lane()) - 1)); }
    __device__ bool leads() const { return rank() == 0; }
    __device__ void sync() const { __syncwarp(mask); }
    __device__ unsigned where(bool holds) const { return __ballot_sync(mask, holds); }

    template <class T> __device__ T first_of(unsigned some, T value) const {
        return __shfl_sync(mask, value, __ffs(some) - 1);
    }

    // The leader's value. What the leader has seen, they all then see.
    template <class T> __device__ T leaders(T value) const {
        sync();
        return first_of(mask, value);
    }

    __device__ void copy(void *to, const void *from, unsigned bytes) const {
        gpuio_word low_bits = (gpuio_word)to | (gpuio_word)from | bytes;
        if (low_bits % sizeof(uint4) == 0) copy_as<uint4>(to, from, bytes);
        else if (low_bits % sizeof(unsigned) == 0) copy_as<unsigned>(to, from, bytes);
        else copy_as<char>(to, from, bytes);
    }

    // Each load takes a trip over the bus, so several are begun before any is waited for.
    __device__ void copy_page_from_host(void *to, const void *from) const {
        enum { WORDS = GPUIO_PAGE_BYTES / sizeof(uint4), AT_ONCE = 4, PART = WORDS / AT_ONCE };
#pragma unroll 1
        for (unsigned i = rank(); i < PART; i += size()) {
            uint4 held[AT_ONCE];
            for (unsigned k = 0; k < AT_ONCE; k++)
                held[k] = copy_from_host((const uint4 *)from + k * PART + i);
            for (unsigned k = 0; k < AT_ONCE; k++) ((uint4 *)to)[k * PART + i] = held[k];
        }
    }

  private:
    template <class Word> __device__ void copy_as(void *to, const void *from, unsigned bytes) const {
#pragma unroll 1
        for (unsigned i = rank(); i < bytes / sizeof(Word); i += size())
            ((Word *)to)[i] = ((const Word *)from)[i];
    }
};

} // namespace detail
} // namespace gpuio

#endif
