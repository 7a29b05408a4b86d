"""/dev/ng0n1, a namespace's character device, which takes NVMe commands."""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import stat
import struct
from pathlib import Path
from typing import NamedTuple

from gpuio.transports import Route
from gpuio.transports.nvme._transport import Drive
from gpuio.transports.posix.devices import device_number

NVME_IOCTL_ID, NVME_IOCTL_ADMIN_CMD, NVME_IOCTL_IO_CMD = 0x4E40, 0xC0484E41, 0xC0484E43
FLUSH, IDENTIFY = 0, 6
MAX_COMMAND_BYTES = 1 << 20
PASSTHRU_CMD = struct.Struct("=B3xI16xQ4xI32x")  # its opcode, nsid, addr and data_len


class Twin(NamedTuple):
    """The block device of the same namespace, which knows its limits and its users."""

    folder: Path

    @property
    def number(self) -> int:
        return device_number(self.folder)

    def node(self) -> str:
        path = f"/dev/{self.folder.name}"
        if not Path(path).is_block_device() or os.stat(path).st_rdev != self.number:
            raise OSError(errno.ENODEV, f"A write needs {path} too, to tell whether it is in use")
        return path

    def command_bytes(self) -> int:
        """The kernel splits no command, and each page may be a segment."""
        kib, segments = (
            int((self.folder / "queue" / name).read_text())
            for name in ("max_hw_sectors_kb", "max_segments")
        )
        pages = min(min(kib << 10, MAX_COMMAND_BYTES) // mmap.PAGESIZE, segments - 1)
        return max(pages, 1) * mmap.PAGESIZE

    def forget_cached_pages(self) -> None:
        """Commands go past them, so its buffered readers would see old bytes."""
        with open(self.node(), "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def twin_of(found: os.stat_result) -> Twin:
    folder = Path(f"/sys/dev/char/{os.major(found.st_rdev)}:{os.minor(found.st_rdev)}").resolve()
    if not stat.S_ISCHR(found.st_mode) or not re.fullmatch(r"ng\d+n\d+", folder.name):
        raise OSError(errno.ENOTBLK, "Neither a block device nor an NVMe namespace")
    twin = folder.with_name(folder.name.replace("ng", "nvme"))
    if not (twin / "dev").exists():
        raise OSError(errno.ENOTSUP, "The kernel finds no sectors in this namespace")
    return Twin(twin)


def drive(fd: int, twin: Twin, why_no_ring: str | None) -> Drive:
    nsid = fcntl.ioctl(fd, NVME_IOCTL_ID)
    identified = ctypes.create_string_buffer(4096)
    _command(fd, NVME_IOCTL_ADMIN_CMD, IDENTIFY, nsid, identified)
    sectors, chosen = struct.unpack_from("<Q18xB", identified)
    its_format = chosen & 0x0F | chosen >> 1 & 0x30
    metadata_bytes, shift = struct.unpack_from("<HB", identified, 128 + 4 * its_format)
    if metadata_bytes:
        why = f"Its sectors carry metadata, which only /dev/{twin.folder.name} provides"
        raise OSError(errno.ENOTSUP, why)
    path = "passthrough-threads" if why_no_ring else "passthrough"
    return Drive(
        nbytes=sectors << shift,
        sector_bytes=1 << shift,
        command_bytes=twin.command_bytes(),
        identity=twin.number,
        route=Route("nvme", "native", path, why_no_ring),
        flush=lambda: _command(fd, NVME_IOCTL_IO_CMD, FLUSH, nsid),
        fd=fd,
        nsid=nsid,
    )


def _command(
    fd: int, request: int, opcode: int, nsid: int, data: ctypes.Array[ctypes.c_char] | None = None
) -> None:
    address, nbytes = (ctypes.addressof(data), len(data)) if data else (0, 0)
    command = bytearray(PASSTHRU_CMD.pack(opcode, nsid, address, nbytes))
    try:
        status = fcntl.ioctl(fd, request, command)
    except PermissionError as error:
        raise OSError(error.errno, "Before Linux 6.2, NVMe commands need CAP_SYS_ADMIN") from None
    if status:
        raise OSError(errno.EIO, f"The controller answered with the NVMe status {status:#x}")
