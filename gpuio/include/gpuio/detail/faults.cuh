// How a warp has the host read or write a page, and how long it waits for anything.
//
// The host makes no CUDA call to answer a fault, since such a call may wait for the very kernel
// that is waiting for the host. It reads the page into a slot in pinned memory, and the warp copies
// the page from there.
#ifndef GPUIO_DETAIL_FAULTS_CUH
#define GPUIO_DETAIL_FAULTS_CUH

#include "warp_group.cuh"

namespace gpuio {
namespace detail {

// This stands for no frame, or no slot.
enum : unsigned { NONE = ~0u };

// These four find the parts of a view's memory, which view.h lays out.
__device__ inline char *bytes_of(const gpuio_view &view, unsigned frame) {
    return (char *)view.state - (gpuio_word)(view.frame_count - frame) * GPUIO_PAGE_BYTES;
}

__device__ inline gpuio_word *tag_of(const gpuio_view &view, unsigned frame) {
    return (gpuio_word *)(view.state + 1) + frame;
}

__device__ inline gpuio_word *lock_of(const gpuio_view &view, unsigned set) {
    return tag_of(view, view.frame_count) + set;
}

__device__ inline gpuio_word *mask_of(const gpuio_view &view, unsigned frame) {
    return lock_of(view, view.frame_count / GPUIO_WAYS) + (gpuio_word)frame * GPUIO_MASK_WORDS;
}

__device__ inline bool has_failed(const gpuio_state *state) {
    return load_relaxed(&state->failure);
}

// Record a failure of the view, unless it has failed already.
__device__ inline void fail(gpuio_state *state, unsigned failure, long long first = 0,
                            long long count = 0, long long size = 0) {
    if (!has_failed(state) && compare_exchange_acquire(&state->failure, 0, failure))
        state->first = first, state->count = count, state->size = size;
}

// One wait, with growing sleeps. Every wait uses this, and so ends at the view's timeout.
class backoff {
  public:
    // A wait for other warps does not time out as long as the host goes on serving faults.
    enum waiting_for { FOR_THE_HOST, FOR_OTHER_WARPS };

    __device__ backoff(gpuio_state *state, waiting_for awaited)
        : state_(state), awaited_(awaited) {}

    // Sleep a little. Return false once the view has failed.
    __device__ bool wait() {
        enum { FIRST_SLEEP_NS = 32, MAX_SLEEP_NS = 8192, SLEEPS_PER_CHECK = 64 };
        sleeps_++;
        __nanosleep(sleeps_ < SLEEPS_PER_CHECK ? FIRST_SLEEP_NS * sleeps_ : (unsigned)MAX_SLEEP_NS);
        // The state is checked seldom, because a full grid would swamp its one cache line.
        if (sleeps_ % SLEEPS_PER_CHECK) return true;
        unsigned progress = awaited_ == FOR_OTHER_WARPS ? load_relaxed(&state_->progress) : 0;
        if (!since_ns_ || progress != progress_) since_ns_ = now_ns(), progress_ = progress;
        if (now_ns() - since_ns_ > (long long)state_->timeout_ns) fail(state_, GPUIO_TIMED_OUT);
        return !has_failed(state_);
    }

  private:
    gpuio_state *state_;
    waiting_for awaited_;
    unsigned sleeps_ = 0, progress_ = 0;
    long long since_ns_ = 0;
};

// Wait for a free slot, and return it, or NONE if the view fails. A slot whose fault has failed is
// never released, since the host may still write to it.
__device__ inline unsigned acquire_slot(gpuio_state *state, unsigned hint) {
    for (backoff waiter(state, backoff::FOR_OTHER_WARPS);; hint += 33) {
        gpuio_word *sequence = &state->sequences[hint % GPUIO_SLOTS], old = load_relaxed(sequence);
        if (old % 2 == 0 && compare_exchange_acquire(sequence, old, old + 1))
            return hint % GPUIO_SLOTS;
        if (!waiter.wait()) return NONE;
    }
}

__device__ inline void release_slot(gpuio_state *state, unsigned slot) {
    add_relaxed(&state->progress, 1);
    add_release(&state->sequences[slot], 1);
}

// Post a fault in a slot that the caller holds, and wait for the answer. Return false, with the
// view failed, unless the host has moved the page.
__device__ inline bool post_fault(gpuio_state *state, unsigned slot, gpuio_word page, bool write) {
    gpuio_word sequence = load_relaxed(&state->sequences[slot]) & GPUIO_SEQUENCE;
    gpuio_word fault = page << GPUIO_PAGE_SHIFT | (write ? GPUIO_WRITE : 0) | sequence;
    gpuio_fault_queue *queue = state->queue;
    store_to_host(&queue->faults[slot], fault);
    for (backoff waiter(state, backoff::FOR_THE_HOST); waiter.wait();) {
        gpuio_word answer = load_from_host(&queue->answers[slot]);
        if (answer == fault) return true;
        if (answer == ~fault) break;
    }
    fail(state, GPUIO_REFUSED);
    return false;
}

__device__ inline void clear_mask(const gpuio_view &view, unsigned frame, warp_group group) {
#pragma unroll 1
    for (unsigned i = group.rank(); i < GPUIO_MASK_WORDS; i += group.size())
        mask_of(view, frame)[i] = 0;
}

// Read a page into a frame, or write back what was stored in the frame. Nobody else may be using
// the frame. Return false if the view fails.
__device__ inline bool move_page(const gpuio_view &view, gpuio_word page, unsigned frame,
                                 bool write, warp_group group) {
    // After a failure reads give zeros, and nothing that was computed from those may be written.
    unsigned slot =
        group.is_leader() && !has_failed(view.state) ? acquire_slot(view.state, frame) : NONE;
    if ((slot = group.from_leader(slot)) == NONE) return false;
    if (write) {
        group.copy(view.state->queue->pages[slot], bytes_of(view, frame), GPUIO_PAGE_BYTES);
        group.copy(view.state->queue->masks[slot], mask_of(view, frame), GPUIO_PAGE_BYTES / 8);
        __threadfence_system();
        group.sync();
    }
    if (!group.from_leader<int>(group.is_leader() && post_fault(view.state, slot, page, write)))
        return false;
    if (!write) group.copy_page_from_host(bytes_of(view, frame), view.state->queue->pages[slot]);
    if (view.writable) clear_mask(view, frame, group);
    group.sync();
    if (group.is_leader()) release_slot(view.state, slot);
    return true;
}

} // namespace detail
} // namespace gpuio

#endif
