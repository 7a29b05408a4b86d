/* The extension module gpuio._core._records: the records that every request needs.
 *
 * Most types here are the base class of a class in Python, which documents the fields. The C code
 * keeps the records, and calls methods of that subclass for whatever takes a decision. All of it
 * runs with the GIL. _records.pyi documents the methods.
 *
 *   operation.c   the fields of an `Operation`
 *   executor.c    starts, steps and completes operations, for the `Dispatcher`
 *   slices.c      passes slices between operations, queues and transports
 *   queue.c       the accounts of a `FairQueue`
 *   delivery.c    gives outcomes to requests
 *   stats.c       counts completed operations, for `Stats`
 *   module.c      the module, and the Python objects that the others use
 *
 * A function that returns a bool returns false with an exception set. */
#pragma once

#include "attributes.h"

#define MODULE "gpuio._core._records"

/* Python reads a field that holds an object as quickly as one of `__slots__`. A record lists
 * these fields once, in a macro that applies another macro to each name. */
#define DECLARE_FIELD(name) PyObject *name;
#define VISIT_FIELD(name) Py_VISIT(self->name);
#define CLEAR_FIELD(name) Py_CLEAR(self->name);
#define FIELD_MEMBER(type, name) {#name, T_OBJECT_EX, offsetof(type, name), 0, NULL},
#define NUMBER(type, name, kind) {#name, kind, offsetof(type, name), 0, NULL}

/* Defines the functions by which the garbage collector handles a record. */
#define DEFINE_LIFETIME(type, FIELDS)                                                              \
    static int type##_traverse(type *self, visitproc visit, void *arg) {                           \
        Py_VISIT(Py_TYPE((PyObject *)self));                                                       \
        FIELDS(VISIT_FIELD)                                                                        \
        return 0;                                                                                  \
    }                                                                                              \
    static int type##_clear(type *self) {                                                          \
        FIELDS(CLEAR_FIELD)                                                                        \
        return 0;                                                                                  \
    }                                                                                              \
    static void type##_dealloc(type *self) {                                                       \
        PyTypeObject *kind = Py_TYPE((PyObject *)self);                                            \
        PyObject_GC_UnTrack(self);                                                                 \
        type##_clear(self);                                                                        \
        PyObject_GC_Del(self);                                                                     \
        Py_DECREF(kind);                                                                           \
    }
#define LIFETIME_SLOTS(type)                                                                       \
    {Py_tp_traverse, type##_traverse}, {Py_tp_clear, type##_clear}, {                              \
        Py_tp_dealloc, type##_dealloc                                                              \
    }

// clang-format off
#define OPERATION_FIELDS(X)                                                                        \
    X(id) X(verb) X(source) X(priority) X(deadline) X(user_data) X(transfers) X(nbytes)            \
    X(state) X(stop_reason) X(result) X(error)                                                     \
    X(submitted_at) X(started_at) X(target) X(route) X(moved) X(invalidates)                       \
    X(core) X(after) X(blocks_caller) X(sync_points) X(has_buffer) X(is_detached)                  \
    X(coroutine) X(request) X(inflight) X(protection) X(timer) X(scheduled)                        \
    X(waiting_for) X(watchers) X(joining)

#define EXECUTOR_FIELDS(X)                                                                         \
    X(clock) X(loop) X(stats) X(timers) X(recorders) X(caller) X(is_blocking) X(is_closing)        \
    X(live) X(stuck) X(ready) X(queues) X(changed_queues)                                          \
    X(_acquire) X(_release) X(_loop_keyword) X(_timer_at)                                          \
    X(_completed) X(_deferred) X(_is_delivery_scheduled)                                           \
    X(_outcomes) X(_urgent_outcomes) X(_urgent_at)

#define STATS_FIELDS(X) X(_targets) X(_fallbacks)

/* The attributes and methods that the C code names. `names.x` is the string "x". */
#define NAMES(X)                                                                                   \
    X(_adopt_loop) X(_deliver) X(_deliver_soon) X(_end_late) X(_keep_failure) X(_on_change)        \
    X(_refuse) X(_report_undelivered) X(_run) X(_set_deadline) X(_set_timer)                       \
    X(_make_blocking_request) X(cancel) X(popleft) X(reason)                                       \
    X(record_fallback) X(record_setback) X(request_classes) X(set_result) X(wake_watchers)         \
    X(_on_end_of_file) X(_on_slice_error) X(_settle) X(add) X(append)                              \
    X(finished) X(start) X(target) X(_callbacks)

