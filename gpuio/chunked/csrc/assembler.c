/* Decodes a tile's chunks, and copies their elements to their places, without the GIL.
 *
 * A tile has some parts in each dimension, and one chunk for each combination of those, in C order.
 * Several threads may work on a tile at once, each of which claims one chunk at a time. A chunk
 * that cannot be decoded here goes back to Python, which has every codec and makes every error. */
#include "chunked.h"

#include <stdatomic.h>
#include <string.h>

enum { MAX_DIMENSIONS = 34, ALL_CLAIMED = -1 };

/* This is the signature of ZSTD_decompress. It returns the decoded size, or a huge error code. */
typedef size_t (*Decoder)(void *out, size_t out_bytes, const void *in, size_t in_bytes);

/* The elements from `start` to `stop` of a dimension, the first of which is at `offset` in its
 * chunk. Those of a list of points have their offsets in the dimension's table instead. */
typedef struct {
    int64_t start, stop, offset;
} Part;

typedef struct {
    Part *parts;
    Py_ssize_t part_count;
    int64_t source_step, target_step;
    /* For a list of points, each one's offset in its chunk, and perhaps its place in the target. */
    Py_buffer offsets, places;
} Dimension;

typedef struct {
    const char *data; /* It is NULL for a chunk that was never written. */
    size_t nbytes;
    bool is_encoded;
    Decoder decoder;
    char *kept; /* If this is set, the chunk is to be decoded there. */
} Chunk;

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* These keep the chunks' memory alive. */
    const char *fill_value;
    Py_ssize_t item_bytes, swap_bytes, chunk_bytes;
    Py_ssize_t dimension_count, chunk_count;
    Dimension *dimensions;
    Chunk *chunks;
    _Atomic Py_ssize_t next;
} Assembler;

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
    const bool is_fill = !self->chunks[number].data;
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

/* Return where a chunk is best decoded: where it is kept, or in its place, or else at `scratch`. */
static char *decoding_place(const Assembler *self, Py_ssize_t number, char *target, char *scratch) {
    if (self->chunks[number].kept) return self->chunks[number].kept;
    ChunkCopy copy;
    plan_copy(self, number, &copy);
    const bool is_one_run = !copy.loop_count && copy.run_bytes == self->chunk_bytes;
    return target && is_one_run && !copy.swap_bytes ? target + copy.target_offset : scratch;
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

/* Claim and finish chunks. Return the number of one that Python must decode, or ALL_CLAIMED. */
static Py_ssize_t assemble(Assembler *self, char *target, char *scratch) {
    for (Py_ssize_t number; (number = atomic_fetch_add(&self->next, 1)) < self->chunk_count;) {
        const Chunk *chunk = &self->chunks[number];
        const char *data = chunk->data ? chunk->data : self->fill_value;
        if (chunk->is_encoded) {
            const size_t nbytes = self->chunk_bytes;
            char *out = decoding_place(self, number, target, scratch);
            if (!chunk->decoder || chunk->decoder(out, nbytes, data, chunk->nbytes) != nbytes)
                return number;
            data = out;
        }
        place_chunk(self, number, target, data);
    }
    return ALL_CLAIMED;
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

static bool read_chunk(const Assembler *self, PyObject *given, PyObject *kept, Chunk *chunk) {
    if (given == Py_None) return true;
    if (!PyTuple_Check(given)) return (chunk->data = whole_chunk(self, given));
    HostBuffer *buffer;
    PyObject *codecs;
    Py_ssize_t start, nbytes;
    unsigned long long decoder;
    if (!PyArg_ParseTuple(given, "O!nnOK", host_buffer_type, &buffer, &start, &nbytes, &codecs,
                          &decoder))
        return false;
    if (start < 0 || nbytes < 0 || start > buffer->nbytes - nbytes)
        return refuse("a chunk lies outside its buffer");
    *chunk = (Chunk){buffer->address + start, nbytes, true, (Decoder)(uintptr_t)decoder, NULL};
    return kept == Py_None || (chunk->kept = whole_chunk(self, kept));
}

static bool read_arguments(Assembler *self, PyObject *args) {
    PyObject *dimensions, *chunks, *kept;
    if (!PyArg_ParseTuple(args, "O!O!O!y#nn", &PyList_Type, &dimensions, &PyList_Type, &chunks,
                          &PyList_Type, &kept, &self->fill_value, &self->item_bytes,
                          &self->swap_bytes, &self->chunk_bytes))
        return false;
    self->arguments = Py_NewRef(args);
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

static PyObject *Assembler_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !read_arguments((Assembler *)self, args)) Py_CLEAR(self);
    return self;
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
    free_object(self);
}

static PyObject *Assembler_work(Assembler *self, PyObject *args) {
    unsigned long long target, scratch;
    Py_ssize_t number = ALL_CLAIMED;
    Py_buffer decoded = {0};
    if (!PyArg_ParseTuple(args, "KK|ny*", &target, &scratch, &number, &decoded)) return NULL;
    if (decoded.buf && (decoded.len != self->chunk_bytes || number < 0 ||
                        number >= self->chunk_count || !self->chunks[number].is_encoded)) {
        PyBuffer_Release(&decoded);
        return PyErr_Format(PyExc_ValueError, "those are not the bytes of chunk %zd", number);
    }
    WITHOUT_GIL({
        if (decoded.buf) place_chunk(self, number, (char *)target, decoded.buf);
        number = assemble(self, (char *)target, (char *)scratch);
    });
    PyBuffer_Release(&decoded);
    if (number == ALL_CLAIMED) Py_RETURN_NONE;
    char *out = decoding_place(self, number, (char *)target, (char *)scratch);
    PyObject *view = PyMemoryView_FromMemory(out, self->chunk_bytes, PyBUF_WRITE);
    return Py_BuildValue("nN", number, view);
}

static PyObject *Assembler_unclaimed(Assembler *self, PyObject *Py_UNUSED(args)) {
    const Py_ssize_t count = self->chunk_count - atomic_load(&self->next);
    return PyLong_FromSsize_t(count > 0 ? count : 0);
}

static PyObject *Assembler_stop(Assembler *self, PyObject *Py_UNUSED(args)) {
    atomic_store(&self->next, self->chunk_count);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    METHOD("work", Assembler_work, METH_VARARGS),
    METHOD("unclaimed", Assembler_unclaimed, METH_NOARGS),
    METHOD("stop", Assembler_stop, METH_NOARGS),
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, Assembler_new},
    {Py_tp_dealloc, Assembler_dealloc},
    {Py_tp_methods, methods},
    {0},
};

bool add_assembler(PyObject *module) {
    return add_type(module, MODULE ".Assembler", sizeof(Assembler), slots);
}
