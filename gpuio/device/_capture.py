"""Keeps a wait for a whole GPU from breaking a graph that the application is capturing.

Waiting for all of a GPU's streams, or recording one event for them all, invalidates a capture on
any of them, in any capture mode. The driver can only be asked about one stream at a time, so gpuio
first asks about every stream that it knows of. csrc/capture.h covers the other calls.
"""

import functools
import time
from typing import Any

from gpuio.device import _gpu
from gpuio.device._errors import driver_errors, status_error
from gpuio.device._frameworks import imported_for
from gpuio.device._streams import LEGACY_STREAM, current_sync_points
from gpuio.device._vendors import vendor_index

CAPTURE_TIMEOUT_S = 20.0
CAPTURE_POLL_S = 0.01
TORCH_PRIORITIES = (0, -1)
TORCH_POOL_STREAMS = 32


def known_streams(gpu: int) -> tuple[int, ...]:
    """Return the streams on which to look for a capture.

    They are this thread's current streams, those of PyTorch's pool, which any thread may capture,
    and the default stream. That one stands for every stream that synchronises with it, as CuPy's
    usually do.
    """
    torch = imported_for("torch", gpu)
    is_in_use = hasattr(torch, "cuda") and torch.cuda.is_initialized()
    current = [stream for _, stream, _ in current_sync_points(gpu, None)]
    return LEGACY_STREAM, *current, *(_torch_pool_streams(torch, gpu) if is_in_use else ())


def synchronize_gpu(gpu: int) -> None:
    """Wait for any capture to end, and then for the work so far on all of the GPU's streams.

    The capturing thread may itself be waiting for this one, so after a timeout this raises OSError.
    """
    deadline = time.monotonic() + CAPTURE_TIMEOUT_S
    with driver_errors():
        while _gpu.is_capturing(gpu, known_streams(gpu)):
            if time.monotonic() > deadline:
                raise status_error(_gpu.CAPTURING)
            time.sleep(CAPTURE_POLL_S)
        _gpu.synchronize(gpu)


@functools.cache
def side_stream(gpu: int) -> int:
    """Return a stream for gpuio's own calls of a framework.

    A stream from PyTorch's pool would not do, because the application might be capturing it.
    """
    with driver_errors():
        return _gpu.create_stream(gpu)


@functools.cache
def _torch_pool_streams(torch: Any, gpu: int) -> frozenset[int]:
    """Return the streams of PyTorch's pool.

    PyTorch hands them out in rotation. Taking whole rounds does not change which one the
    application gets next. Two rounds are taken, because another thread may take a stream meanwhile.
    """
    with _gpu.RelaxedCapture(gpu):
        return frozenset(
            torch.cuda.Stream(vendor_index(gpu), priority).cuda_stream
            for priority in TORCH_PRIORITIES
            for _ in range(2 * TORCH_POOL_STREAMS)
        )
