"""Simple copies into and out of memory on any device. They block, and use no staging."""

import ctypes
from typing import Any

import numpy as np

from gpuio.device import _gpu
from gpuio.device._errors import driver_errors


def copy_in(device: int, address: int, data: Any) -> None:
    """Copy a contiguous host buffer into memory on any device.

    This blocks and uses no staging, so it is simple and not fast. Call it on a thread of your own.

    Args:
        device: The GPU that `address` is on, or -1 for the host, as in `Transfer.device`.
        address: Where the bytes go.
        data: The bytes, as any object with the buffer protocol.

    Raises:
        OSError: The GPU's driver has failed.
    """
    host = np.frombuffer(data, np.uint8)
    if device < 0:
        ctypes.memmove(address, host.ctypes.data, host.size)
        return
    with driver_errors():
        _gpu.copy(device, address, host.ctypes.data, host.size, True)


def copy_out(device: int, address: int, nbytes: int) -> bytes:
    """Return a copy of `nbytes` at `address` on `device`. It is the reverse of `copy_in`."""
    if device < 0:
        return bytes((ctypes.c_char * nbytes).from_address(address))
    host = np.empty(nbytes, np.uint8)
    with driver_errors():
        _gpu.copy(device, address, host.ctypes.data, nbytes, False)
    return host.tobytes()
