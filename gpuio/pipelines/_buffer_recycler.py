"""The memory of what a pipeline yields.

A framework reuses a dropped array's memory after the work on that array's own stream, but the
consumer may have used the array on any stream. So the memory of a dropped array is held back until
all the work that the GPU had at that moment is done.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuio._core import Core
from gpuio.device import HOST, Placement, parse_spec, release_after_all_streams

MAX_PENDING_BYTES = 1 << 30
"""While more dropped memory than this is waiting for the GPU, a pipeline starts no read."""


class BufferRecycler:
    """Allocates one pass's results, and delays the reuse of their memory."""

    def __init__(self, core: Core, placement: Placement) -> None:
        self._core, self._placement = core, placement
        self._pending: dict[object, int] = {}
        """The size of each dropped buffer. Finalizers change this, so each use must be atomic."""
        gpu = placement.device
        self._call_after_gpu_work = release_after_all_streams(gpu) if gpu != HOST else None

    @property
    def is_over_budget(self) -> bool:
        """Whether the consumer is so far ahead of the GPU that the pipeline must wait."""
        return sum(self._pending.copy().values()) > MAX_PENDING_BYTES

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Allocate an array on the consumer's stream. A read into it must follow that stream."""
        framework, device = placement = self._placement
        nbytes = math.prod(shape) * dtype.itemsize
        if device == HOST or not nbytes:
            return placement.empty(self._core.gpus.pool, shape, dtype)
        allocator = "torch" if framework == "torch" else "cupy"
        spec = parse_spec(shape, placement.storage_dtype(dtype), allocator)
        return self._core.gpus.pool.on_gpu(spec, device, functools.partial(self._on_drop, nbytes))

    def result_from(self, array: Any, rows: slice, dtype: np.dtype[Any]) -> Any:
        """Return some rows of a filled array as a result."""
        # With `.data`, autograd does not take a change to one result for a change to the others.
        return self._placement.finish(
            array[rows].data if self._placement.framework == "torch" else array[rows], dtype
        )

    def _on_drop(self, nbytes: int, release: Callable[[], object]) -> None:
        def release_now() -> None:
            release()
            del self._pending[release]

        assert self._call_after_gpu_work
        self._pending[release] = nbytes
        self._call_after_gpu_work(release_now)
