/* What the device layer offers to a transport's C code, through the capsule DEVICE_API.
 *
 * Nothing here needs the GIL. A status is 0, an errno, or a CUresult negated. Every call makes the
 * GPU's context current, so call from threads of gpuio's own. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "copy_table.h"

#define DEVICE_API "gpuio.device._cuda.api"

/* One GPU's streams and its budget of pinned slots. */
typedef struct Staging Staging;

/* Host memory that the GPU can reach, owned by one thread from acquire to release. */
typedef struct Slot {
    char *data;
    Copy *copies;
    bool pinned; /* false where the driver refused: copies are then slower, and still right */
} Slot;

typedef struct {
    /* The Staging inside a Python object of that name, or NULL with an exception. Needs the GIL. */
    Staging *(*unwrap)(void *object);
    size_t (*slot_bytes)(const Staging *);

    /* The last slot is kept for urgent work. Without `wait`, gives EAGAIN if none is free; a
     * thread must not wait while it holds a slot. */
    int (*acquire)(Staging *, bool urgent, bool wait, Slot **);
    /* Pins the caller's read-only memory as a slot with room for one copy, outside the budget.
     * Releasing such a slot waits for the GPU's running kernels, as cudaFree does. */
    int (*borrow)(Staging *, void *data, size_t bytes, Slot **);
    void (*release)(Slot *);

    /* Begins the slot's first `count` copies. After a failure none is in flight. */
    int (*start)(Slot *, size_t count, bool to_gpu, bool urgent);
    /* Returns once nothing will touch either side of those copies again. */
    int (*finish)(Slot *);
} DeviceApi;
