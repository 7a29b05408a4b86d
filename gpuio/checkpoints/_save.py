"""Writes a checkpoint, and lets go of its tensors as soon as it can.

As much as the context's limit allows is *captured*: copied to segments of host memory, and written
from there. That is the file's end. The rest is written straight from the tensors, and first.
"""

import contextlib
import functools
from typing import NamedTuple

from gpuio._core import CoroutineFunction, Operation, OperationGroup, io_ops
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._composite_op import CAPTURED, Save
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._save_order import Turn
from gpuio.checkpoints._save_target import SaveTarget
from gpuio.device import HOST, Pages
from gpuio.transports import Mode, Source, Transfer, Transport
from gpuio.transports.registry import HOST_MEMORY

PART_BYTES = 64 << 20
LEAD = 8
"""How many writes are in flight."""
DIRECT_IO_BYTES = 64 << 20


class _Segment(NamedTuple):
    start: int
    end: int
    pages: Pages


async def save(job: Save, target: Source, image: CheckpointLayout) -> int:
    with job.running(), Turn(job, target) as turn, contextlib.closing(image):
        target, transport = job.core.resolve(target)
        if image.nbytes >= DIRECT_IO_BYTES:
            # Bytes that must be durable get there sooner by direct IO, and crowd out no others.
            target, transport = job.core.resolve(transport.uncached(target))
        mode = Mode.PATCH if transport.fixed_size else Mode.REPLACE
        io_ops.check_can_write(transport, mode, durable=False)
        job.begin_moving(image.nbytes, [CAPTURED])
        await io_ops.follow_streams(job)
        async with CheckpointFiles(job, transport) as files:
            writing = _Writing(job, image, job.core.resolve(HOST_MEMORY)[1])
            await writing.run(SaveTarget(job, turn, files, target, image))
    return image.nbytes


class _Writing:
    def __init__(self, job: Save, image: CheckpointLayout, memory: Transport) -> None:
        self._job, self._image, self._memory = job, image, memory
        self._pool = job.core.gpus.segments
        self._segments: list[_Segment] = []
        self._held: dict[Pages, list[Operation]] = {}
        """Until it has been written: each segment's memory, and who uses it."""
        self._bytes_in_tensors = image.nbytes

    async def run(self, target: SaveTarget) -> None:
        job = self._job
        try:
            uncaptured_bytes = self._take_segments()
            async with OperationGroup(job) as captors:
                for segment in self._segments:
                    self._start(captors, "capture", self._capture, segment)
                if opened := await target.open():
                    await self._write_all(opened, uncaptured_bytes, captors)
        finally:
            held, self._held = self._held, {}
            for pages, users in held.items():
                self._pool.give_back(pages, is_in_use=any(user.coroutine for user in users))
        if opened:
            await target.finish()
            return
        job.moved = job.nbytes  # a later save has overtaken this one, so nothing is written
        if uncaptured_bytes:
            self._let_go(uncaptured_bytes)

    async def _write_all(
        self, opened: CheckpointFile, uncaptured_bytes: int, captors: OperationGroup
    ) -> None:
        async with OperationGroup(self._job) as writers:
            for start in range(0, uncaptured_bytes, PART_BYTES):
                end = min(start + PART_BYTES, uncaptured_bytes)
                writers.start("write", (), self._write_tensors, opened, start, end)
                await writers.wait(LEAD - 1)
            # The application waits for these, so no segment's write competes with them.
            await writers.wait()
            for segment in self._segments:
                await captors.wait_for_oldest()
                self._start(writers, "write", self._write, segment, opened)
                await writers.wait(LEAD - 1)

    def _take_segments(self) -> int:
        """Gives where the first begins."""
        end, step = self._image.nbytes, self._pool.segment_bytes
        while end and (pages := self._pool.take()):
            self._segments.append(_Segment((end - 1) // step * step, end, pages))
            self._held[pages] = []
            end = self._segments[-1].start
        self._segments.reverse()
        return end

    def _start(
        self,
        crew: OperationGroup,
        verb: str,
        steps: CoroutineFunction,
        segment: _Segment,
        *more: object,
    ) -> None:
        users = self._held[segment.pages]
        users.append(crew.start(verb, (), steps, segment, *more))

    async def _capture(self, op: Operation, segment: _Segment) -> None:
        start, end, pages = segment
        file = self._memory.open_pages(HOST_MEMORY, pages)
        await self._from_tensors(op, CheckpointFile(self._memory, HOST_MEMORY, file), start, end, 0)

    async def _write_tensors(
        self, op: Operation, opened: CheckpointFile, start: int, end: int
    ) -> None:
        with self._job.counting(op, end - start):
            await self._from_tensors(op, opened, start, end, start)

    async def _write(self, op: Operation, segment: _Segment, opened: CheckpointFile) -> None:
        start, end, pages = segment
        with self._job.counting(op, end - start):
            await opened.move(op, [Transfer(True, HOST, pages, end - start, start, pages.address)])
        if self._held.pop(pages, None) is not None:
            self._pool.give_back(pages)

    async def _from_tensors(
        self, op: Operation, to: CheckpointFile, start: int, end: int, offset: int
    ) -> None:
        plan = functools.partial(self._image.transfers, start, end, offset)
        is_plain = self._image.is_plain(start, end)
        await to.move(op, plan() if is_plain else await self._job.offload(op, plan))
        self._let_go(end - start)

    def _let_go(self, nbytes: int) -> None:
        self._bytes_in_tensors -= nbytes
        if not self._bytes_in_tensors:
            self._image.close()
            self._job.reach(CAPTURED, None)
