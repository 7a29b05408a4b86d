"""Checks the arguments of a read or a write, and turns them into transfers.

The planners run within the application's call, since they ask which streams are current on its
thread. In both, `after` is the request's keyword of that name.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio.device import (
    HOST,
    LAYER,
    Pages,
    SyncPoint,
    current_sync_points,
    mark_tensors_modified,
    named_sync_points,
    wrap_address,
)
from gpuio.device._buffers import Layers, layers_of
from gpuio.transports import _iovec
from gpuio.transports._row_transfer import PieceGrid, RowTransfer
from gpuio.transports._transfer import SLICE_BYTES, Transfer

Integers = NDArray[np.int64]
Plan = tuple[Sequence[Transfer], Sequence[SyncPoint]]
"""A transfer for each device, and the GPU work that the transfers must wait for."""

MAX_OFFSET = _iovec.MAX_OFFSET
MAX_PIECES_IN_CALL = 1 << 17
"""The call finishes a table of up to this many pieces, which takes about half a millisecond."""
MAX_HEAP_INTEGERS = 1 << 22
"""NumPy would hold the GIL for too long while it unmapped a larger array."""

_iovec.configure(Transfer, SLICE_BYTES, named_sync_points)
plan_contiguous = _iovec.plan_contiguous


def plan_vectored(write: bool, buffers: Any, where: tuple[Any, ...], after: Any) -> Plan:
    """Plan a `read_many` or a `write_many`. `where` holds its `offsets` and its `rows`.

    `buffers` is one array with a piece in each row, a list of such arrays, or a list of buffers
    that are one piece each. All three are treated as *layers* with the same rows in each: the
    first is one layer, and the last is layers of one row.

    `where` may have a third member, `bases`: an int64 for each column of `offsets`, which is added
    to that column's offsets. The pieces are then ordered column by column, not layer by layer.
    """
    offsets, rows = as_integers(where[0], "offsets"), where[1]
    bases: Integers | None = where[2] if len(where) > 2 else None
    if bases is not None:
        _expect_shape(offsets, (*offsets.shape[:-1], len(bases)), "the sources")
    is_list, count = isinstance(buffers, list | tuple), offsets.shape[-1]
    arrays = tuple(buffers) if is_list else (buffers,)
    if is_list and offsets.ndim == 1 and rows is None:
        _expect_shape(offsets, (len(arrays),), f"{len(arrays)} buffers")
        layers = layers_of(arrays, not write, has_rows=False)
        offsets, bases, ids = offsets[:, None], None if bases is None else bases[:, None], None
    else:
        shape, what = ((len(arrays), count), "the layers") if is_list else ((count,), "the rows")
        _expect_shape(offsets, shape, what)
        layers = layers_of(arrays, not write, has_rows=True)
        ids = _row_ids(rows, count, layers.length if arrays else count)
    if not offsets.size:
        return (), []

    grid = PieceGrid(layers.table, offsets.shape[-1], bases is not None)
    transfers = [_transfer_of(write, layers, grid, ids, offsets, bases)]
    _refuse_overlaps(transfers[0], grid, ids)
    if len(layers.devices) > 1 or None in layers.devices:
        transfers = _split_by_device(write, layers, grid, ids, offsets, bases)
    points = _sync_points(layers.streams, after)
    if not write:
        mark_tensors_modified(layers.tensors)
    return transfers, points


def _transfer_of(
    write: bool,
    layers: Layers,
    grid: PieceGrid,
    ids: Integers | None,
    offsets: Integers,
    bases: Integers | None,
) -> Transfer:
    """Check and copy the offsets, and return a transfer of all the grid's pieces."""
    table = _empty(3 * offsets.size).reshape(3, -1)
    end_offset = _iovec.copy_offsets(grid, offsets, bases, table)
    if end_offset < 0:
        if (least := int(offsets.min())) < 0:
            raise ValueError(f"the offset {least} is negative")
        raise ValueError(f"the offset {offsets.max()} is too large")
    device = next(iter(layers.devices))
    nbytes = _iovec.column_bytes(grid) * grid.column_count
    arguments = write, HOST if device is None else device, layers.keep, nbytes
    if layers.is_permuted or offsets.size > MAX_PIECES_IN_CALL:
        transfer = RowTransfer(*arguments, table=table, end_offset=end_offset)
        fill = functools.partial(_iovec.fill_addresses, grid, ids, table)
        transfer.defer_table(grid, layers.permutations if layers.is_permuted else None, fill)
        if offsets.size <= MAX_PIECES_IN_CALL:
            transfer.finish_table()
        return transfer
    _iovec.fill_addresses(grid, ids, table)
    return Transfer(*arguments, table=table, end_offset=end_offset)


