"""The steps of a save, which releases the application's tensors as soon as it can.

As much as the context's limit allows is *captured*: copied to segments of host memory, and written
from there. That part is the end of the file. The rest is written first, straight from the tensors.

    0                        uncaptured_bytes                       nbytes
    | from the tensors ...   | segment | segment | ...  | segment |
"""

import contextlib
import functools
from typing import NamedTuple

from gpuio._core import CoroutineFunction, Operation, OperationGroup, io_ops
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._requests import SaveOp
from gpuio.checkpoints._save_order import SaveOrderEntry
from gpuio.checkpoints._save_target import SaveTarget
from gpuio.device import HOST, Pages
from gpuio.transports import Mode, Source, Transfer, Transport
from gpuio.transports.registry import HOST_MEMORY

UNCAPTURED_WRITE_BYTES = 64 << 20
"""How much one child writes straight from the tensors."""
MAX_INFLIGHT_WRITES = 8
MIN_UNCACHED_SAVE_BYTES = 64 << 20
"""A checkpoint of this size is durable sooner by direct IO, and then evicts no cached pages."""


class _CapturedRange(NamedTuple):
    """A range of the file, and the segment to which it is copied."""

    start: int
    end: int
    pages: Pages


async def run_save(
    op: SaveOp, transport: Transport, target: Source, layout: CheckpointLayout, overwrite: bool
) -> int:
    """The coroutine of a save."""
    with op.running(), SaveOrderEntry(op, target) as entry, contextlib.closing(layout):
        if layout.nbytes >= MIN_UNCACHED_SAVE_BYTES:
            target, transport = op.core.resolve(transport.uncached(target))
        mode = Mode.PATCH if transport.fixed_size else Mode.REPLACE
        io_ops.check_can_write(transport, mode, durable=False)
        op.start_progress(layout.nbytes)
        await io_ops.follow_streams(op)
        async with CheckpointFiles(op, transport) as files:
            writer = _CheckpointWriter(op, layout)
            await writer.run(SaveTarget(op, entry, files, target, layout, overwrite))
    return layout.nbytes


class _CheckpointWriter:
    """Captures and writes the bytes of one save."""

    def __init__(self, parent: SaveOp, layout: CheckpointLayout) -> None:
        self._parent, self._layout = parent, layout
        self._pool = parent.core.gpus.snapshot_pool
        _, self._memory_transport = parent.core.resolve(HOST_MEMORY)
        self._ranges: list[_CapturedRange] = []
        self._users: dict[Pages, list[Operation]] = {}
        """For each segment that has yet to be written, the children that have used it."""
        self._bytes_only_in_tensors = layout.nbytes

    async def run(self, target: SaveTarget) -> None:
        parent = self._parent
        try:
            uncaptured_bytes = self._take_segments()
            async with OperationGroup(parent) as captures:
                for each in self._ranges:
                    self._start_on(each, captures, "capture", self._capture)
                if opened := await target.open():
                    await self._write_all(opened, uncaptured_bytes, captures)
        finally:
            unwritten, self._users = self._users, {}
            for pages, users in unwritten.items():
                self._pool.give_back(pages, is_in_use=any(user.coroutine for user in users))
        if opened:
            await target.commit()
            return
        parent.moved = parent.nbytes  # A later save has overtaken this one, so nothing is written.
        if uncaptured_bytes:
            self._release_tensor_bytes(uncaptured_bytes)

    def _take_segments(self) -> int:
        """Take segments for as much of the file's end as possible. Return where they begin."""
        end, step = self._layout.nbytes, self._pool.segment_bytes
        while end and (pages := self._pool.take()):
            start = (end - 1) // step * step
            self._ranges.append(_CapturedRange(start, end, pages))
            self._users[pages] = []
            end = start
        self._ranges.reverse()
        return end

    async def _write_all(
        self, opened: CheckpointFile, uncaptured_bytes: int, captures: OperationGroup
    ) -> None:
        async with OperationGroup(self._parent) as writes:
            for start in range(0, uncaptured_bytes, UNCAPTURED_WRITE_BYTES):
                end = min(start + UNCAPTURED_WRITE_BYTES, uncaptured_bytes)
                writes.start("write", (), self._write_tensors, opened, start, end)
                await writes.wait(MAX_INFLIGHT_WRITES - 1)
            # The application is waiting for those writes, so no segment's write competes with them.
            await writes.wait()
            for each in self._ranges:
                await captures.wait_for_oldest()
                self._start_on(each, writes, "write", self._write_segment, opened)
                await writes.wait(MAX_INFLIGHT_WRITES - 1)

    def _start_on(
        self,
        captured: _CapturedRange,
        group: OperationGroup,
        verb: str,
        function: CoroutineFunction,
        *args: object,
    ) -> None:
        """Start a child that uses a segment."""
        users = self._users[captured.pages]  # The child may end, and remove this, within `start`.
        users.append(group.start(verb, (), function, captured, *args))

    async def _capture(self, op: Operation, captured: _CapturedRange) -> None:
        """Copy a range to its segment. As a write to a file, that is scheduled like any other."""
        start, end, pages = captured
        transport = self._memory_transport
        segment = CheckpointFile(transport, HOST_MEMORY, transport.open_pages(HOST_MEMORY, pages))
        await self._copy_from_tensors(op, segment, start, end, 0)

    async def _write_tensors(
        self, op: Operation, opened: CheckpointFile, start: int, end: int
    ) -> None:
        with self._parent.counting(op, end - start):
            await self._copy_from_tensors(op, opened, start, end, start)

    async def _write_segment(
        self, op: Operation, captured: _CapturedRange, opened: CheckpointFile
    ) -> None:
        start, end, pages = captured
        with self._parent.counting(op, end - start):
            transfer = Transfer(True, HOST, pages, end - start, start, pages.address)
            await opened.transfer(op, [transfer])
        if self._users.pop(pages, None) is not None:  # Otherwise `run` has given up on this child.
            self._pool.give_back(pages)

    async def _copy_from_tensors(
        self, op: Operation, to: CheckpointFile, start: int, end: int, offset: int
    ) -> None:
        """Write a range of the checkpoint to a file or a segment, at an offset."""
        plan = functools.partial(self._layout.transfers, start, end, offset)
        is_direct = self._layout.is_direct(start, end)
        await to.transfer(op, plan() if is_direct else await self._parent.offload(op, plan))
        self._release_tensor_bytes(end - start)

    def _release_tensor_bytes(self, nbytes: int) -> None:
        self._bytes_only_in_tensors -= nbytes
        if not self._bytes_only_in_tensors:
            self._layout.close()
            self._parent.mark_captured()
