"""Cuts the rows of a load into batches."""

from typing import NamedTuple

from gpuio._runtime.gil import share_gil
from gpuio.checkpoints._read_table import ABSENT, ReadTable
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._tied_weights import UNFILLED
from gpuio.formats import Column, distinct_rows, runs_of

MAX_BATCH_BYTES, MAX_BATCH_TENSORS = 64 << 20, 2048
SLAB_BATCH_SCALE = 3
"""Making thousands of tensors needs the GIL for most of the time that reading them takes, and every
batch interrupts that. So their batches are this many times as large, but for the first and last."""


class TensorBatch(NamedTuple):
    """Tensors of one file, which are read by one child and become ready together.

    Either all of their arrays are new, or none is.
    """

    shard: Shard
    rows: Column
    """Those of one kind are next to each other."""
    nbytes: int


def read_order(table: ReadTable, filled_by: Column) -> Column:
    """Return the rows to read, file by file, and within a file in the order of the table.

    A row that fills several takes the place of the first of them.
    """
    rows: Column = filled_by[(filled_by != UNFILLED) & (table.kind_numbers != ABSENT)]
    rows = rows[distinct_rows(rows)[0]]
    _, files = distinct_rows(table.shard_numbers[rows])
    return rows[(2 * files + table.is_new[rows]).argsort(kind="stable")]


def in_batches(table: ReadTable, order: Column, has_slabs: bool) -> list[TensorBatch]:
    shard_numbers, ends = table.shard_numbers[order], table.sizes[order].cumsum()
    batches, first, start = list[TensorBatch](), 0, 0
    for in_shard in runs_of(shard_numbers, table.is_new[order]):
        while first < in_shard.stop:
            nbytes = MAX_BATCH_BYTES
            if has_slabs and batches:
                left = ends.item(-1) - start
                nbytes = max(nbytes, min(SLAB_BATCH_SCALE * nbytes, left - nbytes))
            fitting = int(ends.searchsorted(start + nbytes, "right"))
            last = min(max(fitting, first + 1), first + MAX_BATCH_TENSORS, in_shard.stop)
            shard, end = table.shards[shard_numbers.item(first)], ends.item(last - 1)
            rows = order[first:last]
            rows = rows[table.kind_numbers[rows].argsort(kind="stable")]
            batches.append(TensorBatch(shard, rows, end - start))
            first, start = last, end
            share_gil()
    return batches
