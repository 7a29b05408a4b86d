"""Computes the CRC-32s that a format keeps between its tensors, as a zip archive does.

A checksum lies after its tensor, and is filled in before its place is captured or written. So the
file is written once, and a save that does not capture computes most of them while it is writing.
"""

import functools
import zlib
from collections.abc import Iterator

import numpy as np

from gpuio._core import Checksums
from gpuio._runtime.gil import paced
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._checksums import checksums_of
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._file_draft import NOT_WRITTEN
from gpuio.formats import Column, column_of

CRC_BYTES = 4
HOST_CHUNK_BYTES = 16 << 20
STEP_BYTES, MAX_STEPS = 128 << 20, 64
"""A step takes less time than the writes that are in flight, and looks at every row."""


class FramingChecksums:
    """Puts the tensors' CRC-32s into the framing of an arranged layout, if that has places."""

    def __init__(self, op: CompositeOp, layout: CheckpointLayout) -> None:
        self._op, self._layout = op, layout
        self._final_bytes = layout.nbytes if layout.crc_positions is None else -1
        """The tensors that end at or before this offset have their checksums."""

    async def fill_in(self, end: int) -> None:
        """Make the file final up to this offset, and a step further."""
        if end <= self._final_bytes:
            return
        op, layout, first = self._op, self._layout, self._final_bytes
        self._final_bytes = end + max(STEP_BYTES, layout.nbytes // MAX_STEPS)
        table, positions, ends = layout.table, layout.crc_positions, layout.offsets + layout.sizes
        assert positions is not None
        is_due = (layout.offsets != NOT_WRITTEN) & (first < ends) & (ends <= self._final_bytes)
        indirect = column_of(table.indirect)
        sizes = layout.sizes * is_due
        sizes[indirect] = 0
        devices, addresses = (np.array(each, np.int64) for each in (table.devices, table.addresses))
        checksums = await checksums_of(op, devices, addresses, sizes, table.keep)
        if indirect.size:
            chunks = _add_indirect(layout, indirect[is_due[indirect]], checksums)
            while await op.offload(op, functools.partial(next, chunks, False)):
                pass

        def store() -> None:
            places = positions[is_due, :, None] + np.arange(CRC_BYTES)
            layout.framing[places] = checksums[is_due, None, None].astype("<u4").view(np.uint8)

        await op.compute(op, store, sizes.size // 64)


def _add_indirect(layout: CheckpointLayout, rows: Column, checksums: Checksums) -> Iterator[bool]:
    """Compute the checksums of rows that are copied through the host. Yield after each chunk."""
    copied = 0
    for row in paced(rows.tolist()):
        nbytes = layout.sizes.item(row)
        for start in range(0, nbytes, HOST_CHUNK_BYTES):
            count = min(HOST_CHUNK_BYTES, nbytes - start)
            data = layout.copy_of(row, start, count)
            checksums[row] = zlib.crc32(data.data, checksums.item(row))
            if (copied := copied + count) >= HOST_CHUNK_BYTES:
                copied = 0
                yield True
