"""The base of every future that a blocking context gives to the application."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from concurrent.futures import _base
from typing import Any, Self, TypeVar

from gpuio._core.interface import Core
from gpuio._runtime.signals import DeferSignals

T = TypeVar("T")

_CANCELLED = (_base.CANCELLED, _base.CANCELLED_AND_NOTIFIED)
_DONE = (_base.FINISHED, *_CANCELLED)


class BlockingFuture(concurrent.futures.Future[T]):
    """A `concurrent.futures.Future` that cannot hang its context or its caller.

    - A wait that could never end raises RuntimeError.
    - Whatever a done callback raises is logged, even SystemExit. But a callback that is added to a
      future that is done runs at once, and its SystemExit or KeyboardInterrupt reaches the caller.
    - A signal's handler never runs while the future's lock is held. If that handler made a blocking
      call, it would wait for the context's thread, which might be waiting for the lock.
    """

    _done_callbacks: list[Callable[[Any], object]]

    def __init__(self, core: Core) -> None:
        super().__init__()
        self._core = core

    def done(self) -> bool:
        return self._state in _DONE

    def cancelled(self) -> bool:
        return self._state in _CANCELLED

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        if self.done():  # The callback runs now, so it holds up no other request.
            super().add_done_callback(callback)  # type: ignore[arg-type]
            return
        with DeferSignals():
            super().add_done_callback(functools.partial(_run_callback, callback))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self._core.check_may_wait()
        if self._core.is_inherited:  # The thread that held its lock may not be in this process.
            self._condition = threading.Condition()
        with DeferSignals() as signals:
            self._wait(signals, timeout)
            return super().exception(0)

    def result(self, timeout: float | None = None) -> T:
        try:
            with DeferSignals():
                self.exception(timeout)
                return super().result()
        finally:
            del self  # Otherwise the error's traceback would be in a cycle with the caller's frame.

    def _wait(self, signals: DeferSignals, timeout: float | None = None) -> None:
        """Wait until the future is done, the time is up, or a signal's handler raises."""
        if self.done():
            return
        latch = threading.Lock()
        latch.acquire()

        def release(_: object) -> None:
            latch.release()

        with self._condition:
            if self.done():
                return
            self._done_callbacks.insert(0, release)  # A slow callback does not delay a waiter.
        try:
            signals.acquire(latch, timeout)
        finally:
            with self._condition:
                if not self.done():
                    self._done_callbacks.remove(release)


def _run_callback(callback: Callable[[Any], object], future: Any) -> None:
    future._core.run_callback("A done callback", callback, future)
