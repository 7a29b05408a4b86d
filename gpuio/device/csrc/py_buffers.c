#include "py_buffers.h"

#include "array_readers.h"
#include "layers.h"
#include "locate.h"
#include "py_streams.h"

/* Returns a tuple, and consumes the references to its items. Any of them may be NULL, after a
 * failure. Py_BuildValue would take as long as reading an array does. */
static PyObject *tuple_of(Py_ssize_t count, PyObject **items) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!items[i]) Py_CLEAR(tuple);
        if (tuple) PyTuple_SetItem(tuple, i, items[i]);
        else Py_XDECREF(items[i]);
    }
    return tuple;
}

/* One buffer */

static bool memory_of(PyObject *buffer, bool writable, Memory *memory) {
    return read_contiguous(buffer, writable, FOR_BYTES, memory);
}

static bool memory_for_request(PyObject *buffer, bool writable, Memory *memory) {
    return read_contiguous(buffer, writable, FOR_REQUEST, memory);
}

/* Returns Python's form of a memory, and releases the memory. */
static PyObject *memory_as_tuple(Memory *memory) {
    PyObject *items[] = {
        PyLong_FromUnsignedLongLong(memory->address), PyLong_FromLongLong(memory->nbytes),
        PyLong_FromLong(memory->device),              PyLong_FromLong(memory->stream_device),
        Py_NewRef(memory->stream),                    Py_NewRef(memory->keep),
    };
    memory_release(memory);
    return tuple_of(sizeof items / sizeof *items, items);
}

static PyObject *axes_as_tuple(const Py_ssize_t *integers, int count) {
    PyObject *items[MAX_AXES];
    for (int axis = 0; axis < count; axis++) items[axis] = PyLong_FromSsize_t(integers[axis]);
    return tuple_of(count, items);
}

static PyObject *py_memory_of(PyObject *Py_UNUSED(module), PyObject *const *args,
                              Py_ssize_t count) {
    uint64_t writable;
    Memory memory;
    if (!parse_integers(args, count, 2, 1, &writable) || !memory_of(args[0], writable, &memory))
        return NULL;
    return memory_as_tuple(&memory);
}

static PyObject *strided_memory_of(PyObject *Py_UNUSED(module), PyObject *const *args,
                                   Py_ssize_t count) {
    uint64_t writable;
    ArrayLayout layout;
    if (!parse_integers(args, count, 2, 1, &writable) ||
        !read_array(args[0], writable, FOR_SHAPE, &layout))
        return NULL;
    PyObject *items[] = {
        memory_as_tuple(&layout.memory),
        axes_as_tuple(layout.shape, layout.ndim),
        is_contiguous_from(&layout, 0) ? Py_NewRef(Py_None)
                                       : axes_as_tuple(layout.strides, layout.ndim),
    };
    return tuple_of(sizeof items / sizeof *items, items);
}

/* Many buffers */

/* Returns 1 and the memory of a buffer that is valid, C-contiguous and declares no stream. Returns
 * 0 for any other object, and -1 with an exception such as KeyboardInterrupt. */
static int plain_memory_of(PyObject *buffer, bool writable, Memory *memory) {
    if (!memory_of(buffer, writable, memory)) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
        PyErr_Clear();
        return 0;
    }
    if (memory->stream == Py_None) return 1;
    memory_release(memory);
    return 0;
}

static PyObject *memories_of(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { ADDRESS, NBYTES, DEVICE, STREAM_DEVICE, FIELDS };
    PyObject *buffers;
    int writable;
    if (!PyArg_ParseTuple(args, "O!p", &PyTuple_Type, &buffers, &writable)) return NULL;
    const Py_ssize_t count = PyTuple_Size(buffers);
    PyObject *table = PyByteArray_FromStringAndSize(NULL, FIELDS * count * sizeof(int64_t));
    PyObject *keep = table ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; keep && i < count; i++) {
        Memory memory;
        const int is_plain = plain_memory_of(PyTuple_GetItem(buffers, i), writable, &memory);
        if (is_plain != 1) memory = (Memory){.nbytes = -1, .device = HOST, .stream_device = HOST};
        int64_t *column = (int64_t *)PyByteArray_AsString(table) + i;
        column[ADDRESS * count] = memory.address, column[NBYTES * count] = memory.nbytes;
        column[DEVICE * count] = memory.device;
        column[STREAM_DEVICE * count] = memory.stream_device;
        append_or_drop(&keep, is_plain < 0 ? NULL : Py_NewRef(is_plain ? memory.keep : Py_None));
        memory_release(&memory);
    }
    return tuple_of(2, (PyObject *[]){table, keep});
}

static PyMethodDef functions[] = {
    METHOD("memory_of", py_memory_of, METH_FASTCALL),
    METHOD("strided_memory_of", strided_memory_of, METH_FASTCALL),
    METHOD("memories_of", memories_of, METH_VARARGS),
    {0},
};

bool add_buffers(PyObject *module) {
    static BufferApi api = {memory_for_request, read_layers, current_sync_points};
    return !PyModule_AddFunctions(module, functions) &&
           !PyModule_AddObject(module, "buffer_api", PyCapsule_New(&api, BUFFER_API, NULL));
}
