"""A chunked array is shuffled by its chunks, and then the rows of a window of chunks are mixed.

The order does not depend on `size` or `world_size`, and is the same in every release. `P(n, k)` is
[the shuffled order][shuffled-order] of `n` items for the given `seed`, with `epoch + k * 2**64` as
the epoch.

1. A *block* is the `r` rows of one chunk along the first axis. Rows at either end that fill no
   block are *loose*. In a view, `r` is a stored block's size over the distance between the view's
   rows, rounded down, and at least 1. Of several chunked arrays, the first with the largest `r`
   decides. A block's size is that of its decoded rows, summed over the chunked arrays.
2. Put the `b` blocks in the order `P(b, 0)`. Let `m` be the largest power of two of blocks that fit
   in 256 MiB, or 1. While more than `m` blocks are left, cut a *window* of `m` off the front. That
   gives `w` windows.
3. A window has `r` turns, in each of which its blocks give one row each. In turn `t`, the block at
   place `i` of the `b` gives its row `P(r, 1)[(t + P(b * r, 2)[i]) % r]`.
4. The *rest* is the rows of the blocks that are left, and then the loose rows, ascending. Its `n`
   rows come in the order `P(n, 3)`, after `P(w + 1, 4)[0]` of the windows.

The ranks take the order's rows round-robin. So a window's chunk is decoded by
`world_size / gcd(world_size, m)` ranks, which is just one if `world_size` is a power of two up to
`m`. Every rank decodes the rest.
"""

import numpy as np
from numpy.typing import NDArray

from gpuio.arrays import ChunkRows
from gpuio.pipelines._permutation import Permutation

WINDOW_BYTES = 256 << 20


class ChunkOrder:
    """Shuffles the *blocks* of rows that share chunks, and then mixes each *window* of those.

    So a cache that holds two windows lets an epoch decode each chunk once. A window's blocks give a
    row each in turn, and their count is a power of two. So ranks that take positions round-robin
    mostly need different blocks. The order takes no memory.
    """

    def __init__(self, length: int, chunks: ChunkRows, seed: int, epoch: int) -> None:
        def permutation(count: int, number: int) -> Permutation:
            return Permutation(count, seed, epoch + (number << 64))

        self._rows = chunks.rows
        self._head = min(-chunks.skipped % chunks.rows, length)
        self._blocks = (length - self._head) // chunks.rows
        fitting = max(WINDOW_BYTES // max(chunks.nbytes, 1), 1)
        self._window_blocks = 1 << (fitting.bit_length() - 1)
        windows = max(self._blocks - 1, 0) // self._window_blocks
        window_rows = min(self._window_blocks, self._blocks) * chunks.rows
        # The *rest* is the last blocks, and the rows at either end that fill no block.
        self._rows_in_windows = windows * window_rows
        self._rest_rows = length - self._rows_in_windows
        self._rest_start = permutation(windows + 1, 4)(np.zeros(1, np.int64)).item() * window_rows
        self._block_order = permutation(self._blocks, 0)
        self._row_order = permutation(chunks.rows, 1)
        self._rotations = permutation(self._blocks * chunks.rows, 2)
        self._rest_order = permutation(self._rest_rows, 3)

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the row at each of these positions of the epoch."""
        rows, in_rest = np.empty_like(positions), positions - self._rest_start
        is_rest = (in_rest >= 0) & (in_rest < self._rest_rows)
        if is_rest.any():
            rows[is_rest] = self._rows_of_rest(in_rest[is_rest])
        if not is_rest.all():
            in_windows = positions - (in_rest >= 0) * self._rest_rows
            rows[~is_rest] = self._rows_of_windows(in_windows[~is_rest])
        return rows

    def _rows_of_windows(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        turns, in_window = np.divmod(positions, self._window_blocks)
        windows, turns = np.divmod(turns, self._rows)
        places = windows * self._window_blocks + in_window
        # Without the rotation, a batch of hourly data might have the same hour of every day.
        within = self._row_order((turns + self._rotations(places)) % self._rows)
        return self._rows_in(places, within)

    def _rows_of_rest(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        items = self._rest_order(positions) + self._rows_in_windows
        loose = items - (block_rows := self._blocks * self._rows)
        rows: NDArray[np.int64] = loose + (loose >= self._head) * block_rows
        rows[loose < 0] = self._rows_in(*np.divmod(items[loose < 0], self._rows))
        return rows

    def _rows_in(self, places: NDArray[np.int64], within: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return a row of each block, which is given by its place in the order of the blocks."""
        return self._head + self._block_order(places) * self._rows + within


def shared_blocks(arrays: list[ChunkRows]) -> ChunkRows:
    """Return the blocks of several arrays that are read together: the first of the longest."""
    longest = max(arrays, key=lambda each: each.rows)
    return longest._replace(nbytes=sum(each.nbytes * longest.rows // each.rows for each in arrays))
