"""Checks that the bytes which an array describes lie within the memory that really holds it.

A shape and strides prove nothing: the storage may have been freed or shrunk since a view was made,
and `as_strided` checks nothing. Each check here raises a ValueError that gives the cause.
"""

import array as array_module
import mmap
from typing import Any

import numpy as np

from gpuio.device import _gpu

Extent = tuple[int, int]
"""The address of the lowest byte, and the address after the highest."""

_MEMORY_OWNERS = (bytes, bytearray, mmap.mmap, array_module.array)
_FOREIGN_CUPY_MEMORY = ("UnownedMemory", "DLPackMemory")
"""These wrap memory that CuPy did not allocate. Their size is often 0, or omits gaps between rows.
"""


def extent_of(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int
) -> Extent:
    """Return the extent of an array that has at least one element."""
    if not strides:
        for length in shape:
            itemsize *= length
        return address, address + itemsize
    low, high = address, address + itemsize
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def check_storage(storage: Any, extent: Extent) -> None:
    """Check an extent against the storage of a PyTorch tensor."""
    start, nbytes = storage.data_ptr(), storage.nbytes()
    if not start or not nbytes:
        raise ValueError(
            "the tensor's storage has been freed, as FSDP does between uses: "
            "gather the parameter first, or take it from the model's state_dict()"
        )
    _check(extent, (start, start + nbytes), "its storage")


def check_host_array(array: Any, extent: Extent) -> None:
    """Check a NumPy array or a memoryview against the object at the end of its chain of bases."""
    owner = outermost = array
    while (base := _base_of(owner)) is not None:
        owner = base
        if isinstance(owner, np.ndarray):
            outermost = owner
    if hasattr(owner, "untyped_storage"):
        check_storage(owner.untyped_storage(), extent)
    elif isinstance(owner, mmap.mmap) and owner.closed:
        raise ValueError("the buffer is a view of a memory mapping that has been closed")
    else:
        # A base of any other class may only keep the memory alive, so its size means nothing.
        known = owner if isinstance(owner, _MEMORY_OWNERS) else outermost
        _check(extent, _gpu.extent(known), "the memory that it is a view of")


def check_cupy_array(array: Any, extent: Extent) -> None:
    """Check a CuPy array against its allocation."""
    memory = array.data.mem
    if type(memory).__name__ in _FOREIGN_CUPY_MEMORY:
        check_gpu_allocation(extent)
    elif not memory.ptr:
        raise ValueError("the buffer's memory has been freed")
    else:
        _check(extent, (memory.ptr, memory.ptr + memory.size), "its allocation")


def check_gpu_allocation(extent: Extent) -> None:
    """Check an extent against the driver's allocation, which may hold several of a framework's.

    If the driver does not know the allocation's bounds, it must know both ends of the extent or
    neither.
    """
    low, high = extent
    if allocation := _gpu.allocation_of(low):
        _check(extent, allocation, "its GPU allocation")
    elif low < 0 or high > 1 << 64 or (_gpu.locate(low)[1] < 0) != (_gpu.locate(high - 1)[1] < 0):
        raise ValueError(f"the buffer spans {high - low} bytes, and runs out of its GPU allocation")


def _base_of(view: Any) -> Any:
    if isinstance(view, np.ndarray):
        return view.base
    if isinstance(view, memoryview):
        return view.obj
    # `as_strided` puts an object with only these two attributes between the view and its base.
    return getattr(view, "base", None) if hasattr(view, "__array_interface__") else None


def _check(extent: Extent, memory: Extent, what: str) -> None:
    (low, high), (start, end) = extent, memory
    if low < start or high > end:
        raise ValueError(
            f"the buffer needs bytes {low - start} to {high - start} of {what}, "
            f"which has only {end - start}: that has shrunk, or the shape or strides are wrong"
        )
