"""What the formats share: where an array lies in a file."""

import functools
import itertools
import math
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gpuio.formats._errors import damaged, quoted

T = TypeVar("T")
Scan: TypeAlias = Generator[list[tuple[int, int]], list[bytes], T]
"""A parser that yields the offsets and sizes of what it needs, and is sent those bytes."""

PREFIX_BYTES = 4096
ALIGNMENT = 4096
"""Of the data in the files that we write, so that it lies on a disk's sectors."""
MAX_DIMENSIONS = 64
MAX_LENGTH = 2**63 - 1


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """As it is stored, which may be big-endian."""
    offset: int
    fortran_order: bool = False
    packed: str | None = None
    """The format's name for elements of less than a byte. `shape` and `dtype` are of bytes."""
    packed_shape: tuple[int, ...] | None = None
    """The shape in elements of a packed tensor whose rows are not whole bytes. `shape` is flat."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        shape, size = self.shape, self.dtype.itemsize
        return tuple(
            size * math.prod(shape[:axis] if self.fortran_order else shape[axis + 1 :])
            for axis in range(len(shape))
        )


def shape_from(lengths: object) -> tuple[int, ...]:
    if (
        not isinstance(lengths, list | tuple)
        or len(lengths) > MAX_DIMENSIONS
        or not {int}.issuperset(map(type, lengths))
        or not _is_possible(shape := tuple(lengths))
    ):
        raise damaged(f"{quoted(lengths)} is no array's shape")
    return shape


@functools.lru_cache(64)  # a model has few shapes
def _is_possible(shape: tuple[int, ...]) -> bool:
    is_in_range = all(0 <= length <= MAX_LENGTH for length in shape)
    return is_in_range and math.prod(filter(None, shape)) <= MAX_LENGTH // 32


def check_apart(noun: str, spans: Iterable[tuple[int, int, str]]) -> None:
    """Each span is an offset, a size and a name.

    If they could overlap, a small file could claim any amount of memory.
    """
    for (offset, nbytes, first), (next_offset, _, second) in itertools.pairwise(sorted(spans)):
        if next_offset < offset + nbytes:
            raise damaged(f"the {noun} {quoted(first)} and {quoted(second)} overlap")
