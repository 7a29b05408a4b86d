"""Turns the application's arrays into addresses. Every buffer enters gpuio through here.

A function with the argument `writable` raises ValueError if that is true and the buffer is
read-only. An object that is no buffer at all causes a TypeError.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import UnavailableError
from gpuio.device import _extents, _gpu, _tensor_state, _torch, _vendors
from gpuio.device._adapters import (
    ADAPTERS,
    BufferLayout,
    adapter_for,
    from_cupy,
    from_numpy,
    from_torch,
    layout_of,
)
from gpuio.device._array_spec import numpy_dtype
from gpuio.device._copies import copy_out
from gpuio.device._vendors import AMD, HOST

Memory = tuple[int, int, int, int, int | None, object]
"""Where a buffer's bytes are. Unpack it with these names:

    address, nbytes, device, stream_device, stream, keep = memory

0. `address` is that of the first byte.
1. `nbytes` is the size.
2. `device` is the GPU that owns the bytes, or HOST. It decides how they are copied.
3. `stream_device` is the GPU whose streams may be using the bytes, or HOST. It decides which work a
   transfer must follow. It differs from `device` for pinned memory, which belongs to the host but
   which a GPU may be reading or writing.
4. `stream` is the stream on which the buffer says that it has work pending, or None.
5. `keep` is an object to hold. While it is referenced, the bytes stay where they are.

It is a plain tuple because every request makes one, and a NamedTuple is slower to make.
"""


_LAYER_FIELDS = "address", "row_bytes", "stride", "device", "permutation", "number"
LAYER = np.dtype([(name, np.int64) for name in _LAYER_FIELDS])
"""An array seen as the rows along its first axis. csrc/buffers.h explains the fields."""

memory_of = _gpu.memory_of
strided_memory_of = _gpu.strided_memory_of


def memories_of(arrays: Iterable[Any], writable: bool) -> tuple[NDArray[np.int64], list[object]]:
    """Do what `memory_of` does for many arrays, but make no object for each.

    Return a table with a column for each array, and each array's `keep`. The table's rows are
    `address`, `nbytes`, `device` and `stream_device`. Where `memory_of` would raise, or the array
    declares a stream, `nbytes` is -1. This holds the GIL, so give it hundreds at a time.
    """
    table, keep = _gpu.memories_of(tuple(arrays), writable)
    return np.frombuffer(table, np.int64).reshape(4, -1), keep


def gpu_indices_of(key: Any) -> tuple[Memory, tuple[int, ...], int] | None:
    """Return the memory, shape and item size of a contiguous int32 or int64 array on a GPU.

    Return None for any other key.
    """
    is_cupy = ADAPTERS.get(type(key)) is from_cupy
    dtype = key.dtype if is_cupy else dtype_of(key) if is_gpu_array(key) else None
    if dtype is None or dtype.str not in ("<i8", "<i4"):
        return None
    if is_cupy:
        if not key.flags.c_contiguous:
            return None
        return memory_of(key, False), key.shape, dtype.itemsize
    _, shape, strides, itemsize, *_ = layout = layout_of(key, False)
    if not _is_contiguous(shape, strides, itemsize):
        return None
    return _locate_layout(layout, math.prod(shape) * itemsize), shape, itemsize


def exposed_memory_of(array: Any) -> Memory:
    """Return the memory of a contiguous array that later requests may write to.

    For a tensor, `keep` is an alias that shares both its storage and autograd's version counter.
    So those requests can pass `keep` to `mark_modified`.
    """
    memory = memory_of(array, False)
    return (*memory[:-1], array.detach()) if _is_tensor(array) else memory


def check_bounds(array: Any) -> None:
    """Raise ValueError if an array reaches beyond its memory.

    Call this before a framework reads the array. Anything that is not an array of a known
    framework, such as a list or a number, passes.
    """
    adapter = ADAPTERS.get(type(array)) or adapter_for(type(array))
    if adapter is from_numpy:
        if array.size:
            _extents.check_host_array(array, _gpu.extent(array))
    elif adapter is from_cupy:
        adapter(array)
    elif adapter is from_torch:
        # The adapter refuses a lazy conjugate or negative view, so check the plain view instead.
        plain = array.conj() if array.is_conj() else array
        from_torch(plain._neg_view() if plain.is_neg() else plain)


def mark_modified(array: Any) -> None:
    """Tell autograd that a tensor is written in place, so that it refuses a stale gradient.

    This does nothing for any other object.
    """
    if _is_tensor(array):
        mark_tensors_modified((array,))


def mark_tensors_modified(tensors: Sequence[Any]) -> None:
    """Do what `mark_modified` does for many arrays, all of which are PyTorch's."""
    if tensors:
        _torch.version_incrementer()(tensors)


