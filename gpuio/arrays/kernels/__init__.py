"""Kernel views, by which a running kernel reads and writes an on-demand array.

A view borrows *frames* from the cache, each of which holds one page of the array. The kernels keep
the page table themselves (gpuio/include/gpuio/detail). A warp that misses posts a *fault* in a slot
of the fault queue, which is pinned host memory, and the host answers with the page.

This package may import what `gpuio.arrays` may, and any module of that package but `_array`.

    _view           `KernelView`, which the application enters and passes to its kernels
    _view_args      its arguments, checked against the array
    _view_lifetime  the operation that borrows frames, has faults served, and writes stores back
    _frames         the memory that the host and the kernels share
    _fault_handler  the thread that serves faults
"""

from pathlib import Path

from gpuio.arrays.kernels._view import KernelView

__all__ = ["KernelView", "get_include"]


def get_include() -> str:
    """Return the folder in which a compiler finds `<gpuio.h>` and `<gpuio/device.cuh>`.

    Example:
        kernel = cupy.RawKernel(source, "sum", options=(f"-I{gpuio.get_include()}",))
    """
    return str(Path(__file__).parents[2] / "include")
