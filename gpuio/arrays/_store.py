"""How a value reaches an array's file. It is written through: the cache only hears of it."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Operation, OperationGroup, io_ops
from gpuio.arrays import _coalesce
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._indexing import Pieces, Selection
from gpuio.device import HOST
from gpuio.device._gpu import MAX_PIECES
from gpuio.transports import Transfer

REPEATED_PIECE_BYTES = 1 << 20
"""A value that repeats is laid out for this much more than one period, so any piece fits in it."""
SPREAD_BYTES = 16 << 20
"""One that is broadcast in another way is laid out this much at a time."""

Layout = int | NDArray[Any]
"""After how many bytes a value's buffer repeats; or else the value, broadcast."""


async def store(op: Operation, backing: ArrayFile, wanted: Selection, layout: Layout) -> None:
    await io_ops.follow_streams(op)
    if not wanted.nbytes:
        return
    version = await backing.writable(op)
    op.started_at = op.core.clock()
    await _write_value(op, version, wanted, layout)
    await backing.confirm_written(op, version)


async def _write_value(
    op: Operation, version: FileSnapshot, wanted: Selection, layout: Layout
) -> None:
    if isinstance(layout, int):
        piece_bytes = REPEATED_PIECE_BYTES if layout < wanted.nbytes else wanted.run_bytes
        for pieces in wanted.batches(0, piece_bytes, MAX_PIECES):
            pieces[1] %= layout
            await _write_pieces(op, version, wanted, pieces, op.transfers[0])
        return
    count = min(SPREAD_BYTES // min(wanted.run_bytes, REPEATED_PIECE_BYTES), MAX_PIECES)
    for pieces in wanted.batches(0, REPEATED_PIECE_BYTES, count):
        start, end = int(pieces[1, 0]), int(pieces[1:, -1].sum())
        data = await op.run_in_thread(functools.partial(_bytes_of, layout, start, end))
        pieces[1] -= start
        part = Transfer(True, HOST, data, data.nbytes, 0, data.ctypes.data)
        await _write_pieces(op, version, wanted, pieces, part)


async def _write_pieces(
    op: Operation, version: FileSnapshot, wanted: Selection, pieces: Pieces, value: Transfer
) -> None:
    pieces[1] += value.address
    runs = _coalesce.joined(pieces if wanted.is_regular else _last_of_each(pieces))
    transfer = version.transfer(True, value.device, value.keep, runs)
    async with OperationGroup(
        op, version.transfers
    ) as crew:  # one at a time, so that the last one wins
        crew.start("write", [transfer], write, version)
    op.moved += int(pieces[2].sum())


async def write(op: Operation, version: FileSnapshot) -> None:
    try:
        await version.move(op)
    finally:
        version.writes += 1


def _last_of_each(pieces: Pieces) -> Pieces:
    """In the order of the file."""
    backwards = pieces[:, ::-1]
    return backwards.take(np.unique(backwards[0], return_index=True)[1], axis=1)


def _bytes_of(spread: NDArray[Any], start: int, end: int) -> NDArray[np.uint8]:
    """Of what a contiguous copy would be."""
    first, lead = divmod(start, spread.itemsize)
    elements = np.nditer(spread, ["buffered", "external_loop", "ranged"], order="C")
    elements.iterrange = first, -(-end // spread.itemsize)  # type: ignore[misc]
    data = np.concatenate([np.array(part).view(np.uint8) for part in elements])
    return data[lead : lead + end - start]
