"""The threads that decode tiles. `csrc/queue.c` has their queue, and says which takes what."""

import functools
import sys
import threading

from gpuio._core import Core
from gpuio._runtime.thread_pool import Errands
from gpuio.chunked._assembly import TileJob
from gpuio.chunked._native import TileQueue

MIN_SHARE_BYTES = 256 << 10
"""Less work than this is not worth waking another thread."""
LINGER_S = 0.1
"""An idle thread waits here this long, since that makes it much cheaper to wake than its pool."""


class DecoderThreads:
    """Up to `limit` threads, and their queue of tiles. It is used under the context's lock."""

    def __init__(self, core: Core, limit: int) -> None:
        self._core, self._pool, self._queue = core, Errands(limit), TileQueue(limit)

    def add(self, job: TileJob) -> None:
        """Queue a tile. Its operation is woken once nothing touches its memory any more."""
        if sys.is_finalizing():  # The other threads never get the GIL again, so this one works.
            self._queue = TileQueue(1)
        wanted = max(min(job.chunk_count, job.work_bytes // MIN_SHARE_BYTES), 1)
        for _ in range(self._queue.add(job, wanted)):
            serve = functools.partial(self._serve, self._queue, threading.get_ident())
            self._core.runtime.run_in_thread(serve, self._pool)

    def remove(self, job: TileJob) -> bool:
        """Take a tile out of the queue. Return False if a thread has begun it."""
        return self._queue.remove(job)

    def close(self) -> None:
        """Let each thread end as soon as it has nothing to do."""
        self._queue.close()
        self._pool.close()

    def _serve(self, queue: TileQueue, starter: int) -> None:
        # A simulator makes this call on the starter's own thread, which must not wait here.
        queue.serve(LINGER_S if threading.get_ident() != starter else 0, self._finish)

    def _finish(self, jobs: list[TileJob]) -> None:
        """On one of the threads: finish tiles whose chunks have all been placed."""
        for job in jobs:
            job.finish()
        self._core.post(functools.partial(_wake_all, jobs))


def _wake_all(jobs: list[TileJob]) -> None:
    for job in jobs:
        job.is_done = True
        job.op.wake()
