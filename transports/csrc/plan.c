#include "plan.h"

#include "attributes.h"

/* The attributes that `Transfer.__init__` sets. */
#define ATTRIBUTES(X)                                                                             \
    X(write) X(device) X(keep) X(nbytes) X(offset) X(address) X(table) X(count) X(slice_bytes)    \
    X(_end_offset)

ATTRIBUTES(DECLARE_ATTRIBUTE)

const BufferApi *buffers;
static PyObject *transfer_class, *slice_bytes, *sync_point_finder;

/* This sets the slots, since calling the class would take longer than the rest of a small plan. */
PyObject *new_transfer(const TransferFields *fields) {
    const struct {
#define X(name) PyObject *name;
        ATTRIBUTES(X)
#undef X
    } values = {
        .write = Py_NewRef(fields->write ? Py_True : Py_False),
        .device = PyLong_FromLong(fields->device),
        .keep = Py_NewRef(fields->keep),
        .nbytes = PyLong_FromLongLong(fields->nbytes),
        .offset = PyLong_FromLongLong(fields->offset),
        .address = PyLong_FromUnsignedLongLong(fields->address),
        .table = Py_NewRef(fields->table ? fields->table : Py_None),
        .count = PyLong_FromLongLong(fields->count),
        .slice_bytes = Py_NewRef(slice_bytes),
        ._end_offset = fields->table ? PyLong_FromLongLong(fields->end_offset) : Py_NewRef(Py_None),
    };
    PyObject *transfer = PyType_GenericAlloc((PyTypeObject *)transfer_class, 0);
#define X(name)                                                                                   \
    if (transfer && (!values.name || set_attribute(transfer, &attribute_##name, values.name)))    \
        Py_CLEAR(transfer);                                                                       \
    Py_XDECREF(values.name);
    ATTRIBUTES(X)
#undef X
    return transfer;
}

PyObject *named_sync_points(PyObject *after, int stream_device) {
    return PyObject_CallFunction(sync_point_finder, "Oi", after, stream_device);
}

bool increment_versions(PyObject *function, PyObject *tensors) {
    PyObject *result = PyObject_CallFunctionObjArgs(function, tensors, NULL);
    Py_XDECREF(result);
    return result;
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "OOO", &transfer_class, &slice_bytes, &sync_point_finder))
        return NULL;
    Py_INCREF(args); /* Its items must last as long as the process. */
    Py_RETURN_NONE;
}

bool add_configure(PyObject *module) {
    static PyMethodDef functions[] = {METHOD("configure", configure, METH_VARARGS), {0}};
    /* PyCapsule_Import imports only the first part of a dotted name. */
    PyObject *device = PyImport_ImportModule("gpuio.device._gpu");
    PyObject *capsule = device ? PyObject_GetAttrString(device, "buffer_api") : NULL;
    buffers = capsule ? PyCapsule_GetPointer(capsule, BUFFER_API) : NULL;
    Py_XDECREF(device);
    Py_XDECREF(capsule);
    return buffers && !PyModule_AddFunctions(module, functions);
}
