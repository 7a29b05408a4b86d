"""What one row reports: its figures and its notes."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gpuio.cli.bench._fixture import BenchFixture

# A value in bytes, seconds or a plain ratio is divided by these to get it in the unit.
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
class RowResults:
    title: str
    figures: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    """How this run differs from the row's usual one, as in its shapes or its peers."""
    error: str | None = None
    """Why the row did not get to its end. The figures are those that it had by then."""
    on_figure: Callable[[], None] = lambda: None

    def as_json(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "figures": self.figures,
            "notes": self.notes,
            "error": self.error,
        }

    def scale(self, fixture: BenchFixture, count: int, what: str, full_bytes: int) -> int:
        """Return `count`, or for a file under `full_bytes` proportionally fewer, with a note."""
        if fixture.size >= full_bytes:
            return count
        fewer = max(count * fixture.size // full_bytes, 1)
        self.notes.append(
            f"Scaled down to {fewer:,} of {count:,} {what}. --size {full_bytes >> 30}GiB gives all."
        )
        return fewer

    def add(
        self,
        name: str,
        value: float,
        unit: str,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Record a figure. `value` is in base units, but `at_least` and `at_most` are in `unit`."""
        value /= UNITS[unit]
        figure: dict[str, Any] = {"name": name, "value": float(f"{value:.4g}"), "unit": unit}
        if at_least is not None:
            figure |= {"at_least": at_least, "met": bool(value >= at_least)}
        if at_most is not None:
            figure |= {"at_most": at_most, "met": bool(value <= at_most)}
        self.figures.append(figure)
        self.on_figure()
