"""Finds out whether the application is capturing a graph, for the calls that would break that.

Waiting for all of a GPU's streams, or recording an event for them all, invalidates a capture on any
of them, in any mode. The driver can be asked only about one stream at a time, so we ask about each
that we can name.
"""

import functools
import time
from typing import Any

from gpuio.device import _gpu
from gpuio.device._driver import driver_errors, status_error
from gpuio.device._framework_vendor import imported_for
from gpuio.device._streams import LEGACY_STREAM, current_sync_points
from gpuio.device._vendors import index_of

PATIENCE_S = 20.0
POLL_S = 0.01
TORCH_PRIORITIES = (0, -1)
TORCH_POOL_STREAMS = 32


def known_streams(gpu: int) -> tuple[int, ...]:
    """This thread's current streams, and those of PyTorch's pool, which any thread may capture.

    The default stream stands for all those that synchronise with it, as CuPy's usually do.
    """
    torch = imported_for("torch", gpu)
    is_in_use = hasattr(torch, "cuda") and torch.cuda.is_initialized()
    current = [stream for _, stream, _ in current_sync_points(gpu, None)]
    return LEGACY_STREAM, *current, *(_pool_of(torch, gpu) if is_in_use else ())


def synchronize(gpu: int) -> None:
    """Wait for a capture to end, and then for the work so far on all the GPU's streams.

    The capturing thread may itself be waiting for this one, so in the end it raises OSError.
    """
    until = time.monotonic() + PATIENCE_S
    with driver_errors():
        while _gpu.is_capturing(gpu, known_streams(gpu)):
            if time.monotonic() > until:
                raise status_error(_gpu.CAPTURING)
            time.sleep(POLL_S)
        _gpu.synchronize(gpu)


@functools.cache
def side_stream(gpu: int) -> int:
    """A stream for gpuio's calls of a framework. One from PyTorch's pool might be in capture."""
    with driver_errors():
        return _gpu.create_stream(gpu)


@functools.cache
def _pool_of(torch: Any, gpu: int) -> frozenset[int]:
    """PyTorch hands its streams out in turn, so whole rounds leave the application's next alone."""
    with _gpu.RelaxedCapture(gpu):
        return frozenset(
            torch.cuda.Stream(index_of(gpu), priority).cuda_stream
            for priority in TORCH_PRIORITIES
            for _ in range(2 * TORCH_POOL_STREAMS)  # another thread may take one meanwhile
        )
