"""Sources, chunk by chunk."""

import asyncio
import collections
import dataclasses
import errno
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import DeadlineError
from gpuio._base.options import parse_size
from gpuio._base.source import Source, SourceLike
from gpuio._core import (
    ContextRef,
    Core,
    OpenFile,
    PipelineOptions,
    Progress,
    ProgressReporter,
    Request,
    check_progress,
    mark_retrieved,
    max_open_files,
)
from gpuio._runtime.signals import DeferSignals
from gpuio.device._placement import Placement
from gpuio.pipelines._buffer_recycler import Lender
from gpuio.pipelines._pipeline import Pass, Pipeline, Wait, abandon, at_least
from gpuio.transports import Mode

MAX_OPENED_AHEAD = 32
LEAST_OPEN_FILES = 2
"""However low the limit on descriptors, a stream opens one file while it reads another."""
UINT8 = np.dtype(np.uint8)

_Sources = Iterator[tuple[SourceLike, Source | None]]
"""Each as it was given, and parsed if it has been."""


class Chunk(NamedTuple):
    """What a `Stream` yields."""

    data: Any
    """Bytes, which are the consumer's own."""
    source: Any
    """As it was given."""
    offset: int


class Stream(Pipeline[Chunk]):
    """What `Context.stream` gives."""

    def __init__(
        self,
        ctx: ContextRef,
        sources: SourceLike | Iterable[SourceLike],
        chunk_bytes: int | str,
        depth: int,
        home: Placement,
        progress: Progress,
        options: PipelineOptions,
    ) -> None:
        if isinstance(sources, str | bytes | os.PathLike):
            sources = [sources]
        elif not isinstance(sources, Iterable):
            raise TypeError(f"a source is a path or a URI, not {type(sources).__name__}")
        listed = (
            [ctx.core.resolve(s)[0] for s in sources] if isinstance(sources, list | tuple) else []
        )
        super().__init__(ctx.core, listed[0].text if len(listed) == 1 else "a stream", options)
        if isinstance(chunk_bytes, str):
            chunk_bytes = parse_size(chunk_bytes)
        self._chunk_bytes = at_least(1, "chunk_bytes", chunk_bytes)
        self._depth = at_least(1, "depth", depth)
        self._ctx, self._home, self._progress = ctx, home, progress
        self._sources = list(sources) if listed else sources
        self._listed = listed  # as they were resolved at the call, whatever chdir comes later
        self._has_begun = False
        check_progress(progress, self._name)

    def _current_core(self) -> Core:
        return self._ctx.core

    def _pass(self) -> Pass[Chunk]:
        if self._has_begun and isinstance(self._sources, Iterator):
            raise RuntimeError("a stream's sources were an iterator, and are used up: pass a list")
        self._has_begun = True
        meter, done = ProgressReporter(self._progress, self._name), 0
        parsed = self._listed or itertools.repeat(None)
        reading = _Reading(self, zip(self._sources, parsed, strict=False))
        try:
            while reading.top_up() or not reading.is_at_its_end:
                if not reading.chunks:
                    yield reading.obstacle()
                    continue
                request, chunk = reading.chunks[0]
                if not request.done():
                    yield Wait(request)
                request.result()
                reading.chunks.popleft()
                reading.top_up()
                meter.report(done := done + len(chunk.data), reading.total_bytes)
                yield chunk._replace(data=self._home.finish(chunk.data, UINT8))
                del request, chunk
            if reading.bad_source:
                raise reading.bad_source
            meter.report(done, done)
        finally:
            meter.close()
            reading.stop()


@dataclasses.dataclass(eq=False)
class _File:
    given: object
    handle: OpenFile
    opening: Request[int]
    offset: int = 0
    """Of its next chunk."""
    reads: collections.deque[Request[int]] = dataclasses.field(default_factory=collections.deque)
    """Those that were not yet done when it was last looked at."""

    def forget_finished_reads(self) -> None:
        while self.reads and self.reads[0].done():
            self.reads.popleft()

    @property
    def is_open(self) -> bool:
        return self.opening.done() and self.opening.state == "done"

    @property
    def size(self) -> int:
        return self.opening.result()


