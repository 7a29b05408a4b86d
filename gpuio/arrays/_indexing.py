"""NumPy's indexing, as arithmetic on byte offsets. It needs no data, and does no IO."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpuio.formats import TensorLayout

Integers = NDArray[np.int64]
Pieces = Integers
"""A table with a column for each piece. Its rows are offsets in the array, addresses and sizes."""

_IndexArray = tuple[int | None, NDArray[Any]]
"""An array of indices, after the axis that it indexes. A scalar True or False indexes none."""

_PLAIN_KINDS = frozenset((int, slice))
_INVALID_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) "
    "and integer or boolean arrays are valid indices"
)


class Axis(NamedTuple):
    """One axis of a selection's grid."""

    length: int
    step: int
    """The bytes from one point to the next."""
    offsets: Integers | None = None
    """For an array of indices, the offset of each point. The step is then 0."""


class PieceSource(Protocol):
    """What `Gather` needs of a selection. `ByteSelection` documents the members."""

    @property
    def run_bytes(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def is_regular(self) -> bool: ...
    def batches(self, address: int, piece_bytes: int, count: int) -> Iterator[Pieces]: ...


class ByteSelection(NamedTuple):
    """The bytes that a key selects, in the result's order.

    They are one run of `run_bytes` at each point of a grid, which has `axes` and begins at `start`.
    """

    shape: tuple[int, ...]
    """The shape of the result."""
    start: int
    axes: tuple[Axis, ...]
    run_bytes: int
    is_scalar: bool = False

    @classmethod
    def of(cls, start: int, axes: list[Axis], run_bytes: int) -> "ByteSelection":
        """Return a selection with no shape, whose runs are as long as they can be."""
        if any(not axis.length for axis in axes):
            return cls((), 0, (), 0)
        axes = [axis for axis in axes if axis.length > 1 or axis.offsets is not None]
        while axes and axes[-1].step == run_bytes:
            run_bytes *= axes.pop().length
        return cls((), start, tuple(axes), run_bytes)

    @property
    def run_count(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    @property
    def nbytes(self) -> int:
        return self.run_count * self.run_bytes if self.axes else self.run_bytes

    @property
    def is_regular(self) -> bool:
        """Whether every axis has a step, and none an array of indices."""
        return not self.axes or all(axis.offsets is None for axis in self.axes)

    def bounds(self) -> tuple[int, int]:
        """Return where a regular selection's lowest run starts, and where its highest ends."""
        if not self.axes:
            return self.start, self.start + self.run_bytes
        spans = [(axis.length - 1) * axis.step for axis in self.axes]
        low = self.start + sum(span for span in spans if span < 0)
        return low, low + sum(map(abs, spans)) + self.run_bytes

    def batches(self, address: int, piece_bytes: int, count: int) -> Iterator[Pieces]:
        """Yield tables of `count` pieces, for a result at this address.

        A run that is longer than `piece_bytes` is cut into several pieces.
        """
        if not self.run_bytes:
            return
        parts = -(-self.run_bytes // piece_bytes)
        total = self.run_count * parts if self.axes else parts
        if total == 1:  # For a single row, the NumPy calls below would be most of the cost.
            lists = [axis.offsets for axis in self.axes if axis.offsets is not None]
            start = self.start + sum(offsets.item() for offsets in lists)
            yield np.array((start, address, self.run_bytes), np.int64).reshape(3, 1)
            return
        for first in range(0, total, count):
            runs = np.arange(first, min(first + count, total))
            pieces = np.empty((3, runs.size), np.int64)
            within: Any = 0
            if parts > 1:
                runs, within = np.divmod(runs, parts)
                within *= piece_bytes
            listed = self.axes[0].offsets if parts == len(self.axes) == 1 else None
            offsets = self._offsets(runs) if listed is None else listed[first : first + count]
            np.add(offsets, self.start + within, out=pieces[0])
            np.multiply(runs, self.run_bytes, out=pieces[1])
            pieces[1] += address + within
            pieces[2] = np.minimum(self.run_bytes - within, piece_bytes)
            yield pieces

    def run_offsets(self) -> Integers:
        """Return where each run begins, in the result's order."""
        offsets = np.array([self.start])
        for axis in self.axes:
            points = np.arange(axis.length) * axis.step if axis.offsets is None else axis.offsets
            offsets = (offsets[:, None] + points).reshape(-1)
        return offsets

    def _offsets(self, runs: Integers) -> Any:
        """Return the offsets from `start` of the runs with these numbers."""
        total: Any = 0
        for depth, axis in reversed(list(enumerate(self.axes))):
            runs, index = np.divmod(runs, axis.length) if depth else (runs, runs)
            total = total + (index * axis.step if axis.offsets is None else axis.offsets[index])
        return total


def select(
    layout: TensorLayout, key: Any, to_numpy: Callable[[Any], NDArray[Any]]
) -> ByteSelection:
    """Return what a key selects, or raise NumPy's IndexError. `to_numpy` converts an index."""
    if type(key) is int and layout.shape and layout.is_c_order and layout.nbytes:
        # One row is the commonest key, and the general way costs as much as reading it.
        row_bytes, rest = layout.strides[0], layout.shape[1:]
        start = _checked_index(key, 0, layout.shape[0]) * row_bytes
        return ByteSelection(rest, start, (), row_bytes, is_scalar=not rest)
    given = key if isinstance(key, tuple) else (key,)
    shape, strides = layout.shape, _strides_of(layout)
    if len(given) <= len(shape) and _PLAIN_KINDS.issuperset(map(type, given)):
        return _select_box(shape, strides, layout.dtype.itemsize, given)
    items = [_normalize(item, to_numpy) for item in given]
    unindexed = len(shape) - sum(map(_axes_taken, items))
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if unindexed < 0:
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {len(shape) - unindexed} were indexed"
        )

    start = at = 0  # `at` is the array's next axis.
    axes: list[Axis] = []
    arrays: list[_IndexArray] = []
    # NumPy puts the axes of the index arrays where those stand, if they and the integers all stand
    # together. So this set has, for each, the axes before it and its side of the ellipsis.
    places, is_after_ellipsis = set(), False
    for item in items if ellipses else [*items, ...]:
        if item is None:
            axes.append(Axis(1, 0))
        elif item is ...:
            axes += map(Axis, shape[at : at + unindexed], strides[at : at + unindexed])
            at, is_after_ellipsis = at + unindexed, True
        elif isinstance(item, slice):
            chosen = range(shape[at])[item]
            start += chosen.start * strides[at]
            axes.append(Axis(len(chosen), chosen.step * strides[at]))
        else:
            places.add((len(axes), is_after_ellipsis))
            if isinstance(item, int):
                start += _checked_index(item, at, shape[at]) * strides[at]
            else:
                arrays += _from_mask(item, at, shape) if item.dtype == bool else [(at, item)]
        at += _axes_taken(item)

    lengths = [axis.length for axis in axes]
    if arrays:
        place = places.pop()[0] if len(places) == 1 else 0  # Otherwise they come first.
        offsets = _offsets_of(arrays, shape, strides)
        lengths[place:place] = offsets.shape
        axes.insert(place, Axis(offsets.size, 0, offsets.reshape(-1)))
    is_scalar = not lengths and all(isinstance(item, int) for item in items)
    selection = ByteSelection.of(start, axes, layout.dtype.itemsize)
    return selection._replace(shape=tuple(lengths), is_scalar=is_scalar)


@functools.lru_cache(64)
def _strides_of(layout: TensorLayout) -> tuple[int, ...]:
    return layout.strides


def _select_box(
    shape: tuple[int, ...], strides: tuple[int, ...], run_bytes: int, key: tuple[int | slice, ...]
) -> ByteSelection:
    """Do as `select` does, but more quickly, for a key of integers and slices."""
    start, lengths, axes = 0, [], []
    for axis, length in enumerate(shape):
        if isinstance(item := key[axis] if axis < len(key) else slice(None), int):
            start += _checked_index(item, axis, length) * strides[axis]
            continue
        chosen = range(length)[item]
        start += chosen.start * strides[axis]
        lengths.append(len(chosen))
        if len(chosen) > 1:
            axes.append(Axis(len(chosen), chosen.step * strides[axis]))
    if 0 in lengths:
        return ByteSelection(tuple(lengths), 0, (), 0)
    while axes and axes[-1].step == run_bytes:
        run_bytes *= axes.pop().length
    return ByteSelection(tuple(lengths), start, tuple(axes), run_bytes, not lengths)


def _normalize(item: Any, to_numpy: Callable[[Any], NDArray[Any]]) -> Any:
    """Return a key's item as None, an ellipsis, a slice, an int, an integer array or a mask."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if not isinstance(item, bool) and not hasattr(item, "shape") and hasattr(item, "__index__"):
        return operator.index(item)
    array = to_numpy(item)
    if not array.size and isinstance(item, list | tuple | range):
        array = array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(_INVALID_INDEX)
    return array if array.ndim or array.dtype == bool else int(array)


def _axes_taken(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return item is not None and item is not ...


def _checked_index(index: int, axis: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
    return index % length


def _from_mask(mask: NDArray[Any], first: int, shape: tuple[int, ...]) -> list[_IndexArray]:
    """Return an array of indices for each axis of a mask, which indexes from axis `first` on."""
    if not mask.ndim:
        return [(None, np.zeros(int(mask), np.int64))]
    for axis, length in enumerate(mask.shape, first):
        if length and length != shape[axis]:
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis}; size of axis is "
                f"{shape[axis]} but size of corresponding boolean axis is {length}"
            )
    return list(enumerate(mask.nonzero(), first))


def _offsets_of(
    arrays: list[_IndexArray], shape: tuple[int, ...], strides: tuple[int, ...]
) -> Integers:
    """Broadcast arrays of indices together, and return the byte offset of each point."""
    shapes = [array.shape for _, array in arrays]
    try:
        offsets = np.broadcast_to(np.int64(0), np.broadcast_shapes(*shapes))
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            + " ".join(map(str, shapes))
        ) from None
    for axis, array in arrays:
        if axis is not None and offsets.size:
            _checked_index(least := int(array.min()), axis, shape[axis])
            _checked_index(int(array.max()), axis, shape[axis])
            indices = array.astype(np.int64, copy=False)
            part = (indices % shape[axis] if least < 0 else indices) * strides[axis]
            offsets = part if len(arrays) == 1 else offsets + part
    return offsets
