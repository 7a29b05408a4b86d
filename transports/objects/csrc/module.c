/* The extension module gpuio.transports.objects._http. _http.pyi documents its objects.
 *
 * No call on a request's path releases the GIL, because getting it back from busy Python code
 * takes five milliseconds. */
#include "binding.h"

#include "http.h"
#include "py_completion_queue.h"

#define MODULE "gpuio.transports.objects._http"

const DeviceApi *device;
static PyTypeObject *reports_type, *pool_type, *lane_type, *job_type;

typedef struct {
    PyObject_HEAD
    Pool pool;
    PyObject *reports;
} PoolObject;

typedef struct {
    PyObject_HEAD
    Lane lane;
    PyObject *pool;
} LaneObject;

/* From its start until `drain`, the engine owns a reference to this object. `arguments` holds every
 * string that the job points to, and the token, which keeps a read's memory alive. */
typedef struct {
    PyObject_HEAD
    Job job;
    PyObject *lane, *arguments;
    Py_buffer body;
} JobObject;

/* HttpJob */

static void Job_dealloc(JobObject *self) {
    Job *job = &self->job;
    outcome_free(&job->outcome);
    free(job->spans);
    free(job->fingerprint.data);
    free(job->first_head.data);
    PyBuffer_Release(&self->body);
    Py_XDECREF(self->arguments);
    Py_XDECREF(self->lane);
    free_object(self);
}

static PyObject *Job_stop(JobObject *self, PyObject *Py_UNUSED(args)) {
    if (self->lane) lane_stop(&self->job, false);
    Py_RETURN_NONE;
}

static PyObject *Job_abandon(JobObject *self, PyObject *Py_UNUSED(args)) {
    if (self->lane) lane_stop(&self->job, true);
    Py_RETURN_NONE;
}

static PyObject *Job_moved(JobObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromUnsignedLongLong(self->job.moved);
}

static PyMethodDef job_methods[] = {
    METHOD("stop", Job_stop, METH_NOARGS),
    METHOD("abandon", Job_abandon, METH_NOARGS),
    METHOD("moved", Job_moved, METH_NOARGS),
    {0},
};
static PyType_Slot job_slots[] = {{Py_tp_dealloc, Job_dealloc}, {Py_tp_methods, job_methods}, {0}};

/* HttpReports */

#define BYTES(bytes) (bytes).data ? (bytes).data : "", (Py_ssize_t)(bytes).size

static PyObject *report_of(JobObject *owner) {
    const Job *job = &owner->job;
    const Outcome *outcome = &job->outcome;
    PyObject *spans = PyList_New(0);
    for (size_t i = 0; i < job->span_count; i++)
        append_or_drop(&spans, Py_BuildValue("LL", (long long)job->spans[i].start,
                                             (long long)job->spans[i].end));
    const char *message = outcome->message;
    if (!*message && outcome->curl_code) message = curl.easy_strerror(outcome->curl_code);
    return Py_BuildValue("O(iiiiyiy#y#NNLy#nN)", PyTuple_GetItem(owner->arguments, 0), job->status,
                         outcome->curl_code, outcome->os_errno, outcome->tunnel_status, message,
                         outcome->refusal, BYTES(outcome->head), BYTES(outcome->body),
                         PyBool_FromLong(outcome->is_truncated), spans,
                         (long long)job->end_of_object, BYTES(job->first_head),
                         (Py_ssize_t)job->responses, PyBool_FromLong(job->is_unpinned));
}

static PyObject *Reports_drain(CompletionQueueObject *self, PyObject *Py_UNUSED(args)) {
    PyObject *reports = PyList_New(0);
    for (Completion *completion = completion_queue_take_all(&self->completions); completion;) {
        JobObject *owner = (JobObject *)((char *)completion - offsetof(JobObject, job));
        completion = completion->next;
        if (reports) append_or_drop(&reports, report_of(owner));
        /* Whoever keeps the job must not keep its buffers. */
        PyBuffer_Release(&owner->body);
        Py_CLEAR(owner->arguments);
        Py_CLEAR(owner->lane);
        Py_DECREF(owner);
    }
    return reports;
}

static PyMethodDef reports_methods[] = {
    METHOD("drain", Reports_drain, METH_NOARGS),
    METHOD("fileno", CompletionQueue_fileno, METH_NOARGS),
    METHOD("close", CompletionQueue_close, METH_NOARGS),
    {0},
};
static PyType_Slot reports_slots[] = {
    {Py_tp_new, CompletionQueue_new},
    {Py_tp_dealloc, CompletionQueue_dealloc},
    {Py_tp_methods, reports_methods},
    {0},
};

/* HttpPool */

