#include "integers.h"

/* A longer array comes from `helpers.empty`, which knows how to free it without holding the GIL. */
enum { MAX_QUICK_INTEGERS = 1 << 19 };

PyObject *helpers;
static PyObject *ndarray, *int64, *empty, *dtype_name;

/* Copies a list of `count` plain ints. Returns false, with no exception, for anything else. */
static bool copy_ints(PyObject *list, Py_ssize_t count, int64_t *out) {
    if (!PyList_CheckExact(list) || PyList_Size(list) != count) return false;
    int overflow = 0;
    for (Py_ssize_t i = 0; i < count && !overflow; i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!PyLong_CheckExact(item)) return false;
        out[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
    }
    return !overflow;
}

/* Copies a list of plain ints, or of lists of them. NumPy would take eight times as long. Returns
 * false, with no exception, for anything else. */
static bool copy_list(PyObject *list, Integers *integers) {
    if (!PyList_CheckExact(list) || !PyList_Size(list)) return false;
    PyObject *first = PyList_GetItem(list, 0);
    const bool is_nested = PyList_CheckExact(first);
    const Py_ssize_t outer = is_nested ? PyList_Size(list) : 1;
    const Py_ssize_t length = PyList_Size(is_nested ? first : list);
    int64_t *copy = reallocarray(NULL, outer, length * sizeof *copy);
    for (Py_ssize_t i = 0; copy && i < outer; i++)
        if (!copy_ints(is_nested ? PyList_GetItem(list, i) : list, length, copy + i * length)) {
            free(copy);
            copy = NULL;
        }
    *integers = (Integers){
        (const char *)copy, 1 + is_nested, outer, length, is_nested ? length * sizeof *copy : 0,
        sizeof *copy, .copy = copy,
    };
    return copy;
}

static bool is_array_of_int64(PyObject *object) {
    if ((PyObject *)Py_TYPE(object) != ndarray) return false;
    PyObject *dtype = PyObject_GetAttr(object, dtype_name);
    Py_XDECREF(dtype);
    return dtype == int64;
}

static bool borrow(PyObject *array, Integers *integers) {
    const Py_buffer *view = &integers->view;
    if (PyObject_GetBuffer(array, &integers->view, PyBUF_STRIDES) < 0) return false;
    const int last = (integers->ndim = view->ndim) - 1;
    if (last < 0) return true;
    integers->data = view->buf;
    integers->length = view->shape[last], integers->stride = view->strides[last];
    integers->outer_length = last ? view->shape[last - 1] : 1;
    integers->outer_stride = last ? view->strides[last - 1] : 0;
    return true;
}

bool integers_read(PyObject *argument, const char *name, Integers *integers) {
    if (copy_list(argument, integers)) return true;
    if (is_array_of_int64(argument)) {
        if (!borrow(argument, integers)) return false;
        if (integers->ndim) return true;
        integers_release(integers);
    }
    PyObject *array = PyObject_CallMethod(helpers, "as_integers", "Os", argument, name);
    const bool is_borrowed = array && borrow(array, integers);
    Py_XDECREF(array);
    return is_borrowed;
}

void integers_release(Integers *integers) {
    if (integers->view.obj) PyBuffer_Release(&integers->view);
    free(integers->copy);
    integers->copy = NULL;
}

PyObject *integers_shape(const Integers *integers) {
    if (integers->view.obj) return PyObject_GetAttrString(integers->view.obj, "shape");
    return integers->ndim == 1 ? Py_BuildValue("(n)", integers->length)
                               : Py_BuildValue("nn", integers->outer_length, integers->length);
}

PyObject *new_integers(int64_t rows, int64_t columns, int64_t **data) {
    PyObject *array = rows * columns <= MAX_QUICK_INTEGERS
                          ? PyObject_CallFunction(empty, "(LL)O", (long long)rows,
                                                  (long long)columns, int64)
                          : PyObject_CallMethod(helpers, "empty", "LL", (long long)rows,
                                                (long long)columns);
    Py_buffer view;
    if (!array || PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(array);
        return NULL;
    }
    *data = view.buf;
    PyBuffer_Release(&view);
    return array;
}

bool init_integers(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    const bool is_found = numpy && (ndarray = PyObject_GetAttrString(numpy, "ndarray")) &&
                          (empty = PyObject_GetAttrString(numpy, "empty")) &&
                          (int64 = PyObject_CallMethod(numpy, "dtype", "s", "int64")) &&
                          (dtype_name = PyUnicode_InternFromString("dtype"));
    Py_XDECREF(numpy);
    return is_found;
}
