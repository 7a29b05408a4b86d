"""A load reads each tensor into its destination. A new array has C's order and native byte order.

A tensor whose bytes can lie in its destination as they do in the file is read straight there, by
GPUDirect Storage where that works. Casts, transposes and big-endian data go through the host, in
chunks. So does every member of a `.npz` file, for its checksum. Of a slice only that part is read,
and if it has thousands of pieces, also the gaps of under 256 bytes between them.

A cast gives what the destination's framework gives on that device: `Tensor.copy_` for PyTorch, and
`astype` for NumPy and CuPy. For other arrays, and for CuPy with bfloat16 or fp8, it is NumPy's.

| Stored | NumPy | CuPy | PyTorch | JAX |
|---|---|---|---|---|
| bfloat16 | From `ml_dtypes` | From `ml_dtypes` | Its own | Its own |
| fp8 | From `ml_dtypes` | Its bits, as `uint8` | Its own | Its own |
| Packed fp4 | `uint8` | `uint8` | `float4_e2m1fn_x2` | `uint8` |
| Packed fp6 | `uint8` | `uint8` | `uint8` | `uint8` |

Without `jax_enable_x64`, JAX gets 32 bits for 64. An integer that would not fit, or a finite number
that would become infinite, is then an `OverflowError`. A dtype that gpuio lacks is a `FormatError`,
and one that the framework lacks is a `TypeError`. Either names the tensor, and is raised only if
that tensor is asked for, so `names` loads the others.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuio._core import Operation
from gpuio._runtime.gil import paced, paced_slices
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, group_into_reads, make_transfer
from gpuio.checkpoints._read_table import ReadGroup
from gpuio.checkpoints._strides import (
    Box,
    CopyPlan,
    PieceTable,
    StridedLayout,
    host_read_bytes,
    plan_host_read,
    split_into_boxes,
)
from gpuio.checkpoints._zip_members import member_transfers
from gpuio.device import HOST
from gpuio.formats import Column
from gpuio.transports import Transfer

HOST_CHUNK_BYTES = 16 << 20
PIECES_PER_TRANSFER = 1 << 16
"""Tensors of many pieces share a transfer, up to this many pieces."""
MEMBERS_PER_STEP = 256
"""So many members of an archive are read together, each of which takes several objects."""


class _HostChunk(NamedTuple):
    """The same box of several tensors of a group, which lie end to end in a buffer on the host."""

    group: ReadGroup
    indices: slice
    box: Box
    in_file: StridedLayout
    """The box, in a tensor whose first element is at the offset 0."""
    stride: int
    nbytes: int


def in_file_order(device: int, pieces: PieceTable, keep: Iterable[object]) -> Transfer:
    """Return a read of these pieces. In that order, a transport reads neighbours together."""
    return make_transfer(False, device, pieces[:, pieces[0].argsort(kind="stable")], keep)


async def fill(
    op: Operation,
    parent: CompositeOp,
    opened: CheckpointFile,
    groups: Iterable[ReadGroup],
    keep: list[Any],
) -> None:
    """Fill the destinations, which `keep` keeps alive, as the child `op`."""
    take_next = functools.partial(next, _transfers(groups, keep), None)
    while transfer := await parent.offload(op, take_next):
        await opened.transfer(op, [transfer])


def _transfers(groups: Iterable[ReadGroup], keep: list[Any]) -> Iterator[Transfer]:
    """Yield the transfers for some reads. Each must be complete before the next is asked for."""
    members: list[ReadGroup] = []
    indirect: list[ReadGroup] = []
    direct = _direct_pieces(groups, members, indirect)
    for parts in group_into_reads(direct, PIECES_PER_TRANSFER):
        for device in {device for device, *_ in parts}:
            tables = [table for on, table, _ in parts if on == device]
            yield in_file_order(device, np.concatenate(tables, 1), keep)
    for chunks in group_into_reads(paced(_host_chunks(indirect)), HOST_CHUNK_BYTES):
        yield from _through_host(chunks)
    reads = (group.read_at(index) for group in members for index in range(group.starts.size))
    while some := list(paced(itertools.islice(reads, MEMBERS_PER_STEP))):
        yield from member_transfers(some, HOST_CHUNK_BYTES)


def _direct_pieces(
    groups: Iterable[ReadGroup], members: list[ReadGroup], indirect: list[ReadGroup]
) -> Iterator[tuple[int, PieceTable, int]]:
    """Yield a device, pieces that go straight to it, and their count. Sort out the other groups."""
    for group in groups:
        first = group.read_at(0)
        if first.shard.header.members:
            members.append(group)
            continue
        destination = first.destination
        copy = CopyPlan.of(first.in_file, destination.layout)._replace(starts=(0, 0))
        is_converted = destination.dtype != first.stored.dtype or first.stored.is_lazy
        if is_converted or not copy.is_worth_reading_by_piece():
            indirect.append(group)
            continue
        for pattern in copy.tables():
            step = max(PIECES_PER_TRANSFER // pattern.shape[1], 1)
            for part in paced_slices(group.starts.size, step):
                table = _repeated(pattern, group.starts[part], group.addresses[part])
                yield destination.device, table, table.shape[1]


def _repeated(pattern: PieceTable, offsets: Column, addresses: Column) -> PieceTable:
    """Return the pieces of a pattern again and again, moved by each offset and address."""
    shifts = np.stack((offsets, addresses, np.zeros_like(offsets)))
    table: PieceTable = shifts[:, :, None] + pattern[:, None, :]
    return table.reshape(3, -1)


def _host_chunks(groups: list[ReadGroup]) -> Iterator[_HostChunk]:
    for group in groups:
        in_file = group.read_at(0).in_file._replace(start=0)
        for box, part in split_into_boxes(in_file, _bytes_on_host, HOST_CHUNK_BYTES):
            stride = host_read_bytes(part)
            stride += -stride % 16  # The padding aligns the next box.
            for some in paced_slices(group.starts.size, max(HOST_CHUNK_BYTES // stride, 1)):
                yield _HostChunk(group, some, box, part, stride, (some.stop - some.start) * stride)


def _bytes_on_host(in_file: StridedLayout) -> int:
    """The elements of a broadcast view take more memory than is read, once they are copied."""
    return max(host_read_bytes(in_file), in_file.nbytes)


def _through_host(chunks: list[_HostChunk]) -> Iterator[Transfer]:
    """Read the chunks into one buffer on the host, and copy each from there to its destination."""
    buffer = np.empty(sum(chunk.nbytes for chunk in chunks), np.uint8)
    tables: list[PieceTable] = []
    in_buffer: list[StridedLayout] = []
    position = 0
    for group, indices, _, in_file, stride, nbytes in paced(chunks):
        copy, layout = plan_host_read(in_file, position)
        addresses = buffer.ctypes.data + np.arange(0, nbytes, stride)
        tables += (_repeated(each, group.starts[indices], addresses) for each in copy.tables())
        in_buffer.append(layout)
        position += nbytes
    yield in_file_order(HOST, np.concatenate(tables, 1), [buffer])
    for (group, indices, box, _, stride, _), layout in zip(chunks, in_buffer, strict=True):
        for number, index in enumerate(paced(range(indices.start, indices.stop))):
            read = group.read_at(index)
            stored = layout.view(buffer, read.stored.dtype, -number * stride)
            read.destination.assign(box, read.stored.values_of(stored))
