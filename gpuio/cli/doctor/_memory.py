"""The limits on locked and shared memory, and memory that is no CPU's own."""

import os
import re
from pathlib import Path

from gpuio.cli._output import size_text
from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import Chart, Facts
from gpuio.device._numa import numbers_in
from gpuio.transports.engine._pools import USUAL_MEMLOCK_BYTES

DOCKER_SHM_BYTES = 64 << 20
RDMA_MEMLOCK_BYTES = 1 << 30
NODES = "sys/devices/system/node"


def examine(chart: Chart) -> None:
    limits = chart.facts["limits"] = {"memlock_bytes": _memlock_bytes(), **_shm()}
    memlock, shm = limits["memlock_bytes"], limits["shm_bytes"]
    chart.say(
        "Limits",
        f"memlock {'unlimited' if memlock is None else size_text(memlock)}",
        f"/dev/shm {size_text(shm)}, {size_text(limits['shm_free_bytes'])} free" if shm else None,
    )
    has_rdma = any(port["is_up"] for port in chart.facts["rdma"]["ports"])
    user, needed = ("RDMA", RDMA_MEMLOCK_BYTES) if has_rdma else ("io_uring", USUAL_MEMLOCK_BYTES)
    if memlock is not None and memlock < needed:
        chart.warn(
            "memlock",
            f"The memlock limit of {size_text(memlock)} is too low for {user}",
            "ulimit -l unlimited; in Docker, --ulimit memlock=-1",
        )
    if shm and shm <= DOCKER_SHM_BYTES:
        chart.warn(
            "shm",
            f"All mem:// regions together are limited to {size_text(shm)}",
            "in Docker, raise --shm-size; else sudo mount -o remount,size=50% /dev/shm",
        )
    _examine_far_memory(chart)


def _memlock_bytes() -> int | None:
    found = re.search(r"Max locked memory +(\d+)", _sysfs.text("proc/self/limits"))
    return int(found[1]) if found else None


def _shm() -> Facts:
    try:
        disk = os.statvfs(_sysfs.at("dev/shm"))
    except OSError:
        return {"shm_bytes": None, "shm_free_bytes": None}
    return {
        "shm_bytes": disk.f_blocks * disk.f_frsize,
        "shm_free_bytes": disk.f_bavail * disk.f_frsize,
    }


def _examine_far_memory(chart: Chart) -> None:
    nodes = numbers_in(_sysfs.text(f"{NODES}/has_memory")) or [0]
    with_cpus = numbers_in(_sysfs.text(f"{NODES}/has_cpu")) or nodes
    far = [node for node in nodes if node not in with_cpus]
    devices = list(map(_describe, _sysfs.each("sys/bus/dax/devices")))
    chart.facts["memory"] = {"nodes": nodes, "nodes_without_cpus": far, "dax": devices}
    names = [
        f"{dax['name']} ({size_text(dax['bytes'])}{', used as RAM' * dax['is_ram']})"
        for dax in devices
    ]
    chart.say(
        "Memory",
        f"{len(nodes)} NUMA node{'s' * (len(nodes) > 1)}",
        f"no CPUs on node {', '.join(map(str, far))}" if far else None,
        "all have CPUs" if len(nodes) > 1 and not far else None,
        f"DAX {', '.join(names)}" if names else "no DAX device",
    )
    mappable = [dax for dax in devices if dax["bytes"] and not dax["is_ram"]]
    if shut := [dax["name"] for dax in mappable if not dax["can_open"]]:
        chart.warn(
            "dax",
            f"This user cannot open /dev/{', /dev/'.join(shut)}",
            "give the user's group access by a udev rule; in a container, pass it --device",
        )


def _describe(dax: Path) -> Facts:
    return {
        "name": dax.name,
        "bytes": _sysfs.number(dax / "size") or 0,
        "numa_node": _sysfs.number(dax / "target_node"),
        "is_ram": _sysfs.real(dax / "driver").name == "kmem",
        "can_open": os.access(_sysfs.at("dev") / dax.name, os.R_OK | os.W_OK),
    }
