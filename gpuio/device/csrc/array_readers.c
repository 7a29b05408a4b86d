#include "array_readers.h"

#include <string.h>

#include "attributes.h"
#include "driver.h"
#include "locate.h"
#include "py_extents.h"
#include "tensor_cache.h"

/* Each attribute is named for the variable that holds its object. */
#define ATTRIBUTES(X)                                                                             \
    X(dtype, hasobject) X(dtype, itemsize)                                                        \
    X(array, _c_contiguous) X(array, data) X(array, itemsize) X(array, nbytes) X(array, shape)    \
    X(array, strides) X(pointer, mem) X(pointer, ptr) X(allocation, ptr) X(allocation, size)      \
    X(tensor, is_cpu) X(tensor, is_cuda) X(tensor, is_nested) X(tensor, shape)
#define METHODS(X)                                                                                \
    X(data_ptr) X(element_size) X(is_conj) X(is_neg) X(nbytes) X(resizable) X(stride)             \
    X(untyped_storage)

#define X(object, name) static Attribute object##_##name = {.text = #name};
ATTRIBUTES(X)
#undef X

static struct {
#define X(name) PyObject *name;
    METHODS(X)
#undef X
} methods;

#define GET(object, name) get_attribute(object, &object##_##name)
#define CALL(object, name) PyObject_CallMethodObjArgs(object, methods.name, NULL)

/* Helpers. Each `take_` function consumes a new reference, or the NULL of a call that failed. */

static bool take_integer(PyObject *value, Py_ssize_t *integer) {
    if (!value) return false;
    *integer = PyLong_AsSsize_t(value);
    Py_DECREF(value);
    return *integer != -1 || !PyErr_Occurred();
}

static bool take_is(PyObject *value, PyObject *expected) {
    Py_XDECREF(value);
    return value == expected;
}

/* Stores a tuple of integers, and returns its length or -1. */
static int take_axes(PyObject *tuple, Py_ssize_t *integers) {
    if (!tuple) return -1;
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count > MAX_AXES) {
        PyErr_Format(PyExc_ValueError, "the buffer has more than %d axes", MAX_AXES);
        count = -1;
    }
    for (Py_ssize_t axis = 0; axis < count; axis++)
        if ((integers[axis] = PyLong_AsSsize_t(PyTuple_GetItem(tuple, axis))) == -1 &&
            PyErr_Occurred())
            count = -1;
    Py_DECREF(tuple);
    return count;
}

/* The address of the lowest byte, and the address after the highest. */
typedef struct {
    int64_t low, high;
} Span;

/* Sets a layout's `nbytes`, and finds its span. Returns false if it is empty or absurdly large. */
static bool measure(ArrayLayout *layout, Span *span) {
    int64_t nbytes = layout->itemsize, distance;
    span->low = layout->memory.address;
    bool overflows = __builtin_add_overflow(span->low, nbytes, &span->high);
    for (int axis = 0; axis < layout->ndim; axis++) {
        overflows |= __builtin_mul_overflow(nbytes, layout->shape[axis], &nbytes);
        overflows |=
            __builtin_mul_overflow(layout->shape[axis] - 1, layout->strides[axis], &distance);
        int64_t *end = distance < 0 ? &span->low : &span->high;
        overflows |= __builtin_add_overflow(*end, distance, end);
    }
    layout->memory.nbytes = nbytes;
    return !overflows && nbytes > 0;
}

static bool lies_within(Span span, uint64_t start, uint64_t nbytes) {
    return start && span.low >= (int64_t)start && span.high - start <= nbytes;
}

static void set_contiguous_strides(ArrayLayout *layout) {
    uint64_t step = layout->itemsize;
    for (int axis = layout->ndim; axis--; step *= layout->shape[axis]) layout->strides[axis] = step;
}

static void set_axis_of_bytes(ArrayLayout *layout, Py_ssize_t nbytes) {
    layout->ndim = layout->itemsize = layout->strides[0] = 1;
    layout->shape[0] = nbytes;
}

