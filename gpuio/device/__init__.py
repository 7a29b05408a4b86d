"""The device layer: buffers, the order of streams, staging, the copy kernel, and memory.

Every transport reaches the GPU through here. Importing it neither loads nor initialises a driver.
"""

from gpuio.device._buffers import HOST, Memory
from gpuio.device._capture import side_stream, synchronize
from gpuio.device._copies import copy_in, copy_out
from gpuio.device._cuda import RelaxedCapture
from gpuio.device._driver import driver_errors, gpu_named, status_error
from gpuio.device._gpus import Gpus
from gpuio.device._pages import Managed, Pages, Pinned

__all__ = [
    "HOST",
    "Gpus",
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
