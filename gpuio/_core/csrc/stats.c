/* The counters that every complete operation adds to. observe/stats.py has the others. */
#include "core.h"

enum { LATENCIES_KEPT = 4096 };

PyTypeObject *stats_type;
static PyTypeObject *counters_type;

/* The counters of one class on one target. */
typedef struct {
    PyObject_HEAD
    long long requests, nbytes, failed, cancelled, missed;
    size_t timed;        /* This many operations have succeeded. */
    double *latencies_s; /* This ring holds the latencies of the latest of those. */
} Counters;

static bool add_latency(Counters *counters, double seconds) {
    if (!counters->latencies_s &&
        !(counters->latencies_s = malloc(LATENCIES_KEPT * sizeof seconds)))
        return PyErr_NoMemory();
    counters->latencies_s[counters->timed++ % LATENCIES_KEPT] = seconds;
    return true;
}

static bool count_request(StatsTables *stats, Operation *op, PyObject *now) {
    PyObject *classes = get_or_make(stats->_targets, op->target);
    PyObject *found = classes ? PySequence_GetItem(classes, PyLong_AsLong(op->priority)) : NULL;
    Py_XDECREF(classes);
    if (!found) return false;
    bool ok = Py_IS_TYPE(found, counters_type) || PyErr_Format(PyExc_TypeError, "no Counters");
    if (ok) {
        Counters *counters = (Counters *)found;
        double now_s = PyFloat_AsDouble(now);
        bool is_done = op->state == python.DONE;
        counters->requests++;
        counters->nbytes += PyLong_AsLongLong(op->moved);
        ok = (!is_done || add_latency(counters, now_s - PyFloat_AsDouble(op->submitted_at))) &&
             !PyErr_Occurred() &&
             ((is_done && now_s < PyFloat_AsDouble(op->deadline)) ||
              CALL(stats, record_setback, op, counters, now));
    }
    Py_DECREF(found);
    return ok;
}

/* Count the reason of a route that has one. The first time, the subclass logs it too. */
static bool count_fallback(StatsTables *stats, Operation *op) {
    PyObject *reason = PyObject_GetAttr(op->route, names.reason);
    bool ok = reason != NULL;
    if (ok && is_true(reason)) {
        PyObject *count = PyDict_GetItem(stats->_fallbacks, reason);
        if (count) {
            count = PyLong_FromLongLong(PyLong_AsLongLong(count) + 1);
            ok = count && !PyDict_SetItem(stats->_fallbacks, reason, count);
            Py_XDECREF(count);
        } else {
            ok = CALL(stats, record_fallback, op->source, op->route);
        }
    }
    Py_XDECREF(reason);
    return ok;
}

bool stats_record(PyObject *stats, Operation *op, PyObject *now) {
    if (!PyObject_TypeCheck(stats, stats_type)) return PyErr_Format(PyExc_TypeError, "no Stats");
    return count_request((StatsTables *)stats, op, now) &&
           (op->route == Py_None || count_fallback((StatsTables *)stats, op));
}

static PyObject *Counters_latencies(Counters *self, PyObject *Py_UNUSED(args)) {
    size_t count = self->timed < LATENCIES_KEPT ? self->timed : LATENCIES_KEPT;
    return PyBytes_FromStringAndSize((char *)self->latencies_s, count * sizeof(double));
}

static void Counters_dealloc(Counters *self) {
    free(self->latencies_s);
    free_object(self);
}

#define COUNT(name) NUMBER(Counters, name, T_LONGLONG)
static PyMemberDef counters_members[] = {
    COUNT(requests), COUNT(nbytes), COUNT(failed), COUNT(cancelled), COUNT(missed), {0},
};
static PyMethodDef counters_methods[] = {METHOD("latencies", Counters_latencies, METH_NOARGS), {0}};
static PyType_Slot counters_slots[] = {
    {Py_tp_dealloc, Counters_dealloc},
    {Py_tp_members, counters_members},
    {Py_tp_methods, counters_methods},
    {0},
};

DEFINE_LIFETIME(StatsTables, STATS_FIELDS)

#define MEMBER(name) FIELD_MEMBER(StatsTables, name)
static PyMemberDef members[] = {STATS_FIELDS(MEMBER){0}};
static PyType_Slot slots[] = {{Py_tp_members, members}, LIFETIME_SLOTS(StatsTables), {0}};

bool add_stats_types(PyObject *module) {
    return (counters_type =
                add_type(module, MODULE ".Counters", sizeof(Counters), counters_slots)) &&
           (stats_type =
                add_record_type(module, MODULE ".StatsTables", sizeof(StatsTables), slots));
}
