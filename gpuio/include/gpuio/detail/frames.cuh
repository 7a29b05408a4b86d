// Which page is in which frame. The GPU alone keeps this table.
//
// A page has a home frame, and may lie in any of the GPUIO_WAYS around it, which are its set. Whoever
// uses a frame pins it first, and only a frame without pins is given to another page. That takes the
// set's lock, so no page is ever in two frames, or read twice at once.
//
// Nothing deadlocks, however many blocks are yet to start: the holder of a lock never waits, the
// holder of a pin waits only for the frame's page to be moved, and that takes only a box and the host.
//
// No loop is unrolled, since the registers that a miss needs are taken from every thread of a kernel.
#ifndef GPUIO_DETAIL_FRAMES_CUH
#define GPUIO_DETAIL_FRAMES_CUH

#include "faults.cuh"

namespace gpuio {
namespace detail {

__device__ inline gpuio_word page_in(gpuio_word tag) { return (tag >> GPUIO_PAGE_SHIFT) - 1; }

// Then each page has its home to itself, so none is evicted, and pins are not needed.
__device__ inline bool all_pages_fit(const gpuio_view &view) {
    return view.nbytes <= (gpuio_word)view.frame_count * GPUIO_PAGE_BYTES;
}

// page % frame_count, without a division.
__device__ inline unsigned home_of(const gpuio_view &view, gpuio_word page) {
    gpuio_word rest = page - __umul64hi(page, view.reciprocal) * view.frame_count;
    return rest < view.frame_count ? rest : rest - view.frame_count;
}

__device__ inline void unpin(const gpuio_view &view, unsigned frame) {
    add_release(tag_of(view, frame), ~0ull);
}

// Pins the page's frame if it has one, with all these flags. It never waits.
__device__ inline unsigned pin(const gpuio_view &view, gpuio_word page, gpuio_word flags) {
    const gpuio_word wanted = (page + 1) << GPUIO_PAGE_SHIFT | flags;
    const gpuio_word compared = ~0ull << GPUIO_PAGE_SHIFT | flags;
    const unsigned home = home_of(view, page);
    unsigned frame = home;
#pragma unroll 1
    for (unsigned way = 1; (load_relaxed(tag_of(view, frame)) & compared) != wanted; way++) {
        if (way == GPUIO_WAYS) return NONE;
        frame = home ^ way;
    }
    gpuio_word tag = increment_acquire(tag_of(view, frame));
    if ((tag & compared) != wanted) return unpin(view, frame), NONE;
    if (!(tag & GPUIO_USED)) or_relaxed(tag_of(view, frame), GPUIO_USED);
    return frame;
}

// A pinned frame, and what has to be done before it holds the page.
struct claim {
    unsigned frame;
    enum : unsigned { AWAIT, FILL, WRITE_BACK } chore;
};

// An empty frame, or else by the clock. The caller has the set's lock.
__device__ inline claim claim_frame(const gpuio_view &view, gpuio_word page, unsigned &hand) {
    const gpuio_word ours = (page + 1) << GPUIO_PAGE_SHIFT | 1;
    const unsigned home = home_of(view, page);
#pragma unroll 1
    for (unsigned way = 0; way < GPUIO_WAYS; way++)
        if (!load_relaxed(tag_of(view, home ^ way)) && replace_acquire(tag_of(view, home ^ way), 0, ours))
            return {home ^ way, claim::FILL};
#pragma unroll 1
    for (unsigned step = 0; step < 2 * GPUIO_WAYS; step++, hand = (hand + 1) % GPUIO_WAYS) {
        const unsigned frame = home - home % GPUIO_WAYS + hand;
        gpuio_word *tag = tag_of(view, frame), was = load_relaxed(tag);
        if (was & GPUIO_PINS) continue;
        if (was & GPUIO_USED) {
            and_relaxed(tag, ~(gpuio_word)GPUIO_USED);
        } else if (was & GPUIO_DIRTY) { // it keeps its page till then, or the file's would be read
            if (replace_acquire(tag, was, was - GPUIO_READY + 1)) return {frame, claim::WRITE_BACK};
        } else if (replace_acquire(tag, was, ours)) {
            hand = (hand + 1) % GPUIO_WAYS;
            return {frame, claim::FILL};
        }
    }
    return {NONE, claim::AWAIT};
}

__device__ inline claim try_to_claim(const gpuio_view &view, gpuio_word page) {
    gpuio_word *lock = lock_of(view, home_of(view, page)), was = load_relaxed(lock);
    bool locked = was % 2 == 0 && replace_acquire(lock, was, was + 1);
    claim found = {pin(view, page, 0), claim::AWAIT};
    unsigned hand = was / 2;
    if (locked && found.frame == NONE) found = claim_frame(view, page, hand);
    if (locked) add_release(lock, 2 * hand - (was + 1));
    return found;
}

// Its frame is NONE if the view fails.
__device__ inline claim claim_page(const gpuio_view &view, gpuio_word page) {
    patience patient(view.state, patience::FOR_OTHER_WARPS);
    claim found = {NONE, claim::AWAIT};
    if (has_failed(view.state)) return found;
    while ((found = try_to_claim(view, page)).frame == NONE && patient.wait()) {}
    while (found.frame != NONE && found.chore == claim::AWAIT &&
           !(load_acquire(tag_of(view, found.frame)) & GPUIO_READY))
        if (!patient.wait()) found.frame = NONE;
    return found;
}

// Gives the page's frame, which the leader must unpin; or NONE if the view fails.
__device__ inline unsigned fault(gpuio_view view, gpuio_word page, lanes all) {
    for (;;) {
        claim found = {NONE, claim::AWAIT};
        if (all.leads()) found = claim_page(view, page);
        const unsigned frame = all.leaders(found.frame), chore = all.leaders<unsigned>(found.chore);
        if (frame == NONE || chore == claim::AWAIT) return frame;
        gpuio_word *tag = tag_of(view, frame);
        const bool write = chore == claim::WRITE_BACK;
        if (!move_page(view, page_in(load_relaxed(tag)), frame, write, all)) return NONE;
        if (all.leads()) add_release(tag, write ? GPUIO_READY - GPUIO_DIRTY - 1 : (int)GPUIO_READY);
        if (!write) return frame;
    }
}

__device__ inline unsigned ready_home(const gpuio_view &view, gpuio_word page) {
    return load_acquire(tag_of(view, page)) & GPUIO_READY ? (unsigned)page : NONE;
}

// Calls use(frame) while each lane's own page is in that frame. False if the view fails first.
template <class Use>
__device__ inline bool with_page(const gpuio_view &view, gpuio_word page, lanes all, Use use) {
    unsigned frame;
    if (all_pages_fit(view)) {
        if ((frame = ready_home(view, page)) != NONE) use(frame);
    } else {
        const bool follows = all.first_of(all.mask, page) == page && !all.leads(); // on one pin
        frame = follows ? NONE : pin(view, page, GPUIO_READY);
        const unsigned leaders = all.leaders(frame);
        if (follows) frame = leaders;
        if (frame != NONE) use(frame);
        all.sync();
        if (frame != NONE && !follows) unpin(view, frame);
    }

    // One page at a time, so that a warp never holds a frame while it waits for another.
    bool is_done = frame != NONE;
    while (unsigned missing = all.where(!is_done)) {
        const gpuio_word next = all.first_of(missing, page);
        if ((frame = fault(view, next, all)) == NONE) break;
        if (!is_done && page == next) use(frame), is_done = true;
        all.sync();
        if (all.leads()) unpin(view, frame);
    }
    return is_done;
}

// As `with_page`, for lanes that want one page and share the work: all of them call use(), or none.
template <class Use>
__device__ inline bool with_one_page(const gpuio_view &view, gpuio_word page, lanes all, Use use) {
    unsigned frame = all.leaders(all.leads() ? pin(view, page, GPUIO_READY) : NONE);
    if (frame == NONE && (frame = fault(view, page, all)) == NONE) return false;
    use(frame);
    all.sync();
    if (all.leads()) unpin(view, frame);
    return true;
}

// Notes that these bytes of a frame in use have been stored. `some` share the work.
__device__ inline void mark_stored(const gpuio_view &view, unsigned frame, unsigned start,
                                   unsigned bytes, lanes some) {
    const unsigned end = start + bytes;
#pragma unroll 1
    for (unsigned word = start / 64 + some.rank(); word * 64 < end; word += some.size()) {
        gpuio_word bits = word == start / 64 ? ~0ull << start % 64 : ~0ull;
        or_relaxed(mask_of(view, frame) + word, word == end / 64 ? bits & ~(~0ull << end % 64) : bits);
    }
    if (some.leads() && !(load_relaxed(tag_of(view, frame)) & GPUIO_DIRTY))
        or_relaxed(tag_of(view, frame), GPUIO_DIRTY);
}

} // namespace detail
} // namespace gpuio

#endif
