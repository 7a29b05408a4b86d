"""Tells the application how far a long call has come."""

import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from gpuio import _foreign, _late

Progress: TypeAlias = Callable[[int, int | None], object] | bool | None
"""True for a bar; or a function of the bytes that are done, and of the total if that is known."""

LABEL_LENGTH = 40


def check_progress(progress: object, source: str) -> None:
    is_function = callable(progress) and not inspect.iscoroutinefunction(progress)
    if not (progress is None or isinstance(progress, bool) or is_function):
        raise TypeError(f"{source}: progress must be True or a plain function, not {progress!r}")


class Meter:
    """Reports may come from several threads. They go one at a time, and never fall."""

    def __init__(self, progress: Progress, source: str) -> None:
        check_progress(progress, source)
        self._callback = progress if callable(progress) else self._draw if progress else None
        self._source = source
        self._name = f"The progress callback of {source!r}"
        self._turn = threading.RLock()
        self._last: tuple[int, int | None] = (-1, None)
        self._bar: Any = None

    def __bool__(self) -> bool:
        return self._callback is not None

    def report(self, done: int, total: int | None) -> None:
        """A callback that raises is logged and dropped, since it must not lose a checkpoint."""
        with self._turn:
            if self._callback and done >= self._last[0] and (done, total) != self._last:
                self._last = done, total
                if not _foreign.call(self._name, self._callback, done, total):
                    self._callback = None

    def close(self) -> None:
        with self._turn:
            self._callback = None
            if self._bar is not None:
                _foreign.call(self._name, self._bar.close)

    def _draw(self, done: int, total: int | None) -> None:
        if self._bar is None:
            label = "".join(c if c.isprintable() else "?" for c in self._source[-LABEL_LENGTH:])
            with _late.importing("tqdm"):  # whose first bar imports more
                from tqdm.auto import tqdm

                self._bar = tqdm(desc=label, total=total, unit="B", unit_scale=True)
        self._bar.total = total
        self._bar.update(done - self._bar.n)
