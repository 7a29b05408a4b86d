"""NVIDIA's GPUs, and their driver."""

import os
import re
from collections.abc import Iterator

from gpuio._base.errors import UnavailableError
from gpuio.cli import _device
from gpuio.cli.doctor import _gpus, _sysfs
from gpuio.cli.doctor._findings import Chart, Facts, why_unusable
from gpuio.device import HOST, _gpu, driver_errors
from gpuio.device._driver import count_gpus
from gpuio.device._vendors import AMD, name_of

PCI_VENDOR, PCI_CLASSES = "0x10de", ("0x03",)  # displays


def attempt(device: str | None) -> Iterator[Facts]:
    try:
        gpus = range(count_gpus())
        with driver_errors():
            version = _gpu.driver_version()
            yield {
                "cuda": f"{version // 1000}.{version % 1000 // 10}",
                "devices": [_describe(gpu, gpus) for gpu in gpus],
            }
        gpu = _device.choose(device)[0]
        if HOST < gpu < AMD:
            yield from _gpus.try_memory(gpu)
    except UnavailableError as error:
        yield {"missing": str(error)}
    except OSError as error:
        yield {"failure": error.strerror}


def examine(chart: Chart) -> None:
    outcome, banner = chart.outcomes["gpus"], _sysfs.text("proc/driver/nvidia/version")
    version = re.search(r"Kernel Module.*? (\d+\.[\d.]+)", banner)
    devices = _gpus.found_by(outcome)
    facts = chart.facts["gpu"] = {
        "devices": devices,
        "tried": outcome.get("tried"),
        "why_unusable": why_unusable(outcome),
        "driver": version and version[1],
        "open_driver": "Open Kernel Module" in banner,
        "cuda": outcome.get("cuda"),
    }
    driver = version and f"driver {version[1]}{' (open)' * facts['open_driver']}"
    has_amds = chart.outcomes.get("rocm", {}).get("devices")
    chart.say(
        "GPU",
        _gpus.models_text(devices) or ("none of NVIDIA's" if has_amds else facts["why_unusable"]),
        driver,
        facts["cuda"] and f"CUDA {facts['cuda']}",
    )
    if devices:
        chart.say("PCIe", _gpus.links_text(devices), _peers(devices))
        _gpus.warn_of_links(chart, devices)
    if "failure" in outcome:
        chart.warn(
            "gpu",
            f"The GPU does not work: {outcome['failure']}",
            "see if nvidia-smi shows it full or in an exclusive mode, and dmesg for Xid errors",
        )
    elif devices and "missing" in outcome:
        chart.warn("gpu", f"--device cannot be met: {outcome['missing']}", "name a cuda:N instead")
    elif "missing" in outcome and (fix := _fix_for_missing(outcome["missing"], bool(banner))):
        chart.warn("gpu", f"There is an NVIDIA card, but {outcome['missing']}", fix)


def _describe(gpu: int, gpus: range) -> Facts:
    peers = [other for other in gpus if other != gpu and _gpu.can_reach_peer(gpu, other)]
    return {**_gpus.describe(gpu), "peers": list(map(name_of, peers))}


def _peers(devices: list[Facts]) -> str | None:
    if len(devices) < 2:
        return None
    if all(len(gpu["peers"]) == len(devices) - 1 for gpu in devices):
        return "peer access between all"
    groups = {tuple(sorted([gpu["device"], *gpu["peers"]])) for gpu in devices if gpu["peers"]}
    names = ("+".join(name.removeprefix("cuda:") for name in group) for group in sorted(groups))
    return f"peer access within {', '.join(names)}" if groups else "no peer access"


def _fix_for_missing(why: str, has_module: bool) -> str | None:
    """None on a machine that was never meant to have a GPU."""
    if not _gpus.has_card(PCI_VENDOR, PCI_CLASSES) and not has_module:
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
