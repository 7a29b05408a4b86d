"""Turns the arguments of a read or a write into transfers, and checks them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio.device import _buffers
from gpuio.device._buffers import TENSOR_CLASSES, BufferRows
from gpuio.device._streams import SyncPoint, current_sync_points, named_sync_points
from gpuio.transports import Transfer

Integers = NDArray[np.int64]
Plan = tuple[Sequence[Transfer], Sequence[SyncPoint]]
"""A transfer for each device, and the GPU work that they must follow."""

MAX_OFFSET = 2**63 - 2**16  # leaves room to round the end up to a block
MARKS_PER_ROW = 256  # clearing this many flags costs as much as sorting one row


def plan_contiguous(write: bool, buffer: Any, offset: int, after: Any) -> Plan:
    address, nbytes, device, user, stream, keep = _buffers.whole(buffer, not write)
    if type(offset) is not int:
        offset = _as_offset(offset)
    if not 0 <= offset <= MAX_OFFSET - nbytes:
        raise _bad_offset(offset)
    markers: Sequence[SyncPoint] = ()
    if after is not None:
        markers = named_sync_points(after, user)
    elif user >= 0:
        markers = current_sync_points(user, stream)
    if type(buffer) in TENSOR_CLASSES and not write:
        _buffers.mark_modified(buffer)
    return (Transfer(write, device, keep, nbytes, offset, address),) if nbytes else (), markers


def plan_vectored(write: bool, buffers: Any, where: tuple[Any, Any], after: Any) -> Plan:
    offsets, rows = _as_integers(where[0], "offsets"), where[1]
    listed = isinstance(buffers, list | tuple)
    if listed and offsets.ndim == 1 and rows is None:
        _expect_shape(offsets, (len(buffers),), f"{len(buffers)} buffers")
        layers = [BufferRows(_buffers.whole(buffer, not write), 1, 0) for buffer in buffers]
        ids = np.zeros(1, np.int64)
    else:
        count = offsets.shape[-1]
        shape, what = ((len(buffers), count), "the layers") if listed else ((count,), "the rows")
        _expect_shape(offsets, shape, what)
        layers = [_buffers.rows(array, not write) for array in (buffers if listed else [buffers])]
        ids = _row_ids(rows, count, min((layer.length for layer in layers), default=count))
    if not offsets.size:
        return (), []

    # Fresh arrays of this size cost more in page faults than in arithmetic, and on cold caches each
    # call of NumPy costs as much as thousands of pieces. So there is one array, and few calls:
    # the table, by layer and row, with sizes in the place of its ends for now.
    memories = [layer.first for layer in layers]
    kinds = {(nbytes, device) for _, nbytes, device, *_ in memories}
    table = np.empty((3, len(layers), ids.size), np.int64)
    table[0] = offsets.reshape(table.shape[1:])
    table[2] = _column([memory[1] for memory in memories])
    np.multiply(_column([layer.stride for layer in layers]), ids, out=table[1])
    table[1] += _column([memory[0] for memory in memories])

    if (reach := _greatest(offsets) + max(kinds)[0]) > MAX_OFFSET:
        raise _bad_offset(least if (least := int(offsets.min())) < 0 else int(offsets.max()))
    if write or not _plainly_apart(layers, ids):
        starts, size = table[0 if write else 1], max(kinds)[0]
        if _too_close(starts, size) if min(kinds)[0] == size else _overlap(starts, table[2]):
            what = "bytes of the file" if write else "memory"
            raise ValueError(
                f"a destination is named twice: two pieces would write the same {what}"
            )

    transfers = []
    for device in sorted({device for nbytes, device in kinds if nbytes}):
        part: Integers = table
        if len(kinds) > 1:
            part = np.ascontiguousarray(table[:, [m[1] > 0 and m[2] == device for m in memories]])
        part = part.reshape(3, -1)
        np.add.accumulate(part[2], out=part[2])
        nbytes, known = int(part[2, -1]), reach if len(kinds) == 1 else None
        transfers.append(Transfer(write, device, memories, nbytes, table=part, reach=known))

    users = {(user, stream) for *_, user, stream, _ in memories if user >= 0}
    if after is not None:
        markers = named_sync_points(after, min((user for user, _ in users), default=-1))
    else:
        markers = list({marker for user in users for marker in current_sync_points(*user)})
    if TENSOR_CLASSES and not write:
        for buffer in buffers if listed else [buffers]:
            if type(buffer) in TENSOR_CLASSES:
                _buffers.mark_modified(buffer)
    return transfers, markers


def _row_ids(rows: Any, count: int, length: int) -> Integers:
    ids = np.arange(count) if rows is None else _as_integers(rows, "rows")
    if ids.shape != (count,):
        raise ValueError(f"rows has the shape {ids.shape}, but the offsets need {(count,)}")
    if count and _greatest(ids) >= length:
        row = ids.min() if ids.min() < 0 else ids.max()
        raise ValueError(f"there is no row {row} in a buffer of {length} rows")
    return ids


def _greatest(values: Integers) -> int:
    """As unsigned, so that one pass finds those that are negative too."""
    return int(np.maximum.reduce(values.view(np.uint64), axis=None))


def _column(values: list[int]) -> int | Integers:
    return values[0] if len(values) == 1 else np.array(values, np.int64)[:, None]


def _plainly_apart(layers: list[BufferRows], ids: Integers) -> bool:
    """Settles the usual case, different rows of one array, without a sort."""
    (_, row_bytes, *_), length, stride = layers[0]
    if len(layers) > 1 or abs(stride) < row_bytes or length > MARKS_PER_ROW * ids.size:
        return False
    named = np.zeros(length, np.bool_)
    named[ids] = True
    return bool(np.count_nonzero(named) == ids.size)


def _too_close(starts: Integers, size: int) -> bool:
    """`_overlap`, for pieces of one size."""
    ordered = starts.flatten()
    ordered.sort()
    return ordered.size > 1 and int(np.minimum.reduce(ordered[1:] - ordered[:-1])) < size


def _overlap(starts: Integers, sizes: Integers) -> bool:
    filled = sizes > 0
    starts = starts[filled]
    ends = starts + sizes[filled]
    if (starts[1:] >= ends[:-1]).all():
        return False
    starts.sort()
    ends.sort()
    return bool((starts[1:] < ends[:-1]).any())


def _as_offset(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"the offset must be an integer, not {type(value).__name__}") from None


def _bad_offset(offset: int) -> ValueError:
    return ValueError(f"the offset {offset} is {'negative' if offset < 0 else 'too large'}")


def _as_integers(values: Any, name: str) -> Integers:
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
