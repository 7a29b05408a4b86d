"""Turns a selection of bytes into the parts of chunks that hold them. It does no IO.

A selection becomes one or more *boxes*. A box is a C-order block of the result, each of whose
*dimensions* walks along one axis of the array, or through a list of points on several. The array
is given a first axis of length 1 here, so that there is always an axis for the points.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuio.chunked._runs import Integers, RunGrid
from gpuio.formats.chunk_layout import ChunkIndex, ChunkLayout

MAX_TILE_CHUNKS = 64
MAX_QUICK_POINTS = 2048
"""Sorting this many points does not hold up the event loop."""
POINTS_PER_BOX = 1 << 18
POINTS_PART_BYTES = 1 << 20
"""Points that repeat can select more bytes than their chunk has. A part has at most this many."""
MIN_LONG_RUN_ITEMS = 1 << 14


class ChunkPart(NamedTuple):
    """The elements of a dimension that lie in one chunk."""

    chunk: tuple[int, ...]
    """The chunk's index on the dimension's axes."""
    inside: tuple[Any, ...]
    """The NumPy key of the elements within the chunk, on those axes."""
    start: int
    stop: int
    """Their positions in the dimension. Those of points are positions in its `order`."""


class Stepping(NamedTuple):
    """A dimension that takes even steps along one axis."""

    axis: int
    first: int
    step: int
    length: int
    chunk_length: int

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,)

    @property
    def part_count(self) -> int:
        last = self.first + self.step * (self.length - 1)
        chunks = abs(last // self.chunk_length - self.first // self.chunk_length) + 1
        return min(chunks, self.length)

    def parts(self) -> Iterator[ChunkPart]:
        start, step = 0, self.step
        while start < self.length:
            chunk, at = divmod(self.first + step * start, self.chunk_length)
            room = self.chunk_length - 1 - at if step > 0 else at
            count = min(room // abs(step) + 1, self.length - start)
            end = at + step * count
            yield ChunkPart(
                (chunk,), (slice(at, end if end >= 0 else None, step),), start, start + count
            )
            start += count


class Points:
    """A dimension that goes through a list of points, which it takes chunk by chunk."""

    def __init__(
        self, indices: dict[int, Integers], chunk_shape: Sequence[int], max_part_points: int
    ) -> None:
        self.axes = tuple(indices)
        split = [np.divmod(each, chunk_shape[axis]) for axis, each in indices.items()]
        numbers: Any = 0
        for chunks, _ in split:
            numbers = numbers * (int(chunks.max()) + 1) + chunks
        self.order: Integers = np.argsort(numbers, kind="stable")
        """The points' positions in the dimension, sorted by chunk."""
        self.length = self.order.size
        self._chunks = [chunks[self.order] for chunks, _ in split]
        self._inside = [inside[self.order] for _, inside in split]
        is_start = np.diff(numbers[self.order], prepend=-1) != 0
        positions = np.arange(self.length)
        in_chunk = positions - np.maximum.accumulate(positions * is_start)
        self._starts = np.append(np.flatnonzero(in_chunk % max_part_points == 0), self.length)
        self.part_count = self._starts.size - 1

    def parts(self) -> Iterator[ChunkPart]:
        for start, stop in itertools.pairwise(map(int, self._starts)):
            chunk = tuple(each.item(start) for each in self._chunks)
            yield ChunkPart(chunk, tuple(each[start:stop] for each in self._inside), start, stop)


Dimension = Stepping | Points


