"""Finds which of many consecutive intervals each of many numbers is in."""

import numpy as np

from gpuio._base.caching import cached_property
from gpuio.arrays._indexing import Integers

CELLS_PER_INTERVAL = 8
MIN_TABLE_LOOKUPS = 512


class Intervals:
    """The intervals between some sorted `bounds`, of which the first is 0. Some may be empty."""

    def __init__(self, bounds: Integers) -> None:
        self.bounds = bounds
        self._shift = (int(bounds[-1]) // (CELLS_PER_INTERVAL * len(bounds))).bit_length()

    def find(self, numbers: Integers) -> Integers:
        """Return the index of each number's interval. Each must be in one."""
        bounds = self.bounds
        if np.size(numbers) < MIN_TABLE_LOOKUPS:
            return bounds.searchsorted(numbers, "right") - 1
        # A binary search for random numbers takes five times as long as this guess and its check.
        found = self._first_of_each_cell.take(numbers >> self._shift)
        wrong = np.flatnonzero(numbers >= bounds[1:].take(found))
        found[wrong] = bounds.searchsorted(numbers[wrong], "right") - 1
        return found

    @cached_property
    def _first_of_each_cell(self) -> Integers:
        cells = np.arange(0, self.bounds[-1], 1 << self._shift)
        return self.bounds.searchsorted(cells, "right") - 1