/* Turns one axis of bytes into this many rows of bytes. Returns false if there is no row. */
static bool split_into_rows(ArrayLayout *layout, Py_ssize_t count) {
    if (count <= 0) return false;
    layout->ndim = 2;
    layout->strides[0] = layout->shape[1] = layout->shape[0] / count;
    layout->shape[0] = count, layout->strides[1] = 1;
    return true;
}

bool is_contiguous_from(const ArrayLayout *layout, int first_axis) {
    if (!layout->memory.nbytes) return true;
    Py_ssize_t step = layout->itemsize;
    for (int axis = layout->ndim; axis-- > first_axis; step *= layout->shape[axis])
        if (layout->shape[axis] > 1 && layout->strides[axis] != step) return false;
    return true;
}

static bool is_used_again(ReadPurpose purpose) {
    return purpose == FOR_REQUEST || purpose == FOR_ROWS;
}

static bool is_for_bytes(ReadPurpose purpose) {
    return purpose == FOR_BYTES || purpose == FOR_REQUEST;
}

/* NumPy */

/* The first members of an ndarray. They are part of NumPy's ABI, since its headers compile accesses
 * to them into every extension. Reading them is several times quicker than the buffer protocol. */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} NumpyArray;

enum { NUMPY_C_CONTIGUOUS = 1, NUMPY_WRITEABLE = 0x400, NEWEST_NUMPY_MAJOR = 2 };

/* This is NULL if NumPy is so new that its ABI may differ. */
static PyTypeObject *numpy_class;

/* Returns the size of a dtype, or 0 if it holds objects. */
static Py_ssize_t itemsize_of(PyObject *dtype) {
    enum { RECENT = 4 };
    static struct {
        PyObject *dtype;
        Py_ssize_t itemsize;
    } recent[RECENT];
    static unsigned next;
    for (int i = 0; i < RECENT; i++)
        if (recent[i].dtype == dtype) return recent[i].itemsize;

    Py_ssize_t itemsize;
    if (!take_is(GET(dtype, hasobject), Py_False) ||
        !take_integer(GET(dtype, itemsize), &itemsize))
        return 0;
    const unsigned i = next++ % RECENT;
    PyObject *evicted = recent[i].dtype;
    recent[i].dtype = Py_NewRef(dtype), recent[i].itemsize = itemsize;
    Py_XDECREF(evicted);
    return itemsize;
}

static bool numpy_is_in_bounds(NumpyArray *array, ArrayLayout *layout, Span span) {
    if (!array->base) return true;
    const NumpyArray *base = (NumpyArray *)array->base;
    if (Py_TYPE(array->base) == numpy_class && !base->base && base->flags & NUMPY_C_CONTIGUOUS) {
        uint64_t nbytes = itemsize_of(base->dtype);
        for (int axis = 0; axis < base->ndim; axis++) nbytes *= base->shape[axis];
        return lies_within(span, (uintptr_t)base->data, nbytes);
    }
    const Py_buffer view = {
        .buf = array->data, .len = layout->memory.nbytes, .itemsize = layout->itemsize,
        .ndim = layout->ndim, .shape = layout->shape, .strides = layout->strides,
    };
    return quick_bounds_check((PyObject *)array, &view);
}

static bool read_numpy(PyObject *object, bool writable, ArrayLayout *layout) {
    NumpyArray *array = (NumpyArray *)object;
    /* The sign bit marks a broadcast array, which NumPy exports as read-only. */
    if (writable && (!(array->flags & NUMPY_WRITEABLE) || array->flags < 0)) return false;
    layout->itemsize = itemsize_of(array->dtype);
    layout->memory.address = (uintptr_t)array->data;
    layout->ndim = array->ndim;
    for (int axis = 0; axis < array->ndim; axis++)
        layout->shape[axis] = array->shape[axis], layout->strides[axis] = array->strides[axis];
    Span span;
    if (!measure(layout, &span) || !numpy_is_in_bounds(array, layout, span)) return false;

    int owner; /* The host can use a NumPy array's memory, even if it is managed. */
    locate_address(layout->memory.address, &owner, &layout->memory.stream_device);
    layout->memory.keep = Py_NewRef(object);
    return true;
}

