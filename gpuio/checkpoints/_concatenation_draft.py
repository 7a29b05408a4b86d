"""Checks a `Concatenation` within the application's call, and later makes its framing."""

import functools
from collections.abc import Mapping

import numpy as np

from gpuio._runtime.gil import paced, paced_slices
from gpuio.checkpoints._concatenation import Concatenation
from gpuio.checkpoints._file_draft import FileDraft, Framing
from gpuio.checkpoints._save_table import SaveTable, UnsplitTensors
from gpuio.formats import Column
from gpuio.formats._tensor_layout import DATA_ALIGNMENT
from gpuio.formats.pickle_writer import pickle_of_tensor, torch_dtype_of
from gpuio.formats.pytorch_writer import TorchArchive

_BYTES = bytes, bytearray, memoryview
_COPY_BYTES = 256 << 10
_TEXT_PER_ITEM = 1024
"""An item's part of the framing takes about as long to make as this much of a header."""


def concatenation_draft(given: Concatenation, metadata: Mapping[str, str] | None) -> FileDraft:
    """Raise TypeError or ValueError if an item cannot be saved."""
    if metadata:
        raise ValueError("a Concatenation has no metadata")
    contents = [
        memoryview(item).cast("B") if isinstance(item, _BYTES) else None
        for item in paced(given._items)
    ]
    numbers = [number for number, content in enumerate(paced(contents)) if content is None]
    table = SaveTable(keeps_byte_order=False)
    names = [f"item {number}" for number in paced(numbers)]
    table.add_all(UnsplitTensors(names, [given._items[number] for number in paced(numbers)]))
    dtypes = []
    for row, kind in paced(zip(table.first_rows, table.kinds, strict=True)):
        if not (dtype := torch_dtype_of(kind.dtype_name, kind.packed)):
            name = kind.packed or kind.dtype_name
            raise ValueError(f"PyTorch cannot hold item {numbers[row]}, of {name}")
        dtypes.append(dtype)
    text_length = _TEXT_PER_ITEM * len(contents) + sum(map(len, filter(None, contents)))
    return FileDraft(
        table, functools.partial(_framing, given, contents, table, dtypes), text_length
    )


def _framing(
    given: Concatenation,
    contents: list[memoryview | None],
    table: SaveTable,
    dtypes: list[str],
    sizes: Column,
) -> Framing:
    """Make the framing, and set `given.ranges`. `contents` has None for each tensor."""
    archives = [  # Tensors of one kind differ only in their bytes and their checksums.
        TorchArchive(pickle_of_tensor(dtype, kind.shape), [sizes.item(row)])
        for dtype, kind, row in paced(zip(dtypes, table.kinds, table.first_rows, strict=True))
    ]
    offsets, crc_positions = np.empty_like(sizes), np.empty((sizes.size, 2), np.int64)
    data, ranges, end, row = bytearray(), [], 0, 0
    for content in paced(contents):
        if content is not None:
            start, nbytes = end, len(content)
            for part in paced_slices(nbytes, _COPY_BYTES):
                data += content[part]
        else:
            archive = archives[table.kind_numbers[row]]
            before = archive.offsets.item(0)
            # Direct IO writes a partial block through the page cache, which holds up the rest.
            is_aligned = sizes.item(row) >= DATA_ALIGNMENT
            data += bytes(gap := -(end + before) % DATA_ALIGNMENT if is_aligned else 0)
            start, nbytes = end + gap, archive.nbytes
            offsets[row], crc_positions[row] = start + before, archive.crc_positions[0] + len(data)
            data += archive.framing
            row += 1
        ranges.append((start, nbytes))
        end = start + nbytes
    given.ranges = ranges
    return Framing(data, offsets, crc_positions)
