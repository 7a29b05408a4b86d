"""Which of the application's GPU work a transfer must follow."""

import sys
from collections.abc import Iterable
from typing import Any

from gpuio.device import _gpu, _vendors
from gpuio.device._driver import driver_errors, usual_vendor
from gpuio.device._framework_vendor import built_for, imported_for
from gpuio.device._vendors import AMD, NVIDIA, index_of, vendor_of

SyncPoint = tuple[int, int, bool]
"""A GPU, the handle of a stream or an event, and whether it is an event."""

LEGACY_STREAM = 1
"""The default stream, on AMD's GPUs too."""


def current_sync_points(device: int, declared: int | None) -> list[SyncPoint]:
    """This thread's current streams on a GPU, and the one that a buffer declares.

    Memory passes freely between CuPy and PyTorch, so both are asked, whoever made the buffer.
    """
    markers = [] if declared is None else [(device, declared, False)]
    cupy, index = sys.modules.get("cupy"), device
    torch: Any = sys.modules.get("torch")
    if _vendors.amd_is_expected and _gpu.has_hip():
        cupy, torch = imported_for("cupy", device), imported_for("torch", device)
        index = index_of(device)
    if cuda := getattr(cupy, "cuda", None):
        markers.append((device, cuda.get_current_stream(index).ptr or LEGACY_STREAM, False))
    if hasattr(torch, "cuda") and torch.cuda.is_initialized():
        # The public call is thirty times slower, which would halve the rate of small reads.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        stream = raw(index) if raw else torch.cuda.current_stream(index).cuda_stream
        if (marker := (device, stream or LEGACY_STREAM, False)) not in markers:
            markers.append(marker)
    return markers or [(device, LEGACY_STREAM, False)]


def named_sync_points(after: Any, device: int) -> list[SyncPoint]:
    """What the keyword `after` names. `device` is for those that do not tell their own."""
    if isinstance(after, str):
        if after != "idle":
            raise ValueError(f'after must be a stream, an event or "idle", not {after!r}')
        return []
    if _vendors.amd_is_expected and _gpu.has_hip():
        device = _device_of_either_vendor(after, device)
    else:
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


def wait_for(markers: Iterable[SyncPoint]) -> None:
    """Block until the work that they stand for now is done. Later work is not waited for."""
    with driver_errors():
        for marker in markers:
            _gpu.wait_for(*marker)


def _device_of(marker: Any, default: int) -> int:
    owner = getattr(marker, "device", None)
    for index in (getattr(marker, "device_id", None), getattr(owner, "index", None)):
        if isinstance(index, int) and index >= 0:
            return index
    return default


def _device_of_either_vendor(marker: Any, buffers_gpu: int) -> int:
    """A stream or an event is of its library's vendor, or failing that, of the buffer's."""
    buffers_vendor = vendor_of(buffers_gpu) if buffers_gpu >= 0 else None
    vendor = _vendor_of_library(marker)
    if vendor is None:
        vendor = usual_vendor() if buffers_vendor is None else buffers_vendor
    return vendor + index_of(_device_of(marker, buffers_gpu if vendor == buffers_vendor else 0))


def _vendor_of_library(marker: Any) -> int | None:
    for kind in type(marker).__mro__:
        packages = kind.__module__.split(".")[:2]
        if packages[0] in ("cupy", "torch"):
            return built_for(packages[0])
        if "hip" in packages or "cuda" in packages:  # the vendors' bindings, and Numba's
            return AMD if "hip" in packages else NVIDIA
    return None