/* bytes, bytearray and memoryview */

static bool read_bytes(PyObject *object, bool writable, ArrayLayout *layout) {
    Memory *memory = &layout->memory;
    Py_buffer view;
    /* While the memoryview lives, a bytearray cannot be resized. */
    if (!(memory->keep = PyMemoryView_FromObject(object)) ||
        PyObject_GetBuffer(memory->keep, &view, PyBUF_RECORDS_RO) < 0)
        return false;
    const bool is_usual = view.ndim == 1 && view.len && view.strides[0] == 1 &&
                          !strcmp(view.format, "B") && !(writable && view.readonly) &&
                          quick_bounds_check(memory->keep, &view);
    memory->address = (uintptr_t)view.buf;
    set_axis_of_bytes(layout, memory->nbytes = view.len);
    PyBuffer_Release(&view);
    if (is_usual) locate_address(memory->address, &memory->device, &memory->stream_device);
    return is_usual;
}

/* CuPy */

static bool read_cupy_axes(PyObject *array, ReadPurpose purpose, ArrayLayout *layout) {
    const bool is_contiguous = take_is(GET(array, _c_contiguous), Py_True);
    if (PyErr_Occurred()) return false;
    if (is_contiguous && purpose != FOR_SHAPE) { /* CuPy is slow to make the tuple of a shape. */
        Py_ssize_t nbytes;
        if (!take_integer(GET(array, nbytes), &nbytes)) return false;
        set_axis_of_bytes(layout, nbytes);
        return is_for_bytes(purpose) || split_into_rows(layout, PyObject_Length(array));
    }
    if (!take_integer(GET(array, itemsize), &layout->itemsize) ||
        (layout->ndim = take_axes(GET(array, shape), layout->shape)) < 0)
        return false;
    if (is_contiguous) set_contiguous_strides(layout);
    return is_contiguous ||
           take_axes(GET(array, strides), layout->strides) == layout->ndim;
}

/* Returns whether CuPy allocated a memory object's bytes, as opposed to wrapping another's. */
static bool is_cupy_s_own(PyObject *allocation) {
    static PyTypeObject *known_class;
    if (Py_TYPE(allocation) == known_class) return true;
    PyObject *name = PyType_GetName(Py_TYPE(allocation));
    const bool is_own = name && (!PyUnicode_CompareWithASCIIString(name, "PooledMemory") ||
                                 !PyUnicode_CompareWithASCIIString(name, "Memory"));
    Py_XDECREF(name);
    if (is_own && !known_class) Py_INCREF((PyObject *)(known_class = Py_TYPE(allocation)));
    return is_own;
}

/* Checks a span whose first byte is on a GPU, as `check_gpu_allocation` in _extents.py does. */
static bool is_in_gpu_allocation(Span span) {
    CUdeviceptr start;
    size_t nbytes;
    if (driver_allocation(span.low, &start, &nbytes)) return lies_within(span, start, nbytes);
    int device, stream_device;
    locate_address(span.high - 1, &device, &stream_device);
    return stream_device != HOST;
}

static bool locate_cupy(PyObject *array, PyObject *allocation, ReadPurpose purpose, Span span,
                        Memory *memory) {
    memory->device = memory->stream_device = recall_location(array, memory->address);
    if (memory->device != HOST) return true;
    locate_address(memory->address, &memory->device, &memory->stream_device);
    /* For an AMD GPU's view of pinned memory, the adapter must ask CuPy which GPU that is. */
    if (memory->stream_device == HOST || memory->stream_device >= FIRST_AMD) return false;
    if (purpose == FOR_BYTES) return true;
    if (!is_cupy_s_own(allocation))
        return !PyErr_Occurred() && (purpose == FOR_REQUEST || is_in_gpu_allocation(span));
    if (is_used_again(purpose) && memory->device != HOST)
        remember_location(array, memory->address, memory->device);
    return true;
}