/* What module.c imports from Python. */
#define IMPORTS(X)                                                                                 \
    X("asyncio", Future) X("asyncio", _get_running_loop) X("math", inf)                            \
    X("gpuio._base.priority", Priority) X("gpuio._base.priority", as_priority)                     \
    X("gpuio._core.states", TRANSITIONS) X("gpuio._core.states", COMPLETE)                         \
    X("gpuio._core.states", ACTIVE) X("gpuio._core.states", STALLING)                              \
    X("gpuio._core.states", DONE) X("gpuio._core.states", RETURN) X("gpuio._core.states", RAISE)   \
    X("gpuio._core.states", WAITING_FOR_TARGET) X("gpuio._base.priority", NORMAL)                  \
    X("gpuio._base.errors", ARGUMENT_ERRORS) X("gpuio._base.errors", with_source_name)             \
    X("gpuio._base.priority", URGENT) X("gpuio.transports", SOCKET)
// clang-format on
#define DECLARE_IMPORT(module, name) PyObject *name;

typedef struct {
    PyObject_HEAD
    OPERATION_FIELDS(DECLARE_FIELD)
} Operation;

typedef struct {
    PyObject_HEAD
    EXECUTOR_FIELDS(DECLARE_FIELD)
    int _early_deliveries;
    double _early_until;
} Executor;

typedef struct {
    PyObject_HEAD
    STATS_FIELDS(DECLARE_FIELD)
} StatsTables;

extern struct Names {
    NAMES(DECLARE_FIELD)
} names;

extern struct Imports {
    IMPORTS(DECLARE_IMPORT)
    PyObject *zero, *empty_tuple, *one_none; /* The last is `(None,)`. */
} python;

extern PyTypeObject *operation_type, *executor_type, *stats_type;
/* The class of an async context's requests, unless the operation names another. */
extern PyObject *usual_request_class;

/* Store a reference that the caller owns. The old value goes last, as that may run any code. */
static inline void move_into(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = value;
    Py_XDECREF(old);
}

static inline void set_field(PyObject **field, void *value) {
    move_into(field, Py_NewRef((PyObject *)value));
}

/* Drop a call's result, and return whether the call succeeded. */
static inline bool succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

/* Return the exception that is set, and clear it. */
static inline PyObject *take_exception(void) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(traceback);
    Py_DECREF(kind);
    return error;
}

static inline PyObject *none_if(bool ok) { return ok ? Py_NewRef(Py_None) : NULL; }

/* Check the number of a method's arguments. */
static inline bool has_count(Py_ssize_t count, Py_ssize_t expected) {
    return count == expected || PyErr_Format(PyExc_TypeError, "expected %zd arguments", expected);
}

/* Call a method, and return whether it succeeded. */
#define CALL(object, method, ...)                                                                  \
    succeeded(PyObject_CallMethodObjArgs((PyObject *)(object), names.method, ##__VA_ARGS__, NULL))

/* Return `dict[key]`, for a dict that makes missing values. Its own `__getitem__` is slow. */
static inline PyObject *get_or_make(PyObject *dict, PyObject *key) {
    PyObject *value = PyDict_GetItemWithError(dict, key);
    return value || PyErr_Occurred() ? Py_XNewRef(value) : PyObject_GetItem(dict, key);
}

/* Return the truth of a builtin container or of a flag, which cannot fail. */
static inline bool is_true(PyObject *value) { return PyObject_IsTrue(value) > 0; }

/* Return the object as an operation whose fields are set, or NULL with an exception. */
Operation *as_operation(PyObject *);
/* Count a complete operation that has a target. */
bool stats_record(PyObject *stats, Operation *, PyObject *now);
/* Queue a complete operation that has a request, until that is told. */
bool queue_outcome(Executor *, Operation *, PyObject *now);
/* These are methods of the executor, in slices.c and delivery.c. */
PyObject *Executor_enqueue(Executor *, PyObject *const *args, Py_ssize_t count);
PyObject *Executor_start_slice(Executor *, PyObject *const *args, Py_ssize_t count);
PyObject *Executor_finished(Executor *, PyObject *args, PyObject *keywords);
PyObject *Executor_take_outcomes(Executor *, PyObject *most);
PyObject *Executor_deliver_each(Executor *, PyObject *ops);

/* Create a base class whose objects the garbage collector tracks, and add it to the module. */
PyTypeObject *add_record_type(PyObject *module, const char *name, size_t size, PyType_Slot *);
bool add_operation_type(PyObject *module);
bool add_executor_type(PyObject *module);
bool add_queue_types(PyObject *module);
bool add_awaitable_type(PyObject *module);
bool add_stats_types(PyObject *module);
