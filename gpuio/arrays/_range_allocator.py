"""Hands out parts of a range."""

import bisect


class Extents:
    """First fit."""

    def __init__(self, start: int, size: int) -> None:
        self.used = 0
        self._free = [(start, start + size)]

    def largest(self) -> int:
        return max((end - start for start, end in self._free), default=0)

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if start + size < end else []
                self.used += size
                return start
        return None

    def give(self, start: int, size: int) -> None:
        self.used -= size
        free, end = self._free, start + size
        first = last = bisect.bisect(free, (start,))
        if first and free[first - 1][1] == start:
            first -= 1
            start = free[first][0]
        if last < len(free) and free[last][0] == end:
            end = free[last][1]
            last += 1
        free[first:last] = [(start, end)]
