"""Turns the arguments of a read or a write into transfers, and checks them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio.device import _buffers
from gpuio.device._buffers import Memory, Rows
from gpuio.device._streams import Marker, current_markers, named_markers
from gpuio.transports import Transfer

Integers = NDArray[np.int64]
Plan = tuple[Sequence[Transfer], list[Marker]]
"""A transfer for each device, and the GPU work that they must follow."""

MAX_OFFSET = 2**63 - 2**16  # leaves room to round the end up to a block


def one(write: bool, buffer: Any, offset: int, after: Any) -> Plan:
    address, nbytes, device, user, stream, keep = _buffers.whole(buffer, not write)
    if type(offset) is not int:
        offset = _as_offset(offset)
    if not 0 <= offset <= MAX_OFFSET - nbytes:
        raise _bad_offset(offset)
    if after is not None:
        markers = named_markers(after, user)
    else:
        markers = current_markers(user, stream) if user >= 0 else []
    return (Transfer(write, device, keep, nbytes, offset, address),) if nbytes else (), markers


def many(write: bool, buffers: Any, where: tuple[Any, Any], after: Any) -> Plan:
    offsets, rows = _as_integers(where[0], "offsets"), where[1]
    if not isinstance(buffers, list | tuple):
        _expect_shape(offsets, (offsets.size,), "one array")
        memories, addresses = _rows_of([buffers], offsets.size, rows, write)
    elif offsets.ndim == 2 or rows is not None:
        _expect_shape(offsets, (len(buffers), offsets.shape[-1]), f"{len(buffers)} layers")
        memories, addresses = _rows_of(buffers, offsets.shape[1], rows, write)
    else:
        _expect_shape(offsets, (len(buffers),), f"{len(buffers)} buffers")
        memories = [_buffers.whole(buffer, not write) for buffer in buffers]
        addresses = np.array([address for address, *_ in memories], np.int64).reshape(-1, 1)

    # From here on, row k of each array is about memories[k].
    offsets = offsets.reshape(addresses.shape)
    sizes = np.array([nbytes for _, nbytes, *_ in memories], np.int64).reshape(-1, 1)
    if offsets.size:
        if (least := int(offsets.min())) < 0:
            raise _bad_offset(least)
        if (most := int(offsets.max())) > MAX_OFFSET - int(sizes.max()):
            raise _bad_offset(most)
    filled = sizes[:, 0] > 0
    if _overlap(offsets if write else addresses, sizes, filled):
        what = "bytes of the file" if write else "memory"
        raise ValueError(f"a destination is named twice: two pieces would write the same {what}")

    devices = np.array([device for _, _, device, *_ in memories])
    transfers = [
        _transfer(write, device, memories, offsets, addresses, sizes, filled & (devices == device))
        for device in (sorted(set(devices[filled].tolist())) if offsets.size else ())
    ]
    users = {(user, stream) for *_, user, stream, _ in memories if user >= 0}
    if after is not None:
        return transfers, named_markers(after, min((user for user, _ in users), default=-1))
    return transfers, list({marker for user in users for marker in current_markers(*user)})


def _rows_of(
    arrays: Sequence[Any], count: int, chosen: Any, write: bool
) -> tuple[list[Memory], Integers]:
    ids = np.arange(count) if chosen is None else _as_integers(chosen, "rows")
    if ids.shape != (count,):
        raise ValueError(f"rows has the shape {ids.shape}, but there are {count} offsets an array")
    layers: list[Rows] = [_buffers.rows(array, not write) for array in arrays]
    least, most = (int(ids.min()), int(ids.max())) if count else (0, -1)
    addresses = np.empty((len(layers), count), np.int64)
    for layer, into in zip(layers, addresses, strict=True):
        if least < 0 or most >= layer.length:
            row = least if least < 0 else most
            raise ValueError(f"there is no row {row} in a buffer of {layer.length} rows")
        np.multiply(ids, layer.stride, out=into)
        into += layer.first[0]
    return [layer.first for layer in layers], addresses


def _overlap(starts: Integers, sizes: Integers, filled: NDArray[np.bool_]) -> bool:
    if not filled.all():
        starts, sizes = starts[filled], sizes[filled]
    if starts.size < 2:
        return False
    firsts = starts.ravel()
    if sizes.min() == sizes.max():
        size = sizes[0, 0]
        return bool(np.diff(firsts).min() < size and np.diff(np.sort(firsts)).min() < size)
    return bool((np.sort(firsts)[1:] < np.sort((starts + sizes).ravel())[:-1]).any())


def _transfer(
    write: bool,
    device: int,
    keep: object,
    offsets: Integers,
    addresses: Integers,
    sizes: Integers,
    chosen: NDArray[np.bool_],
) -> Transfer:
    if not chosen.all():
        offsets, addresses, sizes = offsets[chosen], addresses[chosen], sizes[chosen]
    table = np.empty((3, *offsets.shape), np.int64)
    table[0], table[1], table[2] = offsets, addresses, sizes
    flat = table.reshape(3, -1)
    np.cumsum(flat[2], out=flat[2])
    return Transfer(write, device, keep, int(flat[2, -1]), table=flat)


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
