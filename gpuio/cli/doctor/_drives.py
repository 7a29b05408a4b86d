"""Raw namespaces: the kernel's, by passthrough too, and SPDK's."""

import importlib.util
import os
from collections.abc import Iterator

import gpuio
from gpuio.cli import _output
from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import Chart, Facts
from gpuio.transports.engine import why_no_ring
from gpuio.transports.nvme.spdk import _library


def attempt() -> Iterator[Facts]:
    """SPDK is loaded and not started, which would take memory and devices."""
    yield {"why_no_commands": why_no_ring(for_commands=True)}
    if _has_spdk():
        try:
            yield {"spdk": _library.load()}
        except gpuio.UnavailableError as error:
            yield {"failure": str(error)}


def _has_spdk() -> bool:
    return bool(importlib.util.find_spec("gpuio.transports.nvme.spdk._binding"))


def examine(chart: Chart) -> None:
    outcome = chart.outcomes.get("drives", {})
    nodes, generic = _sysfs.each("dev", "nvme*n*"), _sysfs.each("dev", "ng*n*")
    namespaces = [node for node in nodes if "p" not in node.name]
    readable = [node.name for node in (*namespaces, *generic) if os.access(node, os.R_OK)]
    spdk, no_commands = outcome.get("spdk"), outcome.get("why_no_commands")
    huge_bytes = _library.free_huge_bytes(_sysfs.ROOT)
    chart.facts["nvme"] = {
        "namespaces": [node.name for node in namespaces],
        "passthrough": [node.name for node in generic],
        "readable": readable,
        "why_no_io_uring_commands": no_commands,
        "spdk": spdk,
        "free_huge_page_bytes": huge_bytes,
    }
    count = f"{len(namespaces) or 'no'} namespace{'s' * (len(namespaces) > 1)}"
    by = "ioctl" if no_commands else "io_uring"
    chart.say(
        "Raw NVMe",
        f"{count}, closed to this user" if namespaces and not readable else count,
        f"passthrough by {by}" if generic else "no passthrough",
        f"{spdk}, with {_output.size_text(huge_bytes)} of huge pages" if spdk else "no SPDK",
    )
    if "failure" in outcome and _has_spdk():
        fix = "put SPDK's lib in LD_LIBRARY_PATH, or install gpuio again"
        chart.warn("spdk", f"SPDK does not work: {outcome['failure']}", fix)
