"""Decides how one kind of tensor is read, and checks that it fits where it is to go.

Each function raises IndexError, TypeError or ValueError, and its caller adds the tensor's name.
"""

from typing import Any

import numpy as np

from gpuio.checkpoints._read_table import ReadKind, is_one_piece
from gpuio.checkpoints._strides import StridedLayout
from gpuio.checkpoints._tensor_ref import TensorRef, native_order
from gpuio.device import Placement, parse_spec
from gpuio.formats import TensorLayout

Key = tuple[Any, ...]
"""A value of a load's `slices`."""


def new_kind(stored: TensorLayout, key: Key | None, placement: Placement) -> ReadKind:
    """Plan to read a tensor, or the part that a key chooses, to a new array."""
    in_file, dtype = _chosen(stored, key), native_order(stored.dtype)
    _check_framework_has(dtype, placement)
    layout = StridedLayout.contiguous(0, in_file.shape, dtype.itemsize)
    return ReadKind(stored, in_file, placement, _is_direct(stored, in_file, layout, dtype))


def kind_for(
    stored: TensorLayout,
    key: Key | None,
    destination: TensorRef,
    cast: bool,
    placement: Placement | None,
) -> ReadKind:
    """Plan to fill an array of `into`, or with `placement`, to replace a meta tensor."""
    in_file, wanted = _chosen(stored, key), destination.layout.shape
    if in_file.shape == (1,) and not wanted:  # PyTorch once saved every scalar so.
        in_file = in_file.select((0,))
    if in_file.shape != wanted:
        whose = "the file" if key is None else "its slice"
        raise ValueError(f"{whose} has the shape {in_file.shape}, and into has {wanted}")

    dtype, packed = native_order(stored.dtype), stored.packed
    if destination.packed not in (None, packed) or (packed and dtype != destination.dtype):
        raise ValueError("packed elements cannot be cast")
    if is_cast := dtype != native_order(destination.dtype):
        problem = f"the file has the dtype {dtype}, and into has {destination.dtype}"
        if not cast:
            raise ValueError(f"{problem}: to convert it, pass cast=True")
        if not _can_cast(dtype, destination):
            raise ValueError(f"{problem}, to which it cannot be cast")
    is_direct = _is_direct(stored, in_file, destination.layout, destination.dtype)
    cast_to = destination.dtype if is_cast and placement else None
    return ReadKind(stored, in_file, placement, is_direct, cast_to)


def _chosen(stored: TensorLayout, key: Key | None) -> StridedLayout:
    """Return where the elements that are to be read are, in a tensor at the offset 0."""
    whole = StridedLayout.contiguous(0, stored.shape, stored.dtype.itemsize)
    if not stored.is_c_order:
        whole = whole._replace(strides=stored.strides)
    if key is None:
        return whole
    part = whole.select(key)
    if stored.packed:
        _check_packed_slice(whole, key)
    return part


def _is_direct(
    stored: TensorLayout, in_file: StridedLayout, in_memory: StridedLayout, dtype: np.dtype[Any]
) -> bool:
    return not stored.is_lazy and is_one_piece(in_file, stored.dtype, in_memory, dtype)


def _check_framework_has(dtype: np.dtype[Any], placement: Placement) -> None:
    if placement.framework == "torch":
        parse_spec((), dtype, "torch")  # This refuses an unknown dtype.
    elif placement.framework == "jax" and (dtype.char in "gG" or not _is_number(dtype)):
        raise TypeError(f"JAX has no dtype {dtype}")


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def _check_packed_slice(layout: StridedLayout, key: Key) -> None:
    """Refuse a slice that seems to count packed elements, which would be clipped silently."""
    last = key[-1] if key and (... in key or len(key) == len(layout.shape)) else None
    if isinstance(last, slice) and max(last.start or 0, last.stop or 0) > layout.shape[-1]:
        raise IndexError(f"it is packed, so its last axis counts bytes, and has {layout.shape[-1]}")


def _can_cast(stored: np.dtype[Any], destination: TensorRef) -> bool:
    wanted = destination.dtype
    are_numbers = _is_number(stored) and _is_number(wanted)
    loses_imaginary_part = stored.kind == "c" and wanted.kind != "c"
    has_cast = destination.is_torch or np.can_cast(stored, wanted, "unsafe")
    return are_numbers and not loses_imaginary_part and has_cast
