"""Recognizes the names of drives in /dev."""

import os
import re
from pathlib import Path

_USUAL_DEVICE_NAME = re.compile(r"(nvme|ng)\d+n\d+(p\d+)?|loop\d+(p\d+)?")


def is_device_name(name: str, root: Path = Path("/")) -> bool:
    """Return whether /dev/NAME is a drive, or would be one if it existed."""
    return bool(_USUAL_DEVICE_NAME.fullmatch(name)) or os.path.exists(
        root / "sys/class/block" / name / "dev"
    )


def device_number(sysfs_folder: Path) -> int:
    """Return the `st_rdev` of the device that has this folder in /sys."""
    return os.makedev(*map(int, (sysfs_folder / "dev").read_text().split(":")))


def device_at(path: str) -> str | None:
    """Return the drive that a path names, directly or by one of udev's links, or else None.

    This looks only at /dev and /sys, so it cannot hang.
    """
    # With a slash after it, a drive's name stands for the root of the file system on the drive.
    if not path.startswith("/dev/") or path.endswith(("/", "/.")):
        return None
    if os.path.islink(path):
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    folder, name = os.path.split(path := os.path.normpath(path))
    return path if folder == "/dev" and is_device_name(name) else None
