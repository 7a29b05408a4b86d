"""Turns a selection of bytes into the parts of chunks that hold them. It does no IO.

A selection becomes one or more *boxes*. A box is a C-order block of the result, each of whose
*dimensions* walks along one axis of the array, or through a list of points on several. The array
is given a first axis of length 1 here, so that there is always an axis for the points. Only
they ever walk along it.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuio.chunked._runs import Integers, RunGrid
from gpuio.formats.chunk_layout import ChunkIndex, ChunkLayout

MAX_TILE_BYTES, MAX_TILE_CHUNKS = 16 << 20, 64
"""A tile has more bytes only if a single chunk has."""
MAX_QUICK_POINTS = 2048
"""Sorting this many points does not hold up the event loop."""
POINTS_PER_BOX = 1 << 18
POINTS_PART_BYTES = 1 << 20
"""Points that repeat can select more bytes than their chunk has. A part has at most this many."""
MIN_LONG_RUN_ITEMS = 1 << 14

ChunkPart: TypeAlias = tuple[tuple[int, ...], int, int, int]
"""The elements of a dimension that lie in one chunk. This has the chunk's index on the dimension's
axes, the positions in the dimension at which they start and stop, and the first one's offset in the
chunk. The positions of points are those in their `order`, and their offsets are in `offsets`."""


class Stepping:
    """A dimension that takes even steps along one axis, whose stride in a chunk is `stride`."""

    __slots__ = ("_chunk_length", "_first", "_step", "_stride", "axes", "length", "part_count")
    offsets = order = None

    def __init__(
        self, axis: int, first: int, step: int, length: int, chunk_length: int, stride: int
    ) -> None:
        self.axes, self.length = (axis,), length
        self._first, self._step, self._chunk_length, self._stride = (
            first,
            step,
            chunk_length,
            stride,
        )
        last = first + step * (length - 1)
        self.part_count = min(abs(last // chunk_length - first // chunk_length) + 1, length)

    @property
    def max_part_length(self) -> int:
        return min(self.length, self._chunk_length)

    @property
    def step_bytes(self) -> int:
        """The distance in a chunk from one element to the next, if a chunk can have two."""
        return self._step * self._stride if abs(self._step) < self._chunk_length else 0

    def parts(self, start: int, max_count: int) -> list[ChunkPart]:
        """Return some consecutive parts, from this position on."""
        step, length, chunk_length = self._step, self.length, self._chunk_length
        parts: list[ChunkPart] = []
        while start < length and len(parts) < max_count:
            chunk, at = divmod(self._first + step * start, chunk_length)
            more = (chunk_length - 1 - at) // step if step > 0 else at // -step
            stop = min(start + 1 + more, length)
            parts.append(((chunk,), start, stop, at * self._stride))
            start = stop
        return parts


class Points:
    """A dimension that goes through a list of points, which it takes chunk by chunk."""

    step_bytes = 0

    def __init__(
        self,
        indices: dict[int, Integers],
        chunk_shape: Sequence[int],
        chunk_strides: Sequence[int],
        max_part_points: int,
    ) -> None:
        self.axes = tuple(indices)
        split = [np.divmod(each, chunk_shape[axis]) for axis, each in indices.items()]
        numbers: Any = 0
        offsets: Any = 0
        for axis, (chunks, inside) in zip(indices, split, strict=True):
            numbers = numbers * (int(chunks.max()) + 1) + chunks
            offsets = offsets + inside * chunk_strides[axis]
        self.order: Integers = np.argsort(numbers, kind="stable")
        """The points' positions in the dimension, sorted by chunk."""
        self.offsets: Integers = offsets[self.order]
        """The offset of each of those in its chunk."""
        self.length = self.order.size
        self._chunks = [chunks[self.order] for chunks, _ in split]
        is_start = np.diff(numbers[self.order], prepend=-1) != 0
        positions = np.arange(self.length)
        in_chunk = positions - np.maximum.accumulate(positions * is_start)
        self._starts = np.append(np.flatnonzero(in_chunk % max_part_points == 0), self.length)
        self.part_count = self._starts.size - 1

    def parts(self, start: int, max_count: int) -> list[ChunkPart]:
        """Return some consecutive parts, from this position on. Join those of one chunk."""
        first = int(self._starts.searchsorted(start))
        parts: list[ChunkPart] = []
        for begin, stop in itertools.pairwise(self._starts[first : first + max_count + 1].tolist()):
            chunk = tuple([each.item(begin) for each in self._chunks])
            is_same_chunk = parts and parts[-1][0] == chunk
            parts.append((chunk, parts.pop()[1] if is_same_chunk else begin, stop, 0))
        return parts


