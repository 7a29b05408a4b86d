"""The KvikIO engine.

KvikIO's own pool is one FIFO for the whole process, and its futures can be neither cancelled nor
called back. So threads of ours call its synchronous functions, a chunk at a time, and its
process-wide settings are left alone.
"""

import collections
import ctypes
import errno
import functools
import importlib
import itertools
import os
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuio.device import _cuda, status_error
from gpuio.transports import Host, Slice

CHUNK_BYTES = 4 << 20
CHUNK_PIECES = 64
PROBE_BYTES = 4096

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def load() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise ImportError("KvikIO needs the NVIDIA driver, even for host memory") from None
    try:
        importlib.import_module("kvikio.defaults")
        return importlib.import_module("kvikio")
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(
            f"KvikIO cannot be imported ({error}): install gpuio's extra cu12 or cu13"
        ) from None


def summary(error: Exception) -> str:
    """KvikIO's message, without the place in its source."""
    return re.sub(r"\s*at:? \S+:\d+", "", str(error)).strip()


def as_os_error(error: Exception) -> OSError | None:
    """KvikIO raises RuntimeError for everything; its message may tell more."""
    codes = (code for code in _DISK_ERRORS if os.strerror(code) in str(error))
    return next((OSError(code, os.strerror(code)) for code in codes), None)


class _Span:
    """Bare memory, in the form that KvikIO takes."""

    def __init__(self, protocol: str, address: int, nbytes: int) -> None:
        interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        setattr(self, protocol, interface)


class KvikioFile:
    """KvikIO's handle on a file that we have open. Every method may block."""

    def __init__(self, fd: int, writable: bool) -> None:
        self._fd = fd
        self._size = 0
        self._file = load().CuFile(f"/proc/self/fd/{fd}", "r+" if writable else "r")

    def move(self, write: bool, device: int, offset: int, address: int, nbytes: int) -> int:
        file = self._file
        if device < 0:
            array = np.asarray(_Span("__array_interface__", address, nbytes))
            return int((file.write if write else file.read)(array, nbytes, offset, nbytes))
        span = _Span("__cuda_array_interface__", address, nbytes)
        return int((file.raw_write if write else file.raw_read)(span, nbytes, offset))

    def available(self, offset: int, nbytes: int) -> int:
        """How much of a range the file holds."""
        if offset + nbytes > self._size:
            self._size = os.fstat(self._fd).st_size
        return max(min(nbytes, self._size - offset), 0)

    def probe(self, device: int) -> bool:
        """Read a block into GPU memory. False if the file is empty, so that it proves nothing."""
        nbytes = self.available(0, PROBE_BYTES)
        if nbytes and self.move(False, device, 0, _scratch(device), nbytes) != nbytes:
            raise RuntimeError("the probe read came short")
        return bool(nbytes)

    def close(self) -> None:
        self._file.close()


def enter(device: int) -> None:
    """KvikIO's synchronous functions need the GPU's context to be current."""
    if device >= 0 and (status := _cuda.enter(device)):
        raise status_error(status)


def hand_over(device: int) -> None:
    """Before another engine takes a transfer: wait for the default stream, as KvikIO would have."""
    if device >= 0:
        _cuda.await_default_stream()


@functools.cache
def _scratch(device: int) -> int:
    if address := _cuda.allocate(PROBE_BYTES):
        return address
    raise RuntimeError("no GPU memory for the probe read")


class Task:
    """A slice in the pool. What changes is guarded by the pool's lock."""

    def __init__(self, piece: Slice, file: KvikioFile, report: Callable[["Task"], None]) -> None:
        self.piece = piece
        self.file = file
        self.report = report
        self.cursor = piece.start
        self.limit = piece.end
        """Nothing beyond this is begun. Everything before it is done when the task is reported."""
        self.claims = 0
        self.done = 0
        self.at_end = False
        self.error: Exception | None = None

    def moved(self) -> int:
        return self.done


_Chunk = list[tuple[int, int, int]]


class KvikioPool:
    """A mount's threads: some for both lanes, and one that is kept for the urgent lane."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._changed = threading.Condition(threading.Lock())
        self._urgent: collections.deque[Task] = collections.deque()
        self._bulk: collections.deque[Task] = collections.deque()
        self._threads: list[threading.Thread] = []
        self._in_bulk = self._tasks = 0
        self._closing = False

    def submit(self, task: Task) -> None:
        while len(self._threads) <= self._host.options.threads:
            thread = threading.Thread(target=self._work, name="gpuio-kvikio", daemon=True)
            thread.start()
            self._threads.append(thread)
        with self._changed:
            (self._urgent if task.piece.urgent else self._bulk).append(task)
            self._tasks += 1
            self._changed.notify()

    def stop(self, task: Task) -> None:
        with self._changed:
            if task.cursor < task.limit:
                task.limit = task.cursor
                self._retire(task)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            stuck = self._tasks
        for thread in () if stuck else self._threads:
            thread.join()

    def _work(self) -> None:
        while self._do_next_chunk():
            pass

    def _do_next_chunk(self) -> bool:
        with self._changed:
            while not (task := self._next_task()):
                if self._closing:
                    return False
                self._changed.wait()
            start, chunk = task.cursor, self._claim(task)
            end = task.cursor
            if self._next_task():
                self._changed.notify()

        moved, error = _move(task, chunk)
        with self._changed:
            self._in_bulk -= not task.piece.urgent
            task.claims -= 1
            task.done += moved
            if start + moved < min(end, task.limit):
                task.limit, task.error, task.at_end = start + moved, error, error is None
            self._retire(task)
        return True

    def _next_task(self) -> Task | None:
        for lane in (self._urgent, self._bulk):
            while lane and lane[0].cursor >= lane[0].limit:
                lane.popleft()
        if self._urgent:
            return self._urgent[0]
        return self._bulk[0] if self._bulk and self._in_bulk < self._host.options.threads else None

    def _claim(self, task: Task) -> _Chunk:
        pieces = task.piece.transfer.pieces(task.cursor, min(task.cursor + CHUNK_BYTES, task.limit))
        chunk = list(itertools.islice(pieces, CHUNK_PIECES))
        task.cursor += sum(nbytes for _, _, nbytes in chunk)
        task.claims += 1
        self._in_bulk += not task.piece.urgent
        return chunk

    def _retire(self, task: Task) -> None:
        if task.cursor >= task.limit and not task.claims:
            self._tasks -= 1
            self._host.post(functools.partial(task.report, task))


def _move(task: Task, chunk: _Chunk) -> tuple[int, Exception | None]:
    transfer, file, moved = task.piece.transfer, task.file, 0
    try:
        enter(transfer.device)
        for offset, address, nbytes in chunk:
            # To KvikIO the end of the file is an error, and cuFile may leave junk beyond it.
            there = nbytes if transfer.write else file.available(offset, nbytes)
            if (
                there
                and file.move(transfer.write, transfer.device, offset, address, there) != there
            ):
                raise RuntimeError("the transfer came short")
            moved += there
            if there < nbytes:
                break
    except Exception as error:
        hand_over(transfer.device)
        return moved, error.with_traceback(None)
    return moved, None
