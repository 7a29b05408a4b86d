"""The device layer: buffers, the order of streams, staging, and the copy kernel.

Every transport reaches the GPU through here. Importing it neither loads nor initialises CUDA.
"""

from gpuio.device._gpus import Gpus, status_error

HOST = -1
"""The device of memory that no GPU owns."""

__all__ = ["HOST", "Gpus", "status_error"]
