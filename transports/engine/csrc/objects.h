/* The native engine as Python sees it. _engine.pyi documents it.
 *
 * No call on a request's way releases the GIL, because getting it back from busy Python code
 * takes five milliseconds. */
#pragma once

#include "binding.h"
#include "engine.h"

#define MODULE "gpuio.transports.engine._engine"

typedef struct {
    PyObject_HEAD
    Lanes lanes;
} LanesObject;

typedef struct {
    PyObject_HEAD
    File file;
    PyObject *borrowed_from; /* holds a remote file's lanes and name, or a drive's driver */
} FileObject;

typedef struct {
    PyObject_HEAD
    Pool pool;
    PyObject *mailbox;
} PoolObject;

extern PyTypeObject *lanes_type, *file_type, *pool_type;

static inline PyObject *raise_errno(int status) {
    errno = status;
    return PyErr_SetFromErrno(PyExc_OSError);
}

PyObject *Pool_serve_faults(PoolObject *, PyObject *args);

/* Each py_*.c adds its own types and functions. False leaves an exception set. */
bool add_lanes(PyObject *module), add_files(PyObject *module), add_pools(PyObject *module),
    add_desks(PyObject *module);
