"""The arithmetic of strided elements, in a file or in memory. It touches neither."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PieceTable = NDArray[np.int64]
"""A column for each piece, in three rows: offsets, addresses and sizes. No size is 0."""
Box = tuple[slice, ...]
"""A part of a tensor: a slice of each axis, with a start, a stop and no step."""
CopyAxis = tuple[int, int, int]
"""An axis of a copy: its length, its stride in the source, and its stride in the destination."""

MAX_PIECES_PER_TABLE = 1 << 16
PIECE_COST_BYTES = 256
"""Reading a gap that is shorter than this is cheaper than another piece."""
FEW_PIECES = 4096
"""So many pieces are read one by one, however small they are."""


class StridedLayout(NamedTuple):
    """Where the elements of a tensor are."""

    start: int
    """The address, or the offset in a file, of the element whose indices are all 0."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """They count bytes, and may be negative."""
    itemsize: int

    @classmethod
    def contiguous(cls, start: int, shape: tuple[int, ...], itemsize: int) -> "StridedLayout":
        """Return the layout in C's order, with no gaps."""
        return cls(start, shape, _contiguous_strides(shape, itemsize), itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def whole_box(self) -> Box:
        return tuple(slice(0, length) for length in self.shape)

    def bounds(self) -> tuple[int, int]:
        """Return the lowest byte, and the one past the highest. The layout must not be empty."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.start + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.itemsize

    def span_bytes(self) -> int:
        """Return the size of the range that `bounds` gives, which includes any gaps."""
        low, high = self.bounds()
        return high - low

    def select(self, key: Sequence[Any]) -> "StridedLayout":
        """Index the layout as NumPy would, by a `Box` or by a result of `checked_key`."""
        spare_axes = len(self.shape) - sum(item is not ... for item in key)
        if spare_axes < 0:
            raise IndexError(
                f"it has {len(self.shape)} axes, and the key has {len(self.shape) - spare_axes}"
            )
        ellipsis_at = key.index(...) if ... in key else len(key)
        items = [*key[:ellipsis_at], *[slice(None)] * spare_axes, *key[ellipsis_at + 1 :]]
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
        return StridedLayout(start, tuple(shape), tuple(strides), self.itemsize)

    def view(self, buffer: Any, dtype: np.dtype[Any], base: int = 0) -> NDArray[Any]:
        """Return the elements as a view of a buffer, whose first byte is at `base`."""
        return np.ndarray(self.shape, dtype, buffer, self.start - base, self.strides)


@functools.lru_cache(256)  # A model has many tensors, of few shapes.
def _contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides, step = [], itemsize
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def checked_key(key: Any) -> tuple[Any, ...]:
    """Return a key of a load's `slices` as a tuple of integers, slices and at most one `...`."""

    def checked(item: Any) -> Any:
        if isinstance(item, slice):
            range(0)[item]  # This raises for a step of 0, or a bound that is no integer.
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


class CopyPlan(NamedTuple):
    """A copy between two layouts of one shape, as equal pieces that are contiguous in both."""

    starts: tuple[int, int]
    """Where the first piece is, in the source and in the destination."""
    axes: list[CopyAxis]
    """The axes along which the pieces repeat, with the source's longest stride first."""
    piece_bytes: int

    @classmethod
    def of(cls, source: StridedLayout, destination: StridedLayout) -> "CopyPlan":
        every_axis = zip(source.shape, source.strides, destination.strides, strict=True)
        axes = sorted((axis for axis in every_axis if axis[0] > 1), key=lambda axis: -abs(axis[1]))
        piece_bytes = source.itemsize
        while axes and axes[-1][1] == axes[-1][2] == piece_bytes:
            piece_bytes *= axes.pop()[0]
        return cls((source.start, destination.start), axes, piece_bytes)

    @property
    def piece_count(self) -> int:
        return math.prod(length for length, *_ in self.axes)

    def is_worth_reading_by_piece(self) -> bool:
        """Return False if it is cheaper to read the gaps too, and pick the elements on the host."""
        if not self.axes or self.piece_bytes >= PIECE_COST_BYTES or self.piece_count <= FEW_PIECES:
            return True
        return abs(self.axes[-1][1]) >= PIECE_COST_BYTES

    def tables(self) -> Iterator[PieceTable]:
        count = self.piece_count
        for first in range(0, count, MAX_PIECES_PER_TABLE):
            numbers = np.arange(first, min(first + MAX_PIECES_PER_TABLE, count))
            table = np.empty((3, numbers.size), np.int64)
            table[0], table[1], table[2] = *self.starts, self.piece_bytes
            for length, *strides in reversed(self.axes):
                numbers, indices = np.divmod(numbers, length)
                table[:2] += np.array(strides)[:, None] * indices
            yield table


def plan_host_read(in_file: StridedLayout, address: int) -> tuple[CopyPlan, StridedLayout]:
    """Plan to read elements to a buffer at an address, together with the short gaps between them.

    Return the pieces to read, and where the elements will then be.
    """
    finest_first = sorted(range(len(in_file.shape)), key=lambda axis: abs(in_file.strides[axis]))
    strides, outer_axes = list(in_file.strides), list[CopyAxis]()
    piece_bytes, step = in_file.itemsize, 0
    bytes_before_start = 0  # A piece has some if one of its axes runs backwards.
    for axis in finest_first:
        length, stride = in_file.shape[axis], in_file.strides[axis]
        if length > 1 and not outer_axes and abs(stride) - piece_bytes < PIECE_COST_BYTES:
            piece_bytes += (length - 1) * abs(stride)
            bytes_before_start += (length - 1) * max(-stride, 0)
        elif length > 1:  # The pieces lie end to end in the buffer.
            strides[axis] = step = step or piece_bytes
            outer_axes.insert(0, (length, stride, step))
            step *= length
    copy = CopyPlan((in_file.start - bytes_before_start, address), outer_axes, piece_bytes)
    return copy, in_file._replace(start=address + bytes_before_start, strides=tuple(strides))


def host_read_bytes(in_file: StridedLayout) -> int:
    """Return the size of the buffer that `plan_host_read` needs."""
    copy = plan_host_read(in_file, 0)[0]
    return copy.piece_count * copy.piece_bytes


def split_into_boxes(
    layout: StridedLayout, size_of: Callable[[StridedLayout], int], max_bytes: int
) -> Iterator[tuple[Box, StridedLayout]]:
    """Yield boxes that cover a layout, each with its own layout. The layout must not be empty.

    Each box is one element, or its `size_of` is at most `max_bytes`. Each split is along the axis
    with the longest stride, so the boxes' ranges of bytes overlap only if the layout's rows do.
    """
    stack = [layout.whole_box]
    while stack:
        part = layout.select(box := stack.pop())
        if max(part.shape, default=1) <= 1 or size_of(part) <= max_bytes:
            yield box, part
        else:
            stack += reversed(halves(box, part))


def halves(box: Box, part: StridedLayout) -> list[Box]:
    """Split a box of several elements along its longest stride. `part` is the box's layout."""
    axes = [axis for axis, length in enumerate(part.shape) if length > 1]
    axis = max(axes, key=lambda axis: abs(part.strides[axis]))
    whole, middle = box[axis], box[axis].start + part.shape[axis] // 2
    both = slice(whole.start, middle), slice(middle, whole.stop)
    return [(*box[:axis], half, *box[axis + 1 :]) for half in both]


def boxes_between(shape: tuple[int, ...], first: int, end: int) -> Iterator[Box]:
    """Yield boxes that hold just the elements from `first` to `end` of C's order, in that order."""
    if not shape:
        yield ()
        return
    row_length = math.prod(shape[1:])
    while first < end:
        row, within = divmod(first, row_length)
        if not within and (rows := (end - first) // row_length):
            yield slice(row, row + rows), *(slice(0, length) for length in shape[1:])
            first += rows * row_length
        else:
            count = min(row_length - within, end - first)
            for box in boxes_between(shape[1:], within, within + count):
                yield slice(row, row + 1), *box
            first += count
