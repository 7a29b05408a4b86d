"""The arithmetic of strided elements, in a file or in memory. It touches neither."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]
"""Three rows: offsets, addresses and sizes. No size is 0."""
Key = tuple[slice, ...]
"""A slice of each axis, with no step."""
Axis = tuple[int, int, int]
"""A length, and the strides of two grids."""

PIECES_AT_ONCE = 1 << 16
PIECE_COST_BYTES = 256
"""Reading this much that nobody wants is cheaper than another piece."""
FEW_PIECES = 4096


class Grid(NamedTuple):
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def packed(cls, start: int, shape: tuple[int, ...], itemsize: int) -> "Grid":
        """In C's order."""
        return cls(start, shape, _packed_strides(shape, itemsize), itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def bounds(self) -> tuple[int, int]:
        """Of one that is not empty: its lowest byte, and the one past its highest."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.start + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.itemsize

    def at(self, key: Sequence[Any]) -> "Grid":
        """By a key that `basic_key` has passed."""
        spare = len(self.shape) - sum(item is not ... for item in key)
        if spare < 0:
            raise IndexError(
                f"it has {len(self.shape)} axes, and the key has {len(self.shape) - spare}"
            )
        place = key.index(...) if ... in key else len(key)
        items = [*key[:place], *[slice(None)] * spare, *key[place + 1 :]]
        start, shape, strides = self.start, [], []
        for axis, (item, length, stride) in enumerate(
            zip(items, self.shape, self.strides, strict=True)
        ):
            if isinstance(item, slice):
                chosen = range(length)[item]
                start += chosen.start * stride
                shape.append(len(chosen))
                strides.append(chosen.step * stride if len(chosen) > 1 else stride)
            elif -length <= item < length:
                start += item % length * stride
            else:
                raise IndexError(
                    f"index {item} is out of bounds for axis {axis} with size {length}"
                )
        return Grid(start, tuple(shape), tuple(strides), self.itemsize)

    def view(self, data: Any, dtype: np.dtype[Any], base: int = 0) -> NDArray[Any]:
        """Of bytes that begin at `base`."""
        return np.ndarray(self.shape, dtype, data, self.start - base, self.strides)


@functools.lru_cache(256)  # A model has many tensors, of few shapes.
def _packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides, step = [], itemsize
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def basic_key(key: Any) -> tuple[Any, ...]:
    def checked(item: Any) -> Any:
        if isinstance(item, slice):
            range(0)[item]  # raises for a step of 0, or a bound that is no integer
            return item
        if item is ...:
            return item
        if isinstance(item, bool) or np.ndim(item) or not hasattr(item, "__index__"):
            raise TypeError(
                f"a key of slices= holds integers, slices and ..., not {type(item).__name__}"
            )
        return operator.index(item)

    items = tuple(map(checked, key if isinstance(key, tuple) else (key,)))
    if items.count(...) > 1:
        raise ValueError("a key of slices= can only have a single ellipsis")
    return items


class Pairing(NamedTuple):
    """Two grids of one shape, as runs that are contiguous in both."""

    starts: tuple[int, int]
    axes: list[Axis]
    """The first grid's longest stride is first."""
    run_bytes: int

    @classmethod
    def of(cls, first: Grid, second: Grid) -> "Pairing":
        axes, run_bytes = _axes(first.shape, first.strides, second.strides), first.itemsize
        while axes and axes[-1][1] == axes[-1][2] == run_bytes:
            run_bytes *= axes.pop()[0]
        return cls((first.start, second.start), axes, run_bytes)

    @property
    def runs(self) -> int:
        return math.prod(length for length, *_ in self.axes)

    def is_worthwhile(self) -> bool:
        """Whether to read it run by run, rather than whole stretches that are then picked from."""
        if not self.axes or self.run_bytes >= PIECE_COST_BYTES or self.runs <= FEW_PIECES:
            return True
        return abs(self.axes[-1][1]) >= PIECE_COST_BYTES

    def tables(self) -> Iterator[Table]:
        for first in range(0, self.runs, PIECES_AT_ONCE):
            rest = np.arange(first, min(first + PIECES_AT_ONCE, self.runs))
            table = np.empty((3, rest.size), np.int64)
            table[0], table[1], table[2] = *self.starts, self.run_bytes
            for length, *strides in reversed(self.axes):
                rest, index = np.divmod(rest, length)
                table[:2] += np.array(strides)[:, None] * index
            yield table


def stretches(grid: Grid, address: int) -> tuple[Pairing, Grid]:
    """What to read to have a grid's elements in memory at an address, and where they then are.

    Small gaps are read too."""
    order = sorted(range(len(grid.shape)), key=lambda axis: abs(grid.strides[axis]))
    strides, outer = list(grid.strides), list[Axis]()
    lead, run_bytes, step = 0, grid.itemsize, 0
    for axis in order:
        length, stride = grid.shape[axis], grid.strides[axis]
        if length > 1 and not outer and abs(stride) - run_bytes < PIECE_COST_BYTES:
            run_bytes += (length - 1) * abs(stride)
            lead += (length - 1) * max(-stride, 0)
        elif length > 1:
            strides[axis] = step = step or run_bytes
            outer.insert(0, (length, stride, step))
            step *= length
    pairing = Pairing((grid.start - lead, address), outer, run_bytes)
    return pairing, Grid(address + lead, grid.shape, tuple(strides), grid.itemsize)


def stretched_bytes(grid: Grid) -> int:
    pairing = stretches(grid, 0)[0]
    return pairing.runs * pairing.run_bytes


def chunks(grid: Grid, most_bytes: int) -> Iterator[Key]:
    """Parts that cover it, whose stretches are of at most about so many bytes."""
    left = [tuple(slice(0, length) for length in grid.shape)]
    while left:
        part = grid.at(key := left.pop())
        if max(part.shape, default=1) <= 1 or stretched_bytes(part) <= most_bytes:
            yield key
        else:
            left += reversed(halves(key, part))


def halves(key: Key, part: Grid) -> list[Key]:
    """Split a key, which selects this part of several elements, along its longest stride."""
    axes = [axis for axis, length in enumerate(part.shape) if length > 1]
    axis = max(axes, key=lambda axis: abs(part.strides[axis]))
    whole, middle = key[axis], key[axis].start + part.shape[axis] // 2
    both = slice(whole.start, middle), slice(middle, whole.stop)
    return [(*key[:axis], half, *key[axis + 1 :]) for half in both]


def boxes(shape: tuple[int, ...], first: int, end: int) -> Iterator[Key]:
    """Parts that hold just the elements from `first` to `end` of C's order, in that order."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while first < end:
        index, within = divmod(first, row)
        if not within and (rows := (end - first) // row):
            yield slice(index, index + rows), *(slice(0, length) for length in shape[1:])
            first += rows * row
        else:
            count = min(row - within, end - first)
            for key in boxes(shape[1:], within, within + count):
                yield slice(index, index + 1), *key
            first += count


def _axes(shape: tuple[int, ...], first: tuple[int, ...], second: tuple[int, ...]) -> list[Axis]:
    axes = [axis for axis in zip(shape, first, second, strict=True) if axis[0] > 1]
    return sorted(axes, key=lambda axis: -abs(axis[1]))
