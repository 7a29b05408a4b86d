"""What a read asks for, in bytes of the array as it would lie decoded, in C order."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class RunGrid(NamedTuple):
    """One run of `run_bytes` at each point of a grid. In the result, the runs lie end to end."""

    start: int
    run_bytes: int
    axes: Sequence[tuple[int, int, Integers | None]] = ()
    """Each has a length, and either a step in bytes, or the step 0 and each point's offset."""

    @classmethod
    def at(cls, offsets: Integers, run_bytes: int) -> "RunGrid":
        if offsets.size == 1:
            return cls(offsets.item(), run_bytes)
        return cls(0, run_bytes, [(offsets.size, 0, offsets)])

    @property
    def run_count(self) -> int:
        return math.prod([length for length, _, _ in self.axes])

    @property
    def nbytes(self) -> int:
        return self.run_count * self.run_bytes

    def offsets(self, max_count: int) -> Iterator[Integers]:
        """Yield the offsets of the runs, so many at a time."""
        for first in range(0, total := self.run_count, max_count):
            rest = np.arange(first, min(first + max_count, total))
            found = np.full(rest.size, self.start, np.int64)
            for length, step, offsets in reversed(self.axes):
                rest, index = np.divmod(rest, length)
                found += index * step if offsets is None else offsets[index]
            yield found
