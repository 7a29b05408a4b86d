"""What the doctor has found so far."""

import dataclasses
from typing import Any, NamedTuple

PROBE_BYTES = 1 << 20
"""How many bytes each probe transfers."""

Facts = dict[str, Any]
ProbeResults = dict[str, Facts]
"""Each probe's facts, by the probe's name. They include "missing" if this machine lacks what the
probe tries, and "failure" if that is present but does not work. They may include a "log".
"""


def why_unusable(result: Facts) -> str | None:
    return result.get("missing") or result.get("failure")


class Problem(NamedTuple):
    topic: str
    what: str
    fix: str


@dataclasses.dataclass
class Findings:
    source: str
    results: ProbeResults
    facts: dict[str, Facts] = dataclasses.field(default_factory=dict)
    """The facts for --json, by topic."""
    rows: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The facts for the screen, each as a heading and its text."""
    problems: list[Problem] = dataclasses.field(default_factory=list)
    routes: list[Facts] = dataclasses.field(default_factory=list)
    obstacles: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """For each name that --require accepts, why that does not work, or None if it does."""

    @property
    def gpu(self) -> Facts | None:
        """The NVIDIA GPU that was tried."""
        found = self.facts["gpu"]
        return next((gpu for gpu in found["devices"] if gpu["device"] == found["tried"]), None)

    @property
    def reasons(self) -> list[str]:
        """The distinct reasons why the routes are not faster ones."""
        parts = (part for route in self.routes for part in (route["reason"] or "").split("; "))
        return list(dict.fromkeys(filter(None, parts)))

    def add_row(self, heading: str, *parts: str | None) -> None:
        """Add a row of text. Parts that are None or empty are left out."""
        self.rows.append((heading, "; ".join(filter(None, parts))))

    def add_problem(self, topic: str, what: str, fix: str) -> None:
        self.problems.append(Problem(topic, what, fix))

    def has_problem(self, topic: str) -> bool:
        return any(problem.topic == topic for problem in self.problems)

    def as_json(self, required: dict[str, str | None]) -> Facts:
        return {
            "source": self.source,
            "routes": self.routes,
            "works": {name: not obstacle for name, obstacle in self.obstacles.items()},
            "unmet": {name: obstacle for name, obstacle in required.items() if obstacle},
            "problems": [problem._asdict() for problem in self.problems],
            **self.facts,
            "logs": {
                name: found["log"] for name, found in self.results.items() if found.get("log")
            },
        }
