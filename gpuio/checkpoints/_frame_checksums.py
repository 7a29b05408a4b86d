"""Computes the CRC-32s that a format keeps between its tensors, as a zip archive does.

That is done before any byte is captured or written, so the file is written once, in any order.
"""

import functools
import zlib
from collections.abc import Iterator

import numpy as np

from gpuio._runtime.gil import paced
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._checksums import Checksums, checksums_of
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._frame import NOT_WRITTEN
from gpuio.formats import Column, column_of

CRC_BYTES = 4
HOST_CHUNK_BYTES = 16 << 20


async def fill_in_checksums(op: CompositeOp, layout: CheckpointLayout) -> None:
    """Put each tensor's CRC-32 into the frame of an arranged layout, if the frame has places."""
    if layout.crc_positions is None:
        return
    table, positions, is_written = layout.table, layout.crc_positions, layout.offsets != NOT_WRITTEN
    indirect = column_of(table.indirect)
    sizes = layout.sizes * is_written
    sizes[indirect] = 0
    devices, addresses = (np.array(each, np.int64) for each in (table.devices, table.addresses))
    checksums = await checksums_of(op, devices, addresses, sizes, table.keep)
    if indirect.size:
        chunks = _add_indirect(layout, indirect[is_written[indirect]], checksums)
        while await op.offload(op, functools.partial(next, chunks, False)):
            pass

    def store() -> None:
        places = positions[is_written, :, None] + np.arange(CRC_BYTES)
        layout.frame[places] = checksums[is_written, None, None].astype("<u4").view(np.uint8)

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
