"""The calls of KvikIO.

Only its synchronous calls are used. For GPU memory they bypass its thread pool. Its settings belong
to the whole process, so nothing here changes them.
"""

import collections
import ctypes
import errno
import functools
import mmap
import operator
import os
import re
import threading
from typing import Any

from gpuio._runtime import lazy_import
from gpuio.device import LEGACY_STREAM, _gpu, copy_out, status_error, wrap_address
from gpuio.transports.engine import _engine

GDS_PROBE_BYTES = 4096
KVIKIO_DIRECT_IO_BYTES = 4096  # This is the smallest unit of KvikIO's and cuFile's direct IO.

OLDEST_KVIKIO = (25, 10)
"""An older one holds the GIL while it reads or writes, which would stop every other request."""
HOW_TO_GET_A_VERSION = "install a version from 25.10 to 26.10"
# gpuio uses these names of KvikIO's.
NEEDED_NAMES = (
    *("CuFile.read", "CuFile.write", "CuFile.raw_read", "CuFile.raw_write", "CuFile.close"),
    "defaults.is_compat_mode_preferred",
)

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


def load_kvikio() -> Any:
    """Import KvikIO and return it, or raise an ImportError that says what is missing."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise ImportError("KvikIO needs the NVIDIA driver, even for host memory") from None
    try:
        lazy_import.module("kvikio.defaults")
        kvikio = lazy_import.module("kvikio")
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(
            f"KvikIO cannot be imported ({error}): install gpuio's extra cu12 or cu13"
        ) from None
    _check_version(kvikio)
    return kvikio


def _check_version(kvikio: Any) -> None:
    # A build from source may have no version, and is then judged by its names alone.
    version = getattr(kvikio, "__version__", "of unknown version")
    release = re.match(r"(\d+)\.(\d+)", version)
    if release and tuple(map(int, release.groups())) < OLDEST_KVIKIO:
        raise ImportError(f"KvikIO {version} holds the GIL during IO: {HOW_TO_GET_A_VERSION}")
    for name in NEEDED_NAMES:
        try:
            operator.attrgetter(name)(kvikio)
        except AttributeError:
            raise ImportError(f"KvikIO {version} has no {name}: {HOW_TO_GET_A_VERSION}") from None


def kvikio_error_text(error: Exception) -> str:
    """Return an error's message, without the place in KvikIO's source that it names."""
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return re.sub(r"\s*at:? \S+:\d+", "", message).strip()


def as_disk_error(error: Exception) -> OSError | None:
    """Return the disk's error that caused a failure, if any. A RuntimeError has it only as text."""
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


class _SharedCuFile:
    """A `kvikio.CuFile`, which is shared by every `KvikioFile` of the same file and access mode."""

    def __init__(self) -> None:
        self.cufile: Any = None
        self.size = 0
        """The file's size when it was last looked up."""
        self.users = 0
        self.open_lock = threading.Lock()


class CuFileTable:
    """The files that KvikIO has open on one mount.

    They are shared, because opening and registering a file costs more than a small read does.
    """

    def __init__(self) -> None:
        self._files: dict[object, _SharedCuFile] = collections.defaultdict(_SharedCuFile)
        self._lock = threading.Lock()

    def acquire(self, key: object) -> _SharedCuFile:
        with self._lock:
            self._files[key].users += 1
            return self._files[key]

    def release(self, key: object) -> None:
        with self._lock:
            shared = self._files[key]
            shared.users -= 1
            if shared.users:
                return
            del self._files[key]
        if shared.cufile:
            shared.cufile.close()


