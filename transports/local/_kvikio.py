"""KvikIO's synchronous calls. For GPU memory they skip its pool; none changes its settings."""

import collections
import ctypes
import errno
import functools
import mmap
import os
import re
import threading
from typing import Any

from gpuio._runtime import lazy_import
from gpuio.device import _gpu, status_error
from gpuio.device._buffers import span
from gpuio.device._copies import copy_out
from gpuio.device._streams import LEGACY_STREAM
from gpuio.transports.engine import _engine

PROBE_BYTES = 4096
DIRECT_IO_BYTES = 4096  # the least that KvikIO and cuFile read or write directly

# These come from the file system or the drive, and so say nothing about GDS.
_DISK_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EIO,
    errno.EROFS,
    errno.ESTALE,
    errno.ENODATA,  # a medium error
    errno.EBADMSG,  # a wrong checksum
    errno.EUCLEAN,  # a corrupt file system
)

_errno_location = ctypes.CDLL(None)["__errno_location"]
_errno_location.restype = ctypes.POINTER(ctypes.c_int)


def load() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise ImportError("KvikIO needs the NVIDIA driver, even for host memory") from None
    try:
        lazy_import.module("kvikio.defaults")
        return lazy_import.module("kvikio")
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(
            f"KvikIO cannot be imported ({error}): install gpuio's extra cu12 or cu13"
        ) from None


def summary(error: Exception) -> str:
    """KvikIO's message, without the place in its source."""
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return re.sub(r"\s*at:? \S+:\d+", "", message).strip()


def as_os_error(error: Exception) -> OSError | None:
    """The disk's error behind a failure, if any. KvikIO's own RuntimeError has it only as text."""
    if isinstance(error, OSError):
        return error if error.errno in _DISK_ERRORS else None
    codes = (code for code in _DISK_ERRORS if os.strerror(code) in str(error))
    return next(map(status_error, codes), None)


def _take_errno() -> int:
    """Return this thread's errno in C, and clear it so that it is not blamed on a later call."""
    location = _errno_location()
    code: int = location[0]
    location[0] = 0
    return code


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
        self._raw = raw
        self._fd = raw.fd
        self._write_alignment = raw.write_alignment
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

    def read(self, device: int, offset: int, address: int, nbytes: int) -> int:
        """Return the number of bytes that were read, which is smaller only if the file ended."""
        done = 0
        # To KvikIO the end of the file is an error, so it is asked only for bytes that are there.
        while there := self.available(offset + done, nbytes - done):
            moved = self._call(False, device, offset + done, address + done, there)
            done += moved
            if moved < there:  # the file may have been truncated
                self._handle.size = 0
                if not moved and self.available(offset + done, 1):
                    raise RuntimeError("the transfer came short")
        # A read that races a truncation can give its full count, with zeros past the new end.
        return max(min(done, self._raw.end_after_read() - offset), 0)

    def write(self, device: int, offset: int, address: int, nbytes: int) -> int:
        """Write all the bytes, and return their number."""
        start, end = offset, offset + nbytes
        # KvikIO and cuFile may write any whole 4 KiB directly. Where the page cache works in
        # larger units, they get only whole units, so that none is written both ways at once.
        if (unit := self._write_alignment) > DIRECT_IO_BYTES:
            start = min(offset + -offset % unit, end)
            end = max(end - end % unit, start)
            self._write_buffered(device, offset, address, start - offset)
            self._write_buffered(device, end, address + end - offset, offset + nbytes - end)
        # A disk that fills up first takes a part, and names the error only at the next call.
        while start < end:
            if not (
                moved := self._call(True, device, start, address + start - offset, end - start)
            ):
                raise RuntimeError("the transfer came short")
            start += moved
        return nbytes

    def _write_buffered(self, device: int, offset: int, address: int, nbytes: int) -> None:
        if not nbytes:
            return
        hand_over(device)
        data, done = copy_out(device, address, nbytes), 0
        while done < nbytes:
            done += os.pwrite(self._fd, data[done:], offset + done)

    def _call(self, write: bool, device: int, offset: int, address: int, nbytes: int) -> int:
        """Make one call of KvikIO's, and return the number of bytes that it moved."""
        file = self.open()
        array = span(address, (nbytes,), device >= 0)
        if device < 0:
            return int((file.write if write else file.read)(array, nbytes, offset, nbytes))
        try:
            return int((file.raw_write if write else file.raw_read)(array, nbytes, offset))
        except RuntimeError as error:
            # cuFile reports a file system's error as -1, with errno set. KvikIO takes the -1 of a
            # read for -EPERM, and drops errno, but the call ran on this thread, which still has it.
            code = _take_errno()
            if code in _DISK_ERRORS and str(error).endswith(os.strerror(errno.EPERM)):
                raise status_error(code) from None
            raise

    def available(self, offset: int, nbytes: int) -> int:
        """How much of a range the file holds."""
        size = self._handle.size
        if offset + nbytes > size:
            size = self._handle.size = os.fstat(self._fd).st_size
        return max(min(nbytes, size - offset), 0)

    def probe(self, device: int) -> bool:
        """Read a block into GPU memory. Raises if cuFile cannot.

        Returns False if that proves nothing: the file is empty, or the disk cannot read the block.
        """
        try:
            return bool(self.read(device, 0, _scratch(device), PROBE_BYTES))
        except OSError:
            # A DMA that cannot reach the GPU gives EIO too, so a plain read tells which it is.
            if self._is_readable_by_the_host():
                raise
            return False

    def _is_readable_by_the_host(self) -> bool:
        """Whether the disk itself, and not the page cache, gives the probe's block."""
        try:
            direct = os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY | os.O_DIRECT)
            with open(direct, "rb", buffering=0) as file, mmap.mmap(-1, PROBE_BYTES) as aligned:
                file.readinto(aligned)
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self._key:
            key, self._key = self._key, None
            self._handles.give_back(key)


def enter(device: int) -> None:
    """KvikIO's synchronous functions need the GPU's context to be current.

    This waits for the end of a graph's capture that KvikIO would invalidate.
    """
    if device >= 0 and (status := _gpu.enter(device)):
        raise status_error(status)
    if would_break_a_capture(device):
        _gpu.await_default_stream()


def would_break_a_capture(device: int) -> bool:
    """KvikIO uses the legacy default stream, which invalidates the capture of a blocking stream."""
    return device >= 0 and _gpu.is_capturing(device, (LEGACY_STREAM,))


def hand_over(device: int) -> None:
    """Before another engine takes a transfer: wait for the default stream, as KvikIO would have."""
    if device >= 0:
        _gpu.await_default_stream()


@functools.cache
def _scratch(device: int) -> int:
    if address := _gpu.allocate(PROBE_BYTES):
        return address
    raise RuntimeError("no GPU memory for the probe read")
