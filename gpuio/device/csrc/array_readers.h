/* Reads the layout of an array, and checks that it lies within its memory.
 *
 * The usual classes are read here, and a change to an array is always noticed: NumPy's and CuPy's
 * arrays are read anew for each call, and tensor_cache.h says how PyTorch's are checked.
 * Other classes, and arrays that are at all unusual, go to the adapters in _adapters.py, which also
 * raise the errors. */
#pragma once

#include "buffers.h"

enum { MAX_AXES = 64 }; /* NumPy, CuPy and PyTorch allow no more. */

typedef struct {
    /* `address` is that of the first element, and `nbytes` the size of all the elements. */
    Memory memory;
    int ndim;
    Py_ssize_t itemsize, shape[MAX_AXES], strides[MAX_AXES]; /* The strides are in bytes. */
} ArrayLayout;

typedef enum {
    FOR_BYTES, /* A C-contiguous array may be described as one axis of bytes. */
    /* With the next two the array is likely to be used again, so its location is remembered, and a
     * tensor's layout too. A C-contiguous array may be described as bytes, or as rows of them. */
    FOR_REQUEST,
    FOR_ROWS,
    FOR_SHAPE,
} ReadPurpose;

/* Fills in a layout, whose memory the caller must release. On failure it sets an exception and
 * returns false. */
bool read_array(PyObject *array, bool writable, ReadPurpose, ArrayLayout *);

/* Does the same for a buffer that must be C-contiguous, and gives only its memory. */
bool read_contiguous(PyObject *buffer, bool writable, ReadPurpose, Memory *);

/* Releases the memory, raises ValueError and returns false. */
bool refuse_memory(Memory *, const char *why);

/* Returns whether the axes from `first_axis` on are C-contiguous. */
bool is_contiguous_from(const ArrayLayout *, int first_axis);

/* Adds `set_describer`, `set_state_finder`, `add_cupy_class` and `add_tensor_class`. */
bool add_array_readers(PyObject *module);
