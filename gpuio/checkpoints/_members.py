"""Reads the members of a .npz file into their tensors, and verifies their checksums.

A checksum covers a whole member, and is computed on the host. So every member that a load uses is
read from its first byte to its last, in chunks, even for a slice of it or for a tensor on a GPU.
"""

import bisect
import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Operation
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile
from gpuio.checkpoints._strides import Grid, Key, halves
from gpuio.checkpoints._tensor_read import Item
from gpuio.formats import naming, npz, quoted


async def read_members(
    job: CompositeOp, op: Operation, opened: CheckpointFile, items: Iterable[Item], chunk_bytes: int
) -> None:
    """Fill each item's `out`. Raises FormatError if a member fails its checksum."""
    readers = (_MemberReader(item, chunk_bytes) for item in items)
    for chunk in _in_chunks(readers, chunk_bytes):
        parts = await opened.read(op, [(each.offset, each.nbytes) for each in chunk])
        await job.offload(op, functools.partial(_feed_all, chunk, parts))


class _Block(NamedTuple):
    """A part of a tensor, whose elements all lie between two positions in the member."""

    start: int
    end: int
    key: Key


class _MemberReader:
    """Takes a member's bytes in order, and copies each block to the tensor once it has arrived."""

    def __init__(self, item: Item, chunk_bytes: int) -> None:
        self._item, self._member = item, item.shard.members[item.name]
        self._decoder = npz.MemberDecoder(self._member)
        self._blocks = collections.deque(sorted(_blocks_of(item.source, chunk_bytes)))
        # The tensor's offset is in the file if the member is stored, and else in the member.
        self._position = 0 if self._member.is_deflated else self._member.offset
        self._partial: NDArray[np.uint8] | None = None
        """The next block's bytes, while only some of them have arrived."""

    def ranges(self, chunk_bytes: int) -> Iterator["_Range"]:
        """The ranges of the file to read. They avoid splitting a block, which costs a copy."""
        member = self._member
        offset, end = member.offset, member.offset + member.stored_bytes
        blocks = [] if member.is_deflated else list(self._blocks)
        while offset < end:
            stop = min(offset + chunk_bytes, end)
            index = bisect.bisect_right(blocks, stop, key=lambda block: block.end)
            if index < len(blocks) and offset < blocks[index].start < stop:
                stop = blocks[index].start
            yield _Range(self, offset, stop - offset)
            offset = stop

    def feed(self, stored: NDArray[Any]) -> None:
        with naming(f"{self._item.shard.source.text}: its member {quoted(self._item.name)}"):
            for data in self._decoder.decode(stored.data):
                self._take(np.frombuffer(data, np.uint8))

    def _take(self, data: NDArray[np.uint8]) -> None:
        start, end = self._position, self._position + data.size
        self._position = end
        while self._blocks and (block := self._blocks[0]).start < end:
            if start <= block.start and block.end <= end:
                self._assign(block, data, start)
            else:
                if self._partial is None:
                    self._partial = np.empty(block.end - block.start, np.uint8)
                low, high = max(start, block.start), min(end, block.end)
                arrived = data[low - start : high - start]
                self._partial[low - block.start : high - block.start] = arrived
                if end < block.end:
                    return
                self._assign(block, self._partial, block.start)
                self._partial = None
            self._blocks.popleft()

    def _assign(self, block: _Block, data: NDArray[np.uint8], start: int) -> None:
        item = self._item
        assert item.out
        item.out.assign(block.key, item.source.at(block.key).view(data, item.tensor.dtype, start))


class _Range(NamedTuple):
    reader: _MemberReader
    offset: int
    nbytes: int


def _in_chunks(readers: Iterable[_MemberReader], chunk_bytes: int) -> Iterator[list[_Range]]:
    """Groups of ranges that are each one read, so that small members share a read."""
    chunk: list[_Range] = []
    total = 0
    for reader in readers:
        for each in reader.ranges(chunk_bytes):
            if chunk and total + each.nbytes > chunk_bytes:
                yield chunk
                chunk, total = [], 0
            chunk.append(each)
            total += each.nbytes
    if chunk:
        yield chunk


def _feed_all(chunk: list[_Range], parts: list[NDArray[Any]]) -> None:
    for each, part in zip(chunk, parts, strict=True):
        each.reader.feed(part)


def _blocks_of(grid: Grid, most_bytes: int) -> Iterator[_Block]:
    """Blocks that cover the grid, and span at most so many bytes unless one element is larger.

    They do not overlap, since each split is along the axis with the longest stride.
    """
    left = [(tuple(slice(0, length) for length in grid.shape), grid)] if grid.nbytes else []
    while left:
        key, part = left.pop()
        start, end = part.bounds()
        if end - start <= max(most_bytes, part.itemsize):
            yield _Block(start, end, key)
        else:
            left += ((half, grid.at(half)) for half in halves(key, part))
