"""The threads of the KvikIO engine.

KvikIO's own pool is one FIFO for the whole process, and its futures have neither a cancel nor a
callback. So our own threads make its synchronous calls, one chunk at a time. They hand the GIL over
thousands of times a second, so they take no lock besides. Each step on shared state is instead one
call into C, such as `deque.popleft`, which the GIL makes atomic.

One thread is kept for the small lane. All of them need the GIL between chunks, so busy Python slows
this engine, and not the native one.
"""

import collections
import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable
from typing import TypeAlias

from gpuio._runtime import threads
from gpuio.device import _gpu
from gpuio.transports import Host, Slice
from gpuio.transports.local import _kvikio
from gpuio.transports.local._kvikio import KvikioFile

# This is twice the size that is best for KvikIO alone, which halves the hand-overs of the GIL.
KVIKIO_CHUNK_BYTES = 8 << 20
KVIKIO_CHUNK_PIECES = 64


class KvikioJob:
    """A slice, cut into chunks. Workers take them from the front, and `stop` from the back."""

    def __init__(
        self,
        slice_: Slice,
        file: KvikioFile,
        staging: _gpu.Staging | None,
        on_done: Callable[["KvikioJob"], None],
    ) -> None:
        """`staging` serves only to move workers to the cores of its GPU's NUMA node.

        `on_done` is called once, by whichever thread retires the last chunk.
        """
        transfer = slice_.transfer
        self.slice_ = slice_
        self._file = file
        self._staging = staging
        self._on_done = on_done
        self._chunk_bytes = KVIKIO_CHUNK_BYTES
        if transfer.count > 1:
            mean_piece_bytes = transfer.nbytes // transfer.count
            self._chunk_bytes = min(mean_piece_bytes * KVIKIO_CHUNK_PIECES, KVIKIO_CHUNK_BYTES)
        self._chunk_starts = collections.deque(range(slice_.start, slice_.end, self._chunk_bytes))
        self.chunk_count = len(self._chunk_starts)
        self._retired = itertools.count(1)
        self._moved_by_chunk: list[int] = []
        self._gaps: list[tuple[int, bool, Exception | None]] = []
        """Where each incomplete chunk stopped, whether the file ended there, and any error."""

    def moved(self) -> int:
        return sum(self._moved_by_chunk)

    def outcome(self) -> tuple[int, bool, Exception | None]:
        """Return the arguments of `Host.finished`. Only the bytes before the first gap count."""
        no_gap = self.slice_.end, False, None
        position, at_end, error = min(self._gaps, key=lambda gap: gap[0], default=no_gap)
        return position - self.slice_.start, at_end, error

    def stop(self) -> None:
        """Retire every chunk that no worker has taken."""
        with contextlib.suppress(IndexError):
            while True:
                self._gaps.append((self._chunk_starts.pop(), False, None))
                self._retire_chunk()

    def run_next_chunk(self) -> None:
        try:
            position = start = self._chunk_starts.popleft()
        except IndexError:  # The job has been stopped.
            return
        transfer, file = self.slice_.transfer, self._file
        end = min(start + self._chunk_bytes, self.slice_.end)
        error = None
        try:
            _kvikio.enter_device(transfer.device)
            # KvikIO may start threads as it opens a file, and they would inherit this thread's CPU
            # affinity. So the file is opened before this thread moves to the GPU's cores.
            file.open()
            _gpu.bind_thread(self._staging)
            move = file.write if transfer.write else file.read
            for offset, address, nbytes in transfer.pieces(start, end):
                moved = move(transfer.device, offset, address, nbytes)
                position += moved
                if moved < nbytes:
                    break
        except Exception as raised:
            error = raised.with_traceback(None)
            _kvikio.wait_for_default_stream(transfer.device)
        self._moved_by_chunk.append(position - start)
        if position < end:
            self._gaps.append((position, error is None, error))
            self.stop()
        self._retire_chunk()

    def _retire_chunk(self) -> None:
        if next(self._retired) == self.chunk_count:
            self._on_done(self)


_Lane: TypeAlias = collections.deque[KvikioJob]
"""A job stands in its lane once for each of its chunks."""


class _ThreadGroup:
    """For each wake-up, one of these threads takes a chunk from the first lane that has any."""

    def __init__(self, max_threads: int, lanes: tuple[_Lane, ...]) -> None:
        self._max_threads = max_threads
        self._lanes = lanes
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends a thread.
        self._threads: list[threading.Thread] = []

    def grow_to(self, count: int) -> None:
        while len(self._threads) < min(count, self._max_threads):
            self._threads.append(threads.spawn("gpuio-kvikio", self._work))

    def wake(self, times: int) -> None:
        for _ in range(times):
            self._wakeups.put(True)

    def shutdown(self, wait: bool) -> None:
        for _ in self._threads:
            self._wakeups.put(False)
        for thread in self._threads if wait else ():
            thread.join()

    def _work(self) -> None:
        while self._wakeups.get():
            # The wake-up may be the large lane's, so a chunk of the small lane does not use it up.
            while self._run_chunk() is self._lanes[0]:
                pass

    def _run_chunk(self) -> _Lane | None:
        """Run one chunk, and return the lane that it came from."""
        for lane in self._lanes:
            try:
                job = lane.popleft()
            except IndexError:
                continue
            job.run_next_chunk()
            return lane
        return None


class KvikioPool:
    """A mount's threads: a group that serves both lanes, and one reserved for the small lane.

    They start as they are needed. KvikIO pins 16 MiB whenever more calls run at once than ever
    before, and every copy waits for that. So a burst of small reads must be served by threads that
    are already at work.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        # The keys of both are the values of `Slice.urgent`.
        self._lanes: dict[bool, _Lane] = {True: collections.deque(), False: collections.deque()}
        self._chunks_in_flight = {True: 0, False: 0}
        # These threads spin in the driver, and a small read needs the GIL several times over. So
        # they leave more cores free than the native engine's do.
        max_threads = host.options.threads - host.options.threads // 6
        self._shared = _ThreadGroup(max_threads, (self._lanes[True], self._lanes[False]))
        self._reserved = _ThreadGroup(1, (self._lanes[True],))

    def submit(
        self, slice_: Slice, file: KvikioFile, on_done: Callable[[KvikioJob], None]
    ) -> KvikioJob:
        """Queue a slice in its lane. `on_done` is called under the context's lock."""
        host, urgent, device = self._host, slice_.urgent, slice_.transfer.device
        in_flight = self._chunks_in_flight

        def finish(job: KvikioJob) -> None:
            in_flight[urgent] -= job.chunk_count
            on_done(job)

        staging = host.gpus.staging(device) if device >= 0 else None
        job = KvikioJob(
            slice_, file, staging, lambda job: host.post(functools.partial(finish, job))
        )
        # If the reserved thread is idle, it takes the first chunk of a job in the small lane.
        shared_chunks = job.chunk_count - (urgent and not in_flight[True])
        self._reserved.grow_to(urgent)
        self._shared.grow_to(sum(in_flight.values()) + shared_chunks)
        in_flight[urgent] += job.chunk_count
        self._lanes[urgent].extend([job] * job.chunk_count)
        self._reserved.wake(urgent)
        self._shared.wake(shared_chunks)
        return job

    def is_busy(self) -> bool:
        return any(self._chunks_in_flight.values())

    def close(self) -> None:
        # If a chunk is still in flight now, its thread is stuck, and must not be waited for.
        for group in (self._shared, self._reserved):
            group.shutdown(wait=not self.is_busy())
