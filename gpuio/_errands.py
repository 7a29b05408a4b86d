"""Threads for calls that may block for ever.

ThreadPoolExecutor would not do: the interpreter joins its threads at exit, stuck or not.
"""

import collections
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuio import _daemons

T = TypeVar("T")

IDLE_S = 10.0


class Errands:
    """Runs calls in order of arrival. A thread starts whenever all are busy, up to a limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._changed = threading.Condition(threading.Lock())
        self._waiting: collections.deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]]
        self._waiting = collections.deque()
        self._threads = self._idle = 0
        self._closed = False

    def run(self, function: Callable[..., T], *args: object) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._waiting.append((future, function, args))
            hire = len(self._waiting) > self._idle and self._threads < self._limit
            hire |= sys.is_finalizing()  # those that are idle will never wake
            self._threads += hire
            self._changed.notify()
        if hire:
            try:
                _daemons.spawn("gpuio-errands", self._work)
            except RuntimeError:  # the interpreter is exiting, or out of threads
                self._work(patience_s=0)
        return future

    def close(self) -> None:
        """Let each thread end as soon as it has nothing to do."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def join(self, patience_s: float) -> None:
        """After `close`: wait until every call has ended, and its arguments have been let go."""
        with self._changed:
            self._changed.wait_for(lambda: not self._threads, patience_s)

    def _work(self, patience_s: float = IDLE_S) -> None:
        while self._run_next(patience_s):
            pass

    def _run_next(self, patience_s: float) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._waiting or self._closed, patience_s)
            self._idle -= 1
            if not self._waiting:
                self._threads -= 1
                if self._closed:
                    self._changed.notify_all()
                return False
            future, function, args = self._waiting.popleft()
        if future.set_running_or_notify_cancel():
            try:
                result = function(*args)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        return True


def start_on_a_thread(function: Callable[..., T], *args: object) -> Future[T]:
    """On one of its own, which ends with the call."""
    errands = Errands(1)
    running = errands.run(function, *args)
    errands.close()
    return running
