"""DAX devices: CXL or persistent memory that can only be mapped.

The kernel lets a mapping run past the device's end, and then raises SIGBUS; and one at an offset
that is not aligned shows other bytes. So we map a device whole, once, and never in part.
"""

import errno
import os
import stat
from pathlib import Path

from gpuio.device import Pages
from gpuio.transports import Stat
from gpuio.transports.memory._region import Region


def stat_of(path: str) -> Stat:
    found = os.stat(path)
    return Stat(_size_of(found), found.st_mtime_ns, False)


def attach(path: str) -> Region:
    stat_of(path)  # before opening what may be some other device
    fd = os.open(path, os.O_RDWR)
    try:
        found = os.fstat(fd)
        if not (nbytes := _size_of(found)):
            raise OSError(errno.ENXIO, "The DAX device has no memory assigned to it")
        region = Region.of(Pages(nbytes, fd))
    finally:
        os.close(fd)
    region.file_device, region.inode = found.st_dev, found.st_ino
    return region


def _size_of(found: os.stat_result) -> int:
    """As much as its alignment lets us map."""
    folder = Path(f"/sys/dev/char/{os.major(found.st_rdev)}:{os.minor(found.st_rdev)}")
    if not stat.S_ISCHR(found.st_mode) or (folder / "subsystem").resolve().name != "dax":
        raise OSError(errno.ENODEV, "Not a DAX device")
    size = int((folder / "size").read_text())
    # Before Linux 5.10 the alignment was the region's.
    places = (folder / "align", folder / "../dax_region/align", folder / "device/align")
    alignment = next((int(place.read_text()) for place in places if place.exists()), 2 << 20)
    return size - size % alignment
