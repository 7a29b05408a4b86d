"""The steps of a save, which releases the application's tensors as soon as it can.

As much as the context's limit allows is *captured*: copied to segments of host memory, and written
from there. That part is the end of the file. The rest is written first, straight from the tensors.

    0                        uncaptured_bytes                       nbytes
    | from the tensors ...   | segment | segment | ...  | segment |

A header that holds checksums belongs to neither part. It is written last.

The state may change as soon as the call returns. So the call copies it into flat lists
(`formats/_state_snapshot.py`), and notes each tensor in a table (`_save_table.py`). The names, the
order of the tensors and the header follow from those later (`_checkpoint_layout.py`).
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from gpuio._core import CoroutineFunction, Operation, OperationGroup, io_ops
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles, TransferTarget
from gpuio.checkpoints._framing_checksums import FramingChecksums
from gpuio.checkpoints._requests import SaveOp
from gpuio.checkpoints._save_checksums import RANGES_PER_SPAN, ChecksumSpan, SaveChecksums
from gpuio.checkpoints._save_order import SaveOrderEntry
from gpuio.checkpoints._save_target import SaveTarget
from gpuio.checkpoints._strides import PieceTable
from gpuio.device import HOST, Segment
from gpuio.transports import Mode, Source, Transfer, Transport
from gpuio.transports.registry import HOST_MEMORY

UNCAPTURED_WRITE_BYTES = 32 << 20
"""How much one child writes straight from the tensors."""
MAX_INFLIGHT_WRITES = 16
WRITES_BESIDE_CAPTURES = 4
"""Only so many segments are written until every capture has begun, since those need the loop."""
FIRST_CAPTURES, MAX_INFLIGHT_CAPTURES = 4, 16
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
        self.is_settled = False
        """Whether it has been copied, or has turned out to have no memory."""
        self.filled_by = HOST
        """As for `SnapshotPool.give_back`."""
        self.span: ChecksumSpan | None = None
        self.pieces: list[tuple[int, PieceTable]] = []
        """What was copied from each device. Only a save with checksums has these two."""

    @property
    def may_be_written(self) -> bool:
        return self.is_settled and (not self.span or self.span.is_checked)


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
            await arrange(op, layout)
            op.start_progress(layout.nbytes)
        if layout.nbytes >= MIN_UNCACHED_SAVE_BYTES:
            target, transport = op.core.resolve(transport.uncached(target))
        async with CheckpointFiles(op, transport) as files:
            destination = target_class(op, entry, files, target, layout, overwrite)
            await CheckpointWriter(op, layout, has_checksums).run(destination)


async def arrange(op: SaveOp, layout: CheckpointLayout) -> None:
    """Arrange a layout that the call has not, on the save's thread or in a turn of its own."""
    if not layout.is_small:
        return await op.offload(op, functools.partial(layout.arrange, op.source))
    await op.turns.end_turn(op)
    layout.arrange(op.source)
    await op.turns.end_turn(op)
    op.raise_if_stopped()


