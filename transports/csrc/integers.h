/* The arguments `offsets` and `rows`, and the arrays of int64 that the planner makes. All of this
 * needs the GIL. A function that fails sets an exception, and returns false or NULL. */
#pragma once

#include "binding.h"

/* The module _vectored.py, which does what is rare or is done just once for a long list. */
extern PyObject *helpers;

/* Integers with any strides and alignment. Only the last two axes are described. */
typedef struct {
    const char *data;
    int ndim;
    /* With one axis, the outer length is 1 and the outer stride is 0. */
    Py_ssize_t outer_length, length, outer_stride, stride;
    /* The integers are those of an array's buffer, or else a copy of a list. */
    Py_buffer view;
    int64_t *copy;
} Integers;

/* Reads the argument of this name. The caller must release it, even after a failure. */
bool integers_read(PyObject *argument, const char *name, Integers *);
void integers_release(Integers *);

/* Returns the shape as a tuple. */
PyObject *integers_shape(const Integers *);

/* Returns a new array with this many rows and columns, and where its elements are. */
PyObject *new_integers(int64_t rows, int64_t columns, int64_t **data);

bool init_integers(void);
