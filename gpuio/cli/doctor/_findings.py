"""What the doctor has found so far."""

import dataclasses
from typing import Any, NamedTuple

TRIAL_BYTES = 1 << 20
"""What each trial moves."""

Facts = dict[str, Any]
Outcomes = dict[str, Facts]
"""By trial. One has "missing" if this machine lacks what it tries, and "failure" if that is there
but does not work. Any may have a "log"."""


def why_unusable(outcome: Facts) -> str | None:
    return outcome.get("missing") or outcome.get("failure")


class Problem(NamedTuple):
    topic: str
    what: str
    fix: str


@dataclasses.dataclass
class Chart:
    source: str
    outcomes: Outcomes
    facts: dict[str, Facts] = dataclasses.field(default_factory=dict)
    lines: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The facts as text, each line with its heading."""
    problems: list[Problem] = dataclasses.field(default_factory=list)
    routes: list[Facts] = dataclasses.field(default_factory=list)
    obstacles: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """For each thing that --require can name: why it does not work, or None."""

    @property
    def gpu(self) -> Facts | None:
        """The NVIDIA GPU that was tried."""
        found = self.facts["gpu"]
        return next((gpu for gpu in found["devices"] if gpu["device"] == found["tried"]), None)

    @property
    def reasons(self) -> list[str]:
        """Why the routes are no faster ones."""
        parts = (part for route in self.routes for part in (route["reason"] or "").split("; "))
        return list(dict.fromkeys(filter(None, parts)))

    def say(self, heading: str, *parts: str | None) -> None:
        self.lines.append((heading, "; ".join(filter(None, parts))))

    def warn(self, topic: str, what: str, fix: str) -> None:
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
                name: found["log"] for name, found in self.outcomes.items() if found.get("log")
            },
        }
