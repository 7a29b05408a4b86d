"""The counters behind `Context.stats`."""

import collections
import math
from collections.abc import Iterable
from typing import Any

from gpuio._base.priority import Priority
from gpuio._core.observe.log_buffer import DeferredLog
from gpuio._core.operation_info import OperationCancelled, OperationInfo
from gpuio._core.states import CANCELLED, DONE
from gpuio.transports import Route

LATENCIES_KEPT = 4096
PERCENTILES = (50, 90, 99)


class _Counters:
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
    def __init__(self, log: DeferredLog) -> None:
        self.hits = self.hit_bytes = 0
        """Reads that needed no IO, and pieces of arrays that their cache held."""
        self.misses = self.miss_bytes = self.prefetched_bytes = 0
        self.faults = self.fault_bytes = self.written_back_bytes = 0
        self._log = log
        self._targets: dict[str, list[_Counters]] = collections.defaultdict(
            lambda: [_Counters() for _ in Priority]
        )
        self._fallbacks: dict[str, int] = collections.defaultdict(int)

    def record(self, op: OperationInfo, target: str, now: float) -> None:
        counters = self._targets[target][op.priority]
        counters.requests += 1
        counters.nbytes += op.moved
        if now >= op.deadline and op.has_missed_deadline(now):
            counters.missed += 1
        # An operation that was given up after a cancel counts as cancelled, and so as no activity.
        if op.state is DONE:
            counters.latencies_s.append(now - op.submitted_at)
        elif op.state is CANCELLED or isinstance(op.stop_reason, OperationCancelled):
            counters.cancelled += 1  # That includes one that has stalled after its cancel.
        else:
            counters.failed += 1
        if (route := op.route) and (reason := route.reason):
            if reason in self._fallbacks:
                self._fallbacks[reason] += 1
            else:
                self.record_fallback(op.source, route)

    def record_fallback(self, source: str, route: Route) -> None:
        assert route.reason
        if route.reason not in self._fallbacks:
            self._log.fell_back(source, route)
        self._fallbacks[route.reason] += 1

    def record_unscheduled(self, target: str, requests: int, nbytes: int) -> None:
        """Count kernels' faults that did not pass this context's queues, and so were not timed."""
        counters = self._targets[target][Priority.URGENT]
        counters.requests += requests
        counters.nbytes += nbytes

    def activity(self, live: Iterable[OperationInfo]) -> dict[str | None, int]:
        """Return a number for each target, which grows whenever that target does anything."""
        totals: dict[str | None, int] = collections.defaultdict(int)
        for target, classes in self._targets.items():
            totals[target] = sum(t.requests - t.cancelled - t.missed + t.nbytes for t in classes)
        for op in live:
            totals[op.target] += op.transferred
        return totals

    def snapshot(self, live: Iterable[OperationInfo]) -> dict[str, Any]:
        depths = collections.Counter((op.target, op.priority) for op in live if op.target)
        targets = {
            target: {
                priority.name.lower(): counters.snapshot(depths[target, priority])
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
