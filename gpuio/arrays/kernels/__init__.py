"""Kernel views, by which a running kernel reads and writes an on-demand array.

_view     what the application enters, and passes to its kernels
_terms    its arguments, checked against the array
_session  a view's life: it borrows frames, has faults served, and writes stores back
_frames   those frames and their table, which the kernels keep (gpuio/include/gpuio/detail)
_porter   the thread that serves faults, by the native engine or by a scheduler
"""

from pathlib import Path

from gpuio.arrays.kernels._view import KernelView
from gpuio.arrays.kernels._view_args import ViewArgs

__all__ = ["KernelView", "ViewArgs", "get_include"]


def get_include() -> str:
    """The folder to give a compiler, so that it finds `<gpuio.h>` and `<gpuio/device.cuh>`."""
    return str(Path(__file__).parents[2] / "include")
