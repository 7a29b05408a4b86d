/* Decodes a tile's chunks, and copies their elements to their places, without the GIL.
 *
 * A tile has some parts in each dimension, and one chunk for each combination of those, in C order.
 * Several threads may work on a tile at once, each of which claims one chunk at a time. A chunk
 * that the page cache holds is read here too, so its bytes are still in the core's cache when they
 * are decoded. One that cannot be decoded here goes to Python, which has every codec and makes
 * every error. */
#include "chunked.h"

#include <string.h>
#include <structmember.h>

#include "cached_file.h"

enum { MAX_DIMENSIONS = 34, MAX_KEPT_SCRATCH_BYTES = 16 << 20 };

PyTypeObject *assembler_type;

/* The elements from `start` to `stop` of a dimension, the first of which is at `offset` in its
 * chunk. Those of a list of points have their offsets in the dimension's table instead. */
typedef struct {
    int64_t start, stop, offset;
} Part;

typedef struct Dimension {
    Part *parts;
    Py_ssize_t part_count;
    int64_t source_step, target_step;
    /* For a list of points, each one's offset in its chunk, and perhaps its place in the target. */
    Py_buffer offsets, places;
} Dimension;

/* A chunk is at `data`, or at `offset` in `file`. One that was never written has neither. */
typedef struct Chunk {
    const char *data;
    const CachedFile *file;
    size_t offset, nbytes;
    bool is_encoded;
    Decoder decoder; /* Its members are NULL if only Python can decode the chunk. */
    char *kept; /* If this is set, the chunk is to be decoded there. */
} Chunk;

/* One loop of a copy. */
typedef struct {
    int64_t count, source_step, target_step;
    const int64_t *offsets, *places;
} Loop;

/* The copy of one chunk's elements: nested loops, innermost first, around a run of bytes. */
typedef struct {
    int64_t source_offset, target_offset, run_bytes, swap_bytes;
    int loop_count;
    Loop loops[MAX_DIMENSIONS];
} ChunkCopy;

/* Copying */

static void plan_copy(const Assembler *self, Py_ssize_t number, ChunkCopy *copy) {
    const bool is_fill = !self->chunks[number].data && !self->chunks[number].file;
    copy->source_offset = copy->target_offset = copy->loop_count = 0;
    copy->run_bytes = self->item_bytes;
    copy->swap_bytes = self->swap_bytes;
    for (Py_ssize_t i = self->dimension_count; i--;) {
        const Dimension *dimension = &self->dimensions[i];
        const Part *part = &dimension->parts[number % dimension->part_count];
        number /= dimension->part_count;
        Loop loop = {part->stop - part->start, 0, dimension->target_step, NULL, NULL};
        if (dimension->places.buf)
            loop.places = (const int64_t *)dimension->places.buf + part->start;
        else
            copy->target_offset += part->start * loop.target_step;
        if (!is_fill) {
            copy->source_offset += part->offset;
            loop.source_step = dimension->source_step;
            if (dimension->offsets.buf)
                loop.offsets = (const int64_t *)dimension->offsets.buf + part->start;
        }
        const bool has_table = loop.offsets || loop.places;
        if (!has_table && loop.count == 1) continue;
        if (!has_table && !copy->loop_count && loop.source_step == copy->run_bytes &&
            loop.target_step == copy->run_bytes)
            copy->run_bytes *= loop.count;
        else
            copy->loops[copy->loop_count++] = loop;
    }
}

/* Copy a run, and reverse each group of `swap_bytes` in it, unless that is 0. */
static inline void copy_run(char *target, const char *source, size_t nbytes, size_t swap_bytes) {
#define SWAP_EACH(bits)                                                                           \
    for (size_t at = 0; at < nbytes; at += bits / 8) {                                            \
        uint##bits##_t value;                                                                     \
        memcpy(&value, source + at, sizeof value);                                                \
        value = __builtin_bswap##bits(value);                                                     \
        memcpy(target + at, &value, sizeof value);                                                \
    }
    switch (swap_bytes) {
    case 0: memcpy(target, source, nbytes); break;
    case 2: SWAP_EACH(16) break;
    case 4: SWAP_EACH(32) break;
    case 8: SWAP_EACH(64) break;
    default:
        for (size_t at = 0; at < nbytes; at += swap_bytes)
            for (size_t i = 0; i < swap_bytes; i++)
                target[at + i] = source[at + swap_bytes - 1 - i];
    }
}

