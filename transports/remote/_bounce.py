"""Host memory that stands in for a buffer that a link cannot have, and the copies between the two.

Those are the native engine's, so they share the context's pinned staging, its copy kernel and its
urgent lane.
"""

import asyncio
import functools
from concurrent.futures import Future

import numpy as np

from gpuio.device import Pages
from gpuio.transports import Host, Slice, Source, Transfer
from gpuio.transports.engine import Report, WorkerPool, WorkerPools, _engine, with_reason
from gpuio.transports.remote.wire import MAX_FABRIC_BYTES

MOST_IDLE = 8
MOST_THREADS = 8


class Bouncer(WorkerPools):
    """One context's. `take`, `give_back` and `copy` are for the transport's own thread."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._idle: list[Pages] = []
        self._pool: WorkerPool | None = None
        self._copies: dict[Slice, tuple[Transfer, Future[None]]] = {}

    def take(self) -> Pages:
        return self._idle.pop() if self._idle else Pages(MAX_FABRIC_BYTES)

    def give_back(self, bounce: Pages) -> None:
        if len(self._idle) < MOST_IDLE:
            self._idle.append(bounce)

    async def copy(
        self, source: Source, piece: Slice, spans: list[tuple[int, int]], bounce: Pages
    ) -> None:
        """In the slice's direction, between these spans of its buffer and the start of `bounce`."""
        whole = piece.transfer
        addresses, sizes = np.array(spans, np.int64).T
        ends = np.cumsum(sizes)
        table = np.array([ends - sizes, addresses, ends]) if len(spans) > 1 else None
        job = Slice()
        job.start, job.end, job.urgent = 0, int(ends[-1]), piece.urgent
        job.transfer = Transfer(
            whole.write, whole.device, (whole, bounce), job.end, 0, spans[0][0], table
        )
        done: Future[None] = Future()
        self._host.post(functools.partial(self._start, source, whole, job, bounce, done))
        await asyncio.wrap_future(done)

    def close(self) -> None:
        self._idle.clear()
        super().close()

    def _start(
        self, source: Source, whole: Transfer, job: Slice, bounce: Pages, done: Future[None]
    ) -> None:
        if not done.set_running_or_notify_cancel():  # the transport has been closed
            return
        job.transfer.route = whole.route
        self._copies[job] = whole, done
        try:
            self._pool = self._pool or self.new_pool(min(self._host.options.threads, MOST_THREADS))
            # The engine does no job on such memory within the call, so `_finished` hears of all.
            file = _engine.open_memory(bounce.address, job.end, _engine.BY_CPU)
            self.submit(self._pool, file, source, job, whole.device)
        except Exception as error:
            self._finished(job, 0, False, error)

    def _reporter(self) -> Report:
        return self._finished

    def _finished(self, job: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        whole, done = self._copies.pop(job)
        job.state = None
        whole.route = with_reason(whole.route, job.transfer.route.reason)
        if error:
            done.set_exception(error)
        else:
            done.set_result(None)
