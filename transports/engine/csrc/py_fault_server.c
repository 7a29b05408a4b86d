/* The Python type `FaultServer`. transports/_fault_server.py documents its methods. */
#include "py_objects.h"

#include "fault_server.h"

typedef struct {
    PyObject_HEAD
    FaultServer *server;
} FaultServerObject;

static PyTypeObject *fault_server_type;

static PyObject *FaultServer_new(PyTypeObject *type, PyObject *args,
                                 PyObject *Py_UNUSED(keywords)) {
    unsigned long long queue, offset, bytes;
    int writable;
    if (!PyArg_ParseTuple(args, "KKKp", &queue, &offset, &bytes, &writable)) return NULL;
    FaultServerObject *self = (FaultServerObject *)PyType_GenericAlloc(type, 0);
    if (!self || (self->server =
                      fault_server_new((struct gpuio_fault_queue *)queue, offset, bytes, writable)))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void FaultServer_dealloc(FaultServerObject *self) {
    free(self->server);
    free_object(self);
}

PyObject *Pool_serve_faults(PoolObject *pool, PyObject *args) {
    FaultServerObject *self;
    FileObject *file;
    if (!PyArg_ParseTuple(args, "O!O!", fault_server_type, &self, file_type, &file)) return NULL;
    WITHOUT_GIL(fault_server_run(self->server, &pool->pool, &file->file));
    Py_RETURN_NONE;
}

static PyObject *FaultServer_next_batch(FaultServerObject *self, PyObject *Py_UNUSED(args)) {
    FaultBatch *batch;
    WITHOUT_GIL(batch =
                    fault_server_next_batch(self->server, MAX_PYTHON_BATCHES, MAX_BATCH_FAULTS));
    if (!batch) Py_RETURN_NONE;
    Py_ssize_t row_bytes = batch->piece_count * sizeof(int64_t);
    return Py_BuildValue("nN(y#y#y#)", batch - self->server->batches, PyBool_FromLong(batch->write),
                         batch->offsets, row_bytes, batch->addresses, row_bytes, batch->ends,
                         row_bytes);
}

static PyObject *FaultServer_complete(FaultServerObject *self, PyObject *args) {
    unsigned number;
    int succeeded;
    if (!PyArg_ParseTuple(args, "Ip", &number, &succeeded)) return NULL;
    fault_batch_complete(&self->server->batches[number % MAX_FAULT_BATCHES],
                         succeeded ? 0 : ECANCELED);
    Py_RETURN_NONE;
}

static PyObject *FaultServer_refuse(FaultServerObject *self, PyObject *Py_UNUSED(args)) {
    fault_server_refuse(self->server, ECANCELED);
    Py_RETURN_NONE;
}

static PyObject *FaultServer_close(FaultServerObject *self, PyObject *Py_UNUSED(args)) {
    self->server->closing = true;
    Py_RETURN_NONE;
}

static PyObject *FaultServer_report(FaultServerObject *self, PyObject *Py_UNUSED(args)) {
    FaultServer *server = self->server;
    unsigned long long pages = server->read.pages, bytes = server->read.bytes;
    for (FaultWorker *worker = server->workers; worker < server->workers + MAX_FAULT_WORKERS;
         worker++)
        pages += worker->read.pages, bytes += worker->read.bytes;
    return Py_BuildValue("iKKKK", server->status, pages, bytes, server->written.pages,
                         server->written.bytes);
}

static PyMethodDef fault_server_methods[] = {
    METHOD("next_batch", FaultServer_next_batch, METH_NOARGS),
    METHOD("complete", FaultServer_complete, METH_VARARGS),
    METHOD("refuse", FaultServer_refuse, METH_NOARGS),
    METHOD("close", FaultServer_close, METH_NOARGS),
    METHOD("report", FaultServer_report, METH_NOARGS),
    {0},
};
static PyType_Slot fault_server_slots[] = {
    {Py_tp_new, FaultServer_new},
    {Py_tp_dealloc, FaultServer_dealloc},
    {Py_tp_methods, fault_server_methods},
    {0},
};

bool add_fault_server_type(PyObject *module) {
    return (fault_server_type = add_type(module, MODULE ".FaultServer", sizeof(FaultServerObject),
                                         fault_server_slots));
}
