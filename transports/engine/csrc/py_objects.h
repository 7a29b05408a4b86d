/* The native engine's objects as Python sees them. _engine.pyi documents them.
 *
 * No call on a request's path releases the GIL, because getting it back from busy Python code
 * takes five milliseconds. */
#pragma once

#include "binding.h"
#include "engine.h"
#include "py_completion_queue.h"

#define MODULE "gpuio.transports.engine._engine"

typedef struct {
    PyObject_HEAD
    ConnPool conns;
    /* These own each connection's `tls`, which no worker may free. One that has been dropped stays
     * here until its place is taken. */
    PyObject *streams[MAX_CONNS];
} ConnPoolObject;

typedef struct {
    PyObject_HEAD
    SharedTls shared;
} TlsObject;

typedef struct {
    PyObject_HEAD
    File file;
    /* This holds a remote file's connections and name, a drive's driver, a set's paths, or the
     * files that have the stripes. */
    PyObject *keepalive;
} FileObject;

typedef struct {
    PyObject_HEAD
    Pool pool;
    PyObject *completions;
} PoolObject;

extern PyTypeObject *completion_queue_type, *conn_pool_type, *file_type, *pool_type;

/* These are the arguments of `WorkerPool.submit` in their order, and then the transfer's
 * `crc_terms`, which may be NULL. The token keeps those alive. */
typedef struct {
    PyObject *token, *file, *staging, *table, *tls;
    int64_t write, urgent, in_place, start, end, offset, address, socket, priority, deadline_ns;
    PyObject *crc_terms;
} JobArguments;

/* Do what `WorkerPool.submit` does. */
PyObject *submit_job(PoolObject *, const JobArguments *);
/* Each of these takes a finished job from the engine, which must not be used afterwards. The first
 * returns its token, and the second what `CompletionQueue.drain` gives for it. */
PyObject *release_job(Job *);
PyObject *report_of(Job *);

static inline PyObject *raise_errno(int status) {
    errno = status;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Convert a `TlsStream`, or None to NULL. On failure return false, with an exception set. */
bool parse_tls(PyObject *, SharedTls **);

/* This method of a pool is in py_fault_server.c. */
PyObject *Pool_serve_faults(PoolObject *, PyObject *args);

/* Each py_*.c adds its own types and functions to the module. On failure these return false,
 * with an exception set. */
bool add_cached_file_functions(PyObject *module);
bool add_conn_pool_type(PyObject *module);
bool add_file_type(PyObject *module);
bool add_known_file_type(PyObject *module);
bool add_pool_types(PyObject *module);
bool add_slice_jobs_type(PyObject *module);
bool add_fault_server_type(PyObject *module);
bool add_folder_functions(PyObject *module);
bool add_tls_type(PyObject *module);
