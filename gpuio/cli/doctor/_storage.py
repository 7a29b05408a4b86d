"""The file system that the source is on, and the drives under that."""

import os
import re
from pathlib import Path

from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import Chart, Facts
from gpuio.transports.engine import _engine
from gpuio.transports.posix.mounts import Mount, Mounts

MAX_LAYERS = 8


def examine(chart: Chart) -> None:
    outcome = chart.outcomes["storage"]
    mount = Mounts(_sysfs.ROOT).holding(outcome["path"]) if "path" in outcome else None
    drives = _drives_under(mount) if mount else []
    direct, ring = outcome.get("direct_errno"), _engine.ring_errno()
    chart.facts["storage"] = {
        "path": outcome.get("path"),
        "mount": mount and mount.point,
        "file_system": mount and mount.kind,
        "device": mount and mount.source,
        "options": list(mount.options) if mount else [],
        "drives": drives,
        "o_direct": None if direct is None else not direct,
        "io_uring": not ring,
    }
    chart.say(
        "Storage",
        mount and f"{mount.kind} on {mount.source}, at {mount.point}",
        None if direct is None else f"O_DIRECT {'is refused' if direct else 'works'}",
        f"io_uring {'is refused' if ring else 'works'}",
    )
    if direct:
        chart.warn(
            "o_direct",
            f"This file system refuses O_DIRECT ({os.strerror(direct)})",
            "keep the data on one that takes it, such as ext4 or XFS",
        )
    if ring:
        chart.warn("io_uring", f"io_uring is refused ({os.strerror(ring)})", _fix_for_io_uring())
    if chart.gpu:
        _compare_sockets(chart, chart.gpu, drives)


def _fix_for_io_uring() -> str:
    if _sysfs.number("proc/sys/kernel/io_uring_disabled"):
        return "sudo sysctl kernel.io_uring_disabled=0"
    if re.search(r"^Seccomp:\s*2", _sysfs.text("proc/self/status"), re.MULTILINE):
        return "allow io_uring_setup and io_uring_enter in the container's seccomp profile"
    return "use a kernel that has io_uring, and raise a tiny ulimit -l"


def _compare_sockets(chart: Chart, gpu: Facts, drives: list[Facts]) -> None:
    placed = [drive for drive in drives if drive["socket"] is not None]
    if gpu["socket"] is None or not placed:
        chart.say("Sockets", "it is not known where the GPU and the drive are")
        return
    far = [drive for drive in placed if drive["socket"] != gpu["socket"]]
    chart.facts["storage"]["same_socket"] = not far
    if not far:
        chart.say("Sockets", f"{gpu['device']} and the drive are both on socket {gpu['socket']}")
        return
    names = ", ".join(drive["name"] for drive in far)
    where = (
        f"{gpu['device']} is on socket {gpu['socket']}, and {names} on socket {far[0]['socket']}"
    )
    chart.say("Sockets", where)
    sockets = {drive["socket"] for drive in placed}
    near = [
        other["device"] for other in chart.facts["gpu"]["devices"] if {other["socket"]} == sockets
    ]
    fix = f"keep its data on drives of socket {gpu['socket']}"
    chart.warn(
        "sockets",
        f"Bytes from {names} cross between sockets to reach {gpu['device']}",
        f"use {' or '.join(near)} for this data, or {fix}" if near else fix,
    )


def _drives_under(mount: Mount) -> list[Facts]:
    top = _sysfs.at(f"sys/dev/block/{mount.number}")
    if not _sysfs.exists(top) and mount.source.startswith("/dev/"):  # Btrfs makes up a number
        top = _sysfs.at("sys/class/block") / _sysfs.real(mount.source.lstrip("/")).name
    drives = dict.fromkeys(_lowest(top, MAX_LAYERS)) if _sysfs.exists(top) else {}
    return list(map(_describe, drives))


def _lowest(device: Path, layers: int) -> list[Path]:
    """Through partitions, RAID and the device mapper."""
    device = _sysfs.real(device)
    if _sysfs.exists(device / "partition"):
        device = device.parent
    below = _sysfs.each(device / "slaves") if layers else []
    return [drive for part in below for drive in _lowest(part, layers - 1)] or [device]


def _describe(drive: Path) -> Facts:
    # With multipathing, a namespace lies under a subsystem, beside links to its controllers.
    siblings = _sysfs.each(drive.parent, "nvme*")
    controllers = [path for path in siblings if re.fullmatch(r"nvme\d+", path.name)]
    node = _sysfs.node_of(controllers[0] if controllers else drive)
    return {"name": drive.name, "numa_node": node, "socket": _sysfs.socket_of(node)}
