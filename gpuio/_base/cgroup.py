"""Finds out how many cores and how much memory this process may really use.

Paths are strings, since some builds of pathlib import as they work, and so fail while Python exits.
"""

import contextlib
import io
import math
import os
from collections.abc import Iterator

ROOT = ""
NO_LIMIT = 1 << 62


def usable_cores() -> int:
    """Return the count of cores in the CPU affinity, or the tightest quota if that is less."""
    counts = [len(os.sched_getaffinity(0))]
    for folder, is_v2 in _groups("cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # The file is missing, or says "max".
            quota, period = map(int, _words(folder, *names))
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return max(1, min(counts))


def available_bytes() -> int:
    """Return how much memory the tightest limit leaves. The page cache counts as free."""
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


def _groups(controller: str) -> Iterator[tuple[str, bool]]:
    """Yield the folder of the process's cgroup and of each above it, and whether it is of v2."""
    try:
        memberships = _text(f"{ROOT}/proc/self/cgroup")
    except OSError:
        return
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = f"{ROOT}/sys/fs/cgroup/{controllers and controller}"
            names = [name for name in group.split("/") if name]
            for depth in range(len(names) + 1):
                yield os.path.join(top, *names[:depth]), not controllers


def _words(folder: str, *names: str) -> list[str]:
    return " ".join(_text(f"{folder}/{name}") for name in names).split()


def _text(path: str) -> str:
    with io.FileIO(path) as file:
        return os.fsdecode(file.readall())
