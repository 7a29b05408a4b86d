"""What a source names in a simulation, however it is spelt."""

import posixpath
from typing import NamedTuple

from gpuio._source import Source, SourceLike, parse

LOCAL_SCHEMES = ("file", "nvme")


class Place(NamedTuple):
    machine: str
    """A scheme and a host, or "" for local files."""
    parts: tuple[str, ...]

    def holds(self, other: "Place") -> bool:
        return self.machine == other.machine and other.parts[: len(self.parts)] == self.parts

    def __str__(self) -> str:
        return self.machine + "".join(f"/{part}" for part in self.parts) or "/"


def place_of(given: Source | SourceLike) -> Place:
    source = given if isinstance(given, Source) else parse(given)
    machine = "" if source.scheme in LOCAL_SCHEMES else f"{source.scheme}://{source.host}"
    parts = [part for part in posixpath.normpath(f"/{source.path}").split("/") if part]
    if "region" in source.options:  # the one option that is part of a name
        parts.append(f"?region={source.options['region']}")
    return Place(machine, tuple(parts))
