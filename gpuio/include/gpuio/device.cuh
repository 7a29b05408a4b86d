// An on-demand array, as a running kernel sees it. It compiles with nvcc and NVRTC, as C++11 or
// later, for sm_70 or later.
//
//     __global__ void sum(gpuio::array<float> data, const long long *ids, float *out) {
//         atomicAdd(out, data[ids[blockIdx.x * blockDim.x + threadIdx.x]]);
//     }
//
//     with data.kernel_view() as view:
//         kernel(grid, block, (view, ids, out))
#ifndef GPUIO_DEVICE_CUH
#define GPUIO_DEVICE_CUH

#include "detail/page_table.cuh"

namespace gpuio {

// The array's bytes as a flat row of T, in C order. T may be any plain type, such as float4 or a
// struct, and is not checked against the dtype. A negative index is out of range.
//
// A use of an element that is not on the GPU is a fault, and waits until the host has read its page
// of 4 KiB. A warp takes its faults one at a time, and warps that miss the same page share a read.
// The active lanes copy a page together, so a fault in one thread alone is slower. A fault needs
// about 50 registers, and more for a large T. If a large block then fails to launch, use
// __launch_bounds__.
//
// Each use of an element pins its page, unless the whole array fits in the view. `read` and `write`
// pin each page once, so they are quicker for rows. Threads see each other's stores as they do in
// ordinary memory, after a barrier or a fence.
//
// A failed read, an index out of range or a timeout fails the view. After that, elements that are
// not on the GPU read as zeros, and nothing more is written to the file. Leaving the view's `with`
// block raises the first failure.
template <class T> class array {
  public:
    // Return the number of elements.
    __device__ long long size() const { return view_.nbytes / sizeof(T); }

    // Return whether the view has failed or ended. Check this in a loop that zeros would keep from
    // ending.
    __device__ bool failed() const { return !view_.state || detail::has_failed(view_.state); }

    // Return an element, of up to 128 bytes. The result is const, so that `data[i] = x` does not
    // compile: use `store`.
    __device__ const T operator[](long long index) const {
        T value = T();
        auto load = [&](unsigned frame, unsigned at, unsigned done, unsigned bytes) {
            const char *from = detail::bytes_of(view_, frame) + at;
            if (STRADDLES) memcpy((char *)&value + done, from, bytes);
            else value = *(const T *)from;
            return detail::value_dependency(value);
        };
        return check_access(index, 1, false) && for_each_part(index, load) ? value : T();
    }

    // Set an element. The array needs the mode "r+" or "w+".
    __device__ void store(long long index, const T &value) const {
        if (!check_access(index, 1, true)) return;
        for_each_part(index, [&](unsigned frame, unsigned at, unsigned done, unsigned bytes) {
            char *to = detail::bytes_of(view_, frame) + at;
            if (STRADDLES) memcpy(to, (const char *)&value + done, bytes);
            else *(T *)to = value;
            detail::mark_stored(view_, frame, at, bytes, {1u << detail::lane()});
            return true;
        });
    }

    // Copy `count` elements to global or shared memory. The lanes of `mask` must all call this with
    // the same arguments, and each can use all of `out` afterwards. Return false if the view fails.
    __device__ bool read(long long first, long long count, T *out, unsigned mask = ~0u) const {
        const detail::warp_group group = join_lanes(mask);
        auto load = [&](unsigned frame, unsigned at, gpuio_word done, unsigned bytes) {
            group.copy((char *)out + done, detail::bytes_of(view_, frame) + at, bytes);
        };
        return check_access(first, count, false) && for_each_page(first, count, group, load);
    }

    // Copy `count` elements into the array, under the same rules as `read`.
    __device__ bool write(long long first, long long count, const T *in,
                          unsigned mask = ~0u) const {
        const detail::warp_group group = join_lanes(mask);
        auto store = [&](unsigned frame, unsigned at, gpuio_word done, unsigned bytes) {
            group.copy(detail::bytes_of(view_, frame) + at, (const char *)in + done, bytes);
            detail::mark_stored(view_, frame, at, bytes, group);
        };
        return check_access(first, count, true) && for_each_page(first, count, group, store);
    }

  private:
    enum : unsigned { PAGE = GPUIO_PAGE_BYTES, STRADDLES = PAGE % sizeof(T) != 0 };

    // Return whether this access is allowed, and fail the view if it is not.
    __device__ bool check_access(long long first, long long count, bool write) const {
        // A negative index or count becomes huge here, and so is out of range.
        const gpuio_word start = first, length = count, limit = size();
        if (view_.version != GPUIO_VIEW_VERSION) {
            // The view has ended, so there is nowhere to record a failure.
            if (!view_.state) __trap();
            detail::fail(view_.state, GPUIO_WRONG_VERSION);
        } else if (length > limit || start > limit - length) {
            detail::fail(view_.state, GPUIO_OUT_OF_RANGE, first, count, limit);
        } else if (write && !view_.writable) {
            detail::fail(view_.state, GPUIO_READ_ONLY);
        } else {
            return true;
        }
        return false;
    }

    // Wait for the lanes of the mask, and return those that exist. A block's last warp may be
    // short.
    __device__ static detail::warp_group join_lanes(unsigned mask) {
        __syncwarp(mask);
        return {__ballot_sync(mask, true)};
    }

    __device__ static unsigned bytes_within_page(gpuio_word offset, gpuio_word bytes) {
        return bytes < PAGE - offset % PAGE ? bytes : PAGE - offset % PAGE;
    }

    // Call use(frame, offset in the frame, bytes done, bytes) for each part of an element. An
    // element has one part, unless its size lets it straddle two pages. The lanes that happen to be
    // converged, and on the same view, work together.
    template <class Use> __device__ bool for_each_part(long long index, Use use) const {
        static_assert(sizeof(T) <= 128,
                      "an element this large belongs in memory: use read or write");
        unsigned done = 0;
        do {
            const gpuio_word offset = index * sizeof(T) + done;
            const unsigned bytes =
                STRADDLES ? bytes_within_page(offset, sizeof(T) - done) : sizeof(T);
            auto in_frame = [&](unsigned frame) { return use(frame, offset % PAGE, done, bytes); };
            const detail::warp_group group = {
                __match_any_sync(__activemask(), (gpuio_word)view_.state)};
            if (!detail::with_page(view_, offset, group, in_frame)) return false;
            done += bytes;
        } while (done < sizeof(T));
        return true;
    }

    // Call use(frame, offset in the frame, bytes done, bytes) for each page of a range, on every
    // lane of the group.
    template <class Use>
    __device__ bool for_each_page(long long first, long long count, detail::warp_group group,
                                  Use use) const {
        for (gpuio_word done = 0, total = count * sizeof(T); done < total;) {
            const gpuio_word offset = first * sizeof(T) + done;
            const unsigned bytes = bytes_within_page(offset, total - done);
            auto in_frame = [&](unsigned frame) { use(frame, offset % PAGE, done, bytes); };
            if (!detail::with_one_page(view_, offset / PAGE, group, in_frame)) return false;
            done += bytes;
        }
        return true;
    }

    gpuio_view view_;
};

} // namespace gpuio

#endif
