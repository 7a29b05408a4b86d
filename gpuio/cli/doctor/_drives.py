"""Examines the raw NVMe namespaces, and whether passthrough and SPDK can reach them."""

import os
from collections.abc import Iterator

import gpuio
from gpuio.cli import _output
from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import Facts, Findings
from gpuio.transports.engine import why_no_ring
from gpuio.transports.nvme.spdk import free_huge_bytes, is_spdk_built, load_spdk


def probe() -> Iterator[Facts]:
    """Try io_uring commands, and load SPDK. Starting SPDK would take memory and devices."""
    yield {"why_no_commands": why_no_ring(for_commands=True)}
    if is_spdk_built():
        try:
            yield {"spdk": load_spdk()}
        except gpuio.UnavailableError as error:
            yield {"failure": str(error)}


def examine(findings: Findings) -> None:
    result = findings.results.get("drives", {})
    nodes, generic = _sysfs.glob("dev", "nvme*n*"), _sysfs.glob("dev", "ng*n*")
    namespaces = [node for node in nodes if "p" not in node.name]
    readable = [node.name for node in (*namespaces, *generic) if os.access(node, os.R_OK)]
    spdk, no_commands = result.get("spdk"), result.get("why_no_commands")
    huge_bytes = free_huge_bytes(_sysfs.SYSTEM_ROOT)
    findings.facts["nvme"] = {
        "namespaces": [node.name for node in namespaces],
        "passthrough": [node.name for node in generic],
        "readable": readable,
        "why_no_io_uring_commands": no_commands,
        "spdk": spdk,
        "free_huge_page_bytes": huge_bytes,
    }
    count = f"{len(namespaces) or 'no'} namespace{'s' * (len(namespaces) > 1)}"
    mechanism = "ioctl" if no_commands else "io_uring"
    findings.add_row(
        "Raw NVMe",
        f"{count}, closed to this user" if namespaces and not readable else count,
        f"passthrough by {mechanism}" if generic else "no passthrough",
        f"{spdk}, with {_output.format_size(huge_bytes)} of huge pages" if spdk else "no SPDK",
    )
    if "failure" in result and is_spdk_built():
        fix = "put SPDK's lib in LD_LIBRARY_PATH, or install gpuio again"
        findings.add_problem("spdk", f"SPDK does not work: {result['failure']}", fix)
