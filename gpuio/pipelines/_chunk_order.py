"""The shuffled order of a chunked array. docs/chunked.md defines it, and it never changes."""

import functools

import numpy as np
from numpy.typing import NDArray

from gpuio.arrays import ChunkRows
from gpuio.pipelines._permutation import Permutation

WINDOW_BYTES = 256 << 20


class ChunkOrder:
    """Shuffles the *blocks* of rows that share chunks, and then the rows of each *window* of those.

    So a cache that holds two windows lets an epoch decode each chunk once. It takes no memory.
    """

    def __init__(self, length: int, chunks: ChunkRows, seed: int, epoch: int) -> None:
        self._rows, self._seed, self._epoch = chunks.rows, seed, epoch
        self._head = min(-chunks.skipped % chunks.rows, length)
        self._blocks, tail = divmod(length - self._head, chunks.rows)
        self._loose = self._head + tail
        """The rows before the first whole block and after the last. They join one window."""
        self._window_blocks = max(WINDOW_BYTES // max(chunks.nbytes, 1), 1)
        self._window_count = max(-(-self._blocks // self._window_blocks), 1)
        self._block_order = self._permutation(self._blocks, 0)
        self._loose_window = self._permutation(self._window_count, 1)(np.zeros(1, np.int64)).item()
        self._order_in = functools.lru_cache(2)(functools.partial(_permutation, seed, epoch))

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the row at each of these positions of the epoch."""
        full_rows = min(self._window_blocks, max(self._blocks, 1)) * self._rows
        loose_start = self._loose_window * full_rows
        without_loose = positions - np.clip(positions - loose_start, 0, self._loose)
        windows, rows = without_loose // full_rows, np.empty_like(positions)
        for window in np.unique(windows).tolist():
            start = window * full_rows + (self._loose if window > self._loose_window else 0)
            is_chosen = windows == window
            rows[is_chosen] = self._rows_of(window, positions[is_chosen] - start)
        return rows

    def _rows_of(self, window: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        first_block = window * self._window_blocks
        block_rows = min(self._window_blocks, self._blocks - first_block) * self._rows
        count = block_rows + (self._loose if window == self._loose_window else 0)
        places = self._order_in(count, 2 + window)(positions)
        loose = places - block_rows
        rows: NDArray[np.int64] = loose + (loose >= self._head) * (self._blocks * self._rows)
        blocks, within = np.divmod(places[loose < 0], self._rows)
        rows[loose < 0] = self._head + self._block_order(first_block + blocks) * self._rows + within
        return rows

    def _permutation(self, length: int, number: int) -> Permutation:
        return _permutation(self._seed, self._epoch, length, number)


def _permutation(seed: int, epoch: int, length: int, number: int) -> Permutation:
    return Permutation(length, seed, epoch + (number << 64))


def shared_blocks(arrays: list[ChunkRows]) -> ChunkRows:
    """Return the blocks of several arrays that are read together: the first of the longest."""
    longest = max(arrays, key=lambda each: each.rows)
    return longest._replace(nbytes=sum(each.nbytes * longest.rows // each.rows for each in arrays))
