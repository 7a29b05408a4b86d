#include "objects.h"

PyTypeObject *lanes_type;

static PyObject *Lanes_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    LanesObject *self = (LanesObject *)PyType_GenericAlloc(type, 0);
    if (self) lanes_init(&self->lanes);
    return (PyObject *)self;
}

static void Lanes_dealloc(LanesObject *self) {
    lanes_fail(&self->lanes, ESHUTDOWN); /* none is busy, since every job holds a reference */
    free_object(self);
}

static PyObject *Lanes_add(LanesObject *self, PyObject *args) {
    int fd;
    unsigned long long number;
    if (!PyArg_ParseTuple(args, "iK", &fd, &number)) return NULL;
    lanes_add(&self->lanes, fd, number);
    Py_RETURN_NONE;
}

static PyObject *Lanes_refuse(LanesObject *self, PyObject *Py_UNUSED(args)) {
    lanes_refuse(&self->lanes);
    Py_RETURN_NONE;
}

static PyObject *Lanes_fail(LanesObject *self, PyObject *args) {
    int status;
    if (!PyArg_ParseTuple(args, "i", &status)) return NULL;
    lanes_fail(&self->lanes, status);
    Py_RETURN_NONE;
}

static PyObject *Lanes_count(LanesObject *self, PyObject *Py_UNUSED(args)) {
    pthread_mutex_lock(&self->lanes.mutex);
    size_t count = self->lanes.count;
    pthread_mutex_unlock(&self->lanes.mutex);
    return PyLong_FromSize_t(count);
}

static PyObject *Lanes_waiting(LanesObject *self, PyObject *Py_UNUSED(args)) {
    unsigned long long found[MAX_LANES][2];
    size_t count = 0;
    pthread_mutex_lock(&self->lanes.mutex);
    for (Lane *lane = self->lanes.all; lane < self->lanes.all + MAX_LANES; lane++) {
        if (!lane->crossing) continue;
        found[count][0] = lane->number;
        found[count++][1] = lane->traffic;
    }
    pthread_mutex_unlock(&self->lanes.mutex);
    PyObject *list = PyList_New(0);
    while (count--) append_or_drop(&list, Py_BuildValue("KK", found[count][0], found[count][1]));
    return list;
}

static PyMethodDef lanes_methods[] = {
    METHOD("add", Lanes_add, METH_VARARGS),
    METHOD("fail", Lanes_fail, METH_VARARGS),
    METHOD("count", Lanes_count, METH_NOARGS),
    METHOD("refuse", Lanes_refuse, METH_NOARGS),
    METHOD("waiting", Lanes_waiting, METH_NOARGS),
    {0},
};
static PyType_Slot lanes_slots[] = {
    {Py_tp_new, Lanes_new}, {Py_tp_dealloc, Lanes_dealloc}, {Py_tp_methods, lanes_methods}, {0},
};

bool add_lanes(PyObject *module) {
    return (lanes_type = add_type(module, MODULE ".Lanes", sizeof(LanesObject), lanes_slots));
}
