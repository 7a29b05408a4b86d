#include "layers.h"

#include <string.h>

#include "array_readers.h"
#include "locate.h"
#include "permutation.h"
#include "threads.h"

/* A long list of buffers lets other threads run this often. The pause must be long enough for one
 * of them to wake and take the GIL. */
enum { TURN_NS = 1000000, PAUSE_NS = 20000, LAYERS_PER_CLOCK_CHECK = 128 };

/* What is known while the layers are read. Neighbouring layers are mostly alike, and the last two
 * members save adding the same thing again. */
typedef struct {
    Layers *layers;
    bool writable;
    int last_stream_device;
    Py_ssize_t last_permutation_at;
} Reader;

/* Returns whether the elements of a row fill a block of memory, in some order of the axes. */
static bool is_dense(const ArrayLayout *layout, int64_t row_bytes) {
    /* Each axis must have the size of all the axes within it as its stride. If this uses them all,
     * their product is the row's size. */
    for (int64_t block_bytes = layout->itemsize; block_bytes < row_bytes;) {
        int axis = 1;
        while (axis < layout->ndim &&
               (layout->shape[axis] == 1 || layout->strides[axis] != block_bytes))
            axis++;
        if (axis == layout->ndim) return false;
        block_bytes *= layout->shape[axis];
    }
    return true;
}

/* Describes a dense row with the longest runs and the fewest axes. Returns the size in bytes. */
static Py_ssize_t describe_row(const ArrayLayout *layout, Permutation *row) {
    row->run_bytes = layout->itemsize, row->axis_count = 0;
    for (int axis = layout->ndim - 1; axis > 0; axis--) {
        const int64_t length = layout->shape[axis], stride = layout->strides[axis];
        const int64_t last = row->axis_count - 1;
        if (length == 1) continue;
        if (last < 0 && stride == row->run_bytes) {
            row->run_bytes *= length;
        } else if (last >= 0 && stride == row->axes[last].length * row->axes[last].stride) {
            row->axes[last].length *= length;
        } else {
            row->axes[last + 1].length = length, row->axes[last + 1].stride = stride;
            row->axis_count++;
        }
    }
    return sizeof *row + row->axis_count * sizeof *row->axes;
}

/* Returns the index of a row's permutation, or -1 with an exception. */
static int64_t add_permutation(Reader *reader, const ArrayLayout *layout) {
    static const int64_t unpermuted[] = {UNPERMUTED_RUN_BYTES, 0};
    Layers *layers = reader->layers;
    if (!layers->permutations &&
        !(layers->permutations =
              PyByteArray_FromStringAndSize((const char *)unpermuted, sizeof unpermuted)))
        return -1;
    int64_t words[2 + 2 * MAX_AXES];
    const Py_ssize_t nbytes = describe_row(layout, (Permutation *)words);
    const Py_ssize_t end = PyByteArray_Size(layers->permutations);
    Py_ssize_t *at = &reader->last_permutation_at;
    if (end - *at != nbytes ||
        memcmp(PyByteArray_AsString(layers->permutations) + *at, words, nbytes)) {
        if (PyByteArray_Resize(layers->permutations, end + nbytes) < 0) return -1;
        memcpy(PyByteArray_AsString(layers->permutations) + (*at = end), words, nbytes);
    }
    return *at / sizeof *words;
}

/* These two fill in a layer, and `memory`, which the caller must release if they succeed. */

static bool read_as_one_row(Reader *reader, PyObject *buffer, Layer *layer, Memory *memory) {
    if (!read_contiguous(buffer, reader->writable, FOR_REQUEST, memory)) return false;
    *layer = (Layer){memory->address, memory->nbytes, .device = memory->device};
    reader->layers->length = 1;
    return true;
}

