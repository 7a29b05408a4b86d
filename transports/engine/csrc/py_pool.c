/* A pool takes jobs, and its mailbox gives them back. */
#include "objects.h"

#include <fcntl.h>

PyTypeObject *pool_type;
static PyTypeObject *mailbox_type, *job_type;

typedef struct {
    PyObject_HEAD
    Mailbox mailbox;
} MailboxObject;

/* From submit to drain the engine owns a reference to this, and so to everything that a worker
 * touches: `token` keeps the buffer and the table of pieces alive. */
typedef struct {
    PyObject_HEAD
    Job job;
    PoolObject *pool;
    PyObject *token, *file, *staging;
} JobObject;

/* Mailbox */

static PyObject *Mailbox_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                             PyObject *Py_UNUSED(keywords)) {
    MailboxObject *self = (MailboxObject *)PyType_GenericAlloc(type, 0);
    if (self && !mailbox_open(&self->mailbox)) {
        raise_errno(errno);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void Mailbox_dealloc(MailboxObject *self) {
    mailbox_close(&self->mailbox);
    free_object(self);
}

static PyObject *Mailbox_close(MailboxObject *self, PyObject *Py_UNUSED(args)) {
    mailbox_close(&self->mailbox);
    Py_RETURN_NONE;
}

static PyObject *Mailbox_fileno(MailboxObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(self->mailbox.fd);
}

/* A DMA out of the page cache ends long after its pages were checked and pinned, and a truncation
 * may have zeroed the last of them meanwhile. Such a job has one piece. */
static void cut_in_place_job(Job *job) {
    uint64_t end = file_end_after_read(job->file), offset = job->offsets[0];
    if (end >= offset + job->cursor) return;
    int64_t position = end > offset ? end - offset : 0;
    if (job->eof < 0 || position < job->eof) job->eof = position;
}

static PyObject *Mailbox_drain(MailboxObject *self, PyObject *Py_UNUSED(args)) {
    PyObject *reports = PyList_New(0);
    for (Letter *letter = mailbox_take_all(&self->mailbox); letter;) {
        Job *job = (Job *)letter;
        JobObject *owner = (JobObject *)((char *)job - offsetof(JobObject, job));
        letter = letter->next;
        if (job->notes & WENT_IN_PLACE) cut_in_place_job(job);
        append_or_drop(&reports, Py_BuildValue("NKLii", owner->token, (unsigned long long)job->moved,
                                               (long long)job->eof, job->status, job->notes));
        owner->token = NULL;
        Py_DECREF(owner);
    }
    return reports;
}

static PyMethodDef mailbox_methods[] = {
    METHOD("drain", Mailbox_drain, METH_NOARGS),
    METHOD("fileno", Mailbox_fileno, METH_NOARGS),
    METHOD("close", Mailbox_close, METH_NOARGS),
    {0},
};
static PyType_Slot mailbox_slots[] = {
    {Py_tp_new, Mailbox_new}, {Py_tp_dealloc, Mailbox_dealloc}, {Py_tp_methods, mailbox_methods}, {0},
};

/* Job */

static void Job_dealloc(JobObject *self) {
    if (self->job.socket >= 0) close(self->job.socket);
    Py_XDECREF(self->token);
    Py_XDECREF(self->file);
    Py_XDECREF((PyObject *)self->pool);
    Py_XDECREF(self->staging);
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

/* Pool */

static PyObject *Pool_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *mailbox;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(args, "O!n", mailbox_type, &mailbox, &threads)) return NULL;
    PoolObject *self = (PoolObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->mailbox = Py_NewRef(mailbox);
    pool_init(&self->pool, &((MailboxObject *)mailbox)->mailbox, threads);
    return (PyObject *)self;
}

static void Pool_dealloc(PoolObject *self) {
    WITHOUT_GIL(pool_close(&self->pool)); /* idle, since every job holds a reference */
    Py_DECREF(self->mailbox);
    free_object(self);
}

static PyObject *Pool_close(PoolObject *self, PyObject *Py_UNUSED(args)) {
    bool idle;
    WITHOUT_GIL(idle = pool_close(&self->pool));
    if (!idle) Py_INCREF((PyObject *)self); /* for the stuck worker, which may outlive us all */
    return PyBool_FromLong(idle);
}

static PyObject *Pool_submit(PoolObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { WRITE, URGENT, IN_PLACE, START, END, OFFSET, ADDRESS, TABLE, PIECES, SOCKET, PRIORITY,
           DEADLINE_NS, INTEGERS };
    uint64_t of[INTEGERS];
    if (!take_integers(args, count, 3 + INTEGERS, INTEGERS, of)) return NULL;
    PyObject *token = args[0], *file = args[1], *staging = args[2];
    if (!Py_IS_TYPE(file, file_type)) return PyErr_Format(PyExc_TypeError, "%R is no File", file);
    int socket = of[SOCKET];
    Staging *gpu = staging == Py_None ? NULL : device->unwrap(staging);
    JobObject *owner = PyErr_Occurred() ? NULL : (JobObject *)PyType_GenericAlloc(job_type, 0);
    if (!owner) return NULL;
    owner->pool = (PoolObject *)Py_NewRef((PyObject *)self);
    owner->token = Py_NewRef(token);
    owner->file = Py_NewRef(file);
    owner->staging = Py_NewRef(staging);

    Job *job = &owner->job;
    const int64_t *rows = of[TABLE] ? (const int64_t *)of[TABLE] : job->only_piece;
    *job = (Job){
        .file = &((FileObject *)file)->file, .staging = gpu,
        .write = of[WRITE], .urgent = of[URGENT],
        .in_place = of[IN_PLACE] && can_read_by_mapping(&((FileObject *)file)->file),
        .offsets = rows, .addresses = rows + of[PIECES], .ends = rows + 2 * of[PIECES],
        .only_piece = {of[OFFSET], of[ADDRESS], of[END]}, .piece_count = of[PIECES],
        .cursor = of[START], .end = of[END], .priority = of[PRIORITY], .deadline_ns = of[DEADLINE_NS],
        /* Were the job to get stuck, the caller's number might come to mean another client. */
        .socket = socket < 0 ? -1 : fcntl(socket, F_DUPFD_CLOEXEC, 0),
    };
    int status = socket >= 0 && job->socket < 0 ? errno : 0;
    if (at_once_try(&self->pool, job)) {
        Py_DECREF(owner);
        Py_RETURN_NONE;
    }
    if (!status && !(status = pool_submit(&self->pool, job))) return Py_NewRef((PyObject *)owner);
    Py_DECREF(owner);
    return raise_errno(status);
}

static PyMethodDef pool_methods[] = {
    METHOD("submit", Pool_submit, METH_FASTCALL), METHOD("close", Pool_close, METH_NOARGS),
    METHOD("serve_faults", Pool_serve_faults, METH_VARARGS), {0},
};
static PyType_Slot pool_slots[] = {
    {Py_tp_new, Pool_new}, {Py_tp_dealloc, Pool_dealloc}, {Py_tp_methods, pool_methods}, {0},
};

bool add_pools(PyObject *module) {
    return (mailbox_type = add_type(module, MODULE ".Mailbox", sizeof(MailboxObject), mailbox_slots)) &&
           (job_type = add_type(module, MODULE ".Job", sizeof(JobObject), job_slots)) &&
           (pool_type = add_type(module, MODULE ".Pool", sizeof(PoolObject), pool_slots));
}
