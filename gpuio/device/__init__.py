"""The device layer: buffers, the order of streams, staging, the copy kernel, and memory.

Every transport reaches the GPU through here. Importing it neither loads nor initialises a driver.
"""

from gpuio._runtime import fork
from gpuio.device import _gpu
from gpuio.device._allocations import Managed, Pages, Pinned
from gpuio.device._buffers import HOST, Memory
from gpuio.device._capture import side_stream, synchronize
from gpuio.device._copies import copy_in, copy_out
from gpuio.device._driver import driver_errors, gpu_named, status_error
from gpuio.device._gpu import RelaxedCapture
from gpuio.device._resources import DeviceResources

__all__ = [
    "HOST",
    "DeviceResources",
    "Managed",
    "Memory",
    "Pages",
    "Pinned",
    "RelaxedCapture",
    "copy_in",
    "copy_out",
    "driver_errors",
    "gpu_named",
    "side_stream",
    "status_error",
    "synchronize",
]

fork.before_fork(_gpu.before_fork)
fork.after_fork(_gpu.after_fork)
