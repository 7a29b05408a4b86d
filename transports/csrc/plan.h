/* What the two planners share. Each returns a *plan*, which is a pair of the transfers and the sync
 * points that they must wait for. The functions that return an object return a new reference, or
 * NULL with an exception. */
#pragma once

#include "buffers.h"

/* No piece may end past this offset, which leaves room to round its end up to a block. */
#define MAX_OFFSET (INT64_MAX - 65535)

extern const BufferApi *buffers;

/* The arguments of `Transfer`, whose references are borrowed. */
typedef struct {
    bool write;
    int device;
    PyObject *keep;
    int64_t nbytes, count, end_offset;
    /* A transfer of one whole buffer has an offset and an address, and its table is NULL. */
    int64_t offset;
    uint64_t address;
    PyObject *table;
} TransferFields;

PyObject *new_transfer(const TransferFields *);

/* Returns the sync points that the keyword `after` names, for buffers on this device. */
PyObject *named_sync_points(PyObject *after, int stream_device);

/* Calls a `Memory.increment_versions`. Returns false with an exception on failure. */
bool increment_versions(PyObject *function, PyObject *tensors);

/* These add `configure`, `plan_contiguous` and `plan_vectored` to the module. */
bool add_configure(PyObject *module);
bool add_contiguous(PyObject *module);
bool add_vectored(PyObject *module);
