"""Reads /sys and /proc. A container or an unprivileged user may see any part of them, or none.

So nothing here raises for a file that is missing or forbidden. Names start at `SYSTEM_ROOT`.
"""

import os
import re
from pathlib import Path

SYSTEM_ROOT = Path("/")
"""The tests point this at a made-up machine."""


def rooted(name: str | Path) -> Path:
    return SYSTEM_ROOT / name


def exists(name: str | Path) -> bool:
    return os.path.exists(rooted(name))


def read_text(name: str | Path) -> str:
    try:
        return rooted(name).read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(name: str | Path) -> int | None:
    """Return the number that the file starts with, or None if there is none or it is negative."""
    found = re.match(r"\d+", read_text(name))
    return int(found[0]) if found else None


def glob(folder: str | Path, pattern: str = "*") -> list[Path]:
    """Return the paths in a folder that match, in natural order: nvme2 comes before nvme10."""
    try:
        paths = list(rooted(folder).glob(pattern))
    except OSError:
        return []
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(9), str(path)))


def realpath(name: str | Path) -> Path:
    return Path(os.path.realpath(rooted(name)))


def numa_node_of(device: Path) -> int | None:
    """Return the NUMA node of a device, or of its nearest ancestor that has one."""
    device = realpath(device)
    nodes = (read_number(folder / "numa_node") for folder in (device, *device.parents))
    return next((node for node in nodes if node is not None), None)


def socket_of(node: int | None) -> int | None:
    """Return the CPU socket of a NUMA node. One socket may be split into several nodes."""
    if node is None or (core := read_number(f"sys/devices/system/node/node{node}/cpulist")) is None:
        return None
    return read_number(f"sys/devices/system/cpu/cpu{core}/topology/physical_package_id")
