"""DAX devices: CXL or persistent memory that can only be mapped.

The kernel lets a mapping run past the device's end, where a touch raises SIGBUS. And a mapping at
an offset that is not aligned shows the wrong bytes. So a device is only ever mapped whole.
"""

import errno
import os
import stat
from pathlib import Path

from gpuio.transports import Stat
from gpuio.transports.memory._region import Region

DEFAULT_DAX_ALIGNMENT_BYTES = 2 << 20


def stat_of(path: str) -> Stat:
    status = os.stat(path)
    return Stat(_mappable_bytes(status), status.st_mtime_ns, False)


def attach(path: str) -> Region:
    """Map a DAX device."""
    stat_of(path)  # This refuses any other kind of device, whose opening could have effects.
    fd = os.open(path, os.O_RDWR)
    try:
        if not (nbytes := _mappable_bytes(os.fstat(fd))):
            raise OSError(errno.ENXIO, "The DAX device has no memory assigned to it")
        return Region.from_file(fd, nbytes)
    finally:
        os.close(fd)


def _mappable_bytes(status: os.stat_result) -> int:
    """Return the device's size, rounded down to its alignment. Raise if it is no DAX device."""
    folder = Path(f"/sys/dev/char/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}")
    if not stat.S_ISCHR(status.st_mode) or (folder / "subsystem").resolve().name != "dax":
        raise OSError(errno.ENODEV, "Not a DAX device")
    size = int((folder / "size").read_text())
    # Before Linux 5.10, the alignment was an attribute of the device's parent.
    places = (folder / "align", folder / "../dax_region/align", folder / "device/align")
    alignments = (int(place.read_text()) for place in places if place.exists())
    alignment = next(alignments, DEFAULT_DAX_ALIGNMENT_BYTES)
    return size - size % alignment
