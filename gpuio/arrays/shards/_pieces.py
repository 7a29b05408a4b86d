"""Sorts a fetch's pieces by their shards. This does no IO."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio.arrays._indexing import Integers, Pieces
from gpuio.arrays._intervals import Intervals
from gpuio.formats import TensorLayout

Mask = NDArray[np.bool_]


class ShardedPieces(NamedTuple):
    """Pieces in the order of their shards. An offset counts from its shard's first element."""

    pieces: Pieces
    shards: Integers
    """The shards that have any pieces."""
    bounds: Integers
    """The column at which each of those shards' pieces begin, and then the count of columns."""

    @classmethod
    def of(cls, pieces: Pieces, intervals: Intervals) -> "ShardedPieces":
        """Cut pieces at the ends of shards, and sort them."""
        shard_starts, shards = intervals.bounds, intervals.find(pieces[0])
        ends = pieces[0] + pieces[2]
        if (ends > shard_starts[1:].take(shards)).any():
            counts = shard_starts.searchsorted(ends) - shards
            shards = np.arange(counts.sum()) + (shards - counts.cumsum() + counts).repeat(counts)
            offsets, addresses, _ = pieces.repeat(counts, axis=1)
            firsts = np.maximum(offsets, shard_starts[shards])
            sizes = np.minimum(ends.repeat(counts), shard_starts[shards + 1]) - firsts
            pieces = np.array([firsts, addresses + (firsts - offsets), sizes])
            pieces, shards = pieces.compress(sizes > 0, axis=1), shards[sizes > 0]
        # NumPy has a radix sort for integers of 16 bits, which is several times as quick.
        order = shards.astype(np.min_scalar_type(len(shard_starts))).argsort(kind="stable")
        pieces, shards = pieces.take(order, axis=1), shards[order]
        pieces[0] -= shard_starts[shards]
        firsts = np.append(0, np.flatnonzero(shards[1:] != shards[:-1]) + 1)
        return cls(pieces, shards[firsts], np.append(firsts, len(shards)))

    def of_shard(self, position: int) -> Pieces:
        """Return the pieces of `shards[position]`."""
        return self.pieces[:, self.bounds[position] : self.bounds[position + 1]].copy()

    def subset(self, is_kept: Mask) -> "ShardedPieces":
        """Return the pieces of those `shards` for which a mask is true."""
        if is_kept.all():
            return self
        counts = np.diff(self.bounds)
        pieces = self.pieces.compress(is_kept.repeat(counts), axis=1)
        return ShardedPieces(pieces, self.shards[is_kept], np.append(0, counts[is_kept].cumsum()))


class PieceList:
    """One shard's pieces, as `Gather` takes a selection. They have their addresses already."""

    is_regular = False

    def __init__(self, pieces: Pieces, layout: TensorLayout) -> None:
        self._pieces, self._layout = pieces, layout
        self.nbytes = int(pieces[2].sum())
        self.run_bytes = layout.dtype.itemsize if layout.fortran_order else int(pieces[2].max())

    def batches(self, address: int, piece_bytes: int, count: int) -> Iterator[Pieces]:
        """Yield tables of `count` pieces. A shard in Fortran order has one for each element."""
        pieces, piece_bytes = self._pieces, min(piece_bytes, self.run_bytes)
        layout, unit = self._layout, self.run_bytes
        # Each piece is taken in units of `run_bytes`, and each unit in parts of `piece_bytes`.
        parts = -(-unit // piece_bytes)
        counts = pieces[2] // unit * parts - (-(pieces[2] % unit) // piece_bytes)
        ends = counts.cumsum()
        for first in range(0, int(ends[-1]), count):
            numbers = np.arange(first, min(first + count, ends[-1]))
            columns = ends.searchsorted(numbers, "right")
            units, part = np.divmod(numbers - (ends - counts)[columns], parts)
            within, batch = part * piece_bytes, pieces.take(columns, axis=1)
            skipped = units * unit + within
            batch[2] = np.minimum(batch[2] - skipped, np.minimum(unit - within, piece_bytes))
            batch[:2] += skipped
            if layout.fortran_order:
                indices = np.unravel_index(batch[0] // unit, layout.shape)
                batch[0] = np.ravel_multi_index(indices, layout.shape, order="F") * unit + within
            yield batch
