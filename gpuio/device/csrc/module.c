/* gpuio.device._gpu: the device layer as Python sees it. _cuda.pyi documents it. */
#include "binding.h"

#include "fence.h"
#include "cache.h"
#include "calls.h"
#include "capture.h"
#include "extents.h"
#include "rocm/library.h"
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
        !need_driver(device))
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
    if (!self->staging->borrowed_bytes) free(self->staging); /* else a worker is yet to unpin */
    free_object(self);
}

static PyObject *Staging_close(StagingObject *self, PyObject *Py_UNUSED(args)) {
    WITHOUT_GIL(staging_close(self->staging));
    Py_RETURN_NONE;
}

static PyObject *Staging_usage(StagingObject *self, PyObject *Py_UNUSED(args)) {
    size_t pinned = self->staging->pinned_bytes, borrowed = self->staging->borrowed_bytes;
    return Py_BuildValue("nn", pinned, borrowed);
}

static PyMethodDef staging_methods[] = {
    METHOD("close", Staging_close, METH_NOARGS),
    METHOD("usage", Staging_usage, METH_NOARGS),
    {0},
};
static PyType_Slot staging_slots[] = {
    {Py_tp_new, Staging_new}, {Py_tp_dealloc, Staging_dealloc}, {Py_tp_methods, staging_methods}, {0},
};

/* Watcher */

typedef struct {
    PyObject_HEAD
    Watcher watcher;
} WatcherObject;

static PyObject *Watcher_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                             PyObject *Py_UNUSED(keywords)) {
    WatcherObject *self = (WatcherObject *)PyType_GenericAlloc(type, 0);
    if (self && !watcher_open(&self->watcher)) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void Watcher_dealloc(WatcherObject *self) {
    WITHOUT_GIL(watcher_close(&self->watcher));
    free_object(self);
}

static PyObject *Watcher_close(WatcherObject *self, PyObject *Py_UNUSED(args)) {
    WITHOUT_GIL(watcher_close(&self->watcher));
    Py_RETURN_NONE;
}

static PyObject *Watcher_fileno(WatcherObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(self->watcher.passed.fd);
}

static PyObject *Watcher_add(WatcherObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { DEVICE, HANDLE, IS_EVENT, NUMBER, ALL };
    uint64_t of[ALL];
    if (!take_integers(args, count, ALL, ALL, of) || !need_driver(of[DEVICE])) return NULL;
    int status = watcher_add(&self->watcher, of[DEVICE], (void *)of[HANDLE], of[IS_EVENT], of[NUMBER]);
    return PyLong_FromLong(status);
}

static PyObject *Watcher_drain(WatcherObject *self, PyObject *Py_UNUSED(args)) {
    PyObject *passed = PyList_New(0);
    for (Letter *letter = mailbox_take_all(&self->watcher.passed); letter;) {
        Fence *fence = (Fence *)letter;
        letter = letter->next;
        append_or_drop(&passed, Py_BuildValue("li", fence->number, -fence->status));
        free(fence);
    }
    return passed;
}

static PyMethodDef watcher_methods[] = {
    METHOD("add", Watcher_add, METH_FASTCALL),
    METHOD("drain", Watcher_drain, METH_NOARGS),
    METHOD("fileno", Watcher_fileno, METH_NOARGS),
    METHOD("close", Watcher_close, METH_NOARGS),
    {0},
};
static PyType_Slot watcher_slots[] = {
    {Py_tp_new, Watcher_new}, {Py_tp_dealloc, Watcher_dealloc}, {Py_tp_methods, watcher_methods}, {0},
};

/* Functions */

enum { HOST = -1, CAPTURE_POLL_NS = 1000000 };

static inline bool is_known_to(const Driver *gpu, CUdeviceptr address, int *owner, int *user) {
    int type = 0, managed = 0, ordinal = HOST;
    int wanted[] = {CU_POINTER_MEMORY_TYPE, CU_POINTER_IS_MANAGED, CU_POINTER_DEVICE_ORDINAL};
    void *answers[] = {&type, &managed, &ordinal};
    if (gpu->PointerGetAttributes(3, wanted, answers, address) || !type) return false;
    *user = ordinal;
    if (type != CU_MEMORY_HOST || managed) *owner = ordinal;
    else if (!gpu->CtxGetDevice(&ordinal)) *user = ordinal;
    return true;
}

/* The GPU that owns an address, and the GPU whose streams may be using it. */
static void locate_address(CUdeviceptr address, int *owner, int *user) {
    *owner = *user = HOST;
    if (driver_attach() && is_known_to(&cu, address, owner, user)) return;
    if (rocm_is_expected && rocm_attach()) is_known_to(&rocm, address, owner, user);
}

static PyObject *locate(PyObject *Py_UNUSED(module), PyObject *address) {
    int owner, user;
    locate_address(PyLong_AsUnsignedLongLong(address), &owner, &user);
    if (PyErr_Occurred()) return NULL;
    PyObject *first = PyLong_FromLong(owner), *second = PyLong_FromLong(user);
    PyObject *result = first && second ? PyTuple_Pack(2, first, second) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(second);
    return result;
}

static PyObject *truth(bool value) { return value ? Py_True : Py_False; }

static PyObject *inspect(PyObject *Py_UNUSED(module), PyObject *object) {
    Py_buffer view;
    int owner, user;
    if (PyObject_GetBuffer(object, &view, PyBUF_STRIDES) < 0) return NULL;
    locate_address((uintptr_t)view.buf, &owner, &user);
    /* Py_BuildValue would take as long as the rest of this function. */
    PyObject *address = PyLong_FromVoidPtr(view.buf), *bytes = PyLong_FromSsize_t(view.len);
    PyObject *gpu = PyLong_FromLong(user), *result = NULL;
    if (address && bytes && gpu)
        result = PyTuple_Pack(6, address, bytes, truth(PyBuffer_IsContiguous(&view, 'C')),
                              truth(view.readonly), gpu, truth(is_plainly_in_bounds(object, &view)));
    Py_XDECREF(address);
    Py_XDECREF(bytes);
    Py_XDECREF(gpu);
    PyBuffer_Release(&view);
    return result;
}

static PyObject *enter(PyObject *Py_UNUSED(module), PyObject *args) {
    int device, status;
    if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
    if (device >= FIRST_AMD) return PyLong_FromLong(ENOTSUP); /* its callers go on to call CUDA */
    if (!need_driver(device)) return NULL;
    status = driver_enter(device);
    return PyLong_FromLong(-status);
}

static PyObject *has_entered(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    CUcontext current = NULL;
    if (driver_attach()) cu.CtxGetCurrent(&current);
    return PyBool_FromLong(current != NULL);
}

static PyObject *leave(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    if (driver_attach()) cu.CtxSetCurrent(NULL);
    Py_RETURN_NONE;
}

static PyObject *settle(PyObject *Py_UNUSED(module), PyObject *near) {
    if (near != Py_None && Py_TYPE(near) != staging_type)
        return PyErr_Format(PyExc_TypeError, "a Staging or None is needed");
    staging_settle(near == Py_None ? NULL : ((StagingObject *)near)->staging);
    Py_RETURN_NONE;
}

static PyObject *await_default_stream(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    if (!need_driver(0)) return NULL;
    WITHOUT_GIL({
        while (is_capture_error(capture_check(&cu, NULL))) nap(CAPTURE_POLL_NS);
        cu.StreamSynchronize(NULL);
    });
    Py_RETURN_NONE;
}

static PyObject *allocate(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t bytes;
    CUdeviceptr address = 0;
    if (!PyArg_ParseTuple(args, "n", &bytes) || !need_driver(0)) return NULL;
    WITHOUT_GIL(cu.MemAlloc(&address, bytes));
    return PyLong_FromUnsignedLongLong(address);
}

static PyObject *error_name(PyObject *Py_UNUSED(module), PyObject *args) {
    int result;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "i", &result)) return NULL;
    int device = result & FROM_HIP ? FIRST_AMD : 0;
    if (!need_driver(device)) return NULL;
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

