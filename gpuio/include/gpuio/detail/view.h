/* What a kernel and the host share while a kernel view is open. It is plain C, and includes nothing,
 * since NVRTC has no standard headers. gpuio/arrays/kernels/_frames.py mirrors it.
 *
 * Kernels are compiled apart from gpuio, so any change here takes a new GPUIO_VIEW_VERSION. */
#ifndef GPUIO_DETAIL_VIEW_H
#define GPUIO_DETAIL_VIEW_H

typedef unsigned long long gpuio_word;

enum {
    GPUIO_VIEW_VERSION = 1,
    GPUIO_PAGE_BYTES = 4096,
    GPUIO_MASK_WORDS = GPUIO_PAGE_BYTES / 64, /* a mask has a bit for each byte that was stored */
    GPUIO_WAYS = 8,
    GPUIO_BOXES = 1024
};

/* A frame's tag. Above these bits is the number of its page plus one, or 0 if it has none. */
enum {
    GPUIO_PINS = (1 << 20) - 1, /* how many use the frame or wait for it */
    GPUIO_CLOSED = 1 << 20,     /* its page is on its way out, and takes no more pins */
    GPUIO_READY = 1 << 21,      /* it is being neither filled nor written back */
    GPUIO_USED = 1 << 22,       /* since the clock's hand last came by */
    GPUIO_DIRTY = 1 << 23,
    GPUIO_PAGE_SHIFT = 24
};

/* An ask is a page's number, at GPUIO_PAGE_SHIFT, with these bits. It differs from the box's last
 * one by its turn. The host answers with the ask itself, or to refuse it, with its complement. */
enum { GPUIO_TURNS = (1 << 23) - 1, GPUIO_WRITE = 1 << 23 };

/* In pinned host memory: a box is one entry of each row. */
struct gpuio_mail {
    gpuio_word asks[GPUIO_BOXES], answers[GPUIO_BOXES];
    gpuio_word masks[GPUIO_BOXES][GPUIO_MASK_WORDS];
    char pages[GPUIO_BOXES][GPUIO_PAGE_BYTES];
};

enum { GPUIO_REFUSED = 1, GPUIO_TIMED_OUT, GPUIO_OUT_OF_RANGE, GPUIO_READ_ONLY, GPUIO_WRONG_VERSION };

/* In the GPU's memory. The frames come just before it. After it come their tags; a word for each
 * set, which is twice the way at which its clock stands, plus 1 if it is locked; and if the view is
 * writable, the frames' masks. The first four members keep their places in every version. */
struct gpuio_state {
    gpuio_word failure;           /* the first, or 0 */
    long long first, count, size; /* what was out of range */
    gpuio_word progress;          /* grows with each answer */
    gpuio_word timeout_ns;
    struct gpuio_mail *mail;
    gpuio_word turns[GPUIO_BOXES]; /* odd while a warp has the box */
};

/* A kernel's argument, small so that it takes few registers. The first two keep their places. */
struct gpuio_view {
    struct gpuio_state *state; /* null once the view has ended */
    unsigned short version, writable;
    unsigned frame_count;
    gpuio_word nbytes;
    gpuio_word reciprocal; /* (2^64 - 1) / the count of sets */
};

#endif
