"""Memory that gpuio maps, pins or allocates itself. Each is given back when its object dies."""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpuio._base.linux import MADV_FREE, MADV_HUGEPAGE
from gpuio.device import _gpu, _reclaimer
from gpuio.device._driver import driver_errors

HUGE_PAGE_BYTES = 2 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def aligned(nbytes: int) -> NDArray[np.uint8]:
    """Host memory that suits direct IO."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Pages:
    """A shared mapping of a file, or private memory. Unlike `mmap.mmap` it holds no descriptor."""

    def __init__(self, nbytes: int, fd: int = -1) -> None:
        self.nbytes, length = nbytes, max(nbytes, 1)
        flags = mmap.MAP_SHARED if fd >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.address: int = _libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _at_death(self, functools.partial(_libc.munmap, self.address, length))
        if length >= HUGE_PAGE_BYTES:  # a small one would only wait for its neighbours' faults
            _libc.madvise(self.address, length, MADV_HUGEPAGE)

    def offer(self) -> None:
        """Let the kernel take private pages back if it runs short, until they are next written."""
        _libc.madvise(self.address, self.nbytes, MADV_FREE)


class Pinned:
    """Pages that a vendor's GPUs can reach, at `address`. Raises OSError if the driver refuses."""

    def __init__(self, pages: Pages, gpu: int) -> None:
        with driver_errors():
            self.address = _gpu.pin(gpu, pages.address, max(pages.nbytes, 1))
        _at_death(self, lambda: _gpu.unpin(gpu, pages.address))  # which keeps the pages till then


class OnGpu:
    """A GPU's own memory. Raises OSError if it has none to spare."""

    def __init__(self, nbytes: int, gpu: int) -> None:
        with driver_errors():
            self.address = _gpu.allocate_on(gpu, nbytes)
        _at_death(self, functools.partial(_gpu.free, gpu, self.address))


class Managed:
    """Unified memory. `address` is 0 where the host could not share it with the GPU."""

    def __init__(self, nbytes: int, gpu: int) -> None:
        with driver_errors():
            self.address = _gpu.allocate_managed(gpu, max(nbytes, 1))
        if self.address:
            _at_death(self, functools.partial(_gpu.free, gpu, self.address))
            ctypes.memset(self.address, 0, nbytes)


def _at_death(owner: object, action: Callable[[], object]) -> None:
    weakref.finalize(owner, _reclaimer.hire(), action, []).atexit = False
