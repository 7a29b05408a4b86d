"""Reads the machine's NUMA nodes from sysfs."""

import os
import re
from pathlib import Path

from gpuio.device import _gpu

SYSFS = Path("/sys")
_RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def nodes_with_memory() -> list[int]:
    """Return the nodes that have memory. A kernel without NUMA has only node 0."""
    return parse_list(_read("devices/system/node/has_memory")) or [0]


def available_bytes(node: int) -> int | None:
    """Return how much of a node's memory is free or reclaimable, or None if that is unknown."""
    text = _read(f"devices/system/node/node{node}/meminfo")
    sizes = dict(re.findall(r"(\S+): +(\d+) kB", text))
    if not sizes:
        return None
    reserve = int(sizes.get("MemTotal", 0)) // 100  # The kernel keeps about this much for itself.
    return max(sum(int(sizes.get(name, 0)) for name in _RECLAIMABLE) - reserve, 0) << 10


def affinity_of(gpu: int, threads: int) -> tuple[int, set[int]]:
    """Return a GPU's node, and the cores on which its `threads` workers should run.

    The node is -1 if it is unknown or makes no difference. An empty set means any cores.
    """
    try:
        node = int(_read(f"bus/pci/devices/{_gpu.pci_bus_id(gpu).lower()}/numa_node") or -1)
    except _gpu.DriverError:
        node = -1
    if node < 0 or len(nodes_with_memory()) < 2:
        return -1, set()
    cores = os.sched_getaffinity(0).intersection(
        parse_list(_read(f"devices/system/node/node{node}/cpulist"))
    )
    # Workers that share a few near cores would be slower than on many far ones.
    return node, cores if 2 * len(cores) >= threads else set()


def _read(name: str) -> str:
    try:
        return (SYSFS / name).read_text().strip()
    except OSError:
        return ""


def parse_list(text: str) -> list[int]:
    """Parse a list in the kernel's format, such as "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [number for low, high in spans for number in range(int(low), int(high or low) + 1)]
