"""A heap of timers, such as deadlines. It has no clock of its own: its owner tells it the time."""

import itertools
import math
from collections.abc import Callable
from heapq import heapify, heappop, heappush


class TimerHeap:
    __slots__ = ("_callbacks", "_heap", "_numbers", "due")

    def __init__(self) -> None:
        self.due = math.inf
        """No timer is due before this time."""
        self._heap: list[tuple[float, int]] = []
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._numbers = itertools.count(1)

    def set(self, when: float, callback: Callable[[], None]) -> int:
        """Add a timer, and return the number by which to cancel it. That number is never 0."""
        number = next(self._numbers)
        self._callbacks[number] = callback
        heappush(self._heap, (when, number))
        if when < self.due:
            self.due = when
        return number

    def cancel(self, number: int) -> None:
        """Cancel a timer. Its entry stays in the heap until such entries are the majority."""
        self._callbacks.pop(number, None)
        if len(self._heap) > 2 * len(self._callbacks) + 64:
            self._heap[:] = [entry for entry in self._heap if entry[1] in self._callbacks]
            heapify(self._heap)

    def run_due(self, now: float) -> None:
        heap = self._heap
        while heap and (heap[0][0] <= now or heap[0][1] not in self._callbacks):
            if callback := self._callbacks.pop(heappop(heap)[1], None):
                callback()
        self.due = heap[0][0] if heap else math.inf
