"""The parts of an array that are being read into a cache, so that no line is read twice at once."""

import numpy as np
from numpy.typing import NDArray

from gpuio._operation import Operation
from gpuio.ondemand._indexing import Pieces
from gpuio.ondemand._runs import Runs, sizes_of


class Flights:
    def __init__(self) -> None:
        self.loads: dict[int, Operation] = {}
        self._spoiled: set[int] = set()
        self._table = np.empty((3, 0), np.int64)  # each run's start, end and load, by start

    def add(self, load: Operation, runs: Runs) -> None:
        added = np.empty_like(runs)
        added[0], added[1], added[2] = runs[0], runs[0] + sizes_of(runs), load.id
        if self.loads:
            added = np.concatenate((self._table, added), axis=1)
            added = added.take(added[0].argsort(kind="stable"), axis=1)
        self.loads[load.id], self._table = load, added

    def remove(self, load: Operation) -> None:
        del self.loads[load.id]
        self._spoiled.discard(load.id)
        self._table = self._table.compress(self._table[2] != load.id, axis=1)

    def bringing(self, pieces: Pieces) -> tuple[NDArray[np.bool_], list[Operation]]:
        """Which pieces a load has some of, and those loads. Where runs overlap it may miss one."""
        starts, ends, owners = self._table
        nearest = starts.searchsorted(pieces[0] + pieces[2]) - 1
        shared = (nearest >= 0) & (ends[nearest] > pieces[0])
        return shared, [self.loads[owner] for owner in np.unique(owners[nearest[shared]]).tolist()]

    def spoil(self, start: int, end: int) -> None:
        """These bytes have been written, so what is being read of them must not be kept."""
        starts, ends, owners = self._table
        self._spoiled.update(np.unique(owners[(starts < end) & (ends > start)]).tolist())

    def is_spoiled(self, load: Operation) -> bool:
        return load.id in self._spoiled
