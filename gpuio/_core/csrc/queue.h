/* The records of a fair queue. _records.pyi and fair_queue.py document their fields. */
#pragma once

#include "core.h"

/* fair_queue.py explains costs and credit, and _records.pyi the constants that Python uses. */
enum {
    TRANSFER_COST = 64 << 10,
    PIECE_COST = 4 << 10,
    SMALL_COST = (4 << 20) + TRANSFER_COST,
    MAX_SLICE_COST = 512 << 20,
    CREDIT = 64 << 20,
    SHARE = 8,
    RECENT_S = 1,
    /* Preempting a small transfer costs about as much as doing it, so that has a limit. */
    MAX_SMALL_PREEMPTIONS = 2,
};

// clang-format off
#define ENTRY_FIELDS(X)                                                                            \
    X(transfer) X(priority) X(key) X(arrived) X(entry) X(flow) X(limit) X(todo) X(slices)          \
    X(operation) X(file) X(queue) X(partial) X(end)
#define SLICE_FIELDS(X) X(transfer) X(start) X(end) X(urgent) X(state) X(owner) X(flow)
#define FLOW_FIELDS(X) X(lane) X(preemptible)
#define LANE_FIELDS(X) X(flows)
#define QUEUE_FIELDS(X) X(_small) X(_large)
// clang-format on

typedef struct {
    PyObject_HEAD
    ENTRY_FIELDS(DECLARE_FIELD)
    long long cost;
    int preemptions, awaited_slices;
    bool is_small;
} Entry;

/* Tags grow without end, and a busy target would overflow an integer within weeks. A double's
 * rounding is still far below the least cost by then. */
typedef struct {
    PyObject_HEAD
    SLICE_FIELDS(DECLARE_FIELD)
    long long cost;
    double tag;
    bool is_preempted, is_awaited;
} Slice;

typedef struct {
    PyObject_HEAD
    FLOW_FIELDS(DECLARE_FIELD)
    long long priority, stride, credit, in_flight;
    double tag, last_seen;
    double last_deadline; /* No slice in flight has a later deadline than this. */
} Flow;

typedef struct {
    PyObject_HEAD
    LANE_FIELDS(DECLARE_FIELD)
    long long window, free_slots, in_flight, waiting;
    double virtual_time;
    bool is_small;
} Lane;

typedef struct {
    PyObject_HEAD
    QUEUE_FIELDS(DECLARE_FIELD)
} Queue;

extern PyTypeObject *entry_type, *slice_type, *queue_type;

Entry *new_entry(PyObject *transfer, PyObject *priority, PyObject *deadline, PyObject *number,
                 PyObject *arrived);
/* Return the slice of an entry that competes with nothing. Otherwise queue it, and return None. */
PyObject *queue_add_and_take(Queue *, Entry *, PyObject *now);
/* Take back a slice whose first `moved` bytes are done. */
bool queue_finish(Queue *, Slice *, PyObject *moved);
