/* capture.h, for Python. _cuda.pyi documents it. */
#include "calls.h"
#include "capture.h"
#include "rocm/library.h"

typedef struct {
    PyObject_HEAD
    int device, callers_mode;
} Relaxed;

static PyObject *Relaxed_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int device;
    if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
    Relaxed *self = (Relaxed *)PyType_GenericAlloc(type, 0);
    if (self) self->device = device, self->callers_mode = CU_CAPTURE_MODE_RELAXED;
    return (PyObject *)self;
}

/* With no driver in use there is no capture, so none is loaded for this. */
static PyObject *Relaxed_enter(Relaxed *self, PyObject *Py_UNUSED(args)) {
    if (self->device >= 0 && (self->device < FIRST_AMD ? driver_attach() : rocm_attach()))
        self->callers_mode = capture_relax(driver_of(self->device));
    Py_RETURN_NONE;
}

static PyObject *Relaxed_exit(Relaxed *self, PyObject *const *Py_UNUSED(args),
                              Py_ssize_t Py_UNUSED(count)) {
    capture_restore(driver_of(self->device), self->callers_mode);
    Py_RETURN_NONE;
}

static PyMethodDef relaxed_methods[] = {
    METHOD("__enter__", Relaxed_enter, METH_NOARGS),
    METHOD("__exit__", Relaxed_exit, METH_FASTCALL),
    {0},
};
static PyType_Slot relaxed_slots[] = {
    {Py_tp_new, Relaxed_new}, {Py_tp_dealloc, free_object}, {Py_tp_methods, relaxed_methods}, {0},
};

static PyObject *is_capturing(PyObject *Py_UNUSED(module), PyObject *args) {
    int device;
    PyObject *streams;
    if (!PyArg_ParseTuple(args, "iO!", &device, &PyTuple_Type, &streams) || !need_driver(device))
        return NULL;
    ThreadState callers;
    bool found = false;
    int status = driver_push(device, &callers);
    for (Py_ssize_t i = 0; !status && !found && i < PyTuple_Size(streams); i++) {
        CUstream stream = PyLong_AsVoidPtr(PyTuple_GetItem(streams, i));
        if (PyErr_Occurred()) break;
        found = is_capture_error(capture_check(driver_of(device), stream));
    }
    driver_pop(&callers);
    return PyErr_Occurred() ? NULL : unless(status, PyBool_FromLong(found));
}

static PyObject *is_due_to_capture(PyObject *Py_UNUSED(module), PyObject *args) {
    int status;
    return PyArg_ParseTuple(args, "i", &status) ? PyBool_FromLong(is_capture_error(-status)) : NULL;
}

static PyMethodDef functions[] = {
    METHOD("is_capturing", is_capturing, METH_VARARGS),
    METHOD("is_due_to_capture", is_due_to_capture, METH_VARARGS),
    {0},
};

bool add_capture(PyObject *module) {
    return add_type(module, "gpuio.device._gpu.RelaxedCapture", sizeof(Relaxed), relaxed_slots) &&
           !PyModule_AddIntConstant(module, "CAPTURING", -CUDA_ERROR_CAPTURE_UNSUPPORTED) &&
           !PyModule_AddFunctions(module, functions);
}
