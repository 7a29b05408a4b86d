/* The accounts of a fair queue: what each lane and each flow has in flight, and what each flow has
 * been served. fair_queue.py explains the model, and makes every choice between transfers. This
 * file hands out only a transfer that competes with nothing. */
#include "queue.h"

#include <sys/param.h>

PyTypeObject *entry_type, *slice_type, *queue_type;

/* Entries */

DECLARE_ATTRIBUTE(count)
DECLARE_ATTRIBUTE(device)
DECLARE_ATTRIBUTE(nbytes)
DECLARE_ATTRIBUTE(slice_bytes)

/* Return what a transfer costs, or -1 with an exception. */
static long long cost_of(PyObject *transfer) {
    int64_t nbytes, count;
    const bool is_read = get_integer(transfer, &attribute_nbytes, &nbytes) &&
                         get_integer(transfer, &attribute_count, &count);
    return is_read ? nbytes + TRANSFER_COST + PIECE_COST * (count - 1) : -1;
}

static PyObject *py_cost_of(PyObject *Py_UNUSED(module), PyObject *transfer) {
    long long cost = cost_of(transfer);
    return cost < 0 ? NULL : PyLong_FromLongLong(cost);
}

Entry *new_entry(PyObject *transfer, PyObject *priority, PyObject *deadline, PyObject *number,
                 PyObject *arrived) {
    long long cost = cost_of(transfer);
    int64_t device;
    if (cost < 0 || !get_integer(transfer, &attribute_device, &device)) return NULL;
    Entry *entry = (Entry *)PyType_GenericAlloc(entry_type, 0);
    if (!entry) return NULL;
    entry->cost = cost;
    /* What a server sends to a socket is always a part of a client's large read. */
    entry->is_small = cost <= SMALL_COST && device != PyLong_AsLong(python.SOCKET);
    entry->transfer = Py_NewRef(transfer);
    entry->priority = Py_NewRef(priority);
    entry->arrived = Py_NewRef(arrived);
    entry->entry = Py_NewRef(Py_None);
    if (!(entry->key = PyTuple_Pack(2, deadline, number)) || !(entry->todo = PyList_New(0)) ||
        !(entry->slices = PyDict_New()) ||
        !(entry->limit = get_attribute(transfer, &attribute_nbytes)))
        Py_CLEAR(entry);
    return entry;
}

static PyObject *Entry_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                           PyObject *Py_UNUSED(keys)) {
    PyObject *transfer, *priority, *deadline, *number, *arrived;
    if (!PyArg_UnpackTuple(args, "QueueEntry", 5, 5, &transfer, &priority, &deadline, &number,
                           &arrived))
        return NULL;
    return (PyObject *)new_entry(transfer, priority, deadline, number, arrived);
}

static double deadline_of(const Entry *entry) {
    return PyFloat_AsDouble(PyTuple_GetItem(entry->key, 0));
}

/* Handing out */

static bool is_busy(const Lane *lane) { return lane->in_flight || lane->waiting; }

/* Make a slice of an entry that has its flow, and charge the flow for it. */
static Slice *hand_out(Queue *queue, Entry *entry, PyObject *start, PyObject *end, long long cost,
                       bool is_preemptible) {
    Slice *slice = (Slice *)PyType_GenericAlloc(slice_type, 0);
    if (!slice) return NULL;
    Flow *flow = (Flow *)entry->flow;
    Lane *lane = (Lane *)flow->lane;
    double deadline = deadline_of(entry);
    if (!flow->in_flight || deadline > flow->last_deadline) flow->last_deadline = deadline;
    flow->tag += (double)cost * flow->stride;
    flow->in_flight += cost;
    lane->in_flight += cost;
    lane->free_slots--;
    if (lane->is_small)
        flow->credit = is_busy((Lane *)queue->_large) ? flow->credit - cost : CREDIT;

    slice->transfer = Py_NewRef(entry->transfer);
    slice->start = Py_NewRef(start);
    slice->end = Py_NewRef(end);
    slice->urgent = PyBool_FromLong(lane->is_small);
    slice->owner = Py_NewRef((PyObject *)entry);
    slice->flow = Py_NewRef((PyObject *)flow);
    slice->cost = cost;
    slice->tag = flow->tag;
    is_preemptible &= !lane->is_small || entry->preemptions < MAX_SMALL_PREEMPTIONS;
    if (PyDict_SetItem(entry->slices, (PyObject *)slice, Py_None) ||
        (is_preemptible && PyDict_SetItem(flow->preemptible, (PyObject *)slice, Py_None)))
        Py_CLEAR(slice);
    return slice;
}

/* Return how much of its lane's window a flow may fill. */
static long long room_of(const Flow *flow, double now) {
    const Lane *lane = (Lane *)flow->lane;
    long long room = lane->window;
    for (Py_ssize_t i = 0; i < flow->priority; i++)
        if (now - ((Flow *)PyList_GetItem(lane->flows, i))->last_seen < RECENT_S) room /= SHARE;
    return room ? room : 1;
}

