/* The device layer's own view of staging; transports see only device.h. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "device.h"
#include "driver.h"

/* Streams are few, because the driver folds them all onto eight hardware queues. Bulk work has
 * two of each kind, so that one fills the gaps between the other's operations. */
enum { UPLOAD = 0, DOWNLOAD = 2, BULK_KERNEL = 4, URGENT_KERNEL = 6, STREAMS = 7 };

typedef struct StagingSlot {
    Slot public;
    Staging *staging;
    struct Shelf *shelf; /* NULL in a borrowed slot */
    struct StagingSlot *next_free;
    CopyTable *table;
    size_t borrowed_bytes; /* not 0 in a borrowed slot, which has `only_copy` and no table */
    Copy only_copy;
    CUdeviceptr data_on_gpu, table_on_gpu; /* 0 where a kernel cannot reach them */
    CUevent done;

    /* The copies in flight. */
    CUstream stream;
    size_t count;
    bool to_gpu, urgent;
    uint64_t ticket;
} StagingSlot;

/* Slots of one size. Those of no size are bare. */
typedef struct Shelf {
    size_t slot_bytes, limit, made, taken;
    StagingSlot *slots, *free;
    CopyTable *tables;
    CUdeviceptr tables_on_gpu;
} Shelf;

enum { BACKLOG_COPIES = 8 };

/* The last few bulk copies in one direction. */
typedef struct {
    atomic_uint next;
    _Atomic(CUevent) ends[BACKLOG_COPIES];
} Backlog;

struct Staging {
    int device;
    const Driver *gpu;
    int node; /* the GPU's NUMA node, or -1 */
    cpu_set_t cpus; /* where its workers should run; empty for anywhere */
    CUstream streams[STREAMS];
    atomic_uint turn;
    Backlog backlogs[2];
    atomic_ullong backlogged_ns; /* when a copy last had to wait for a place */
    atomic_ullong urgent_ns;     /* when an urgent one last began */
    atomic_ullong last_ticket;
    atomic_bool crowded; /* a revoked kernel may still be waiting for room on the GPU */
    atomic_size_t pinned_bytes, borrowed_bytes;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t released;
    Shelf full, bare;
};

Staging *staging_new(int device, size_t budget_bytes);
/* Frees everything, unless a stalled transfer still holds a slot. */
void staging_close(Staging *);
int staging_acquire(Staging *, Claim, bool wait, Slot **);
int staging_acquire_bare(Staging *, Claim, bool wait, Slot **);
Slot *staging_try_acquire(Staging *, bool bare);
bool staging_is_hurried(const Staging *);
void staging_settle(const Staging *);
size_t staging_chunk_bytes(const Staging *);
size_t staging_slot_bytes(const Staging *);
int staging_borrow(Staging *, void *data, size_t bytes, Slot **);
void staging_release(Slot *);

extern const char *copy_kernel_ptx;
int copy_start(Slot *, size_t count, bool to_gpu, bool urgent);
int copy_finish(Slot *);
int copy_try(Slot *, bool to_gpu);