class CheckpointWriter:
    """Captures and writes the bytes of one save, whose layout is arranged."""

    def __init__(self, parent: SaveOp, layout: CheckpointLayout, has_checksums: bool = False):
        """With `has_checksums`, the layout's header must have a placeholder for them."""
        self._parent, self._layout = parent, layout
        self._checksums = SaveChecksums(parent, layout) if has_checksums else None
        self._start = self._checksums.header_bytes if self._checksums else 0
        """The offset from which the file is written in order."""
        self._framing_checksums = FramingChecksums(parent, layout)
        self._pool = parent.core.gpus.snapshot_pool
        _, self._memory_transport = parent.core.resolve(HOST_MEMORY)
        self._ranges = self._take_segments() if parent.captures else []
        self._to_capture = collections.deque(self._ranges)
        self._inflight_captures = 0
        self._unwritten = dict.fromkeys(self._ranges)
        """The ranges whose segments have yet to be given back."""
        self._bytes_only_in_tensors = layout.nbytes - self._start

    async def run(self, target: SaveDestination) -> None:
        parent = self._parent
        if not self._bytes_only_in_tensors:
            await self._release_tensor_bytes(parent, 0)
        try:
            if self._ranges:
                await self._framing_checksums.fill_in(self._layout.nbytes)
            async with OperationGroup(parent) as captures:
                await self._start_captures(parent, captures, FIRST_CAPTURES)
                await parent.turns.share(parent)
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
        parent = self._parent
        uncaptured_bytes = self._ranges[0].start if self._ranges else self._layout.nbytes
        async with OperationGroup(parent) as writes:
            for start in range(self._start, uncaptured_bytes, UNCAPTURED_WRITE_BYTES):
                end = min(start + UNCAPTURED_WRITE_BYTES, uncaptured_bytes)
                await self._framing_checksums.fill_in(end)
                await writes.wait(MAX_INFLIGHT_WRITES - 1)
                await parent.turns.share(parent)
                writes.start("write", (), self._write_tensors, opened, start, end)
            # The application is waiting for those writes, so no segment's write competes with them.
            await writes.wait()
            for each in self._ranges:
                most = WRITES_BESIDE_CAPTURES if self._to_capture else MAX_INFLIGHT_WRITES
                await writes.wait(most - 1)
                await _wait_until_captured(each, captures)
                await parent.turns.share(parent)
                if each.segment.pages:
                    self._start_on(each, writes, "write", self._write_segment, opened)
                else:  # There was no memory for the segment.
                    writes.start("write", (), self._write_tensors, opened, each.start, each.end)
            if self._checksums:
                await writes.wait()
                writes.start("write", (), self._write_header, self._checksums, opened)

    async def _start_captures(self, op: Operation, captures: OperationGroup, count: int) -> None:
        """Start up to this many more, in the order of the file. `op` is the caller."""
        while count and self._may_start_capture():
            await self._parent.turns.share(op)
            op.raise_if_stopped()
            if not self._may_start_capture():
                return
            self._pool.map((each := self._to_capture.popleft()).segment)
            if not each.segment.pages:
                each.is_settled = True
                continue
            if self._checksums and not each.span:
                self._begin_span(each)
            count -= 1
            self._inflight_captures += 1
            self._start_on(each, captures, "capture", self._capture, captures)
            self._parent.core.start_queued_slices()  # The bus need not wait for the others.

    def _may_start_capture(self) -> bool:
        return bool(self._to_capture) and self._inflight_captures < MAX_INFLIGHT_CAPTURES

    def _begin_span(self, first: _CapturedRange) -> None:
        """Have a range and the next few checksummed together."""
        ranges = [first]
        for each in itertools.islice(self._to_capture, RANGES_PER_SPAN - 1):
            self._pool.map(each.segment)
            if not each.segment.pages:
                break
            ranges.append(each)
        span = ChecksumSpan(first.start, ranges[-1].end)
        for each in ranges:
            each.span = span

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
        checksums, span = self._checksums, captured.span
        transfers = await self._plan(op, start, end, 0)
        if checksums and span:
            captured.pieces = await checksums.before_capture(op, span, transfers)
        await to.transfer(op, transfers)
        captured.is_settled = True
        if end - start == pages.nbytes:
            captured.filled_by = _main_device(op.transfers)
        op.raise_if_stopped()
        self._inflight_captures -= 1
        await self._start_captures(op, captures, 2)
        nbytes = end - start
        if checksums and span:
            nbytes = await checksums.after_capture(op, span, nbytes)
        if nbytes:
            await self._release_tensor_bytes(op, nbytes)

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
        if self._checksums and captured.span:
            pieces, captured.pieces = captured.pieces, []
            await self._checksums.add_from_segment(op, captured.span, pieces, start, pages)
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
    while children and (children[0].is_complete or not captured.may_be_written):
        # The group grows during a wait, so the child to wait for is named first.
        await captures.watch([children[0]])
        await captures.wait_for_oldest()
    assert captured.may_be_written  # Each capture has started the next before it ends.


def _main_device(transfers: Sequence[Transfer]) -> int:
    """Return the device that has the most of these transfers' bytes."""
    bytes_on = collections.Counter[int]()
    for transfer in transfers:
        bytes_on[transfer.device] += transfer.nbytes
    return max(bytes_on, key=bytes_on.__getitem__)