static PyObject *is_lost(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(driver_is_lost);
}

static PyObject *expect_hip(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    rocm_is_expected = true;
    Py_RETURN_NONE;
}

static PyObject *has_hip(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(rocm_find());
}

static PyObject *hip_refusal(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyUnicode_DecodeFSDefault(rocm_refusal());
}

static PyObject *set_kernel(PyObject *Py_UNUSED(module), PyObject *ptx) {
    if (!(copy_kernel_ptx = PyBytes_AsString(ptx))) return NULL;
    Py_INCREF(ptx); /* for the life of the process */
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
    .is_hurried = staging_is_hurried,
    .settle = staging_settle,
    .enter = enter_device,
    .acquire = staging_acquire,
    .acquire_bare = staging_acquire_bare,
    .borrow = staging_borrow,
    .release = staging_release,
    .start = copy_start,
    .finish = copy_finish,
    .try_acquire = staging_try_acquire,
    .try_copy = copy_try,
};

static PyMethodDef functions[] = {
    METHOD("locate", locate, METH_O),
    METHOD("inspect", inspect, METH_O),
    METHOD("enter", enter, METH_VARARGS),
    METHOD("has_entered", has_entered, METH_NOARGS),
    METHOD("leave", leave, METH_NOARGS),
    METHOD("settle", settle, METH_O),
    METHOD("await_default_stream", await_default_stream, METH_NOARGS),
    METHOD("allocate", allocate, METH_VARARGS),
    METHOD("error_name", error_name, METH_VARARGS),
    METHOD("before_fork", before_fork, METH_NOARGS),
    METHOD("after_fork", after_fork, METH_NOARGS),
    METHOD("is_lost", is_lost, METH_NOARGS),
    METHOD("expect_hip", expect_hip, METH_NOARGS),
    METHOD("has_hip", has_hip, METH_NOARGS),
    METHOD("hip_refusal", hip_refusal, METH_NOARGS),
    METHOD("set_kernel", set_kernel, METH_O),
    {0},
};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "gpuio.device._gpu", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__gpu(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && add_calls(module) && add_cache(module) && add_extents(module) &&
        add_capture(module) &&
        (staging_type = add_type(module, "gpuio.device._gpu.Staging", sizeof(StagingObject),
                                 staging_slots)) &&
        add_type(module, "gpuio.device._gpu.Watcher", sizeof(WatcherObject), watcher_slots) &&
        !PyModule_AddIntConstant(module, "NOT_READY", CUDA_ERROR_NOT_READY) &&
        !PyModule_AddIntMacro(module, FIRST_AMD) &&
        !PyModule_AddObject(module, "api", PyCapsule_New(&api, DEVICE_API, NULL)))
        return module;
    Py_XDECREF(module);
    return NULL;
}