static bool read_cupy(PyObject *array, ReadPurpose purpose, ArrayLayout *layout) {
    PyObject *pointer = GET(array, data);
    PyObject *allocation = pointer ? GET(pointer, mem) : NULL;
    Py_ssize_t address = 0, start, nbytes;
    bool is_usual = allocation && take_integer(GET(pointer, ptr), &address) &&
                    take_integer(GET(allocation, ptr), &start) &&
                    take_integer(GET(allocation, size), &nbytes) &&
                    read_cupy_axes(array, purpose, layout);
    layout->memory.address = address;
    layout->memory.keep = Py_NewRef(array);
    Span span;
    is_usual = is_usual && measure(layout, &span) && lies_within(span, start, nbytes) &&
               locate_cupy(array, allocation, purpose, span, &layout->memory);
    Py_XDECREF(pointer);
    Py_XDECREF(allocation);
    return is_usual;
}

/* PyTorch */

/* These two follow DLPack's ABI of major version 1. */
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DlpackTensor;

typedef struct {
    uint32_t major, minor;
    void *older_api, *allocate, *export_managed, *import_managed;
    int (*describe)(void *object, DlpackTensor *);
} DlpackExchangeApi;

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_ROCM = 10, DLPACK_COMPLEX = 5 };

typedef struct {
    PyTypeObject *type;
    PyObject *increment_versions; /* This is NULL for CuPy's class. */
    const DlpackExchangeApi *dlpack;
} ArrayClass;

static bool read_tensor_by_dlpack(PyObject *tensor, const DlpackExchangeApi *dlpack,
                                  ArrayLayout *layout, bool *on_gpu) {
    DlpackTensor found;
    if (dlpack->describe(tensor, &found) || found.ndim > MAX_AXES ||
        (found.ndim && !found.strides) || found.bits * found.lanes % 8)
        return false;
    layout->memory.address = (uintptr_t)found.data + found.byte_offset;
    layout->itemsize = found.bits * found.lanes / 8;
    layout->ndim = found.ndim;
    for (int axis = 0; axis < found.ndim; axis++)
        layout->shape[axis] = found.shape[axis], layout->strides[axis] = found.strides[axis];
    *on_gpu = found.device_type == DLPACK_CUDA || found.device_type == DLPACK_ROCM;
    return (*on_gpu || found.device_type == DLPACK_CPU) &&
           (found.code != DLPACK_COMPLEX || take_is(CALL(tensor, is_conj), Py_False));
}

/* This is for versions of PyTorch that lack DLPack's table of C functions. */
static bool read_tensor_by_methods(PyObject *tensor, ArrayLayout *layout, bool *on_gpu) {
    Py_ssize_t address;
    if (!take_is(GET(tensor, is_nested), Py_False) ||
        !take_is(CALL(tensor, is_conj), Py_False) ||
        !take_integer(CALL(tensor, data_ptr), &address) ||
        !take_integer(CALL(tensor, element_size), &layout->itemsize) ||
        (layout->ndim = take_axes(GET(tensor, shape), layout->shape)) < 0 ||
        take_axes(CALL(tensor, stride), layout->strides) != layout->ndim)
        return false;
    layout->memory.address = address;
    *on_gpu = take_is(GET(tensor, is_cuda), Py_True);
    return *on_gpu ||
           (!PyErr_Occurred() && take_is(GET(tensor, is_cpu), Py_True));
}

