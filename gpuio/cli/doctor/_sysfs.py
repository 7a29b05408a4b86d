"""/sys and /proc, of which a container or an unprivileged user may see any part, or none."""

import os
import re
from pathlib import Path

ROOT = Path("/")


def at(name: str | Path) -> Path:
    return ROOT / name


def exists(name: str | Path) -> bool:
    return os.path.exists(at(name))


def text(name: str | Path) -> str:
    try:
        return at(name).read_text(errors="replace").strip()
    except OSError:
        return ""


def number(name: str | Path) -> int | None:
    """The one that the file starts with, unless it is negative."""
    found = re.match(r"\d+", text(name))
    return int(found[0]) if found else None


def each(folder: str | Path, pattern: str = "*") -> list[Path]:
    """In natural order."""
    try:
        paths = list(at(folder).glob(pattern))
    except OSError:
        return []
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(9), str(path)))


def real(name: str | Path) -> Path:
    return Path(os.path.realpath(at(name)))


def node_of(device: Path) -> int | None:
    """The NUMA node of a device, or of the nearest above it that has one."""
    device = real(device)
    nodes = (number(folder / "numa_node") for folder in (device, *device.parents))
    return next((node for node in nodes if node is not None), None)


def socket_of(node: int | None) -> int | None:
    """A socket may be split into several nodes."""
    if node is None or (core := number(f"sys/devices/system/node/node{node}/cpulist")) is None:
        return None
    return number(f"sys/devices/system/cpu/cpu{core}/topology/physical_package_id")
