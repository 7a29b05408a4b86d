"""Writes a checkpoint, and lets go of its tensors as soon as it can.

As much as the context's limit allows is *captured*: copied to segments of host memory, and written
from there. That is the file's end. The rest is written straight from the tensors, and first.
"""

import contextlib
import functools
from typing import NamedTuple

from gpuio import _hooks, _steps
from gpuio._crew import Crew
from gpuio._operation import Operation, StepsOf
from gpuio._registry import Registry
from gpuio._source import parse
from gpuio.device import HOST, Pages
from gpuio.tensors._files import Files, OpenFile
from gpuio.tensors._image import Image
from gpuio.tensors._job import CAPTURED, Save
from gpuio.tensors._save_order import Turn
from gpuio.tensors._save_target import SaveTarget
from gpuio.transports import Mode, Source, Transfer, Transport
from gpuio.transports.memory import MemoryTransport

PART_BYTES = 64 << 20
LEAD = 8
"""How many writes are in flight."""
DIRECT_IO_BYTES = 64 << 20
_MEMORY = parse("mem://localhost/")


class _Segment(NamedTuple):
    start: int
    end: int
    pages: Pages


async def save(job: Save, registry: Registry, target: Source, image: Image) -> int:
    with job.running(), Turn(job, target) as turn, contextlib.closing(image):
        target, transport = registry.resolve(_around_the_page_cache(target, image.nbytes))
        mode = Mode.PATCH if transport.fixed_size else Mode.REPLACE
        _steps.require(transport, mode, durable=False)
        job.begin_moving(image.nbytes, [CAPTURED])
        await _steps.follow_streams(job)
        async with Files(job, transport) as files:
            writing = _Writing(job, image, registry.resolve(_MEMORY)[1])
            await writing.run(SaveTarget(job, turn, files, target, image))
    return image.nbytes


def _around_the_page_cache(target: Source, nbytes: int) -> Source:
    """Bytes that must be durable get there sooner by direct IO, and then crowd out no others."""
    suits = target.scheme == "file" and nbytes >= DIRECT_IO_BYTES and not target.options
    if suits and not target.path.startswith("/dev/") and not _hooks.simulation:
        return target._replace(scheme="nvme")
    return target


class _Writing:
    def __init__(self, job: Save, image: Image, memory: Transport) -> None:
        self._job, self._image, self._memory = job, image, memory
        self._pool = job.dispatcher.gpus.segments
        self._segments: list[_Segment] = []
        self._held: dict[Pages, list[Operation]] = {}
        """Until it has been written: each segment's memory, and who uses it."""
        self._bytes_in_tensors = image.nbytes

    async def run(self, target: SaveTarget) -> None:
        job = self._job
        try:
            uncaptured_bytes = self._take_segments()
            async with Crew(job) as captors:
                for segment in self._segments:
                    self._start(captors, "capture", self._capture, segment)
                if opened := await target.open():
                    await self._write_all(opened, uncaptured_bytes, captors)
        finally:
            held, self._held = self._held, {}
            for pages, users in held.items():
                self._pool.give_back(pages, is_in_use=any(user.steps for user in users))
        if opened:
            await target.finish()
            return
        job.moved = job.nbytes  # a later save has overtaken this one, so nothing is written
        if uncaptured_bytes:
            self._let_go(uncaptured_bytes)

    async def _write_all(self, opened: OpenFile, uncaptured_bytes: int, captors: Crew) -> None:
        async with Crew(self._job) as writers:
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
        self, crew: Crew, verb: str, steps: StepsOf, segment: _Segment, *more: object
    ) -> None:
        users = self._held[segment.pages]
        users.append(crew.start(verb, (), steps, segment, *more))

    async def _capture(self, op: Operation, segment: _Segment) -> None:
        start, end, pages = segment
        if isinstance(memory := self._memory, MemoryTransport):
            scratch = OpenFile(memory, _MEMORY, memory.scratch(_MEMORY, pages))
            await self._from_tensors(op, scratch, start, end, 0)
        else:  # a simulator has taken its place
            await self._job.offload(
                op, functools.partial(self._image.copy_to, start, end, pages.address)
            )
            self._let_go(end - start)

    async def _write_tensors(self, op: Operation, opened: OpenFile, start: int, end: int) -> None:
        with self._job.counting(op, end - start):
            await self._from_tensors(op, opened, start, end, start)

    async def _write(self, op: Operation, segment: _Segment, opened: OpenFile) -> None:
        start, end, pages = segment
        with self._job.counting(op, end - start):
            await opened.move(op, [Transfer(True, HOST, pages, end - start, start, pages.address)])
        if self._held.pop(pages, None) is not None:
            self._pool.give_back(pages)

    async def _from_tensors(
        self, op: Operation, to: OpenFile, start: int, end: int, offset: int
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