static PyObject *Flow_room(Flow *self, PyObject *now) {
    const double now_s = PyFloat_AsDouble(now);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(room_of(self, now_s));
}

static bool is_one_slice(const Entry *entry) {
    int64_t slice_bytes;
    if (get_integer(entry->transfer, &attribute_slice_bytes, &slice_bytes))
        return entry->cost <= slice_bytes && entry->cost <= MAX_SLICE_COST;
    PyErr_Clear(); /* fair_queue.py will raise it again. */
    return false;
}

/* Return whether a transfer may go at once, and whole. A large one must be one slice, and have its
 * lane to itself. For a small one nothing may wait, it must preempt nothing, and its flow must have
 * credit and room. */
static bool competes_with_nothing(Entry *entry, Flow *flow, double now) {
    Lane *lane = (Lane *)flow->lane;
    if (lane->waiting || !lane->free_slots) return false;
    if (!entry->is_small) return !lane->in_flight && is_one_slice(entry);
    return flow->credit > 0 && flow->in_flight == lane->in_flight &&
           (!flow->in_flight || deadline_of(entry) >= flow->last_deadline) &&
           flow->in_flight < room_of(flow, now);
}

PyObject *queue_add_and_take(Queue *queue, Entry *entry, PyObject *now) {
    Lane *lane = (Lane *)(entry->is_small ? queue->_small : queue->_large);
    Flow *flow = (Flow *)PyList_GetItem(lane->flows, PyLong_AsLong(entry->priority));
    if (!flow) return NULL;
    if (!competes_with_nothing(entry, flow, PyFloat_AsDouble(now)))
        return PyObject_CallMethodObjArgs((PyObject *)queue, names.add, entry, now, NULL);

    set_field(&entry->flow, flow);
    flow->last_seen = PyFloat_AsDouble(now);
    if (!flow->in_flight && flow->tag < lane->virtual_time) flow->tag = lane->virtual_time;
    return (PyObject *)hand_out(queue, entry, python.zero, entry->limit, entry->cost, true);
}

/* Taking back */

/* Give a slice's room back to its flow and its lane. */
static bool release(Slice *slice) {
    Flow *flow = (Flow *)slice->flow;
    Lane *lane = (Lane *)flow->lane;
    flow->in_flight -= slice->cost;
    lane->in_flight -= slice->cost;
    lane->free_slots++;
    return !PyDict_GetItem(flow->preemptible, (PyObject *)slice) ||
           !PyDict_DelItem(flow->preemptible, (PyObject *)slice);
}

/* Give the small lane's flows the credit that a flow has earned for them, if it is a large one. */
static void earn_credit(Queue *queue, const Flow *flow, long long spent) {
    if (((Lane *)flow->lane)->is_small) return;
    PyObject *small_flows = ((Lane *)queue->_small)->flows;
    for (Py_ssize_t i = 0; i < PyList_Size(small_flows); i++) {
        Flow *other = (Flow *)PyList_GetItem(small_flows, i);
        const long long earned = spent * flow->stride / other->stride;
        other->credit = MAX(other->credit, MIN(other->credit + earned, MAX(earned, CREDIT)));
    }
}

bool queue_finish(Queue *queue, Slice *slice, PyObject *moved) {
    Entry *entry = (Entry *)slice->owner;
    Lane *lane = (Lane *)((Flow *)slice->flow)->lane;
    long long reached = PyLong_AsLongLong(slice->start) + PyLong_AsLongLong(moved);
    if (PyErr_Occurred() || PyDict_DelItem(entry->slices, (PyObject *)slice) ||
        (!slice->is_preempted && !release(slice)))
        return false;
    bool went_as_planned = !slice->is_preempted && reached >= PyLong_AsLongLong(slice->end);
    if (went_as_planned && slice->tag > lane->virtual_time) lane->virtual_time = slice->tag;
    if (!went_as_planned || entry->entry != Py_None || PyList_Size(entry->todo))
        return CALL(queue, _settle, slice, moved);
    /* A slice that has gone as planned leaves nothing to refund, and here nothing to queue. */
    earn_credit(queue, (Flow *)slice->flow, slice->cost);
    return true;
}

/* The types */

static PyObject *Queue_add_and_take(Queue *self, PyObject *args) {
    PyObject *entry, *now;
    if (!PyArg_ParseTuple(args, "O!O", entry_type, &entry, &now)) return NULL;
    return queue_add_and_take(self, (Entry *)entry, now);
}

static PyObject *Queue_hand_out(Queue *self, PyObject *args) {
    PyObject *entry, *start, *end;
    long long cost;
    int is_preemptible;
    if (!PyArg_ParseTuple(args, "O!OOLp", entry_type, &entry, &start, &end, &cost, &is_preemptible))
        return NULL;
    return (PyObject *)hand_out(self, (Entry *)entry, start, end, cost, is_preemptible);
}

static PyObject *Queue_finish(Queue *self, PyObject *args) {
    PyObject *slice, *moved;
    return none_if(PyArg_ParseTuple(args, "O!O", slice_type, &slice, &moved) &&
                   queue_finish(self, (Slice *)slice, moved));
}

