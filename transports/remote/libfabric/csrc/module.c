/* The Python module. _binding.pyi documents it. */
#include "binding.h"

#include <rdma/fi_cm.h>

#include "endpoint.h"

typedef struct {
    PyObject_HEAD
    Endpoint endpoint;
    pid_t owner; /* The process that opened it, or 0 once it is closed. */
} EndpointObject;

static PyObject *raise_status(int status, const char *step) {
    PyObject *message = PyUnicode_FromFormat("%s: %s", step, fi_strerror(-status));
    PyObject *arguments = Py_BuildValue("iN", -status < FI_ERRNO_OFFSET ? -status : EIO, message);
    if (arguments) PyErr_SetObject(PyExc_OSError, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

static bool parse_query(PyObject *args, ProviderQuery *query) {
    return PyArg_ParseTuple(args, "szpp", &query->provider, &query->node, &query->registers,
                            &query->for_gpu);
}

/* A forked child must not use an endpoint: the child has no progress thread, and shares the
 * provider's descriptors with its parent. */
static bool is_open(EndpointObject *self) { return self->owner == getpid(); }

static Endpoint *endpoint_or_raise(EndpointObject *self) {
    if (is_open(self)) return &self->endpoint;
    PyErr_SetString(PyExc_ValueError, "the endpoint is closed");
    return NULL;
}

static bool close_if_open(EndpointObject *self) {
    bool is_released = true;
    if (is_open(self)) {
        self->owner = 0;
        WITHOUT_GIL(is_released = endpoint_close(&self->endpoint));
    }
    return is_released;
}

static PyObject *Endpoint_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    ProviderQuery query;
    if (!parse_query(args, &query)) return NULL;
    EndpointObject *self = (EndpointObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    const char *step;
    int status;
    self->owner = getpid();
    WITHOUT_GIL(status = endpoint_open(&self->endpoint, &query, &step));
    if (!status) return (PyObject *)self;
    Py_DECREF(self);
    return raise_status(status, step);
}

static void Endpoint_dealloc(EndpointObject *self) {
    close_if_open(self);
    free_object(self);
}

static PyObject *Endpoint_close(EndpointObject *self, PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(close_if_open(self));
}

static PyObject *Endpoint_describe(EndpointObject *self, PyObject *Py_UNUSED(args)) {
    Endpoint *endpoint = endpoint_or_raise(self);
    if (!endpoint) return NULL;
    char address[FI_NAME_MAX];
    size_t bytes = sizeof address;
    int status = fi_getname(&endpoint->ep->fid, address, &bytes);
    if (status) return raise_status(status, "fi_getname");
    return Py_BuildValue("y#zN", address, (Py_ssize_t)bytes, endpoint->info->domain_attr->name,
                         PyBool_FromLong(endpoint->reaches_gpu));
}

static PyObject *Endpoint_connect(EndpointObject *self, PyObject *args) {
    const char *address;
    Py_ssize_t bytes;
    int status;
    if (!PyArg_ParseTuple(args, "y#", &address, &bytes) || !endpoint_or_raise(self)) return NULL;
    WITHOUT_GIL(status = endpoint_connect(&self->endpoint, address, bytes));
    return status ? raise_status(status, "fi_av_insert") : Py_NewRef(Py_None);
}

static bool read_spans(PyObject *spans, Batch *batch) {
    for (size_t i = 0; i < batch->count; i++) {
        unsigned long long address;
        Py_ssize_t bytes;
        if (!PyArg_Parse(PyList_GetItem(spans, i), "(Kn)", &address, &bytes)) return false;
        if (bytes <= 0) return PyErr_SetString(PyExc_ValueError, "a span is empty"), false;
        batch->messages[i].address = (char *)address;
        batch->messages[i].bytes = bytes;
    }
    return true;
}

static PyObject *Endpoint_submit(EndpointObject *self, PyObject *args) {
    unsigned long long number, first_tag;
    int sending, device, status = 0;
    PyObject *spans;
    if (!PyArg_ParseTuple(args, "KpKiO!", &number, &sending, &first_tag, &device, &PyList_Type,
                          &spans) || !endpoint_or_raise(self))
        return NULL;
    if (!PyList_Size(spans)) return PyErr_Format(PyExc_ValueError, "there is no span");
    Endpoint *endpoint = &self->endpoint;
    Batch *batch = batch_new(endpoint, PyList_Size(spans));
    if (!batch) return PyErr_NoMemory();
    batch->number = number;
    batch->first_tag = first_tag;
    batch->sending = sending;
    batch->device = device;
    if (!read_spans(spans, batch)) return batch_free(batch), NULL;

    if (must_register(endpoint, device))
        WITHOUT_GIL(status = batch_register(endpoint, batch, device));
    if (status) {
        if (!batch_unregister(batch)) batch_free(batch); /* Otherwise the close tries again. */
        return raise_status(status, "fi_mr_regattr");
    }
    completion_queue_post(&endpoint->submitted, &batch->node);
    return Py_NewRef(Py_None);
}

static PyObject *Endpoint_drain(EndpointObject *self, PyObject *Py_UNUSED(args)) {
    Endpoint *endpoint = endpoint_or_raise(self);
    if (!endpoint) return NULL;
    PyObject *numbers = PyList_New(0);
    for (Completion *node = completion_queue_take_all(&endpoint->completed), *next; node; node = next) {
        next = node->next;
        append_or_drop(&numbers, PyLong_FromUnsignedLongLong(((Batch *)node)->number));
        batch_free((Batch *)node);
    }
    int failure = endpoint->failure;
    return Py_BuildValue("Nz", numbers, failure ? fi_strerror(-failure) : NULL);
}

static PyObject *Endpoint_completed_messages(EndpointObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromUnsignedLong(self->endpoint.completed_messages);
}

static PyObject *Endpoint_fileno(EndpointObject *self, PyObject *Py_UNUSED(args)) {
    return endpoint_or_raise(self) ? PyLong_FromLong(self->endpoint.completed.fd) : NULL;
}

static PyObject *providers(PyObject *Py_UNUSED(module), PyObject *args) {
    ProviderQuery query;
    struct fi_info *found = NULL;
    int status;
    if (!parse_query(args, &query)) return NULL;
    WITHOUT_GIL(status = find_providers(&query, &found));
    PyObject *names = PyList_New(0);
    if (status) return names;
    for (struct fi_info *each = found; each; each = each->next)
        append_or_drop(&names, PyUnicode_FromString(each->fabric_attr->prov_name));
    fi_freeinfo(found);
    return names;
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyUnicode_FromFormat("%u.%u", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
}

static PyMethodDef endpoint_methods[] = {
    METHOD("describe", Endpoint_describe, METH_NOARGS),
    METHOD("connect", Endpoint_connect, METH_VARARGS),
    METHOD("submit", Endpoint_submit, METH_VARARGS),
    METHOD("drain", Endpoint_drain, METH_NOARGS),
    METHOD("completed_messages", Endpoint_completed_messages, METH_NOARGS),
    METHOD("fileno", Endpoint_fileno, METH_NOARGS),
    METHOD("close", Endpoint_close, METH_NOARGS),
    {0},
};

static PyType_Slot endpoint_slots[] = {
    {Py_tp_new, Endpoint_new},
    {Py_tp_dealloc, Endpoint_dealloc},
    {Py_tp_methods, endpoint_methods},
    {0},
};

static PyMethodDef functions[] = {
    METHOD("providers", providers, METH_VARARGS),
    METHOD("version", version, METH_NOARGS),
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_binding", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__binding(void) {
    PyObject *device_layer = PyImport_ImportModule("gpuio.device._gpu");
    Py_XDECREF(device_layer);
    if (!device_layer || !(device_api = PyCapsule_Import(DEVICE_API, 0))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    const char *name = "gpuio.transports.remote.libfabric._binding.Endpoint";
    if (module && !add_type(module, name, sizeof(EndpointObject), endpoint_slots)) Py_CLEAR(module);
    progress_stop_all_at_exit();
    return module;
}
