// How a warp has the host read or write a page, and how long it waits for anything.
//
// The host makes no CUDA call to answer, since those may wait for the very kernel that waits for it.
// It reads into a box of pinned memory, and the warp copies the page from there.
#ifndef GPUIO_DETAIL_FAULTS_CUH
#define GPUIO_DETAIL_FAULTS_CUH

#include "lanes.cuh"

namespace gpuio {
namespace detail {

enum : unsigned { NONE = ~0u };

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

__device__ inline bool has_failed(const gpuio_state *state) { return load_relaxed(&state->failure); }

__device__ inline void fail(gpuio_state *state, unsigned why, long long first = 0,
                            long long count = 0, long long size = 0) {
    if (!has_failed(state) && replace_acquire(&state->failure, 0, why))
        state->first = first, state->count = count, state->size = size;
}

// Every wait goes through here, and so ends.
class patience {
  public:
    // To wait for other warps is no failure while they get answers.
    enum whom { FOR_THE_HOST, FOR_OTHER_WARPS };

    __device__ patience(gpuio_state *state, whom awaited) : state_(state), awaited_(awaited) {}

    // Sleeps a little. False once the view has failed.
    __device__ bool wait() {
        enum { FIRST_NAP_NS = 32, LONGEST_NAP_NS = 8192, NAPS_PER_LOOK = 64 };
        naps_++;
        __nanosleep(naps_ < NAPS_PER_LOOK ? FIRST_NAP_NS * naps_ : (unsigned)LONGEST_NAP_NS);
        if (naps_ % NAPS_PER_LOOK) return true; // a full grid would swamp the state's one line
        unsigned progress = awaited_ == FOR_OTHER_WARPS ? load_relaxed(&state_->progress) : 0;
        if (!since_ns_ || progress != progress_) since_ns_ = now_ns(), progress_ = progress;
        if (now_ns() - since_ns_ > (long long)state_->timeout_ns) fail(state_, GPUIO_TIMED_OUT);
        return !has_failed(state_);
    }

  private:
    gpuio_state *state_;
    whom awaited_;
    unsigned naps_ = 0, progress_ = 0;
    long long since_ns_ = 0;
};

// A box, or NONE. One whose ask failed is never given back, since the host may yet write to it.
__device__ inline unsigned take_box(gpuio_state *state, unsigned hint) {
    for (patience patient(state, patience::FOR_OTHER_WARPS);; hint += 33) {
        gpuio_word *turn = &state->turns[hint % GPUIO_BOXES], was = load_relaxed(turn);
        if (was % 2 == 0 && replace_acquire(turn, was, was + 1)) return hint % GPUIO_BOXES;
        if (!patient.wait()) return NONE;
    }
}

__device__ inline void give_back_box(gpuio_state *state, unsigned box) {
    add_relaxed(&state->progress, 1);
    add_release(&state->turns[box], 1);
}

__device__ inline bool ask_host(gpuio_state *state, unsigned box, gpuio_word page, bool write) {
    gpuio_word turn = load_relaxed(&state->turns[box]) & GPUIO_TURNS;
    gpuio_word ask = page << GPUIO_PAGE_SHIFT | (write ? GPUIO_WRITE : 0) | turn;
    gpuio_mail *mail = state->mail;
    store_for_host(&mail->asks[box], ask);
    for (patience patient(state, patience::FOR_THE_HOST); patient.wait();) {
        gpuio_word answer = load_from_host(&mail->answers[box]);
        if (answer == ask) return true;
        if (answer == ~ask) break;
    }
    fail(state, GPUIO_REFUSED);
    return false;
}

__device__ inline void clear_mask(const gpuio_view &view, unsigned frame, lanes all) {
#pragma unroll 1
    for (unsigned i = all.rank(); i < GPUIO_MASK_WORDS; i += all.size()) mask_of(view, frame)[i] = 0;
}

// Moves a page into a frame, or what was stored in it out. Nobody else may be using the frame.
__device__ inline bool move_page(const gpuio_view &view, gpuio_word page, unsigned frame, bool write,
                                 lanes all) {
    // After a failure reads give zeros, and nothing that was computed from those may be written.
    unsigned box = all.leads() && !has_failed(view.state) ? take_box(view.state, frame) : NONE;
    if ((box = all.leaders(box)) == NONE) return false;
    if (write) {
        all.copy(view.state->mail->pages[box], bytes_of(view, frame), GPUIO_PAGE_BYTES);
        all.copy(view.state->mail->masks[box], mask_of(view, frame), GPUIO_PAGE_BYTES / 8);
        __threadfence_system();
        all.sync();
    }
    if (!all.leaders<int>(all.leads() && ask_host(view.state, box, page, write))) return false;
    if (!write) all.copy_page_from_host(bytes_of(view, frame), view.state->mail->pages[box]);
    if (view.writable) clear_mask(view, frame, all);
    all.sync();
    if (all.leads()) give_back_box(view.state, box);
    return true;
}

} // namespace detail
} // namespace gpuio

#endif
