"""Writes a checkpoint, and lets go of its tensors as soon as it can.

As much as the context's limit allows is *captured*: copied to segments of host memory, and written
from there. That is the file's end. The rest is written straight from the tensors, and first.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio import _hooks, _steps
from gpuio._crew import Crew
from gpuio._operation import Operation, StepsOf
from gpuio._registry import Registry
from gpuio._source import parse
from gpuio.device import HOST, Pages
from gpuio.tensors._files import Files, OpenFile
from gpuio.tensors._image import Image
from gpuio.tensors._job import CAPTURED, Save
from gpuio.transports import Capability, Mode, Source, Transfer, Transport
from gpuio.transports.memory import MemoryTransport

PART_BYTES = 64 << 20
LEAD = 8
"""How many writes are in flight."""
DIRECT_IO_BYTES = 64 << 20
_MEMORY = parse("mem://localhost/")
_last_saves = weakref.WeakValueDictionary[Hashable, Save]()
"""Of each context to each name."""


class _Segment(NamedTuple):
    start: int
    end: int
    pages: Pages


async def save(job: Save, registry: Registry, target: Source, image: Image) -> int:
    with job.running(), _in_line(job, target), contextlib.closing(image):
        target, transport = registry.resolve(_around_the_page_cache(target, image.nbytes))
        mode = Mode.PATCH if transport.fixed_size else Mode.REPLACE
        _steps.require(transport, mode, durable=False)
        job.begin_moving(image.nbytes, [CAPTURED])
        await _steps.follow_streams(job)
        await _Writing(job, image, registry.resolve(_MEMORY)[1]).run(transport, target, mode)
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

    async def run(self, transport: Transport, target: Source, mode: Mode) -> None:
        job, size = self._job, self._image.nbytes
        seal = self._image.take_seal() if mode is Mode.PATCH else None
        async with Files(job, transport) as files:
            try:
                uncaptured_bytes = self._take_segments()
                async with Crew(job) as captors, Crew(job) as writers:
                    for segment in self._segments:
                        self._start(captors, "capture", self._capture, segment)
                    # Or it could hold the place at the gate that one which it waits for needs.
                    await _wait_for_earlier(job, or_until=_has_opened)
                    opened = await job.delegate("open", target, files.open, target, mode, size)
                    job.has_opened = True
                    for later in job.watchers:
                        later.wake()
                    if seal is not None:
                        await _wait_for_earlier(job)
                        await job.delegate("write", target, _stamp, opened, np.zeros_like(seal))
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
            finally:
                held, self._held = self._held, {}
                for pages, users in held.items():
                    self._pool.give_back(pages, is_in_use=any(user.steps for user in users))
            await _wait_for_earlier(job)
            await job.delegate("sync", target, _complete, opened, mode)
            if seal is not None:
                await job.delegate("write", target, _stamp, opened, seal)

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


@contextlib.contextmanager
def _in_line(job: Save, target: Source) -> Iterator[None]:
    name = target.host, os.path.normpath(target.path), target.options.get("region")
    key = id(job.dispatcher), name  # or a context that is dropped would be kept alive
    job.earlier, _last_saves[key] = _last_saves.get(key), job
    try:
        yield
    finally:
        if (earlier := _still_before(job)) and _last_saves.get(key) is job:
            _last_saves[key] = earlier


def _still_before(job: Save) -> Save | None:
    while job.earlier and job.earlier.concluded:
        job.earlier = job.earlier.earlier
    return job.earlier


async def _wait_for_earlier(
    job: Save, or_until: Callable[[Operation], bool] = lambda _: False
) -> None:
    """The nearest stands for them all, since it waits for them likewise."""
    while (earlier := _still_before(job)) and not or_until(earlier):
        await Crew(job).watch([earlier], or_until)


def _has_opened(other: Operation) -> bool:
    return isinstance(other, Save) and other.has_opened


async def _complete(op: Operation, opened: OpenFile, mode: Mode) -> None:
    opened.users[op], op.target, op.started = None, opened.file.target.name, op.dispatcher.clock()
    if durable := Capability.DURABLE in opened.transport.capabilities:
        await op.outcome(opened.file.sync())
    if mode is Mode.REPLACE:
        await _steps.commit(op, opened.file, durable)


async def _stamp(op: Operation, opened: OpenFile, seal: NDArray[np.uint8]) -> None:
    """A checkpoint that is written in place has its seal only while it is whole."""
    await opened.move(op, [Transfer(True, HOST, seal, seal.size, 0, seal.ctypes.data)])
    await _complete(op, opened, Mode.PATCH)
