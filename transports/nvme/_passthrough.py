"""Opens a namespace's character device, such as /dev/ng0n1, which takes NVMe commands."""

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
from gpuio.transports.nvme._drive import Drive
from gpuio.transports.posix import device_number

NVME_IOCTL_ID, NVME_IOCTL_ADMIN_CMD, NVME_IOCTL_IO_CMD = 0x4E40, 0xC0484E41, 0xC0484E43
FLUSH_OPCODE, IDENTIFY_OPCODE = 0, 6
MAX_PASSTHROUGH_COMMAND_BYTES = 1 << 20
PASSTHRU_CMD = struct.Struct("=B3xI16xQ4xI32x")
"""The fields opcode, nsid, addr and data_len of the kernel's `struct nvme_passthru_cmd`."""


class BlockSibling(NamedTuple):
    """The block device of the same namespace. Only it shows the limits, and who uses the drive."""

    sysfs_folder: Path

    @property
    def number(self) -> int:
        return device_number(self.sysfs_folder)

    def device_path(self) -> str:
        path = f"/dev/{self.sysfs_folder.name}"
        if not Path(path).is_block_device() or os.stat(path).st_rdev != self.number:
            raise OSError(errno.ENODEV, f"A write needs {path} too, to tell whether it is in use")
        return path

    def command_bytes(self) -> int:
        """Return the most that one command may move.

        The kernel does not split a passthrough command, and each page may take up one segment.
        """
        max_kib, max_segments = (
            int((self.sysfs_folder / "queue" / name).read_text())
            for name in ("max_hw_sectors_kb", "max_segments")
        )
        max_bytes = min(max_kib << 10, MAX_PASSTHROUGH_COMMAND_BYTES)
        return max(min(max_bytes // mmap.PAGESIZE, max_segments - 1), 1) * mmap.PAGESIZE

    def drop_cached_pages(self) -> None:
        """Drop the block device's page cache, which passthrough writes have left stale."""
        with open(self.device_path(), "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def block_sibling_of(status: os.stat_result) -> BlockSibling:
    """Return the sibling of a namespace's character device. Raise for any other file."""
    folder = Path(f"/sys/dev/char/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}").resolve()
    if not stat.S_ISCHR(status.st_mode) or not re.fullmatch(r"ng\d+n\d+", folder.name):
        raise OSError(errno.ENOTBLK, "Neither a block device nor an NVMe namespace")
    sibling_folder = folder.with_name(folder.name.replace("ng", "nvme"))
    if not (sibling_folder / "dev").exists():
        raise OSError(errno.ENOTSUP, "The kernel finds no sectors in this namespace")
    return BlockSibling(sibling_folder)


def describe(fd: int, sibling: BlockSibling, why_no_ring: str | None) -> Drive:
    """Describe an open character device, by the NVMe command Identify Namespace."""
    nsid = fcntl.ioctl(fd, NVME_IOCTL_ID)
    answer = ctypes.create_string_buffer(4096)
    _run_command(fd, NVME_IOCTL_ADMIN_CMD, IDENTIFY_OPCODE, nsid, answer)
    # The specification calls these fields NSZE and FLBAS. Bits 0 to 3, 5 and 6 of FLBAS are an
    # index into the table of sector formats, which starts at byte 128.
    sectors, flbas = struct.unpack_from("<Q18xB", answer)
    format_index = flbas & 0x0F | flbas >> 1 & 0x30
    metadata_bytes, sector_shift = struct.unpack_from("<HB", answer, 128 + 4 * format_index)
    if metadata_bytes:
        why = f"Its sectors carry metadata, which only /dev/{sibling.sysfs_folder.name} provides"
        raise OSError(errno.ENOTSUP, why)
    path = "passthrough-threads" if why_no_ring else "passthrough"
    return Drive(
        nbytes=sectors << sector_shift,
        sector_bytes=1 << sector_shift,
        command_bytes=sibling.command_bytes(),
        identity=sibling.number,
        route=Route("nvme", "native", path, why_no_ring),
        flush=lambda: _run_command(fd, NVME_IOCTL_IO_CMD, FLUSH_OPCODE, nsid),
        fd=fd,
        nsid=nsid,
    )


def _run_command(
    fd: int, ioctl: int, opcode: int, nsid: int, data: ctypes.Array[ctypes.c_char] | None = None
) -> None:
    address, nbytes = (ctypes.addressof(data), len(data)) if data else (0, 0)
    command = bytearray(PASSTHRU_CMD.pack(opcode, nsid, address, nbytes))
    try:
        status = fcntl.ioctl(fd, ioctl, command)
    except PermissionError as error:
        raise OSError(error.errno, "Before Linux 6.2, NVMe commands need CAP_SYS_ADMIN") from None
    if status:
        raise OSError(errno.EIO, f"The controller answered with the NVMe status {status:#x}")
