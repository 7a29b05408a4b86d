"""Where a tensor lies in a file, and the checks that every parser makes of that."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime import lazy_import
from gpuio.formats._errors import damaged, quoted

DATA_ALIGNMENT = 4096
"""gpuio pads the headers that it writes to this size, so that the data starts on a sector."""
MAX_DIMENSIONS = 64
MAX_LENGTH = 2**63 - 1


class TensorLayout(NamedTuple):
    """A tensor whose first element is at `offset` in a file. Mostly the others follow that."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """The dtype as it is stored, which may be big-endian."""
    offset: int
    fortran_order: bool = False
    packed: str | None = None
    """The format's name for elements that NumPy cannot hold, such as "F4" or "Q4_K".

    They come as unsigned integers, and the last axis of `shape` counts those."""
    packed_shape: tuple[int, ...] | None = None
    """If packed rows are not whole bytes, `shape` is flat, and this is the shape in elements."""
    view_strides: tuple[int, ...] | None = None
    """The strides in bytes of a view that is in neither order. They may be 0, but not negative."""
    is_conjugated: bool = False
    is_negated: bool = False
    """With either of these, the tensor's values follow from the stored ones by that operation."""
    unknown_dtype: str | None = None
    """The name of a dtype that gpuio lacks. The tensor is then described as a row of bytes."""

    @property
    def is_c_order(self) -> bool:
        return not self.fortran_order and self.view_strides is None

    @property
    def is_lazy(self) -> bool:
        """Whether the stored elements are not yet the values."""
        return self.is_conjugated or self.is_negated

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        """How far the elements reach from `offset`, with any gaps between them."""
        if self.view_strides is None or not self.nbytes:
            return self.nbytes
        steps = zip(self.shape, self.view_strides, strict=True)
        return sum((length - 1) * stride for length, stride in steps) + self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        if self.view_strides is not None:
            return self.view_strides
        shape, size = self.shape, self.dtype.itemsize
        return tuple(
            size * math.prod(shape[:axis] if self.fortran_order else shape[axis + 1 :])
            for axis in range(len(shape))
        )

    def values_of(self, stored: Any) -> Any:
        """Return the values of some stored elements, which are in an array of NumPy's or CuPy's."""
        values = stored.conj() if self.is_conjugated else stored
        values = -values if self.is_negated else values
        return np.asarray(values) if isinstance(values, np.generic) else values


def checked_shape(lengths: object) -> tuple[int, ...]:
    """Return a value from a header as a shape, or raise FormatError."""
    if (
        not isinstance(lengths, list | tuple)
        or len(lengths) > MAX_DIMENSIONS
        or not {int}.issuperset(map(type, lengths))
        or not _is_possible(shape := tuple(lengths))
    ):
        raise damaged(f"{quoted(lengths)} is no array's shape")
    return shape


@functools.lru_cache(64)  # A model has many tensors, of few shapes.
def _is_possible(shape: tuple[int, ...]) -> bool:
    is_in_range = all(0 <= length <= MAX_LENGTH for length in shape)
    return is_in_range and math.prod(filter(None, shape)) <= MAX_LENGTH // 32


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """Return the dtype with one of NumPy's names, or with one of the library `ml_dtypes`."""
    if name.startswith(("bfloat", "float8")):
        lazy_import.module("ml_dtypes")  # Importing it registers those names with NumPy.
    return np.dtype(name)


def dtype_key(dtype: Any) -> Hashable:
    """Return what stands for a dtype in a dict. A record has no hash if a title of it has none."""
    try:
        hash(dtype)
    except TypeError:
        return repr(dtype)
    return cast(Hashable, dtype)


def check_no_overlap(
    noun: str, names: Sequence[str], offsets: NDArray[Any], sizes: NDArray[Any]
) -> None:
    """Raise FormatError if two spans overlap. Each has a name, an offset and a size.

    If spans could overlap, a small file could claim any amount of memory.
    """
    order = np.flatnonzero(sizes)
    order = order[offsets[order].argsort(kind="stable")]
    for at in np.flatnonzero(np.diff(offsets[order]) < sizes[order[:-1]])[:1]:
        first, second = names[order[at]], names[order[at + 1]]
        raise damaged(f"the {noun} {quoted(first)} and {quoted(second)} overlap")
