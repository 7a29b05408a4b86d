"""Reads the members of a .npz file, or of a compressed .pt file, and verifies their checksums.

A checksum covers a whole member, and is computed on the host. So every member that a load uses is
read from its first byte to its last, in chunks, even for a slice of it or for a tensor on a GPU.
"""

import bisect
import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime.gil import paced
from gpuio.checkpoints._files import group_into_reads, plan_host_ranges
from gpuio.checkpoints._read_table import TensorRead
from gpuio.checkpoints._strides import Box, StridedLayout, split_into_boxes
from gpuio.formats import MemberDecoder, naming, quoted
from gpuio.transports import Transfer


def member_transfers(reads: Iterable[TensorRead], chunk_bytes: int) -> Iterator[Transfer]:
    """Fill the destination of each read. Raise FormatError if a member fails its checksum.

    Each transfer that this yields must be complete before the next is asked for.
    """
    by_member = collections.defaultdict[int, list[TensorRead]](list)
    for read in paced(reads):  # Several tensors may be views of one member.
        by_member[read.shard.header.members[read.name].offset].append(read)
    readers = (_MemberReader(some, chunk_bytes) for some in by_member.values())
    ranges = (each for reader in readers for each in reader.ranges())
    for chunk in group_into_reads(paced(ranges), chunk_bytes):
        transfers, parts = plan_host_ranges([(each.offset, each.nbytes) for each in chunk])
        yield from transfers
        for each, part in paced(zip(chunk, parts, strict=True)):
            each.reader.feed(part)


class _MemberBlock(NamedTuple):
    """A box of a tensor, whose elements all lie between two positions in the member."""

    start: int
    end: int
    box: Box
    read: TensorRead


class _MemberReader:
    """Takes a member's bytes in order, and copies each block to its tensor once it has arrived."""

    def __init__(self, reads: list[TensorRead], chunk_bytes: int) -> None:
        self._read = read = reads[0]
        self._member = read.shard.header.members[read.name]
        self._chunk_bytes = chunk_bytes
        self._decoder = MemberDecoder(self._member)
        blocks = [block for each in paced(reads) for block in _blocks_of(each, chunk_bytes)]
        self._blocks = collections.deque(sorted(blocks, key=lambda block: block.start))
        # The tensor's offset is in the file if the member is stored, and else in the member.
        self._position = 0 if self._member.is_deflated else self._member.offset
        self._partial: list[tuple[_MemberBlock, NDArray[np.uint8]]] = []
        """The blocks of which only some bytes have arrived, each with its bytes. There are several
        only for views whose elements overlap or interleave."""

    def ranges(self) -> Iterator["_MemberRange"]:
        """Yield the ranges of the file to read. They avoid the copy that a split block costs."""
        member = self._member
        offset, end = member.offset, member.offset + member.stored_bytes
        blocks = [] if member.is_deflated else list(self._blocks)
        while offset < end:
            stop = min(offset + self._chunk_bytes, end)
            index = bisect.bisect_right(blocks, stop, key=lambda block: block.end)
            if index < len(blocks) and offset < blocks[index].start < stop:
                stop = blocks[index].start
            yield _MemberRange(self, offset, stop - offset)
            offset = stop

    def feed(self, stored: NDArray[Any]) -> None:
        """Take the bytes of the next range."""
        with naming(f"{self._read.shard.source.text}: its member {quoted(self._read.name)}"):
            for data in self._decoder.decode(stored.data):
                self._take(np.frombuffer(data, np.uint8))

    def _take(self, data: NDArray[np.uint8]) -> None:
        """Take the next inflated bytes, and assign the blocks that they complete."""
        start, end = self._position, self._position + data.size
        self._position = end
        while self._blocks and self._blocks[0].start < end:
            if (block := self._blocks.popleft()).end <= end:
                self._assign(block, data, start)
            else:
                self._partial.append((block, np.empty(block.end - block.start, np.uint8)))
        for block, buffer in self._partial:
            low, high = max(start, block.start), min(end, block.end)
            buffer[low - block.start : high - block.start] = data[low - start : high - start]
            if block.end <= end:
                self._assign(block, buffer, block.start)
        self._partial = [each for each in self._partial if end < each[0].end]

    def _assign(self, block: _MemberBlock, data: NDArray[np.uint8], start: int) -> None:
        read = block.read
        stored = read.in_file.select(block.box).view(data, read.stored.dtype, start)
        read.destination.assign(block.box, read.stored.values_of(stored))


class _MemberRange(NamedTuple):
    """A range of the file, and the reader that is to be fed with it."""

    reader: _MemberReader
    offset: int
    nbytes: int


def _blocks_of(read: TensorRead, max_bytes: int) -> list[_MemberBlock]:
    """Return blocks that cover the elements of a read."""
    layout = read.in_file

    def size_of(part: StridedLayout) -> int:
        return max(part.span_bytes(), part.nbytes)

    boxes = split_into_boxes(layout, size_of, max_bytes) if layout.nbytes else ()
    return [_MemberBlock(*part.bounds(), box, read) for box, part in boxes]
