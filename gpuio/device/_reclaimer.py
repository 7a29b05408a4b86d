"""A thread that gives memory back, once the GPU is done with it.

Arrays die on any thread, under any lock, the loop's included; and unpinning or unmapping can take a
second. So their finalisers only queue the work, on a queue that is safe to use there.
"""

import atexit
import collections
import contextlib
import gc
import queue
import threading
import time
from collections.abc import Callable

from gpuio._runtime import threads
from gpuio._runtime.fork import after_fork
from gpuio.device import _gpu

POLL_S = 0.001
RETRY_S = 0.05
EXIT_PATIENCE_S = 5.0

_Stream = tuple[int, int | None]
"""A GPU, and one of its streams, or None for them all."""
Marks = list[tuple[_Stream, int]]
"""Streams, and an event on each."""
_Chore = tuple[Marks, Callable[[], object]]
Later = Callable[[Callable[[], object], Marks], None]


class _Janitor:
    def __init__(self) -> None:
        self.chores: queue.SimpleQueue[_Chore | None] = queue.SimpleQueue()
        self.hiring = threading.Lock()
        self.thread: threading.Thread | None = None
        # A stream's events pass in order, so only the first in each line is ever asked about.
        self._lines: dict[_Stream, collections.deque[_Chore]] = {}
        self.retries: collections.deque[tuple[float, Callable[[], object]]] = collections.deque()

    def work(self) -> None:
        while self._take_new():
            while self.retries and self.retries[0][0] <= time.monotonic():
                self._advance([], self.retries.popleft()[1])
            for stream in list(self._lines):
                self._serve(stream)

    def _take_new(self) -> bool:
        """False when it is time to end."""
        idle_s = RETRY_S if self.retries else None
        try:
            chore = self.chores.get(timeout=POLL_S if self._lines else idle_s)
        except queue.Empty:
            return True
        if chore:
            self._advance(*chore)
        return chore is not None

    def _serve(self, stream: _Stream) -> None:
        line = self._lines[stream]
        while line:
            ((_, event), *others), action = line[0]
            if not _gpu.has_passed(stream[0], event):
                return
            line.popleft()
            self._advance(others, action)
        del self._lines[stream]

    def _advance(self, marks: Marks, action: Callable[[], object]) -> None:
        if marks:
            self._lines.setdefault(marks[0][0], collections.deque()).append((marks, action))
            return
        with contextlib.suppress(_gpu.DriverError):  # its context has failed, or is gone
            action()


_janitor = _Janitor()


def hire() -> Later:
    """Gives a function for finalisers, which has an action done once some events have passed.

    In a forked child that function does nothing: what the child inherits is not its own to free.
    """
    janitor = _janitor
    with janitor.hiring:
        if not janitor.thread:
            janitor.thread = threads.spawn("gpuio-janitor", janitor.work)
    return lambda action, marks: janitor.chores.put((marks, action))


def retry(action: Callable[[], object], later: Later, marks: Marks) -> None:
    """Have an action done a short while after some events have passed. Finalisers may call this."""
    later(lambda: _janitor.retries.append((time.monotonic() + RETRY_S, action)), marks)


def catch_up() -> None:
    """Wait until what is dead has been given back, unless that must wait for the GPU."""
    gc.collect()
    if _janitor.thread:
        _janitor.chores.put(([], (done := threading.Event()).set))
        done.wait(EXIT_PATIENCE_S)


@atexit.register
def _dismiss() -> None:
    """It must not be inside the driver as that is torn down."""
    if _janitor.thread:
        _janitor.chores.put(None)
        _janitor.thread.join(EXIT_PATIENCE_S)


def _in_child() -> None:
    global _janitor
    _janitor = _Janitor()


after_fork(_in_child)
