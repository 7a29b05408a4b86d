/* Gives the outcomes of complete operations to their requests.
 *
 * They wait in two queues. The urgent class's reads and writes go first. All others go in the order
 * of their completion, so that a close is never done before the requests that it has waited for.
 *
 * An async context delivers on its loop's next turn. But a task that awaits a request which is
 * complete already need not wait for the turn, which costs as much as a small read. So that `await`
 * delivers early. Only `_early_deliveries` may do so in each turn, and only for requests that were
 * made before `_early_until`. Otherwise a task that awaits one cached read after another would
 * never let the loop run. */
#include "core.h"

DECLARE_ATTRIBUTE(_operation)

/* This is `asyncio.Future.__await__`. */
static unaryfunc await_future;

/* Return whether `set_result` is all that the request needs. A subclass may have more to do. */
static bool is_plain_success(Operation *op) {
    return op->state == python.DONE && (PyObject *)Py_TYPE(op->request) == usual_request_class;
}

static bool deliver(Executor *self, Operation *op) {
    PyObject *request = op->request;
    if (request == Py_None) return true;
    bool is_plain = is_plain_success(op);
    op->request = Py_NewRef(Py_None);
    bool ok = is_plain ? CALL(request, set_result, op->result) : CALL(request, _deliver);
    if (!ok) {
        PyObject *error = take_exception();
        ok = CALL(self, _report_undelivered, request, error);
        Py_DECREF(error);
    }
    Py_DECREF(request);
    return ok;
}

bool queue_outcome(Executor *self, Operation *op, PyObject *now) {
    bool is_urgent = op->priority == python.URGENT && is_true(op->transfers);
    if (is_urgent) set_field(&self->_urgent_at, now);
    return CALL(is_urgent ? self->_urgent_outcomes : self->_outcomes, append, op);
}

/* Move up to `count` operations from the front of a deque to the end of a list. */
static bool move_outcomes(PyObject *from, PyObject *to, Py_ssize_t count) {
    bool ok = true;
    for (; ok && count && is_true(from); count--) {
        PyObject *op = PyObject_CallMethodObjArgs(from, names.popleft, NULL);
        ok = op && !PyList_Append(to, op);
        Py_XDECREF(op);
    }
    return ok;
}

PyObject *Executor_take_outcomes(Executor *self, PyObject *most) {
    Py_ssize_t count = most == Py_None ? PY_SSIZE_T_MAX : PyLong_AsSsize_t(most);
    PyObject *ops = PyErr_Occurred() ? NULL : PyList_New(0);
    if (ops && !(move_outcomes(self->_urgent_outcomes, ops, PY_SSIZE_T_MAX) &&
                 move_outcomes(self->_outcomes, ops, count)))
        Py_CLEAR(ops);
    return ops;
}

PyObject *Executor_deliver_each(Executor *self, PyObject *ops) {
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < PyList_Size(ops); i++) {
        Operation *op = as_operation(PyList_GetItem(ops, i));
        ok = op && deliver(self, op);
    }
    return none_if(ok && !PyErr_Occurred());
}

/* Deliver an operation that has succeeded, if it is the next to be delivered anyway. */
static bool deliver_early(Operation *op) {
    if (!is_plain_success(op) || !PyObject_TypeCheck(op->core, executor_type)) return true;
    Executor *self = (Executor *)op->core;
    if (self->_early_deliveries <= 0 || PyFloat_AsDouble(op->submitted_at) > self->_early_until)
        return true;
    /* Deferred callbacks must run first, and on the loop itself rather than within a task. */
    if (is_true(self->_deferred)) return true;
    PyObject *queue = is_true(self->_urgent_outcomes) ? self->_urgent_outcomes : self->_outcomes;
    if (!is_true(queue)) return true;
    PyObject *next = PySequence_GetItem(queue, 0);
    if (next != (PyObject *)op) return succeeded(next);
    Py_DECREF(next);
    /* The request's own callbacks were added before this await, so they too must run first. */
    PyObject *callbacks = PyObject_GetAttr(op->request, names._callbacks);
    if (!callbacks || is_true(callbacks)) return succeeded(callbacks);
    Py_DECREF(callbacks);
    self->_early_deliveries--;
    return CALL(queue, popleft) && deliver(self, op);
}

static PyObject *Request_await(PyObject *request) {
    PyObject *op = get_attribute(request, &attribute__operation);
    bool ok = op && as_operation(op) && deliver_early((Operation *)op);
    Py_XDECREF(op);
    if (ok && !PyObject_TypeCheck(request, (PyTypeObject *)python.Future))
        return PyErr_Format(PyExc_TypeError, "%R is no asyncio future", request);
    return ok ? await_future(request) : NULL;
}

/* nest_asyncio replaces `asyncio.Future` by a class that is written in Python. The slot of such a
 * class looks `__await__` up on the object, and would find `Request_await` again. */
static PyObject *await_python_future(PyObject *request) {
    return PyObject_CallMethod(python.Future, "__await__", "O", request);
}

bool add_awaitable_type(PyObject *module) {
    static PyType_Slot slots[] = {{Py_am_await, Request_await}, {0}};
    PyTypeObject *future_type = (PyTypeObject *)python.Future;
    bool is_native = PyType_GetFlags(future_type) & Py_TPFLAGS_IMMUTABLETYPE;
    await_future = is_native ? PyType_GetSlot(future_type, Py_am_await) : await_python_future;
    PyType_Spec spec = {MODULE ".EarlyDelivery", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                        slots};
    PyObject *type = await_future ? PyType_FromSpec(&spec) : NULL;
    return type && !PyModule_AddType(module, (PyTypeObject *)type);
}
