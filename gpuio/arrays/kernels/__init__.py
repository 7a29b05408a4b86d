"""Kernel views, by which a running kernel reads and writes an on-demand array.

A view borrows *frames* from the cache, each of which holds one page of the array. The kernels keep
the page table themselves (gpuio/include/gpuio/detail). A warp that misses posts a *fault* in a slot
of the fault queue, which is pinned host memory, and the host answers with the page.
The warp copies that in itself, because a CUDA call by the host might wait for that very kernel.

This package may import what `gpuio.arrays` may, and any module of that package but `_array`.

    _view           `KernelView`, which the application enters and passes to its kernels
    _view_args      its arguments, checked against the array
    _view_lifetime  the operation that borrows frames, has faults served, and writes stores back
    _frames         the memory that the host and the kernels share
    _fault_handler  the thread that serves faults
"""

from pathlib import Path
from typing import TYPE_CHECKING

from gpuio._runtime import lazy_import
from gpuio._runtime.signals import DeferSignals

if TYPE_CHECKING:
    from gpuio.arrays.kernels._view import KernelView
else:

    def __getattr__(name: str) -> type:
        """Import the views at their first use. That is brief, and few programs need them."""
        if name != "KernelView":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with DeferSignals():
            view = lazy_import.module(f"{__name__}._view")
        return globals().setdefault(name, view.KernelView)


__all__ = ["KernelView", "get_include"]


def get_include() -> str:
    """Return the folder in which a compiler finds `<gpuio.h>` and `<gpuio/device.cuh>`.

    Example:
        ```python
        options = (f"-I{gpuio.get_include()}",)  # For cupy.RawKernel, or for nvcc.
        ```
    """
    return str(Path(__file__).parents[2] / "include")
