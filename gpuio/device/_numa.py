"""NUMA nodes, as sysfs tells of them."""

import os
import re
from pathlib import Path

from gpuio.device import _gpu

SYS = Path("/sys")
_RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def nodes_with_memory() -> list[int]:
    """A kernel without NUMA has just node 0."""
    return numbers_in(_read("devices/system/node/has_memory")) or [0]


def available_bytes(node: int) -> int | None:
    text = _read(f"devices/system/node/node{node}/meminfo")
    sizes = dict(re.findall(r"(\S+): +(\d+) kB", text))
    if not sizes:
        return None
    reserve = int(sizes.get("MemTotal", 0)) // 100  # the kernel keeps up to about this for itself
    return max(sum(int(sizes.get(name, 0)) for name in _RECLAIMABLE) - reserve, 0) << 10


def home_of(gpu: int, threads: int) -> tuple[int, set[int]]:
    """The GPU's node, or -1 if that makes no difference; and the cores for its workers, if any."""
    try:
        node = int(_read(f"bus/pci/devices/{_gpu.bus_id(gpu).lower()}/numa_node") or -1)
    except _gpu.DriverError:
        node = -1
    if node < 0 or len(nodes_with_memory()) < 2:
        return -1, set()
    cores = os.sched_getaffinity(0).intersection(
        numbers_in(_read(f"devices/system/node/node{node}/cpulist"))
    )
    # Crowded onto a few near cores, they would be slower than on many far ones.
    return node, cores if 2 * len(cores) >= threads else set()


def _read(name: str) -> str:
    try:
        return (SYS / name).read_text().strip()
    except OSError:
        return ""


def numbers_in(text: str) -> list[int]:
    """From a list such as "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [number for low, high in spans for number in range(int(low), int(high or low) + 1)]
