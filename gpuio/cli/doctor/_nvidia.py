"""Examines NVIDIA's GPUs and their driver."""

import os
import re
from collections.abc import Iterator

from gpuio._base.errors import UnavailableError
from gpuio.cli import _device
from gpuio.cli.doctor import _gpus, _sysfs
from gpuio.cli.doctor._findings import Facts, Findings, why_unusable
from gpuio.device import (
    AMD,
    HOST,
    can_reach_peer,
    count_gpus,
    driver_errors,
    driver_version,
    format_device,
)

NVIDIA_PCI_VENDOR, NVIDIA_PCI_CLASSES = "0x10de", ("0x03",)  # This class is display controllers.


def probe(device: str | None) -> Iterator[Facts]:
    try:
        gpus = range(count_gpus())
        with driver_errors():
            version = driver_version()
            yield {
                "cuda": f"{version // 1000}.{version % 1000 // 10}",
                "devices": [_describe(gpu, gpus) for gpu in gpus],
            }
        gpu = _device.choose_device(device)[0]
        if HOST < gpu < AMD:
            yield from _gpus.probe_memory(gpu)
    except UnavailableError as error:
        yield {"missing": str(error)}
    except OSError as error:
        yield {"failure": error.strerror}


def examine(findings: Findings) -> None:
    result, banner = findings.results["gpus"], _sysfs.read_text("proc/driver/nvidia/version")
    version = re.search(r"Kernel Module.*? (\d+\.[\d.]+)", banner)
    devices = _gpus.devices_of(result)
    facts = findings.facts["gpu"] = {
        "devices": devices,
        "tried": result.get("tried"),
        "why_unusable": why_unusable(result),
        "driver": version and version[1],
        "open_driver": "Open Kernel Module" in banner,
        "cuda": result.get("cuda"),
    }
    driver = version and f"driver {version[1]}{' (open)' * facts['open_driver']}"
    has_amd_gpu = findings.results.get("rocm", {}).get("devices")
    findings.add_row(
        "GPU",
        _gpus.format_models(devices)
        or ("none of NVIDIA's" if has_amd_gpu else facts["why_unusable"]),
        driver,
        facts["cuda"] and f"CUDA {facts['cuda']}",
    )
    if devices:
        findings.add_row("PCIe", _gpus.format_links(devices), _format_peer_access(devices))
        _gpus.check_links(findings, devices)
    if "failure" in result:
        findings.add_problem(
            "gpu",
            f"The GPU does not work: {result['failure']}",
            "see if nvidia-smi shows it full or in an exclusive mode, and dmesg for Xid errors",
        )
    elif devices and "missing" in result:
        findings.add_problem(
            "gpu", f"--device cannot be met: {result['missing']}", "name a cuda:N instead"
        )
    elif "missing" in result and (fix := _fix_for_missing(result["missing"], bool(banner))):
        findings.add_problem("gpu", f"There is an NVIDIA card, but {result['missing']}", fix)


def _describe(gpu: int, gpus: range) -> Facts:
    peers = [other for other in gpus if other != gpu and can_reach_peer(gpu, other)]
    return {**_gpus.describe(gpu), "peers": list(map(format_device, peers))}


def _format_peer_access(devices: list[Facts]) -> str | None:
    if len(devices) < 2:
        return None
    if all(len(gpu["peers"]) == len(devices) - 1 for gpu in devices):
        return "peer access between all"
    groups = {tuple(sorted([gpu["device"], *gpu["peers"]])) for gpu in devices if gpu["peers"]}
    names = ("+".join(name.removeprefix("cuda:") for name in group) for group in sorted(groups))
    return f"peer access within {', '.join(names)}" if groups else "no peer access"


def _fix_for_missing(why: str, has_module: bool) -> str | None:
    """Return how to make the GPU usable, or None if the machine has neither card nor driver."""
    if not _gpus.has_card(NVIDIA_PCI_VENDOR, NVIDIA_PCI_CLASSES) and not has_module:
        return None
    if not has_module:
        return "install the NVIDIA driver, or load it: sudo modprobe nvidia"
    if "libcuda" in why or not _sysfs.exists("dev/nvidiactl"):
        return "start the container with --gpus all; outside one, install the driver's libraries"
    if "MISMATCH" in why:
        return "the driver's library and its kernel module differ in version: reboot"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "unset CUDA_VISIBLE_DEVICES, or name a GPU in it"
    return "see what nvidia-smi says, and dmesg for Xid errors"
