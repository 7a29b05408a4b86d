"""A slab: one allocation of a framework's, which many small arrays share.

An allocator takes far longer for each of thousands of small arrays than it takes to fill them, and
rounds their sizes up. A slab is freed when its last array is.
"""

import functools
from typing import Any

import numpy as np

from gpuio._runtime.finalizers import on_drop
from gpuio._runtime.gil import paced, paced_slices
from gpuio.device import _dlpack, _gpu
from gpuio.device._array_spec import parse_spec
from gpuio.device._buffers import memory_of
from gpuio.device._frameworks import import_framework
from gpuio.device._placement import Placement
from gpuio.device._pool import MemoryPool
from gpuio.device._release import release_after_all_streams
from gpuio.device._vendors import HOST

SLAB_ALIGNMENT = 512
"""The allocators of PyTorch and CuPy align every array on a GPU to this."""
TENSORS_PER_SLICE = 32
IDLE_GPU_WAIT_S = 0.0003
"""An idle GPU answers within this. Its slab is then free before the application's next line."""


class Slab:
    """Memory from PyTorch's or CuPy's allocator, which belongs to the current stream."""

    def __init__(self, placement: Placement, pool: MemoryPool, nbytes: int) -> None:
        self._placement = placement
        self._bytes = placement.empty(pool, (nbytes,), np.dtype(np.uint8))
        self.address, _, self.device, *_ = memory_of(self._bytes, True)
        if placement.framework == "torch" and placement.device != HOST:
            # `record_stream` ignores a tensor that PyTorch did not allocate itself. So PyTorch gets
            # the memory back only when no stream at all can still be using it.
            defer_release = release_after_all_streams(placement.device, IDLE_GPU_WAIT_S)
            on_drop(self, functools.partial(defer_release, [self._bytes].clear))

    def arrays_at(
        self, offsets: list[int], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> list[Any]:
        """Make an array at each offset, as `Placement.empty` would. It must have some elements."""
        if self._placement.framework == "torch":
            return self._tensors_at(offsets, shape, dtype)
        ndarray, start = import_framework("cupy").ndarray, self._bytes.data
        dtype = self._placement.storage_dtype(dtype)
        return [ndarray(shape, dtype, start + offset) for offset in paced(offsets)]

    def _tensors_at(
        self, offsets: list[int], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> list[Any]:
        # Each tensor gets a storage of just its own bytes. Of a view, `torch.save` would write the
        # whole slab, and `resize_` would grow it into its neighbours.
        torch = import_framework("torch")
        # The public function only wraps this one, and would double its cost.
        from_dlpack = getattr(torch._C, "_from_dlpack", torch.from_dlpack)
        wanted = parse_spec((), dtype, "torch").dtype
        code, is_exact = _dlpack_code(wanted)
        fields = (*self._bytes.__dlpack_device__(), code, 8 * dtype.itemsize, *shape)
        export = functools.partial(_gpu.make_capsule, self, np.array(fields, np.int64).tobytes())
        tensors: list[Any] = []
        for part in paced_slices(len(offsets), TENSORS_PER_SLICE):
            tensors += map(from_dlpack, map(export, map(self.address.__add__, offsets[part])))
        return tensors if is_exact else [tensor.view(wanted) for tensor in paced(tensors)]


@functools.cache
def _dlpack_code(dtype: Any) -> tuple[int, bool]:
    """Return DLPack's code for a PyTorch dtype and True, or else the code of integers and False."""
    torch = import_framework("torch")
    try:
        capsule = torch.to_dlpack(torch.empty(1, dtype=dtype, device="cpu"))
        code = _dlpack.DLTensor.from_address(_dlpack.capsule_pointer(capsule, b"dltensor")).code
        if torch.from_dlpack(capsule).dtype == dtype:
            return code, True
    except (BufferError, RuntimeError):  # An older PyTorch exports no fp8.
        pass
    return _dlpack.INTEGER_CODE, False
