"""The parts of an array that are being read into a cache, so that no line is read twice at once.

Their runs are kept in a few sorted tables, each much smaller than the one before. New runs join the
smallest, and it is merged into the next only when it has grown. So a run is sorted a few times in
all, however many loads are under way. A short load, as of one row, is also kept in a dict by its
lines, so that fetches of single rows need no table at all.
"""

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Operation
from gpuio.arrays._coalesce import Runs, sizes_of
from gpuio.arrays._indexing import Integers, Pieces
from gpuio.device._gpu import LINE_BYTES, PIECE_BYTES

GROWTH = 8
"""Each table has at least this many times the runs of the next."""
SMALL_TABLE_RUNS = 256
"""Sorting this many takes no longer than searching one more table."""


class Flights:
    def __init__(self) -> None:
        self.loads: dict[int, Operation] = {}
        self._runs: dict[int, Runs] = {}
        self._spoiled: set[int] = set()
        self._tables: list[Integers] = []  # each run's start, end and load, by start
        self._unlisted: dict[int, Runs] = {}  # most loads end before anyone asks about them
        self._unlisted_long: set[int] = set()
        self._short_by_line: dict[int, int] = {}
        self._lines_of_short: dict[int, range] = {}
        self._listed_runs = self._ended_runs = 0  # in the tables: all, and those of ended loads

    def add(self, load: Operation, runs: Runs) -> None:
        self.loads[load.id] = load
        self._runs[load.id] = self._unlisted[load.id] = runs
        if runs.shape[1] == 1 and (nbytes := runs.item(2)) <= PIECE_BYTES + LINE_BYTES:
            self._lines_of_short[load.id] = lines = _lines_of(runs.item(0), nbytes)
            self._short_by_line.update(dict.fromkeys(lines, load.id))
        else:
            self._unlisted_long.add(load.id)

    def remove(self, load: Operation) -> None:
        """Its runs stay in their table, until most of those in the tables have ended."""
        del self.loads[load.id]
        self._spoiled.discard(load.id)
        self._unlisted_long.discard(load.id)
        for line in self._lines_of_short.pop(load.id, ()):
            if self._short_by_line.get(line) == load.id:
                del self._short_by_line[line]
        runs = self._runs.pop(load.id)
        if self._unlisted.pop(load.id, None) is None:
            self._ended_runs += runs.shape[1]
        if 2 * self._ended_runs > self._listed_runs:
            self._tables, self._unlisted = [], dict(self._runs)
            self._unlisted_long = self._runs.keys() - self._lines_of_short.keys()
            self._listed_runs = self._ended_runs = 0

    def bringing(self, pieces: Pieces) -> tuple[NDArray[np.bool_], list[Operation]]:
        """Which pieces a load has some of, and those loads. Where runs overlap it may miss one."""
        if pieces.shape[1] == 1:
            load = self._bringing_one(pieces.item(0), pieces.item(2))
            return np.array([load is not None]), [load] if load else []
        shared, numbers = np.zeros(pieces.shape[1], np.bool_), set[int]()
        piece_ends = pieces[0] + pieces[2]
        for starts, ends, owners in self._listed():
            nearest = starts.searchsorted(piece_ends) - 1
            found = (nearest >= 0) & (ends[nearest] > pieces[0])
            if not found.any():
                continue
            theirs = set(owners[nearest[found]].tolist())  # np.unique would first import for 9 ms
            if ended := [number for number in theirs if number not in self.loads]:
                found &= ~np.isin(owners[nearest], ended)
            shared |= found
            numbers |= theirs.difference(ended)
        return shared, [self.loads[number] for number in sorted(numbers)]

    def spoil(self, start: int, end: int) -> None:
        """These bytes have been written, so what is being read of them must not be kept."""
        for starts, ends, owners in self._listed():
            overlapping = owners[(starts < end) & (ends > start)].tolist()
            self._spoiled.update(number for number in overlapping if number in self.loads)

    def is_spoiled(self, load: Operation) -> bool:
        """The cache's thread may ask this too."""
        return load.id in self._spoiled

    def _bringing_one(self, offset: int, nbytes: int) -> Operation | None:
        for line in _lines_of(offset, nbytes):
            if line in self._short_by_line:
                return self.loads[self._short_by_line[line]]
        for table in self._listed(long_only=True):
            nearest = int(table[0].searchsorted(offset + nbytes)) - 1
            overlaps = nearest >= 0 and table.item(1, nearest) > offset
            if overlaps and (load := self.loads.get(table.item(2, nearest))):
                return load
        return None

    def _listed(self, long_only: bool = False) -> list[Integers]:
        """The tables, once the loads that were not yet in them have been added."""
        if numbers := self._unlisted_long if long_only else self._unlisted.keys():
            parts = [_table_of(number, self._unlisted.pop(number)) for number in sorted(numbers)]
            self._unlisted_long.clear()
            count = sum(part.shape[1] for part in parts)
            self._listed_runs += count
            tables = self._tables
            while tables and tables[-1].shape[1] < max(GROWTH * count, SMALL_TABLE_RUNS):
                parts.insert(0, tables.pop())
                count += parts[0].shape[1]
            tables.append(_sorted(parts))
        return self._tables


def _lines_of(offset: int, nbytes: int) -> range:
    return range(offset // LINE_BYTES, -(-(offset + nbytes) // LINE_BYTES))


def _table_of(number: int, runs: Runs) -> Integers:
    return np.stack((runs[0], runs[0] + sizes_of(runs), np.full_like(runs[0], number)))


def _sorted(parts: list[Integers]) -> Integers:
    """Of runs with one start, the newest comes last, and is the one that a search finds."""
    table = np.concatenate(parts, axis=1)
    ordered: Integers = table.take(table[0].argsort(kind="stable"), axis=1)
    return ordered