def _split_by_device(
    write: bool,
    layers: Layers,
    grid: PieceGrid,
    ids: Integers | None,
    offsets: Integers,
    bases: Integers | None,
) -> list[Transfer]:
    """Return a transfer for each device, without the layers that are empty."""
    entries, transfers = np.frombuffer(grid.layers, LAYER), []
    for device in sorted(device for device in layers.devices if device is not None):
        chosen = (entries["device"] == device) & (entries["row_bytes"] > 0)
        part = layers._replace(table=entries[chosen].tobytes(), devices={device})
        its_grid = grid._replace(layers=part.table)
        its_bases = bases if bases is None or bases.ndim == 1 else bases[chosen]
        transfers.append(_transfer_of(write, part, its_grid, ids, offsets[chosen], its_bases))
    return transfers


def _sync_points(streams: set[tuple[int, int | None]], after: Any) -> list[SyncPoint]:
    if after is not None:
        return named_sync_points(after, min((gpu for gpu, _ in streams), default=HOST))
    return list({point for stream in streams for point in current_sync_points(*stream)})


def _row_ids(rows: Any, count: int, length: int) -> Integers | None:
    """Check and copy the `count` rows that are to be moved, of layers that have `length` rows."""
    if rows is None:
        if count > length:
            raise _no_row(count - 1, length)
        return None
    given, ids = as_integers(rows, "rows"), _empty(count)
    if given.shape != (count,):
        raise ValueError(f"rows has the shape {given.shape}, but the offsets need {(count,)}")
    if not _iovec.copy_rows(given, length, ids):
        raise _no_row(int(ids.min() if ids.min() < 0 else ids.max()), length)
    return ids


def _no_row(row: int, length: int) -> ValueError:
    return ValueError(f"there is no row {row} in a buffer of {length} rows")


def _empty(count: int) -> Integers:
    if count <= MAX_HEAP_INTEGERS:
        return np.empty(count, np.int64)
    pages = Pages(8 * count)  # The reclaimer's thread unmaps these.
    array: Integers = wrap_address(pages.address, (count,), False, "=i8", keep=pages)
    return array


def _refuse_overlaps(transfer: Transfer, grid: PieceGrid, ids: Integers | None) -> None:
    """Raise ValueError if two pieces have the same destination."""
    if transfer.write:
        offsets = transfer.offsets if type(transfer) is RowTransfer else transfer.table
        assert offsets is not None
        if _iovec.are_apart_in_file(grid, offsets):
            return
    elif _iovec.are_apart_in_memory(grid, ids):
        return

    table, row_bytes = transfer.table, np.frombuffer(grid.layers, LAYER)["row_bytes"]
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


def as_integers(values: Any, name: str) -> Integers:
    """Return the argument of this name as an array of int64, which may be the caller's own."""
    if type(values) is list and values:  # NumPy would take eight times as long over a list.
        shape = (len(values), len(values[0])) if type(values[0]) is list else (len(values),)
        if _iovec.copy_list(values, copy := np.empty(shape, np.int64)):
            return copy
    try:
        array = np.asarray(values)
    except TypeError:
        raise TypeError(f"{name} must be integers on the host: copy them there first") from None
    if not array.ndim or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a sequence of 64-bit integers")
    if array.size and array.dtype == np.uint64 and array.max() > MAX_OFFSET:
        raise ValueError(f"{array.max()} in {name} is too large")
    return array.astype(np.int64, copy=False)


def _expect_shape(offsets: Integers, shape: tuple[int, ...], what: str) -> None:
    if offsets.shape != shape:
        raise ValueError(f"offsets has the shape {offsets.shape}, but {what} need {shape}")
