"""The transport of the drives in /dev."""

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
from gpuio.transports.nvme._drive import Drive
from gpuio.transports.nvme._transport import DriveTransport
from gpuio.transports.nvme._write_lock import lock_block_device
from gpuio.transports.posix import device_at

BLKSSZGET = 0x1268  # This ioctl gives the size of a logical sector.
BLOCK_COMMAND_BYTES = 1 << 20


class BlockDeviceTransport(DriveTransport):
    """A whole device with no file system, by `nvme://`.

    | Source | Meaning | Route's path |
    |---|---|---|
    | `nvme:///dev/nvme0n1` | Any block device, partition or link in `/dev/disk` | `io_uring` |
    | `nvme:///dev/ng0n1` | An NVMe namespace, past the block layer | `passthrough` |

    Any offset, size and address works, with host or GPU buffers, and so do handles, arrays and
    kernel views. Where io_uring is refused, the paths are `direct-threads` and
    `passthrough-threads`. Bytes for a GPU go through staging, and never by GDS. A drive has no
    timestamps, so an array caches it only with `check_changes=False`. A server exports no device.

    # Writing to a drive

    A write needs `?write=true` in the source. It is never atomic, and without an offset it starts
    at 0. Handles and arrays write in the mode `"r+"`, since `"w"` and `"w+"` would replace the
    drive. A sector that a write covers only in part is read, changed and written back. No other
    write of the process touches it meanwhile, so concurrent writes to one sector lose nothing.

    [`ctx.save`][gpuio.Context.save] writes in place, at the start of the drive. It refuses a drive
    that holds a checkpoint unless it is given `overwrite=True`, which gives up the old checkpoint
    even if the save fails. To have a checkpoint at all times, save to two partitions in turn.

    A process that has a device open for writing holds it exclusively, so a mount, `mkfs` and
    another gpuio process are refused. A disk and its partition cannot both be open for writing.
    Linux does not keep out a program that opens the device without `O_EXCL`, as `dd` does.

    | Error | Cause |
    |---|---|
    | `EPERM` | The source lacks `?write=true` |
    | `EBUSY` | It, or a partition, is mounted, is swap, is in RAID or LVM, or is held by another |
    | `EEXIST` | `save` found a checkpoint, and has no `overwrite=True`. Nothing is written |
    | `EROFS` | The device is read-only |
    | `EFBIG` | The write would pass the end. Nothing is written |
    | `ENODATA` | A medium error. Only the requests that touch the bad sector fail |
    | `ENOTSUP` | Sectors are not of 512 B to 4 KiB, or carry metadata and this is no block device |
    """

    options = ("write",)

    @classmethod
    def accepts(cls, source: Source) -> bool:
        # Only a server's sources have a root, and a server exports no drive.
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

    def open_drive(self, source: Source, write: bool, cleanup: contextlib.ExitStack) -> Drive:
        # The kind of device is checked first, because opening any other kind could have effects.
        path = source.path
        try:
            status = os.stat(path)
        except NotADirectoryError:
            raise OSError(errno.ENOTDIR, "A file on a device needs no write=true") from None
        is_block = stat.S_ISBLK(status.st_mode)
        sibling = None if is_block else _passthrough.block_sibling_of(status)
        if write:
            cleanup.enter_context(lock_block_device(sibling.device_path() if sibling else path))
        flags = (os.O_RDWR if write else os.O_RDONLY) | (os.O_DIRECT if is_block else 0)
        cleanup.callback(os.close, fd := os.open(path, flags))
        if os.fstat(fd).st_rdev != status.st_rdev:
            raise OSError(errno.ESTALE, "The name has just become another device's")
        if not sibling:
            return self._describe_block_device(fd, status.st_rdev)
        drive = _passthrough.describe(fd, sibling, self._why_no_ring(for_commands=True))
        if write:
            cleanup.callback(sibling.drop_cached_pages)
        return drive

    def _describe_block_device(self, fd: int, device_number: int) -> Drive:
        engine, reason = self.host.options.engine, self._why_no_ring()
        sector_bytes = int.from_bytes(fcntl.ioctl(fd, BLKSSZGET, bytes(4)), sys.byteorder)
        return Drive(
            nbytes=os.lseek(fd, 0, os.SEEK_END) // sector_bytes * sector_bytes,
            sector_bytes=sector_bytes,
            command_bytes=BLOCK_COMMAND_BYTES,
            identity=device_number,
            route=Route("nvme", "native", "direct-threads" if reason else "io_uring", reason),
            flush=lambda: os.fsync(fd),
            fd=fd,
            why_staged=None if engine == "native" else "gpuio uses GDS only for files",
        )