static bool locate_tensor(bool on_gpu, ReadPurpose purpose, Memory *memory) {
    PyObject *storage = memory->keep;
    memory->device = memory->stream_device = recall_location(storage, memory->address);
    if (memory->device != HOST) return true;
    locate_address(memory->address, &memory->device, &memory->stream_device);
    /* Only a storage that PyTorch allocated can be resized. */
    if (is_used_again(purpose) && memory->device != HOST && memory->device < FIRST_AMD &&
        take_is(CALL(storage, resizable), Py_True))
        remember_location(storage, memory->address, memory->device);
    return !PyErr_Occurred() && (!on_gpu || memory->stream_device != HOST);
}

/* Asks PyTorch for a tensor's layout, and checks it against the storage in `memory.keep`. */
static bool ask_for_layout(PyObject *tensor, const ArrayClass *class, ArrayLayout *layout,
                           bool *on_gpu) {
    if (!take_is(CALL(tensor, is_neg), Py_False) ||
        !(class->dlpack ? read_tensor_by_dlpack(tensor, class->dlpack, layout, on_gpu)
                        : read_tensor_by_methods(tensor, layout, on_gpu)))
        return false;
    for (int axis = 0; axis < layout->ndim; axis++)
        if (__builtin_mul_overflow(layout->strides[axis], layout->itemsize, &layout->strides[axis]))
            return false;

    PyObject *storage = layout->memory.keep;
    Py_ssize_t start, nbytes;
    Span span;
    return measure(layout, &span) && take_integer(CALL(storage, data_ptr), &start) &&
           take_integer(CALL(storage, nbytes), &nbytes) && lies_within(span, start, nbytes);
}

static bool read_tensor(PyObject *tensor, const ArrayClass *class, ReadPurpose purpose,
                        ArrayLayout *layout) {
    Memory *memory = &layout->memory;
    memory->increment_versions = Py_NewRef(class->increment_versions);
    bool on_gpu;
    if (!recall_tensor(tensor, layout, &on_gpu)) {
        /* The storage is what must be kept, because a tensor drops it on `tensor.data = ...`. */
        if (!(memory->keep = CALL(tensor, untyped_storage))) return false;
        TensorState state;
        const bool has_state =
            is_used_again(purpose) && copy_tensor_state(tensor, memory->keep, &state);
        if (PyErr_Occurred() || !ask_for_layout(tensor, class, layout, &on_gpu)) return false;
        if (has_state) remember_tensor(tensor, &state, layout, on_gpu);
    }
    return locate_tensor(on_gpu, purpose, memory);
}

/* Any array */

enum { MAX_CLASSES = 8 };
static ArrayClass classes[MAX_CLASSES];
static int class_count;
static PyObject *describer;

/* Returns false if the adapters must read the array. An exception may then be set. */
static bool read_usual_array(PyObject *array, bool writable, ReadPurpose purpose,
                             ArrayLayout *layout) {
    const PyTypeObject *type = Py_TYPE(array);
    if (type == numpy_class) return read_numpy(array, writable, layout);
    for (const ArrayClass *class = classes; class < classes + class_count; class++)
        if (class->type == type)
            return class->increment_versions ? read_tensor(array, class, purpose, layout)
                                             : read_cupy(array, purpose, layout);
    if (type == &PyByteArray_Type || type == &PyBytes_Type || type == &PyMemoryView_Type)
        return read_bytes(array, writable, layout);
    return false;
}

static bool read_by_adapter(PyObject *array, bool writable, ArrayLayout *layout) {
    PyObject *found =
        PyObject_CallFunctionObjArgs(describer, array, writable ? Py_True : Py_False, NULL);
    PyObject *stream, *keep, *shape, *strides, *increment_versions;
    unsigned long long address;
    long long nbytes;
    Memory *memory = &layout->memory;
    const bool is_read =
        found &&
        PyArg_ParseTuple(found, "(KLiiOO)OOnO", &address, &nbytes, &memory->device,
                         &memory->stream_device, &stream, &keep, &shape, &strides,
                         &layout->itemsize, &increment_versions) &&
        (layout->ndim = take_axes(Py_NewRef(shape), layout->shape)) >= 0 &&
        (strides == Py_None || take_axes(Py_NewRef(strides), layout->strides) >= 0);
    if (is_read) {
        if (strides == Py_None) set_contiguous_strides(layout);
        memory->address = address, memory->nbytes = nbytes;
        memory->stream = Py_NewRef(stream), memory->keep = Py_NewRef(keep);
        if (increment_versions != Py_None)
            memory->increment_versions = Py_NewRef(increment_versions);
    }
    Py_XDECREF(found);
    return is_read;
}

