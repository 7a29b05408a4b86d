"""What a row found, and how that is shown."""

import dataclasses
import platform
from typing import Any

from gpuio._base.cgroup import usable_cores
from gpuio.cli import _output
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import Rig

# What a figure in base units is divided by.
UNITS = {
    "GB/s": 1e9,
    "M/s": 1e6,
    "k/s": 1e3,
    "MiB": 1 << 20,
    "ms": 1e-3,
    "us": 1e-6,
    "%": 0.01,
    "x": 1,
}


@dataclasses.dataclass
class Results:
    title: str
    figures: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def add(
        self,
        name: str,
        value: float,
        unit: str,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """`value` is in base units, and a bar in `unit`."""
        value /= UNITS[unit]
        figure: dict[str, Any] = {"name": name, "value": float(f"{value:.4g}"), "unit": unit}
        if at_least is not None:
            figure |= {"at_least": at_least, "met": bool(value >= at_least)}
        if at_most is not None:
            figure |= {"at_most": at_most, "met": bool(value <= at_most)}
        self.figures.append(figure)


class Report:
    """Prints each row as it is done, or all of them as JSON at the end.

    Progress goes to standard error, and is drawn only between rows, so that it disturbs none.
    """

    def __init__(self, rig: Rig, no_gpu: str | None, steps: int, as_json: bool) -> None:
        self._as_json = as_json
        self._errors = _output.console(stderr=True)
        self._output = _output.console()
        self._steps, self._step = steps, 0
        self._rows: dict[str, Any] = {}
        machine = _machine(rig)
        self._whole = {
            "machine": machine,
            "why_no_gpu": no_gpu,
            "file_bytes": rig.size,
            "runs": rig.settings.runs,
            "samples": rig.settings.samples,
            "rows": self._rows,
        }
        if not as_json:
            where = f"Host memory only, as {no_gpu}" if no_gpu else machine["gpu"]
            self._output.print(f"{where}; {machine['cores']} cores; a file of {rig.size >> 20} MiB")

    def announce(self, text: str) -> None:
        self._step += 1
        self._errors.print(f"[{self._step}/{self._steps}] {text} ...", style="dim")

    def add(self, key: str, results: Results) -> None:
        self._rows[key] = dataclasses.asdict(results)
        if self._as_json:
            return
        self._output.print(f"{key}  {results.title}", style="bold")
        for figure in results.figures:
            line = f"   {figure['name']:44} {figure['value']:8.4g} {figure['unit']:5}"
            for name, sign in (("at_least", ">="), ("at_most", "<=")):
                if name in figure:
                    line += f" {sign} {figure[name]:<5g} {'met' if figure['met'] else 'MISSED'}"
            self._output.print(line.rstrip(), style=None if figure.get("met", True) else "red")

    def finish(self) -> None:
        if self._as_json:
            _output.print_json(self._whole)


def _machine(rig: Rig) -> dict[str, Any]:
    machine = {"cores": usable_cores(), "python": platform.python_version(), "gpu": None}
    if rig.settings.gpu:
        properties = rig.xp.cuda.runtime.getDeviceProperties(rig.xp.cuda.Device().id)
        machine |= {
            "gpu": properties["name"].decode(),
            "kvikio": _kvikio_baseline.kvikio().__version__,
        }
    return machine
