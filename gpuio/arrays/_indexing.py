"""NumPy's indexing, as arithmetic on byte offsets. It needs no data, and does no IO."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio.formats import TensorLayout

Integers = NDArray[np.int64]
Pieces = Integers
"""Three rows: offsets in the array, addresses, and sizes."""

_NO_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) "
    "and integer or boolean arrays are valid indices"
)


class Axis(NamedTuple):
    length: int
    step: int
    offsets: Integers | None = None
    """In the place of a step."""


class Selection(NamedTuple):
    """The bytes of a result, in its order: a run of `run_bytes` at each point of a grid."""

    shape: tuple[int, ...]
    start: int
    axes: tuple[Axis, ...]
    run_bytes: int
    is_scalar: bool = False

    @classmethod
    def of(cls, start: int, axes: list[Axis], run_bytes: int) -> "Selection":
        """With runs that are as long as they can be."""
        if any(not axis.length for axis in axes):
            return cls((), 0, (), 0)
        axes = [axis for axis in axes if axis.length > 1 or axis.offsets is not None]
        while axes and axes[-1].step == run_bytes:
            run_bytes *= axes.pop().length
        return cls((), start, tuple(axes), run_bytes)

    @property
    def runs(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    @property
    def nbytes(self) -> int:
        return self.runs * self.run_bytes if self.axes else self.run_bytes

    @property
    def is_regular(self) -> bool:
        return not self.axes or all(axis.offsets is None for axis in self.axes)

    def bounds(self) -> tuple[int, int]:
        """Of a regular one: where its lowest run starts, and its highest ends."""
        if not self.axes:
            return self.start, self.start + self.run_bytes
        reaches = [(axis.length - 1) * axis.step for axis in self.axes]
        low = self.start + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.run_bytes

    def batches(self, address: int, piece_bytes: int, count: int) -> Iterator[Pieces]:
        """`count` pieces at a time, for a result at this address. Longer runs are cut up."""
        if not self.run_bytes:
            return
        parts = -(-self.run_bytes // piece_bytes)
        total = self.runs * parts if self.axes else parts
        if total == 1:  # as for one row, where NumPy's calls would be most of the cost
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

    def _offsets(self, runs: Integers) -> Any:
        total: Any = 0
        for depth, axis in reversed(list(enumerate(self.axes))):
            runs, index = np.divmod(runs, axis.length) if depth else (runs, runs)
            total = total + (index * axis.step if axis.offsets is None else axis.offsets[index])
        return total


def select(tensor: TensorLayout, key: Any, to_numpy: Callable[[Any], NDArray[Any]]) -> Selection:
    if type(key) is int and tensor.shape and not tensor.fortran_order and tensor.nbytes:
        # One row is the commonest key, and the general way costs as much as reading it.
        row_bytes, rest = tensor.strides[0], tensor.shape[1:]
        start = _checked(key, 0, tensor.shape[0]) * row_bytes
        return Selection(rest, start, (), row_bytes, is_scalar=not rest)
    items = [_item(item, to_numpy) for item in (key if isinstance(key, tuple) else (key,))]
    shape, strides = tensor.shape, tensor.strides
    spare = len(shape) - sum(map(_axes_taken, items))
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if spare < 0:
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {len(shape) - spare} were indexed"
        )

    start = at = 0
    axes: list[Axis] = []
    arrays: list[tuple[int | None, NDArray[Any]]] = []  # each with its axis, if it has one
    places = set()  # where each integer and array stands: after how many axes, and other items
    for item in items if ellipses else [*items, ...]:
        if item is None:
            axes.append(Axis(1, 0))
        elif item is ...:
            axes += map(Axis, shape[at : at + spare], strides[at : at + spare])
            at, ellipses = at + spare, -1
        elif isinstance(item, slice):
            chosen = range(shape[at])[item]
            start += chosen.start * strides[at]
            axes.append(Axis(len(chosen), chosen.step * strides[at]))
        else:
            places.add((len(axes), ellipses))
            if isinstance(item, int):
                start += _checked(item, at, shape[at]) * strides[at]
            else:
                arrays += _from_mask(item, at, shape) if item.dtype == bool else [(at, item)]
        at += _axes_taken(item)

    lengths = [axis.length for axis in axes]
    if arrays:
        place = places.pop()[0] if len(places) == 1 else 0  # those that stand apart go first
        offsets = _offsets_of(arrays, shape, strides)
        lengths[place:place] = offsets.shape
        axes.insert(place, Axis(offsets.size, 0, offsets.reshape(-1)))
    is_scalar = not lengths and all(isinstance(item, int) for item in items)
    selection = Selection.of(start, axes, tensor.dtype.itemsize)
    return selection._replace(shape=tuple(lengths), is_scalar=is_scalar)


def _item(item: Any, to_numpy: Callable[[Any], NDArray[Any]]) -> Any:
    """None, an ellipsis, a slice, an int, an array of integers, or a mask."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if not isinstance(item, bool) and not hasattr(item, "shape") and hasattr(item, "__index__"):
        return operator.index(item)
    array = to_numpy(item)
    if not array.size and isinstance(item, list | tuple | range):
        array = array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(_NO_INDEX)
    return array if array.ndim or array.dtype == bool else int(array)


def _axes_taken(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return item is not None and item is not ...


def _checked(index: int, axis: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
    return index % length


def _from_mask(
    mask: NDArray[Any], first: int, shape: tuple[int, ...]
) -> list[tuple[int | None, NDArray[Any]]]:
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
    arrays: list[tuple[int | None, NDArray[Any]]], shape: tuple[int, ...], strides: tuple[int, ...]
) -> Integers:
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
            _checked(least := int(array.min()), axis, shape[axis])
            _checked(int(array.max()), axis, shape[axis])
            indices = array.astype(np.int64, copy=False)
            part = (indices % shape[axis] if least < 0 else indices) * strides[axis]
            offsets = part if len(arrays) == 1 else offsets + part
    return offsets
