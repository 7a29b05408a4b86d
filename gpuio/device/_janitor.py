"""A thread that gives memory back, once the GPU is done with it.

Arrays die on any thread, under any lock, the loop's included; and unpinning or unmapping can take a
second. So their finalisers only queue the work, on a queue that is safe to use there.
"""

import atexit
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence

from gpuio.device import _cuda

POLL_S = 0.001
EXIT_PATIENCE_S = 5.0

_Chore = tuple[list[int], Callable[[], object]]


class _Janitor:
    def __init__(self) -> None:
        self.chores: queue.SimpleQueue[_Chore | None] = queue.SimpleQueue()
        self.hiring = threading.Lock()
        self.thread: threading.Thread | None = None

    def work(self) -> None:
        waiting: list[_Chore] = []
        while self._take_new(waiting):
            waiting = [chore for chore in waiting if not _try(*chore)]

    def _take_new(self, waiting: list[_Chore]) -> bool:
        """False when it is time to end."""
        with contextlib.suppress(queue.Empty):
            chore = self.chores.get(timeout=POLL_S if waiting else None)
            while chore:
                waiting.append(chore)
                chore = self.chores.get_nowait()
            return False
        return True


def _try(events: list[int], action: Callable[[], object]) -> bool:
    while events and _cuda.has_passed(events[-1]):
        events.pop()
    if not events:
        with contextlib.suppress(_cuda.DriverError):  # its context has failed, or is gone
            action()
    return not events


_janitor = _Janitor()


def hire() -> Callable[[Callable[[], object], Sequence[int]], None]:
    """Gives a function for finalisers, which has an action done once some events have passed.

    In a forked child that function does nothing: what the child inherits is not its own to free.
    """
    janitor = _janitor
    with janitor.hiring:
        if not janitor.thread:
            thread = threading.Thread(target=janitor.work, name="gpuio-janitor", daemon=True)
            thread.start()
            janitor.thread = thread
    return lambda action, events: janitor.chores.put((list(events), action))


@atexit.register
def _dismiss() -> None:
    """It must not be inside the driver as that is torn down."""
    if _janitor.thread:
        _janitor.chores.put(None)
        _janitor.thread.join(EXIT_PATIENCE_S)


def _in_child() -> None:
    global _janitor
    _janitor = _Janitor()


os.register_at_fork(after_in_child=_in_child)
