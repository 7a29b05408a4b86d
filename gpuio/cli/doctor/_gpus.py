"""What GPUs of either vendor share: how one is tried, what it is, and its place on the bus."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuio.cli._output import size_text
from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import TRIAL_BYTES, Chart, Facts
from gpuio.device import _gpu
from gpuio.device._pattern import Patterned
from gpuio.device._vendors import name_of

PCI = Path("sys/bus/pci/devices")
GENERATIONS = {2: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}  # by whole GT/s


def describe(gpu: int) -> Facts:
    name, nbytes = _gpu.describe(gpu)
    bus_id = _gpu.bus_id(gpu).lower()
    return {"device": name_of(gpu), "name": name, "memory_bytes": nbytes, "bus_id": bus_id}


def try_memory(gpu: int) -> Iterator[Facts]:
    yield {"tried": name_of(gpu)}
    memory = Patterned(TRIAL_BYTES, gpu)
    memory.fill()
    if memory.found(0, TRIAL_BYTES) != memory.expected(0, TRIAL_BYTES):
        yield {"failure": "the GPU gave back wrong bytes"}


def found_by(outcome: Facts) -> list[Facts]:
    """The GPUs that a trial described, each with its place on the bus."""
    return [{**gpu, **_placement(gpu["bus_id"])} for gpu in outcome.get("devices", [])]


def models_text(devices: list[Facts]) -> str:
    return _counted(f"{gpu['name']}, {size_text(gpu['memory_bytes'])}" for gpu in devices)


def links_text(devices: list[Facts]) -> str:
    return _counted(map(_link_text, devices))


def has_card(vendor: str, classes: tuple[str, ...]) -> bool:
    return any(
        _sysfs.text(card / "vendor") == vendor and _sysfs.text(card / "class").startswith(classes)
        for card in _sysfs.each(PCI)
    )


def warn_of_links(chart: Chart, devices: list[Facts]) -> None:
    for have, could, sign, fix in (
        ("width", "max_width", "x", "reseat the card, or move it to a slot with all its lanes"),
        ("slot_generation", "max_generation", "gen ", "move it to a newer slot, if there is one"),
    ):
        held_back = collections.defaultdict(list)
        for gpu in devices:
            link = gpu["link"]
            if 0 < (link[have] or 0) < (link[could] or 0):
                how = f"{sign}{link[have]}, but could be {sign}{link[could]}"
                held_back[how].append(gpu["device"])
        for how, names in held_back.items():
            chart.warn("pcie", f"The link of {', '.join(names)} is {how}", fix)


def _placement(bus_id: str) -> Facts:
    def generation(path: Path) -> int | None:
        return GENERATIONS.get(_sysfs.number(path) or 0)

    device = PCI / bus_id
    node = _sysfs.number(device / "numa_node")
    return {
        "numa_node": node,
        "socket": _sysfs.socket_of(node),
        "link": {
            "generation": generation(device / "current_link_speed"),
            "max_generation": generation(device / "max_link_speed"),
            "slot_generation": generation(_sysfs.real(device).parent / "max_link_speed"),
            "width": _sysfs.number(device / "current_link_width") or None,
            "max_width": _sysfs.number(device / "max_link_width") or None,
        },
    }


def _link_text(gpu: Facts) -> str:
    link = gpu["link"]
    if not link["max_generation"] or not link["width"]:
        return "link unknown"
    best = min(link["max_generation"], link["slot_generation"] or link["max_generation"])
    # A GPU slows its link while it rests, so that is no fault.
    now = f" (now gen {link['generation']})" if 0 < (link["generation"] or 0) < best else ""
    return f"gen {best} x{link['width']}{now}"


def _counted(texts: Iterable[str]) -> str:
    counts = collections.Counter(texts)
    return " and ".join(f"{n} x {text}" if n > 1 else text for text, n in counts.items())
