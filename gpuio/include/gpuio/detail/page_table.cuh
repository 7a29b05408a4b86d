// The table of which page is in which frame. The GPU alone maintains it.
//
// The table is set-associative. A page may be in any of the GPUIO_WAYS frames of its set, and is
// looked for first in its preferred way. Neighbouring pages have different sets, and their
// preferred frames are neighbours. Whoever uses a frame pins it first, and a page is evicted only
// once it has no pins. Giving a frame a page takes the set's lock, so no page is ever in two
// frames, or read twice at once.
//
// Nothing deadlocks, however many blocks have yet to start. The holder of a lock waits only for the
// pins of a frame that is ready, and the holders of those pins wait for nothing. Whoever pins a
// frame that is not ready waits only for its page to be moved, which needs only a slot and the
// host.
//
// No loop is unrolled, since the registers that a miss needs are taken from every thread of a
// kernel.
#ifndef GPUIO_DETAIL_PAGE_TABLE_CUH
#define GPUIO_DETAIL_PAGE_TABLE_CUH

#include "faults.cuh"

namespace gpuio {
namespace detail {

__device__ inline gpuio_word page_in(gpuio_word tag) { return (tag >> GPUIO_PAGE_SHIFT) - 1; }

// If all pages fit, each has the frame with its own number. None is evicted, so no pins are needed.
__device__ inline bool all_pages_fit(const gpuio_view &view) {
    return view.nbytes <= (gpuio_word)view.frame_count * GPUIO_PAGE_BYTES;
}

// A page's set, and its preferred way in that set.
struct placement {
    unsigned sets, set, way;

    // This multiplies by a reciprocal, because a GPU divides slowly.
    __device__ placement(const gpuio_view &view, gpuio_word page)
        : sets(view.frame_count / GPUIO_WAYS) {
        gpuio_word quotient = __umul64hi(page, view.reciprocal), rest = page - quotient * sets;
        if (rest >= sets) rest -= sets, quotient++;
        set = rest, way = quotient % GPUIO_WAYS;
    }

