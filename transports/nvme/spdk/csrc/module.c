/* The extension module gpuio.transports.nvme.spdk._binding, which _binding.pyi documents. */
#include "binding.h"

#include <spdk/version.h>

#include "spdk_driver.h"

typedef struct {
    PyObject_HEAD
    Controller controller;
} ControllerObject;

static PyObject *raise_status(int status) {
    const char *text = environment_take_error();
    PyObject *arguments = Py_BuildValue("iN", status, PyUnicode_DecodeFSDefault(text));
    if (arguments) PyErr_SetObject(PyExc_OSError, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args) {
    int has_huge_pages, status;
    if (!PyArg_ParseTuple(args, "p", &has_huge_pages)) return NULL;
    WITHOUT_GIL(status = environment_start(has_huge_pages));
    return status ? raise_status(status) : Py_NewRef(Py_None);
}

static PyObject *Controller_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Address address;
    if (!PyArg_ParseTuple(args, "ssssd", &address.transport_id, &address.hostnqn, &address.hostaddr,
                          &address.hostsvcid, &address.timeout_s))
        return NULL;
    ControllerObject *self = (ControllerObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    int status;
    /* Forget any earlier error, so that a failure reports its own. */
    environment_take_error();
    WITHOUT_GIL(status = controller_connect(&self->controller, &address));
    if (!status) return (PyObject *)self;
    Py_DECREF(self);
    return raise_status(status);
}

static PyObject *Controller_namespace(ControllerObject *self, PyObject *args) {
    unsigned nsid;
    if (!PyArg_ParseTuple(args, "I", &nsid)) return NULL;
    struct spdk_nvme_ctrlr *spdk = self->controller.spdk;
    if (!spdk || !spdk_nvme_ctrlr_is_active_ns(spdk, nsid)) Py_RETURN_NONE;
    struct spdk_nvme_ns *ns = spdk_nvme_ctrlr_get_ns(spdk, nsid);
    const char *subsystem = (const char *)spdk_nvme_ctrlr_get_data(spdk)->subnqn;
    return Py_BuildValue("KIIy#", (unsigned long long)spdk_nvme_ns_get_size(ns),
                         spdk_nvme_ns_get_sector_size(ns), spdk_nvme_ns_get_md_size(ns), subsystem,
                         (Py_ssize_t)strnlen(subsystem, SPDK_NVMF_NQN_MAX_LEN));
}

static PyObject *Controller_flush(ControllerObject *self, PyObject *args) {
    unsigned nsid;
    int status;
    if (!PyArg_ParseTuple(args, "I", &nsid)) return NULL;
    WITHOUT_GIL(status = controller_run(&self->controller, nsid, FLUSH, &(Command){0}, 1));
    errno = status;
    return status ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static void release_capsule(PyObject *capsule) { Py_DecRef(PyCapsule_GetContext(capsule)); }

static PyObject *Controller_driver(ControllerObject *self, PyObject *Py_UNUSED(args)) {
    PyObject *capsule = PyCapsule_New(&self->controller.driver, DRIVER_CAPSULE, release_capsule);
    if (capsule) PyCapsule_SetContext(capsule, Py_NewRef((PyObject *)self));
    return capsule;
}

static PyObject *Controller_has_failed(ControllerObject *self, PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(self->controller.failure);
}

static PyObject *Controller_close(ControllerObject *self, PyObject *Py_UNUSED(args)) {
    WITHOUT_GIL(controller_close(&self->controller));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    METHOD("namespace", Controller_namespace, METH_VARARGS),
    METHOD("flush", Controller_flush, METH_VARARGS),
    METHOD("driver", Controller_driver, METH_NOARGS),
    METHOD("has_failed", Controller_has_failed, METH_NOARGS),
    METHOD("close", Controller_close, METH_NOARGS),
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, Controller_new}, {Py_tp_dealloc, free_object}, {Py_tp_methods, methods}, {0}};
static PyMethodDef functions[] = {METHOD("start", start, METH_VARARGS), {0}};

#define MODULE "gpuio.transports.nvme.spdk._binding"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = MODULE, .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__binding(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && add_type(module, MODULE ".Controller", sizeof(ControllerObject), slots) &&
        !PyModule_AddStringConstant(module, "VERSION", SPDK_VERSION_STRING) &&
        !PyModule_AddIntConstant(module, "COMMAND_BYTES", COMMAND_BYTES))
        return module;
    Py_XDECREF(module);
    return NULL;
}
