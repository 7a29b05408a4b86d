/* The memory that a kernel and the host share while a kernel view is open. gpuio/arrays/kernels/
 * has the same layouts in Python. This is plain C and includes nothing, since NVRTC has no
 * standard headers.
 *
 * The array is divided into *pages*. The GPU holds some of them in *frames*, and each frame has
 * a *tag* that says which page it holds. To move a page in or out, a warp posts a *fault* in a
 * *slot* of the fault queue, and the host answers it.
 *
 * Kernels are compiled separately from gpuio, so any change to a layout needs a new
 * GPUIO_VIEW_VERSION. */
#ifndef GPUIO_DETAIL_VIEW_H
#define GPUIO_DETAIL_VIEW_H

typedef unsigned long long gpuio_word;

enum {
    GPUIO_VIEW_VERSION = 1,
    GPUIO_PAGE_BYTES = 4096,
    /* A frame's mask has a bit for each byte of its page, which is set if the byte was stored
     * to. */
    GPUIO_MASK_WORDS = GPUIO_PAGE_BYTES / 64,
    /* A set has this many frames. */
    GPUIO_WAYS = 8,
    GPUIO_SLOTS = 1024
};

/* The bits of a frame's tag. Above them is the number of its page plus one, or 0 if it has none. */
enum {
    /* These bits count the warps and lanes that use the frame or wait for it. */
    GPUIO_PINS = (1 << 20) - 1,
    GPUIO_EVICTING = 1 << 20,   /* Its page is being evicted, and takes no more pins. */
    GPUIO_READY = 1 << 21,      /* It is being neither filled nor written back. */
    GPUIO_REFERENCED = 1 << 22, /* It has been used since the clock's hand last passed it. */
    GPUIO_DIRTY = 1 << 23,
    GPUIO_PAGE_SHIFT = 24
};

/* A fault is a page's number, shifted by GPUIO_PAGE_SHIFT, with these bits. Its sequence number
 * makes it differ from the slot's previous fault. The host answers with the fault itself, or
 * refuses with its complement. */
enum { GPUIO_SEQUENCE = (1 << 23) - 1, GPUIO_WRITE = 1 << 23 };

/* The fault queue is in pinned host memory. A slot is the entries at one index of these arrays. */
struct gpuio_fault_queue {
    gpuio_word faults[GPUIO_SLOTS], answers[GPUIO_SLOTS];
    gpuio_word masks[GPUIO_SLOTS][GPUIO_MASK_WORDS];
    char pages[GPUIO_SLOTS][GPUIO_PAGE_BYTES];
};

/* The ways in which a view can fail. */
enum {
    GPUIO_REFUSED = 1,
    GPUIO_TIMED_OUT,
    GPUIO_OUT_OF_RANGE,
    GPUIO_READ_ONLY,
    GPUIO_WRONG_VERSION
};

/* A view's state is in the GPU's memory. The frames come just before it. After it come:
 *
 *   - the frames' tags;
 *   - a word for each set: twice the way at which its clock's hand stands, plus 1 if it is locked;
 *   - the frames' masks, if the view is writable.
 *
 * The first four members keep their places in every version. */
struct gpuio_state {
    gpuio_word failure;           /* This is the first failure, or 0. */
    long long first, count, size; /* These describe an access that was out of range. */
    gpuio_word progress;          /* This grows with each fault that is served. */
    gpuio_word timeout_ns;
    struct gpuio_fault_queue *queue;
    gpuio_word sequences[GPUIO_SLOTS]; /* A slot's number is odd while a warp holds the slot. */
};

/* A kernel's argument. It is small, so that it takes few registers. The first two members keep
 * their places in every version. */
struct gpuio_view {
    struct gpuio_state *state; /* This is null once the view has ended. */
    unsigned short version, writable;
    unsigned frame_count;
    gpuio_word nbytes;
    gpuio_word reciprocal; /* This is (2^64 - 1) divided by the number of sets. */
};

#endif
