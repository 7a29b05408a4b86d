/* Makes and reads the tables of pieces by which blocks are moved and checksummed. */
#include "blocks.h"

#include <sys/param.h>

/* `BlockMemory` in _block_memory.py explains these. `sizes` has one for each layer, or else there is
 * only one layer, and it has one for each block. */
typedef struct {
    const int64_t *addresses, *strides, *starts, *sizes, *rows;
    Py_ssize_t layer_count, block_count;
    bool has_size_of_layer;
} Grid;

static int read_grid(PyObject *tuple, void *result) {
    Grid *grid = result;
    Py_ssize_t layers, strides, starts, sizes, rows;
    if (!PyArg_ParseTuple(tuple, "y#y#y#y#y#", &grid->addresses, &layers, &grid->strides, &strides,
                          &grid->starts, &starts, &grid->sizes, &sizes, &grid->rows, &rows))
        return false;
    grid->layer_count = layers / sizeof(int64_t), grid->block_count = rows / sizeof(int64_t);
    grid->has_size_of_layer = sizes == layers;
    const bool has_sizes = grid->has_size_of_layer || (grid->layer_count == 1 && sizes == rows);
    if (strides == layers && starts == layers && has_sizes) return true;
    return PyErr_Format(PyExc_ValueError, "the tables of a grid differ in length") != NULL;
}

static int64_t address_of(const Grid *grid, Py_ssize_t block, Py_ssize_t layer) {
    return grid->addresses[layer] + grid->rows[block] * grid->strides[layer];
}

static int64_t size_of(const Grid *grid, Py_ssize_t block, Py_ssize_t layer) {
    return grid->sizes[grid->has_size_of_layer ? layer : block];
}

static PyObject *transfer_table(PyObject *Py_UNUSED(module), PyObject *args) {
    Grid grid;
    const int64_t *block_offsets;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "O&y#", read_grid, &grid, &block_offsets, &nbytes)) return NULL;
    if (nbytes != grid.block_count * (Py_ssize_t)sizeof *block_offsets)
        return PyErr_Format(PyExc_ValueError, "each block needs an offset");
    const size_t count = grid.block_count * grid.layer_count;
    int64_t *piece, position = 0, end = 0;
    PyObject *result = new_bytes(3 * count * sizeof *piece, &piece);
    for (Py_ssize_t block = 0; result && block < grid.block_count; block++)
        for (Py_ssize_t layer = 0; layer < grid.layer_count; layer++, piece++) {
            piece[0] = block_offsets[block] + grid.starts[layer];
            piece[count] = address_of(&grid, block, layer);
            piece[2 * count] = position += size_of(&grid, block, layer);
            end = MAX(end, piece[0] + size_of(&grid, block, layer));
        }
    return Py_BuildValue("NL", result, (long long)end);
}

static PyObject *crc32_pieces(PyObject *Py_UNUSED(module), PyObject *args) {
    Grid grid;
    if (!PyArg_ParseTuple(args, "O&", read_grid, &grid)) return NULL;
    int64_t *piece;
    PyObject *result = new_bytes(3 * grid.block_count * grid.layer_count * sizeof *piece, &piece);
    for (Py_ssize_t block = 0; result && block < grid.block_count; block++)
        for (Py_ssize_t layer = 0; layer < grid.layer_count; layer++, piece += 3) {
            piece[0] = address_of(&grid, block, layer);
            piece[1] = size_of(&grid, block, layer);
            piece[2] = 0;
        }
    return result;
}

static PyObject *piece_sizes(PyObject *Py_UNUSED(module), PyObject *args) {
    const int64_t *table;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "y#", &table, &nbytes)) return NULL;
    const size_t count = nbytes / (3 * sizeof *table);
    const int64_t *ends = table + 2 * count;
    int64_t *sizes, most = 0;
    PyObject *result = new_bytes(count * sizeof *sizes, &sizes);
    for (size_t i = 0; result && i < count; i++) {
        sizes[i] = ends[i] - (i ? ends[i - 1] : 0);
        most = MAX(most, sizes[i]);
    }
    return Py_BuildValue("NL", result, (long long)most);
}

static PyObject *is_summed_once(PyObject *Py_UNUSED(module), PyObject *args) {
    const int64_t *ends;
    const uint32_t *summed;
    Py_ssize_t end_bytes, summed_bytes;
    if (!PyArg_ParseTuple(args, "y#y#", &ends, &end_bytes, &summed, &summed_bytes)) return NULL;
    const size_t count = end_bytes / sizeof *ends;
    bool is_whole = count == summed_bytes / sizeof *summed;
    for (size_t i = 0; is_whole && i < count; i++)
        is_whole = summed[i] == ends[i] - (i ? ends[i - 1] : 0);
    return PyBool_FromLong(is_whole);
}

bool add_pieces(PyObject *module) {
    static PyMethodDef functions[] = {
        METHOD("transfer_table", transfer_table, METH_VARARGS),
        METHOD("crc32_pieces", crc32_pieces, METH_VARARGS),
        METHOD("piece_sizes", piece_sizes, METH_VARARGS),
        METHOD("is_summed_once", is_summed_once, METH_VARARGS),
        {0},
    };
    return !PyModule_AddFunctions(module, functions);
}