def is_writable(array: Any) -> bool:
    try:
        layout_of(array, True)
    except ValueError:
        return False
    return True


def dtype_of(array: Any) -> np.dtype[Any] | None:
    """Return an array's dtype as NumPy's, or None for an object that has none, such as `bytes`."""
    dtype = getattr(array, "dtype", None)
    if dtype is None and (interface := getattr(array, "__cuda_array_interface__", None)):
        dtype = interface["typestr"]
    return None if dtype is None else numpy_dtype(dtype)


def shape_of(array: Any) -> tuple[int, ...]:
    return layout_of(array, False).shape


def is_contiguous(array: Any) -> bool:
    _, shape, strides, itemsize, *_ = layout_of(array, False)
    return _is_contiguous(shape, strides, itemsize)


def is_gpu_array(array: Any) -> bool:
    return bool(getattr(array, "is_cuda", False)) or hasattr(array, "__cuda_array_interface__")


def copy_to_host(array: Any, wait: Callable[[Memory], None]) -> np.ndarray[Any, Any]:
    """Return a NumPy copy of an array that has a dtype, whatever its strides.

    `wait` is called with the array's memory first, and must block until that can be read.
    """
    layout, dtype = layout_of(array, False), dtype_of(array)
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    before, nbytes = 0, math.prod(layout.shape) * layout.itemsize
    if layout.strides:
        distances = [(n - 1) * step for n, step in zip(layout.shape, layout.strides, strict=True)]
        before = -sum(distance for distance in distances if distance < 0)
        nbytes = sum(map(abs, distances)) + layout.itemsize
    memory = _locate_layout(layout, nbytes)
    wait(memory)
    device = memory[2]
    data = copy_out(device, layout.address - before, nbytes)
    return np.ndarray(layout.shape, dtype, data, before, layout.strides)


def _is_tensor(array: Any) -> bool:
    return (ADAPTERS.get(type(array)) or adapter_for(type(array))) is from_torch


def _describe(
    array: Any, writable: bool
) -> tuple[
    Memory, tuple[int, ...], tuple[int, ...] | None, int, Callable[[Sequence[Any]], None] | None
]:
    """Read an array for C: its memory, shape, strides and item size, and its version's function."""
    layout = layout_of(array, writable)
    nbytes = math.prod(layout.shape) * layout.itemsize
    if not 0 <= nbytes < 2**63 or min(layout.shape, default=0) < 0:
        raise ValueError(f"the buffer has the impossible shape {layout.shape}")
    increment = _torch.version_incrementer() if _is_tensor(array) else None
    strides = layout.strides or None
    return _locate_layout(layout, nbytes), layout.shape, strides, layout.itemsize, increment


_gpu.set_describer(_describe)
_gpu.set_state_finder(_tensor_state.find_state)


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...] | None, step: int) -> bool:
    if not strides or 0 in shape:
        return True
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != step:
            return False
        step *= length
    return True


def _locate_layout(layout: BufferLayout, nbytes: int) -> Memory:
    """Ask the drivers which device holds a layout's bytes, and return their `Memory`."""
    if layout.on_gpu and _gpu.lost_to_fork():
        raise UnavailableError(
            "a forked child cannot use GPU memory: use host buffers, or start it with spawn"
        )
    device, stream_device = _gpu.locate(layout.address) if nbytes else (HOST, HOST)
    if nbytes and (not layout.address or (layout.on_gpu and stream_device < 0)):
        device, stream_device = _locate_on_amd(layout.address)
    # For a GPU's view of pinned memory, HIP names the GPU that pinned it, not the view's own.
    if stream_device >= AMD and layout.gpu_index is not None:
        stream_device = AMD + layout.gpu_index
    return layout.address, nbytes, device, stream_device, layout.stream, layout.keep


def _locate_on_amd(address: int) -> tuple[int, int]:
    """Locate GPU memory that `locate` did not know, or raise an error that says why not.

    The memory may be an AMD GPU's, because HIP is not asked until an AMD GPU is expected.
    """
    if address and _gpu.has_hip():
        _vendors.expect_amd()
        if (found := _gpu.locate(address))[1] != HOST:
            return found
        if why := _gpu.hip_error():
            raise UnavailableError(f"the buffer may be on an AMD GPU, but {why}")
    raise ValueError("the buffer has no memory that the host or a GPU's driver knows")
