"""The two kinds of time that simulated devices run in. Callbacks run under the simulator's lock."""

import abc
import threading
import time
from collections.abc import Callable

from gpuio._core.timers import TimerHeap

SHORTEST_WAIT_S = 20e-6


class Timeline(abc.ABC):
    def __init__(self, lock: threading.RLock) -> None:
        self.alarms = TimerHeap()
        self._lock = lock

    @abc.abstractmethod
    def now(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], None]) -> int:
        """Gives a number for `alarms.cancel`. Call it under the lock."""
        sooner = when < self.alarms.due
        number = self.alarms.set(when, callback)
        if sooner:
            self._hurry()
        return number

    @abc.abstractmethod
    def _hurry(self) -> None:
        """Whoever waits for the next alarm must look again."""


class VirtualTime(Timeline):
    """Stands still until an event loop with nothing to do moves it on."""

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
            self.alarms.run_due(self._now)

    def _hurry(self) -> None:
        if self.wake_loop and threading.current_thread() is not self.thread:
            self.wake_loop()


class RealTime(Timeline):
    """Kept by a thread, since a loop's timers are coarser than a disk's latency."""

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

    def _hurry(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._keep, name="gpuio-simulator", daemon=True)
            self._thread.start()
        self._changed.notify()

    def _keep(self) -> None:
        with self._lock:
            while not self._closed:
                self.alarms.run_due(self.now())
                # Never no time at all, or others might never get the lock.
                wait_s = min(max(self.alarms.due - self.now(), SHORTEST_WAIT_S), 3600)
                self._changed.wait(wait_s)