static inline const char *source_at(const Loop *loop, const char *source, int64_t i) {
    return source + (loop->offsets ? loop->offsets[i] : i * loop->source_step);
}

static inline char *target_at(const Loop *loop, char *target, int64_t i) {
    return target + (loop->places ? loop->places[i] : i) * loop->target_step;
}

/* The loop is passed by value, so that the compiler knows that the copies do not change it. */
static inline __attribute__((always_inline)) void copy_runs(
    Loop loop, char *target, const char *source, size_t nbytes, size_t swap_bytes) {
    for (int64_t i = 0; i < loop.count; i++)
        copy_run(target_at(&loop, target, i), source_at(&loop, source, i), nbytes, swap_bytes);
}

static void run_loops(const ChunkCopy *copy, int depth, char *target, const char *source) {
    if (depth == 0) {
        copy_run(target, source, copy->run_bytes, copy->swap_bytes);
        return;
    }
    const Loop *loop = &copy->loops[depth - 1];
    if (depth > 1) {
        for (int64_t i = 0; i < loop->count; i++)
            run_loops(copy, depth - 1, target_at(loop, target, i), source_at(loop, source, i));
        return;
    }
    /* A size that the compiler knows is copied without a call. */
    switch (copy->swap_bytes ? 0 : copy->run_bytes) {
    case 1: copy_runs(*loop, target, source, 1, 0); break;
    case 2: copy_runs(*loop, target, source, 2, 0); break;
    case 4: copy_runs(*loop, target, source, 4, 0); break;
    case 8: copy_runs(*loop, target, source, 8, 0); break;
    default: copy_runs(*loop, target, source, copy->run_bytes, copy->swap_bytes);
    }
}

static void place_chunk(const Assembler *self, Py_ssize_t number, char *target, const char *data) {
    char *kept = self->chunks[number].kept;
    if (kept && kept != data) memcpy(kept, data, self->chunk_bytes);
    if (!target) return;
    ChunkCopy copy;
    plan_copy(self, number, &copy);
    target += copy.target_offset;
    if (target != data) run_loops(&copy, copy.loop_count, target, data + copy.source_offset);
}

/* Decoding. A function that returns memory returns NULL if it has stopped the tile. */

static void stop(Assembler *self) {
    atomic_store(&self->is_stopped, true);
    atomic_store(&self->next, self->chunk_count);
}

/* With the GIL: stop the tile, and move the exception that is set to its attribute `error`. */
static void fail(Assembler *self) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (PyObject_SetAttrString((PyObject *)self, "error", error)) PyErr_WriteUnraisable(error);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    stop(self);
}

#define WITH_GIL(worker, statement)                                                               \
    do {                                                                                          \
        PyEval_RestoreThread((worker)->thread);                                                   \
        statement;                                                                                \
        (worker)->thread = PyEval_SaveThread();                                                   \
    } while (0)

static void free_scratch(Scratch *scratch) {
    free(scratch->address);
    *scratch = (Scratch){0};
}

static char *take_scratch(Assembler *self, Worker *worker, Scratch *scratch, size_t nbytes) {
    if (!scratch->address || scratch->nbytes < nbytes) {
        free_scratch(scratch);
        scratch->nbytes = nbytes + nbytes / 8 + 1; /* The next chunk may be a little larger. */
        scratch->address = malloc(scratch->nbytes);
    }
    if (!scratch->address) WITH_GIL(worker, (PyErr_NoMemory(), fail(self)));
    return scratch->address;
}

