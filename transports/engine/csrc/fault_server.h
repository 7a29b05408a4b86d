/* The host's side of a kernel view. One thread polls the fault queue, collects the faults that
 * warps have posted into batches, and answers them as the batches finish. It makes no CUDA call
 * and needs no GIL, so nothing that waits for a kernel can hold it up. view.h describes the
 * queue. */
#pragma once

#include <gpuio/detail/view.h>
#include <semaphore.h>

#include "engine.h"

enum {
    MAX_FAULT_BATCHES = 32,
    /* This many batches may be in flight when Python moves them. */
    MAX_PYTHON_BATCHES = 8,
    MAX_BATCH_FAULTS = 256,
    /* A page has the most runs of stored bytes when every other byte was stored. */
    MAX_RUNS_IN_A_PAGE = GPUIO_PAGE_BYTES / 2,
    MAX_FAULT_PIECES = 2 * MAX_RUNS_IN_A_PAGE,
    MAX_FAULT_WORKERS = 32,
    /* Slots are delegated to fault workers in groups, so that a set of them fits in one word. */
    SLOT_GROUPS = 64,
    SLOTS_PER_GROUP = GPUIO_SLOTS / SLOT_GROUPS,
};

typedef struct FaultServer FaultServer;

typedef struct {
    atomic_ullong pages, bytes;
} PageCounts;

/* Some faults that all read or all write, with their pieces in the form that a job needs. */
typedef struct {
    bool write, is_in_flight;
    atomic_bool is_finished;
    size_t fault_count, piece_count;
    Job job; /* The job's `status` and `eof` hold the outcome, even if Python moves the batch. */
    /* This is opened when the batch first reads cached pages, and is reused afterwards. */
    File own_file;
    uint16_t slots[MAX_BATCH_FAULTS];
    gpuio_word faults[MAX_BATCH_FAULTS];
    int64_t offsets[MAX_FAULT_PIECES], addresses[MAX_FAULT_PIECES], ends[MAX_FAULT_PIECES];
} FaultBatch;

/* A thread that polls some of the slots during a burst. fault_workers.c explains it. */
typedef struct {
    FaultServer *server;
    File file; /* The worker has a descriptor of its own. */
    PageCounts read;
    size_t first_slot, end_slot;
    uint64_t groups; /* These are the same slots, with a bit for each group. */
    sem_t wakeup;
    pthread_t thread;
} FaultWorker;

struct FaultServer {
    struct gpuio_fault_queue *queue;
    uint64_t offset, bytes; /* The array lies here in its file. */
    bool writable;
    atomic_bool closing;
    atomic_int status; /* This is the first failure, after which every fault is refused. */
    /* `delegated_groups` has a bit for each group of slots that a fault worker is polling. */
    atomic_ullong delegated_groups, no_workers_until_ns;
    FaultWorker workers[MAX_FAULT_WORKERS];
    /* This is the last fault that was taken from each slot. An entry belongs to the thread that
     * is polling that slot's group. */
    gpuio_word last_fault[GPUIO_SLOTS];

    /* Only the server's own thread changes the rest. */
    PageCounts read, written;
    size_t next_slot, in_flight, worker_count;
    FaultBatch batches[MAX_FAULT_BATCHES];
};

static inline gpuio_word fault_in_slot(const FaultServer *server, size_t slot) {
    return __atomic_load_n(&server->queue->faults[slot], __ATOMIC_ACQUIRE);
}

static inline void fault_answer(FaultServer *server, size_t slot, gpuio_word fault,
                                bool succeeded) {
    __atomic_store_n(&server->queue->answers[slot], succeeded ? fault : ~fault, __ATOMIC_RELEASE);
}

/* Return where the fault's page lies in the file. */
static inline uint64_t fault_offset(const FaultServer *server, gpuio_word fault) {
    return server->offset + (fault >> GPUIO_PAGE_SHIFT) * GPUIO_PAGE_BYTES;
}

/* Return how many bytes of the fault's page belong to the array. A kernel can put anything in a
 * slot, so there may be none. */
static inline size_t fault_bytes(const FaultServer *server, gpuio_word fault) {
    uint64_t start = fault_offset(server, fault) - server->offset;
    return start < server->bytes ? MIN(server->bytes - start, GPUIO_PAGE_BYTES) : 0;
}

/* Return a new server, which the caller frees with `free`, or NULL if there is no memory. */
FaultServer *fault_server_new(struct gpuio_fault_queue *, uint64_t offset, uint64_t bytes,
                              bool writable);
/* Answer the batches that have finished, and wait for the next batch of faults. Return NULL once
 * the server is closing and no batch is in flight. */
FaultBatch *fault_server_next_batch(FaultServer *, size_t max_in_flight, size_t max_faults);
/* Submit each batch to the pool's small lane, until the server is closing and no batch is in
 * flight. The pool must do nothing on a GPU, since that could wait for the faulting kernel. */
void fault_server_run(FaultServer *, Pool *, File *);

/* Delegate the slots to `count` fault workers, which the first call starts. The file must be
 * local. */
void fault_workers_wake(FaultServer *, File *, size_t count);
/* Wait for the fault workers to end. The server must be closing. */
void fault_workers_join(FaultServer *);

/* Any thread may call these two. The first ends a batch. The second refuses every later fault. */
void fault_batch_complete(FaultBatch *, int status);
void fault_server_refuse(FaultServer *, int status);
