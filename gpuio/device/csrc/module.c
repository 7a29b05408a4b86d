/* The extension module gpuio.device._gpu. _gpu.pyi documents it.
 *
 * The files of this folder:
 * - device.h is the interface for the C code of transports. They also include binding.h, threads.h,
 *   completion_queue.h and py_completion_queue.h. buffers.h is the interface for the planners.
 * - array_readers.c reads the layouts of arrays, and locate.c asks the drivers where they are.
 *   tensor_cache.c remembers those of tensors, and layers.c reads a list of arrays as rows.
 * - driver.c loads libcuda, and rocm/ gives HIP the same interface. capture.h keeps calls of either
 *   from invalidating a graph capture.
 * - staging.c manages pinned slots, and copy.c copies between them and a GPU.
 * - fence.c waits for the application's GPU work.
 * - line_cache.h is the cache of on-demand arrays, and isolated_pieces.c helps to plan its reads.
 * - copy_table.h, pattern.h, permutation.h and crc32.h are shared with the kernels in the folder
 *   above. host_permute.c and host_crc32.c do on the host what the last two's kernels do.
 * - This file and py_*.c are the Python bindings. */
#include "binding.h"

#include "array_readers.h"
#include "fence.h"
#include "host_permute.h"
#include "locate.h"
#include "py_array_table.h"
#include "py_buffers.h"
#include "host_crc32.h"
#include "py_crc32.h"
#include "py_line_cache.h"
#include "py_dlpack.h"
#include "py_driver.h"
#include "capture.h"
#include "py_extents.h"
#include "py_streams.h"
#include "rocm/hip_loader.h"
#include "staging.h"

/* Staging */

typedef struct {
    PyObject_HEAD
    Staging *staging;
} StagingObject;

static PyTypeObject *staging_type;

static PyObject *Staging_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int device, node;
    const unsigned char *cpus;
    Py_ssize_t budget_bytes, cpu_count;
    if (!PyArg_ParseTuple(args, "iniy#", &device, &budget_bytes, &node, &cpus, &cpu_count) ||
        !require_driver(device))
        return NULL;
    StagingObject *self = (StagingObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (!(self->staging = staging_new(device, budget_bytes))) {
        free_object(self);
        return PyErr_NoMemory();
    }
    self->staging->node = node;
    for (Py_ssize_t cpu = 0; cpu < cpu_count; cpu++)
        if (cpus[cpu]) CPU_SET(cpu, &self->staging->cpus);
    return (PyObject *)self;
}

static void Staging_dealloc(StagingObject *self) {
    WITHOUT_GIL(staging_close(self->staging));
    /* If memory is still pinned in place, a worker will use the Staging to unpin it. */
    if (!self->staging->in_place_bytes) free(self->staging);
    free_object(self);
}

static PyObject *Staging_close(StagingObject *self, PyObject *Py_UNUSED(args)) {
    WITHOUT_GIL(staging_close(self->staging));
    Py_RETURN_NONE;
}

static PyObject *Staging_usage(StagingObject *self, PyObject *Py_UNUSED(args)) {
    size_t pinned = self->staging->pinned_bytes, in_place = self->staging->in_place_bytes;
    return Py_BuildValue("nn", pinned, in_place);
}

static PyMethodDef staging_methods[] = {
    METHOD("close", Staging_close, METH_NOARGS),
    METHOD("usage", Staging_usage, METH_NOARGS),
    {0},
};
static PyType_Slot staging_slots[] = {
    {Py_tp_new, Staging_new},
    {Py_tp_dealloc, Staging_dealloc},
    {Py_tp_methods, staging_methods},
    {0},
};

/* FenceWatcher */

typedef struct {
    PyObject_HEAD
    FenceWatcher watcher;
} FenceWatcherObject;

