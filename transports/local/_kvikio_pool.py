"""The KvikIO engine's threads.

KvikIO's own pool is one FIFO for the whole process, and its futures can be neither cancelled nor
called back. So threads of ours call it, a chunk at a time. They share the GIL thousands of times a
second, so they take no lock: each step that they share is one call into C.
"""

import collections
import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable

from gpuio._runtime import threads
from gpuio.device import _gpu
from gpuio.transports import Host, Slice
from gpuio.transports.local import _kvikio
from gpuio.transports.local._kvikio import KvikioFile

CHUNK_BYTES = 8 << 20  # twice KvikIO's own best, which halves the hand-overs of the GIL
CHUNK_PIECES = 64


class Task:
    """A slice, as chunks. Workers take them from the front, and `stop` from the back."""

    def __init__(
        self,
        piece: Slice,
        file: KvikioFile,
        near: _gpu.Staging | None,
        report: Callable[["Task"], None],
    ) -> None:
        transfer = piece.transfer
        self.piece = piece
        self._file = file
        self._near = near
        self._report = report
        self._step = CHUNK_BYTES
        if transfer.count > 1:
            self._step = min(transfer.nbytes // transfer.count * CHUNK_PIECES, CHUNK_BYTES)
        self._starts = collections.deque(range(piece.start, piece.end, self._step))
        self.chunks = len(self._starts)
        self._retired = itertools.count(1)
        self._sizes: list[int] = []
        # Each place where it stopped short, and whether the file ended there, or else any error.
        self._gaps: list[tuple[int, bool, Exception | None]] = []

    def moved(self) -> int:
        return sum(self._sizes)

    def outcome(self) -> tuple[int, bool, Exception | None]:
        """As `Host.finished` takes it."""
        whole = self.piece.end, False, None
        position, at_end, error = min(self._gaps, key=lambda gap: gap[0], default=whole)
        return position - self.piece.start, at_end, error

    def stop(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._gaps.append((self._starts.pop(), False, None))
                self._retire()

    def do_next_chunk(self) -> None:
        try:
            position = start = self._starts.popleft()
        except IndexError:
            return
        transfer, file = self.piece.transfer, self._file
        end = min(start + self._step, self.piece.end)
        error = None
        try:
            _kvikio.enter(transfer.device)
            file.open()  # first: the threads that KvikIO starts then would inherit our cores
            _gpu.settle(self._near)
            move = file.write if transfer.write else file.read
            for offset, address, nbytes in transfer.pieces(start, end):
                moved = move(transfer.device, offset, address, nbytes)
                position += moved
                if moved < nbytes:
                    break
        except Exception as raised:
            error = raised.with_traceback(None)
            _kvikio.hand_over(transfer.device)
        self._sizes.append(position - start)
        if position < end:
            self._gaps.append((position, error is None, error))
            self.stop()
        self._retire()

    def _retire(self) -> None:
        if next(self._retired) == self.chunks:
            self._report(self)


class _Crew:
    """Threads that wake once for each call, and take a chunk from the first lane that has one."""

    def __init__(self, limit: int, lanes: tuple[collections.deque[Task], ...]) -> None:
        self._limit = limit
        self._lanes = lanes
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def hire(self, wanted: int) -> None:
        while len(self._threads) < min(wanted, self._limit):
            self._threads.append(threads.spawn("gpuio-kvikio", self._work))

    def call(self, times: int) -> None:
        for _ in range(times):
            self._calls.put(True)

    def dismiss(self, wait: bool) -> None:
        for _ in self._threads:
            self._calls.put(False)
        for thread in self._threads if wait else ():
            thread.join()

    def _work(self) -> None:
        while self._calls.get():
            while self._do_chunk() is self._lanes[0]:  # this call may have been for a later lane
                pass

    def _do_chunk(self) -> collections.deque[Task] | None:
        for lane in self._lanes:
            try:
                task = lane.popleft()
            except IndexError:
                continue
            task.do_next_chunk()
            return lane
        return None


class KvikioPool:
    """A mount's threads, started as they are needed: a crew for both lanes, and one for the urgent.

    KvikIO pins 16 MiB whenever more calls run at once than ever before, and every copy waits for
    that. So a burst of small reads must be served by threads that are already at work.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._lanes: dict[bool, collections.deque[Task]]  # a task is there once for each chunk
        self._lanes = {True: collections.deque(), False: collections.deque()}
        self._chunks = {True: 0, False: 0}
        # These threads spin in the driver, and a small read needs the GIL several times over. So
        # they leave it more cores than the native engine's do.
        threads = host.options.threads - host.options.threads // 6
        self._crew = _Crew(threads, (self._lanes[True], self._lanes[False]))
        self._runner = _Crew(1, (self._lanes[True],))

    def submit(self, piece: Slice, file: KvikioFile, on_done: Callable[[Task], None]) -> Task:
        """`on_done` is called under the context's lock."""
        host, urgent, device = self._host, piece.urgent, piece.transfer.device

        def finish(task: Task) -> None:
            self._chunks[urgent] -= task.chunks
            on_done(task)

        near = host.gpus.staging(device) if device >= 0 else None
        task = Task(piece, file, near, lambda task: host.post(functools.partial(finish, task)))
        for_runner = int(urgent and not self._chunks[True])
        self._runner.hire(urgent)
        self._crew.hire(sum(self._chunks.values()) + task.chunks - for_runner)
        self._chunks[urgent] += task.chunks
        self._lanes[urgent].extend([task] * task.chunks)
        self._runner.call(urgent)
        self._crew.call(task.chunks - for_runner)
        return task

    def is_busy(self) -> bool:
        return any(self._chunks.values())

    def close(self) -> None:
        for crew in (self._crew, self._runner):
            crew.dismiss(wait=not self.is_busy())  # else one is stuck
