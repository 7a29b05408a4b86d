"""The steps of a save, which releases the application's tensors as soon as it can.

As much as the context's limit allows is *captured*: copied to segments of host memory, and written
from there. That part is the end of the file. The rest is written first, straight from the tensors.

    0                        uncaptured_bytes                       nbytes
    | from the tensors ...   | segment | segment | ...  | segment |

A header that holds checksums belongs to neither part. It is written last.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from gpuio._core import CoroutineFunction, Operation, OperationGroup, io_ops
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles, TransferTarget
from gpuio.checkpoints._frame_checksums import fill_in_checksums
from gpuio.checkpoints._requests import SaveOp
from gpuio.checkpoints._save_checksums import SaveChecksums
from gpuio.checkpoints._save_order import SaveOrderEntry
from gpuio.checkpoints._save_target import SaveTarget
from gpuio.checkpoints._strides import PieceTable
from gpuio.device import HOST, Segment
from gpuio.transports import Mode, Source, Transfer, Transport
from gpuio.transports.registry import HOST_MEMORY

UNCAPTURED_WRITE_BYTES = 32 << 20
"""How much one child writes straight from the tensors."""
MAX_INFLIGHT_WRITES = 16
CHILDREN_PER_TURN = 3
"""Starting a child takes up to 0.3 ms, so the loop gets a turn after so many of the first ones."""
MAX_INFLIGHT_CAPTURES = 16
"""So many keep the bus busy while the application holds the GIL. Each that ends starts two more,
until the limit is reached."""
MIN_UNCACHED_SAVE_BYTES = 64 << 20
"""A checkpoint of this size is durable sooner by direct IO, and then evicts no cached pages."""


class SaveDestination(Protocol):
    """Where a `CheckpointWriter` writes. `SaveTarget` documents these methods."""

    async def open(self) -> TransferTarget | None: ...
    async def commit(self) -> None: ...


class _CapturedRange:
    """A range of the file, and the segment to which it is copied."""

    def __init__(self, start: int, end: int, segment: Segment) -> None:
        self.start, self.end, self.segment = start, end, segment
        self.users: list[Operation] = []
        """The children that have used the segment."""
        self.is_captured = False
        self.filled_by = HOST
        """As for `SnapshotPool.give_back`."""
        self.to_checksum: list[PieceTable] = []
        """The pieces whose checksums are to be computed from the segment."""


async def run_save(
    op: SaveOp, transport: Transport, target: Source, layout: CheckpointLayout, overwrite: bool
) -> int:
    """The coroutine of a save."""
    with op.running():
        await write_file(op, transport, target, layout, SaveTarget, overwrite=overwrite)
    return layout.nbytes


async def write_file(
    op: SaveOp,
    transport: Transport,
    target: Source,
    layout: CheckpointLayout,
    target_class: Callable[..., SaveTarget],
    *,
    overwrite: bool = False,
    has_checksums: bool = False,
) -> None:
    """Write and commit one file. This must begin within the application's call."""
    with SaveOrderEntry(op, target) as entry, contextlib.closing(layout):
        mode = Mode.PATCH if transport.fixed_size else Mode.REPLACE
        io_ops.check_can_write(transport, mode, durable=False)
        op.nbytes = layout.nbytes
        if layout.is_arranged:
            op.start_progress(layout.nbytes)
        await io_ops.follow_streams(op)
        if not layout.is_arranged:
            await op.offload(op, functools.partial(layout.arrange, target.text))
            op.start_progress(layout.nbytes)
        await fill_in_checksums(op, layout)
        if layout.nbytes >= MIN_UNCACHED_SAVE_BYTES:
            target, transport = op.core.resolve(transport.uncached(target))
        async with CheckpointFiles(op, transport) as files:
            destination = target_class(op, entry, files, target, layout, overwrite)
            await CheckpointWriter(op, layout, has_checksums).run(destination)


