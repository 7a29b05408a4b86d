/* What the files of the extension module gpuio.chunked._native share. _native.pyi documents it. */
#pragma once

#include "binding.h"

#define MODULE "gpuio.chunked._native"

/* A block of host memory, which goes back to its pool when this object is freed. */
typedef struct {
    PyObject_HEAD
    PyObject *pool;
    char *address;
    Py_ssize_t nbytes;
    bool is_mapped;
} HostBuffer;

extern PyTypeObject *host_buffer_type;

/* Each of these adds its file's types to the module, or returns false with an exception. */
bool add_buffers(PyObject *module);
bool add_assembler(PyObject *module);
