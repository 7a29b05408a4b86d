"""Imports the frameworks, and finds out which vendor's GPUs CuPy and PyTorch were built for.

A ROCm build of either calls AMD's GPUs "cuda", and numbers them from 0. Its streams are HIP's. Each
driver would take the other's stream for a pointer of its own, so they must never be mixed.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from gpuio._base.errors import UnavailableError
from gpuio._runtime import lazy_import
from gpuio.device import _gpu
from gpuio.device._errors import status_error
from gpuio.device._vendors import AMD, NVIDIA, format_device, hip_is_loaded, vendor_index, vendor_of

CUPY_ADVICE = 'the extra cu12 or cu13, or a ROCm build for an AMD GPU, or ask for device="cpu"'


def built_for(framework: str) -> int | None:
    """Return the vendor of "cupy" or "torch", or None if it is not imported or is for CPUs only."""
    module: Any = sys.modules.get(framework)
    if not hasattr(module, "cuda"):
        return None
    if framework == "cupy":
        return AMD if module.cuda.runtime.is_hip else NVIDIA
    return AMD if module.version.hip else NVIDIA if module.version.cuda else None


def imported_for(framework: str, gpu: int) -> Any:
    """Return the framework's module if it is imported and is built for this GPU's vendor."""
    supports_gpu = not hip_is_loaded() or built_for(framework) == vendor_of(gpu)
    return sys.modules.get(framework) if supports_gpu else None


def has_cupy() -> bool:
    return "cupy" in sys.modules or bool(importlib.util.find_spec("cupy"))


def framework_for(gpu: int) -> str:
    """Choose the framework for arrays on this GPU, where the application has named none.

    That is CuPy, unless PyTorch is imported and is the only one that is known to support the GPU.
    """
    if not imported_for("torch", gpu):
        return "cupy"
    if "cupy" in sys.modules:
        return "cupy" if imported_for("cupy", gpu) else "torch"
    return "cupy" if gpu < AMD and has_cupy() else "torch"


def framework_index(framework: str, gpu: int) -> int:
    """Return the framework's own number for a GPU.

    Raise UnavailableError if the framework is built for the other vendor, because it would then
    allocate on the wrong GPU.
    """
    if hip_is_loaded():
        with contextlib.suppress(ImportError):
            lazy_import.module(framework)
        if (built_for(framework) == AMD) != (gpu >= AMD):
            build = "ROCm" if gpu >= AMD else "CUDA"
            raise UnavailableError(
                f"a {framework} array on {format_device(gpu)} needs a {build} "
                f'build of {framework}: install one, or ask for device="cpu"'
            )
    return vendor_index(gpu)


def import_framework(framework: str) -> Any:
    """Import a module, or raise an UnavailableError that says what to install."""
    try:
        return lazy_import.module(framework)
    except ImportError as error:
        advice = CUPY_ADVICE if framework == "cupy" else "it"
        raise UnavailableError(
            f"{framework} cannot be imported ({error}): install {advice}"
        ) from None


@contextlib.contextmanager
def cupy_on(gpu: int) -> Iterator[Any]:
    """Yield CuPy, with `gpu` as its current device, and free to allocate during a graph capture.

    To CuPy, a thread that has no context is on GPU 0. Its `Device` block would switch back to that
    GPU on leaving, and so create a context there. On such a thread, the driver is used instead.
    """
    cupy, index = import_framework("cupy"), framework_index("cupy", gpu)
    with _gpu.RelaxedCapture(gpu):
        if not index or gpu >= AMD or _gpu.has_context():
            with cupy.cuda.Device(index):
                yield cupy
            return
        if status := _gpu.enter(gpu):
            raise status_error(status)
        try:
            yield cupy
        finally:
            _gpu.clear_context()