class ChunkBox:
    """A block of the result, at `address`."""

    def __init__(self, dimensions: Sequence[Dimension], address: int) -> None:
        self.dimensions, self.address = dimensions, address
        self.shape = tuple(each.length for each in dimensions)
        self.axis_order = [axis for each in dimensions for axis in each.axes]
        """The array's axes, as the dimensions take them."""
        self.chunk_count = math.prod(each.part_count for each in dimensions)
        self._place_of_axis = [self.axis_order.index(a) for a in range(1, len(self.axis_order))]

    def tiles(self, max_chunks: int) -> Iterator["Tile"]:
        """Yield tiles that are as wide as they can be, since they then fill the longest runs."""
        takes: list[int] = []
        for dimension in reversed(self.dimensions):
            takes.insert(0, min(dimension.part_count, max_chunks))
            max_chunks //= takes[0]

        def extend(chosen: list[list[ChunkPart]]) -> Iterator[Tile]:
            if (depth := len(chosen)) == len(takes):
                yield Tile(self, chosen)
                return
            parts = self.dimensions[depth].parts()
            while some := list(itertools.islice(parts, takes[depth])):
                yield from extend([*chosen, some])

        return extend([])

    def index_of(self, parts: Sequence[ChunkPart]) -> ChunkIndex:
        """Return the chunk in which these parts, one of each dimension, meet."""
        index = [at for part in parts for at in part.chunk]
        return tuple([index[place] for place in self._place_of_axis])


class Tile(NamedTuple):
    """Some consecutive parts of each dimension of a box."""

    box: ChunkBox
    parts: list[list[ChunkPart]]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(some[-1].stop - some[0].start for some in self.parts)

    def parts_by_chunk(self) -> dict[ChunkIndex, list[tuple[ChunkPart, ...]]]:
        found: dict[ChunkIndex, list[tuple[ChunkPart, ...]]] = {}
        for parts in itertools.product(*self.parts):
            found.setdefault(self.box.index_of(parts), []).append(parts)
        return found


class BoxPlanner:
    """Makes the boxes of one array's selections."""

    def __init__(self, layout: ChunkLayout) -> None:
        self._shape, self._chunk_shape = (1, *layout.shape), (1, *layout.chunk_shape)
        self._item_bytes = size = layout.dtype.itemsize
        self._strides = [size * math.prod(self._shape[a + 1 :]) for a in range(len(self._shape))]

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
        starts: Any = wanted.start
        for length, step, offsets in wanted.axes:
            if offsets is not None:
                if None in walks:
                    return None
                walks.append(None)
                starts = offsets + wanted.start
            elif length > 1:
                axis = next((a for a, size in enumerate(strides) if size <= abs(step)), 0)
                if not axis or step % strides[axis]:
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

        indices = {axis: starts // strides[axis] % shape[axis] for axis in range(len(shape))}
        steppings: list[Stepping | None] = []
        for walk in walks:
            if walk is None:
                steppings.append(None)
                continue
            axis, step, length = walk
            if (first := _only_value(indices.pop(axis, None))) is None:
                return None
            if not 0 <= first + step * (length - 1) < shape[axis]:
                return None
            steppings.append(Stepping(axis, first, step, length, self._chunk_shape[axis]))
        varying = {a: each for a, each in indices.items() if _only_value(each) is None}
        if None in walks and not varying:
            varying[0] = indices[0]
        dimensions: list[Dimension] = [
            Stepping(axis, _only_value(each) or 0, 1, 1, self._chunk_shape[axis])
            for axis, each in indices.items()
            if axis not in varying
        ]
        dimensions += [each or self._points(varying, steppings) for each in steppings]
        return ChunkBox(dimensions, address)

    def _points(self, indices: dict[int, Integers], others: list[Stepping | None]) -> Points:
        lengths = (min(each.length, each.chunk_length) for each in others if each)
        in_chunk = math.prod(self._chunk_shape[axis] for axis in indices)
        fitting = POINTS_PART_BYTES // (math.prod(lengths) * self._item_bytes)
        return Points(indices, self._chunk_shape, max(in_chunk, fitting))


def _only_value(indices: Any) -> int | None:
    """Return an integer, or the value that all of an array's have. Otherwise return None."""
    if not isinstance(indices, np.ndarray):
        return None if indices is None else int(indices)
    return int(indices[0]) if (indices == indices[0]).all() else None
