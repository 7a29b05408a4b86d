"""Prints a run's figures as they come, and keeps its report."""

import contextlib
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import gpuio
from gpuio._base.cgroup import usable_cores
from gpuio.cli import _output
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import BenchFixture
from gpuio.cli.bench._report import RowResults

REPORT_FORMAT = 1
PEER_PACKAGES = (
    *("torch", "safetensors", "fastsafetensors", "instanttensor", "transformers", "turbofile"),
    *("tensorstore", "h5py", "lmcache"),
)


class BenchRecorder:
    """The report of one run, which goes to standard output and, after each figure, to `path`."""

    def __init__(
        self, fixture: BenchFixture, no_gpu: str | None, as_json: bool, path: Path | None
    ) -> None:
        self._as_json, self._path = as_json, path
        self._stderr, self._stdout = _output.console(stderr=True), _output.console()
        self._printed: set[tuple[str, str, int]] = set()
        self._conditions: dict[str, Any] = {
            "gpuio": gpuio.__version__,
            "format": REPORT_FORMAT,
            "machine": _describe_machine(fixture),
            "why_no_gpu": no_gpu,
            "file_bytes": fixture.size,
            "runs": fixture.settings.runs,
            "samples": fixture.settings.samples,
        }
        self._rows: dict[str, Any] = {}
        self._skipped: dict[str, str] = {}

    def resume(self) -> None:
        """Take over the rows of the report at `path`, if it was made under the same conditions."""
        assert self._path
        try:
            earlier = json.loads(self._path.read_text())
            self._rows = {
                name: RowResults(**row).as_json() for name, row in earlier["rows"].items()
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(f"--resume: {self._path} is not a report of gpuio bench") from None
        for key, value in self._conditions.items():
            if earlier.get(key) != value:
                raise ValueError(
                    f"--resume: {self._path} has {key} {earlier.get(key)}, but this run has {value}"
                )

    def was_begun(self, name: str) -> bool:
        return name in self._rows

    def is_finished(self, name: str) -> bool:
        return name in self._rows and not self._rows[name]["error"]

    def begin(self, skipped: dict[str, str]) -> None:
        """Print the conditions, and record the rows that cannot run, each with its reason."""
        self._skipped = skipped
        self._write()
        machine, no_gpu = self._conditions["machine"], self._conditions["why_no_gpu"]
        where = f"Host memory only, as {no_gpu}" if no_gpu else machine["gpu"]
        mebibytes = self._conditions["file_bytes"] >> 20
        self._print(f"{where}; {machine['cores']} cores; a file of {mebibytes} MiB")
        packages = [name for name in ("python", "kvikio", *PEER_PACKAGES) if name in machine]
        self._print(", ".join(f"{name} {machine[name]}" for name in packages))
        for reason in dict.fromkeys(skipped.values()):
            names = ", ".join(name for name in skipped if skipped[name] == reason)
            self.announce(f"Skipping {names} ({reason})")

    def announce(self, text: str) -> None:
        self._stderr.print(text, style="dim")

    def update(self, name: str, results: RowResults) -> None:
        """Record a row's results so far, and print the lines that are new."""
        self._rows[name] = results.as_json()
        self._write()
        parts: dict[str, list[tuple[str, str | None]]] = {
            "title": [(f"{name}: {results.title}", "bold")],
            "notes": [(f"   {note}", None) for note in results.notes],
            "figures": [_format_figure(figure) for figure in results.figures],
        }
        for part, lines in parts.items():
            for number, (line, style) in enumerate(lines):
                if (name, part, number) not in self._printed:
                    self._printed.add((name, part, number))
                    self._print(line, style)

    def print_failure(self, name: str) -> None:
        error = _output.printable(self._rows[name]["error"])
        self._stderr.print(f"gpuio: the row {name} failed: {error}", style="red")

    def end(self) -> None:
        if self._as_json:
            _output.print_json(self._report())

    def _report(self) -> dict[str, Any]:
        return {**self._conditions, "rows": self._rows, "skipped": self._skipped}

    def _print(self, line: str, style: str | None = None) -> None:
        if not self._as_json:
            self._stdout.print(line, style=style)

    def _write(self) -> None:
        """Replace the file, so that it is a whole report whenever the run is killed."""
        if self._path:
            draft = self._path.with_name(f".{self._path.name}.draft")
            draft.write_text(json.dumps(self._report(), indent=2) + "\n")
            draft.replace(self._path)


def _format_figure(figure: dict[str, Any]) -> tuple[str, str | None]:
    """Return the line that shows a figure, and its style."""
    line = f"   {figure['name']:44} {figure['value']:8.4g} {figure['unit']:5}"
    for name, sign in (("at_least", ">="), ("at_most", "<=")):
        if name in figure:
            line += f" {sign} {figure[name]:<5g} {'met' if figure['met'] else 'MISSED'}"
    return line.rstrip(), None if figure.get("met", True) else "red"


def _describe_machine(fixture: BenchFixture) -> dict[str, Any]:
    machine = {"cores": usable_cores(), "python": platform.python_version(), "gpu": None}
    if fixture.settings.gpu:
        properties = fixture.xp.cuda.runtime.getDeviceProperties(fixture.xp.cuda.Device().id)
        machine |= {
            "gpu": properties["name"].decode(),
            "kvikio": _kvikio_baseline.kvikio().__version__,
        }
    for name in PEER_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[name] = importlib.metadata.version(name)
    return machine
