"""Reads tensors of one file into their destinations.

A tensor whose bytes can lie in its destination as they do in the file is read straight there. Any
other goes through the host, in chunks. So does every member of a zip archive, for its checksum.
"""

import collections
from collections.abc import Iterator

import numpy as np

from gpuio._core import Operation
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, group_into_reads, make_transfer
from gpuio.checkpoints._strides import (
    Box,
    CopyPlan,
    PieceTable,
    StridedLayout,
    host_read_bytes,
    plan_host_read,
    split_into_boxes,
)
from gpuio.checkpoints._tensor_read import TensorRead
from gpuio.checkpoints._zip_members import read_members
from gpuio.device import HOST
from gpuio.transports import Transfer

HOST_CHUNK_BYTES = 16 << 20

_HostChunk = tuple[TensorRead, Box, int]
"""A box of a tensor, and how many bytes of the host's buffer it takes."""


async def fill(
    op: Operation, parent: CompositeOp, opened: CheckpointFile, reads: list[TensorRead]
) -> None:
    """Fill the destination of each read, as the child `op`."""
    if reads[0].shard.header.members:
        await read_members(op, parent, opened, reads, HOST_CHUNK_BYTES)
        return
    indirect: list[TensorRead] = []
    for transfer in _direct_transfers(reads, indirect):
        await opened.transfer(op, [transfer])
    for chunks in group_into_reads(_host_chunks(indirect), HOST_CHUNK_BYTES):
        await _read_through_host(op, parent, opened, chunks)


def _direct_transfers(reads: list[TensorRead], indirect: list[TensorRead]) -> Iterator[Transfer]:
    """Yield the transfers straight to the destinations. Add every other read to `indirect`."""
    # The tensors that are one piece each share one transfer for each device.
    pieces_on: dict[int, list[tuple[int, int, int]]] = collections.defaultdict(list)
    kept = [read.destination.keep for read in reads if read.destination]
    for read in reads:
        in_file, destination = read.in_file, read.destination
        assert destination
        if not in_file.nbytes:
            continue
        layout, is_same_dtype = destination.layout, destination.dtype == read.stored.dtype
        if is_same_dtype and destination.is_contiguous and in_file.strides == layout.strides:
            pieces_on[destination.device].append((in_file.start, layout.start, layout.nbytes))
            continue
        copy = CopyPlan.of(in_file, layout)
        if not is_same_dtype or not copy.is_worth_reading_by_piece():
            indirect.append(read)
        elif copy.axes:
            for table in copy.tables():
                yield make_transfer(False, destination.device, table, [destination.keep])
        else:
            pieces_on[destination.device].append((*copy.starts, copy.piece_bytes))
    for device, pieces in pieces_on.items():
        yield make_transfer(False, device, np.array(sorted(pieces), np.int64).T, kept)


def _host_chunks(reads: list[TensorRead]) -> Iterator[_HostChunk]:
    for read in reads:
        for box, part in split_into_boxes(read.in_file, host_read_bytes, HOST_CHUNK_BYTES):
            nbytes = host_read_bytes(part)
            yield read, box, nbytes + -nbytes % 16  # The padding aligns the next chunk.


async def _read_through_host(
    op: Operation, parent: CompositeOp, opened: CheckpointFile, chunks: list[_HostChunk]
) -> None:
    """Read the chunks into one buffer on the host, and copy each from there to its destination."""
    buffer = np.empty(sum(nbytes for *_, nbytes in chunks), np.uint8)
    base = address = buffer.ctypes.data
    tables: list[PieceTable] = []
    in_buffer: list[StridedLayout] = []
    for read, box, nbytes in chunks:
        copy, layout = plan_host_read(read.in_file.select(box), address)
        tables += copy.tables()
        in_buffer.append(layout)
        address += nbytes
    await opened.transfer(op, [make_transfer(False, HOST, np.concatenate(tables, 1), [buffer])])

    def assign() -> None:
        for (read, box, _), layout in zip(chunks, in_buffer, strict=True):
            assert read.destination
            read.destination.assign(box, layout.view(buffer, read.stored.dtype, base))

    await parent.offload(op, assign)
