/* The device layer's interface for the C code of transports. The capsule DEVICE_API holds it.
 *
 * To move data to a GPU, a worker acquires a slot, reads into its `data`, describes the pieces in
 * its `copies`, calls `start` and `finish`, and releases the slot. A copy is `urgent` if its slice
 * is (`Slice.urgent`), which means that its latency matters more than its throughput.
 *
 * Only `unwrap` needs the GIL. A status is 0, an errno, or a driver's result negated. The calls
 * make the GPU's context current and leave the thread in the relaxed capture mode, so only gpuio's
 * own threads may make them. The `try_` calls are the exception. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "copy_table.h"
#include "crc32.h"

#define DEVICE_API "gpuio.device._gpu.api"

/* A Staging holds one GPU's streams, and its budget of pinned slots. */
typedef struct Staging Staging;

/* A slot is host memory that the GPU can reach. One thread owns it from `acquire` to `release`. A
 * *bare* slot has no memory. It carries copies between the GPU and memory that the driver already
 * knows, such as pinned memory or another GPU's. */
typedef struct Slot {
    char *data;
    Copy *copies;
    /* This is false if the driver refused to pin. Copies are then slower, but correct. */
    bool pinned;
    /* The owner of a bare slot sets this if the GPU's kernels cannot reach the other memory. */
    bool copy_engine_only;
    /* The owner may set this after `start`, so that `finish` spins as it does for urgent copies. */
    bool is_awaited;
} Slot;

/* How many slots may be in use once an `acquire` has succeeded. */
typedef enum {
    QUOTA_HALF, /* Half of them. This is for IO that may hang, and so hold its slot for ever. */
    QUOTA_BULK, /* All but one, which is kept for urgent copies. */
    QUOTA_URGENT,
} SlotQuota;

typedef struct {
    /* Returns the Staging in a Python `Staging` object, or NULL with an exception. Needs the
     * GIL. */
    Staging *(*unwrap)(void *object);
    /* Returns the best number of bytes to put in a slot at present. It never exceeds
     * `slot_bytes`. */
    size_t (*chunk_bytes)(const Staging *);
    size_t (*slot_bytes)(const Staging *);
    /* Returns whether an urgent copy has begun recently. If so, callers should keep their copies
     * short, so that the next urgent one does not queue behind long ones. */
    bool (*recently_urgent)(const Staging *);

    /* Binds the calling thread to the cores of the GPU's NUMA node. NULL restores its affinity. */
    void (*bind_thread)(const Staging *);

    /* Prepares a thread on which another library will call the driver, as `_gpu.enter` does. */
    int (*enter)(int device);

    /* Acquires a slot. If none is free, it waits, or without `wait` returns EAGAIN. A thread must
     * never wait while it holds a slot, because that could deadlock. */
    int (*acquire)(Staging *, SlotQuota, bool wait, Slot **);
    int (*acquire_bare)(Staging *, SlotQuota, bool wait, Slot **);
    /* Pins the caller's read-only memory where it lies, as a slot with room for one copy. It does
     * not count against the budget. Releasing it waits for the GPU's running kernels, as cudaFree
     * does. */
    int (*pin_in_place)(Staging *, void *data, size_t bytes, Slot **);
    void (*release)(Slot *);

    /* Starts the slot's first `count` copies. If this fails, none of them is in flight. */
    int (*start)(Slot *, size_t count, bool to_gpu, bool urgent);
    /* Waits until nothing will touch the source or the destination of those copies again. */
    int (*finish)(Slot *);

    /* These three are for the application's own thread. They restore its context, and never block
     * it for long.
     *
     * `try_acquire` returns a slot if one is free and ready, and otherwise NULL. `try_copy`
     * launches the slot's one copy and waits briefly. It returns 0 if the copy is done, EAGAIN if
     * it did not start and never will, and EINPROGRESS if a worker must `finish` it.
     * `try_start` launches `count` bulk copies if the kernel can make them, and returns whether it
     * did. A worker must then `finish` them. */
    Slot *(*try_acquire)(Staging *, bool bare, SlotQuota);
    int (*try_copy)(Slot *, bool to_gpu);
    bool (*try_start)(Slot *, size_t count, bool to_gpu);

    /* Returns the CRC-32 term of a piece of host memory, as crc32.h defines it. */
    uint32_t (*crc32_term)(Crc32Piece);
} DeviceApi;
