/* Shared by the extension modules, which keep to Python's stable ABI. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#define WITHOUT_GIL(statement)                                                                    \
    do {                                                                                          \
        PyThreadState *saved_ = PyEval_SaveThread();                                              \
        statement;                                                                                \
        PyEval_RestoreThread(saved_);                                                             \
    } while (0)

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

/* For METH_FASTCALL on a request's way, where PyArg_ParseTuple would cost more than the work.
 * Takes the last `wanted` of `expected` arguments, modulo 2^64. False leaves an exception set. */
static inline bool take_integers(PyObject *const *args, Py_ssize_t count, Py_ssize_t expected,
                                 Py_ssize_t wanted, uint64_t *integers) {
    if (count != expected) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", expected, count);
        return false;
    }
    for (Py_ssize_t i = 0; i < wanted; i++) {
        integers[i] = PyLong_AsUnsignedLongLongMask(args[count - wanted + i]);
        if (integers[i] == UINT64_MAX && PyErr_Occurred()) return false;
    }
    return true;
}

static inline void free_object(void *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static inline PyTypeObject *add_type(PyObject *module, const char *name, size_t size,
                                     PyType_Slot *slots) {
    PyType_Spec spec = {name, size, 0, Py_TPFLAGS_DEFAULT, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

/* Takes the reference to `item`. On failure, drops the list and leaves it NULL. */
static inline void append_or_drop(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) < 0)) Py_CLEAR(*list);
    Py_XDECREF(item);
}
