/* The fields of an operation, their first values, and its plan. operation_info.py and operation.py
 * say what each one means. */
#include "core.h"

PyTypeObject *operation_type;

DECLARE_ATTRIBUTE(clock)
DECLARE_ATTRIBUTE(nbytes)

static unsigned long long last_id;

static PyObject *next_operation_id(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromUnsignedLongLong(++last_id);
}

Operation *as_operation(PyObject *object) {
    if (PyObject_TypeCheck(object, operation_type) && ((Operation *)object)->submitted_at)
        return (Operation *)object;
    return (Operation *)PyErr_Format(PyExc_TypeError, "expected an operation, not %R", object);
}

static void set_defaults(Operation *op) {
    set_field(&op->state, python.ACTIVE);
    set_field(&op->waiting_for, python.WAITING_FOR_TARGET);
    set_field(&op->deadline, python.inf);
    set_field(&op->has_buffer, Py_True);
    set_field(&op->is_detached, Py_False);

#define SET_ALL(value, ...)                                                                        \
    for (PyObject * *fields[] = {__VA_ARGS__, NULL}, ***field = fields; *field; field++)           \
    set_field(*field, value)

    SET_ALL(python.zero, &op->nbytes, &op->moved, &op->timer);
    SET_ALL(python.empty_tuple, &op->transfers, &op->sync_points, &op->watchers, &op->joining);
    SET_ALL(Py_None, &op->stop_reason, &op->result, &op->error, &op->started_at, &op->target,
            &op->route, &op->invalidates, &op->coroutine, &op->request, &op->inflight,
            &op->protection, &op->scheduled);
}

static int Operation_init(Operation *op, PyObject *args, PyObject *keywords) {
    static char *keyword_names[] = {"core",     "verb",      "source", "priority", "timeout",
                                    "deadline", "user_data", "wait",   "after",    NULL};
    PyObject *core, *verb, *source, *priority = python.NORMAL, *timeout = Py_None,
                                    *deadline = Py_None, *user_data = Py_None, *wait = Py_True,
                                    *after = Py_None;
#define ARGUMENTS &core, &verb, &source, &priority, &timeout, &deadline, &user_data, &wait, &after
    /* The parser of keywords would take as long as all the rest. */
    if (!(keywords ? PyArg_ParseTupleAndKeywords(args, keywords, "OOO|OOOOOO:Operation",
                                                 keyword_names, ARGUMENTS)
                   : PyArg_UnpackTuple(args, "Operation", 3, 9, ARGUMENTS)))
        return -1;

    set_defaults(op);
    set_field(&op->core, core);
    set_field(&op->verb, verb);
    set_field(&op->source, source);
    set_field(&op->user_data, user_data);
    set_field(&op->blocks_caller, wait);
    set_field(&op->after, after);
    move_into(&op->id, next_operation_id(NULL, NULL));
    if (!op->id) return -1;
    move_into(&op->priority,
              Py_IS_TYPE(priority, (PyTypeObject *)python.Priority)
                  ? Py_NewRef(priority)
                  : PyObject_CallFunctionObjArgs(python.as_priority, priority, source, NULL));
    PyObject *clock = op->priority ? get_attribute(core, &attribute_clock) : NULL;
    if (!clock) return -1;
    move_into(&op->submitted_at, PyObject_CallNoArgs(clock));
    Py_DECREF(clock);
    if (!op->submitted_at) return -1;
    bool has_deadline = timeout != Py_None || deadline != Py_None;
    return !has_deadline || CALL(op, _set_deadline, timeout, deadline) ? 0 : -1;
}

/* If the exception that is set is about an argument, replace it by one that names the source. */
static PyObject *name_source_in_error(Operation *op) {
    if (!PyErr_ExceptionMatches(python.ARGUMENT_ERRORS)) return NULL;
    PyObject *error = take_exception();
    PyObject *named =
        PyObject_CallFunctionObjArgs(python.with_source_name, op->source, error, NULL);
    if (named) PyErr_SetObject((PyObject *)Py_TYPE(named), named);
    Py_XDECREF(named);
    Py_DECREF(error);
    return NULL;
}

static bool add_sizes(Operation *op) {
    PyObject *transfers = PySequence_Tuple(op->transfers);
    bool ok = transfers != NULL;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(transfers); i++) {
        PyObject *nbytes = get_attribute(PyTuple_GetItem(transfers, i), &attribute_nbytes);
        PyObject *total = nbytes ? PyNumber_Add(op->nbytes, nbytes) : NULL;
        Py_XDECREF(nbytes);
        if ((ok = total != NULL)) move_into(&op->nbytes, total);
    }
    Py_XDECREF(transfers);
    return ok;
}

static PyObject *Operation_plan(Operation *op, PyObject *const *args, Py_ssize_t count) {
    if (!has_count(count, 4) || !as_operation((PyObject *)op)) return NULL;
    PyObject *plan =
        PyObject_CallFunctionObjArgs(args[0], args[1], args[2], args[3], op->after, NULL);
    if (!plan) return name_source_in_error(op);
    PyObject *transfers, *sync_points;
    bool ok = PyArg_UnpackTuple(plan, "plan", 2, 2, &transfers, &sync_points);
    if (ok) {
        set_field(&op->transfers, transfers);
        set_field(&op->sync_points, sync_points);
    }
    Py_DECREF(plan);
    return none_if(ok && add_sizes(op));
}

DEFINE_LIFETIME(Operation, OPERATION_FIELDS)

#define MEMBER(name) FIELD_MEMBER(Operation, name)
static PyMemberDef members[] = {OPERATION_FIELDS(MEMBER){0}};
static PyMethodDef methods[] = {METHOD("plan", Operation_plan, METH_FASTCALL), {0}};
static PyType_Slot slots[] = {
    {Py_tp_methods, methods},
    {Py_tp_init, Operation_init},
    {Py_tp_members, members},
    LIFETIME_SLOTS(Operation),
    {0},
};
static PyMethodDef functions[] = {METHOD("next_operation_id", next_operation_id, METH_NOARGS), {0}};

bool add_operation_type(PyObject *module) {
    operation_type = add_record_type(module, MODULE ".OperationFields", sizeof(Operation), slots);
    return operation_type && !PyModule_AddFunctions(module, functions);
}
