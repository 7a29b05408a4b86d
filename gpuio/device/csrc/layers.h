/* Reads the arrays of a `read_many` or a `write_many` as layers. */
#pragma once

#include "buffers.h"

/* This is `BufferApi.read_layers`. */
bool read_layers(PyObject *arrays, bool writable, bool has_rows, Layers *);
