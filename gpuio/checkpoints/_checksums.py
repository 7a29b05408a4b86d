"""Checksums of memory, which an operation has computed on the context's threads.

A piece's *term* is its CRC-32, shifted by the bytes that follow it in its tensor. The tensor's CRC
is the XOR of its pieces' terms, so pieces are summed on any device and in any order.
"""

from collections.abc import Mapping

import numpy as np

from gpuio._core import Checksums, Operation, terms_of
from gpuio._runtime.gil import paced
from gpuio.checkpoints._strides import PieceTable
from gpuio.device import Crc32Pieces
from gpuio.formats import Column, TensorLayout, quoted
from gpuio.transports import Transfer

PIECES_PER_ITEM = 16
"""Work on columns of so many pieces counts as one item for `CompositeOp.compute`."""


async def checksums_of(
    op: Operation, devices: Column, addresses: Column, sizes: Column, keep: object
) -> Checksums:
    """Return the CRC-32 of each run of bytes. `keep` keeps their memory alive."""
    checksums = np.zeros(sizes.size, np.uint32)
    pieces = np.stack((addresses, sizes, np.zeros_like(sizes)), axis=1)
    for device in np.unique(devices[sizes > 0]).tolist():
        rows = np.flatnonzero((devices == device) & (sizes > 0))
        checksums[rows] = await terms_of(op, device, pieces[rows], keep)
    return checksums


def pieces_of(transfer: Transfer) -> PieceTable:
    """Return a new table of a transfer's offsets, addresses and sizes."""
    if transfer.table is None:
        return np.array([[transfer.offset], [transfer.address], [transfer.nbytes]], np.int64)
    table = transfer.table.copy()
    table[2, 1:] -= transfer.table[2, :-1]
    return table


def in_messages(table: PieceTable, ends: Column) -> tuple[Column, Crc32Pieces]:
    """Place pieces of a file in the messages that end at these sorted offsets.

    Return the number of each piece's message, and the pieces as `terms_of` takes them.
    """
    offsets, addresses, sizes = table
    numbers = np.minimum(ends.searchsorted(offsets, "right"), ends.size - 1)
    return numbers, np.stack((addresses, sizes, ends[numbers] - offsets - sizes), axis=1)


def name_at(tensors: Mapping[str, TensorLayout], offset: int) -> str:
    """Return the quoted name of the tensor whose bytes start at an offset, for a message."""
    names = (name for name, each in paced(tensors.items()) if each.offset == offset and each.nbytes)
    return quoted(next(names, f"at byte {offset}"))
