"""The device layer: buffers, the order of streams, staging, and the copy kernel.

Every transport reaches the GPU through here. Importing it neither loads nor initialises CUDA.
"""

from gpuio.device._buffers import HOST
from gpuio.device._copies import copy_in, copy_out
from gpuio.device._gpus import Gpus, status_error

__all__ = ["HOST", "Gpus", "copy_in", "copy_out", "status_error"]
