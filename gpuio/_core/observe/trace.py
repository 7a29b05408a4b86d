"""Records requests, for assertions and for Perfetto."""

import collections
import json
import operator
import os
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Protocol, Self

from gpuio._core.observe import perfetto
from gpuio._core.observe.trace_record import Record, record_of
from gpuio._core.operation_info import SHUTDOWN, OperationInfo
from gpuio._runtime import gil
from gpuio._runtime.signals import DeferSignals


class Traceable(Protocol):
    """The part of a `Dispatcher` that a trace uses."""

    lock: threading.RLock
    clock: Callable[[], float]
    recorders: tuple[Callable[[OperationInfo, float], None], ...]

    @property
    def live(self) -> Collection[OperationInfo]: ...


class Trace:
    """The records of a context's requests, from `Context.trace`.

    It records until its `with` block ends or it is stopped, and can be read at any time.

    In Perfetto, each target is a process, with a track and a queue depth for each priority class.
    A request shows as *queued*, then *moving*, and a mark for its end. Select it to see its source,
    its route and its error. The clock is `Context.time`.
    """

    def __init__(self, limit: int | None) -> None:
        if limit is not None and operator.index(limit) < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        self.dropped = 0
        """How many of the oldest requests were dropped, to keep within the limit."""
        self._done: collections.deque[Record] = collections.deque(maxlen=limit)
        self._unfinished: list[Record] = []  # These had not ended when it was stopped.
        self._until = -float("inf")
        self._dispatchers: weakref.WeakSet[Traceable] = weakref.WeakSet()

    @property
    def requests(self) -> list[Record]:
        """The requests that have ended, in that order, and then the others, in order of arrival."""
        live = [record for each in list(self._dispatchers) for record in self._live_records(each)]
        done = list(self._done)
        # A request may have ended on another thread since `live` was taken.
        ended = {record.id for record in done} if live else ()
        rest = [record for record in self._unfinished + live if record.id not in ended]
        return done + sorted(rest, key=lambda record: record.id)

    def stop(self) -> None:
        """Stop recording. Requests that have not ended are kept as they stand."""
        for dispatcher in list(self._dispatchers):
            with DeferSignals(), dispatcher.lock:
                self._unfinished += self._live_records(dispatcher)
                dispatcher.recorders = tuple(r for r in dispatcher.recorders if r != self._add)
                self._dispatchers.discard(dispatcher)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as a JSON file in the Trace Event Format, which ui.perfetto.dev opens.

        This blocks, so on a busy loop call it through `asyncio.to_thread`.

        Args:
            path: The file to write, in place of any that has this name.

        Raises:
            OSError: The file cannot be written.
        """
        with gil.taking_turns():  # The application may call this on a thread, beside its loop.
            events = list(map(json.dumps, gil.paced(perfetto.events(self.requests, self._until))))
            with open(path, "w", encoding="utf-8") as file:
                file.write('{"traceEvents": [')
                for part in gil.paced_slices(len(events)):
                    file.write(", " * bool(part.start) + ", ".join(events[part]))
                file.write("]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _attach(self, dispatcher: Traceable) -> None:
        """Begin to record a context's requests. A simulator attaches one trace to many."""
        with DeferSignals(), dispatcher.lock:
            dispatcher.recorders += (self._add,)
            self._dispatchers.add(dispatcher)

    def _add(self, op: OperationInfo, now: float) -> None:
        if op.verb != SHUTDOWN:
            self.dropped += len(self._done) == self._done.maxlen
            self._done.append(record_of(op, now))

    def _live_records(self, dispatcher: Traceable) -> list[Record]:
        with DeferSignals(), dispatcher.lock:
            now = dispatcher.clock()
            live = [record_of(op, now) for op in list(dispatcher.live) if op.verb != SHUTDOWN]
        if live:
            self._until = max(self._until, now)
        return live