    __device__ unsigned frame_in(unsigned any_way) const { return any_way * sets + set; }
};

// Return the frame that holds a page, and set `tag` to its tag. Return NONE if no frame does.
__device__ inline unsigned find_frame(const gpuio_view &view, gpuio_word page, gpuio_word &tag) {
    const placement place(view, page);
#pragma unroll 1
    for (unsigned step = 0; step < GPUIO_WAYS; step++) {
        const unsigned frame = place.frame_in(place.way ^ step);
        if (page_in(tag = load_relaxed(tag_of(view, frame))) == page) return frame;
    }
    return NONE;
}

// Adding ~0 subtracts one pin.
__device__ inline void unpin(const gpuio_view &view, unsigned frame) {
    add_release(tag_of(view, frame), ~0ull);
}

// Pin a frame that was found with this tag, if it still has that page and all these flags. Return
// the frame, or NONE.
__device__ inline unsigned pin(const gpuio_view &view, unsigned frame, gpuio_word tag,
                               gpuio_word flags) {
    const gpuio_word page_bits = ~0ull << GPUIO_PAGE_SHIFT, wanted = (tag & page_bits) | flags;
    const gpuio_word compared = page_bits | GPUIO_EVICTING | flags;
    if (frame == NONE || (tag & compared) != wanted) return NONE;
    if (((tag = increment_acquire(tag_of(view, frame))) & compared) != wanted)
        return unpin(view, frame), NONE;
    if (!(tag & GPUIO_REFERENCED)) or_relaxed(tag_of(view, frame), GPUIO_REFERENCED);
    return frame;
}

// Pin and return the page's frame if it is ready, or return NONE. This never waits.
__device__ inline unsigned pin_if_ready(const gpuio_view &view, gpuio_word page) {
    gpuio_word tag;
    const unsigned frame = find_frame(view, page, tag);
    return pin(view, frame, tag, GPUIO_READY);
}

// A pinned frame, and what has to be done before the page can be used: to wait while another warp
// fills the frame, to fill it, or to write back its old page and try again.
struct frame_claim {
    unsigned frame;
    enum : unsigned { AWAIT, FILL, WRITE_BACK } action;
};

// Wait until a frame has no pins, and claim it. A dirty page keeps its frame until it has been
// written back, since otherwise another warp could read the file's old bytes.
__device__ inline frame_claim evict(const gpuio_view &view, unsigned frame, gpuio_word new_tag) {
    or_relaxed(tag_of(view, frame), GPUIO_EVICTING);
    for (backoff waiter(view.state, backoff::FOR_OTHER_WARPS);;) {
        const gpuio_word old = load_relaxed(tag_of(view, frame));
        const bool is_dirty = old & GPUIO_DIRTY;
        if (!(old & GPUIO_PINS) &&
            compare_exchange_acquire(tag_of(view, frame), old,
                                     is_dirty ? old - GPUIO_READY + 1 : new_tag))
            return {frame, is_dirty ? frame_claim::WRITE_BACK : frame_claim::FILL};
        if (!waiter.wait()) return {NONE, frame_claim::AWAIT};
    }
}

// Claim an empty frame of the page's set, or else evict by the clock algorithm. The first pass
// spares frames that are referenced or pinned, the second only pinned ones, and the third none. The
// caller holds the set's lock.
__device__ inline frame_claim claim_frame(const gpuio_view &view, gpuio_word page, unsigned &hand) {
    const gpuio_word new_tag = (page + 1) << GPUIO_PAGE_SHIFT | 1;
    const placement place(view, page);
#pragma unroll 1
    for (unsigned step = 0; step < GPUIO_WAYS; step++) {
        const unsigned frame = place.frame_in(place.way ^ step);
        if (!load_relaxed(tag_of(view, frame)) &&
            compare_exchange_acquire(tag_of(view, frame), 0, new_tag))
            return {frame, frame_claim::FILL};
    }
#pragma unroll 1
    for (unsigned step = 0; step < 3 * GPUIO_WAYS; step++) {
        const unsigned frame = place.frame_in(hand), pass = step / GPUIO_WAYS;
        const gpuio_word tag = load_relaxed(tag_of(view, frame));
        hand = (hand + 1) % GPUIO_WAYS;
        if (!(tag & GPUIO_READY)) continue;
        if (pass == 0 && tag & GPUIO_REFERENCED)
            and_relaxed(tag_of(view, frame), ~(gpuio_word)GPUIO_REFERENCED);
        else if (pass == 2 || !(tag & GPUIO_PINS)) return evict(view, frame, new_tag);
    }
    return {NONE, frame_claim::AWAIT};
}

// Pin the page's frame if it has one, or else claim a frame if the set's lock is free.
__device__ inline frame_claim try_to_claim(const gpuio_view &view, gpuio_word page) {
    gpuio_word *lock = lock_of(view, placement(view, page).set), old = load_relaxed(lock), tag;
    const bool locked = old % 2 == 0 && compare_exchange_acquire(lock, old, old + 1);
    const unsigned frame = find_frame(view, page, tag);
    unsigned hand = old / 2;
    frame_claim found = {pin(view, frame, tag, 0), frame_claim::AWAIT};
    if (locked && frame == NONE) found = claim_frame(view, page, hand);
    // This unlocks the set and stores the hand's new position.
    if (locked) add_release(lock, 2 * hand - (old + 1));
    return found;
}

// Wait until the page is ready in a frame, or the caller has a frame to fill or to write back. The
// claim's frame is NONE if the view fails.
__device__ inline frame_claim claim_page(const gpuio_view &view, gpuio_word page) {
    backoff waiter(view.state, backoff::FOR_OTHER_WARPS);
    frame_claim found = {NONE, frame_claim::AWAIT};
    if (has_failed(view.state)) return found;
    while ((found = try_to_claim(view, page)).frame == NONE && waiter.wait()) {}
    while (found.frame != NONE && found.action == frame_claim::AWAIT &&
           !(load_acquire(tag_of(view, found.frame)) & GPUIO_READY))
        if (!waiter.wait()) found.frame = NONE;
    return found;
}

// Bring a page in, and return its frame, which the leader must unpin. Return NONE if the view
// fails.
__device__ inline unsigned handle_miss(const gpuio_view &view, gpuio_word page, warp_group group) {
    for (;;) {
        frame_claim found = {NONE, frame_claim::AWAIT};
        if (group.is_leader()) found = claim_page(view, page);
        const unsigned frame = group.from_leader(found.frame),
                       action = group.from_leader<unsigned>(found.action);
        if (frame == NONE || action == frame_claim::AWAIT) return frame;
        const gpuio_word tag = load_relaxed(tag_of(view, frame)) & ~(gpuio_word)GPUIO_PINS;
        const bool write = action == frame_claim::WRITE_BACK;
        if (!move_page(view, page_in(tag), frame, write, group)) return NONE;
        // A frame that has been filled becomes ready, and one that has been written back becomes
        // empty. This is a subtraction and not a store, because another warp may be about to undo a
        // pin.
        if (group.is_leader())
            add_release(tag_of(view, frame), write ? 0 - (tag + 1) : (gpuio_word)GPUIO_READY);
        if (!write) return frame;
    }
}

// Return the frame of a page if it is ready, or NONE. This is only for a view whose pages all fit.
__device__ inline unsigned frame_if_ready(const gpuio_view &view, gpuio_word page) {
    return load_acquire(tag_of(view, page)) & GPUIO_READY ? (unsigned)page : NONE;
}

// Return a bool that is nearly always false, but that cannot be computed until all of the value has
// been loaded. `add_after_loads` uses it in place of a fence.
template <class T> __device__ inline bool value_dependency(const T &value) {
    unsigned words[(sizeof(T) + 3) / 4] = {}, folded = 0;
    memcpy(words, &value, sizeof(T));
    for (unsigned word : words) folded ^= word;
    return folded == (sizeof(T) < 4 ? 0xB9u : 0x9E3779B9u);
}

// Call use(frame) on each lane, while the page of that lane's own byte is in that frame. Return
// false if the view fails first. A `use` that stores returns true, which asks for a fence. One that
// loads returns the `value_dependency` of what it loaded.
template <class Use>
__device__ inline bool with_page(const gpuio_view &view, gpuio_word byte, warp_group group,
                                 Use use) {
    const gpuio_word page = byte / GPUIO_PAGE_BYTES;
    unsigned frame;
    if (all_pages_fit(view)) {
        if ((frame = frame_if_ready(view, page)) != NONE) use(frame);
    } else {
        // The page is most likely in its preferred frame, so the prefetch overlaps with the
        // pinning.
        const placement place(view, page);
        prefetch(bytes_of(view, place.frame_in(place.way)) + byte % GPUIO_PAGE_BYTES);
        // The lanes that want the leader's page share the leader's pin.
        const bool shares_leader_pin =
            group.from_first(group.mask, page) == page && !group.is_leader();
        frame = shares_leader_pin ? NONE : pin_if_ready(view, page);
        const unsigned leader_frame = group.from_leader(frame);
        if (shares_leader_pin) frame = leader_frame;
        const bool fenced = group.ballot(frame != NONE && use(frame));
        group.sync();
        if (frame != NONE && !shares_leader_pin)
            add_after_loads(tag_of(view, frame), ~0ull, fenced);
    }

    // Misses are handled one page at a time, so that a warp never holds a frame while it waits for
    // another.
    bool is_done = frame != NONE;
    while (unsigned missing = group.ballot(!is_done)) {
        const gpuio_word next = group.from_first(missing, page);
        if ((frame = handle_miss(view, next, group)) == NONE) break;
        if (!is_done && page == next) use(frame), is_done = true;
        group.sync();
        if (group.is_leader()) unpin(view, frame);
    }
    return is_done;
}

// Do as `with_page` does, for lanes that all want one page and share the work. Either all of them
// call use(frame), or none does.
template <class Use>
__device__ inline bool with_one_page(const gpuio_view &view, gpuio_word page, warp_group group,
                                     Use use) {
    unsigned frame = group.from_leader(group.is_leader() ? pin_if_ready(view, page) : NONE);
    if (frame == NONE && (frame = handle_miss(view, page, group)) == NONE) return false;
    use(frame);
    group.sync();
    if (group.is_leader()) unpin(view, frame);
    return true;
}

// Record that these bytes of a frame in use have been stored to. The group shares the work.
__device__ inline void mark_stored(const gpuio_view &view, unsigned frame, unsigned start,
                                   unsigned bytes, warp_group group) {
    const unsigned end = start + bytes;
#pragma unroll 1
    for (unsigned word = start / 64 + group.rank(); word * 64 < end; word += group.size()) {
        gpuio_word bits = word == start / 64 ? ~0ull << start % 64 : ~0ull;
        or_relaxed(mask_of(view, frame) + word,
                   word == end / 64 ? bits & ~(~0ull << end % 64) : bits);
    }
    if (group.is_leader() && !(load_relaxed(tag_of(view, frame)) & GPUIO_DIRTY))
        or_relaxed(tag_of(view, frame), GPUIO_DIRTY);
}

} // namespace detail
} // namespace gpuio

#endif
