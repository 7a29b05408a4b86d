"""Where the rows of a view lie among the bytes of its storage. This does no IO."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._base.caching import cached_property
from gpuio.arrays._indexing import Axis, ByteSelection, Integers, select
from gpuio.arrays._intervals import Intervals
from gpuio.formats import TensorLayout

MAX_BYTES = 1 << 62
MAX_AXES = 32


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Rows that come in *segments*, within each of which they are evenly spaced.

    Windows have a segment for each shard, because none of them spans two. Other views have one.
    """

    row: TensorLayout
    """The shape, dtype and strides of one row."""
    row_step: int
    """The bytes from one row to the next within a segment."""
    first_rows: Integers
    """The number of each segment's first row, and then the count of all rows."""
    offsets: Integers
    """Where each segment's first row begins."""

    @classmethod
    def whole(cls, layout: TensorLayout) -> "View":
        """Return the view of all of an array that has at least one axis."""
        row = TensorLayout(layout.shape[1:], layout.dtype, 0, view_strides=layout.strides[1:])
        return cls(row, layout.strides[0], np.array([0, layout.shape[0]]), np.zeros(1, np.int64))

    @property
    def length(self) -> int:
        return int(self.first_rows[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, *self.row.shape)

    @property
    def has_dense_rows(self) -> bool:
        """Whether each row is one run of bytes, in C order."""
        row = self.row
        axes = zip(row.shape, row.strides, row._replace(view_strides=None).strides, strict=True)
        return not row.nbytes or all(length == 1 or has == needs for length, has, needs in axes)

    @property
    def is_dense(self) -> bool:
        """Whether the whole view is one run of bytes, in C order."""
        if not self.length or not (row_bytes := self.row.nbytes):
            return True
        counts = np.diff(self.first_rows)
        is_packed = self.row_step == row_bytes or counts.max() == 1
        are_adjacent = np.array_equal(np.diff(self.offsets), counts[:-1] * row_bytes)
        return bool(self.has_dense_rows and is_packed and are_adjacent)

    def offsets_of(self, rows: Any) -> Any:
        """Return where some rows begin. Their numbers must be in bounds, and not negative."""
        if len(self.offsets) == 1:
            return rows * self.row_step + self.offsets.item()
        return rows * self.row_step + self.origins.take(self._segments.find(rows))

    @cached_property
    def origins(self) -> Integers:
        """For each segment, where row 0 would begin if the segment reached back that far."""
        return self.offsets - self.first_rows[:-1] * self.row_step

    @cached_property
    def _segments(self) -> Intervals:
        return Intervals(self.first_rows)

    def select(self, key: Any, to_numpy: Callable[[Any], NDArray[Any]]) -> ByteSelection:
        """Return the storage's bytes that a key selects, or raise NumPy's IndexError."""
        if len(self.offsets) == 1:
            wanted = select(self._layout_with(self.row_step), key, to_numpy)
            return wanted._replace(start=wanted.start + self.offsets.item())
        # The key is applied as if the rows were this far apart. That leaves a gap after each, so
        # no run spans two, and a division tells which row any offset is in.
        spacing = self.row.span_bytes + 1
        wanted = select(self._layout_with(spacing), key, to_numpy)
        if not wanted.nbytes:
            return wanted

        def real_offsets(spaced: Any) -> Any:
            rows = spaced // spacing
            return self.offsets_of(rows) + (spaced - rows * spacing)

        start, axes = int(real_offsets(wanted.start)), []
        for axis in wanted.axes:
            if (points := axis.offsets) is None and abs(axis.step) >= spacing:
                points = np.arange(axis.length) * axis.step
            if points is not None:
                axis = Axis(axis.length, 0, real_offsets(wanted.start + points) - start)
            axes.append(axis)
        return wanted._replace(start=start, axes=tuple(axes))

    def stored_rows(self, chosen: range, stored: TensorLayout) -> range:
        """Return the rows of the storage from the first of these rows to the end of the last."""
        if not chosen or not self.row.nbytes:
            return range(0)
        step = stored.strides[0] if stored.shape else stored.nbytes
        row = self.row
        # In Fortran order, a row's axes that are the storage's own lead to no later row.
        axes = zip(row.shape, row.strides, strict=True)
        limit = stored.shape[0] * step if stored.fortran_order and stored.shape else math.inf
        reach = sum((length - 1) * stride for length, stride in axes if stride < limit)
        first, last = int(self.offsets_of(chosen[0])), int(self.offsets_of(chosen[-1]))
        return range(first // step, (last + reach) // step + 1)

    def rows(self, chosen: range) -> "View":
        """Return the view of some consecutive rows, which are in bounds."""
        firsts = self.first_rows.clip(chosen.start, max(chosen.start, chosen.stop))
        offsets = self.offsets + (firsts - self.first_rows)[:-1] * self.row_step
        return _of_segments(self.row, self.row_step, np.diff(firsts), offsets)

    def windows(self, length: int, step: int, shard_starts: Integers | None) -> "View":
        """Return the windows that lie within one segment and one shard.

        `shard_starts` has the offset of each shard, and then that of the end.
        """
        counts, offsets, row_step = np.diff(self.first_rows), self.offsets, self.row_step
        if shard_starts is not None and len(offsets) == 1 and self.row.nbytes:
            starts = shard_starts - offsets.item()
            firsts = (-(-starts[:-1] // row_step)).clip(0, self.length)
            ends = ((starts[1:] - self.row.span_bytes) // row_step + 1).clip(0, self.length)
            counts, offsets = ends - firsts, offsets.item() + firsts * row_step
        # A longer step gives the same windows, and might overflow.
        step = min(step, max(self.length, 1))
        strides = (row_step, *self.row.strides)
        row = self.row._replace(shape=(length, *self.row.shape), view_strides=strides)
        too_large = ValueError(f"windows of {length} would make an array that is too large")
        if max(length, row.nbytes, row.span_bytes) > MAX_BYTES or len(strides) >= MAX_AXES:
            raise too_large
        view = _of_segments(row, row_step * step, (counts - length) // step + 1, offsets)
        if view.length * max(row.nbytes, row.span_bytes + 1, view.row_step) > MAX_BYTES:
            raise too_large
        return view

    def reshaped(self, lengths: Sequence[int]) -> "View":
        """Return the same elements in another shape, or raise ValueError. One length may be -1."""
        shape = _resolved(lengths, self.length * math.prod(self.row.shape))
        layout = TensorLayout(shape, self.row.dtype, 0)
        if self.is_dense:
            return dataclasses.replace(View.whole(layout), offsets=self.offsets[:1])
        if shape == self.shape:
            return self
        if shape[0] == self.length and self.has_dense_rows:
            return dataclasses.replace(self, row=View.whole(layout).row)
        raise ValueError(
            f"cannot view the shape {self.shape} as {shape}, because its elements are not stored "
            "one after another in C order: fetch them, and reshape the result"
        )

    def _layout_with(self, row_step: int) -> TensorLayout:
        return self.row._replace(shape=self.shape, view_strides=(row_step, *self.row.strides))


def _of_segments(row: TensorLayout, row_step: int, counts: Integers, offsets: Integers) -> View:
    """Return a view of the segments that have rows, or else of one empty segment."""
    if not (has_rows := counts > 0).any():
        return View(row, row_step, np.zeros(2, np.int64), np.zeros(1, np.int64))
    return View(row, row_step, np.append(0, counts[has_rows].cumsum()), offsets[has_rows])


def _resolved(lengths: Sequence[int], size: int) -> tuple[int, ...]:
    """Return a shape of `size` elements, in which a length of -1 has been worked out."""
    shape = given = tuple(map(operator.index, lengths))
    if not 0 < len(shape) <= MAX_AXES:
        raise ValueError(f"a view has from 1 to {MAX_AXES} axes, not {len(shape)}")
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = tuple(size // known if length == -1 else length for length in shape)
    if min(shape) < 0 or math.prod(shape) != size or math.prod(filter(None, shape)) > MAX_BYTES:
        raise ValueError(f"cannot reshape array of size {size} into shape {given}")
    return shape
