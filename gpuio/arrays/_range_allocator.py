"""Hands out parts of a range of integers, such as addresses or cache keys."""

import bisect


class RangeAllocator:
    """A first-fit allocator, which merges free parts that touch."""

    def __init__(self, start: int, size: int) -> None:
        self.used = 0
        self._free = [(start, start + size)]  # Each part's start and end are here, in order.

    def largest_free(self) -> int:
        return max((end - start for start, end in self._free), default=0)

    def allocate(self, size: int) -> int | None:
        """Return the start of a part of this size, or None if no free part is large enough."""
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if start + size < end else []
                self.used += size
                return start
        return None

    def free(self, start: int, size: int) -> None:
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
