"""The two kinds of time that simulated devices run in. Callbacks run under the simulator's lock."""

import abc
import threading
import time
from collections.abc import Callable

from gpuio._core.timers import TimerHeap
from gpuio._runtime import threads

SHORTEST_WAIT_S = 20e-6


class Timeline(abc.ABC):
    def __init__(self, lock: threading.RLock) -> None:
        self.timers = TimerHeap()
        self._lock = lock

    @abc.abstractmethod
    def now(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], None]) -> int:
        """Under the lock: set a timer, and return its number for `timers.cancel`."""
        sooner = when < self.timers.due
        number = self.timers.set(when, callback)
        if sooner:
            self._wake()
        return number

    @abc.abstractmethod
    def _wake(self) -> None:
        """Wake whoever waits for the next timer, because an earlier one has been set."""


class VirtualTime(Timeline):
    """This time stands still until an event loop with nothing to do moves it on."""

    def __init__(self, lock: threading.RLock) -> None:
        super().__init__(lock)
        self.thread = threading.current_thread()
        self.wake_loop: Callable[[], None] | None = None
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def advance(self, until: float) -> None:
        with self._lock:
            self._now = max(self._now, until)
            self.timers.run_due(self._now)

    def _wake(self) -> None:
        if self.wake_loop and threading.current_thread() is not self.thread:
            self.wake_loop()


class RealTime(Timeline):
    """A thread runs these timers, since a loop's timers are coarser than a disk's latency."""

    now = staticmethod(time.monotonic)

    def __init__(self, lock: threading.RLock) -> None:
        super().__init__(lock)
        self._changed = threading.Condition(lock)
        self._thread: threading.Thread | None = None
        self._closed = False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()
        if self._thread:
            self._thread.join()

    def _wake(self) -> None:
        if not self._thread:
            self._thread = threads.spawn("gpuio-simulator", self._run_timers)
        self._changed.notify()

    def _run_timers(self) -> None:
        with self._lock:
            while not self._closed:
                self.timers.run_due(self.now())
                # The wait is never zero, or other threads might never get the lock.
                wait_s = min(max(self.timers.due - self.now(), SHORTEST_WAIT_S), 3600)
                self._changed.wait(wait_s)
