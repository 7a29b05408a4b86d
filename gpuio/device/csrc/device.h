/* What the device layer offers to a transport's C code, through the capsule DEVICE_API.
 *
 * Nothing here needs the GIL. A status is 0, an errno, or a driver's result negated. Every call makes
 * the GPU's context current and relaxes the thread's capture mode, so call from gpuio's own threads. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "copy_table.h"

#define DEVICE_API "gpuio.device._gpu.api"

/* One GPU's streams and its budget of pinned slots. */
typedef struct Staging Staging;

/* Host memory that the GPU can reach, owned by one thread from acquire to release. A bare slot has
 * no memory: it carries copies between the GPU and memory that the driver already knows. */
typedef struct Slot {
    char *data;
    Copy *copies;
    bool pinned; /* false where the driver refused: copies are then slower, and still right */
    bool engine_only; /* set it in a bare slot if this GPU's kernels cannot reach the other side */
} Slot;

/* How much of the budget a claim may use. */
typedef enum {
    CLAIM_SPARE, /* half: for a slot that may be held for ever, by IO that hangs */
    CLAIM_BULK,  /* all but the last slot */
    CLAIM_URGENT,
} Claim;

typedef struct {
    /* The Staging inside a Python object of that name, or NULL with an exception. Needs the GIL. */
    Staging *(*unwrap)(void *object);
    /* How much to put in a slot just now. Any slot holds that much. */
    size_t (*chunk_bytes)(const Staging *);
    size_t (*slot_bytes)(const Staging *);
    /* Whether an urgent copy has begun lately, so that the next should not find long ones queued. */
    bool (*is_hurried)(const Staging *);

    /* Moves the calling thread to the GPU's NUMA node, or with NULL back to where it began. */
    void (*settle)(const Staging *);

    /* Readies a thread on which another library will call the driver, as `_cuda.enter` does. */
    int (*enter)(int device);

    /* Without `wait`, gives EAGAIN if no slot is free. Never wait while holding a slot. */
    int (*acquire)(Staging *, Claim, bool wait, Slot **);
    int (*acquire_bare)(Staging *, Claim, bool wait, Slot **);
    /* Pins the caller's read-only memory as a slot with room for one copy, outside the budget.
     * Releasing such a slot waits for the GPU's running kernels, as cudaFree does. */
    int (*borrow)(Staging *, void *data, size_t bytes, Slot **);
    void (*release)(Slot *);

    /* Begins the slot's first `count` copies. After a failure none is in flight. */
    int (*start)(Slot *, size_t count, bool to_gpu, bool urgent);
    /* Returns once nothing will touch either side of those copies again. */
    int (*finish)(Slot *);

    /* For the application's own thread, which keeps its context and is never held up for long.
     *
     * The first gives an urgent slot if one is free and ready. The second launches its one copy
     * and waits a moment. It gives 0 if that is done, EAGAIN if it is not and never will be, and
     * EINPROGRESS if a worker must `finish` it. */
    Slot *(*try_acquire)(Staging *, bool bare);
    int (*try_copy)(Slot *, bool to_gpu);
} DeviceApi;