static const char *stored_bytes(Assembler *self, Worker *worker, const Chunk *chunk) {
    if (!chunk->file) return chunk->data;
    char *memory = take_scratch(self, worker, &worker->stored, chunk->nbytes);
    if (!memory || chunk->file->read(chunk->file, memory, chunk->nbytes, chunk->offset))
        return memory;
    atomic_store(&self->has_missed, true);
    stop(self);
    return NULL;
}

/* Return where a chunk is best decoded: where it is kept, or in its place, or else in scratch. */
static char *decoding_place(Assembler *self, Worker *worker, Py_ssize_t number, char *target) {
    if (self->chunks[number].kept) return self->chunks[number].kept;
    ChunkCopy copy;
    plan_copy(self, number, &copy);
    const bool is_one_run = !copy.loop_count && copy.run_bytes == self->chunk_bytes;
    if (target && is_one_run && !copy.swap_bytes) return target + copy.target_offset;
    return take_scratch(self, worker, &worker->decoded, self->chunk_bytes);
}

/* Return the thread's context for a decoder, or NULL if there is no decoder or no memory. */
static void *context_for(Worker *worker, const Decoder *decoder) {
    if (!decoder->create) return NULL;
    if (decoder->create != worker->decoder.create || !worker->context) {
        if (worker->context) worker->decoder.free(worker->context);
        worker->decoder = *decoder;
        worker->context = decoder->create();
    }
    return worker->context;
}

/* Have Python decode a chunk, and place the bytes that it returns. */
static void decode_in_python(Assembler *self, Worker *worker, Py_ssize_t number, const char *stored,
                             char *out, char *target) {
    PyEval_RestoreThread(worker->thread);
    PyObject *result = PyObject_CallMethod(
        (PyObject *)self, "decode", "nNN", number,
        PyMemoryView_FromMemory((char *)stored, self->chunks[number].nbytes, PyBUF_READ),
        PyMemoryView_FromMemory(out, self->chunk_bytes, PyBUF_WRITE));
    Py_buffer decoded;
    if (result && !PyObject_GetBuffer(result, &decoded, PyBUF_SIMPLE)) {
        if (decoded.len == self->chunk_bytes)
            WITHOUT_GIL(place_chunk(self, number, target, decoded.buf));
        else
            PyErr_Format(PyExc_ValueError, "those are not the bytes of chunk %zd", number);
        PyBuffer_Release(&decoded);
    }
    if (PyErr_Occurred()) fail(self);
    Py_XDECREF(result);
    worker->thread = PyEval_SaveThread();
}

static void finish_chunk(Assembler *self, Worker *worker, Py_ssize_t number, char *target) {
    const Chunk *chunk = &self->chunks[number];
    if (!chunk->is_encoded) {
        place_chunk(self, number, target, chunk->data ? chunk->data : self->fill_value);
        return;
    }
    const char *stored = stored_bytes(self, worker, chunk);
    char *out = stored ? decoding_place(self, worker, number, target) : NULL;
    if (!out) return;
    void *context = context_for(worker, &chunk->decoder);
    const size_t nbytes = self->chunk_bytes;
    if (context && chunk->decoder.decode(context, out, nbytes, stored, chunk->nbytes) == nbytes)
        place_chunk(self, number, target, out);
    else
        decode_in_python(self, worker, number, stored, out, target);
}

/* With the GIL: return the address that the tile's method `reserve` gives. */
static char *reserve_target(Assembler *self) {
    PyObject *address = PyObject_CallMethod((PyObject *)self, "reserve", NULL);
    char *target = address ? PyLong_AsVoidPtr(address) : NULL;
    if (PyErr_Occurred()) fail(self);
    Py_XDECREF(address);
    return target;
}