class _Reading:
    """One pass's requests."""

    def __init__(self, stream: Stream, sources: _Sources) -> None:
        self.files: collections.deque[_File] = collections.deque()
        """Those of which a chunk is yet to be asked for."""
        self.chunks: collections.deque[tuple[Request[int], Chunk]] = collections.deque()
        self.bad_source: Exception | None = None
        """What the iterable raised, or why its item is no source. It is raised in its turn."""
        self._stream, self._lender = stream, Lender(stream._core, stream._home)
        self._sources: _Sources | None = sources
        self._open: dict[_File, None] = {}
        self._being_read: collections.deque[_File] = collections.deque()  # but wholly asked for
        self._closings: list[Request[None]] = []
        self._most_open = max(max_open_files(stream._core.runtime), LEAST_OPEN_FILES)
        self._asked_bytes = 0

    @property
    def is_at_its_end(self) -> bool:
        """Whether no chunk is left to ask for."""
        return self._sources is None and not self.files

    @property
    def total_bytes(self) -> int | None:
        if self._sources is not None or self.bad_source:
            return None
        if not all(file.is_open for file in self.files):
            return None
        return self._asked_bytes + sum(file.size - file.offset for file in self.files)

    def top_up(self) -> bool:
        """Gives whether any chunk is on its way."""
        self._leave_finished_files()
        self._open_ahead()
        while self.files and (file := self.files[0]).is_open:
            if file.offset == file.size:
                self._being_read.append(self.files.popleft())
                self._leave_finished_files()
                self._open_ahead()
            elif len(self.chunks) < self._stream._depth and not self._lender.is_overdrawn:
                self._ask(file)
            else:
                break
        return bool(self.chunks)

    def obstacle(self) -> Wait:
        """What to wait for when no chunk is on its way."""
        if self.files:
            return Wait(None if self.files[0].is_open else self.files[0].opening)
        deadline = self._stream._options["deadline"]
        if deadline is not None and self._stream._core.clock() >= deadline:
            raise DeadlineError(errno.ETIMEDOUT, "The deadline passed", self._stream._name)
        return Wait(None)  # a moment, for files that are being closed

    def _leave_finished_files(self) -> None:
        """A file is closed once it has been read, though the consumer may be far behind."""
        while self._being_read:
            self._being_read[0].forget_finished_reads()
            if self._being_read[0].reads:
                return
            self.leave(self._being_read.popleft())

    def _has_room_for_a_file(self) -> bool:
        self._closings = [closing for closing in self._closings if not closing.done()]
        return len(self._open) + len(self._closings) < self._most_open

    def leave(self, file: _File) -> None:
        del self._open[file]
        core = self._stream._core
        is_driven = core.is_blocking or asyncio._get_running_loop()  # else its context closes it
        if (
            is_driven
            and not core.is_closing
            and (closing := file.handle.close(abandon=True, wait=False))
        ):
            closing.add_done_callback(mark_retrieved)
            self._closings.append(closing)

    def stop(self) -> None:
        abandon([request for request, *_ in self.chunks])
        abandon([file.opening for file in self.files])
        for file in list(self._open):
            self.leave(file)

    def _ask(self, file: _File) -> None:
        nbytes = min(self._stream._chunk_bytes, file.size - file.offset)
        data = self._lender.empty((nbytes,), UINT8)
        op = file.handle.new_operation("read", **self._stream._options)
        request = file.handle.read(op, data, file.offset, partial=False)
        self.chunks.append((request, Chunk(data, file.given, file.offset)))
        file.forget_finished_reads()
        file.reads.append(request)
        file.offset += nbytes
        self._asked_bytes += nbytes

    def _open_ahead(self) -> None:
        ctx, options = self._stream._ctx, self._stream._options
        most_ahead = min(self._stream._depth, MAX_OPENED_AHEAD)
        while self._sources is not None and len(self.files) <= most_ahead:
            if not self._has_room_for_a_file():
                return
            try:
                with DeferSignals.letting_through():  # the application's iterable may block
                    given, parsed = next(self._sources)
                source, transport = ctx.core.resolve(parsed or given)
            except Exception as error:
                self._sources = None
                self.bad_source = None if isinstance(error, StopIteration) else error
                return
            handle = OpenFile(ctx.core, transport, source, Mode.READ)
            opening = handle.open(handle.new_operation("open", **options), with_size=True)
            self.files.append(file := _File(given, handle, opening))
            self._open[file] = None
