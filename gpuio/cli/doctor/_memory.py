"""Examines the limits on locked and shared memory, NUMA nodes without CPUs, and DAX devices."""

import os
import re
from pathlib import Path

from gpuio.cli._output import format_size
from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import Facts, Findings
from gpuio.device.numa import parse_list
from gpuio.transports.engine._pools import USUAL_MEMLOCK_BYTES

DOCKER_SHM_BYTES = 64 << 20
RDMA_MEMLOCK_BYTES = 1 << 30
NUMA_NODES = "sys/devices/system/node"


def examine(findings: Findings) -> None:
    limits = findings.facts["limits"] = {"memlock_bytes": _memlock_bytes(), **_shm_facts()}
    memlock, shm = limits["memlock_bytes"], limits["shm_bytes"]
    findings.add_row(
        "Limits",
        f"memlock {'unlimited' if memlock is None else format_size(memlock)}",
        f"/dev/shm {format_size(shm)}, {format_size(limits['shm_free_bytes'])} free"
        if shm
        else None,
    )
    has_rdma = any(port["is_up"] for port in findings.facts["rdma"]["ports"])
    needed_by, needed = (
        ("RDMA", RDMA_MEMLOCK_BYTES) if has_rdma else ("io_uring", USUAL_MEMLOCK_BYTES)
    )
    if memlock is not None and memlock < needed:
        findings.add_problem(
            "memlock",
            f"The memlock limit of {format_size(memlock)} is too low for {needed_by}",
            "ulimit -l unlimited; in Docker, --ulimit memlock=-1",
        )
    if shm and shm <= DOCKER_SHM_BYTES:
        findings.add_problem(
            "shm",
            f"All mem:// regions together are limited to {format_size(shm)}",
            "in Docker, raise --shm-size; else sudo mount -o remount,size=50% /dev/shm",
        )
    _examine_nodes_and_dax(findings)


def _memlock_bytes() -> int | None:
    found = re.search(r"Max locked memory +(\d+)", _sysfs.read_text("proc/self/limits"))
    return int(found[1]) if found else None


def _shm_facts() -> Facts:
    try:
        disk = os.statvfs(_sysfs.rooted("dev/shm"))
    except OSError:
        return {"shm_bytes": None, "shm_free_bytes": None}
    return {
        "shm_bytes": disk.f_blocks * disk.f_frsize,
        "shm_free_bytes": disk.f_bavail * disk.f_frsize,
    }


def _examine_nodes_and_dax(findings: Findings) -> None:
    nodes = parse_list(_sysfs.read_text(f"{NUMA_NODES}/has_memory")) or [0]
    with_cpus = parse_list(_sysfs.read_text(f"{NUMA_NODES}/has_cpu")) or nodes
    without_cpus = [node for node in nodes if node not in with_cpus]
    devices = list(map(_describe_dax, _sysfs.glob("sys/bus/dax/devices")))
    findings.facts["memory"] = {"nodes": nodes, "nodes_without_cpus": without_cpus, "dax": devices}
    names = [
        f"{dax['name']} ({format_size(dax['bytes'])}{', used as RAM' * dax['is_ram']})"
        for dax in devices
    ]
    findings.add_row(
        "Memory",
        f"{len(nodes)} NUMA node{'s' * (len(nodes) > 1)}",
        f"no CPUs on node {', '.join(map(str, without_cpus))}" if without_cpus else None,
        "all have CPUs" if len(nodes) > 1 and not without_cpus else None,
        f"DAX {', '.join(names)}" if names else "no DAX device",
    )
    mappable = [dax for dax in devices if dax["bytes"] and not dax["is_ram"]]
    if forbidden := [dax["name"] for dax in mappable if not dax["can_open"]]:
        findings.add_problem(
            "dax",
            f"This user cannot open /dev/{', /dev/'.join(forbidden)}",
            "give the user's group access by a udev rule; in a container, pass it --device",
        )


def _describe_dax(dax: Path) -> Facts:
    return {
        "name": dax.name,
        "bytes": _sysfs.read_number(dax / "size") or 0,
        "numa_node": _sysfs.read_number(dax / "target_node"),
        "is_ram": _sysfs.realpath(dax / "driver").name == "kmem",
        "can_open": os.access(_sysfs.rooted("dev") / dax.name, os.R_OK | os.W_OK),
    }
