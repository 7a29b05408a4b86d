/* The Python types `WorkerPool`, `Job` and `CompletionQueue`. A pool takes jobs, and its
 * completion queue gives them back when they are finished. */
#include "py_objects.h"

#include <fcntl.h>

PyTypeObject *completion_queue_type, *pool_type;
static PyTypeObject *job_type;

/* From `submit` to `drain` the engine owns a reference to this object, and so to everything that
 * a worker touches. `token` keeps the buffer and the table of pieces alive. */
typedef struct {
    PyObject_HEAD
    Job job;
    PoolObject *pool;
    PyObject *token, *file, *staging, *tls;
} JobObject;

/* CompletionQueue */

/* Discount what an in-place job has read past the end of its file. A DMA out of the page cache
 * ends long after its pages were checked and pinned, and a truncation may have zeroed the last
 * of them meanwhile. Such a job has one piece. */
static void clip_in_place_job(Job *job) {
    uint64_t end = file_end_after_read(job->file), offset = job->offsets[0];
    if (end >= offset + job->cursor) return;
    int64_t position = end > offset ? end - offset : 0;
    if (job->eof < 0 || position < job->eof) job->eof = position;
}

PyObject *release_job(Job *job) {
    JobObject *owner = (JobObject *)((char *)job - offsetof(JobObject, job));
    PyObject *token = owner->token;
    owner->token = NULL;
    Py_DECREF(owner);
    return token;
}

PyObject *report_of(Job *job) {
    if (job->flags & READ_IN_PLACE) clip_in_place_job(job);
    const unsigned long long moved = job->moved;
    const long long eof = job->eof;
    const int status = job->status, flags = job->flags;
    return Py_BuildValue("NKLii", release_job(job), moved, eof, status, flags);
}

static PyObject *CompletionQueue_drain(CompletionQueueObject *self, PyObject *Py_UNUSED(args)) {
    PyObject *reports = PyList_New(0);
    for (Completion *completion = completion_queue_take_all(&self->completions); completion;) {
        Job *job = (Job *)completion;
        completion = completion->next;
        append_or_drop(&reports, report_of(job));
    }
    return reports;
}

static PyMethodDef completion_queue_methods[] = {
    METHOD("drain", CompletionQueue_drain, METH_NOARGS),
    METHOD("fileno", CompletionQueue_fileno, METH_NOARGS),
    METHOD("close", CompletionQueue_close, METH_NOARGS),
    {0},
};
static PyType_Slot completion_queue_slots[] = {
    {Py_tp_new, CompletionQueue_new},
    {Py_tp_dealloc, CompletionQueue_dealloc},
    {Py_tp_methods, completion_queue_methods},
    {0},
};

/* Job */

static void Job_dealloc(JobObject *self) {
    if (self->job.socket >= 0) close(self->job.socket);
    Py_XDECREF(self->token);
    Py_XDECREF(self->file);
    Py_XDECREF((PyObject *)self->pool);
    Py_XDECREF(self->staging);
    Py_XDECREF(self->tls);
    free_object(self);
}

static PyObject *Job_stop(JobObject *self, PyObject *Py_UNUSED(args)) {
    pool_stop(&self->pool->pool, &self->job);
    Py_RETURN_NONE;
}

static PyObject *Job_abandon(JobObject *self, PyObject *args) {
    if (!self->job.abandoned_ns) self->job.abandoned_ns = now_ns();
    return Job_stop(self, args);
}

static PyObject *Job_moved(JobObject *self, PyObject *Py_UNUSED(args)) {
    pthread_mutex_lock(&self->pool->pool.mutex);
    uint64_t moved = self->job.moved;
    pthread_mutex_unlock(&self->pool->pool.mutex);
    return PyLong_FromUnsignedLongLong(moved);
}

static PyMethodDef job_methods[] = {
    METHOD("stop", Job_stop, METH_NOARGS),
    METHOD("abandon", Job_abandon, METH_NOARGS),
    METHOD("moved", Job_moved, METH_NOARGS),
    {0},
};
static PyType_Slot job_slots[] = {{Py_tp_dealloc, Job_dealloc}, {Py_tp_methods, job_methods}, {0}};

/* WorkerPool */

static PyObject *Pool_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *completions;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(args, "O!n", completion_queue_type, &completions, &threads)) return NULL;
    PoolObject *self = (PoolObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->completions = Py_NewRef(completions);
    pool_init(&self->pool, &((CompletionQueueObject *)completions)->completions, threads);
    return (PyObject *)self;
}

static void Pool_dealloc(PoolObject *self) {
    /* The pool is idle, since every job holds a reference to it. */
    WITHOUT_GIL(pool_close(&self->pool));
    Py_DECREF(self->completions);
    free_object(self);
}

static PyObject *Pool_close(PoolObject *self, PyObject *Py_UNUSED(args)) {
    bool idle;
    WITHOUT_GIL(idle = pool_close(&self->pool));
    /* A stuck worker may use the pool at any later time, so the pool is never freed. */
    if (!idle) Py_INCREF((PyObject *)self);
    return PyBool_FromLong(idle);
}

