"""Whose GPUs CuPy and PyTorch were built for.

A ROCm build of either calls AMD's GPUs "cuda", and counts them from 0. Its streams are HIP's, which
libcuda would take for pointers of its own, and the other way round.
"""

import contextlib
import importlib.util
import sys
from typing import Any

from gpuio._base.errors import UnavailableError
from gpuio._runtime import lazy_import
from gpuio.device._vendors import AMD, NVIDIA, hip_is_loaded, index_of, name_of, vendor_of


def built_for(framework: str) -> int | None:
    """The vendor of "cupy" or "torch". None if it is not imported, or is for the host alone."""
    module: Any = sys.modules.get(framework)
    if not hasattr(module, "cuda"):
        return None
    if framework == "cupy":
        return AMD if module.cuda.runtime.is_hip else NVIDIA
    return AMD if module.version.hip else NVIDIA if module.version.cuda else None


def imported_for(framework: str, gpu: int) -> Any:
    """The module, if it is imported and knows this GPU."""
    knows_it = not hip_is_loaded() or built_for(framework) == vendor_of(gpu)
    return sys.modules.get(framework) if knows_it else None


def has_cupy() -> bool:
    return "cupy" in sys.modules or bool(importlib.util.find_spec("cupy"))


def framework_for(gpu: int) -> str:
    """CuPy, unless PyTorch is in use and only that is known to make arrays on this GPU."""
    if not imported_for("torch", gpu):
        return "cupy"
    if "cupy" in sys.modules:
        return "cupy" if imported_for("cupy", gpu) else "torch"
    return "cupy" if gpu < AMD and has_cupy() else "torch"


def index_in(framework: str, gpu: int) -> int:
    """What a framework calls the GPU. One built for the other vendor would allocate elsewhere."""
    if hip_is_loaded():
        with contextlib.suppress(ImportError):
            lazy_import.module(framework)
        if (built_for(framework) == AMD) != (gpu >= AMD):
            raise UnavailableError(
                f"a {framework} array on {name_of(gpu)} needs a {'ROCm' if gpu >= AMD else 'CUDA'} "
                f'build of {framework}: install one, or ask for device="cpu"'
            )
    return index_of(gpu)
