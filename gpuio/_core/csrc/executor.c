/* Starts operations, steps their coroutines, and completes them. It is to an operation what
 * asyncio's Task is to a coroutine. It decides nothing: a deadline, a failure, a refusal and the
 * queues are all left to methods of dispatcher.py. Only `submit` takes the context's lock. The
 * callers of the others hold it. */
#include "core.h"

PyTypeObject *executor_type;
PyObject *usual_request_class;

DECLARE_ATTRIBUTE(_operation)
DECLARE_ATTRIBUTE(closed)
DECLARE_ATTRIBUTE(due)
DECLARE_ATTRIBUTE(keep)

/* Completing */

static bool record(Executor *self, Operation *op) {
    PyObject *now = PyObject_CallNoArgs(self->clock), *recorders = Py_NewRef(self->recorders);
    bool ok = now && (op->target == Py_None || stats_record(self->stats, op, now));
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(recorders); i++)
        ok = succeeded(PyObject_CallFunctionObjArgs(PyTuple_GetItem(recorders, i), op, now, NULL));
    ok = ok && (op->request == Py_None || queue_outcome(self, op, now));
    Py_DECREF(recorders);
    Py_XDECREF(now);
    return ok && !PyList_Append(self->_completed, (PyObject *)op);
}

/* Decide an operation's outcome, by the table in states.py. `error` may be None. */
static bool complete(Executor *self, Operation *op, PyObject *result, PyObject *error) {
    PyObject *row = PyObject_GetItem(python.TRANSITIONS, op->state);
    PyObject *event = error == Py_None ? python.RETURN : python.RAISE;
    PyObject *state = row ? PyObject_GetItem(row, event) : NULL;
    Py_XDECREF(row);
    if (!state) return false;
    move_into(&op->state, state);
    set_field(&op->result, result);

    return !PyDict_DelItem(self->live, (PyObject *)op) &&
           (op->coroutine == Py_None || !PyDict_SetItem(self->stuck, (PyObject *)op, Py_None)) &&
           (!is_true(op->timer) || CALL(self->timers, cancel, op->timer)) &&
           (error == Py_None || CALL(self, _keep_failure, op, error)) &&
           (!is_true(op->watchers) || CALL(op, wake_watchers)) && record(self, op);
}

static bool release_buffers(Operation *op) {
    PyObject *transfers = PySequence_Tuple(op->transfers);
    bool ok = transfers != NULL;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(transfers); i++)
        ok = !set_attribute(PyTuple_GetItem(transfers, i), &attribute_keep, Py_None);
    Py_XDECREF(transfers);
    return ok;
}

/* Handle the end of an operation's coroutine. Nothing touches its buffers any more. */
static bool end(Executor *self, Operation *op, PyObject *result, PyObject *error) {
    /* An operation that is stalling fails even if its coroutine has returned. */
    error = Py_NewRef(error == Py_None && op->state == python.STALLING ? op->stop_reason : error);
    set_field(&op->coroutine, Py_None);
    set_field(&op->stop_reason, Py_None);
    bool ok = (op->invalidates == Py_None || CALL(self, _on_change, op)) && release_buffers(op) &&
              (op->inflight == Py_None || PySet_Discard(op->inflight, (PyObject *)op) >= 0);
    if (ok && PySet_Contains(python.COMPLETE, op->state)) {
        ok = CALL(self, _end_late, op);
    } else if (ok) {
        ok = complete(self, op, result, error);
        /* A watcher's error would keep its caller's frames alive. */
        set_field(&op->watchers, python.empty_tuple);
    }
    /* The application may keep the request, which should not keep a table of pieces. */
    set_field(&op->transfers, python.empty_tuple);
    Py_DECREF(error);
    return ok;
}

/* Stepping */

/* This is `Pause.__await__`, which is several times quicker than a generator. */
static PyObject *Pause_await(PyObject *Py_UNUSED(self)) { return PyObject_GetIter(python.one_none); }

