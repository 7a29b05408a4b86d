"""Examines the file system that the source is on, and the drives under it."""

import os
import re
from pathlib import Path

from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import Facts, Findings
from gpuio.transports.engine import _engine
from gpuio.transports.posix import Mount, MountTable

MAX_BLOCK_LAYERS = 8


def examine(findings: Findings) -> None:
    result = findings.results["storage"]
    mount = MountTable(_sysfs.SYSTEM_ROOT).mount_of(result["path"]) if "path" in result else None
    drives = _drives_under(mount) if mount else []
    direct_errno, ring_errno = result.get("direct_errno"), _engine.ring_errno()
    findings.facts["storage"] = {
        "path": result.get("path"),
        "mount": mount and mount.point,
        "file_system": mount and mount.fs_type,
        "device": mount and mount.source,
        "options": list(mount.options) if mount else [],
        "drives": drives,
        "o_direct": None if direct_errno is None else not direct_errno,
        "io_uring": not ring_errno,
    }
    findings.add_row(
        "Storage",
        mount and f"{mount.fs_type} on {mount.source}, at {mount.point}",
        None if direct_errno is None else f"O_DIRECT {'is refused' if direct_errno else 'works'}",
        f"io_uring {'is refused' if ring_errno else 'works'}",
    )
    if direct_errno:
        findings.add_problem(
            "o_direct",
            f"This file system refuses O_DIRECT ({os.strerror(direct_errno)})",
            "keep the data on one that takes it, such as ext4 or XFS",
        )
    if ring_errno:
        findings.add_problem(
            "io_uring", f"io_uring is refused ({os.strerror(ring_errno)})", _fix_for_io_uring()
        )
    if findings.gpu:
        _compare_sockets(findings, findings.gpu, drives)


def _fix_for_io_uring() -> str:
    if _sysfs.read_number("proc/sys/kernel/io_uring_disabled"):
        return "sudo sysctl kernel.io_uring_disabled=0"
    if re.search(r"^Seccomp:\s*2", _sysfs.read_text("proc/self/status"), re.MULTILINE):
        return "allow io_uring_setup and io_uring_enter in the container's seccomp profile"
    return "use a kernel that has io_uring, and raise a tiny ulimit -l"


def _compare_sockets(findings: Findings, gpu: Facts, drives: list[Facts]) -> None:
    located = [drive for drive in drives if drive["socket"] is not None]
    if gpu["socket"] is None or not located:
        findings.add_row("Sockets", "it is not known where the GPU and the drive are")
        return
    far = [drive for drive in located if drive["socket"] != gpu["socket"]]
    findings.facts["storage"]["same_socket"] = not far
    if not far:
        findings.add_row(
            "Sockets", f"{gpu['device']} and the drive are both on socket {gpu['socket']}"
        )
        return
    names = ", ".join(drive["name"] for drive in far)
    where = (
        f"{gpu['device']} is on socket {gpu['socket']}, and {names} on socket {far[0]['socket']}"
    )
    findings.add_row("Sockets", where)
    sockets = {drive["socket"] for drive in located}
    near = [
        other["device"]
        for other in findings.facts["gpu"]["devices"]
        if {other["socket"]} == sockets
    ]
    fix = f"keep its data on drives of socket {gpu['socket']}"
    findings.add_problem(
        "sockets",
        f"Bytes from {names} cross between sockets to reach {gpu['device']}",
        f"use {' or '.join(near)} for this data, or {fix}" if near else fix,
    )


def _drives_under(mount: Mount) -> list[Facts]:
    top = _sysfs.rooted(f"sys/dev/block/{mount.major_minor}")
    # Btrfs reports a device number that no block device has, so go by the name.
    if not _sysfs.exists(top) and mount.source.startswith("/dev/"):
        top = _sysfs.rooted("sys/class/block") / _sysfs.realpath(mount.source.lstrip("/")).name
    drives = dict.fromkeys(_physical_drives(top, MAX_BLOCK_LAYERS)) if _sysfs.exists(top) else {}
    return list(map(_describe_drive, drives))


def _physical_drives(device: Path, layers: int) -> list[Path]:
    """Return the drives under a block device, through partitions, RAID and the device mapper."""
    device = _sysfs.realpath(device)
    if _sysfs.exists(device / "partition"):
        device = device.parent
    below = _sysfs.glob(device / "slaves") if layers else []
    return [drive for part in below for drive in _physical_drives(part, layers - 1)] or [device]


def _describe_drive(drive: Path) -> Facts:
    # With multipathing, a namespace lies under a subsystem, beside links to its controllers.
    siblings = _sysfs.glob(drive.parent, "nvme*")
    controllers = [path for path in siblings if re.fullmatch(r"nvme\d+", path.name)]
    node = _sysfs.numa_node_of(controllers[0] if controllers else drive)
    return {"name": drive.name, "numa_node": node, "socket": _sysfs.socket_of(node)}
