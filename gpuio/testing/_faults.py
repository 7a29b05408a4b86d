"""Faults, and which requests they pick. `_sim_io` and `_sim_state` apply their effects."""

import dataclasses
import operator
import random
from collections.abc import Callable, Collection
from typing import Protocol, Self, TypedDict

import numpy as np

from gpuio._base.source import SourceLike
from gpuio.testing._sim_path import PathFilter, SimPath
from gpuio.transports import Transfer

REQUESTS = ("read", "write", "stat", "list", "mkdir", "rmdir", "rename", "remove")
"""Every request by name makes one of these calls."""
CALLS = (*REQUESTS, "open", "map", "sync", "commit")


class Conditions(TypedDict, total=False):
    """Which of a source's requests a fault picks."""

    on: str | Collection[str]
    at: int | range
    skip: int
    count: int | None
    probability: float


@dataclasses.dataclass
class Errno:
    code: int


@dataclasses.dataclass
class ShortRead:
    pass


@dataclasses.dataclass
class Delay:
    seconds: float


@dataclasses.dataclass
class Stall:
    seconds: float


@dataclasses.dataclass
class FullDisk:
    room: int


@dataclasses.dataclass
class Outage:
    """Ends every request within its reach, and refuses new ones for a time."""

    seconds: float
    power: bool


Effect = Errno | ShortRead | Delay | Stall | FullDisk | Outage


class FaultCandidate(Protocol):
    """The part of a `SimIO` that decides whether a fault picks it."""

    path: SimPath
    call: str
    transfer: Transfer | None
    reached: int

    def extent(self) -> int: ...


class Fault:
    """What a `Simulator`'s fault methods return.

    It is in force until it is cleared, or until the `with` block on it ends. It picks a request as
    the target admits it, or at once if the request is under way. A transfer of no bytes counts as
    no read or write. Those methods take these conditions, which narrow what it picks.

    Other Args:
        on: One or more of "read", "write", "stat", "list", "mkdir", "rmdir", "rename" and "remove",
            and by default all of them. `scandir` counts as "list". It may also name the steps
            "open", "map", "sync" and "commit", which gives a replacement its name. Once a sync has
            failed, every later sync of that open file fails, as on a real disk.
        at: An offset, or a `range` of them. Only transfers that touch it are picked, and the fault
            takes effect when they get there.
        skip: How many of the first requests that match are left alone.
        count: The most requests to pick.
        probability: The chance that each is picked.

    Example:
        ```python
        import errno
        from gpuio.testing import Simulator

        with Simulator() as sim, gpuio.Context() as ctx:
            sim.put("/data/x.bin", size="1MiB")
            fault = sim.fail("/data", errno.EIO, on="read", skip=1, count=1)
            errors = [
                ctx.read("/data/x.bin", bytearray(16), wait=False).exception() for _ in range(3)
            ]
        assert [error and error.errno for error in errors] == [None, errno.EIO, None]
        assert fault.hits == 1
        ```
    """

    def __init__(
        self,
        effect: Effect,
        source: SourceLike | None,
        on_cleared: Callable[["Fault"], None],
        *,
        on: str | Collection[str] = REQUESTS,
        at: int | range | None = None,
        skip: int = 0,
        count: int | None = None,
        probability: float = 1.0,
    ) -> None:
        self.hits = 0
        """How many requests it has picked, even if they were stopped before it took effect."""
        self.cleared = False
        """Whether it has been cleared."""
        self._effect = effect
        self._paths = PathFilter(source)
        self._on_cleared = on_cleared
        self._calls = {on} if isinstance(on, str) else set(on)
        self._bytes = None if at is None else _as_range(at)
        self._skip = operator.index(skip)
        self._count = None if count is None else operator.index(count)
        self._probability = probability
        self._check()

    def clear(self) -> None:
        """Pick no more requests. Those that it has stalled go on, and an outage ends."""
        self._on_cleared(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __repr__(self) -> str:
        return f"<Fault {self._effect} on {self._paths.text!r}, {self.hits} hits>"

    def _pick(self, request: FaultCandidate, rng: random.Random) -> int | None:
        """Return the position at which the fault will act on this request, or None."""
        spent = self.hits == self._count
        if spent or request.call not in self._calls or not self._paths.covers(request.path):
            return None
        transfer, reached = request.transfer, request.reached
        position: int | None = reached
        if self._bytes is not None:
            position = _first_within(transfer, reached, self._bytes) if transfer else None
        elif isinstance(self._effect, ShortRead):
            position = max(reached, request.extent() // 2)
        if position is None:
            return None
        self._skip -= 1
        if self._skip >= 0 or (self._probability < 1 and rng.random() >= self._probability):
            return None
        self.hits += 1
        return position

    def _check(self) -> None:
        if not self._calls or not self._calls.issubset(CALLS):
            raise ValueError(f"on must be one or more of {', '.join(CALLS)}, not {self._calls}")
        for kind, call in ((ShortRead, "read"), (FullDisk, "write")):
            if isinstance(self._effect, kind):
                if call not in self._calls:
                    raise ValueError(f"this fault can strike only a {call}")
                self._calls = {call}
        if self._bytes and not self._calls & {"read", "write"}:
            raise ValueError("at picks only among reads and writes")
        if self._skip < 0 or (self._count is not None and self._count < 0):
            raise ValueError("skip and count cannot be negative")
        if not 0 <= self._probability <= 1:
            raise ValueError(f"probability must be from 0 to 1, not {self._probability}")


def _as_range(at: int | range) -> range:
    message = f"at must be an offset, or a range of them with no gaps, not {at!r}"
    if not isinstance(at, range | int | np.integer):
        raise TypeError(message)
    offsets = at if isinstance(at, range) else range(at, at + 1)
    if not offsets or offsets.step != 1 or offsets.start < 0:
        raise ValueError(message)
    return offsets


def _first_within(transfer: Transfer, reached: int, offsets: range) -> int | None:
    """Return the first position from `reached` on whose offset in the file is in the range."""
    table = transfer.table
    if table is None:
        table = np.array([[transfer.offset], [0], [transfer.nbytes]], np.int64)
    starts = np.concatenate(([0], table[2, :-1]))
    sizes = table[2] - starts
    low, high = (min(edge, 2**63 - 1) - table[0] for edge in (offsets.start, offsets.stop))
    firsts = np.maximum(starts + np.clip(low, 0, sizes), reached)
    found = firsts[firsts < starts + np.clip(high, 0, sizes)]
    return int(found[0]) if found.size else None
