"""An earliest-deadline-first queue: the order in which the waiters of one class are served.

The earliest deadline goes first, and then the earliest arrival. Once the oldest request with no
deadline has waited for a second, it gets every fourth turn, so that it cannot starve.
"""

import math
from heapq import heappop, heappush
from typing import Any, Generic, TypeVar

AGE_S = 1.0
AGED_TURN = 4


class EdfEntry:
    __slots__ = ("arrived", "entry", "key")

    key: tuple[float, int]
    """Its deadline, which may be infinite, and its request's place in the order of arrival."""
    arrived: float
    entry: tuple[float, int, int, Any] | None
    """Its item in a queue's heap, or None if it is in no queue."""


W = TypeVar("W", bound=EdfEntry)


class EdfQueue(Generic[W]):
    def __init__(self) -> None:
        self.waiting = 0
        self._passed = 0
        """How many turns in a row waiters with a deadline have taken from those without."""
        self._pushes = 0  # This breaks ties, since the transfers of one request share a key.
        # These are heaps. The item of a waiter that has been removed is dropped at the top.
        self._with_deadline: list[tuple[float, int, int, W]] = []
        self._without_deadline: list[tuple[float, int, int, W]] = []

    def push(self, waiter: W) -> None:
        deadline, number = waiter.key
        self._pushes += 1
        waiter.entry = entry = (deadline, number, self._pushes, waiter)
        heappush(self._with_deadline if deadline < math.inf else self._without_deadline, entry)
        self.waiting += 1

    def remove(self, waiter: W) -> None:
        heap = self._with_deadline if waiter.key[0] < math.inf else self._without_deadline
        waiter.entry = None
        self.waiting -= 1
        if len(heap) > 2 * self.waiting + 64:
            heap[:] = sorted(entry for entry in heap if entry[3].entry is entry)
        while heap and heap[0][3].entry is not heap[0]:
            heappop(heap)

    def head(self, now: float) -> W:
        """Return the waiter whose turn it is. The queue must not be empty."""
        if not self._without_deadline:
            return self._with_deadline[0][3]
        oldest = self._without_deadline[0][3]
        if not self._with_deadline or (
            self._passed >= AGED_TURN - 1 and now - oldest.arrived >= AGE_S
        ):
            return oldest
        return self._with_deadline[0][3]

    def take_turn(self, head: W) -> bool:
        """Count a turn for the `head`. Return whether it won that turn by its age."""
        if not (self._with_deadline and self._without_deadline):
            return False
        by_age = head.key[0] == math.inf
        self._passed = 0 if by_age else self._passed + 1
        return by_age
