"""How many cores and how much memory this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
NO_LIMIT = 1 << 62


def usable_cores() -> int:
    """The smaller of the CPU affinity and the tightest quota."""
    counts = [len(os.sched_getaffinity(0))]
    for folder, is_v2 in _groups("cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, _words(folder, *names))
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return max(1, min(counts))


def available_bytes() -> int:
    """What the tightest limit leaves, with the page cache given up."""
    rooms = [NO_LIMIT]
    for folder, is_v2 in _groups("memory"):
        names = ("max", "current") if is_v2 else ("limit_in_bytes", "usage_in_bytes")
        with contextlib.suppress(OSError, ValueError):
            limit, used = map(int, _words(folder, *(f"memory.{name}" for name in names)))
            words, prefix = _words(folder, "memory.stat"), "" if is_v2 else "total_"
            counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            rooms.append(max(limit - used + cached, 0))
    return min(rooms)


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The process's own and those above it, and whether each is of version 2."""
    try:
        memberships = (ROOT / "proc/self/cgroup").read_text(errors="surrogateescape")
    except OSError:
        return
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, below = (
                ROOT / "sys/fs/cgroup" / (controllers and controller),
                Path(group.lstrip("/")),
            )
            for folder in (below, *below.parents):
                yield top / folder, not controllers


def _words(folder: Path, *names: str) -> list[str]:
    return " ".join((folder / name).read_text() for name in names).split()
