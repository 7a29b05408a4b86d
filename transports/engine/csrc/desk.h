/* The host's side of a kernel view: one thread finds the asks that warps have posted, gathers them
 * into errands, and answers them as those come back. It makes no CUDA call and needs no GIL, so
 * nothing that waits for a kernel can hold it up. */
#pragma once

#include <gpuio/detail/view.h>
#include <semaphore.h>

#include "engine.h"

enum {
    MAX_ERRANDS = 32,
    RELAYED_ERRANDS = 8,
    MAX_ASKS = 256,
    MAX_RUNS_IN_A_PAGE = GPUIO_PAGE_BYTES / 2,
    MAX_ERRAND_PIECES = 2 * MAX_RUNS_IN_A_PAGE,
    MAX_CLERKS = 32,
    ROWS = 64,
    ROW_BOXES = GPUIO_BOXES / ROWS,
};

typedef struct Desk Desk;

typedef struct {
    atomic_ullong pages, bytes;
} Tally;

/* Some asks that all read or all write, and their pieces as a job has them. */
typedef struct {
    bool write, is_out;
    atomic_bool is_back;
    size_t ask_count, piece_count;
    Job job; /* its `status` and `eof` are the outcome, whoever does the work */
    File own_file;
    uint16_t boxes[MAX_ASKS];
    gpuio_word asks[MAX_ASKS];
    int64_t offsets[MAX_ERRAND_PIECES], addresses[MAX_ERRAND_PIECES], ends[MAX_ERRAND_PIECES];
} Errand;

typedef struct {
    Desk *desk;
    File file; /* by a descriptor of its own */
    Tally read;
    size_t first_box, end_box;
    uint64_t rows; /* the same boxes, as bits */
    sem_t called;
    pthread_t thread;
} Clerk;

struct Desk {
    struct gpuio_mail *mail;
    uint64_t offset, bytes; /* of the array in its file */
    bool writable;
    atomic_bool closing;
    atomic_int status; /* the first failure, after which every ask is refused */
    atomic_ullong lent_rows, clerks_rest_until_ns;
    Clerk clerks[MAX_CLERKS];
    gpuio_word taken[GPUIO_BOXES]; /* each box's last ask, which is for whoever has its row */

    /* Only the desk's own thread changes the rest. */
    Tally read, written;
    size_t next_box, out, hired;
    Errand errands[MAX_ERRANDS];
};

static inline gpuio_word desk_ask_in(const Desk *desk, size_t box) {
    return __atomic_load_n(&desk->mail->asks[box], __ATOMIC_ACQUIRE);
}

static inline void desk_answer(Desk *desk, size_t box, gpuio_word ask, bool granted) {
    __atomic_store_n(&desk->mail->answers[box], granted ? ask : ~ask, __ATOMIC_RELEASE);
}

static inline uint64_t desk_offset_of(const Desk *desk, gpuio_word ask) {
    return desk->offset + (ask >> GPUIO_PAGE_SHIFT) * GPUIO_PAGE_BYTES;
}

/* How much of the page is the array's. A kernel can put anything in a box, so that may be none. */
static inline size_t desk_bytes_of(const Desk *desk, gpuio_word ask) {
    uint64_t start = desk_offset_of(desk, ask) - desk->offset;
    return start < desk->bytes ? MIN(desk->bytes - start, GPUIO_PAGE_BYTES) : 0;
}

/* Or NULL. It is freed by `free`. */
Desk *desk_open(struct gpuio_mail *, uint64_t offset, uint64_t bytes, bool writable);
/* Waits for an errand, with at most so many out. NULL once the desk is closed and all are back. */
Errand *desk_next(Desk *, size_t most_out, size_t most_asks);
/* Gives each errand to the pool's urgent lane, until the same end. The pool must do nothing on a GPU. */
void desk_serve(Desk *, Pool *, File *);

/* Lends their rows to so many clerks, who are hired at the first call. The file must be local. */
void clerks_call(Desk *, File *, size_t count);
/* Once the desk is closing. */
void clerks_dismiss(Desk *);

/* These two are for any thread. */
void errand_settle(Errand *, int status);
void desk_refuse(Desk *, int status);