static PyObject *Queue_release(Queue *Py_UNUSED(self), PyObject *args) {
    PyObject *slice;
    return none_if(PyArg_ParseTuple(args, "O!", slice_type, &slice) && release((Slice *)slice));
}

static PyObject *Queue_earn_credit(Queue *self, PyObject *args) {
    PyObject *slice;
    long long spent;
    if (!PyArg_ParseTuple(args, "O!L", slice_type, &slice, &spent)) return NULL;
    earn_credit(self, (Flow *)((Slice *)slice)->flow, spent);
    Py_RETURN_NONE;
}

#define ENTRY_MEMBER(name) FIELD_MEMBER(Entry, name)
static PyMemberDef entry_members[] = {
    NUMBER(Entry, cost, T_LONGLONG),   NUMBER(Entry, is_small, T_BOOL),
    NUMBER(Entry, preemptions, T_INT), NUMBER(Entry, awaited_slices, T_INT),
    ENTRY_FIELDS(ENTRY_MEMBER){0},
};
#define SLICE_MEMBER(name) FIELD_MEMBER(Slice, name)
static PyMemberDef slice_members[] = {
    NUMBER(Slice, cost, T_LONGLONG),     NUMBER(Slice, tag, T_DOUBLE),
    NUMBER(Slice, is_preempted, T_BOOL), NUMBER(Slice, is_awaited, T_BOOL),
    SLICE_FIELDS(SLICE_MEMBER){0},
};
#define FLOW_MEMBER(name) FIELD_MEMBER(Flow, name)
static PyMemberDef flow_members[] = {
    NUMBER(Flow, stride, T_LONGLONG), NUMBER(Flow, priority, T_LONGLONG),
    NUMBER(Flow, credit, T_LONGLONG), NUMBER(Flow, in_flight, T_LONGLONG),
    NUMBER(Flow, tag, T_DOUBLE),      NUMBER(Flow, last_seen, T_DOUBLE),
    FLOW_FIELDS(FLOW_MEMBER){0},
};
static PyMethodDef flow_methods[] = {METHOD("room", Flow_room, METH_O), {0}};
#define LANE_MEMBER(name) FIELD_MEMBER(Lane, name)
static PyMemberDef lane_members[] = {
    NUMBER(Lane, free_slots, T_LONGLONG), NUMBER(Lane, in_flight, T_LONGLONG),
    NUMBER(Lane, waiting, T_LONGLONG),    NUMBER(Lane, virtual_time, T_DOUBLE),
    NUMBER(Lane, window, T_LONGLONG),     NUMBER(Lane, is_small, T_BOOL),
    LANE_FIELDS(LANE_MEMBER){0},
};
#define QUEUE_MEMBER(name) FIELD_MEMBER(Queue, name)
static PyMemberDef queue_members[] = {QUEUE_FIELDS(QUEUE_MEMBER){0}};
static PyMethodDef queue_methods[] = {
    METHOD("add_and_take", Queue_add_and_take, METH_VARARGS),
    METHOD("finish", Queue_finish, METH_VARARGS),
    METHOD("_earn_credit", Queue_earn_credit, METH_VARARGS),
    METHOD("_hand_out", Queue_hand_out, METH_VARARGS),
    METHOD("_release", Queue_release, METH_VARARGS),
    {0},
};
static PyMethodDef functions[] = {METHOD("cost_of", py_cost_of, METH_O), {0}};

DEFINE_LIFETIME(Entry, ENTRY_FIELDS)
DEFINE_LIFETIME(Slice, SLICE_FIELDS)
DEFINE_LIFETIME(Flow, FLOW_FIELDS)
DEFINE_LIFETIME(Lane, LANE_FIELDS)
DEFINE_LIFETIME(Queue, QUEUE_FIELDS)

#define ADD_TYPE(name, type, members, ...)                                                         \
    add_record_type(                                                                               \
        module, MODULE "." name, sizeof(type),                                                     \
        (PyType_Slot[]){{Py_tp_members, members}, LIFETIME_SLOTS(type), ##__VA_ARGS__, {0}})

bool add_queue_types(PyObject *module) {
    return (entry_type = ADD_TYPE("QueueEntry", Entry, entry_members, {Py_tp_new, Entry_new})) &&
           (slice_type = ADD_TYPE("ScheduledSlice", Slice, slice_members)) &&
           ADD_TYPE("FlowAccount", Flow, flow_members, {Py_tp_methods, flow_methods}) &&
           ADD_TYPE("LaneAccount", Lane, lane_members) &&
           (queue_type =
                ADD_TYPE("QueueAccounts", Queue, queue_members, {Py_tp_methods, queue_methods})) &&
           !PyModule_AddFunctions(module, functions) && !PyModule_AddIntMacro(module, SMALL_COST) &&
           !PyModule_AddIntMacro(module, CREDIT) && !PyModule_AddIntMacro(module, SHARE) &&
           !PyModule_AddIntMacro(module, RECENT_S) && !PyModule_AddIntMacro(module, MAX_SLICE_COST);
}
