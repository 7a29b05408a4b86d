/* What the files of the extension module gpuio.chunked._native share. _native.pyi documents it. */
#pragma once

#include "binding.h"

#include <stdatomic.h>
#include <sys/queue.h>

#define MODULE "gpuio.chunked._native"

/* A block of host memory, which goes back to its pool when this object is freed. */
typedef struct {
    PyObject_HEAD
    PyObject *pool;
    char *address;
    Py_ssize_t nbytes;
    bool is_mapped;
} HostBuffer;

/* One tile. Only assembler.c uses the first group of members. */
typedef struct Assembler {
    PyObject_HEAD
    PyObject *arguments; /* These keep the chunks' memory alive. */
    const char *fill_value;
    Py_ssize_t item_bytes, swap_bytes, chunk_bytes;
    Py_ssize_t dimension_count, chunk_count, encoded_count;
    struct Dimension *dimensions;
    struct Chunk *chunks;
    char *target;
    _Atomic Py_ssize_t next;
    atomic_bool is_stopped, has_missed;

    bool is_staged; /* If so, each thread asks Python for the target. */
    bool is_added;  /* The GIL guards this, and the queue's mutex guards the rest. */
    int thread_count;
    TAILQ_ENTRY(Assembler) link;
} Assembler;

typedef struct {
    char *address;
    size_t nbytes;
} Scratch;

/* These are ZSTD_createDCtx, ZSTD_decompressDCtx and ZSTD_freeDCtx, or functions like them. */
typedef struct {
    void *(*create)(void);
    /* It returns the decoded size, or a huge error code. */
    size_t (*decode)(void *context, void *out, size_t out_bytes, const void *in, size_t in_bytes);
    size_t (*free)(void *context);
} Decoder;

/* What one thread keeps from one chunk to the next. */
typedef struct {
    PyThreadState *thread; /* It takes the GIL again with this. */
    Scratch stored, decoded;
    Decoder decoder;
    void *context; /* This is that decoder's. */
} Worker;

extern PyTypeObject *host_buffer_type, *assembler_type;

/* Without the GIL: claim and finish chunks of a tile, until each has been claimed. */
void assemble(Assembler *, Worker *);
Py_ssize_t count_unclaimed(Assembler *);
void free_worker(Worker *);

/* Each of these adds its file's types to the module, or returns false with an exception. */
bool add_buffers(PyObject *module);
bool add_assembler(PyObject *module);
bool add_queue(PyObject *module);
