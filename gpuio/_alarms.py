"""Deadlines and other things that fall due. Like the scheduler, this has no clock of its own."""

import itertools
import math
from collections.abc import Callable
from heapq import heapify, heappop, heappush


class Alarms:
    def __init__(self) -> None:
        self.due = math.inf
        """Nothing falls due before this."""
        self._heap: list[tuple[float, int]] = []
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._numbers = itertools.count(1)

    def set(self, when: float, callback: Callable[[], None]) -> int:
        """Returns a number to cancel it by, which is never 0."""
        number = next(self._numbers)
        self._callbacks[number] = callback
        heappush(self._heap, (when, number))
        if when < self.due:
            self.due = when
        return number

    def cancel(self, number: int) -> None:
        self._callbacks.pop(number, None)
        if len(self._heap) > 2 * len(self._callbacks) + 64:
            self._heap[:] = [entry for entry in self._heap if entry[1] in self._callbacks]
            heapify(self._heap)

    def ring(self, now: float) -> None:
        heap = self._heap
        while heap and (heap[0][0] <= now or heap[0][1] not in self._callbacks):
            if callback := self._callbacks.pop(heappop(heap)[1], None):
                callback()
        self.due = heap[0][0] if heap else math.inf
