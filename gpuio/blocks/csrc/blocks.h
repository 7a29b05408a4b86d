/* What the files of the extension share. _tables.pyi documents the extension. */
#pragma once

#include "binding.h"
#include "siphash.h"

#define MODULE "gpuio.blocks._tables"

/* The states of a slot. In the last two it holds a block. */
enum { FREE, CLAIMED, PROBATION, PROTECTED };

/* What one slot holds. `RECORD` in _format.py must agree with this, and explains the fields. */
typedef struct {
    Digest digest;
    uint64_t stamp;
    uint32_t slot, checksum, nbytes, state;
    uint64_t check;
} Record;

/* Returns new bytes, and where their content is. On failure it sets an exception. */
static inline PyObject *new_bytes(size_t nbytes, void *content_out) {
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, nbytes);
    void *content = bytes ? PyBytes_AsString(bytes) : NULL;
    memcpy(content_out, &content, sizeof content);
    return bytes;
}

/* Each adds its part to the module, or else sets an exception and returns false. */
bool add_hashing(PyObject *module);
bool add_index(PyObject *module);
bool add_journal(PyObject *module);
bool add_pieces(PyObject *module);
