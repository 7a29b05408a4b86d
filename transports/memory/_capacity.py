"""Checks that there is enough memory for a new region, before any of it is allocated.

Allocating until that fails could starve other programs, or wake the OOM killer.
"""

import errno

from gpuio._base import cgroup
from gpuio.device import numa

UNKNOWN_FREE_BYTES = 1 << 56
"""This stands in if the kernel does not say what is free. No address space is larger."""


def check_memory(nbytes: int, node: int | None) -> None:
    """Raise ENOMEM if the NUMA node, or else the machine, or the container has too little free."""
    nodes = numa.nodes_with_memory() if node is None else [node]
    free_by_node = list(map(numa.available_bytes, nodes))
    free_by_limit = {
        "this machine" if node is None else f"NUMA node {node}": (
            UNKNOWN_FREE_BYTES if None in free_by_node else sum(filter(None, free_by_node))
        ),
        "this container's memory limit": cgroup.available_bytes(),
    }
    for limit, free in free_by_limit.items():
        if nbytes > free:
            why = f"It needs {format_mib(nbytes)}, but {limit} has {format_mib(free)} free"
            raise OSError(errno.ENOMEM, why)


def format_mib(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):,.1f} MiB".replace(".0 ", " ")
