"""The devices in /dev."""

import contextlib
import errno
import fcntl
import functools
import os
import stat
import sys

from gpuio.transports import Host, Route, Source
from gpuio.transports.engine import why_no_ring
from gpuio.transports.nvme import _passthrough
from gpuio.transports.nvme._transport import Drive, DriveTransport
from gpuio.transports.nvme._write_lock import claim_block_device
from gpuio.transports.posix.devices import device_at

BLKSSZGET = 0x1268
COMMAND_BYTES = 1 << 20


class BlockDeviceTransport(DriveTransport):
    options = selecting_options = ("write",)

    @classmethod
    def accepts(cls, source: Source) -> bool:
        return not source.root and ("write" in source.options or bool(device_at(source.path)))

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._why_no_ring = functools.cache(why_no_ring)

    def check(self, source: Source) -> None:
        super().check(source)
        if source.host not in ("", "localhost") or not source.path.startswith("/dev/"):
            raise ValueError(
                f"{source.text}: a raw device is named as in nvme:///dev/nvme0n1?write=true, "
                "and a file needs no write=true"
            )

    def locate(self, source: Source) -> str:
        return device_at(source.path) or source.path

    def attach(self, source: Source, write: bool, undo: contextlib.ExitStack) -> Drive:
        path = source.path
        try:
            found = os.stat(path)  # before opening what may be some other device
        except NotADirectoryError:
            raise OSError(errno.ENOTDIR, "A file on a device needs no write=true") from None
        is_block = stat.S_ISBLK(found.st_mode)
        twin = None if is_block else _passthrough.twin_of(found)
        if write:
            undo.enter_context(claim_block_device(twin.node() if twin else path))
        flags = (os.O_RDWR if write else os.O_RDONLY) | (os.O_DIRECT if is_block else 0)
        undo.callback(os.close, fd := os.open(path, flags))
        if os.fstat(fd).st_rdev != found.st_rdev:
            raise OSError(errno.ESTALE, "The name has just become another device's")
        if not twin:
            return self._block_drive(fd, found.st_rdev)
        drive = _passthrough.drive(fd, twin, self._why_no_ring(for_commands=True))
        if write:
            undo.callback(twin.forget_cached_pages)
        return drive

    def _block_drive(self, fd: int, number: int) -> Drive:
        engine, reason = self.host.options.engine, self._why_no_ring()
        sector_bytes = int.from_bytes(fcntl.ioctl(fd, BLKSSZGET, bytes(4)), sys.byteorder)
        return Drive(
            nbytes=os.lseek(fd, 0, os.SEEK_END) // sector_bytes * sector_bytes,
            sector_bytes=sector_bytes,
            command_bytes=COMMAND_BYTES,
            identity=number,
            route=Route("nvme", "native", "direct-threads" if reason else "io_uring", reason),
            flush=lambda: os.fsync(fd),
            fd=fd,
            why_staged=None if engine == "native" else "gpuio uses GDS only for files",
        )
