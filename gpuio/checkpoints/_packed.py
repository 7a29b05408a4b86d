"""A result that comes as its bytes remembers its stored dtype and shape, for a later save.

The last axis of a packed tensor counts bytes, in its shape and in `slices`. A NumPy result is a
subclass of `ndarray`, whose views, pickles and `copy()` stay packed along their last axis. What
`np.asarray`, `np.copy` or a computation makes of it is saved as `uint8`, and so is any array that
is made from another framework's `uint8` result.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime.finalizers import on_drop
from gpuio.formats import TensorLayout

_stored_by_id: dict[int, TensorLayout] = {}
"""The marks of other frameworks' arrays, which can neither be hashed nor take an attribute."""


class PackedArray(np.ndarray[Any, Any]):
    """The bytes of a packed tensor. Its slices and copies are packed too.

    What is computed from it, such as its unpacked elements, is a plain array.
    """

    stored: TensorLayout | None = None

    def __array_finalize__(self, original: Any) -> None:
        self.stored = getattr(original, "stored", None) if self.dtype == np.uint8 else None

    def __reduce__(self) -> tuple[Any, ...]:
        # NumPy's own pickle would drop `stored`, as on the way to another process.
        plain = np.asarray(self)
        return (mark, (plain, self.stored)) if self.stored else (np.asarray, (plain,))

    def __array_wrap__(self, result: NDArray[Any], *_: Any, **__: Any) -> Any:
        return np.asarray(result)[()]

    def __array_function__(self, *call: Any) -> Any:
        result = super().__array_function__(*call)
        return np.asarray(result) if isinstance(result, PackedArray) else result


def mark(result: Any, stored: TensorLayout) -> Any:
    """Return the result, marked so that `stored_as` gives the file's entry for it."""
    if isinstance(result, np.ndarray):
        packed = result.view(PackedArray)
        packed.stored = stored
        return packed
    _stored_by_id[id(result)] = stored
    on_drop(result, functools.partial(_stored_by_id.pop, id(result), None))
    return result


def first_marked(arrays: Sequence[Any], start: int, stop: int) -> int:
    """Return the first index in a range whose array `mark` has returned, or else `stop`.

    This overlooks a `PackedArray`, which its class gives away.
    """
    if not _stored_by_id:
        return stop
    return next((at for at in range(start, stop) if id(arrays[at]) in _stored_by_id), stop)


def stored_as(array: Any) -> TensorLayout | None:
    """Return the file's entry for an array that `mark` has returned."""
    if isinstance(array, PackedArray):
        return array.stored if array.dtype == np.uint8 else None
    return _stored_by_id.get(id(array))
