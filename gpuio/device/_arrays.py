"""Wraps memory at an address in an array. This is the inverse of `_buffers`."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuio._base.errors import UnavailableError
from gpuio._runtime.finalizers import on_drop
from gpuio.device import _gpu
from gpuio.device._array_spec import ArraySpec
from gpuio.device._frameworks import cupy_on, framework_index, import_framework
from gpuio.device._release import DeferRelease, release_after_current_streams
from gpuio.device._vendors import vendor_index


def array_at(
    address: int,
    spec: ArraySpec,
    on_gpu: bool,
    gpu: int,
    release: Callable[[], object],
    *,
    writable: bool = True,
    ordered_on: int | None = None,
    defer_release: DeferRelease | None = None,
) -> Any:
    """Return a framework's array over memory that gpuio owns.

    - on_gpu: Whether the array is to be a GPU array.
    - gpu: The GPU whose streams may use the memory, or HOST.
    - release: This is called, on any thread, once no array refers to the memory and the streams of
      `gpu` have finished the work that they had been given by then.
    - ordered_on: A stream that need not be waited for, because the memory's allocator reuses memory
      only in that stream's order.
    - defer_release: If this is given, it does the waiting instead, and then calls `release`.
    """
    assert spec.shape is not None and spec.nbytes is not None
    base = _ArrayBase(address, spec.nbytes, on_gpu, writable)
    if not defer_release and gpu >= 0:
        defer_release = release_after_current_streams(gpu, ordered_on)
    on_drop(base, functools.partial(defer_release, release) if defer_release else release)
    if spec.framework == "cupy":
        with cupy_on(gpu) as cupy:
            memory = cupy.cuda.UnownedMemory(address, spec.nbytes, base, vendor_index(gpu))
            return cupy.ndarray(spec.shape, spec.dtype, cupy.cuda.MemoryPointer(memory, 0))
    if spec.framework == "numpy":
        return np.asarray(base).view(spec.dtype).reshape(spec.shape)
    torch = import_framework("torch")
    device = f"cuda:{framework_index('torch', gpu)}" if on_gpu else "cpu"
    if not spec.nbytes:
        return torch.empty(spec.shape, dtype=spec.dtype, device=device)
    with _gpu.RelaxedCapture(gpu):
        data = torch.as_tensor(base) if on_gpu else torch.from_numpy(np.asarray(base))
    if data.data_ptr() != address:
        raise UnavailableError("this PyTorch copies memory that it did not allocate: upgrade it")
    return data.view(spec.dtype).view(spec.shape)


class _ArrayBase:
    """The object to which an array and its views refer. Dropping it releases the memory."""

    def __init__(self, address: int, nbytes: int, on_gpu: bool, writable: bool) -> None:
        read_only = not (writable or on_gpu)
        interface = {"data": (address, read_only), "shape": (nbytes,), "typestr": "|u1"}
        name = "__cuda_array_interface__" if on_gpu else "__array_interface__"
        setattr(self, name, {**interface, "version": 3})


def wrap_address(
    address: int,
    shape: tuple[int, ...],
    on_gpu: bool,
    typestr: str = "|u1",
    keep: object = None,
    stream: int | None = None,
) -> Any:
    """Return a buffer over memory at an address, without importing any GPU framework.

    The buffer refers to `keep`. On the host it is a NumPy array. On a GPU it has only
    `__cuda_array_interface__`, which declares `stream`.
    """
    interface = {"data": (address, False), "shape": shape, "typestr": typestr, "version": 3}
    if on_gpu:
        return types.SimpleNamespace(
            __cuda_array_interface__={**interface, "stream": stream}, keep=keep
        )
    if 0 in shape:
        return np.empty(shape, typestr)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, keep=keep))
