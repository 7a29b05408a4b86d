"""What zarr and HDF5 have in common: an array that is cut into chunks of one shape."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import FormatError

MAX_CHUNK_BYTES = 4 << 30
MAX_ARRAY_BYTES = 1 << 62
MAX_AXES = 32

ChunkIndex = tuple[int, ...]
"""A chunk's place in the grid of chunks."""


class ChunkLayout(NamedTuple):
    """An array's chunks, once they are decoded. One at the array's edge has the whole shape too."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """The dtype as it is stored, which may be big-endian."""
    chunk_shape: tuple[int, ...]
    axis_order: tuple[int, ...]
    """The array's axes in the order in which a chunk stores them, with the innermost last."""
    fill_value: NDArray[Any]
    """This array of no axes has the value of every element of a chunk that was never written."""
    attrs: Mapping[str, Any]

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    @property
    def result_dtype(self) -> np.dtype[Any]:
        """The dtype in the host's byte order. Records keep theirs."""
        dtype = self.dtype
        return dtype if dtype.names or dtype.isnative else dtype.newbyteorder("=")

    def check(self) -> None:
        """Raise FormatError unless gpuio can read such an array."""
        dtype, shape, chunk_shape = self.dtype, self.shape, self.chunk_shape
        check_plain(dtype)
        if len(shape) != len(chunk_shape) or 0 in chunk_shape:
            raise FormatError(f"its chunks {chunk_shape} do not fit its shape {shape}")
        nbytes = math.prod(max(length, 1) for length in shape) * dtype.itemsize
        if len(shape) > MAX_AXES or nbytes > MAX_ARRAY_BYTES:
            raise FormatError(f"its shape {shape} is too large")
        if self.chunk_bytes > MAX_CHUNK_BYTES:
            raise FormatError(f"its chunks {chunk_shape} of {dtype} are larger than 4 GiB")


def check_plain(dtype: np.dtype[Any]) -> None:
    """Raise FormatError unless each element is a fixed number of bytes in the chunk itself."""
    if dtype.hasobject or dtype.subdtype or not dtype.itemsize:
        raise FormatError(
            f"its elements are of the type {dtype}, and gpuio reads only numbers, records and text "
            "of a fixed size"
        )
