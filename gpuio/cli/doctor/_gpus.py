"""What the topics of both GPU vendors share: probing a GPU, describing it, and its PCIe link."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuio.cli._output import format_size
from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import PROBE_BYTES, Facts, Findings
from gpuio.device import PatternBuffer, describe_gpu, format_device, pci_bus_id

PCI_DEVICES = Path("sys/bus/pci/devices")
PCIE_GENERATIONS = {2: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}  # The keys are GT/s, rounded down.


def describe(gpu: int) -> Facts:
    name, nbytes = describe_gpu(gpu)
    bus_id = pci_bus_id(gpu).lower()
    return {"device": format_device(gpu), "name": name, "memory_bytes": nbytes, "bus_id": bus_id}


def probe_memory(gpu: int) -> Iterator[Facts]:
    yield {"tried": format_device(gpu)}
    memory = PatternBuffer(PROBE_BYTES, gpu)
    memory.fill()
    if memory.found(0, PROBE_BYTES) != memory.expected(0, PROBE_BYTES):
        yield {"failure": "the GPU gave back wrong bytes"}


def devices_of(result: Facts) -> list[Facts]:
    """Return the GPUs that a probe described, each with its NUMA node, socket and link."""
    return [{**gpu, **_bus_facts(gpu["bus_id"])} for gpu in result.get("devices", [])]


def format_models(devices: list[Facts]) -> str:
    return _format_counts(f"{gpu['name']}, {format_size(gpu['memory_bytes'])}" for gpu in devices)


def format_links(devices: list[Facts]) -> str:
    return _format_counts(map(_format_link, devices))


def has_card(vendor: str, classes: tuple[str, ...]) -> bool:
    return any(
        _sysfs.read_text(card / "vendor") == vendor
        and _sysfs.read_text(card / "class").startswith(classes)
        for card in _sysfs.glob(PCI_DEVICES)
    )


def check_links(findings: Findings, devices: list[Facts]) -> None:
    """Add a problem for each link that is narrower or older than its GPU supports."""
    for actual, possible, prefix, fix in (
        ("width", "max_width", "x", "reseat the card, or move it to a slot with all its lanes"),
        ("slot_generation", "max_generation", "gen ", "move it to a newer slot, if there is one"),
    ):
        limited = collections.defaultdict(list)
        for gpu in devices:
            link = gpu["link"]
            if 0 < (link[actual] or 0) < (link[possible] or 0):
                how = f"{prefix}{link[actual]}, but could be {prefix}{link[possible]}"
                limited[how].append(gpu["device"])
        for how, names in limited.items():
            findings.add_problem("pcie", f"The link of {', '.join(names)} is {how}", fix)


def _bus_facts(bus_id: str) -> Facts:
    def generation(path: Path) -> int | None:
        return PCIE_GENERATIONS.get(_sysfs.read_number(path) or 0)

    device = PCI_DEVICES / bus_id
    node = _sysfs.read_number(device / "numa_node")
    return {
        "numa_node": node,
        "socket": _sysfs.socket_of(node),
        "link": {
            "generation": generation(device / "current_link_speed"),
            "max_generation": generation(device / "max_link_speed"),
            "slot_generation": generation(_sysfs.realpath(device).parent / "max_link_speed"),
            "width": _sysfs.read_number(device / "current_link_width") or None,
            "max_width": _sysfs.read_number(device / "max_link_width") or None,
        },
    }


def _format_link(gpu: Facts) -> str:
    link = gpu["link"]
    if not link["max_generation"] or not link["width"]:
        return "link unknown"
    best = min(link["max_generation"], link["slot_generation"] or link["max_generation"])
    # An idle GPU slows its link to save power, so a slow link is only mentioned.
    now = f" (now gen {link['generation']})" if 0 < (link["generation"] or 0) < best else ""
    return f"gen {best} x{link['width']}{now}"


def _format_counts(texts: Iterable[str]) -> str:
    counts = collections.Counter(texts)
    return " and ".join(f"{n} x {text}" if n > 1 else text for text, n in counts.items())