Dimension = Stepping | Points


class ChunkBox:
    """A block of the result, at `address`."""

    def __init__(self, dimensions: Sequence[Dimension], address: int, item_bytes: int) -> None:
        self.dimensions, self.address, self.item_bytes = dimensions, address, item_bytes
        self.chunk_count = 1
        self.axis_order: list[int] = []
        """The array's axes, as the dimensions take them."""
        for each in dimensions:
            self.chunk_count *= each.part_count
            self.axis_order += each.axes

    def as_tile(self) -> "Tile":
        return Tile(self, [each.parts(0, each.part_count) for each in self.dimensions])

    def tiles(self, max_chunks: int) -> Iterator["Tile"]:
        """Yield tiles that are as wide as they can be, since they then fill the longest runs."""
        dimensions, takes = self.dimensions, list[int]()
        for dimension in reversed(dimensions):
            takes.insert(0, min(dimension.part_count, max_chunks))
            max_chunks //= takes[0]
        firsts = [each.parts(0, take) for each, take in zip(dimensions, takes, strict=True)]
        parts = firsts
        while True:
            yield Tile(self, parts)
            # As in counting, the last dimension that can goes on, and those after it start again.
            for depth in reversed(range(len(dimensions))):
                if (stop := parts[depth][-1][2]) < dimensions[depth].length:
                    following = dimensions[depth].parts(stop, takes[depth])
                    parts = [*parts[:depth], following, *firsts[depth + 1 :]]
                    break
            else:
                return


class Tile(NamedTuple):
    """Some consecutive parts of each dimension of a box."""

    box: ChunkBox
    parts: list[list[ChunkPart]]

    def indices(self) -> list[ChunkIndex]:
        """Return the chunk in which each combination of the parts meets, in C order."""
        found: list[ChunkIndex] = [()]
        for some in self.parts:
            found = [before + part[0] for before in found for part in some]
        order = self.box.axis_order
        if order != sorted(order):
            pick = operator.itemgetter(*map(order.index, sorted(order)))
            found = list(map(pick, found))
        return [index[1:] for index in found] if 0 in order else found

    def layout_in_target(self, is_in_result: bool) -> tuple[list[Any], int, int]:
        """Describe the tile in its box of the result, or else in a C-order block of its own.

        Return the dimensions as `Assembler` takes them, the offset in that memory of position 0 of
        every dimension, and the tile's size in bytes.
        """
        described: list[Any] = []
        origin, nbytes = 0, self.box.item_bytes
        stride = nbytes
        for each, parts in zip(reversed(self.box.dimensions), reversed(self.parts), strict=True):
            start, stop = parts[0][1], parts[-1][2]
            places = each.order if is_in_result else None
            described.append((parts, each.step_bytes, stride, each.offsets, places))
            origin -= 0 if is_in_result else start * stride
            nbytes *= stop - start
            stride = stride * each.length if is_in_result else nbytes
        return described[::-1], origin, nbytes


