/* Remembers the layouts of PyTorch's tensors, and notices every change to them.
 *
 * PyTorch announces no change, and takes about 300 ns to answer all that a read must ask. But it
 * answers from two C++ objects, one for the tensor and one for its storage. Their bytes are the
 * tensor's *state*. The cache keeps a copy of the state beside the layout, and gives that layout
 * only while the state is the same. It interprets none of those bytes. _tensor_state.py finds out
 * where they are, and checks that each kind of change shows in them. It turns the cache on only for
 * the releases of PyTorch that it lists.
 *
 * An address that is reused does no harm. The cache reads only the objects of a tensor that it is
 * given, and of a storage that a weak reference has just shown to be alive. If a new tensor has the
 * address and the state of an old one, and the same storage, then it has the same layout too.
 *
 * The cache keeps no tensor or storage alive. All of this needs the GIL. */
#pragma once

#include "array_readers.h"

enum { MAX_TENSOR_STATE_BYTES = 224, MAX_STORAGE_STATE_BYTES = 96 };

typedef struct {
    const void *tensor_object, *storage_object;
    char tensor[MAX_TENSOR_STATE_BYTES], storage[MAX_STORAGE_STATE_BYTES];
} TensorState;

/* If the tensor is as it was remembered, fills in its axes, its address and its size, sets
 * `memory.keep` to a new reference to its storage, and returns true. */
bool recall_tensor(PyObject *tensor, ArrayLayout *, bool *on_gpu);

/* Copies a tensor's state. Returns false if tensors cannot be remembered. An exception may then be
 * set. */
bool copy_tensor_state(PyObject *tensor, PyObject *storage, TensorState *);

/* Remembers a layout that was read after the state was copied, unless that has changed meanwhile.
 * The layout's `memory.keep` must be the storage. */
void remember_tensor(PyObject *tensor, const TensorState *, const ArrayLayout *, bool on_gpu);

/* Provides the function `find_state` of _tensor_state.py. */
void set_state_finder(PyObject *function);