/* Find the rows of a `Transfer.table`, and its number of pieces. The job's token keeps it alive. */
static bool find_table(PyObject *array, const int64_t **rows, size_t *pieces) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)) return false;
    *rows = view.buf;
    *pieces = view.len / (3 * sizeof **rows);
    PyBuffer_Release(&view);
    return true;
}

/* Find the first row of a `Transfer.crc_terms`, or leave `terms` alone if there is none. */
static bool find_crc_terms(PyObject *array, size_t pieces, atomic_uint **terms) {
    if (!array || array == Py_None) return true;
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)) return false;
    const bool fits = (size_t)view.len == 2 * pieces * sizeof **terms;
    *terms = view.buf;
    PyBuffer_Release(&view);
    if (!fits) PyErr_SetString(PyExc_ValueError, "crc_terms needs two words for each piece");
    return fits;
}

PyObject *submit_job(PoolObject *self, const JobArguments *given) {
    if (!Py_IS_TYPE(given->file, file_type))
        return PyErr_Format(PyExc_TypeError, "%R is not a NativeFile", given->file);
    File *file = &((FileObject *)given->file)->file;
    const int64_t *table = NULL;
    size_t pieces = 1;
    if (given->table != Py_None && !find_table(given->table, &table, &pieces)) return NULL;
    atomic_uint *crc_terms = NULL;
    if (!find_crc_terms(given->crc_terms, pieces, &crc_terms)) return NULL;
    int socket = given->socket;
    SharedTls *tls;
    if (!parse_tls(given->tls, &tls)) return NULL;
    Staging *gpu = given->staging == Py_None ? NULL : device->unwrap(given->staging);
    JobObject *owner = PyErr_Occurred() ? NULL : (JobObject *)PyType_GenericAlloc(job_type, 0);
    if (!owner) return NULL;
    owner->pool = (PoolObject *)Py_NewRef((PyObject *)self);
    owner->token = Py_NewRef(given->token);
    owner->file = Py_NewRef(given->file);
    owner->staging = Py_NewRef(given->staging);
    owner->tls = Py_NewRef(given->tls);

    Job *job = &owner->job;
    const int64_t *rows = table ? table : job->only_piece;
    *job = (Job){
        .file = file,
        .staging = gpu,
        .write = given->write,
        .urgent = given->urgent,
        .in_place = given->in_place && can_read_by_mapping(file),
        .offsets = rows,
        .addresses = rows + pieces,
        .ends = rows + 2 * pieces,
        .only_piece = {given->offset, given->address, given->end},
        .piece_count = pieces,
        .crc_terms = crc_terms,
        .crc_bytes = crc_terms ? crc_terms + pieces : NULL,
        .cursor = given->start,
        .end = given->end,
        .priority = MIN((uint64_t)given->priority, PRIORITIES - 1),
        .deadline_ns = given->deadline_ns,
        /* If the job got stuck, the caller might close its descriptor, and the number might come
         * to mean another client. So the job has its own. */
        .socket = socket < 0 ? -1 : fcntl(socket, F_DUPFD_CLOEXEC, 0),
        .tls = tls,
    };
    int status = socket >= 0 && job->socket < 0 ? errno : 0;
    if (inline_copy_try(&self->pool, job)) {
        Py_DECREF(owner);
        Py_RETURN_NONE;
    }
    if (!status && !(status = pool_submit(&self->pool, job))) return Py_NewRef((PyObject *)owner);
    Py_DECREF(owner);
    return raise_errno(status);
}

static PyObject *Pool_submit(PoolObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { OBJECTS = 5, INTEGERS = 10 };
    uint64_t n[INTEGERS];
    if (!parse_integers(args, count, OBJECTS + INTEGERS, INTEGERS, n)) return NULL;
    return submit_job(self, &(JobArguments){args[0], args[1], args[2], args[3], args[4], n[0], n[1],
                                            n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9],
                                            NULL});
}

static PyMethodDef pool_methods[] = {
    METHOD("submit", Pool_submit, METH_FASTCALL),
    METHOD("serve_faults", Pool_serve_faults, METH_VARARGS),
    METHOD("close", Pool_close, METH_NOARGS),
    {0},
};
static PyType_Slot pool_slots[] = {
    {Py_tp_new, Pool_new},
    {Py_tp_dealloc, Pool_dealloc},
    {Py_tp_methods, pool_methods},
    {0},
};

bool add_pool_types(PyObject *module) {
    return (completion_queue_type =
                add_type(module, MODULE ".CompletionQueue", sizeof(CompletionQueueObject),
                         completion_queue_slots)) &&
           (job_type = add_type(module, MODULE ".Job", sizeof(JobObject), job_slots)) &&
           (pool_type = add_type(module, MODULE ".WorkerPool", sizeof(PoolObject), pool_slots));
}
