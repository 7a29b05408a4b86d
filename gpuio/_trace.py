"""Records requests, for assertions and for Perfetto."""

import collections
import json
import operator
import os
import weakref
from typing import Self

from gpuio import _perfetto
from gpuio._dispatcher import Dispatcher
from gpuio._interrupts import HeldBack
from gpuio._operation import LEAVE, Operation
from gpuio._record import Record, record_of


class Trace:
    """What `Context.trace` gives. It records until it is left or stopped, and can be read at any
    time."""

    def __init__(self, limit: int | None) -> None:
        if limit is not None and operator.index(limit) < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        self.dropped = 0
        """How many of the oldest requests were let go, to keep within the limit."""
        self._done: collections.deque[Record] = collections.deque(maxlen=limit)
        self._unfinished: list[Record] = []  # when it was stopped
        self._until = -float("inf")
        self._dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()

    @property
    def requests(self) -> list[Record]:
        """In the order that they ended, and then those that have not, in the order they came."""
        live = [record for each in list(self._dispatchers) for record in self._look_at(each)]
        done = list(self._done)
        ended = {record.id for record in done} if live else ()  # meanwhile, on another thread
        rest = [record for record in self._unfinished + live if record.id not in ended]
        return done + sorted(rest, key=lambda record: record.id)

    def stop(self) -> None:
        for dispatcher in list(self._dispatchers):
            with HeldBack(), dispatcher.lock:
                self._unfinished += self._look_at(dispatcher)
                dispatcher.recorders = tuple(r for r in dispatcher.recorders if r != self._add)
                self._dispatchers.discard(dispatcher)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that ui.perfetto.dev opens. This blocks."""
        text = json.dumps({"traceEvents": list(_perfetto.events(self.requests, self._until))})
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _attach(self, dispatcher: Dispatcher) -> None:
        with HeldBack(), dispatcher.lock:
            dispatcher.recorders += (self._add,)
            self._dispatchers.add(dispatcher)

    def _add(self, op: Operation, now: float) -> None:
        if op.verb != LEAVE:
            self.dropped += len(self._done) == self._done.maxlen
            self._done.append(record_of(op, now))

    def _look_at(self, dispatcher: Dispatcher) -> list[Record]:
        with HeldBack(), dispatcher.lock:
            now = dispatcher.clock()
            live = [record_of(op, now) for op in dispatcher.look_at_live() if op.verb != LEAVE]
        if live:
            self._until = max(self._until, now)
        return live
