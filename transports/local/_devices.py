"""Which nvme:// sources are no files, and the transports that take them."""

import os
import re
import threading
from pathlib import Path

from gpuio import _late
from gpuio.transports import Host, Source, Transport

_USUAL_NAME = re.compile(r"(nvme|ng)\d+n\d+(p\d+)?|loop\d+(p\d+)?")


class Drivers:
    """Each is imported when it is first asked for."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.Lock()
        self._made: dict[str, Transport] = {}

    def of(self, source: Source) -> Transport | None:
        if source.scheme != "nvme" or source.root:
            return None
        if "driver" in source.options:
            name = "spdk:SpdkTransport"
        elif "write" in source.options or device_at(source.path):
            name = "raw:KernelTransport"
        else:
            return None
        with self._lock:
            if name not in self._made:
                self._made[name] = _late.attribute(f"gpuio.transports.{name}")(self._host)
            return self._made[name]

    def close(self) -> None:
        for transport in self._made.values():
            transport.close()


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
