"""Recognizes the names of drives in /dev."""

import os
import re
from pathlib import Path

_USUAL_NAME = re.compile(r"(nvme|ng)\d+n\d+(p\d+)?|loop\d+(p\d+)?")


def is_device_name(name: str, root: Path = Path("/")) -> bool:
    """Whether /dev/NAME is a drive, or would be if it were there."""
    return bool(_USUAL_NAME.fullmatch(name)) or os.path.exists(
        root / "sys/class/block" / name / "dev"
    )


def device_number(folder: Path) -> int:
    """The `st_rdev` of the device that has this folder in /sys."""
    return os.makedev(*map(int, (folder / "dev").read_text().split(":")))


def device_at(path: str) -> str | None:
    """The drive that a path is, or is udev's link to. It asks no file system that can hang."""
    if not path.startswith("/dev/") or path.endswith(("/", "/.")):  # that is its mount's root
        return None
    if os.path.islink(path):
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    folder, name = os.path.split(path := os.path.normpath(path))
    return path if folder == "/dev" and is_device_name(name) else None
