"""The counts behind `Context.stats`."""

import collections
import math
from collections.abc import Iterable
from typing import Any

from gpuio._journal import Journal
from gpuio._operation import Operation
from gpuio._priority import Priority
from gpuio.transports import Route

LATENCIES_KEPT = 4096
PERCENTILES = (50, 90, 99)


class _Tally:
    __slots__ = ("cancelled", "failed", "latencies_s", "missed", "nbytes", "requests")

    def __init__(self) -> None:
        self.requests = self.nbytes = self.failed = self.cancelled = self.missed = 0
        self.latencies_s: collections.deque[float] = collections.deque(maxlen=LATENCIES_KEPT)

    def snapshot(self, queue_depth: int) -> dict[str, Any]:
        ordered = sorted(self.latencies_s)
        return {
            "requests": self.requests,
            "bytes": self.nbytes,
            "failed": self.failed,
            "cancelled": self.cancelled,
            "missed_deadlines": self.missed,
            "queue_depth": queue_depth,
            "latency_s": {
                f"p{rank}": ordered[math.ceil(len(ordered) * rank / 100) - 1] if ordered else None
                for rank in PERCENTILES
            },
        }


class Stats:
    def __init__(self, journal: Journal) -> None:
        self.hits = self.hit_bytes = 0
        """Reads that their transport had at hand, and pieces of arrays that their cache had."""
        self.misses = self.miss_bytes = self.prefetched_bytes = 0
        self.faults = self.fault_bytes = self.written_back_bytes = 0
        self._journal = journal
        self._targets: dict[str, list[_Tally]] = collections.defaultdict(
            lambda: [_Tally() for _ in Priority]
        )
        self._fallbacks: dict[str, int] = collections.defaultdict(int)

    def record(self, operation: Operation, target: str, now: float) -> None:
        tally = self._targets[target][operation.priority]
        tally.requests += 1
        tally.nbytes += operation.moved
        if now >= operation.deadline and operation.has_missed(now):
            tally.missed += 1
        if operation.cancelled:
            tally.cancelled += 1
        elif operation.error:
            tally.failed += 1
        else:
            tally.latencies_s.append(now - operation.began)
        if (route := operation.route) and (reason := route.reason):
            if reason in self._fallbacks:
                self._fallbacks[reason] += 1
            else:
                self.record_fallback(operation.source, route)

    def record_fallback(self, source: str, route: Route) -> None:
        assert route.reason
        if route.reason not in self._fallbacks:
            self._journal.fell_back(source, route)
        self._fallbacks[route.reason] += 1

    def record_unscheduled(self, target: str, requests: int, nbytes: int) -> None:
        """Kernels' faults that did not come by this context's scheduler, and so were not timed."""
        tally = self._targets[target][Priority.URGENT]
        tally.requests += requests
        tally.nbytes += nbytes

    def activity(self, live: Iterable[Operation]) -> dict[str | None, int]:
        """For each target, a number that grows whenever it does anything."""
        totals: dict[str | None, int] = collections.defaultdict(int)
        for target, tallies in self._targets.items():
            totals[target] = sum(t.requests - t.cancelled - t.missed + t.nbytes for t in tallies)
        for operation in live:
            totals[operation.target] += operation.transferred
        return totals

    def snapshot(self, live: Iterable[Operation]) -> dict[str, Any]:
        depths = collections.Counter((op.target, op.priority) for op in live if op.target)
        targets = {
            target: {
                priority.name.lower(): tally.snapshot(depths[target, priority])
                for priority, tally in zip(Priority, self._targets[target], strict=True)
            }
            for target in sorted({*self._targets, *(target for target, _ in depths)})
        }
        totals = {
            name: sum(tally[name] for classes in targets.values() for tally in classes.values())
            for name in ("requests", "bytes", "queue_depth", "missed_deadlines")
        }
        counts: tuple[str, ...] = "hits", "hit_bytes", "misses", "miss_bytes", "prefetched_bytes"
        counts += "faults", "fault_bytes", "written_back_bytes"
        cache = {name: getattr(self, name) for name in counts}
        return {**totals, "targets": targets, "fallbacks": dict(self._fallbacks), "cache": cache}
