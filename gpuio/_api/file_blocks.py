"""The cache and the read-ahead of a file object.

A *block* is a range of the file that one request reads into memory of our own. Blocks do not
overlap. No request gets the caller's buffer, because a C library frees that as soon as a read has
failed, and a stalled request might still write to it.

A *run* is a series of reads, each of which begins near the end of the one before. The read-ahead
is as long as the run so far, so random reads cause none.
"""

import bisect
import collections
import dataclasses
import errno
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from gpuio._base.priority import Priority
from gpuio._core.request import BlockingRequest
from gpuio._core.unretrieved import mark_retrieved
from gpuio._runtime.signals import DeferSignals

if TYPE_CHECKING:
    from gpuio._api.blocking import BlockingHandle

MIN_BLOCK_BYTES = 256 << 10
"""Every block begins at a multiple of this."""
LARGEST_BLOCKS = 8
"""The buffer holds this many blocks of the largest size."""
MIN_BUFFER_BYTES = LARGEST_BLOCKS * MIN_BLOCK_BYTES
KEPT_RUNS = 4
"""A library may read its index, or another column, between two reads of a run."""


@dataclasses.dataclass(eq=False)
class FileBlock:
    start: int
    data: NDArray[np.uint8]
    request: BlockingRequest[int]
    is_checked: bool = False
    """Whether the file was found unchanged after the request had ended."""

    @property
    def end(self) -> int:
        return self.start + self.data.size


@dataclasses.dataclass(eq=False)
class SequentialRun:
    start: int
    last_read_at: int
    end: int


class FileBlocks:
    """One thread at a time may use it."""

    def __init__(
        self,
        handle: "BlockingHandle",
        name: str,
        capacity_bytes: int,
        priority: Priority | str,
        timeout: float | None,
    ) -> None:
        self._handle, self._name, self._capacity_bytes = handle, name, capacity_bytes
        self._keywords: dict[str, Any] = {"priority": priority, "timeout": timeout}
        self._max_block_bytes = capacity_bytes // MIN_BUFFER_BYTES * MIN_BLOCK_BYTES
        self._stat = handle.stat(**self._keywords)
        if self._stat.is_dir:
            raise IsADirectoryError(errno.EISDIR, "Is a directory", name)
        self.size: int = self._stat.size
        self._blocks = collections.OrderedDict[int, FileBlock]()
        """By their starts. The least recently used is first."""
        self._starts: list[int] = []
        """The keys of `_blocks`, sorted."""
        self._held_bytes = 0
        self._runs = collections.deque[SequentialRun](maxlen=KEPT_RUNS)

    def copy_to(self, buffer: memoryview, offset: int) -> int:
        """Fill a buffer from an offset on, or up to the end of the file. Return the count."""
        end = min(offset + len(buffer), self.size)
        if end <= offset:
            return 0
        wanted_end = min(end + self._note_read(offset, end), self.size)
        position = offset
        while position < end:
            # This leaves room for a block at each side, so that none of these evicts another.
            limit = min(wanted_end, position + self._capacity_bytes // 2)
            block_bytes = max(end - position, (wanted_end - end) // 4)
            block = ahead = self._block_at(position, block_bytes)
            while ahead.end < limit:
                block_bytes = max(end - ahead.end, (wanted_end - end) // 4)
                ahead = self._block_at(ahead.end, block_bytes)
            self._wait_for(block)
            part = block.data[position - block.start : end - block.start]
            # NumPy copies without the GIL.
            np.copyto(np.frombuffer(buffer, np.uint8, part.size, position - offset), part)
            position += part.size
        return end - offset

    def clear(self) -> None:
        """Forget every block. Closing the handle stops their requests."""
        self._blocks, self._starts, self._held_bytes = collections.OrderedDict(), [], 0

    def _note_read(self, start: int, end: int) -> int:
        """Add a read to its run, and return how many bytes to read ahead."""
        for run in self._runs:
            if abs(start - run.end) <= MIN_BLOCK_BYTES:
                self._runs.remove(run)
                break
        else:
            run = SequentialRun(start, start, end)
        self._runs.appendleft(run)
        # The previous read does not count, because `io.BufferedReader` splits one read into two.
        ahead_bytes = max(run.last_read_at - run.start, 0)
        run.last_read_at, run.end = start, end
        return min(ahead_bytes, self._capacity_bytes // 2)

    def _block_at(self, offset: int, nbytes: int) -> FileBlock:
        """Return the block that holds an offset. If there is none, request about `nbytes`."""
        index = bisect.bisect(self._starts, offset)
        if index and offset < (block := self._blocks[self._starts[index - 1]]).end:
            self._blocks.move_to_end(block.start)
            return block

        start, end = offset - offset % MIN_BLOCK_BYTES, offset + max(nbytes, 1)
        next_start = self._starts[index] if index < len(self._starts) else self.size
        end = min(end + -end % MIN_BLOCK_BYTES, start + self._max_block_bytes, next_start)
        while self._held_bytes + end - start > self._capacity_bytes:
            self._drop(next(iter(self._blocks.values())))
        with DeferSignals():
            return self._request_block(start, end)

    def _request_block(self, start: int, end: int) -> FileBlock:
        data = np.empty(end - start, np.uint8)
        started = self._handle.read(data, start, partial=True, wait=False, **self._keywords)
        # The failure of a block matters only to a read that needs it, and never to a close.
        request = cast("BlockingRequest[int]", started)
        request.promise_retrieval()
        request.add_done_callback(mark_retrieved)
        self._blocks[start] = block = FileBlock(start, data, request)
        self._held_bytes += data.size
        bisect.insort(self._starts, start)
        return block

    def _wait_for(self, block: FileBlock) -> None:
        """Wait until a block has the bytes of the version that was opened, or raise."""
        if block.is_checked:
            return
        try:
            count = block.request.result()
            # A handle outlasts a replacement, but it would show a write in place.
            if count < block.data.size or self._handle.stat(**self._keywords) != self._stat:
                raise OSError(errno.ESTALE, "The file has changed since it was opened", self._name)
        except Exception:
            # The blocks ahead have probably failed too, and another read is to try them again.
            for other in [each for each in self._blocks.values() if not each.is_checked]:
                self._drop(other)
            raise
        block.is_checked = True

    def _drop(self, block: FileBlock) -> None:
        with DeferSignals():
            self._starts.remove(block.start)
            del self._blocks[block.start]
            self._held_bytes -= block.data.size
        if not block.request.done():
            block.request.cancel()
