"""A transfer of rows that the context must work on before a transport can move it.

If the rows are very many, the call only copies what the application may change afterwards, and a
thread finishes the table. If their axes are permuted, the context moves them through scratch
memory, so a transport is never asked to start a slice of them.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio.device import LAYER
from gpuio.transports._transfer import Transfer


class PieceGrid(NamedTuple):
    """A piece for each layer and column. A column is the same row of every layer."""

    layers: bytes
    """This has a `LAYER` for each."""
    column_count: int
    by_column: bool
    """Whether a table has the pieces column by column, as opposed to layer by layer."""


class RowTransfer(Transfer):
    """Its table may be unfinished. Reading `table` then finishes it, on the reader's thread."""

    __slots__ = ("_unfinished", "permutation_ids", "permutations")

    permutations: bytearray | None
    """This is `Layers.permutations` of buffers.h, or None if every piece is C-contiguous.

    The table has the lowest address of each piece, since a permuted row is dense too.
    """
    permutation_ids: NDArray[np.int64]
    """Each piece's index into `permutations`. It is set when the table is finished."""
    _unfinished: tuple[NDArray[np.int64], PieceGrid, Callable[[], None]] | None

    def defer_table(
        self, grid: PieceGrid, permutations: bytearray | None, fill: Callable[[], None]
    ) -> None:
        """Take the table to be unfinished. `fill` finishes it."""
        assert self.table is not None
        self._unfinished = self.table, grid, fill
        self.permutations = permutations
        del self.table

    @property
    def has_table(self) -> bool:
        """Whether the table is complete, so that `finish_table` has nothing left to do."""
        return self._unfinished is None

    def finish_table(self) -> None:
        """Fill in the rest of the table. For many pieces, this releases the GIL."""
        if not (unfinished := self._unfinished):
            return
        table, grid, fill = unfinished
        fill()
        if self.permutations:
            self.permutation_ids = _permutation_ids(grid)
        self.table, self._unfinished = table, None

    def select(self, pieces: slice | NDArray[np.int64], table: NDArray[np.int64]) -> Transfer:
        """As in the base class, but permuted pieces keep their permutations."""
        arguments = self.write, self.device, self.keep, int(table[2, -1])
        if not self.permutations:
            return Transfer(*arguments, table=table)
        part = RowTransfer(*arguments, table=table)
        part.permutations, part._unfinished = self.permutations, None
        part.permutation_ids = self.permutation_ids[pieces]
        return part

    if not TYPE_CHECKING:  # A type checker would take every name to be an attribute.

        def __getattr__(self, name: str) -> object:
            if name == "table":
                self.finish_table()
            return object.__getattribute__(self, name)


def _permutation_ids(grid: PieceGrid) -> NDArray[np.int64]:
    of_layers = np.frombuffer(grid.layers, LAYER)["permutation"]
    ids = np.empty(of_layers.size * grid.column_count, np.int64)
    if grid.by_column:
        ids.reshape(grid.column_count, -1)[:] = of_layers
    else:
        ids.reshape(-1, grid.column_count)[:] = of_layers[:, None]
    return ids
