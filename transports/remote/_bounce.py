"""Bounce buffers in host memory, for a buffer that a link cannot use directly.

The native engine does the copies, so they share the context's pinned staging, its copy kernel and
its lanes.
"""

import asyncio
import functools
from concurrent.futures import Future

import numpy as np

from gpuio.device import Pages
from gpuio.transports import Host, Slice, Source, Transfer
from gpuio.transports.engine import FinishedCallback, WorkerPool, WorkerPools, _engine, with_reason
from gpuio.transports.remote.wire import MAX_FABRIC_BYTES

MAX_IDLE_BOUNCE_BUFFERS = 8
MAX_BOUNCE_THREADS = 8


class BounceBufferPool(WorkerPools):
    """One context's buffers. Call `acquire`, `release` and `copy` on the transport's own thread."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._idle: list[Pages] = []
        self._pool: WorkerPool | None = None
        self._copies: dict[Slice, tuple[Transfer, Future[None]]] = {}

    def acquire(self) -> Pages:
        return self._idle.pop() if self._idle else Pages(MAX_FABRIC_BYTES)

    def release(self, bounce: Pages) -> None:
        if len(self._idle) < MAX_IDLE_BOUNCE_BUFFERS:
            self._idle.append(bounce)

    async def copy(
        self, source: Source, slice_: Slice, spans: list[tuple[int, int]], bounce: Pages
    ) -> None:
        """Copy between spans of a slice's buffer and the start of `bounce`, in its direction."""
        original = slice_.transfer
        addresses, sizes = np.array(spans, np.int64).T
        ends = np.cumsum(sizes)
        table = np.array([ends - sizes, addresses, ends]) if len(spans) > 1 else None
        copy = Slice()
        copy.start, copy.end, copy.urgent = 0, int(ends[-1]), slice_.urgent
        copy.transfer = Transfer(
            original.write, original.device, (original, bounce), copy.end, 0, spans[0][0], table
        )
        done: Future[None] = Future()
        self._host.post(functools.partial(self._start, source, original, copy, bounce, done))
        await asyncio.wrap_future(done)

    def close(self) -> None:
        self._idle.clear()
        super().close()

    def _start(
        self, source: Source, original: Transfer, copy: Slice, bounce: Pages, done: Future[None]
    ) -> None:
        if not done.set_running_or_notify_cancel():  # The transport has been closed.
            return
        copy.transfer.route = original.route
        self._copies[copy] = original, done
        try:
            self._pool = self._pool or self.new_pool(
                min(self._host.options.threads, MAX_BOUNCE_THREADS)
            )
            # The engine never finishes such a job within `submit`, so `_finished` always runs.
            file = _engine.open_memory(bounce.address, copy.end, _engine.BY_CPU)
            self.submit(self._pool, file, source, copy, original.device)
        except Exception as error:
            self._finished(copy, 0, False, error)

    def _reporter(self) -> FinishedCallback:
        return self._finished

    def _finished(self, copy: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        original, done = self._copies.pop(copy)
        copy.state = None
        original.route = with_reason(original.route, copy.transfer.route.reason)
        if error:
            done.set_exception(error)
        else:
            done.set_result(None)