class BoxPlanner:
    """Makes the boxes of one array's selections."""

    def __init__(self, layout: ChunkLayout) -> None:
        self._shape, self._chunk_shape = (1, *layout.shape), (1, *layout.chunk_shape)
        self._item_bytes = size = layout.dtype.itemsize
        self._strides = [size * math.prod(self._shape[a + 1 :]) for a in range(len(self._shape))]
        self._chunk_strides = [0] * len(self._shape)
        for axis in reversed(layout.axis_order):
            self._chunk_strides[axis + 1] = size
            size *= layout.chunk_shape[axis]

    def quick_box(self, wanted: RunGrid, address: int) -> ChunkBox | None:
        """Return the selection's only box, unless it has several, or takes long to plan."""
        points = sum([length for length, _, offsets in wanted.axes if offsets is not None])
        return self._box(wanted, address) if points <= MAX_QUICK_POINTS else None

    def boxes(self, wanted: RunGrid, address: int) -> Iterator[ChunkBox]:
        """Yield a selection's boxes. That of a key has one, but that of a view may have more."""
        if box := self._box(wanted, address):
            yield box
            return
        start, run_bytes, axes = wanted
        steps = [step if each is None else int(np.gcd.reduce(each)) for _, step, each in axes]
        unit = math.gcd(start, run_bytes, *steps)
        block_bytes = next(size for size in self._strides if unit % size == 0)
        if (blocks := run_bytes // block_bytes) >= MIN_LONG_RUN_ITEMS:
            for offsets in wanted.offsets(MAX_QUICK_POINTS):
                for offset in offsets.tolist():
                    yield from self._boxes_of_run(offset, address, run_bytes)
                    address += run_bytes
            return
        by_block = RunGrid(start, block_bytes, [*axes, (blocks, block_bytes, None)])
        for offsets in by_block.offsets(POINTS_PER_BOX):
            box = self._box(RunGrid.at(offsets, block_bytes), address)
            assert box
            yield box
            address += offsets.size * block_bytes

    def _boxes_of_run(self, offset: int, address: int, nbytes: int) -> Iterator[ChunkBox]:
        while nbytes:
            axis = next(a for a, n in enumerate(self._strides) if n <= nbytes and not offset % n)
            stride, length = self._strides[axis], self._shape[axis]
            taken = stride * min(nbytes // stride, length - offset // stride % length)
            box = self._box(RunGrid(offset, taken), address)
            assert box
            yield box
            offset, address, nbytes = offset + taken, address + taken, nbytes - taken

    def _box(self, wanted: RunGrid, address: int) -> ChunkBox | None:
        """Return the selection as one box, or None if it does not follow the array's axes."""
        shape, strides = self._shape, self._strides
        walks: list[tuple[int, int, int] | None] = []  # Each has an axis, a step and a length.
        starts: Any = int(wanted.start)
        for length, step, offsets in wanted.axes:
            if offsets is not None:
                if None in walks:
                    return None
                walks.append(None)
                starts = offsets + wanted.start
            elif length > 1:
                axis = 0
                while axis < len(shape) - 1 and strides[axis] > abs(step):
                    axis += 1
                if not axis or not step or step % strides[axis]:
                    return None
                walks.append((axis, step // strides[axis], length))
        place, items = len(walks), wanted.run_bytes // self._item_bytes
        for axis in range(len(shape) - 1, 0, -1):
            if items > 1 and shape[axis] > 1:
                length = min(items, shape[axis])
                items, rest = divmod(items, length)
                if rest:
                    return None
                walks.insert(place, (axis, 1, length))

        # On each axis, this has the index of the first element, or an array if the points' differ.
        indices = {axis: starts // strides[axis] % shape[axis] for axis in range(1, len(shape))}
        varying: dict[int, Integers] = {}
        if has_points := None in walks:
            varying = {axis: each for axis, each in indices.items() if (each != each[0]).any()}
            varying = varying or {0: np.zeros_like(starts)}
            indices = {axis: each.item(0) for axis, each in indices.items() if axis not in varying}
        chunk_shape, chunk_strides = self._chunk_shape, self._chunk_strides
        steppings: list[Stepping] = []
        for axis, step, length in filter(None, walks):
            first = indices.pop(axis, None)
            if first is None or not 0 <= first + step * (length - 1) < shape[axis]:
                return None
            steppings.append(
                Stepping(axis, first, step, length, chunk_shape[axis], chunk_strides[axis])
            )
        dimensions: list[Dimension] = [
            Stepping(axis, first, 1, 1, chunk_shape[axis], chunk_strides[axis])
            for axis, first in indices.items()
        ]
        place = len(dimensions)
        dimensions += steppings
        if has_points:
            dimensions.insert(place + walks.index(None), self._points(varying, steppings))
        return ChunkBox(dimensions, address, self._item_bytes)

    def _points(self, indices: dict[int, Integers], others: list[Stepping]) -> Points:
        point_bytes = math.prod([each.max_part_length for each in others]) * self._item_bytes
        in_chunk = math.prod([self._chunk_shape[axis] for axis in indices])
        max_part_points = max(in_chunk, POINTS_PART_BYTES // point_bytes)
        return Points(indices, self._chunk_shape, self._chunk_strides, max_part_points)
