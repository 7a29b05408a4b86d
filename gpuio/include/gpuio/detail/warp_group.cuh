// Some lanes of a warp that work together. The lowest lane is the group's leader. Every lane of the
// group must make each call that synchronises, votes or copies.
#ifndef GPUIO_DETAIL_WARP_GROUP_CUH
#define GPUIO_DETAIL_WARP_GROUP_CUH

#include "intrinsics.cuh"

namespace gpuio {
namespace detail {

struct warp_group {
    unsigned mask;

    __device__ unsigned size() const { return __popc(mask); }
    // Return this lane's index within the group.
    __device__ unsigned rank() const { return __popc(mask & ((1u << lane()) - 1)); }
    __device__ bool is_leader() const { return rank() == 0; }
    __device__ void sync() const { __syncwarp(mask); }
    // Return the mask of the lanes for which the predicate holds.
    __device__ unsigned ballot(bool predicate) const { return __ballot_sync(mask, predicate); }

    // Return the value of the lowest of these lanes.
    template <class T> __device__ T from_first(unsigned lanes, T value) const {
        return __shfl_sync(mask, value, __ffs(lanes) - 1);
    }

    // Return the leader's value. Afterwards every lane sees the writes that the leader has seen.
    template <class T> __device__ T from_leader(T value) const {
        sync();
        return from_first(mask, value);
    }

    // Copy with the widest words that the addresses and the size allow.
    __device__ void copy(void *to, const void *from, unsigned bytes) const {
        gpuio_word low_bits = (gpuio_word)to | (gpuio_word)from | bytes;
        if (low_bits % sizeof(uint4) == 0) copy_as<uint4>(to, from, bytes);
        else if (low_bits % sizeof(unsigned) == 0) copy_as<unsigned>(to, from, bytes);
        else copy_as<char>(to, from, bytes);
    }

    // Each load is a round trip over the bus, so several are issued before any is waited for.
    __device__ void copy_page_from_host(void *to, const void *from) const {
        enum { WORDS = GPUIO_PAGE_BYTES / sizeof(uint4), IN_FLIGHT = 4, PART = WORDS / IN_FLIGHT };
#pragma unroll 1
        for (unsigned i = rank(); i < PART; i += size()) {
            uint4 loaded[IN_FLIGHT];
            for (unsigned k = 0; k < IN_FLIGHT; k++)
                loaded[k] = load_uncached((const uint4 *)from + k * PART + i);
            for (unsigned k = 0; k < IN_FLIGHT; k++) ((uint4 *)to)[k * PART + i] = loaded[k];
        }
    }

  private:
    template <class Word>
    __device__ void copy_as(void *to, const void *from, unsigned bytes) const {
#pragma unroll 1
        for (unsigned i = rank(); i < bytes / sizeof(Word); i += size())
            ((Word *)to)[i] = ((const Word *)from)[i];
    }
};

} // namespace detail
} // namespace gpuio

#endif
