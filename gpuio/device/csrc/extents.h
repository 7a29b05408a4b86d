/* Where a buffer's bytes lie, and whether that is within the memory that holds them. */
#pragma once

#include "binding.h"

/* Settles the usual cases quickly. False leaves it to _extents.py, and sets no exception. */
bool is_plainly_in_bounds(PyObject *exporter, const Py_buffer *view);

/* Adds the functions `extent` and `allocation_of`. */
bool add_extents(PyObject *module);