static PyObject *FenceWatcher_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                             PyObject *Py_UNUSED(keywords)) {
    FenceWatcherObject *self = (FenceWatcherObject *)PyType_GenericAlloc(type, 0);
    if (self && !watcher_open(&self->watcher)) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void FenceWatcher_dealloc(FenceWatcherObject *self) {
    WITHOUT_GIL(watcher_close(&self->watcher));
    free_object(self);
}

static PyObject *FenceWatcher_close(FenceWatcherObject *self, PyObject *Py_UNUSED(args)) {
    WITHOUT_GIL(watcher_close(&self->watcher));
    Py_RETURN_NONE;
}

static PyObject *FenceWatcher_fileno(FenceWatcherObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(self->watcher.passed.fd);
}

static PyObject *FenceWatcher_add(FenceWatcherObject *self, PyObject *const *args,
                                  Py_ssize_t count) {
    enum { DEVICE, HANDLE, IS_EVENT, NUMBER, ALL };
    uint64_t values[ALL];
    if (!parse_integers(args, count, ALL, ALL, values) || !require_driver(values[DEVICE]))
        return NULL;
    int status = watcher_add(&self->watcher, values[DEVICE], (void *)values[HANDLE],
                             values[IS_EVENT], values[NUMBER]);
    return PyLong_FromLong(status);
}

static PyObject *FenceWatcher_are_done(FenceWatcherObject *self, PyObject *sync_points) {
    const Py_ssize_t count = PySequence_Size(sync_points);
    bool is_done = count >= 0;
    for (Py_ssize_t i = 0; is_done && i < count; i++) {
        int device, is_event;
        unsigned long long handle;
        PyObject *point = PySequence_GetItem(sync_points, i);
        is_done = point && PyArg_ParseTuple(point, "iKp", &device, &handle, &is_event) &&
                  require_driver(device) &&
                  !watcher_add(&self->watcher, device, (void *)handle, is_event, -1);
        Py_XDECREF(point);
    }
    /* The caller goes on to `add`, which reports a driver that is missing. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_ImportError)) PyErr_Clear();
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_done);
}

static PyObject *FenceWatcher_drain(FenceWatcherObject *self, PyObject *Py_UNUSED(args)) {
    PyObject *passed = PyList_New(0);
    for (Completion *completion = completion_queue_take_all(&self->watcher.passed); completion;) {
        Fence *fence = (Fence *)completion;
        completion = completion->next;
        append_or_drop(&passed, Py_BuildValue("li", fence->number, -fence->status));
        free(fence);
    }
    return passed;
}

static PyMethodDef watcher_methods[] = {
    METHOD("add", FenceWatcher_add, METH_FASTCALL),
    METHOD("are_done", FenceWatcher_are_done, METH_O),
    METHOD("drain", FenceWatcher_drain, METH_NOARGS),
    METHOD("fileno", FenceWatcher_fileno, METH_NOARGS),
    METHOD("close", FenceWatcher_close, METH_NOARGS),
    {0},
};
static PyType_Slot watcher_slots[] = {
    {Py_tp_new, FenceWatcher_new},
    {Py_tp_dealloc, FenceWatcher_dealloc},
    {Py_tp_methods, watcher_methods},
    {0},
};

/* Functions */

enum {
    CAPTURE_POLL_NS = 1000000,
    /* The event loop permutes this many bytes itself, and might wait long to get the GIL back. */
    MAX_PERMUTED_WITH_GIL = 64 << 10,
};

static PyObject *locate(PyObject *Py_UNUSED(module), PyObject *address) {
    int device, stream_device;
    locate_address(PyLong_AsUnsignedLongLong(address), &device, &stream_device);
    if (PyErr_Occurred()) return NULL;
    PyObject *first = PyLong_FromLong(device), *second = PyLong_FromLong(stream_device);
    PyObject *result = first && second ? PyTuple_Pack(2, first, second) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(second);
    return result;
}

static PyObject *py_permute_on_host(PyObject *Py_UNUSED(module), PyObject *packed) {
    const PermuteTask *task = (PermuteTask *)PyBytes_AsString(packed);
    if (!task) return NULL;
    const int64_t nbytes = ((const int64_t *)task->table)[2 * task->piece_count - 1];
    if (nbytes <= MAX_PERMUTED_WITH_GIL) permute_on_host(task);
    else WITHOUT_GIL(permute_on_host(task));
    Py_RETURN_NONE;
}

static PyObject *enter(PyObject *Py_UNUSED(module), PyObject *args) {
    int device, status;
    if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
    /* The callers go on to call CUDA, which cannot use an AMD GPU. */
    if (device >= FIRST_AMD) return PyLong_FromLong(ENOTSUP);
    if (!require_driver(device)) return NULL;
    status = driver_enter(device);
    return PyLong_FromLong(-status);
}

static PyObject *has_context(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    CUcontext current = NULL;
    if (driver_attach()) cu.CtxGetCurrent(&current);
    return PyBool_FromLong(current != NULL);
}

static PyObject *clear_context(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    if (driver_attach()) cu.CtxSetCurrent(NULL);
    Py_RETURN_NONE;
}

static PyObject *bind_thread(PyObject *Py_UNUSED(module), PyObject *object) {
    if (object != Py_None && Py_TYPE(object) != staging_type)
        return PyErr_Format(PyExc_TypeError, "a Staging or None is needed");
    staging_bind_thread(object == Py_None ? NULL : ((StagingObject *)object)->staging);
    Py_RETURN_NONE;
}

static PyObject *await_default_stream(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    if (!require_driver(0)) return NULL;
    WITHOUT_GIL({
        while (is_capture_error(capture_check(&cu, NULL))) sleep_ns(CAPTURE_POLL_NS);
        cu.StreamSynchronize(NULL);
    });
    Py_RETURN_NONE;
}

static PyObject *allocate(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t bytes;
    CUdeviceptr address = 0;
    if (!PyArg_ParseTuple(args, "n", &bytes) || !require_driver(0)) return NULL;
    WITHOUT_GIL(cu.MemAlloc(&address, bytes));
    return PyLong_FromUnsignedLongLong(address);
}

static PyObject *error_name(PyObject *Py_UNUSED(module), PyObject *args) {
    int result;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "i", &result)) return NULL;
    int device = result & FROM_HIP ? FIRST_AMD : 0;
    if (!require_driver(device)) return NULL;
    driver_of(device)->GetErrorName(result, &name);
    return name ? PyUnicode_FromString(name) : PyUnicode_FromFormat("CUDA error %d", result);
}

