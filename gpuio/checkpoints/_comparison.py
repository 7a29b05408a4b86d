"""Checks that two tensors of a load agree wherever their destinations share memory.

Otherwise one would overwrite the other, as when a model ties its head to its embedding and the file
has different values for the two. The check runs before the load writes anything, so it reads both
tensors to the host, part by part.
"""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Operation
from gpuio.checkpoints._arrays import Placed, native
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._strides import Grid, Key, halves
from gpuio.checkpoints._tensor_read import Item
from gpuio.formats import quoted

Fill = Callable[[Operation, CheckpointFile, list[Item]], Awaitable[None]]
"""Reads items of one file into their destinations."""


async def compare(
    op: Operation,
    job: CompositeOp,
    files: CheckpointFiles,
    fill: Fill,
    pair: tuple[Item, Item],
    chunk_bytes: int,
) -> None:
    """Raise ValueError unless the two items would put equal values in the bytes they share."""
    closed = [shard for shard in dict.fromkeys(item.shard for item in pair) if not shard.opened]
    for shard in closed:
        await shard.reopen(op, files)

    first, second = (_Reader(item, fill) for item in pair)
    for first_key, second_key in _meeting_parts(first.out.grid, second.out.grid, chunk_bytes):
        first_values = await first.read(op, first_key)
        second_values = await second.read(op, second_key)
        parts = (first.out, first_key, first_values), (second.out, second_key, second_values)
        if not await job.offload(op, functools.partial(_agree, *parts)):
            raise ValueError(
                f"{job.source}: {quoted(pair[0].name)} and {quoted(pair[1].name)} differ in the "
                "file, but share their memory in into, so one would overwrite the other: "
                "give each its own memory, such as by untying the model's weights"
            )

    for shard in closed:
        assert shard.opened
        opened, shard.opened = shard.opened, None
        await files.close(op, opened)


class _Reader:
    """Reads parts of one tensor to the host."""

    def __init__(self, item: Item, fill: Fill) -> None:
        assert item.out
        self.out, self._item, self._fill = item.out, item, fill
        self._whole: NDArray[Any] | None = None

    async def read(self, op: Operation, key: Key) -> NDArray[Any]:
        if self._item.shard.kind != "npz":
            return await self._read(op, self._item.source.at(key))
        # Any read of a member takes all its bytes, for its checksum, so it is read only once.
        if self._whole is None:
            self._whole = await self._read(op, self._item.source)
        return np.asarray(self._whole[key])

    async def _read(self, op: Operation, source: Grid) -> NDArray[Any]:
        values = np.empty(source.shape, native(self._item.tensor.dtype))
        part = dataclasses.replace(self._item, source=source, out=Placed.of(values, True))
        assert part.shard.opened
        await self._fill(op, part.shard.opened, [part])
        return values


def _meeting_parts(first: Grid, second: Grid, most_bytes: int) -> Iterator[tuple[Key, Key]]:
    """Yield parts of the two grids whose address ranges intersect, and are each small enough."""
    left = [[tuple(slice(0, length) for length in grid.shape) for grid in (first, second)]]
    while left:
        keys = left.pop()
        parts = first.at(keys[0]), second.at(keys[1])
        (first_low, first_high), (second_low, second_high) = (part.bounds() for part in parts)
        if first_high <= second_low or second_high <= first_low:
            continue
        spans = first_high - first_low, second_high - second_low
        divisible = [i for i in (0, 1) if spans[i] > max(most_bytes, parts[i].itemsize)]
        if not divisible:
            yield keys[0], keys[1]
            continue
        larger = max(divisible, key=lambda i: spans[i])
        for half in reversed(halves(keys[larger], parts[larger])):
            left.append([half, keys[1]] if larger == 0 else [keys[0], half])


_Part = tuple[Placed, Key, NDArray[Any]]
"""A destination, a part of it, and the file's values for that part."""


def _agree(first: _Part, second: _Part) -> bool:
    """Write both parts to a scratch copy of their memory, and see whether the first survives."""
    grids = [out.grid.at(key) for out, key, _ in (first, second)]
    expected, overwriting = (out.converted(values) for out, _, values in (first, second))
    if grids[0] == grids[1] and expected.dtype == overwriting.dtype:
        return _are_equal(expected, overwriting)
    bounds = [*grids[0].bounds(), *grids[1].bounds()]
    scratch = np.empty(max(bounds) - min(bounds), np.uint8)
    found = grids[0].view(scratch, expected.dtype, min(bounds))
    found[...] = expected
    grids[1].view(scratch, overwriting.dtype, min(bounds))[...] = overwriting
    return _are_equal(expected, found)


def _are_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """The two zeros are equal, and so are any two NaNs."""
    first, second = np.ravel(first), np.ravel(second)
    if np.array_equal(first.view(np.uint8), second.view(np.uint8)):
        return True
    with np.errstate(all="ignore"):
        return bool(((first == second) | ((first != first) & (second != second))).all())
