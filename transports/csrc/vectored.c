/* Plans a `read_many` or a `write_many`. _iovec.pyi describes the arguments. Unless it says
 * otherwise, a function that fails sets an exception, and returns false or NULL. */
#include <stdio.h>
#include <sys/param.h>

#include "integers.h"
#include "pieces.h"

/* Less work than this keeps the GIL, because taking it back from a busy thread costs 5 ms. */
enum { MAX_PIECES_WITH_GIL = 1 << 17 };

#define FOR_PIECES(count, statement)                                                              \
    do {                                                                                          \
        if ((count) > MAX_PIECES_WITH_GIL) WITHOUT_GIL(statement);                                \
        else statement;                                                                           \
    } while (0)

static PyObject *max_pieces_name, *max_list_pieces_name;

/* What has been read of one call's arguments. */
typedef struct {
    bool write;
    Integers given_offsets;
    Matrix offsets;
    /* These two are -1 and 0 unless the call has a list of sources. */
    Py_ssize_t source_count;
    int window_bits;
    Windows windows;
    Layers layers;
    PieceGrid grid;
    /* This is a copy of the argument `rows`, or NULL. The array holds its numbers. */
    const int64_t *rows;
    PyObject *rows_copy;
} Call;

/* Reading the arguments */

/* Checks the shape of the offsets. `outer` is negative if they must have one axis. */
static bool expect_shape(const Integers *offsets, Py_ssize_t outer, Py_ssize_t length,
                         const char *what) {
    if (offsets->ndim == 1 + (outer >= 0) && offsets->length == length &&
        (outer < 0 || offsets->outer_length == outer))
        return true;
    PyObject *shape = integers_shape(offsets);
    PyObject *needed =
        outer < 0 ? Py_BuildValue("(n)", length) : Py_BuildValue("nn", outer, length);
    if (shape && needed)
        PyErr_Format(PyExc_ValueError, "offsets has the shape %R, but %s need %R", shape, what,
                     needed);
    Py_XDECREF(shape);
    Py_XDECREF(needed);
    return false;
}

static Matrix as_matrix(const Integers *integers, bool is_one_column) {
    return is_one_column ? (Matrix){integers->data, integers->stride, 0}
                         : (Matrix){integers->data, integers->outer_stride, integers->stride};
}

static bool refuse_row(int64_t row, int64_t length) {
    PyErr_Format(PyExc_ValueError, "there is no row %lld in a buffer of %lld rows", (long long)row,
                 (long long)length);
    return false;
}

/* Copies the rows, if the layers have them all. */
static bool take_rows(Call *call, const Integers *given, int64_t length) {
    const int64_t count = call->grid.column_count;
    if (given->ndim != 1 || given->length != count) {
        PyObject *shape = integers_shape(given);
        if (shape)
            PyErr_Format(PyExc_ValueError, "rows has the shape %R, but the offsets need (%lld,)",
                         shape, (long long)count);
        Py_XDECREF(shape);
        return false;
    }
    int64_t *rows;
    if (!(call->rows_copy = new_integers(1, count, &rows))) return false;
    call->rows = rows;
    bool are_valid;
    FOR_PIECES(count, are_valid = copy_rows(as_matrix(given, false), count, length, rows));
    if (are_valid) return true;
    int64_t least = 0, greatest = 0;
    for (int64_t i = 0; i < count; i++)
        least = MIN(least, rows[i]), greatest = MAX(greatest, rows[i]);
    return refuse_row(least < 0 ? least : greatest, length);
}

static bool read_rows(Call *call, PyObject *argument) {
    const int64_t count = call->grid.column_count;
    const int64_t length = call->grid.layer_count ? call->layers.length : count;
    if (argument == Py_None) return count <= length || refuse_row(count - 1, length);
    Integers given = {0};
    const bool is_read = integers_read(argument, "rows", &given) && take_rows(call, &given, length);
    integers_release(&given);
    return is_read;
}

