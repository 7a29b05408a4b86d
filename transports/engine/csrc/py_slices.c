/* The Python type `SliceJobs`, the base class of `WorkerPools`. It makes a job of each of a
 * transport's slices, and reports the job when it is finished. _pools.py handles whatever is
 * unusual about one. */
#include "py_objects.h"

#include "attributes.h"

/* These are the values of `HOST` and `SOCKET` in Python. */
enum { HOST_DEVICE = -1, SOCKET_DEVICE = -2 };

// clang-format off
#define ATTRIBUTES(X)                                                                              \
    X(transfer) X(start) X(end) X(urgent) X(state) X(write) X(offset) X(address) X(table) X(keep)  \
    X(crc_terms) X(_staging_of) X(_report_inline) X(_report_unusual)
// clang-format on
ATTRIBUTES(DECLARE_ATTRIBUTE)

/* Call a method of the subclass, and return its result. */
#define CALL(self, method, ...)                                                                    \
    ({                                                                                             \
        PyObject *bound_ = get_attribute(self, &attribute_##method);                               \
        PyObject *result_ = bound_ ? PyObject_CallFunctionObjArgs(bound_, __VA_ARGS__, NULL) : NULL; \
        Py_XDECREF(bound_);                                                                        \
        result_;                                                                                   \
    })

/* Fill in what the slice and its transfer say. The caller must release the objects. */
static bool read_slice(PyObject *slice, bool is_socket, JobArguments *job) {
    PyObject *transfer = get_attribute(slice, &attribute_transfer);
    const bool ok =
        transfer && get_integer(slice, &attribute_start, &job->start) &&
        get_integer(slice, &attribute_end, &job->end) &&
        get_integer(slice, &attribute_urgent, &job->urgent) &&
        get_integer(transfer, &attribute_write, &job->write) &&
        get_integer(transfer, &attribute_offset, &job->offset) &&
        get_integer(transfer, &attribute_address, &job->address) &&
        (job->table = get_attribute(transfer, &attribute_table)) &&
        (job->table == Py_None || (job->crc_terms = get_attribute(transfer, &attribute_crc_terms))) &&
        (job->tls = is_socket ? get_attribute(transfer, &attribute_keep) : Py_NewRef(Py_None));
    job->socket = is_socket ? job->address : -1;
    Py_XDECREF(transfer);
    return ok;
}

static PyObject *SliceJobs_submit(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { POOL, FILE, SOURCE, SLICE, GPU, IN_PLACE, PRIORITY, DEADLINE_NS, ALL };
    uint64_t values[ALL] = {0};
    if (count <= GPU || count > ALL || !Py_IS_TYPE(args[POOL], pool_type))
        return PyErr_Format(PyExc_TypeError, "expected a pool, a file, a source, a slice and a GPU");
    if (!parse_integers(args, count, count, count - GPU, values + GPU)) return NULL;

    const int64_t gpu = values[GPU];
    JobArguments job = {.file = args[FILE],
                        .in_place = values[IN_PLACE],
                        .priority = values[PRIORITY],
                        .deadline_ns = values[DEADLINE_NS]};
    const bool is_complete =
        read_slice(args[SLICE], gpu == SOCKET_DEVICE, &job) &&
        (job.staging = gpu > HOST_DEVICE ? CALL(self, _staging_of, args[GPU]) : Py_NewRef(Py_None)) &&
        (job.token = PyTuple_Pack(2, args[SLICE], args[SOURCE]));
    PyObject *state = is_complete ? submit_job((PoolObject *)args[POOL], &job) : NULL;
    Py_XDECREF(job.token);
    Py_XDECREF(job.staging);
    Py_XDECREF(job.table);
    Py_XDECREF(job.tls);
    Py_XDECREF(job.crc_terms);

    const bool is_done = state == Py_None;
    const bool ok = state && !set_attribute(args[SLICE], &attribute_state, state);
    Py_XDECREF(state);
    if (!ok) return NULL;
    return is_done ? CALL(self, _report_inline, args[SLICE]) : Py_NewRef(Py_None);
}

static bool report(PyObject *self, PyObject *finished, Job *job) {
    const bool is_usual = !job->status && !job->flags && job->eof < 0;
    PyObject *result = NULL;
    if (is_usual) {
        PyObject *moved = PyLong_FromUnsignedLongLong(job->moved), *token = release_job(job);
        if (moved)
            result = PyObject_CallFunctionObjArgs(finished, PyTuple_GetItem(token, 0), moved,
                                                  Py_False, Py_None, NULL);
        Py_XDECREF(moved);
        Py_DECREF(token);
    } else {
        PyObject *details = report_of(job);
        if (details) result = CALL(self, _report_unusual, finished, details);
        Py_XDECREF(details);
    }
    Py_XDECREF(result);
    return result;
}

static PyObject *SliceJobs_report_finished(PyObject *self, PyObject *args) {
    CompletionQueueObject *queue;
    PyObject *finished;
    Py_ssize_t most;
    if (!PyArg_ParseTuple(args, "O!On", completion_queue_type, &queue, &finished, &most))
        return NULL;
    Completion *next = completion_queue_take_all(&queue->completions), *left, **left_end = &left;
    bool ok = true;
    for (Completion *completion; (completion = next);) {
        next = completion->next;
        /* Priority 0 is the urgent class. */
        if (ok && (!((Job *)completion)->priority || most-- > 0)) {
            ok = report(self, finished, (Job *)completion);
        } else {
            *left_end = completion;
            left_end = &completion->next;
        }
    }
    *left_end = NULL;
    if (left) completion_queue_put_back(&queue->completions, left);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    METHOD("submit", SliceJobs_submit, METH_FASTCALL),
    METHOD("_report_finished", SliceJobs_report_finished, METH_VARARGS),
    {0},
};

bool add_slice_jobs_type(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
    PyType_Spec spec = {MODULE ".SliceJobs", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    PyObject *type = PyType_FromSpec(&spec);
    return type && !PyModule_AddType(module, (PyTypeObject *)type);
}
