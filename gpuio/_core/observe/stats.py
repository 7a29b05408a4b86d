"""The counters behind `Context.stats`."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._base.priority import Priority
from gpuio._core._records import Counters, StatsTables
from gpuio._core.observe.log_buffer import DeferredLog
from gpuio._core.operation_info import OperationCancelled, OperationInfo
from gpuio._core.states import CANCELLED, DONE
from gpuio.transports import Route

PERCENTILES = (50, 90, 99)


def _percentile(ordered: NDArray[np.float64], rank: int) -> float | None:
    return ordered.item(math.ceil(ordered.size * rank / 100) - 1) if ordered.size else None


def _snapshot_of(counters: Counters, queue_depth: int) -> dict[str, Any]:
    ordered = np.sort(np.frombuffer(counters.latencies()))
    return {
        "requests": counters.requests,
        "bytes": counters.nbytes,
        "failed": counters.failed,
        "cancelled": counters.cancelled,
        "missed_deadlines": counters.missed,
        "queue_depth": queue_depth,
        "latency_s": {f"p{rank}": _percentile(ordered, rank) for rank in PERCENTILES},
    }


class Stats(StatsTables):
    """`csrc/stats.c` counts each complete operation's bytes, its latency and its route's reason."""

    def __init__(self, log: DeferredLog) -> None:
        self.hits = self.hit_bytes = 0
        """Reads that needed no IO, and pieces of arrays that their cache held."""
        self.misses = self.miss_bytes = self.prefetched_bytes = 0
        self.faults = self.fault_bytes = self.written_back_bytes = 0
        self.progress_notes = collections.Counter[str]()
        """For each target, how often its transport has called `Host.note_progress`."""
        self._log = log
        self._targets: dict[str, list[Counters]] = collections.defaultdict(
            lambda: [Counters() for _ in Priority]
        )
        self._fallbacks: dict[str, int] = collections.defaultdict(int)

    def record_setback(self, op: OperationInfo, counters: Counters, now: float) -> None:
        """Count what more there is to say of an operation that has not succeeded in time."""
        if now >= op.deadline and op.has_missed_deadline(now):
            counters.missed += 1
        # An operation that was given up after a cancel counts as cancelled, and so as no activity.
        if op.state is CANCELLED or isinstance(op.stop_reason, OperationCancelled):
            counters.cancelled += 1
        elif op.state is not DONE:
            counters.failed += 1

    def record_fallback(self, source: str, route: Route) -> None:
        assert route.reason
        if route.reason not in self._fallbacks:
            self._log.fell_back(source, route)
        self._fallbacks[route.reason] += 1

    def record_unscheduled(
        self, target: str, requests: int, nbytes: int, priority: Priority = Priority.URGENT
    ) -> None:
        """Count reads that did not pass this context's queues, and so were not timed.

        Those are kernels' faults, and the chunks that decoding threads take from the page cache.
        """
        counters = self._targets[target][priority]
        counters.requests += requests
        counters.nbytes += nbytes

    def activity(self, live: Iterable[OperationInfo]) -> dict[str | None, int]:
        """Return a number for each target, which grows whenever that target does anything."""
        totals: dict[str | None, int] = collections.defaultdict(int)
        for target, classes in self._targets.items():
            totals[target] = sum(t.requests - t.cancelled - t.missed + t.nbytes for t in classes)
        for target, count in self.progress_notes.items():
            totals[target] += count
        for op in live:
            totals[op.target] += op.transferred
        return totals

    def snapshot(self, live: Iterable[OperationInfo]) -> dict[str, Any]:
        depths = collections.Counter((op.target, op.priority) for op in live if op.target)
        targets = {
            target: {
                priority.name.lower(): _snapshot_of(counters, depths[target, priority])
                for priority, counters in zip(Priority, self._targets[target], strict=True)
            }
            for target in sorted({*self._targets, *(target for target, _ in depths)})
        }
        totals = {
            name: sum(
                counters[name] for classes in targets.values() for counters in classes.values()
            )
            for name in ("requests", "bytes", "queue_depth", "missed_deadlines")
        }
        counts: tuple[str, ...] = "hits", "hit_bytes", "misses", "miss_bytes", "prefetched_bytes"
        counts += "faults", "fault_bytes", "written_back_bytes"
        cache = {name: getattr(self, name) for name in counts}
        return {**totals, "targets": targets, "fallbacks": dict(self._fallbacks), "cache": cache}
