"""The threads that decode tiles.

A thread takes the oldest tile that nobody has begun. If there is none, it helps with the tile that
has the most chunks left. So in a long read each thread has a tile to itself, and takes the GIL only
between two tiles. But a small read, and the end of a long one, still use every thread.
"""

import collections
import functools
import sys
import threading
from collections.abc import Callable

from gpuio._runtime.runtime import Runtime
from gpuio._runtime.thread_pool import Errands
from gpuio.chunked._assembly import TileJob
from gpuio.chunked._native import BufferPool
from gpuio.chunked._staging import TileStaging
from gpuio.device import HOST, Scratch, ScratchSize

MIN_SHARE_BYTES = 256 << 10
"""Less work than this is not worth waking another thread."""
LINGER_S = 0.1
"""An idle thread waits here this long, since that makes it much cheaper to wake than its pool."""


class DecoderThreads:
    """Up to `limit` threads, and their queue of tiles. Any thread may use it."""

    def __init__(
        self,
        runtime: Runtime,
        limit: int,
        buffers: BufferPool,
        allocate: Callable[[ScratchSize], Scratch],
    ) -> None:
        self._runtime, self._limit, self._pool = runtime, limit, Errands(limit)
        self._buffers, self._allocate = buffers, allocate
        self._lock = threading.Lock()
        self._waiting = collections.deque[TileJob]()
        self._running: list[TileJob] = []
        self._threads, self._is_closed = 0, False
        self._idle: list[threading.Lock] = []
        """Each idle thread waits to acquire one of these. The last has the warmest caches."""
        self._stagings = collections.defaultdict[int, list[TileStaging]](list)
        """The idle ones of each GPU. A thread makes one only if there is none."""

    def add(self, job: TileJob) -> None:
        """Queue a tile. A thread calls its `on_done` once nothing touches its memory any more."""
        wanted = max(min(job.unclaimed(), job.work_bytes // MIN_SHARE_BYTES), 1)
        with self._lock:
            self._waiting.append(job)
            if sys.is_finalizing():  # The other threads never run again, so the pool uses this one.
                started = 1
            else:
                while wanted and self._idle:
                    self._idle.pop().release()
                    wanted -= 1
                started = min(wanted, self._limit - self._threads)
            self._threads += started
        for _ in range(started):
            serve = functools.partial(self._serve, threading.get_ident())
            self._runtime.run_in_thread(serve, self._pool)

    def remove(self, job: TileJob) -> bool:
        """Take a tile out of the queue. Return False if a thread has begun it."""
        with self._lock:
            if is_waiting := job in self._waiting:
                self._waiting.remove(job)
        return is_waiting

    def close(self) -> None:
        """Let each thread end as soon as it has nothing to do."""
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().release()
        self._pool.close()
        self._stagings.clear()

    def _serve(self, starter: int) -> None:
        # A simulator makes this call on the starter's own thread, which must not wait here.
        may_linger = threading.get_ident() != starter
        wakeup = threading.Lock()
        wakeup.acquire()
        while True:
            with self._lock:
                if not (job := self._choose()):
                    if self._is_closed or not may_linger:
                        self._threads -= 1
                        return
                    self._idle.append(wakeup)
            if job:
                self._work_on(job)
            else:
                may_linger = self._wait(wakeup)

    def _choose(self) -> TileJob | None:
        """Under the lock: return the tile that this thread is to work on, if there is one."""
        if self._waiting:
            self._running.append(job := self._waiting.popleft())
            if job.device is not None and job.device != HOST:
                idle = self._stagings[job.device]
                job.staging = idle.pop() if idle else TileStaging(job.device, self._allocate)
        elif not self._running or not (job := max(self._running, key=_unclaimed)).unclaimed():
            return None
        job.thread_count += 1
        return job

    def _work_on(self, job: TileJob) -> None:
        job.work(self._buffers)
        with self._lock:
            job.thread_count -= 1
            if job.thread_count:
                return
            self._running.remove(job)
        job.finish()
        if job.staging and job.device is not None and not (job.error or job.staging.is_oversized):
            self._stagings[job.device].append(job.staging)
        job.staging, job.is_done = None, True
        assert job.on_done
        job.on_done()

    def _wait(self, wakeup: "threading.Lock") -> bool:
        """Wait as an idle thread. Return False if the wait has ended for lack of work."""
        if wakeup.acquire(timeout=LINGER_S):
            return True
        with self._lock:
            if wakeup.acquire(blocking=False):  # It was woken just as the time ran out.
                return True
            self._idle.remove(wakeup)
            return False


def _unclaimed(job: TileJob) -> int:
    return job.unclaimed()
