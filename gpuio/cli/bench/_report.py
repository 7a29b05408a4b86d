"""What a row found, and how that is shown."""

import contextlib
import dataclasses
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

import gpuio
from gpuio._cores import usable_cores
from gpuio.cli.bench._rig import Rig

# What a figure in base units is divided by.
UNITS = {"GB/s": 1e9, "M/s": 1e6, "k/s": 1e3, "MiB": 1 << 20, "ms": 1e-3, "%": 0.01, "x": 1}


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


@contextlib.contextmanager
def progress(steps: int) -> Iterator[Callable[[str], None]]:
    """Gives the function that announces a step. Nothing is drawn between steps, to disturb none."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda text: print(text, file=sys.stderr, flush=True)
        return
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=steps, completed=-1)
        yield lambda text: bar.update(task, advance=1, description=text, refresh=True)


def as_json(rig: Rig, rows: dict[str, Results], no_gpu: str | None) -> dict[str, Any]:
    machine = {"cores": usable_cores(), "python": platform.python_version(), "gpu": None}
    if not no_gpu:
        properties = rig.xp.cuda.runtime.getDeviceProperties(rig.xp.cuda.Device().id)
        machine |= {"gpu": properties["name"].decode(), "kvikio": sys.modules["kvikio"].__version__}
    return {
        "gpuio": gpuio.__version__,
        "machine": machine,
        "why_no_gpu": no_gpu,
        "file_bytes": rig.size,
        "runs": rig.settings.runs,
        "samples": rig.settings.samples,
        "rows": {key: dataclasses.asdict(results) for key, results in rows.items()},
    }


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 100)
    machine = report["machine"]
    where = machine["gpu"] or f"host memory only: {report['why_no_gpu']}"
    console.print(f"{machine['cores']} cores, {report['file_bytes'] >> 20} MiB file, {where}")
    table = Table("", "Work", "Measured", "Bar", "", box=box.SIMPLE_HEAD)
    for key, row in report["rows"].items():
        table.add_row(key, row["title"], style="bold")
        for figure in row["figures"]:
            unit, bar = figure["unit"], ""
            for name, sign in (("at_least", ">="), ("at_most", "<=")):
                if name in figure:
                    bar = f"{sign} {figure[name]:g} {unit}"
            verdict = {True: "met", False: "MISSED", None: ""}[figure.get("met")]
            table.add_row("", f"  {figure['name']}", f"{figure['value']:.4g} {unit}", bar, verdict)
    console.print(table)
