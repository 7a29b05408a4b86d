"""Which of the application's GPU work a transfer must follow."""

import sys
from collections.abc import Iterable
from typing import Any

from gpuio.device import _cuda
from gpuio.device._driver import driver_errors

Marker = tuple[int, int, bool]
"""A GPU, the handle of a stream or an event, and whether it is an event."""

LEGACY_STREAM = 1


def current_markers(device: int, declared: int | None) -> list[Marker]:
    """This thread's current streams on a GPU, and the one that a buffer declares.

    Memory passes freely between CuPy and PyTorch, so both are asked, whoever made the buffer.
    """
    markers = [] if declared is None else [(device, declared, False)]
    if cupy := getattr(sys.modules.get("cupy"), "cuda", None):
        markers.append((device, cupy.get_current_stream(device).ptr or LEGACY_STREAM, False))
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "cuda") and torch.cuda.is_initialized():
        # The public call is thirty times slower, which would halve the rate of small reads.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        stream = raw(device) if raw else torch.cuda.current_stream(device).cuda_stream
        if (marker := (device, stream or LEGACY_STREAM, False)) not in markers:
            markers.append(marker)
    return markers or [(device, LEGACY_STREAM, False)]


def named_markers(after: Any, device: int) -> list[Marker]:
    """What the keyword `after` names. `device` is for those that do not tell their own."""
    if isinstance(after, str):
        if after != "idle":
            raise ValueError(f'after must be a stream, an event or "idle", not {after!r}')
        return []
    device = _device_of(after, max(device, 0))
    if hasattr(after, "__cuda_stream__"):
        return [(device, after.__cuda_stream__()[1] or LEGACY_STREAM, False)]

    kinds = " ".join(kind.__name__ for kind in type(after).__mro__)
    for attribute in ("cuda_event", "cuda_stream", "ptr", "handle"):  # PyTorch, CuPy, Numba
        if hasattr(after, attribute) and ("Event" in kinds or "Stream" in kinds):
            held = getattr(after, attribute)
            handle = int(getattr(held, "value", held) or 0)
            if "Event" in kinds:
                return [(device, handle, True)] if handle else []  # PyTorch's, never recorded
            return [(device, handle or LEGACY_STREAM, False)]
    raise TypeError(f'after must be a stream, an event or "idle", not {type(after).__name__}')


def wait_for(markers: Iterable[Marker]) -> None:
    """Block until the work that they stand for now is done. Later work is not waited for."""
    with driver_errors():
        for marker in markers:
            _cuda.wait_for(*marker)


def _device_of(marker: Any, default: int) -> int:
    owner = getattr(marker, "device", None)
    for index in (getattr(marker, "device_id", None), getattr(owner, "index", None)):
        if isinstance(index, int) and index >= 0:
            return index
    return default