/* `arrays` is a tuple, and `is_list` says that the caller gave a list of them. */
static bool read_arrays(Call *call, PyObject *arrays, bool is_list, PyObject *rows) {
    const Integers *offsets = &call->given_offsets;
    const Py_ssize_t count = PyTuple_Size(arrays);
    const bool is_one_column = is_list && offsets->ndim == 1 && rows == Py_None;
    if (!is_one_column) {
        if (!expect_shape(offsets, is_list ? count : -1, offsets->length,
                          is_list ? "the layers" : "the rows"))
            return false;
    } else if (offsets->length != count) {
        char what[48];
        snprintf(what, sizeof what, "%zd buffers", count);
        return expect_shape(offsets, -1, count, what);
    }
    if (!buffers->read_layers(arrays, !call->write, !is_one_column, &call->layers)) return false;
    call->offsets = as_matrix(offsets, is_one_column);
    const bool has_sources = call->source_count >= 0;
    const int64_t step = has_sources ? INT64_C(1) << call->window_bits : 0;
    call->windows = (Windows){has_sources ? step : MAX_OFFSET, is_one_column ? step : 0,
                              is_one_column ? 0 : step};
    call->grid = (PieceGrid){(const Layer *)PyBytes_AsString(call->layers.table), count,
                             is_one_column ? 1 : offsets->length, has_sources};
    return is_one_column || read_rows(call, rows);
}

static bool read_arguments(Call *call, PyObject *given_buffers, PyObject *where) {
    PyObject *offsets, *rows;
    if (!PyArg_ParseTuple(where, "OO|ni", &offsets, &rows, &call->source_count,
                          &call->window_bits) ||
        !integers_read(offsets, "offsets", &call->given_offsets))
        return false;
    if (call->source_count >= 0 && call->given_offsets.length != call->source_count) {
        PyObject *shape = integers_shape(&call->given_offsets);
        if (shape)
            PyErr_Format(PyExc_ValueError,
                         "offsets has the shape %R, but %zd sources need a column each", shape,
                         call->source_count);
        Py_XDECREF(shape);
        return false;
    }
    const bool is_list = PyList_Check(given_buffers) || PyTuple_Check(given_buffers);
    PyObject *arrays = is_list ? PySequence_Tuple(given_buffers) : PyTuple_Pack(1, given_buffers);
    const bool is_read = arrays && read_arrays(call, arrays, is_list, rows);
    Py_XDECREF(arrays);
    return is_read;
}

static void release(Call *call) {
    integers_release(&call->given_offsets);
    layers_release(&call->layers);
    Py_XDECREF(call->rows_copy);
}

/* Making the transfers */

static int64_t piece_count(const PieceGrid *grid) { return grid->layer_count * grid->column_count; }

static PyObject *grid_as_tuple(const PieceGrid *grid) {
    return Py_BuildValue("y#LO", grid->layers, (Py_ssize_t)(grid->layer_count * sizeof(Layer)),
                         (long long)grid->column_count, grid->by_column ? Py_True : Py_False);
}

static bool refuse_offsets(const Call *call) {
    int64_t least, greatest;
    find_extremes(&call->grid, call->offsets, &least, &greatest);
    if (least < 0) PyErr_Format(PyExc_ValueError, "the offset %lld is negative", (long long)least);
    else if (call->source_count < 0)
        PyErr_Format(PyExc_ValueError, "the offset %lld is too large", (long long)greatest);
    else
        PyErr_Format(PyExc_ValueError, "the offset %lld is too large for %zd sources",
                     (long long)greatest, call->source_count);
    return false;
}

/* A transfer that is being made. */
typedef struct {
    TransferFields fields;
    int64_t *table;
    /* If the offsets are sums, this array has their terms, and the table has nothing yet. */
    PyObject *terms;
    /* For a write, this says that no two pieces overlap. Otherwise a sort must decide. */
    bool is_apart_in_file;
} Draft;

/* Notes the terms of the offsets, if they are sums. That reads them, but copies few. */
static bool take_terms(const Call *call, const PieceGrid *grid, Draft *draft) {
    int64_t *terms, end;
    if (!(draft->terms = new_integers(1, grid->layer_count + grid->column_count, &terms)))
        return false;
    FOR_PIECES(draft->fields.count, end = find_terms(grid, call->offsets, call->windows, terms));
    draft->fields.end_offset = end;
    draft->is_apart_in_file = end >= 0 && call->write && are_sums_apart(grid, terms);
    if (end < 0 || call->write != draft->is_apart_in_file) Py_CLEAR(draft->terms);
    return true;
}