void assemble(Assembler *self, Worker *worker) {
    char *target = self->target;
    if (self->is_staged) WITH_GIL(worker, target = reserve_target(self));
    for (Py_ssize_t number; (number = atomic_fetch_add(&self->next, 1)) < self->chunk_count;)
        finish_chunk(self, worker, number, target);
    if (worker->stored.nbytes > MAX_KEPT_SCRATCH_BYTES) free_scratch(&worker->stored);
    if (worker->decoded.nbytes > MAX_KEPT_SCRATCH_BYTES) free_scratch(&worker->decoded);
}

Py_ssize_t count_unclaimed(Assembler *self) {
    const Py_ssize_t count = self->chunk_count - atomic_load(&self->next);
    return count > 0 ? count : 0;
}

void free_worker(Worker *worker) {
    free_scratch(&worker->stored);
    free_scratch(&worker->decoded);
    if (worker->context) worker->decoder.free(worker->context);
}

/* Reading the arguments. Each of these functions returns false with an exception on failure. */

static bool refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return false;
}

static bool read_table(PyObject *table, Py_buffer *view) {
    return table == Py_None || PyObject_GetBuffer(table, view, PyBUF_C_CONTIGUOUS) == 0;
}

static bool read_dimension(PyObject *given, Dimension *dimension) {
    PyObject *parts, *offsets, *places, *chunk;
    if (!PyArg_ParseTuple(given, "O!LLOO", &PyList_Type, &parts, &dimension->source_step,
                          &dimension->target_step, &offsets, &places) ||
        !read_table(offsets, &dimension->offsets) || !read_table(places, &dimension->places))
        return false;
    dimension->part_count = PyList_Size(parts);
    if (!(dimension->parts = PyMem_Calloc(dimension->part_count, sizeof(Part))))
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < dimension->part_count; i++) {
        Part *part = &dimension->parts[i];
        PyObject *item = PyList_GetItem(parts, i);
        if (!PyArg_ParseTuple(item, "OLLL", &chunk, &part->start, &part->stop, &part->offset))
            return false;
    }
    return true;
}

/* Return the memory of a buffer that holds a decoded chunk, or NULL with an exception. */
static char *whole_chunk(const Assembler *self, PyObject *buffer) {
    if (Py_IS_TYPE(buffer, host_buffer_type) && ((HostBuffer *)buffer)->nbytes == self->chunk_bytes)
        return ((HostBuffer *)buffer)->address;
    refuse("a decoded chunk needs a HostBuffer of its size");
    return NULL;
}

static bool read_chunk(Assembler *self, PyObject *given, PyObject *kept, Chunk *chunk) {
    if (given == Py_None) return true;
    if (!PyTuple_Check(given)) return (chunk->data = whole_chunk(self, given));
    PyObject *place, *codecs;
    const char *decoder;
    Py_ssize_t start, nbytes, decoder_bytes;
    if (!PyArg_ParseTuple(given, "OnnOy#", &place, &start, &nbytes, &codecs, &decoder,
                          &decoder_bytes))
        return false;
    const HostBuffer *buffer = Py_IS_TYPE(place, host_buffer_type) ? (HostBuffer *)place : NULL;
    if (start < 0 || nbytes < 0 || (buffer && start > buffer->nbytes - nbytes))
        return refuse("a chunk lies outside its buffer");
    *chunk = (Chunk){.offset = start, .nbytes = nbytes, .is_encoded = true};
    if (decoder_bytes == sizeof(Decoder)) memcpy(&chunk->decoder, decoder, sizeof(Decoder));
    if (buffer) chunk->data = buffer->address + start;
    else if (!(chunk->file = PyCapsule_GetPointer(place, CACHED_FILE_CAPSULE))) return false;
    self->encoded_count++;
    return kept == Py_None || (chunk->kept = whole_chunk(self, kept));
}

