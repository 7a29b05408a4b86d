"""Turns records into the JSON of the Trace Event Format, which Perfetto reads.

Each target is a process. A request is an async slice, named for its class, because Perfetto lays
slices of one name out on one track. Inside it are "queued" and "moving", and a mark for its end.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gpuio._core.observe.trace_record import Record

Event = dict[str, Any]


def events(records: Sequence[Record], now: float) -> Iterator[Event]:
    """Yield the events of a trace. Requests that have not ended are drawn up to `now`."""
    by_target: dict[str, list[Record]] = collections.defaultdict(list)
    for record in records:
        by_target[record.target or "no target"].append(record)
    for pid, (target, its) in enumerate(sorted(by_target.items()), 1):
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": _text(target)}}
        for record in its:
            yield from _request(pid, record, now)
        yield from _depths(pid, its)


def _request(pid: int, record: Record, now: float) -> Iterator[Event]:
    def event(phase: str, name: str, seconds: float, **more: object) -> Event:
        where = {"cat": "gpuio", "pid": pid, "tid": pid, "id2": {"local": hex(record.id)}}
        return {"ph": phase, "name": name, "ts": _microseconds(seconds), **where, **more}

    kind, start = record.priority.name.lower(), record.started_at
    end = max(now, start or record.queued_at) if record.done_at is None else record.done_at
    yield event("b", kind, record.queued_at, args=_details(record))
    yield event("b", "queued", record.queued_at)
    yield event("e", "queued", end if start is None else start)
    if start is not None:
        yield event("b", "moving", start)
        yield event("e", "moving", end)
    if record.done_at is not None:
        yield event("n", record.state, end)
    yield event("e", kind, end)


def _details(record: Record) -> dict[str, object]:
    names = ("id", "verb", "source", "offset", "nbytes", "transferred", "state", "missed_deadline")
    details = {name: getattr(record, name) for name in names}
    details |= record.route._asdict() if record.route else {}
    details["error"] = record.error and f"{type(record.error).__name__}: {record.error}"
    return {
        name: _text(value) if isinstance(value, str) else value
        for name, value in details.items()
        if value is not None
    }


def _depths(pid: int, records: list[Record]) -> Iterator[Event]:
    """Yield a counter for each class, of the requests that are not yet done."""
    changes = [(record.priority, record.queued_at, 1) for record in records]
    changes += [(r.priority, r.done_at, -1) for r in records if r.done_at is not None]
    depths: collections.Counter[int] = collections.Counter()
    for (priority, seconds), steps in itertools.groupby(sorted(changes), lambda c: c[:2]):
        depths[priority] += sum(step for *_, step in steps)
        value = {priority.name.lower(): depths[priority]}
        yield {"ph": "C", "pid": pid, "name": "depth", "ts": _microseconds(seconds), "args": value}


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


def _text(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()