class CheckpointWriter:
    """Captures and writes the bytes of one save, whose layout is arranged."""

    def __init__(self, parent: SaveOp, layout: CheckpointLayout, has_checksums: bool = False):
        """With `has_checksums`, the layout's header must have a placeholder for them."""
        self._parent, self._layout = parent, layout
        self._checksums = SaveChecksums(parent, layout) if has_checksums else None
        self._start = self._checksums.header_bytes if self._checksums else 0
        """The offset from which the file is written in order."""
        self._pool = parent.core.gpus.snapshot_pool
        _, self._memory_transport = parent.core.resolve(HOST_MEMORY)
        self._ranges = self._take_segments() if parent.captures else []
        self._to_capture = collections.deque(self._ranges)
        self._inflight_captures = self._writes_started = 0
        self._unwritten = dict.fromkeys(self._ranges)
        """The ranges whose segments have yet to be given back."""
        self._bytes_only_in_tensors = layout.nbytes - self._start

    async def run(self, target: SaveDestination) -> None:
        parent = self._parent
        if not self._bytes_only_in_tensors:
            await self._release_tensor_bytes(parent, 0)
        try:
            async with OperationGroup(parent) as captures:
                self._start_captures(captures, 1)
                if self._to_capture:
                    await parent.next_turn()
                    self._start_captures(captures, CHILDREN_PER_TURN)
                    await parent.next_turn()
                if opened := await target.open():
                    await self._write_all(opened, captures)
        finally:
            unwritten, self._unwritten = self._unwritten, {}
            for each in unwritten:
                is_in_use = any(user.coroutine for user in each.users)
                self._pool.give_back(each.segment, each.filled_by, is_in_use)
                each.users.clear()  # A child's error would keep the tensors alive in a cycle.
        if opened:
            await target.commit()
            return
        parent.moved = parent.nbytes  # A later save has overtaken this one, so nothing is written.
        if self._bytes_only_in_tensors:
            await self._release_tensor_bytes(parent, self._bytes_only_in_tensors)

    def _take_segments(self) -> list[_CapturedRange]:
        """Take segments for as much of the file's end as possible."""
        nbytes, step = self._layout.nbytes, self._pool.segment_bytes
        starts = range(self._start, nbytes, step)
        segments = self._pool.take(len(starts))
        return [
            _CapturedRange(start, min(start + step, nbytes), segment)
            for start, segment in zip(starts[len(starts) - len(segments) :], segments, strict=True)
        ]

    async def _write_all(self, opened: TransferTarget, captures: OperationGroup) -> None:
        uncaptured_bytes = self._ranges[0].start if self._ranges else self._layout.nbytes
        async with OperationGroup(self._parent) as writes:
            for start in range(self._start, uncaptured_bytes, UNCAPTURED_WRITE_BYTES):
                end = min(start + UNCAPTURED_WRITE_BYTES, uncaptured_bytes)
                writes.start("write", (), self._write_tensors, opened, start, end)
                await self._wait_for_room(writes)
            # The application is waiting for those writes, so no segment's write competes with them.
            await writes.wait()
            for each in self._ranges:
                if each.segment.pages:
                    await _wait_until_captured(each, captures)
                    self._start_on(each, writes, "write", self._write_segment, opened)
                else:  # There was no memory for the segment.
                    writes.start("write", (), self._write_tensors, opened, each.start, each.end)
                await self._wait_for_room(writes)
            if self._checksums:
                await writes.wait()
                writes.start("write", (), self._write_header, self._checksums, opened)

    async def _wait_for_room(self, writes: OperationGroup) -> None:
        """Wait until another write may start."""
        self._writes_started += 1
        # Later writes replace those that have ended. If they took turns too, an application that
        # keeps the loop busy would leave the disk idle.
        if (
            self._writes_started < MAX_INFLIGHT_WRITES
            and not self._writes_started % CHILDREN_PER_TURN
        ):
            await self._parent.next_turn()
        await writes.wait(MAX_INFLIGHT_WRITES - 1)

    def _start_captures(self, captures: OperationGroup, count: int) -> None:
        """Start up to this many more, in the order of the file."""
        while count and self._to_capture and self._inflight_captures < MAX_INFLIGHT_CAPTURES:
            self._pool.map((each := self._to_capture.popleft()).segment)
            if each.segment.pages:
                count -= 1
                self._inflight_captures += 1
                self._start_on(each, captures, "capture", self._capture, captures)
                self._parent.core.start_queued_slices()  # The bus need not wait for the others.

    def _start_on(
        self,
        captured: _CapturedRange,
        group: OperationGroup,
        verb: str,
        function: CoroutineFunction,
        *args: object,
    ) -> None:
        """Start a child that uses a segment."""
        captured.users.append(group.start(verb, (), function, captured, *args))

    async def _capture(
        self, op: Operation, captured: _CapturedRange, captures: OperationGroup
    ) -> None:
        """Copy a range to its segment. As a write to a file, that is scheduled like any other."""
        start, end, pages = captured.start, captured.end, captured.segment.pages
        assert pages
        file = self._memory_transport.open_pages(HOST_MEMORY, pages, captured.segment.pinned)
        to = CheckpointFile(self._memory_transport, HOST_MEMORY, file)
        transfers = await self._plan(op, start, end, 0)
        if self._checksums:
            captured.to_checksum = await self._checksums.capture(op, to, transfers, start)
        else:
            await to.transfer(op, transfers)
        captured.is_captured = True
        if end - start == pages.nbytes:
            captured.filled_by = _main_device(op.transfers)
        op.raise_if_stopped()
        self._inflight_captures -= 1
        self._start_captures(captures, 2)
        await self._release_tensor_bytes(op, end - start)

    async def _write_tensors(
        self, op: Operation, opened: TransferTarget, start: int, end: int
    ) -> None:
        with self._parent.counting(op, end - start):
            transfers = await self._plan(op, start, end, start)
            if self._checksums:
                await self._checksums.write_tensors(op, opened, transfers)
            else:
                await opened.transfer(op, transfers)
        await self._release_tensor_bytes(op, end - start)

    async def _write_segment(
        self, op: Operation, captured: _CapturedRange, opened: TransferTarget
    ) -> None:
        start, nbytes, pages = captured.start, captured.end - captured.start, captured.segment.pages
        assert pages
        if self._checksums:
            tables, captured.to_checksum = captured.to_checksum, []
            await self._checksums.add_from_segment(op, tables, start, pages.address, pages)
        with self._parent.counting(op, nbytes):
            await opened.transfer(op, [Transfer(True, HOST, pages, nbytes, start, pages.address)])
        if captured in self._unwritten:  # Otherwise `run` has given up on this child.
            del self._unwritten[captured]
            self._pool.give_back(captured.segment, captured.filled_by)

    async def _write_header(
        self, op: Operation, checksums: SaveChecksums, opened: TransferTarget
    ) -> None:
        with self._parent.counting(op, checksums.header_bytes):
            await checksums.write_header(op, opened)

    async def _plan(self, op: Operation, start: int, end: int, offset: int) -> list[Transfer]:
        """Return the transfers that write a range of the checkpoint to an offset."""
        plan = functools.partial(self._layout.transfers, start, end, offset)
        return plan() if self._layout.is_quick(start, end) else await self._parent.offload(op, plan)

    async def _release_tensor_bytes(self, op: Operation, nbytes: int) -> None:
        """Count bytes that no longer depend on the tensors. After the last, let go of those."""
        self._bytes_only_in_tensors -= nbytes
        if self._bytes_only_in_tensors:
            return
        self._parent.mark_captured()
        if self._layout.is_small:
            self._layout.close()
        else:
            await self._parent.offload(op, self._layout.free)


async def _wait_until_captured(captured: _CapturedRange, captures: OperationGroup) -> None:
    """Raise any capture's failure. Those that have ended leave the group, which keeps it short."""
    children = captures.children
    while children and (children[0].is_complete or not captured.is_captured):
        # The group grows during a wait, so the child to wait for is named first.
        await captures.watch([children[0]])
        await captures.wait_for_oldest()
    assert captured.is_captured  # Each capture has started the next before it ends.


def _main_device(transfers: Sequence[Transfer]) -> int:
    """Return the device that has the most of these transfers' bytes."""
    bytes_on = collections.Counter[int]()
    for transfer in transfers:
        bytes_on[transfer.device] += transfer.nbytes
    return max(bytes_on, key=bytes_on.__getitem__)
