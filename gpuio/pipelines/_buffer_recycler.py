"""The memory of what a pipeline yields.

Frameworks reuse an array's memory behind the work on its own stream alone, and a consumer may have
used it on any. So once it is dropped we hold it until the whole GPU has passed that moment.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuio._core import Core
from gpuio.device import HOST
from gpuio.device._arrays import spec_of
from gpuio.device._placement import Placement
from gpuio.device._release import behind_all_streams

MAX_HELD_BYTES = 1 << 30


class Lender:
    def __init__(self, core: Core, home: Placement) -> None:
        self.home = home
        self._core = core
        self._held: dict[object, int] = {}  # finalisers change it, so each use must be atomic
        self._behind = behind_all_streams(home.device) if home.device != HOST else None

    @property
    def is_overdrawn(self) -> bool:
        """Whether the consumer is so far ahead of the GPU that the pipeline must wait."""
        return sum(self._held.copy().values()) > MAX_HELD_BYTES

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """On the consumer's stream, whose work a read into it must follow."""
        framework, device = self.home
        nbytes = math.prod(shape) * dtype.itemsize
        if device == HOST or not nbytes:
            return self.home.empty(self._core.gpus.pool, shape, dtype)
        form = spec_of(
            shape, self.home.fillable(dtype), "torch" if framework == "torch" else "cupy"
        )
        return self._core.gpus.pool.on_gpu(form, device, functools.partial(self._hold, nbytes))

    def part_of(self, array: Any, rows: slice, dtype: np.dtype[Any]) -> Any:
        """Autograd must not take a change to one part for a change to the others."""
        return self.home.finish(
            array[rows].data if self.home.framework == "torch" else array[rows], dtype
        )

    def _hold(self, nbytes: int, release: Callable[[], object]) -> None:
        def let_go() -> None:
            release()
            del self._held[release]

        assert self._behind
        self._held[release] = nbytes
        self._behind(let_go)
