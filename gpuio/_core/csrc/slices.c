/* Passes slices between an operation, its target's queue and its transport. These are methods of
 * the executor, and their callers hold the context's lock. */
#include "queue.h"

static Slice *as_slice(PyObject *object) {
    bool is_ours = Py_IS_TYPE(object, slice_type) && ((Slice *)object)->owner &&
                   ((Entry *)((Slice *)object)->owner)->operation;
    if (is_ours) return (Slice *)object;
    return (Slice *)PyErr_Format(PyExc_TypeError, "%R is not a slice that was started", object);
}

static bool start_slice(Executor *self, Slice *slice, PyObject *now) {
    Entry *entry = (Entry *)slice->owner;
    Operation *op = (Operation *)entry->operation;
    if (op->started_at == Py_None) set_field(&op->started_at, now);
    PyObject *outer = self->caller;
    self->caller = Py_NewRef((PyObject *)op);
    bool ok = CALL(entry->file, start, slice);
    if (!ok && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyObject *error = take_exception();
        ok = CALL(self, finished, slice, python.zero, Py_False, error);
        Py_DECREF(error);
    }
    move_into(&self->caller, outer);
    return ok;
}

PyObject *Executor_start_slice(Executor *self, PyObject *const *args, Py_ssize_t count) {
    return none_if(has_count(count, 2) && as_slice(args[0]) &&
                   start_slice(self, (Slice *)args[0], args[1]));
}

/* Return the queue of a file's target. */
static PyObject *queue_of(Executor *self, PyObject *file) {
    PyObject *target = PyObject_GetAttr(file, names.target);
    PyObject *queue = target ? get_or_make(self->queues, target) : NULL;
    Py_XDECREF(target);
    return queue;
}

static bool add_and_start(Executor *self, Entry *entry) {
    PyObject *now = PyObject_CallNoArgs(self->clock);
    PyObject *slice = now ? queue_add_and_take((Queue *)entry->queue, entry, now) : NULL;
    bool ok =
        slice && (slice == Py_None ? !PyDict_SetItem(self->changed_queues, entry->queue, Py_None)
                                   : start_slice(self, (Slice *)slice, now));
    Py_XDECREF(slice);
    Py_XDECREF(now);
    return ok;
}

PyObject *Executor_enqueue(Executor *self, PyObject *const *args, Py_ssize_t count) {
    Operation *op = has_count(count, 4) ? as_operation(args[0]) : NULL;
    if (!op) return NULL;
    PyObject *file = args[1], *transfer = args[2], *partial = args[3];
    Entry *entry = new_entry(transfer, op->priority, op->deadline, op->id, op->submitted_at);
    if (!entry) return NULL;
    entry->operation = Py_NewRef((PyObject *)op);
    entry->file = Py_NewRef(file);
    entry->partial = Py_NewRef(partial);
    entry->end = Py_NewRef(entry->limit);
    if ((entry->queue = queue_of(self, file))) set_field(&op->scheduled, entry);
    if (!entry->queue || !add_and_start(self, entry)) Py_CLEAR(entry);
    return (PyObject *)entry;
}

PyObject *Executor_finished(Executor *self, PyObject *args, PyObject *keywords) {
    static char *keyword_names[] = {"slice_", "moved", "at_end", "error", NULL};
    PyObject *given, *moved, *at_end, *error;
    if (!(keywords ? PyArg_ParseTupleAndKeywords(args, keywords, "OOOO:finished", keyword_names,
                                                 &given, &moved, &at_end, &error)
                   : PyArg_UnpackTuple(args, "finished", 4, 4, &given, &moved, &at_end, &error)))
        return NULL;
    Slice *slice = as_slice(given);
    if (!slice) return NULL;
    Entry *entry = (Entry *)slice->owner;
    Operation *op = (Operation *)entry->operation;
    PyObject *total = PyNumber_Add(op->moved, moved);
    if (!total) return NULL;
    move_into(&op->moved, total);

    bool ok = queue_finish((Queue *)entry->queue, slice, moved) &&
              (error == Py_None || CALL(self, _on_slice_error, op, error)) &&
              (error != Py_None || !is_true(at_end) || CALL(self, _on_end_of_file, slice, moved));
    bool is_over = !PyDict_Size(entry->slices) && !PyList_Size(entry->todo);
    return none_if(ok && (!is_over || CALL(self->ready, append, op)) &&
                   !PyDict_SetItem(self->changed_queues, entry->queue, Py_None));
}
