/* What the planners of gpuio.transports use of the device layer. The capsule BUFFER_API holds the
 * functions, which need the GIL. */
#pragma once

#include "binding.h"

#define BUFFER_API "gpuio.device._gpu.buffer_api"

/* Where a buffer's bytes are. The first six members are those of `Memory` in _buffers.py. */
typedef struct {
    uint64_t address;
    int64_t nbytes;
    int device, stream_device;
    PyObject *stream, *keep;
    /* For a tensor, this function raises the autograd versions of a sequence of tensors. For any
     * other buffer it is NULL. */
    PyObject *increment_versions;
} Memory;

static inline void memory_release(Memory *memory) {
    Py_CLEAR(memory->stream);
    Py_CLEAR(memory->keep);
    Py_CLEAR(memory->increment_versions);
}

/* An array seen as the rows along its first axis. `LAYER` in _buffers.py must agree with this. */
typedef struct {
    int64_t address; /* This is where the first row begins. */
    int64_t row_bytes;
    int64_t stride; /* This is the distance from one row to the next, and may be negative. */
    int64_t device;
    int64_t permutation; /* This is an index into `Layers.permutations`. */
    int64_t number;      /* This is the array's place in the caller's list. */
} Layer;

/* Some arrays, each seen as a layer. */
typedef struct {
    PyObject *table; /* These bytes have a `Layer` for each array. */
    PyObject *keep;  /* The arrays' bytes stay where they are for as long as this is referenced. */
    int64_t length;  /* Every array has at least this many rows. */
    int device;      /* This is the first array's. */
    bool is_mixed;   /* Some array is empty, or is on another device. */
    /* This is the lowest GPU whose streams may be using an array, or HOST. If there are others, or
     * an array declares a stream, `streams` is the set of every such array's `stream_device` and
     * `stream`. Otherwise it is NULL. */
    int stream_device;
    PyObject *streams;
    /* These are a list of the arrays that are PyTorch's, and their function. Or both are NULL. */
    PyObject *tensors, *increment_versions;
    /* This bytearray has the orders of the rows' axes, as the structures of permutation.h end to
     * end, or is NULL if every row is C-contiguous. A layer's `permutation` is an index in 64-bit
     * words. Index 0 is for C-contiguous rows. */
    PyObject *permutations;
} Layers;

static inline void layers_release(Layers *layers) {
    Py_CLEAR(layers->table);
    Py_CLEAR(layers->keep);
    Py_CLEAR(layers->streams);
    Py_CLEAR(layers->tensors);
    Py_CLEAR(layers->increment_versions);
    Py_CLEAR(layers->permutations);
}

typedef struct {
    /* Finds the memory of a C-contiguous buffer, which the caller must release. On failure it sets
     * an exception and returns false. */
    bool (*memory_of)(PyObject *buffer, bool writable, Memory *);
    /* Finds the rows of a tuple of arrays, and fails in the same way. The caller must release the
     * layers in either case. Without `has_rows`, each array is one C-contiguous row. Otherwise
     * there may be gaps between its rows, and each is a dense block with its axes in any order. */
    bool (*read_layers)(PyObject *arrays, bool writable, bool has_rows, Layers *);
    /* Does what `_gpu.current_sync_points` does. */
    PyObject *(*current_sync_points)(int device, PyObject *declared);
} BufferApi;
