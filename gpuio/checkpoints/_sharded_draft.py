"""Divides a state among shards, and lays those end to end as if they were one file.

A save then captures and writes them as it does any file, and `_sharded_save.py` cuts them apart.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuio._runtime.gil import paced
from gpuio.checkpoints._file_draft import FileDraft, Framing
from gpuio.checkpoints._safetensors_draft import PYTORCH_FORMAT, SafetensorsState
from gpuio.formats import Column, index_writer
from gpuio.formats._tensor_layout import DATA_ALIGNMENT


class ShardRange(NamedTuple):
    """Where one shard lies in the layout. Some padding, which is not written, may follow it."""

    name: str
    start: int
    end: int


class ShardPlan:
    """The files of a sharded save. They are known once the layout of its `draft` is arranged."""

    shards: list[ShardRange]
    index: bytearray

    def __init__(self, stem: str, tag: bytes, max_shard_bytes: int) -> None:
        self.save_name, self._max_bytes = index_writer.save_name(stem, tag), max_shard_bytes

    def draft(self, state: SafetensorsState) -> FileDraft:
        # Any two neighbouring shards have more than the limit between them.
        most_shards = min(len(state.table), 2 * state.table.nbytes // self._max_bytes + 1)
        text_length = state.text_length + most_shards * DATA_ALIGNMENT
        return FileDraft(state.table, lambda sizes: self._make_framing(state, sizes), text_length)

    @property
    def nbytes(self) -> int:
        """The size of all the files."""
        return len(self.index) + sum(shard.end - shard.start for shard in self.shards)

    def _make_framing(self, state: SafetensorsState, sizes: Column) -> Framing:
        rows_of_shards = list(paced(_divide(sizes, self._max_bytes)))
        names = index_writer.shard_names(self.save_name, len(rows_of_shards))
        metadata = PYTORCH_FORMAT | state.given_metadata()
        data, offsets, end = bytearray(), np.empty_like(sizes), 0
        self.shards = []
        for name, rows in paced(zip(names, rows_of_shards, strict=True)):
            # The padding keeps captured bytes aligned as their offsets are, for direct IO.
            start = end + -end % DATA_ALIGNMENT
            framing = state.framing_of(rows, sizes, metadata)
            data += bytes(start - end) + framing.data
            offsets[rows] = start + framing.offsets
            end = start + len(framing.data) + int(sizes[rows].sum())
            self.shards.append(ShardRange(name, start, end))

        counts = (rows.stop - rows.start for rows in rows_of_shards)
        files = itertools.chain.from_iterable(map(itertools.repeat, names, counts))
        # No reader opens a shard that has no tensors, so its metadata has to be in the index.
        in_index = ({} if sizes.size else metadata) | state.state_metadata(sizes)
        weight_map = zip(state.encoded.names, files, strict=True)
        self.index = index_writer.index_for(weight_map, int(sizes.sum()), in_index)
        state.encoded.free()
        return Framing(data, offsets)


def _divide(sizes: Column, max_bytes: int) -> Iterator[slice]:
    """Yield the rows of each shard, of which there is at least one. A larger tensor is alone."""
    ends, first, start = sizes.cumsum(), 0, 0
    while (stop := max(int(ends.searchsorted(start + max_bytes, "right")), first + 1)) < sizes.size:
        yield slice(first, stop)
        first, start = stop, ends.item(stop - 1)
    yield slice(first, sizes.size)
