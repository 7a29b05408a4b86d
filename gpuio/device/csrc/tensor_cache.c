#include "tensor_cache.h"

#include <string.h>

enum {
    /* PyTorch keeps the shape and the strides of more axes than this in another object. */
    MAX_REMEMBERED_AXES = 5,
    SET_BITS = 8,
    WAYS = 4,
};

/* This is a `StatePlace` of _tensor_state.py. */
typedef struct {
    Py_ssize_t pointer_offset, nbytes;
} StatePlace;

static StatePlace of_tensors, of_storages; /* These are zero unless tensors can be remembered. */
static PyObject *storage_class, *state_finder;

typedef struct {
    PyObject *weak_storage;
    uint64_t address;
    int64_t nbytes;
    int ndim;
    bool on_gpu;
    Py_ssize_t itemsize, shape[MAX_REMEMBERED_AXES], strides[MAX_REMEMBERED_AXES];
    TensorState state;
} Entry;

/* A tensor's C++ object may have its entry in any way of one set. The ways are replaced in turn. */
typedef struct {
    const void *tensor_objects[WAYS];
    unsigned next_way;
} Set;

static Set sets[1 << SET_BITS];
static Entry entries[1 << SET_BITS][WAYS];

static const void *object_of(PyObject *wrapper, StatePlace place) {
    return *(const void **)((const char *)wrapper + place.pointer_offset);
}

static size_t set_of(const void *tensor_object) {
    return (uintptr_t)tensor_object * UINT64_C(0x9E3779B97F4A7C15) >> (64 - SET_BITS);
}

static Entry *find_entry(const void *tensor_object) {
    const size_t set = set_of(tensor_object);
    for (int way = 0; way < WAYS; way++)
        if (sets[set].tensor_objects[way] == tensor_object) return &entries[set][way];
    return NULL;
}

static Entry *add_entry(const void *tensor_object) {
    const size_t set = set_of(tensor_object), way = sets[set].next_way++ % WAYS;
    sets[set].tensor_objects[way] = tensor_object;
    return &entries[set][way];
}

/* These two read only the objects of the tensor and the storage that they are given, which are
 * alive. The state's own pointers may be stale. */

static bool tensor_has(PyObject *tensor, const TensorState *state) {
    const void *object = object_of(tensor, of_tensors);
    return object == state->tensor_object && !memcmp(object, state->tensor, of_tensors.nbytes);
}

static bool storage_has(PyObject *storage, const TensorState *state) {
    const void *object = object_of(storage, of_storages);
    return object == state->storage_object && !memcmp(object, state->storage, of_storages.nbytes);
}

bool recall_tensor(PyObject *tensor, ArrayLayout *layout, bool *on_gpu) {
    const Entry *entry = of_tensors.nbytes ? find_entry(object_of(tensor, of_tensors)) : NULL;
    if (!entry || !tensor_has(tensor, &entry->state)) return false;
    /* The tensor's state holds the address of its storage's object. So if the remembered storage is
     * alive and still has that object, it is the tensor's. */
    PyObject *storage = PyObject_CallNoArgs(entry->weak_storage);
    if (!storage || storage == Py_None || !storage_has(storage, &entry->state)) {
        Py_XDECREF(storage);
        PyErr_Clear();
        return false;
    }
    layout->memory.keep = storage;
    layout->memory.address = entry->address, layout->memory.nbytes = entry->nbytes;
    layout->ndim = entry->ndim, layout->itemsize = entry->itemsize;
    memcpy(layout->shape, entry->shape, sizeof entry->shape);
    memcpy(layout->strides, entry->strides, sizeof entry->strides);
    *on_gpu = entry->on_gpu;
    return true;
}

/* Asks where the state is. This is done once, and no tensor is remembered meanwhile. */
static void find_state(void) {
    PyObject *finder = state_finder;
    state_finder = NULL;
    PyObject *found = PyObject_CallFunction(finder, "ii", MAX_TENSOR_STATE_BYTES,
                                            MAX_STORAGE_STATE_BYTES);
    StatePlace tensors, storages;
    PyObject *class;
    if (found && found != Py_None &&
        PyArg_ParseTuple(found, "(nn)(nn)O", &tensors.pointer_offset, &tensors.nbytes,
                         &storages.pointer_offset, &storages.nbytes, &class))
        of_tensors = tensors, of_storages = storages, storage_class = Py_NewRef(class);
    Py_XDECREF(found);
    Py_DECREF(finder);
}

bool copy_tensor_state(PyObject *tensor, PyObject *storage, TensorState *state) {
    if (state_finder) find_state();
    /* A mode, or an attribute of the tensor, can make `untyped_storage` return any object. */
    if ((PyObject *)Py_TYPE(storage) != storage_class) return false;
    state->tensor_object = object_of(tensor, of_tensors);
    state->storage_object = object_of(storage, of_storages);
    memcpy(state->tensor, state->tensor_object, of_tensors.nbytes);
    memcpy(state->storage, state->storage_object, of_storages.nbytes);
    return true;
}

/* Returns whether the storage is the tensor's own. Another thread may have swapped it. */
static bool names_its_storage(const TensorState *state) {
    const size_t step = sizeof state->storage_object;
    for (Py_ssize_t at = 0; at < of_tensors.nbytes; at += step)
        if (!memcmp(state->tensor + at, &state->storage_object, step)) return true;
    return false;
}

void remember_tensor(PyObject *tensor, const TensorState *state, const ArrayLayout *layout,
                     bool on_gpu) {
    PyObject *storage = layout->memory.keep;
    if (layout->ndim > MAX_REMEMBERED_AXES || !names_its_storage(state) ||
        !tensor_has(tensor, state) || !storage_has(storage, state))
        return;
    PyObject *weak_storage = PyWeakref_NewRef(storage, NULL);
    if (!weak_storage) return PyErr_Clear();
    Entry *entry = find_entry(state->tensor_object);
    if (!entry) entry = add_entry(state->tensor_object);
    Py_XDECREF(entry->weak_storage);
    entry->weak_storage = weak_storage;
    entry->address = layout->memory.address, entry->nbytes = layout->memory.nbytes;
    entry->ndim = layout->ndim, entry->itemsize = layout->itemsize;
    memcpy(entry->shape, layout->shape, layout->ndim * sizeof *entry->shape);
    memcpy(entry->strides, layout->strides, layout->ndim * sizeof *entry->strides);
    entry->on_gpu = on_gpu;
    entry->state = *state;
}

void set_state_finder(PyObject *function) { state_finder = Py_NewRef(function); }
