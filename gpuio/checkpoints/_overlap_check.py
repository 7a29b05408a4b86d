"""Checks that two tensors of a load agree wherever their destinations share memory.

Otherwise one would overwrite the other, as when a model ties its head to its embedding and the file
has different values for the two. The check runs before the load writes anything, so it reads both
tensors to the host, box by box.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Operation
from gpuio.checkpoints import _fill
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFiles, make_transfer
from gpuio.checkpoints._read_table import ReadGroup, TensorRead, is_one_piece
from gpuio.checkpoints._strides import Box, StridedLayout, halves
from gpuio.checkpoints._tensor_ref import TensorRef, native_order
from gpuio.checkpoints._verification import verifying
from gpuio.device import HOST
from gpuio.formats import quoted

_BoxValues = tuple[TensorRef, Box, NDArray[Any]]
"""A destination, a box of it, and the file's values for that box."""


def is_one_tensor(first: TensorRead, second: TensorRead) -> bool:
    """Return whether both put the same bytes of a file in the same place, and so agree."""
    return (
        first.shard is second.shard
        and not first.shard.header.members
        and (first.stored, first.in_file) == (second.stored, second.in_file)
        and first.destination[:2] == second.destination[:2]
    )


async def check_equal_where_shared(
    op: Operation, parent: CompositeOp, files: CheckpointFiles, *pair: TensorRead
) -> None:
    """Raise ValueError unless the two reads would put equal values in the bytes that they share."""
    closed = [shard for shard in dict.fromkeys(read.shard for read in pair) if not shard.opened]
    for shard in closed:
        await shard.reopen(op, files)

    first, second = (_BoxReader(op, parent, read) for read in pair)
    layouts = first.destination.layout, second.destination.layout
    for first_box, second_box in _intersecting_boxes(*layouts, _fill.HOST_CHUNK_BYTES):
        values = await first.read(first_box), await second.read(second_box)
        if not await parent.offload(op, functools.partial(_agree, *values)):
            for read in pair:
                await _verify(op, parent, read)
            raise ValueError(
                f"{parent.source}: {quoted(pair[0].name)} and {quoted(pair[1].name)} differ in the "
                "file, but share their memory in into, so one would overwrite the other: "
                "give each its own memory, such as by untying the model's weights"
            )

    for shard in closed:
        await shard.close(op, files)


async def _verify(op: Operation, parent: CompositeOp, read: TensorRead) -> None:
    """Raise FormatError if the tensor has a checksum, and does not match it."""
    shard = read.shard
    if shard.checksums and shard.opened:
        async with verifying(op, parent, shard.opened, shard.checksums, shard.tensors) as file:
            await file.read(op, [(read.in_file.start, 1)])  # The rest is read for the checksum.


class _BoxReader:
    """Reads boxes of one tensor to the host, and leaves its destination alone."""

    def __init__(self, op: Operation, parent: CompositeOp, read: TensorRead) -> None:
        self.destination = read.destination
        self._op, self._parent, self._read = op, parent, read
        self._whole: NDArray[Any] | None = None

    async def read(self, box: Box) -> _BoxValues:
        in_file = self._read.in_file
        if not self._read.shard.header.members:
            return self.destination, box, await self._read_to_host(in_file.select(box))
        # Any read of a zip member takes all its bytes, for its checksum, so it is read only once.
        if self._whole is None:
            self._whole = await self._read_to_host(in_file)
        return self.destination, box, np.asarray(self._whole[box])

    async def _read_to_host(self, in_file: StridedLayout) -> NDArray[Any]:
        shard, dtype = self._read.shard, self._read.stored.dtype
        values, opened = np.empty(in_file.shape, native_order(dtype)), shard.opened
        assert opened
        on_host = TensorRef.of(values, writable=True)
        is_plain = not shard.header.members and not self._read.stored.is_lazy
        if is_plain and is_one_piece(in_file, dtype, on_host.layout, values.dtype):
            piece = np.array([[in_file.start], [on_host.layout.start], [values.nbytes]], np.int64)
            await opened.transfer(self._op, [make_transfer(False, HOST, piece, [values])])
        else:
            read = dataclasses.replace(self._read, in_file=in_file, destination=on_host)
            await _fill.fill(self._op, self._parent, opened, [ReadGroup.of_one(read)], [values])
        return values


def _intersecting_boxes(
    first: StridedLayout, second: StridedLayout, max_bytes: int
) -> Iterator[tuple[Box, Box]]:
    """Yield pairs of boxes whose address ranges intersect, and each span at most `max_bytes`."""
    stack = [[first.whole_box, second.whole_box]]
    while stack:
        boxes = stack.pop()
        parts = first.select(boxes[0]), second.select(boxes[1])
        (first_low, first_high), (second_low, second_high) = (part.bounds() for part in parts)
        if first_high <= second_low or second_high <= first_low:
            continue
        spans = first_high - first_low, second_high - second_low
        divisible = [i for i in (0, 1) if spans[i] > max(max_bytes, parts[i].itemsize)]
        if not divisible:
            yield boxes[0], boxes[1]
            continue
        larger = max(divisible, key=lambda i: spans[i])
        for half in reversed(halves(boxes[larger], parts[larger])):
            stack.append([half, boxes[1]] if larger == 0 else [boxes[0], half])


def _agree(first: _BoxValues, second: _BoxValues) -> bool:
    """Write both boxes to a scratch copy of their memory, and return whether the first survives."""
    layouts = [tensor.layout.select(box) for tensor, box, _ in (first, second)]
    expected, overwriting = (tensor.converted(values) for tensor, _, values in (first, second))
    if layouts[0] == layouts[1] and expected.dtype == overwriting.dtype:
        return _are_equal(expected, overwriting)
    bounds = [*layouts[0].bounds(), *layouts[1].bounds()]
    scratch = np.empty(max(bounds) - min(bounds), np.uint8)
    found = layouts[0].view(scratch, expected.dtype, min(bounds))
    found[...] = expected
    layouts[1].view(scratch, overwriting.dtype, min(bounds))[...] = overwriting
    return _are_equal(expected, found)


def _are_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Compare two arrays. 0.0 equals -0.0, and any two NaNs are equal."""
    first, second = np.ravel(first), np.ravel(second)
    if np.array_equal(first.view(np.uint8), second.view(np.uint8)):
        return True
    with np.errstate(all="ignore"):
        return bool(((first == second) | ((first != first) & (second != second))).all())
