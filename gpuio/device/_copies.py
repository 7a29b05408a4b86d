"""The plain way into and out of a buffer, wherever it is. Both calls block, and stage nothing."""

import ctypes
from typing import Any

import numpy as np

from gpuio.device import _gpu
from gpuio.device._driver import driver_errors


def copy_in(device: int, address: int, data: Any) -> None:
    """Put the bytes of a contiguous host buffer at an address of a transfer."""
    host = np.frombuffer(data, np.uint8)
    if device < 0:
        ctypes.memmove(address, host.ctypes.data, host.size)
        return
    with driver_errors():
        _gpu.copy(device, address, host.ctypes.data, host.size, True)


def copy_out(device: int, address: int, nbytes: int) -> bytes:
    """The bytes at an address of a transfer."""
    if device < 0:
        return bytes((ctypes.c_char * nbytes).from_address(address))
    host = np.empty(nbytes, np.uint8)
    with driver_errors():
        _gpu.copy(device, address, host.ctypes.data, nbytes, False)
    return host.tobytes()
