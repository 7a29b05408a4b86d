"""Finishes saves, and what must follow them, in order on one thread."""

import collections
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import gpuio

logger = logging.getLogger("gpuio")


class _QueuedStep(NamedTuple):
    path: str
    is_save: bool
    done: Future[None]


class StepQueue:
    """One thread calls its methods. A step's failure is kept until `raise_failure`."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "gpuio-lightning")
        self._steps: list[_QueuedStep] = []
        self._failures = collections.deque[Exception]()
        self._has_save_failed = False
        """Whether the latest save that has ended failed, and the caller has yet to learn of it."""

    def add_save(self, path: str, finish: Callable[[], object]) -> None:
        """Queue a function that returns once a save is durable."""
        self._add(path, True, finish)

    def add_after_save(self, path: str, step: Callable[[], object]) -> None:
        """Queue a function that is skipped if the save before it fails."""
        self._add(path, False, step)

    def wait(self, path: str | None = None) -> None:
        """Wait for the steps that change one path, or for all."""
        wait([step.done for step in self._steps if path in (None, step.path)])

    def wait_for_saves(self, most: int) -> None:
        """Wait until no more than this many saves are in flight."""
        saves = [step.done for step in self._steps if step.is_save]
        wait(saves[: max(len(saves) - most, 0)])

    def raise_failure(self) -> None:
        """Raise the first failure since the last call. Every failure has been logged."""
        if self._failures:
            self.wait()
            failure = self._failures.popleft()
            self._failures.clear()
            self._has_save_failed = False
            raise failure

    def _add(self, path: str, is_save: bool, function: Callable[[], object]) -> None:
        self._steps = [step for step in self._steps if not step.done.done()]
        done = self._thread.submit(self._run, path, is_save, function)
        self._steps.append(_QueuedStep(path, is_save, done))

    def _run(self, path: str, is_save: bool, function: Callable[[], object]) -> None:
        if is_save:
            self._has_save_failed = False
        elif self._has_save_failed:
            return
        try:
            function()
        except Exception as error:
            what = (
                f"The checkpoint {gpuio.masked(path)} was not {'saved' if is_save else 'changed'}"
            )
            logger.error("%s: %s", what, error)  # The program may end before it is raised.
            error.add_note(f"{what}.")
            self._has_save_failed = is_save
            self._failures.append(error)