static bool take_offsets(const Call *call, const PieceGrid *grid, Draft *draft) {
    int64_t end;
    FOR_PIECES(draft->fields.count, {
        end = copy_offsets(grid, call->offsets, call->windows, draft->table);
        draft->is_apart_in_file = end >= 0 && call->write && are_apart_in_file(grid, draft->table);
    });
    return (draft->fields.end_offset = end) >= 0 || refuse_offsets(call);
}

static PyObject *or_none(PyObject *object) { return object ? object : Py_None; }

/* Returns a `RowTransfer`. If it is deferred, its table has no more than its offsets. */
static PyObject *new_row_transfer(const Call *call, const PieceGrid *grid, const Draft *draft,
                                  bool is_deferred) {
    const TransferFields *fields = &draft->fields;
    return PyObject_CallMethod(
        helpers, "row_transfer", "(OiOLOL)NOOOO", call->write ? Py_True : Py_False, fields->device,
        fields->keep, (long long)fields->nbytes, fields->table, (long long)fields->end_offset,
        grid_as_tuple(grid), or_none(call->rows_copy), or_none(draft->terms),
        or_none(call->layers.permutations), is_deferred ? Py_True : Py_False);
}

/* Returns how many pieces a table may have for the call to finish it, or -1 with an exception. */
static int64_t max_pieces_in_call(const Call *call) {
    PyObject *name = call->source_count < 0 ? max_pieces_name : max_list_pieces_name;
    PyObject *number = PyObject_GetAttr(helpers, name);
    const int64_t most = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return most;
}

/* Checks and copies the offsets, and returns a transfer of all the grid's pieces. */
static PyObject *transfer_of(const Call *call, const PieceGrid *grid, int device,
                             bool *is_apart_in_file) {
    const int64_t count = piece_count(grid), most = max_pieces_in_call(call);
    Draft draft = {.fields = {call->write, device, call->layers.keep, .count = count}};
    if (most < 0) return NULL;
    if ((draft.fields.nbytes = total_bytes(grid)) < 0)
        return PyErr_Format(PyExc_ValueError, "the pieces are too large in all");
    if (!(draft.fields.table = new_integers(3, count, &draft.table))) return NULL;

    const bool may_be_sums = count > most && grid->layer_count > 1 && grid->column_count > 1;
    PyObject *transfer = NULL;
    if ((!may_be_sums || take_terms(call, grid, &draft)) &&
        (draft.terms || take_offsets(call, grid, &draft))) {
        if (count > most || call->layers.permutations) {
            transfer = new_row_transfer(call, grid, &draft, count > most);
        } else {
            fill_addresses(grid, call->rows, draft.table + count, draft.table + 2 * count);
            transfer = new_transfer(&draft.fields);
        }
    }
    *is_apart_in_file = draft.is_apart_in_file;
    Py_DECREF(draft.fields.table);
    Py_XDECREF(draft.terms);
    return transfer;
}

/* Refuses a transfer of all the pieces if two of them have the same destination. */
static bool check_destinations(const Call *call, PyObject *transfer, bool is_apart_in_file) {
    bool are_apart = is_apart_in_file;
    const PieceGrid *grid = &call->grid;
    if (!call->write)
        FOR_PIECES(grid->column_count, are_apart = are_apart_in_memory(grid, call->rows));
    if (are_apart) return true;
    PyObject *result =
        PyObject_CallMethod(helpers, "refuse_overlaps", "OO", transfer, call->layers.table);
    Py_XDECREF(result);
    return result;
}

/* Returns the lowest device above `last` that has a layer which is not empty, or else INT_MAX. */
static int next_device(const PieceGrid *grid, int last) {
    int next = INT_MAX;
    for (const Layer *layer = grid->layers; layer < grid->layers + grid->layer_count; layer++)
        if (layer->row_bytes && layer->device > last) next = MIN(next, layer->device);
    return next;
}

/* Returns a transfer for each device, without the layers that are empty. */
static PyObject *split_by_device(const Call *call) {
    const PieceGrid *all = &call->grid;
    Layer *chosen = malloc(all->layer_count * sizeof *chosen);
    PyObject *transfers = chosen ? PyList_New(0) : PyErr_NoMemory();
    for (int device = INT_MIN; transfers && (device = next_device(all, device)) != INT_MAX;) {
        PieceGrid grid = {chosen, 0, all->column_count, all->by_column};
        for (const Layer *layer = all->layers; layer < all->layers + all->layer_count; layer++)
            if (layer->row_bytes && layer->device == device) chosen[grid.layer_count++] = *layer;
        append_or_drop(&transfers, transfer_of(call, &grid, device, &(bool){false}));
    }
    free(chosen);
    return transfers;
}

