"""`read_many` and `write_many` check and plan all of their pieces within the call.

They check every array each time, so they notice storage that was freed, resized or swapped, and a
list that has changed. That takes 0.1 to 0.4 µs for each array of NumPy, CuPy or PyTorch, and
several for a subclass or any other buffer. gpuio remembers which GPU holds an array that CuPy or
PyTorch allocated. With PyTorch 2.11.0 and 2.13.0, whose private objects it knows, it also remembers
the layouts of about a thousand tensors of up to five axes. It keeps no array alive.

The call also checks and copies `offsets` and `rows`, so you may change them afterwards. That takes
a few nanoseconds a piece, and about twice that for lists of ints. With more than 131,072 pieces it
releases the GIL, and a thread builds the rest of the table. If every block has the same layout, so
that `offsets[layer, i]` is `in_block[layer] + blocks[i]`, each piece takes under a nanosecond. To
keep the event loop responsive, give one request no more than about three million such pieces, or
half a million others.

No destination may be named twice. Checking that takes a sort, unless the destinations are in order,
are different rows of arrays that lie apart or are evenly interleaved, or are evenly spaced blocks
of a file.

# Permuted rows

A row may be a dense block whose axes are permuted, on any transport. In the file it is in C order,
so a cache that is laid out head first can read what one that is laid out token first wrote.

```python
token_first = np.random.rand(8, 16, 4, 32)  # blocks, tokens, heads, width
head_first = np.zeros((8, 4, 16, 32))
await ctx.write_many("block.bin", token_first, [0], rows=[5])
await ctx.read_many("block.bin", head_first.transpose(0, 2, 1, 3), [0], rows=[2])
assert (head_first[2, 3] == token_first[5, :, 3]).all()
```

The layers of one request may have different layouts. A row with gaps, or with an axis that is
reversed or broadcast, is a `ValueError`.

The bytes pass through scratch memory in batches of up to 32 MiB, and are permuted while other
batches move. On an NVIDIA GPU that memory comes from the driver, and a kernel of the highest
priority permutes it, which still waits if your kernels fill the GPU. Otherwise the context's
threads do, on the host. An AMD GPU needs twice the batch there, and a row of over 16 MiB is a batch
by itself.

A request uses at most 128 MiB of scratch memory, besides tables and such rows. For each target and
class, two requests of over 4 MiB and 32 smaller ones use it at once, and the others wait. A context
keeps up to 132 MiB on each device until it closes, and `stats()["memory"]["scratch_bytes"]` is the
total.
"""

# This module has the steps that are rare, or are for long lists. csrc/vectored.c and
# csrc/integers.c do the rest, and look up its public names.

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio.device import LAYER, Pages, SyncPoint, current_sync_points, wrap_address
from gpuio.transports._iovec import MAX_OFFSET, fill_table
from gpuio.transports._row_transfer import PieceGrid, RowTransfer
from gpuio.transports._transfer import Transfer

Integers = NDArray[np.int64]

MAX_PIECES_IN_CALL = 1 << 17
"""The call finishes a table of up to this many pieces, which takes about half a millisecond."""
MAX_LIST_PIECES_IN_CALL = 8192
"""This is the limit for a list of sources. With more, its request needs several turns anyway."""
MAX_HEAP_INTEGERS = 1 << 22
"""NumPy would hold the GIL for too long while it unmapped a larger array."""


def as_integers(values: Any, name: str) -> Integers:
    """Return the argument of this name as an array of int64, which may be the caller's own."""
    try:
        array = np.asarray(values)
    except TypeError:
        raise TypeError(f"{name} must be integers on the host: copy them there first") from None
    if not array.ndim or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a sequence of 64-bit integers")
    if array.size and array.dtype == np.uint64 and array.max() > MAX_OFFSET:
        raise ValueError(f"{array.max()} in {name} is too large")
    return array.astype(np.int64, copy=False)


def empty(rows: int, columns: int) -> Integers:
    if rows * columns <= MAX_HEAP_INTEGERS:
        return np.empty((rows, columns), np.int64)
    pages = Pages(8 * rows * columns)  # The reclaimer's thread unmaps these.
    array: Integers = wrap_address(pages.address, (rows, columns), False, "=i8", keep=pages)
    return array


def row_transfer(
    fields: tuple[bool, int, object, int, Integers, int],
    grid: tuple[bytes, int, bool],
    rows: Integers | None,
    terms: Integers | None,
    permutations: bytearray | None,
    is_deferred: bool,
) -> RowTransfer:
    """Return a transfer of very many rows, or of permuted ones. See `_iovec.fill_table`."""
    write, device, keep, nbytes, table, end_offset = fields
    transfer = RowTransfer(write, device, keep, nbytes, table=table, end_offset=end_offset)
    fill = functools.partial(fill_table, grid, rows, terms, table)
    transfer.defer_table(PieceGrid(*grid), permutations, fill)
    if not is_deferred:
        transfer.finish_table()
    return transfer


def sync_points_of(streams: set[tuple[int, int | None]]) -> list[SyncPoint]:
    """Return the sync points of buffers with these GPUs and declared streams."""
    return list({point for stream in streams for point in current_sync_points(*stream)})


def refuse_overlaps(transfer: Transfer, layers: bytes) -> None:
    """Sort the pieces of these layers, and raise ValueError if two have the same destination."""
    table, row_bytes = transfer.table, np.frombuffer(layers, LAYER)["row_bytes"]
    assert table is not None
    starts = table[0 if transfer.write else 1]
    if (
        _overlap_at_size(starts, int(row_bytes[0]))
        if (row_bytes == row_bytes[0]).all()
        else _overlap(starts, np.diff(table[2], prepend=0))
    ):
        what = "bytes of the file" if transfer.write else "memory"
        raise ValueError(f"a destination is named twice: two pieces would write the same {what}")


def _overlap_at_size(starts: Integers, size: int) -> bool:
    """Return whether any two ranges overlap, where all have the same size."""
    ordered = starts.flatten()
    ordered.sort()
    return ordered.size > 1 and int(np.minimum.reduce(ordered[1:] - ordered[:-1])) < size


def _overlap(starts: Integers, sizes: Integers) -> bool:
    """Return whether any two ranges overlap. An empty range overlaps nothing."""
    not_empty = sizes > 0
    starts = starts[not_empty]
    ends = starts + sizes[not_empty]
    if (starts[1:] >= ends[:-1]).all():
        return False
    starts.sort()
    ends.sort()
    return bool((starts[1:] < ends[:-1]).any())