/* Run an operation's coroutine up to its next wait, or to its end. */
static bool step(Executor *self, Operation *op) {
    if (op->coroutine == Py_None) return true;
    PyObject *coroutine = Py_NewRef(op->coroutine), *outer = self->caller, *value;
    self->caller = Py_NewRef((PyObject *)op);
    PySendResult outcome = PyIter_Send(coroutine, Py_None, &value);
    if (outcome == PYGEN_ERROR) value = take_exception();
    move_into(&self->caller, outer);
    Py_DECREF(coroutine);

    bool ok = outcome == PYGEN_NEXT || (outcome == PYGEN_RETURN ? end(self, op, value, Py_None)
                                                                : end(self, op, Py_None, value));
    Py_DECREF(value);
    return ok;
}

/* Count an operation as live, have the timer of its deadline set, and step it. */
static bool start(Executor *self, Operation *op, PyObject *coroutine) {
    set_field(&op->coroutine, coroutine);
    return !PyDict_SetItem(self->live, (PyObject *)op, Py_None) &&
           (op->inflight == Py_None || !PySet_Add(op->inflight, (PyObject *)op)) &&
           (op->deadline == python.inf || CALL(self, _set_timer, op)) && step(self, op);
}

/* Submitting a request */

/* Have the dispatcher raise its error if the context or the operation's resource is closed. */
static bool check_open(Executor *self, Operation *op, bool is_cleanup) {
    PyObject *closed = op->inflight == Py_None ? Py_NewRef(Py_False)
                                               : get_attribute(op->inflight, &attribute_closed);
    if (!closed) return false;
    bool is_refused = is_true(closed) || (is_true(self->is_closing) && !is_cleanup);
    Py_DECREF(closed);
    return !is_refused || CALL(self, _refuse, op);
}

static PyObject *new_async_request(Executor *self, Operation *op) {
    PyObject *loop = PyObject_CallNoArgs(python._get_running_loop);
    bool ok = loop && ((loop == self->loop && loop != Py_None) || CALL(self, _adopt_loop, loop));
    Py_XDECREF(loop);
    PyObject *classes = ok ? PyObject_GetAttr((PyObject *)op, names.request_classes) : NULL;
    if (!classes) return NULL;
    PyObject *kind = classes == Py_None ? usual_request_class : PyTuple_GetItem(classes, 0);
    PyObject *request = kind ? PyObject_Call(kind, python.empty_tuple, self->_loop_keyword) : NULL;
    Py_DECREF(classes);
    return request;
}

/* Call `function(op, *rest)`, where `args` is the operation, the function and the rest. */
static PyObject *make_coroutine(PyObject *const *args, Py_ssize_t count) {
    PyObject *arguments = PyTuple_New(count - 1);
    if (!arguments) return NULL;
    PyTuple_SetItem(arguments, 0, Py_NewRef(args[0]));
    for (Py_ssize_t i = 2; i < count; i++) PyTuple_SetItem(arguments, i - 1, Py_NewRef(args[i]));
    PyObject *coroutine = PyObject_Call(args[1], arguments, NULL);
    Py_DECREF(arguments);
    return coroutine;
}

/* Have the dispatcher do whatever a new operation has woken, queued or timed. */
static bool run_if_needed(Executor *self) {
    PyObject *due = get_attribute(self->timers, &attribute_due);
    if (!due) return false;
    bool has_new_timer = PyFloat_AsDouble(due) < PyFloat_AsDouble(self->_timer_at);
    Py_DECREF(due);
    return !(has_new_timer || is_true(self->ready) || is_true(self->changed_queues)) ||
           CALL(self, _run);
}

static PyObject *submit_locked(Executor *self, Operation *op, PyObject *const *args,
                               Py_ssize_t count, bool is_cleanup) {
    if (!check_open(self, op, is_cleanup)) return NULL;
    PyObject *request =
        is_true(self->is_blocking)
            ? PyObject_CallMethodObjArgs((PyObject *)self, names._make_blocking_request, op, NULL)
            : new_async_request(self, op);
    if (!request) return NULL;
    set_field(&op->request, request);
    PyObject *coroutine = set_attribute(request, &attribute__operation, (PyObject *)op)
                              ? NULL
                              : make_coroutine(args, count);
    bool ok = coroutine && start(self, op, coroutine) && run_if_needed(self);
    Py_XDECREF(coroutine);
    if (!ok) Py_CLEAR(request);
    return request;
}

