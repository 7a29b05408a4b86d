/* Plans a read or a write of one whole buffer. */
#include "plan.h"

/* Returns an offset, once it has checked that `nbytes` fit after it, or -1 with an exception. */
static int64_t checked_offset(PyObject *given, int64_t nbytes) {
    PyObject *offset = PyLong_CheckExact(given) ? Py_NewRef(given) : PyNumber_Index(given);
    if (!offset) {
        if (!PyErr_ExceptionMatches(PyExc_TypeError)) return -1;
        PyErr_Clear();
        PyObject *name = PyType_GetName(Py_TYPE(given));
        if (name) PyErr_Format(PyExc_TypeError, "the offset must be an integer, not %U", name);
        Py_XDECREF(name);
        return -1;
    }
    int overflow;
    const int64_t value = PyLong_AsLongLongAndOverflow(offset, &overflow);
    const bool fits = value >= 0 && value <= MAX_OFFSET - nbytes;
    if (!fits)
        PyErr_Format(PyExc_ValueError, "the offset %S is %s", offset,
                     value < 0 && overflow <= 0 ? "negative" : "too large");
    Py_DECREF(offset);
    return fits ? value : -1;
}

static PyObject *sync_points_for(const Memory *memory, PyObject *after) {
    if (after != Py_None) return named_sync_points(after, memory->stream_device);
    if (memory->stream_device < 0) return PyTuple_New(0);
    return buffers->current_sync_points(memory->stream_device, memory->stream);
}

static bool mark_modified(PyObject *buffer, const Memory *memory) {
    if (!memory->increment_versions) return true;
    PyObject *tensors = PyTuple_Pack(1, buffer);
    const bool is_marked = tensors && increment_versions(memory->increment_versions, tensors);
    Py_XDECREF(tensors);
    return is_marked;
}

static PyObject *transfers_for(bool write, const Memory *memory, int64_t offset) {
    if (!memory->nbytes) return PyTuple_New(0);
    PyObject *transfer = new_transfer(&(TransferFields){
        write, memory->device, memory->keep, memory->nbytes, .count = 1, .offset = offset,
        .address = memory->address});
    PyObject *transfers = transfer ? PyTuple_Pack(1, transfer) : NULL;
    Py_XDECREF(transfer);
    return transfers;
}

static PyObject *plan_contiguous(PyObject *Py_UNUSED(module), PyObject *const *args,
                                 Py_ssize_t count) {
    enum { WRITE, BUFFER, OFFSET, AFTER, ALL };
    if (count != ALL)
        return PyErr_Format(PyExc_TypeError, "expected %d arguments, not %zd", ALL, count);
    const int write = PyObject_IsTrue(args[WRITE]);
    Memory memory;
    if (write < 0 || !buffers->memory_of(args[BUFFER], !write, &memory)) return NULL;

    const int64_t offset = checked_offset(args[OFFSET], memory.nbytes);
    PyObject *points = offset >= 0 ? sync_points_for(&memory, args[AFTER]) : NULL;
    PyObject *transfers = NULL;
    if (points && (write || mark_modified(args[BUFFER], &memory)))
        transfers = transfers_for(write, &memory, offset);
    PyObject *plan = transfers ? PyTuple_Pack(2, transfers, points) : NULL;
    Py_XDECREF(points);
    Py_XDECREF(transfers);
    memory_release(&memory);
    return plan;
}

bool add_contiguous(PyObject *module) {
    static PyMethodDef functions[] = {
        METHOD("plan_contiguous", plan_contiguous, METH_FASTCALL),
        {0},
    };
    return !PyModule_AddFunctions(module, functions);
}