bool read_array(PyObject *array, bool writable, ReadPurpose purpose, ArrayLayout *layout) {
    layout->memory = (Memory){.device = HOST};
    if (read_usual_array(array, writable, purpose, layout)) {
        layout->memory.stream = Py_NewRef(Py_None);
        return true;
    }
    memory_release(&layout->memory);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear();
    return read_by_adapter(array, writable, layout);
}

bool refuse_memory(Memory *memory, const char *why) {
    memory_release(memory);
    PyErr_SetString(PyExc_ValueError, why);
    return false;
}

bool read_contiguous(PyObject *buffer, bool writable, ReadPurpose purpose, Memory *memory) {
    ArrayLayout layout;
    if (!read_array(buffer, writable, purpose, &layout)) return false;
    *memory = layout.memory;
    return is_contiguous_from(&layout, 0) ||
           refuse_memory(memory, "the buffer is strided: it must be C-contiguous");
}

/* Registration */

static PyObject *set_describer(PyObject *Py_UNUSED(module), PyObject *function) {
    describer = Py_NewRef(function);
    Py_RETURN_NONE;
}

static PyObject *py_set_state_finder(PyObject *Py_UNUSED(module), PyObject *function) {
    set_state_finder(function);
    Py_RETURN_NONE;
}

static PyObject *add_class(ArrayClass class) {
    if (class_count < MAX_CLASSES) { /* The adapters go on reading any further class. */
        Py_INCREF((PyObject *)class.type);
        Py_XINCREF(class.increment_versions);
        classes[class_count++] = class;
    }
    Py_RETURN_NONE;
}

static PyObject *add_cupy_class(PyObject *Py_UNUSED(module), PyObject *type) {
    return add_class((ArrayClass){.type = (PyTypeObject *)type});
}

static PyObject *add_tensor_class(PyObject *Py_UNUSED(module), PyObject *args) {
    static const char capsule_name[] = "dlpack_exchange_api";
    ArrayClass class = {0};
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OOO", &class.type, &class.increment_versions, &capsule))
        return NULL;
    if (PyCapsule_IsValid(capsule, capsule_name)) {
        /* DLPack requires the table to last as long as the process. */
        const DlpackExchangeApi *dlpack = PyCapsule_GetPointer(capsule, capsule_name);
        if (dlpack->major == 1 && dlpack->describe) class.dlpack = dlpack;
    }
    return add_class(class);
}

static PyMethodDef functions[] = {
    METHOD("set_describer", set_describer, METH_O),
    METHOD("set_state_finder", py_set_state_finder, METH_O),
    METHOD("add_cupy_class", add_cupy_class, METH_O),
    METHOD("add_tensor_class", add_tensor_class, METH_VARARGS),
    {0},
};

static bool find_numpy_class(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    PyObject *version = numpy ? PyObject_GetAttrString(numpy, "__version__") : NULL;
    const char *text = version ? PyUnicode_AsUTF8AndSize(version, NULL) : NULL;
    if (text && atoi(text) <= NEWEST_NUMPY_MAJOR)
        numpy_class = (PyTypeObject *)PyObject_GetAttrString(numpy, "ndarray");
    Py_XDECREF(numpy);
    Py_XDECREF(version);
    return !PyErr_Occurred();
}

bool add_array_readers(PyObject *module) {
#define X(name)                                                                                   \
    if (!(methods.name = PyUnicode_InternFromString(#name))) return false;
    METHODS(X)
#undef X
    return find_numpy_class() && !PyModule_AddFunctions(module, functions);
}