static bool read_as_rows(Reader *reader, PyObject *array, Layer *layer, Memory *memory) {
    ArrayLayout layout;
    if (!read_array(array, reader->writable, FOR_ROWS, &layout)) return false;
    *memory = layout.memory;
    if (!layout.ndim) return refuse_memory(memory, "the buffer is a scalar, and has no rows");
    const int64_t row_bytes = memory->nbytes ? memory->nbytes / layout.shape[0] : 0;
    *layer = (Layer){memory->address, row_bytes, layout.strides[0], .device = memory->device};
    reader->layers->length = MIN(reader->layers->length, layout.shape[0]);
    if (is_contiguous_from(&layout, 1)) return true;
    if (!is_dense(&layout, row_bytes))
        return refuse_memory(memory, "the buffer's rows are strided: each must be C-contiguous, or "
                                     "a permutation of the axes of a C-contiguous block");
    if ((layer->permutation = add_permutation(reader, &layout)) < 0) memory_release(memory);
    return layer->permutation >= 0;
}

static bool add_stream(PyObject *streams, int gpu, PyObject *stream) {
    PyObject *pair = Py_BuildValue("iO", gpu, stream);
    const bool is_added = pair && !PySet_Add(streams, pair);
    Py_XDECREF(pair);
    return is_added;
}

static bool note_stream(Reader *reader, const Memory *memory) {
    Layers *layers = reader->layers;
    const int gpu = memory->stream_device, earlier = layers->stream_device;
    const bool is_declared = memory->stream != Py_None;
    if (gpu == HOST || !memory->nbytes || (gpu == reader->last_stream_device && !is_declared))
        return true;
    layers->stream_device = earlier == HOST ? gpu : MIN(earlier, gpu);
    if (!is_declared) reader->last_stream_device = gpu;
    if (earlier == HOST && !is_declared) return true;
    if (!layers->streams && (!(layers->streams = PySet_New(NULL)) ||
                             (earlier != HOST && !add_stream(layers->streams, earlier, Py_None))))
        return false;
    return add_stream(layers->streams, gpu, memory->stream);
}

static bool note_tensor(Layers *layers, PyObject *tensor, const Memory *memory) {
    if (!layers->tensors) {
        if (!(layers->tensors = PyList_New(0))) return false;
        layers->increment_versions = Py_NewRef(memory->increment_versions);
    }
    return !PyList_Append(layers->tensors, tensor);
}

static bool add_layer(Reader *reader, PyObject *array, bool has_rows, Layer *table, Py_ssize_t i) {
    Layers *layers = reader->layers;
    Memory memory;
    if (!(has_rows ? read_as_rows : read_as_one_row)(reader, array, &table[i], &memory))
        return false;
    table[i].number = i;
    layers->device = table[0].device;
    layers->is_mixed |= !memory.nbytes || memory.device != layers->device;
    const bool is_noted = !PyList_Append(layers->keep, memory.keep) &&
                          note_stream(reader, &memory) &&
                          (!memory.increment_versions || note_tensor(layers, array, &memory));
    memory_release(&memory);
    return is_noted;
}

bool read_layers(PyObject *arrays, bool writable, bool has_rows, Layers *layers) {
    const Py_ssize_t count = PyTuple_Size(arrays);
    *layers = (Layers){.length = INT64_MAX, .device = HOST, .stream_device = HOST};
    if (!(layers->table = PyBytes_FromStringAndSize(NULL, count * sizeof(Layer))) ||
        !(layers->keep = PyList_New(0)))
        return false;
    Layer *table = (Layer *)PyBytes_AsString(layers->table);
    Reader reader = {layers, writable, .last_stream_device = HOST};
    uint64_t turn_began_ns = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!add_layer(&reader, PyTuple_GetItem(arrays, i), has_rows, table, i)) return false;
        if ((i + 1) % LAYERS_PER_CLOCK_CHECK) continue;
        if (!turn_began_ns) turn_began_ns = now_ns();
        if (now_ns() - turn_began_ns < TURN_NS) continue;
        WITHOUT_GIL(sleep_ns(PAUSE_NS));
        turn_began_ns = now_ns();
    }
    return true;
}
