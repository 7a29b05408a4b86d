#include "py_array_table.h"

#include <string.h>

#include "array_readers.h"
#include "attributes.h"

DECLARE_ATTRIBUTE(dtype)

enum { ADDRESS, NBYTES, DEVICE, STREAM_DEVICE, KIND, FIELDS };
enum { KIND_BITS = 6, MAX_CACHED_AXES = 5 };

/* A model has many arrays of few kinds, so this direct-mapped cache saves most calls of Python. An
 * entry holds a reference to its dtype, which keeps any other from getting that address. */
typedef struct {
    PyObject *dtype;
    int ndim;
    Py_ssize_t shape[MAX_CACHED_AXES], number;
} Kind;

typedef struct {
    PyObject *number_of_kind;
    Kind kinds[1 << KIND_BITS];
} KindCache;

/* Returns the number of an array's kind. It is -1 if there is none, or with an exception set. */
static Py_ssize_t kind_of(KindCache *cache, PyObject *array, const ArrayLayout *layout,
                          Py_ssize_t index) {
    PyObject *dtype = get_attribute(array, &attribute_dtype);
    if (!dtype) return -1;
    uint64_t hash = (uintptr_t)dtype;
    for (int axis = 0; axis < layout->ndim; axis++) hash = hash * 1000003 + layout->shape[axis];
    Kind *kind = &cache->kinds[hash * UINT64_C(0x9E3779B97F4A7C15) >> (64 - KIND_BITS)];
    const size_t shape_bytes = layout->ndim * sizeof *layout->shape;
    if (kind->dtype == dtype && kind->ndim == layout->ndim &&
        !memcmp(kind->shape, layout->shape, shape_bytes)) {
        Py_DECREF(dtype);
        return kind->number;
    }

    PyObject *answer = PyObject_CallFunction(cache->number_of_kind, "On", array, index);
    const Py_ssize_t number = answer ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    PyObject *dropped = dtype;
    if (number >= 0 && layout->ndim <= MAX_CACHED_AXES) {
        dropped = kind->dtype;
        *kind = (Kind){dtype, layout->ndim, .number = number};
        memcpy(kind->shape, layout->shape, shape_bytes);
    }
    Py_XDECREF(dropped);
    return number;
}

/* Fills in an array's row, and keeps its memory. Returns false for an array that is not plain, or
 * with an exception set. */
static bool read_row(KindCache *cache, PyObject *array, Py_ssize_t index, int64_t *row,
                     PyObject *keep) {
    ArrayLayout layout;
    if (!read_array(array, false, FOR_SHAPE, &layout)) {
        if (PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
        return false;
    }
    Memory *memory = &layout.memory;
    row[ADDRESS] = memory->address, row[NBYTES] = memory->nbytes;
    row[DEVICE] = memory->device, row[STREAM_DEVICE] = memory->stream_device;
    const bool is_plain = memory->stream == Py_None && is_contiguous_from(&layout, 0) &&
                          (row[KIND] = kind_of(cache, array, &layout, index)) >= 0 &&
                          !PyList_Append(keep, memory->keep);
    memory_release(memory);
    return is_plain;
}

/* Most of a tensor's time goes to cache misses. Its first member points to PyTorch's own object,
 * which is about this large. A prefetch cannot fault, whatever that member of another class is. */
enum { PREFETCH_DISTANCE = 4, TENSOR_OBJECT_BYTES = 256, CACHE_LINE_BYTES = 64 };

static void prefetch_arrays(PyObject *arrays, Py_ssize_t index, const PyTypeObject *class) {
    if (index + 2 * PREFETCH_DISTANCE >= PyList_Size(arrays)) return;
    __builtin_prefetch(PyList_GetItem(arrays, index + 2 * PREFETCH_DISTANCE));
    PyObject *array = PyList_GetItem(arrays, index + PREFETCH_DISTANCE);
    if (Py_TYPE(array) != class) return;
    const char *first_member = *(const char **)(array + 1);
    for (int at = 0; at < TENSOR_OBJECT_BYTES; at += CACHE_LINE_BYTES)
        __builtin_prefetch(first_member + at);
}

static PyObject *array_table(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays, *classes, *keep;
    Py_ssize_t start, stop;
    KindCache cache = {0};
    if (!PyArg_ParseTuple(args, "O!nnO!OO!", &PyList_Type, &arrays, &start, &stop, &PySet_Type,
                          &classes, &cache.number_of_kind, &PyList_Type, &keep))
        return NULL;
    int64_t(*rows)[FIELDS] = PyMem_Malloc((stop > start ? stop - start : 0) * sizeof *rows);
    if (!rows) return PyErr_NoMemory();

    Py_ssize_t count = 0;
    for (const PyTypeObject *last_class = NULL; start + count < stop; count++) {
        prefetch_arrays(arrays, start + count, last_class);
        PyObject *array = Py_XNewRef(PyList_GetItem(arrays, start + count));
        const bool is_plain = array &&
                              (Py_TYPE(array) == last_class ||
                               PySet_Contains(classes, (PyObject *)Py_TYPE(array)) == 1) &&
                              read_row(&cache, array, count, rows[count], keep);
        if (is_plain) last_class = Py_TYPE(array);
        Py_XDECREF(array);
        if (!is_plain) break;
    }
    PyObject *table =
        PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize((char *)rows, count * sizeof *rows);
    PyMem_Free(rows);
    for (int i = 0; i < 1 << KIND_BITS; i++) Py_XDECREF(cache.kinds[i].dtype);
    return table;
}

bool add_array_table(PyObject *module) {
    static PyMethodDef functions[] = {METHOD("array_table", array_table, METH_VARARGS), {0}};
    return !PyModule_AddFunctions(module, functions);
}
