"""The order in which requests of one class wait, wherever they do.

The earliest deadline goes first, and then the earliest arrival. Once the oldest request with no
deadline has aged, it gets every fourth turn.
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
    """Set while it is in a line."""


W = TypeVar("W", bound=EdfEntry)


class EdfQueue(Generic[W]):
    def __init__(self) -> None:
        self.waiting = 0
        self._passed = 0  # turns that those with deadlines have taken from those without
        self._pushes = 0  # breaks ties, since the parts of one request share a key
        # Heaps. An entry that is no longer its waiter's is dropped when it comes to the top.
        self._dated: list[tuple[float, int, int, W]] = []
        self._undated: list[tuple[float, int, int, W]] = []

    def push(self, waiter: W) -> None:
        deadline, number = waiter.key
        self._pushes += 1
        waiter.entry = entry = (deadline, number, self._pushes, waiter)
        heappush(self._dated if deadline < math.inf else self._undated, entry)
        self.waiting += 1

    def remove(self, waiter: W) -> None:
        heap = self._dated if waiter.key[0] < math.inf else self._undated
        waiter.entry = None
        self.waiting -= 1
        if len(heap) > 2 * self.waiting + 64:
            heap[:] = sorted(entry for entry in heap if entry[3].entry is entry)
        while heap and heap[0][3].entry is not heap[0]:
            heappop(heap)

    def head(self, now: float) -> W:
        if not self._undated:
            return self._dated[0][3]
        oldest = self._undated[0][3]
        if not self._dated or (self._passed >= AGED_TURN - 1 and now - oldest.arrived >= AGE_S):
            return oldest
        return self._dated[0][3]

    def take_turn(self, head: W) -> bool:
        """Count a turn, and say whether it was won by age."""
        if not (self._dated and self._undated):
            return False
        by_age = head.key[0] == math.inf
        self._passed = 0 if by_age else self._passed + 1
        return by_age
