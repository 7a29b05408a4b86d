"""Checksums of memory, which an operation has computed on the context's threads."""

import collections
import contextlib
import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Operation, WaitingFor
from gpuio._runtime.gil import paced
from gpuio.checkpoints._strides import PieceTable
from gpuio.device import HOST, Crc32Pieces, crc32_parts
from gpuio.formats import Column, TensorLayout, quoted
from gpuio.transports import Transfer

Checksums = NDArray[np.uint32]
"""Some CRC-32s, as `zlib.crc32` gives them, or some terms of those."""

MAX_INFLIGHT_PARTS = 16
PARTS_PER_TURN = 4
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


async def terms_of(op: Operation, device: int, pieces: Crc32Pieces, keep: object) -> Checksums:
    """Return the term of each piece. A message's CRC-32 is the XOR of its pieces' terms.

    However this ends, nothing reads the memory afterwards.
    """
    pool, terms = op.core.gpus.crc32_pool, np.zeros(len(pieces), np.uint32)
    running = collections.deque[tuple[int, Future[Checksums]]]()

    def compute(part: Crc32Pieces, _keep: object) -> Checksums:
        return pool.terms(device, part)

    async def add_oldest() -> None:
        first, future = running[0]
        found: Checksums = await op.wait_for(future)
        running.popleft()
        terms[first : first + found.size] ^= found

    with op.waiting(WaitingFor.OPERATIONS if device == HOST else WaitingFor.GPU):
        try:
            for number, (first, part) in enumerate(crc32_parts(device, pieces), 1):
                op.raise_if_stopped()
                call = functools.partial(compute, part, keep)
                future = op.core.runtime.run_in_thread(call, pool.threads_for(device))
                running.append((first, future))
                if len(running) == MAX_INFLIGHT_PARTS:
                    await add_oldest()
                elif not number % PARTS_PER_TURN:
                    await op.next_turn()
            while running:
                await add_oldest()
        except Exception:
            begun: list[Any] = [future for _, future in running if not future.cancel()]
            for each in begun:
                with contextlib.suppress(Exception):
                    await op.wait_for(each, shield=True)
            raise
    op.raise_if_stopped()
    return terms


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
