"""Holds back the memory of an array that has died until the GPU's work on it is done.

A driver's error is never taken for that, unless it is fatal, since then no work runs any more.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable

from gpuio.device import _capture, _gpu, _reclaimer
from gpuio.device._framework_vendor import imported_for
from gpuio.device._streams import current_sync_points
from gpuio.device._vendors import index_of

Release = Callable[[], object]
WhenFree = Callable[[Release], object]
"""A finaliser calls it, on any thread, with the function that gives the memory back."""


def behind_current_streams(gpu: int, ordered_on: int | None) -> WhenFree:
    """Behind the streams that are current now, and those that are when the array dies."""
    waiter, first = _Waiter(gpu), _Current(gpu)

    def when_free(release: Release) -> None:
        if waiter.may_call_the_driver():
            last = _Current(gpu)
            waiter.follow((first.streams | last.streams) - {ordered_on}, release, (first, last))

    return when_free


def behind_all_streams(gpu: int) -> WhenFree:
    """For memory that may have been used on streams which we cannot name."""
    waiter = _Waiter(gpu)

    def when_free(release: Release) -> None:
        if waiter.may_call_the_driver():
            waiter.follow_all(_capture.known_streams(gpu), release, _Current(gpu))

    return when_free


class _Current:
    """This thread's current streams. CuPy does not destroy its own while this is referenced."""

    def __init__(self, gpu: int) -> None:
        self.streams = {stream for _, stream, _ in current_sync_points(gpu, None)}
        cuda = getattr(imported_for("cupy", gpu), "cuda", None)
        self._kept = cuda and cuda.get_current_stream(index_of(gpu))


class _Waiter:
    """Its methods never block. Their `keep` is referenced for as long as the streams are used."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._pid = os.getpid()
        self._later = _reclaimer.hire()

    def may_call_the_driver(self) -> bool:
        return os.getpid() == self._pid and not sys.is_finalizing()

    def follow(self, streams: Iterable[int], release: Release, keep: object) -> None:
        marks: _reclaimer.Marks = []
        captured, has_failed = [], False
        for stream in streams:
            try:
                if event := _gpu.mark(self._gpu, stream):
                    marks.append(((self._gpu, stream), event))
            except _gpu.DriverError as error:
                if _gpu.is_due_to_capture(*error.args):
                    captured.append(stream)
                elif not _gpu.is_fatal(*error.args):
                    has_failed = True
        if has_failed:
            known = _capture.known_streams(self._gpu)
            release = functools.partial(self.follow_all, known, release, _Current(self._gpu))
        if captured:
            again = functools.partial(self.follow, captured, release, keep)
            _reclaimer.retry(again, self._later, marks)
        elif marks:
            self._later(release, marks)
        else:
            release()

    def follow_all(self, known: tuple[int, ...], release: Release, keep: object) -> None:
        """`known` are the streams on which to look for a capture."""
        try:
            event = 0 if _gpu.is_capturing(self._gpu, known) else _gpu.mark_all(self._gpu)
        except _gpu.DriverError:
            event = 0
        if event:
            self._later(release, [((self._gpu, None), event)])
        else:
            self._later(functools.partial(self._synchronize, known, release, keep), [])

    def _synchronize(self, known: tuple[int, ...], release: Release, keep: object) -> None:
        """This one blocks, on the janitor's thread."""
        try:
            if is_done := not _gpu.is_capturing(self._gpu, known):
                _gpu.synchronize(self._gpu)
        except _gpu.DriverError as error:
            is_done = _gpu.is_fatal(*error.args)
        if is_done:
            release()
        else:
            again = functools.partial(self.follow_all, known, release, keep)
            _reclaimer.retry(again, self._later, [])