static bool read_arguments(Assembler *self, PyObject *args) {
    PyObject *dimensions, *chunks, *kept, *target;
    if (self->arguments) return refuse("a tile is described only once");
    if (!PyArg_ParseTuple(args, "O!O!O!y#nnO", &PyList_Type, &dimensions, &PyList_Type, &chunks,
                          &PyList_Type, &kept, &self->fill_value, &self->item_bytes,
                          &self->swap_bytes, &self->chunk_bytes, &target))
        return false;
    self->arguments = Py_NewRef(args);
    self->is_staged = target == Py_None;
    if (!self->is_staged && !(self->target = PyLong_AsVoidPtr(target)) && PyErr_Occurred())
        return false;
    const Py_ssize_t dimension_count = PyList_Size(dimensions);
    if (dimension_count > MAX_DIMENSIONS) return refuse("a tile has too many dimensions");
    self->chunk_count = PyList_Size(chunks);
    self->dimensions = PyMem_Calloc(dimension_count, sizeof(Dimension));
    self->chunks = PyMem_Calloc(self->chunk_count, sizeof(Chunk));
    if (!self->dimensions || !self->chunks) return PyErr_NoMemory();
    self->dimension_count = dimension_count;
    Py_ssize_t combinations = 1;
    for (Py_ssize_t i = 0; i < dimension_count; i++) {
        if (!read_dimension(PyList_GetItem(dimensions, i), &self->dimensions[i])) return false;
        combinations *= self->dimensions[i].part_count;
    }
    if (combinations != self->chunk_count || combinations != PyList_Size(kept))
        return refuse("a tile needs one chunk for each combination of its parts");
    for (Py_ssize_t i = 0; i < combinations; i++)
        if (!read_chunk(self, PyList_GetItem(chunks, i), PyList_GetItem(kept, i), &self->chunks[i]))
            return false;
    return true;
}

/* The Python type */

static int Assembler_init(Assembler *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    if (read_arguments(self, args)) return 0;
    stop(self);
    return -1;
}

static void Assembler_dealloc(Assembler *self) {
    for (Py_ssize_t i = 0; i < self->dimension_count; i++) {
        PyMem_Free(self->dimensions[i].parts);
        PyBuffer_Release(&self->dimensions[i].offsets);
        PyBuffer_Release(&self->dimensions[i].places);
    }
    PyMem_Free(self->dimensions);
    PyMem_Free(self->chunks);
    Py_XDECREF(self->arguments);
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *Assembler_copy(Assembler *self, PyObject *Py_UNUSED(args)) {
    if (self->encoded_count || self->is_staged)
        return PyErr_Format(PyExc_ValueError, "the tile needs a thread");
    assemble(self, &(Worker){0});
    Py_RETURN_NONE;
}

static PyObject *Assembler_stop(Assembler *self, PyObject *Py_UNUSED(args)) {
    stop(self);
    Py_RETURN_NONE;
}

static PyObject *get_flag(Assembler *self, void *offset) {
    return PyBool_FromLong(atomic_load((atomic_bool *)((char *)self + (size_t)offset)));
}

static PyMethodDef methods[] = {
    METHOD("copy", Assembler_copy, METH_NOARGS),
    METHOD("stop", Assembler_stop, METH_NOARGS),
    {0},
};
static PyMemberDef members[] = {
    {"chunk_count", T_PYSSIZET, offsetof(Assembler, chunk_count), READONLY, NULL},
    {"encoded_count", T_PYSSIZET, offsetof(Assembler, encoded_count), READONLY, NULL},
    {0},
};
static PyGetSetDef flags[] = {
    {"is_stopped", (getter)get_flag, NULL, NULL, (void *)offsetof(Assembler, is_stopped)},
    {"has_missed", (getter)get_flag, NULL, NULL, (void *)offsetof(Assembler, has_missed)},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_init, Assembler_init}, {Py_tp_dealloc, Assembler_dealloc}, {Py_tp_methods, methods},
    {Py_tp_members, members},     {Py_tp_getset, flags},              {0},
};
static PyType_Spec spec = {
    MODULE ".Assembler", sizeof(Assembler), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots,
};

bool add_assembler(PyObject *module) {
    assembler_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return assembler_type && PyModule_AddType(module, assembler_type) == 0;
}
