"""Examines AMD's GPUs and the HIP runtime."""

import os
from collections.abc import Iterator

from gpuio._base.errors import UnavailableError
from gpuio.cli import _device
from gpuio.cli.doctor import _gpus, _sysfs
from gpuio.cli.doctor._findings import Facts, Findings, why_unusable
from gpuio.device import AMD, count_gpus, driver_errors, driver_version, has_hip
from gpuio.transports.local import NOT_FOR_AMD

# The classes are display controllers and processing accelerators.
AMD_PCI_VENDOR, AMD_PCI_CLASSES = "0x1002", ("0x03", "0x12")
VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def probe(device: str | None) -> Iterator[Facts]:
    try:
        gpus = range(AMD, AMD + count_gpus(AMD))
        with driver_errors():
            major, minor = divmod(driver_version(AMD) // 100_000, 100)
            yield {"hip": f"{major}.{minor}", "devices": list(map(_gpus.describe, gpus))}
        may_be_amd = not device or device.startswith("rocm")
        if may_be_amd and (gpu := _device.choose_device(device)[0]) >= AMD:
            yield from _gpus.probe_memory(gpu)
    except UnavailableError as error:
        yield {"missing": str(error), "has_runtime": has_hip()}
    except OSError as error:
        yield {"failure": error.strerror}


def examine(findings: Findings) -> None:
    result = findings.results.get("rocm", {})
    devices, why_not = _gpus.devices_of(result), why_unusable(result)
    findings.facts["rocm"] = {
        "devices": devices,
        "hip": result.get("hip"),
        "tried": result.get("tried"),
        "why_unusable": why_not,
    }
    if devices:
        found = _gpus.format_models(devices)
        findings.add_row(
            "ROCm", found, f"HIP {result['hip']}", "gpuio has not yet run on AMD hardware"
        )
        _gpus.check_links(findings, devices)
    elif why_not:
        is_absent = "missing" in result and not result["has_runtime"]
        findings.add_row("ROCm", "no HIP runtime (libamdhip64.so)" if is_absent else why_not)

    has_card = devices or "tried" in result or _gpus.has_card(AMD_PCI_VENDOR, AMD_PCI_CLASSES)
    if "failure" in result and has_card:
        fix = "see what rocminfo says, and dmesg for amdgpu's errors"
        findings.add_problem("rocm", f"The AMD GPU does not work: {result['failure']}", fix)
    elif why_not and not (devices or findings.gpu) and has_card:
        findings.add_problem(
            "rocm", f"There is an AMD card, but {why_not}", _fix_for_missing(result)
        )
    routes = findings.results["storage"].get("routes", [])
    if any(NOT_FOR_AMD in (route["reason"] or "") for route in routes):
        fix = "none: nvme:// still reads past the page cache, through pinned staging"
        findings.add_problem("gds", "No GDS: it is for NVIDIA's GPUs alone", fix)


def _fix_for_missing(result: Facts) -> str:
    if not _sysfs.exists("sys/module/amdgpu"):
        return "install the amdgpu driver, or load it: sudo modprobe amdgpu"
    if not _sysfs.exists("dev/kfd"):
        return "start the container with --device /dev/kfd --device /dev/dri"
    if not os.access(_sysfs.rooted("dev/kfd"), os.R_OK | os.W_OK):
        return "join the groups render and video, and log in again"
    if not result["has_runtime"]:
        return "install ROCm, and set ROCM_PATH if it is not in /opt/rocm"
    if variable := next((name for name in VISIBILITY_VARIABLES if name in os.environ), None):
        return f"unset {variable}, or name a GPU in it"
    return "see what rocminfo says, and whether this ROCm supports the card"
