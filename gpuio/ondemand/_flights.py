"""The parts of an array that are being read into a cache, so that no line is read twice at once."""

import numpy as np
from numpy.typing import NDArray

from gpuio._operation import Operation
from gpuio.ondemand._indexing import Integers, Pieces
from gpuio.ondemand._runs import Runs, sizes_of


class Flights:
    def __init__(self) -> None:
        self.loads: dict[int, Operation] = {}
        self._spoiled: set[int] = set()
        self._table = np.empty((3, 0), np.int64)  # each run's start, end and load, by start
        self._unlisted: dict[int, Runs] = {}  # most loads end before anyone asks about them

    def add(self, load: Operation, runs: Runs) -> None:
        self.loads[load.id], self._unlisted[load.id] = load, runs

    def remove(self, load: Operation) -> None:
        del self.loads[load.id]
        self._spoiled.discard(load.id)
        if self._unlisted.pop(load.id, None) is None:
            self._table = self._table.compress(self._table[2] != load.id, axis=1)

    def bringing(self, pieces: Pieces) -> tuple[NDArray[np.bool_], list[Operation]]:
        """Which pieces a load has some of, and those loads. Where runs overlap it may miss one."""
        starts, ends, owners = self._listed()
        nearest = starts.searchsorted(pieces[0] + pieces[2]) - 1
        shared = (nearest >= 0) & (ends[nearest] > pieces[0])
        numbers = set(owners[nearest[shared]].tolist())  # np.unique would first import for 9 ms
        return shared, [self.loads[number] for number in sorted(numbers)]

    def spoil(self, start: int, end: int) -> None:
        """These bytes have been written, so what is being read of them must not be kept."""
        starts, ends, owners = self._listed()
        self._spoiled.update(owners[(starts < end) & (ends > start)].tolist())

    def is_spoiled(self, load: Operation) -> bool:
        return load.id in self._spoiled

    def _listed(self) -> Integers:
        if self._unlisted:
            added = [
                np.stack((runs[0], runs[0] + sizes_of(runs), np.full_like(runs[0], number)))
                for number, runs in self._unlisted.items()
            ]
            table = np.concatenate((self._table, *added), axis=1)
            self._table = table.take(table[0].argsort(), axis=1)
            self._unlisted.clear()
        return self._table