class KvikioFile:
    """Reads and writes an open file through KvikIO, which opens it again on first use.

    Its methods may block.
    """

    def __init__(
        self, kvikio: Any, table: CuFileTable, native: _engine.NativeFile, writable: bool
    ) -> None:
        self._kvikio = kvikio
        self._table = table
        self._native = native
        self._fd = native.fd
        self._write_alignment = native.write_alignment
        self._open_flags = "r+" if writable else "r"
        # On a file system that is not local, two files may report the same inode number.
        self._key: object = (native.device, native.inode, writable) if native.local else object()
        self._shared = table.acquire(self._key)

    def open(self) -> Any:
        """Return the `kvikio.CuFile`, which is opened by the first call."""
        shared = self._shared
        if not shared.cufile:
            with shared.open_lock:
                path = f"/proc/self/fd/{self._fd}"
                shared.cufile = shared.cufile or self._kvikio.CuFile(path, self._open_flags)
        return shared.cufile

    def read(self, device: int, offset: int, address: int, nbytes: int) -> int:
        """Read a range, and return the number of bytes. That is short only if the file ended."""
        done = 0
        # To KvikIO the end of the file is an error, so only bytes that exist are read.
        while wanted := self._bytes_in_file(offset + done, nbytes - done):
            moved = self._call(False, device, offset + done, address + done, wanted)
            done += moved
            if moved < wanted:  # The file may have been truncated, so its size is looked up again.
                self._shared.size = 0
                if not moved and self._bytes_in_file(offset + done, 1):
                    raise RuntimeError("the transfer came short")
        # A read that races a truncation can give its full count, with zeros past the new end.
        return max(min(done, self._native.end_after_read() - offset), 0)

    def write(self, device: int, offset: int, address: int, nbytes: int) -> int:
        """Write all the bytes, and return their number."""
        start, end = offset, offset + nbytes
        # KvikIO and cuFile may write any whole 4 KiB directly. Where the page cache works in
        # larger units, they get only whole units, so that none is written both ways at once.
        if (unit := self._write_alignment) > KVIKIO_DIRECT_IO_BYTES:
            start = min(offset + -offset % unit, end)
            end = max(end - end % unit, start)
            self._write_buffered(device, offset, address, start - offset)
            self._write_buffered(device, end, address + end - offset, offset + nbytes - end)
        # When a disk fills up, one call writes a part, and only the next call reports the error.
        while start < end:
            moved = self._call(True, device, start, address + start - offset, end - start)
            if not moved:
                raise RuntimeError("the transfer came short")
            start += moved
        return nbytes

    def _write_buffered(self, device: int, offset: int, address: int, nbytes: int) -> None:
        if not nbytes:
            return
        wait_for_default_stream(device)
        data, done = copy_out(device, address, nbytes), 0
        while done < nbytes:
            done += os.pwrite(self._fd, data[done:], offset + done)

    def _call(self, write: bool, device: int, offset: int, address: int, nbytes: int) -> int:
        """Make one call of KvikIO's, and return the number of bytes that it moved."""
        file = self.open()
        array = wrap_address(address, (nbytes,), device >= 0)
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

    def _bytes_in_file(self, offset: int, nbytes: int) -> int:
        """Return how many bytes of a range lie before the end of the file."""
        size = self._shared.size
        if offset + nbytes > size:
            size = self._shared.size = os.fstat(self._fd).st_size
        return max(min(nbytes, size - offset), 0)

    def probe(self, device: int) -> bool:
        """Read the first block into GPU memory, and return True. Raise if cuFile cannot do that.

        Return False if the probe proves nothing: the file is empty, or the disk cannot read it.
        """
        try:
            return bool(self.read(device, 0, _probe_buffer(device), GDS_PROBE_BYTES))
        except OSError:
            # A DMA that cannot reach the GPU gives EIO too, so a plain read tells which it is.
            if self._is_readable_by_the_host():
                raise
            return False

    def _is_readable_by_the_host(self) -> bool:
        """Return whether the probe's block can be read from the disk, past the page cache."""
        try:
            direct = os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY | os.O_DIRECT)
            with open(direct, "rb", buffering=0) as file, mmap.mmap(-1, GDS_PROBE_BYTES) as aligned:
                file.readinto(aligned)
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self._key:
            key, self._key = self._key, None
            self._table.release(key)


def enter_device(device: int) -> None:
    """Make the GPU's context current on this thread, as KvikIO's synchronous calls need.

    If a CUDA graph is being captured that KvikIO would invalidate, wait for the capture to end.
    """
    if device >= 0 and (status := _gpu.enter(device)):
        raise status_error(status)
    if would_break_a_capture(device):
        _gpu.await_default_stream()


def would_break_a_capture(device: int) -> bool:
    """KvikIO uses the legacy default stream, which invalidates the capture of a blocking stream."""
    return device >= 0 and _gpu.is_capturing(device, (LEGACY_STREAM,))


def wait_for_default_stream(device: int) -> None:
    """Wait for the default stream, as KvikIO would have, before bytes are moved without KvikIO.

    The transfer may have no fence of its own: see `LocalTransport.follows_default_stream`.
    """
    if device >= 0:
        _gpu.await_default_stream()


@functools.cache
def _probe_buffer(device: int) -> int:
    if address := _gpu.allocate(GDS_PROBE_BYTES):
        return address
    raise RuntimeError("no GPU memory for the probe read")
