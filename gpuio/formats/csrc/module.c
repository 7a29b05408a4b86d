/* The extension module gpuio.formats._scanner. _scanner.pyi documents it.
 *
 * This file has the Python bindings, and json_split.c and gguf_strings.h do the work. */
#include "binding.h"

#include <string.h>

#include "gguf_strings.h"
#include "json_split.h"

/* Shorter work keeps the GIL, because getting it back from a busy thread takes 5 ms. */
enum { MIN_BYTES_WITHOUT_GIL = 64 << 10 };

#define RUN(bytes, statement)                                                                     \
    do {                                                                                          \
        if ((bytes) >= MIN_BYTES_WITHOUT_GIL) WITHOUT_GIL(statement);                             \
        else statement;                                                                           \
    } while (0)

/* Returns the bytes of `first` and then those of `second`. Either may be NULL if it has none. */
static PyObject *joined(const void *first, size_t first_bytes, const void *second,
                        size_t second_bytes) {
    PyObject *result = PyBytes_FromStringAndSize(NULL, first_bytes + second_bytes);
    if (!result) return NULL;
    char *to = PyBytes_AsString(result);
    if (first_bytes) RUN(first_bytes, memcpy(to, first, first_bytes));
    if (second_bytes) RUN(second_bytes, memcpy(to + first_bytes, second, second_bytes));
    return result;
}

static PyObject *join(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer first, second;
    if (!PyArg_ParseTuple(args, "y*y*", &first, &second)) return NULL;
    PyObject *result = joined(first.buf, first.len, second.buf, second.len);
    PyBuffer_Release(&first);
    PyBuffer_Release(&second);
    return result;
}

static PyObject *depth(PyObject *Py_UNUSED(module), PyObject *data) {
    Py_buffer text;
    if (PyObject_GetBuffer(data, &text, PyBUF_SIMPLE) < 0) return NULL;
    size_t deepest;
    RUN(text.len, deepest = json_depth(text.buf, text.len));
    PyBuffer_Release(&text);
    return PyLong_FromSize_t(deepest);
}

static PyObject *split_object(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *data;
    Py_ssize_t start, end, key_bytes;
    const char *key;
    if (!PyArg_ParseTuple(args, "Snny#", &data, &start, &end, &key, &key_bytes)) return NULL;
    if (start < 0 || start > end || end > PyBytes_Size(data))
        return PyErr_Format(PyExc_IndexError, "the text has no bytes %zd to %zd", start, end);

    JsonSplit split = {.text = PyBytes_AsString(data), .start = start, .end = end,
                       .range_key = key, .range_key_bytes = key_bytes};
    int status;
    RUN(end - start, status = json_split(&split));
    PyObject *members = NULL, *keys = NULL, *result = NULL;
    if (status == ENOMEM) PyErr_NoMemory();
    else if (status)
        PyErr_Format(PyExc_ValueError, "expected %s at byte %zu", split.expected, split.at);
    else if ((members = joined(split.members, split.count * sizeof(JsonMember), NULL, 0)) &&
             (keys = joined(split.keys, split.keys_bytes, NULL, 0)))
        result = PyTuple_Pack(2, members, keys);
    Py_XDECREF(members);
    Py_XDECREF(keys);
    RUN(end - start, (free(split.members), free(split.keys)));
    return result;
}

static PyObject *skip_strings(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *data;
    Py_ssize_t start, count;
    int is_big_endian;
    if (!PyArg_ParseTuple(args, "Snnp", &data, &start, &count, &is_big_endian)) return NULL;
    Py_ssize_t size = PyBytes_Size(data);
    if (start < 0 || start > size || count < 0)
        return PyErr_Format(PyExc_IndexError, "the data has no %zd strings at %zd", count, start);

    const char *bytes = PyBytes_AsString(data);
    size_t at = start, left; /* A string takes about as long to skip as a byte of JSON. */
    RUN(count, left = gguf_skip_strings(bytes, size, &at, count, is_big_endian));
    return Py_BuildValue("nn", (Py_ssize_t)at, (Py_ssize_t)left);
}

static PyMethodDef functions[] = {
    METHOD("join", join, METH_VARARGS),
    METHOD("depth", depth, METH_O),
    METHOD("split_object", split_object, METH_VARARGS),
    METHOD("skip_strings", skip_strings, METH_VARARGS),
    {0},
};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "gpuio.formats._scanner", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__scanner(void) { return PyModule_Create(&definition); }
