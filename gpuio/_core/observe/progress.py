"""Tells the application how far a long call has come."""

import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from gpuio._runtime import callbacks, lazy_import

Progress: TypeAlias = Callable[[int, int | None], object] | bool | None
"""True draws a bar. A function is given the bytes that are done, and the total if it is known."""

LABEL_LENGTH = 40


def check_progress(progress: object, source: str) -> None:
    is_function = callable(progress) and not inspect.iscoroutinefunction(progress)
    if not (progress is None or isinstance(progress, bool) or is_function):
        raise TypeError(f"{source}: progress must be True or a plain function, not {progress!r}")


class ProgressReporter:
    """Passes reports on one at a time, from any thread, and drops any that would go back."""

    def __init__(self, progress: Progress, source: str) -> None:
        check_progress(progress, source)
        self._callback = progress if callable(progress) else self._draw if progress else None
        self._source = source
        self._name = f"The progress callback of {source!r}"
        self._lock = threading.RLock()
        self._last: tuple[int, int | None] = (-1, None)
        self._bar: Any = None

    def __bool__(self) -> bool:
        return self._callback is not None

    def report(self, done: int, total: int | None) -> None:
        """Call back. A callback that raises is logged and dropped, so that it fails no request."""
        with self._lock:
            if self._callback and done >= self._last[0] and (done, total) != self._last:
                self._last = done, total
                if not callbacks.call(self._name, self._callback, done, total):
                    self._callback = None

    def close(self) -> None:
        with self._lock:
            self._callback = None
            if self._bar is not None:
                callbacks.call(self._name, self._bar.close)

    def _draw(self, done: int, total: int | None) -> None:
        if self._bar is None:
            label = "".join(c if c.isprintable() else "?" for c in self._source[-LABEL_LENGTH:])
            with lazy_import.importing("tqdm"):  # tqdm's first bar imports more.
                from tqdm.auto import tqdm

                self._bar = tqdm(desc=label, total=total, unit="B", unit_scale=True)
        self._bar.total = total
        self._bar.update(done - self._bar.n)
