/* Helpers for all of gpuio's extension modules, which use only Python's stable ABI. */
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

/* Parses integer arguments of a METH_FASTCALL function. It is for calls that every request makes,
 * where PyArg_ParseTuple would cost more than the work. It checks that there are `expected`
 * arguments, and stores the last `wanted` of them, modulo 2^64. On failure it sets an exception and
 * returns false. */
static inline bool parse_integers(PyObject *const *args, Py_ssize_t count, Py_ssize_t expected,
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

/* This is the tp_dealloc of a type from `add_type` whose objects own nothing. */
static inline void free_object(void *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Creates a type and adds it to the module. Returns NULL with an exception on failure. */
static inline PyTypeObject *add_type(PyObject *module, const char *name, size_t size,
                                     PyType_Slot *slots) {
    PyType_Spec spec = {name, size, 0, Py_TPFLAGS_DEFAULT, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

/* Appends to a list, and steals the reference to `item`. On failure it drops the list and sets
 * `*list` to NULL. */
static inline void append_or_drop(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) < 0)) Py_CLEAR(*list);
    Py_XDECREF(item);
}
