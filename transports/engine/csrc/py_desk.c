#include "objects.h"

#include "desk.h"

typedef struct {
    PyObject_HEAD
    Desk *desk;
} DeskObject;

static PyTypeObject *desk_type;

static PyObject *Desk_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long mail, offset, bytes;
    int writable;
    if (!PyArg_ParseTuple(args, "KKKp", &mail, &offset, &bytes, &writable)) return NULL;
    DeskObject *self = (DeskObject *)PyType_GenericAlloc(type, 0);
    if (!self || (self->desk = desk_open((struct gpuio_mail *)mail, offset, bytes, writable)))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void Desk_dealloc(DeskObject *self) {
    free(self->desk);
    free_object(self);
}

static PyObject *Desk_serve(DeskObject *self, PyObject *args) {
    PoolObject *pool;
    FileObject *file;
    if (!PyArg_ParseTuple(args, "O!O!", pool_type, &pool, file_type, &file)) return NULL;
    WITHOUT_GIL(desk_serve(self->desk, &pool->pool, &file->file));
    Py_RETURN_NONE;
}

PyObject *Pool_serve_faults(PoolObject *pool, PyObject *args) {
    DeskObject *self;
    FileObject *file;
    if (!PyArg_ParseTuple(args, "O!O!", desk_type, &self, file_type, &file)) return NULL;
    WITHOUT_GIL(desk_serve(self->desk, &pool->pool, &file->file));
    Py_RETURN_NONE;
}

static PyObject *Desk_next(DeskObject *self, PyObject *Py_UNUSED(args)) {
    Errand *errand;
    WITHOUT_GIL(errand = desk_next(self->desk, RELAYED_ERRANDS, MAX_ASKS));
    if (!errand) Py_RETURN_NONE;
    Py_ssize_t row = errand->piece_count * sizeof(int64_t);
    return Py_BuildValue("nN(y#y#y#)", errand - self->desk->errands, PyBool_FromLong(errand->write),
                         errand->offsets, row, errand->addresses, row, errand->ends, row);
}

static PyObject *Desk_settle(DeskObject *self, PyObject *args) {
    unsigned number;
    int succeeded;
    if (!PyArg_ParseTuple(args, "Ip", &number, &succeeded)) return NULL;
    errand_settle(&self->desk->errands[number % MAX_ERRANDS], succeeded ? 0 : ECANCELED);
    Py_RETURN_NONE;
}

static PyObject *Desk_refuse(DeskObject *self, PyObject *Py_UNUSED(args)) {
    desk_refuse(self->desk, ECANCELED);
    Py_RETURN_NONE;
}

static PyObject *Desk_close(DeskObject *self, PyObject *Py_UNUSED(args)) {
    self->desk->closing = true;
    Py_RETURN_NONE;
}

static PyObject *Desk_report(DeskObject *self, PyObject *Py_UNUSED(args)) {
    Desk *desk = self->desk;
    unsigned long long pages = desk->read.pages, bytes = desk->read.bytes;
    for (Clerk *clerk = desk->clerks; clerk < desk->clerks + MAX_CLERKS; clerk++)
        pages += clerk->read.pages, bytes += clerk->read.bytes;
    return Py_BuildValue("iKKKK", desk->status, pages, bytes, desk->written.pages, desk->written.bytes);
}

static PyMethodDef desk_methods[] = {
    METHOD("serve", Desk_serve, METH_VARARGS),
    METHOD("next", Desk_next, METH_NOARGS),
    METHOD("settle", Desk_settle, METH_VARARGS),
    METHOD("next_batch", Desk_next, METH_NOARGS),
    METHOD("complete", Desk_settle, METH_VARARGS),
    METHOD("refuse", Desk_refuse, METH_NOARGS),
    METHOD("close", Desk_close, METH_NOARGS),
    METHOD("report", Desk_report, METH_NOARGS),
    {0},
};
static PyType_Slot desk_slots[] = {
    {Py_tp_new, Desk_new}, {Py_tp_dealloc, Desk_dealloc}, {Py_tp_methods, desk_methods}, {0},
};

bool add_desks(PyObject *module) {
    return (desk_type = add_type(module, MODULE ".FaultServer", sizeof(DeskObject), desk_slots)) &&
           !PyModule_AddObjectRef(module, "Desk", (PyObject *)desk_type);
}