static PyObject *transfers_of(const Call *call) {
    bool is_apart_in_file;
    PyObject *whole = transfer_of(call, &call->grid, call->layers.device, &is_apart_in_file);
    PyObject *transfers = NULL;
    if (whole && check_destinations(call, whole, is_apart_in_file))
        transfers = call->layers.is_mixed ? split_by_device(call) : PyTuple_Pack(1, whole);
    Py_XDECREF(whole);
    return transfers;
}

static PyObject *sync_points_for(const Layers *layers, PyObject *after) {
    if (after != Py_None) return named_sync_points(after, layers->stream_device);
    if (layers->streams)
        return PyObject_CallMethod(helpers, "sync_points_of", "(O)", layers->streams);
    if (layers->stream_device < 0) return PyTuple_New(0);
    return buffers->current_sync_points(layers->stream_device, Py_None);
}

static PyObject *plan_of(const Call *call, PyObject *after) {
    if (!piece_count(&call->grid)) return Py_BuildValue("()()");
    const Layers *layers = &call->layers;
    PyObject *transfers = transfers_of(call), *plan = NULL;
    PyObject *points = transfers ? sync_points_for(layers, after) : NULL;
    if (points && (call->write || !layers->tensors ||
                   increment_versions(layers->increment_versions, layers->tensors)))
        plan = PyTuple_Pack(2, transfers, points);
    Py_XDECREF(transfers);
    Py_XDECREF(points);
    return plan;
}

static PyObject *plan_vectored(PyObject *Py_UNUSED(module), PyObject *const *args,
                               Py_ssize_t count) {
    enum { WRITE, BUFFERS, WHERE, AFTER, ALL };
    if (count != ALL)
        return PyErr_Format(PyExc_TypeError, "expected %d arguments, not %zd", ALL, count);
    const int write = PyObject_IsTrue(args[WRITE]);
    if (write < 0) return NULL;
    Call call = {.write = write, .source_count = -1};
    PyObject *plan =
        read_arguments(&call, args[BUFFERS], args[WHERE]) ? plan_of(&call, args[AFTER]) : NULL;
    release(&call);
    return plan;
}

/* Finishing a table later */

static void fill_rest(const PieceGrid *grid, const int64_t *rows, const int64_t *terms,
                      int64_t *table) {
    const int64_t count = piece_count(grid);
    if (terms) fill_sums(grid, terms, table);
    fill_addresses(grid, rows, table + count, table + 2 * count);
}

static PyObject *fill_table(PyObject *Py_UNUSED(module), PyObject *args) {
    PieceGrid grid;
    Py_ssize_t layer_bytes, columns;
    int by_column;
    Py_buffer rows, terms, table;
    if (!PyArg_ParseTuple(args, "(y#np)z*z*w*", &grid.layers, &layer_bytes, &columns, &by_column,
                          &rows, &terms, &table))
        return NULL;
    grid.layer_count = layer_bytes / sizeof(Layer);
    grid.column_count = columns, grid.by_column = by_column;
    FOR_PIECES(piece_count(&grid), fill_rest(&grid, rows.buf, terms.buf, table.buf));
    PyBuffer_Release(&rows);
    PyBuffer_Release(&terms);
    PyBuffer_Release(&table);
    Py_RETURN_NONE;
}

static PyObject *set_helpers(PyObject *Py_UNUSED(module), PyObject *given) {
    helpers = Py_NewRef(given);
    Py_RETURN_NONE;
}

bool add_vectored(PyObject *module) {
    static PyMethodDef functions[] = {
        METHOD("plan_vectored", plan_vectored, METH_FASTCALL),
        METHOD("fill_table", fill_table, METH_VARARGS),
        METHOD("set_helpers", set_helpers, METH_O),
        {0},
    };
    return init_integers() &&
           (max_pieces_name = PyUnicode_InternFromString("MAX_PIECES_IN_CALL")) &&
           (max_list_pieces_name = PyUnicode_InternFromString("MAX_LIST_PIECES_IN_CALL")) &&
           !PyModule_AddFunctions(module, functions);
}