/* Release the lock, and keep any exception that is set. */
static void unlock(PyObject *release) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(release));
    PyErr_Restore(kind, error, traceback);
}

/* The only keyword is `cleanup`. */
static PyObject *Executor_submit(Executor *self, PyObject *const *args, Py_ssize_t count,
                                 PyObject *keywords) {
    if (count < 2 || (keywords && PyTuple_Size(keywords) > 1))
        return PyErr_Format(PyExc_TypeError, "expected an operation and a coroutine function");
    bool is_cleanup = keywords && PyTuple_Size(keywords) && is_true(args[count]);
    Operation *op = as_operation(args[0]);
    if (!op || !succeeded(PyObject_CallNoArgs(self->_acquire))) return NULL;
    PyObject *release = Py_NewRef(self->_release); /* A fork meanwhile would replace the lock. */
    PyObject *request = submit_locked(self, op, args, count, is_cleanup);
    unlock(release);
    Py_DECREF(release);

    bool must_schedule = !is_true(self->is_blocking) && !is_true(self->_is_delivery_scheduled) &&
                         (is_true(self->_completed) || is_true(self->_deferred));
    if (request && must_schedule && !CALL(self, _deliver_soon)) Py_CLEAR(request);
    return request;
}

/* The other methods */

static PyObject *Executor_start(Executor *self, PyObject *args) {
    PyObject *op, *coroutine;
    return none_if(PyArg_UnpackTuple(args, "start", 2, 2, &op, &coroutine) && as_operation(op) &&
                   start(self, (Operation *)op, coroutine));
}

static PyObject *Executor_complete(Executor *self, PyObject *args) {
    PyObject *op, *result, *error;
    return none_if(PyArg_UnpackTuple(args, "complete", 3, 3, &op, &result, &error) &&
                   as_operation(op) && complete(self, (Operation *)op, result, error));
}

static PyObject *Executor_step_ready(Executor *self, PyObject *Py_UNUSED(args)) {
    bool ok = true;
    while (ok && is_true(self->ready)) {
        PyObject *op = PyObject_CallMethodObjArgs(self->ready, names.popleft, NULL);
        ok = op && as_operation(op) && step(self, (Operation *)op);
        Py_XDECREF(op);
    }
    return none_if(ok);
}

static PyObject *set_usual_request_class(PyObject *Py_UNUSED(module), PyObject *kind) {
    set_field(&usual_request_class, kind);
    Py_RETURN_NONE;
}

DEFINE_LIFETIME(Executor, EXECUTOR_FIELDS)

#define MEMBER(name) FIELD_MEMBER(Executor, name)
static PyMemberDef members[] = {NUMBER(Executor, _early_deliveries, T_INT),
                                NUMBER(Executor, _early_until, T_DOUBLE),
                                EXECUTOR_FIELDS(MEMBER){0}};
static PyMethodDef methods[] = {
    METHOD("submit", Executor_submit, METH_FASTCALL | METH_KEYWORDS),
    METHOD("start", Executor_start, METH_VARARGS),
    METHOD("complete", Executor_complete, METH_VARARGS),
    METHOD("enqueue", Executor_enqueue, METH_FASTCALL),
    METHOD("start_slice", Executor_start_slice, METH_FASTCALL),
    METHOD("finished", Executor_finished, METH_VARARGS | METH_KEYWORDS),
    METHOD("_step_ready", Executor_step_ready, METH_NOARGS),
    METHOD("_take_outcomes", Executor_take_outcomes, METH_O),
    METHOD("_deliver_each", Executor_deliver_each, METH_O),
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_members, members},
    {Py_tp_methods, methods},
    LIFETIME_SLOTS(Executor),
    {0},
};
static PyMethodDef functions[] = {
    METHOD("set_usual_request_class", set_usual_request_class, METH_O),
    {0},
};

bool add_executor_type(PyObject *module) {
    executor_type = add_record_type(module, MODULE ".Executor", sizeof(Executor), slots);
    static PyType_Slot pause_slots[] = {{Py_am_await, Pause_await}, {0}};
    return executor_type && add_type(module, MODULE ".Pause", sizeof(PyObject), pause_slots) &&
           !PyModule_AddFunctions(module, functions);
}