static PyObject *Pool_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *reports;
    Py_ssize_t threads, exchanges_per_worker;
    long idle_connections;
    int is_bulk, is_urgent;
    if (!PyArg_ParseTuple(args, "O!nnlpp", reports_type, &reports, &threads, &exchanges_per_worker,
                          &idle_connections, &is_bulk, &is_urgent))
        return NULL;
    if (!curl.version || threads < 1)
        return PyErr_Format(PyExc_ValueError, "a pool needs libcurl, and at least one thread");
    PoolObject *self = (PoolObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    Pool *pool = &self->pool;
    self->reports = Py_NewRef(reports);
    mutex_init_adaptive(&pool->mutex);
    pool->completions = &((CompletionQueueObject *)reports)->completions;
    pool->max_workers = threads;
    pool->exchanges_per_worker = exchanges_per_worker;
    pool->idle_connections = idle_connections;
    pool->is_bulk = is_bulk;
    pool->is_urgent = is_urgent;
    if ((pool->workers = calloc(threads, sizeof(Worker *)))) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static PyObject *Pool_close(PoolObject *self, PyObject *Py_UNUSED(args)) {
    WITHOUT_GIL(pool_close(&self->pool));
    Py_RETURN_NONE;
}

static void Pool_dealloc(PoolObject *self) {
    /* The pool has no jobs, since each holds a reference to it through its lane. */
    if (self->pool.worker_count) WITHOUT_GIL(pool_close(&self->pool));
    free(self->pool.workers);
    Py_DECREF(self->reports);
    free_object(self);
}

static PyMethodDef pool_methods[] = {METHOD("close", Pool_close, METH_NOARGS), {0}};
static PyType_Slot pool_slots[] = {
    {Py_tp_new, Pool_new},
    {Py_tp_dealloc, Pool_dealloc},
    {Py_tp_methods, pool_methods},
    {0},
};

/* HttpLane */

static PyObject *Lane_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *pool;
    if (!PyArg_ParseTuple(args, "O!", pool_type, &pool)) return NULL;
    LaneObject *self = (LaneObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->pool = Py_NewRef(pool);
    self->lane.pool = &((PoolObject *)pool)->pool;
    return (PyObject *)self;
}

static void Lane_dealloc(LaneObject *self) {
    /* The worker that reported the lane's last job may not have let go of the mutex yet. */
    pthread_mutex_lock(&self->lane.pool->mutex);
    pthread_mutex_unlock(&self->lane.pool->mutex);
    Py_DECREF(self->pool);
    free_object(self);
}

static PyObject *Lane_configure(LaneObject *self, PyObject *args) {
    Py_ssize_t connections, range_bytes, last_range_bytes, gap_bytes;
    if (!PyArg_ParseTuple(args, "nnnn", &connections, &range_bytes, &last_range_bytes, &gap_bytes))
        return NULL;
    if (connections < 1 || range_bytes < 1 || last_range_bytes < 1 || gap_bytes < 0)
        return PyErr_Format(PyExc_ValueError, "a lane needs a connection, and a range a byte");
    lane_configure(&self->lane, connections, range_bytes, last_range_bytes, gap_bytes);
    Py_RETURN_NONE;
}

static PyObject *Lane_totals(LaneObject *self, PyObject *Py_UNUSED(args)) {
    LaneTotals totals;
    lane_read_totals(&self->lane, &totals);
    return Py_BuildValue("ddddddddd", totals.at_ns / 1e9, totals.busy_ns / 1e9,
                         totals.receiving_ns / 1e9, totals.backlog_ns / 1e9,
                         (double)totals.responses, (double)totals.response_bytes,
                         totals.latency_ns / 1e9, (double)totals.bytes,
                         totals.least_latency_ns / 1e9);
}

/* Makes a job from the first two of a method's arguments, which are the token and the request. */
static JobObject *new_job(LaneObject *lane, PyObject *args) {
    PyObject *request = PyTuple_GetItem(args, 1);
    JobObject *self = request ? (JobObject *)PyType_GenericAlloc(job_type, 0) : NULL;
    if (!self) return NULL;
    Job *job = &self->job;
    self->lane = Py_NewRef((PyObject *)lane);
    self->arguments = Py_NewRef(args);
    job->lane = &lane->lane;
    job->end_of_object = -1;
    double patience_s;
    if (!PyArg_ParseTuple(request, "yyyyyyydn", &job->method, &job->url, &job->headers,
                          &job->target, &job->proxy, &job->ca_file, &job->ca_folder, &patience_s,
                          &job->max_response_bytes)) {
        Py_DECREF(self);
        return NULL;
    }
    job->patience_ns = MAX(MIN(patience_s, 1e9), 0) * 1e9;
    return self;
}

static PyObject *submit_or_drop(JobObject *self, bool is_valid) {
    if (!is_valid) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    Py_INCREF((PyObject *)self);
    lane_submit(&self->job);
    return (PyObject *)self;
}

static PyObject *Lane_send(LaneObject *self, PyObject *args) {
    PyObject *token, *request, *body;
    JobObject *owner = new_job(self, args);
    bool ok = owner && PyArg_ParseTuple(args, "OOO", &token, &request, &body) &&
              (body == Py_None || !PyObject_GetBuffer(body, &owner->body, PyBUF_SIMPLE));
    if (ok && body != Py_None) {
        owner->job.body = owner->body.len ? owner->body.buf : "";
        owner->job.body_bytes = owner->body.len;
    }
    return submit_or_drop(owner, ok);
}

/* Takes the spans in reverse, since the job begins with its last. */
static bool parse_spans(Job *job, PyObject *list) {
    size_t count = job->span_capacity = PyList_Size(list);
    if (!(job->spans = calloc(count + 1, sizeof(Span)))) return PyErr_NoMemory();
    for (; job->span_count < count; job->span_count++) {
        long long start, end;
        PyObject *span = PyList_GetItem(list, count - 1 - job->span_count);
        if (!PyArg_ParseTuple(span, "LL", &start, &end)) return false;
        if (start < 0 || start >= end || end > job->ends[job->piece_count - 1])
            return PyErr_Format(PyExc_ValueError, "a span is empty, or outside its transfer");
        job->spans[job->span_count] = (Span){start, end};
    }
    return true;
}

static bool parse_read(Job *job, PyObject *args) {
    PyObject *token, *request, *staging, *spans;
    long long offset, address, nbytes, table, size;
    Py_ssize_t range_bytes, fingerprint_bytes;
    const char *fingerprint;
    int is_urgent, is_sequential;
    if (!PyArg_ParseTuple(args, "OO(LLLLn)OO!(yy#L)npp", &token, &request, &offset, &address,
                          &nbytes, &table, &job->piece_count, &staging, &PyList_Type, &spans,
                          &job->fingerprint_names, &fingerprint, &fingerprint_bytes, &size,
                          &range_bytes, &is_urgent, &is_sequential))
        return false;
    job->only_piece[0] = offset, job->only_piece[1] = address, job->only_piece[2] = nbytes;
    job->offsets = table ? (const int64_t *)table : job->only_piece;
    job->addresses = job->offsets + job->piece_count;
    job->ends = job->addresses + job->piece_count;
    job->is_read = true;
    job->is_urgent = is_urgent;
    job->is_sequential = is_sequential;
    job->range_bytes = MAX(range_bytes, 1);
    job->size = size;
    if (!bytes_append(&job->fingerprint, fingerprint, fingerprint_bytes)) return PyErr_NoMemory();
    return (staging == Py_None || (job->staging = device->unwrap(staging))) &&
           parse_spans(job, spans);
}

static PyObject *Lane_read(LaneObject *self, PyObject *args) {
    JobObject *owner = new_job(self, args);
    return submit_or_drop(owner, owner && parse_read(&owner->job, args));
}

static PyMethodDef lane_methods[] = {
    METHOD("configure", Lane_configure, METH_VARARGS),
    METHOD("totals", Lane_totals, METH_NOARGS),
    METHOD("send", Lane_send, METH_VARARGS),
    METHOD("read", Lane_read, METH_VARARGS),
    {0},
};
static PyType_Slot lane_slots[] = {
    {Py_tp_new, Lane_new},
    {Py_tp_dealloc, Lane_dealloc},
    {Py_tp_methods, lane_methods},
    {0},
};

/* The module */

static PyObject *load(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path, *failure;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    WITHOUT_GIL(failure = libcurl_load(path));
    if (failure) return PyErr_Format(PyExc_ImportError, "%s", failure);
    return PyUnicode_FromString(curl.version());
}

static PyMethodDef functions[] = {METHOD("load", load, METH_VARARGS), {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = MODULE,
    .m_size = -1,
    .m_methods = functions,
};

#define ADD_TYPE(name, object, slots) add_type(module, MODULE "." name, sizeof(object), slots)

PyMODINIT_FUNC PyInit__http(void) {
    if (!(device = PyCapsule_Import(DEVICE_API, 0))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (reports_type = ADD_TYPE("HttpReports", CompletionQueueObject, reports_slots)) &&
        (pool_type = ADD_TYPE("HttpPool", PoolObject, pool_slots)) &&
        (lane_type = ADD_TYPE("HttpLane", LaneObject, lane_slots)) &&
        (job_type = ADD_TYPE("HttpJob", JobObject, job_slots)) &&
        !(PyModule_AddIntMacro(module, OTHER_STATUS) ||
          PyModule_AddIntMacro(module, OTHER_VERSION) || PyModule_AddIntMacro(module, OTHER_RANGE)))
        return module;
    Py_XDECREF(module);
    return NULL;
}
