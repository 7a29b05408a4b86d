"""KvikIO's synchronous calls. For GPU memory they skip its pool; none changes its settings."""

import collections
import ctypes
import errno
import functools
import os
import re
import threading
from typing import Any

from gpuio import _late
from gpuio.device import _cuda, status_error
from gpuio.device._buffers import span
from gpuio.transports.native import _engine

PROBE_BYTES = 4096

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def load() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise ImportError("KvikIO needs the NVIDIA driver, even for host memory") from None
    try:
        _late.module("kvikio.defaults")
        return _late.module("kvikio")
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(
            f"KvikIO cannot be imported ({error}): install gpuio's extra cu12 or cu13"
        ) from None


def summary(error: Exception) -> str:
    """KvikIO's message, without the place in its source."""
    return re.sub(r"\s*at:? \S+:\d+", "", str(error)).strip()


def as_os_error(error: Exception) -> OSError | None:
    """KvikIO raises RuntimeError for everything; its message may tell more."""
    codes = (code for code in _DISK_ERRORS if os.strerror(code) in str(error))
    return next(map(status_error, codes), None)


class _Handle:
    """KvikIO's handle on a file, shared by all who have that file open."""

    def __init__(self) -> None:
        self.cufile: Any = None
        self.size = 0
        self.users = 0
        self.opening = threading.Lock()


class Handles:
    """One mount's. Opening and registering a file costs KvikIO more than a small read does."""

    def __init__(self) -> None:
        self._handles: dict[object, _Handle] = collections.defaultdict(_Handle)
        self._lock = threading.Lock()

    def take(self, key: object) -> _Handle:
        with self._lock:
            self._handles[key].users += 1
            return self._handles[key]

    def give_back(self, key: object) -> None:
        with self._lock:
            handle = self._handles[key]
            handle.users -= 1
            if handle.users:
                return
            del self._handles[key]
        if handle.cufile:
            handle.cufile.close()


class KvikioFile:
    """A file that we have open, for KvikIO, which opens it on first use. Methods may block."""

    def __init__(self, kvikio: Any, handles: Handles, raw: _engine.File, writable: bool) -> None:
        self._kvikio = kvikio
        self._handles = handles
        self._fd = raw.fd
        self._flags = "r+" if writable else "r"
        # Elsewhere than on a local disk, two files may give the same number.
        self._key: object = (raw.device, raw.inode, writable) if raw.local else object()
        self._handle = handles.take(self._key)

    def open(self) -> Any:
        handle = self._handle
        if not handle.cufile:
            with handle.opening:
                path = f"/proc/self/fd/{self._fd}"
                handle.cufile = handle.cufile or self._kvikio.CuFile(path, self._flags)
        return handle.cufile

    def move(self, write: bool, device: int, offset: int, address: int, nbytes: int) -> None:
        file = self.open()
        array = span(address, (nbytes,), device >= 0)
        if device < 0:
            moved = (file.write if write else file.read)(array, nbytes, offset, nbytes)
        else:
            moved = (file.raw_write if write else file.raw_read)(array, nbytes, offset)
        if moved != nbytes:
            raise RuntimeError("the transfer came short")

    def available(self, offset: int, nbytes: int) -> int:
        """How much of a range the file holds."""
        size = self._handle.size
        if offset + nbytes > size:
            size = self._handle.size = os.fstat(self._fd).st_size
        return max(min(nbytes, size - offset), 0)

    def probe(self, device: int) -> bool:
        """Read a block into GPU memory. False if the file is empty, so that it proves nothing."""
        nbytes = self.available(0, PROBE_BYTES)
        if nbytes:
            self.move(False, device, 0, _scratch(device), nbytes)
        return bool(nbytes)

    def close(self) -> None:
        if self._key:
            key, self._key = self._key, None
            self._handles.give_back(key)


def enter(device: int) -> None:
    """KvikIO's synchronous functions need the GPU's context to be current."""
    if device >= 0 and (status := _cuda.enter(device)):
        raise status_error(status)


def hand_over(device: int) -> None:
    """Before another engine takes a transfer: wait for the default stream, as KvikIO would have."""
    if device >= 0:
        _cuda.await_default_stream()


@functools.cache
def _scratch(device: int) -> int:
    if address := _cuda.allocate(PROBE_BYTES):
        return address
    raise RuntimeError("no GPU memory for the probe read")