static PyObject *before_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    driver_before_fork();
    rocm_before_fork();
    Py_RETURN_NONE;
}

static PyObject *after_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    driver_after_fork();
    rocm_after_fork();
    Py_RETURN_NONE;
}

static PyObject *lost_to_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(driver_lost_to_fork);
}

static PyObject *expect_hip(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    rocm_is_expected = true;
    Py_RETURN_NONE;
}

static PyObject *has_hip(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(rocm_find());
}

static PyObject *hip_error(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyUnicode_DecodeFSDefault(rocm_error());
}

static PyObject *set_copy_kernel(PyObject *Py_UNUSED(module), PyObject *ptx) {
    if (!(copy_kernel_ptx = PyBytes_AsString(ptx))) return NULL;
    Py_INCREF(ptx); /* The bytes must last as long as the process. */
    Py_RETURN_NONE;
}

static Staging *unwrap(void *object) {
    if (Py_TYPE((PyObject *)object) == staging_type) return ((StagingObject *)object)->staging;
    PyErr_SetString(PyExc_TypeError, "expected a Staging");
    return NULL;
}

static int enter_device(int device) { return -driver_enter(device); }

static DeviceApi api = {
    .unwrap = unwrap,
    .chunk_bytes = staging_chunk_bytes,
    .slot_bytes = staging_slot_bytes,
    .recently_urgent = staging_recently_urgent,
    .bind_thread = staging_bind_thread,
    .enter = enter_device,
    .acquire = staging_acquire,
    .acquire_bare = staging_acquire_bare,
    .pin_in_place = staging_pin_in_place,
    .release = staging_release,
    .start = copy_start,
    .finish = copy_finish,
    .try_acquire = staging_try_acquire,
    .try_copy = copy_try,
    .try_start = copy_try_start,
    .crc32_term = host_crc32_term,
};

static PyMethodDef functions[] = {
    METHOD("locate", locate, METH_O),
    METHOD("permute_on_host", py_permute_on_host, METH_O),
    METHOD("enter", enter, METH_VARARGS),
    METHOD("has_context", has_context, METH_NOARGS),
    METHOD("clear_context", clear_context, METH_NOARGS),
    METHOD("bind_thread", bind_thread, METH_O),
    METHOD("await_default_stream", await_default_stream, METH_NOARGS),
    METHOD("allocate", allocate, METH_VARARGS),
    METHOD("error_name", error_name, METH_VARARGS),
    METHOD("before_fork", before_fork, METH_NOARGS),
    METHOD("after_fork", after_fork, METH_NOARGS),
    METHOD("lost_to_fork", lost_to_fork, METH_NOARGS),
    METHOD("expect_hip", expect_hip, METH_NOARGS),
    METHOD("has_hip", has_hip, METH_NOARGS),
    METHOD("hip_error", hip_error, METH_NOARGS),
    METHOD("set_copy_kernel", set_copy_kernel, METH_O),
    {0},
};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "gpuio.device._gpu", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__gpu(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && add_driver_functions(module) && add_line_cache(module) && add_extents(module) &&
        add_capture(module) && add_array_readers(module) && add_buffers(module) &&
        add_streams(module) && add_dlpack(module) && add_crc32(module) && add_array_table(module) &&
        (staging_type =
             add_type(module, "gpuio.device._gpu.Staging", sizeof(StagingObject), staging_slots)) &&
        add_type(module, "gpuio.device._gpu.FenceWatcher", sizeof(FenceWatcherObject),
                 watcher_slots) &&
        !PyModule_AddIntConstant(module, "NOT_READY", CUDA_ERROR_NOT_READY) &&
        !PyModule_AddIntMacro(module, FIRST_AMD) &&
        !PyModule_AddObject(module, "api", PyCapsule_New(&api, DEVICE_API, NULL)))
        return module;
    Py_XDECREF(module);
    return NULL;
}
