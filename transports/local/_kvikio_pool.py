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

from gpuio.transports import Host, Slice
from gpuio.transports.local import _kvikio
from gpuio.transports.local._kvikio import KvikioFile

CHUNK_BYTES = 8 << 20  # twice KvikIO's own best, which halves the hand-overs of the GIL
CHUNK_PIECES = 64


class Task:
    """A slice, as chunks. Workers take them from the front, and `stop` from the back."""

    def __init__(self, piece: Slice, file: KvikioFile, report: Callable[["Task"], None]) -> None:
        transfer = piece.transfer
        self.piece = piece
        self._file = file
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
        first = min(self._gaps, key=lambda gap: gap[0], default=(self.piece.end, False, None))
        return first[0] - self.piece.start, first[1], first[2]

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
        transfer, file, end = (
            self.piece.transfer,
            self._file,
            min(start + self._step, self.piece.end),
        )
        error = None
        try:
            _kvikio.enter(transfer.device)
            for offset, address, nbytes in transfer.pieces(start, end):
                # To KvikIO the end of the file is an error.
                there = nbytes if transfer.write else file.available(offset, nbytes)
                if there:
                    file.move(transfer.write, transfer.device, offset, address, there)
                position += there
                if there < nbytes:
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


class _Lane:
    def __init__(self) -> None:
        self.turns: queue.SimpleQueue[Task | None] = queue.SimpleQueue()  # one for each chunk
        self.threads: list[threading.Thread] = []
        self.chunks = 0

    def work(self) -> None:
        while task := self.turns.get():
            task.do_next_chunk()


class KvikioPool:
    """A mount's threads. Each lane has its own, started as they are needed."""

    def __init__(self, host: Host) -> None:
        self._host = host
        # These threads spin in the driver, and a small read needs the GIL several times over. So
        # they leave it more cores than the native engine's do.
        threads = host.options.threads
        self._limit = max(threads * 4 // 5, min(threads, 4))
        self._lanes = {urgent: _Lane() for urgent in (True, False)}

    def submit(self, piece: Slice, file: KvikioFile, on_done: Callable[[Task], None]) -> Task:
        """`on_done` is called under the context's lock."""
        lane = self._lanes[piece.urgent]

        def finish(task: Task) -> None:
            lane.chunks -= task.chunks
            on_done(task)

        task = Task(piece, file, lambda task: self._host.post(functools.partial(finish, task)))
        while len(lane.threads) < min(lane.chunks + task.chunks, self._limit):
            thread = threading.Thread(target=lane.work, name="gpuio-kvikio", daemon=True)
            thread.start()
            lane.threads.append(thread)
        lane.chunks += task.chunks
        for _ in range(task.chunks):
            lane.turns.put(task)
        return task

    def is_busy(self) -> bool:
        return any(lane.chunks for lane in self._lanes.values())

    def close(self) -> None:
        for lane in self._lanes.values():
            for _ in lane.threads:
                lane.turns.put(None)
            for thread in () if lane.chunks else lane.threads:  # else one is stuck
                thread.join()
