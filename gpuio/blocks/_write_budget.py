"""Bounds the bytes that are being written to a tier, so that puts never take all of its workers."""

import collections
from collections.abc import Callable

from gpuio._base.priority import Priority
from gpuio._core import PAUSE, Operation, WaitingFor

MAX_BATCHES = 32
"""No more batches than this are in flight in a class, however small they are."""


class WriteBudget:
    """A semaphore of bytes for each priority class. Its waiters are served in order."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._free = [nbytes for _ in Priority]
        self._waiters = [collections.OrderedDict[Operation, None]() for _ in Priority]

    async def acquire(
        self, op: Operation, nbytes: int, on_wake: Callable[[], None]
    ) -> Callable[[], None]:
        """Wait until the operation may write so many bytes. Return what to call when it has."""
        cost = min(max(nbytes, self._nbytes // MAX_BATCHES), self._nbytes)
        while True:  # A promotion moves the operation to the queue of its new class.
            priority = op.priority
            waiters = self._waiters[priority]
            waiters[op] = None
            try:
                with op.waiting(WaitingFor.OPERATIONS):
                    while op.priority is priority:
                        op.raise_if_stopped()
                        if next(iter(waiters)) is op and self._free[priority] >= cost:
                            self._free[priority] -= cost
                            return self._releaser(priority, cost)
                        await PAUSE
                        on_wake()
            finally:
                del waiters[op]
                self._wake_first(priority)

    def _releaser(self, priority: Priority, cost: int) -> Callable[[], None]:
        def release() -> None:
            self._free[priority] += cost
            self._wake_first(priority)

        return release

    def _wake_first(self, priority: Priority) -> None:
        if waiters := self._waiters[priority]:
            next(iter(waiters)).wake()
