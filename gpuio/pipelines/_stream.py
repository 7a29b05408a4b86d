"""The bytes of sources, chunk by chunk."""

import asyncio
import collections
import contextlib
import copy
import errno
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import DeadlineError
from gpuio._base.masking import masked
from gpuio._base.options import parse_size
from gpuio._base.source import SourceLike, parse
from gpuio._core import (
    ContextRef,
    Core,
    OpenFile,
    Progress,
    ProgressReporter,
    Request,
    check_progress,
    mark_retrieved,
    max_open_files,
)
from gpuio._runtime import gil
from gpuio._runtime.signals import DeferSignals
from gpuio.device import Placement
from gpuio.pipelines._buffer_recycler import BufferRecycler
from gpuio.pipelines._iterator import NEXT_TURN, Pass, WaitStep
from gpuio.pipelines._pipeline import Pipeline, checked_int, discard_requests
from gpuio.transports import Mode, iovec

MAX_OPENED_AHEAD = 32
MIN_STREAM_FILES = 2
"""However low the limit on descriptors, a stream opens one file while it reads another."""
SOURCES_PER_TURN, REQUESTS_PER_TURN = 256, 32
"""Checking this many sources, or making this many requests, takes under a millisecond."""
_UINT8 = np.dtype(np.uint8)


class Chunk(NamedTuple):
    """One item of a `Stream`: consecutive bytes of one source.

    Attributes:
        data: The bytes, as a one-dimensional uint8 array of the stream's framework and device.
            It is yours: keep it, change it, or use it on any GPU stream.
        source: The source, as you gave it. The chunk's `repr` and its pickle mask any secret.
        offset: Where the bytes begin in the source.
    """

    data: Any
    source: SourceLike
    offset: int

    def __repr__(self) -> str:
        return f"Chunk(data={self.data!r}, source={_shown(self.source)!r}, offset={self.offset})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunk, (self.data, _shown(self.source), self.offset)

    # Without these two, a copy would be made by `__reduce__`, and would lose the source's secrets.

    def __copy__(self) -> "Chunk":
        return self._replace()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Chunk":
        return self._replace(data=copy.deepcopy(self.data, memo))


def _shown(source: SourceLike) -> SourceLike:
    return masked(source) if isinstance(source, str) else source


class Stream(Pipeline[Chunk]):
    """The bytes of some sources, in order, as `Chunk`s. `Context.stream` makes it.

    Iterate with `async for`, or with `for` if the context is blocking. Each loop starts from the
    first source, and keeps `depth` reads ahead of you. Leaving the loop, or cancelling its task,
    cancels those reads. The chunks that you have taken stay valid.

    The loop raises a source's error, such as FileNotFoundError, only when it gets to that source.
    It raises DeadlineError once the stream's deadline has passed. If the sources were given as an
    iterator, a second loop raises RuntimeError. An error from that iterator is raised after the
    chunks of the sources before it.

    No chunk spans two sources, and an empty source has none. A stream stays on a file that is
    replaced after it was opened. Whatever its `depth`, it holds at most 128 files open, and no more
    than one for every 32 descriptors that the process may have.

    A malformed source in a list raises from `Context.stream`. In an async context that holds for
    the first 256, and the loop checks the others before it reads anything. A list's relative paths
    mean what they did at the call.

    Example:
        ```python
        stream = ctx.stream("data.bin", chunk_bytes="512KiB")
        assert [chunk.offset async for chunk in stream] == [0, 524288]
        ```
    """

    def __init__(
        self,
        ctx: ContextRef,
        sources: SourceLike | Iterable[SourceLike],
        chunk_bytes: int | str,
        depth: int,
        placement: Placement,
        progress: Progress,
        options: Mapping[str, Any],
    ) -> None:
        """Do not call this. Use `Context.stream`."""
        if isinstance(sources, str | bytes | os.PathLike):
            sources = [sources]
        elif not isinstance(sources, Iterable):
            raise TypeError(f"a source is a path or a URI, not {type(sources).__name__}")
        self._ctx, self._progress = ctx, progress
        self._sources, self._cwd = sources, None
        self._unchecked = range(0)
        """The indices of a list's sources that have not been checked."""
        name = "a stream"
        if isinstance(sources, list | tuple):
            self._sources, self._unchecked = list(sources), range(len(sources))
            with contextlib.suppress(OSError):  # Only a relative path needs it.
                self._cwd = os.getcwd()  # So no chdir changes what the list means.
            # The errors come from the call, unless the list is long enough to hold up its loop.
            with gil.taking_turns():
                for _ in self._check_sources(ctx.core):
                    if not ctx.core.is_blocking:
                        break
                    gil.share_gil()
            name = parse(sources[0], self._cwd).text if len(sources) == 1 else name
        super().__init__(ctx.core, name, options)
        if isinstance(chunk_bytes, str):
            chunk_bytes = parse_size(chunk_bytes)
        self._args = _StreamArgs(
            self._name,
            checked_int("chunk_bytes", chunk_bytes, minimum=1),
            checked_int("depth", depth, minimum=1),
            placement,
            self._request_options,
        )
        self._has_begun = False
        check_progress(progress, self._name)

    def _current_core(self) -> Core:
        return self._ctx.core

    def _check_sources(self, core: Core) -> Iterator[WaitStep]:
        """Raise for the first bad source in a list. Keep nothing, since the list may be long."""
        while self._unchecked:
            assert isinstance(self._sources, list)
            part, rest = self._unchecked[:SOURCES_PER_TURN], self._unchecked[SOURCES_PER_TURN:]
            for given in self._sources[part.start : part.stop]:
                core.resolve(parse(given, self._cwd))
            self._unchecked = rest
            if rest:
                yield NEXT_TURN

    def _run_pass(self) -> Pass[Chunk]:
        if self._has_begun and isinstance(self._sources, Iterator):
            raise RuntimeError("a stream's sources were an iterator, and are used up: pass a list")
        self._has_begun = True
        yield from self._check_sources(self._core)
        progress, done_bytes = ProgressReporter(self._progress, self._name), 0
        reader = _ChunkReader(self._core, self._args, iter(self._sources), self._cwd)
        try:
            while (yield from reader.read_ahead()) or not reader.is_exhausted:
                if not reader.chunks:
                    yield reader.next_wait()
                    continue
                request, chunk = reader.chunks[0]
                if not request.done():
                    yield WaitStep(request)
                request.result()
                reader.take_chunk()
                yield from reader.read_ahead()
                done_bytes += len(chunk.data)
                progress.report(done_bytes, reader.total_bytes)
                yield chunk._replace(data=self._args.placement.finish(chunk.data, _UINT8))
                del request, chunk  # The consumer alone decides when the memory is freed.
            if reader.source_error:
                raise reader.source_error
            progress.report(done_bytes, done_bytes)
        finally:
            progress.close()
            reader.stop()


class _StreamArgs(NamedTuple):
    name: str
    chunk_bytes: int
    depth: int
    placement: Placement
    request_options: Mapping[str, Any]


class _StreamFile:
    """One source of a pass, from its open until its close."""

    def __init__(self, given: SourceLike, handle: OpenFile, opening: Request[int]) -> None:
        self.given, self.handle = given, handle
        self.opening = opening
        """Its result is the file's size."""
        self.offset = 0
        """Where the next chunk begins."""
        self.reads: collections.deque[Request[int]] = collections.deque()
        """The reads that may not be done yet, oldest first."""

    def forget_finished_reads(self) -> None:
        while self.reads and self.reads[0].done():
            self.reads.popleft()

    @property
    def is_open(self) -> bool:
        return self.opening.done() and self.opening.state == "done"

    @property
    def size(self) -> int:
        return self.opening.result()


class _ChunkReader:
    """Makes the requests of one pass: it opens files, reads their chunks, and closes them."""

    def __init__(
        self, core: Core, args: _StreamArgs, sources: Iterator[SourceLike], cwd: str | None
    ) -> None:
        """A relative path starts from `cwd`, or with None, from the current folder."""
        self.chunks: collections.deque[tuple[Request[int], Chunk]] = collections.deque()
        """The chunks whose reads have been started, and that the consumer has not taken."""
        self.source_error: Exception | None = None
        """What the iterable raised, or why its item is no source. It comes after the chunks."""
        self._core, self._args, self._cwd = core, args, cwd
        self._recycler = BufferRecycler(core, args.placement)
        self._sources: Iterator[SourceLike] | None = sources
        """It is None once the iterable has ended."""
        self._unread: collections.deque[_StreamFile] = collections.deque()
        """The files that are opening, or that have a chunk whose read has not been started."""
        self._draining: collections.deque[_StreamFile] = collections.deque()
        """The files whose reads have all been started, and that are closed once those are done."""
        self._closings: list[Request[None]] = []
        self._max_files = max(max_open_files(core.runtime), MIN_STREAM_FILES)
        self._started_bytes = 0
        self._requests_in_turn = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether no read is left to start."""
        return self._sources is None and not self._unread

    @property
    def total_bytes(self) -> int | None:
        """The size of all the sources, or None until the last is open."""
        if self._sources is not None or self.source_error:
            return None
        if not all(file.is_open for file in self._unread):
            return None
        return self._started_bytes + sum(file.size - file.offset for file in self._unread)

    def take_chunk(self) -> None:
        """Drop the first of `chunks`. Its consumer will give the event loop a turn."""
        self.chunks.popleft()
        self._requests_in_turn = 0

    def read_ahead(self) -> Generator[WaitStep, None, bool]:
        """Start whatever requests the limits allow. Return whether `chunks` has any."""
        self._close_drained_files()
        self._open_ahead()
        while self._unread and (file := self._unread[0]).is_open:
            if file.offset == file.size:
                self._draining.append(self._unread.popleft())
                self._close_drained_files()
                self._open_ahead()
            elif len(self.chunks) < self._args.depth and not self._recycler.is_over_budget:
                self._start_read(file)
            else:
                break
            if self._requests_in_turn >= REQUESTS_PER_TURN:
                self._requests_in_turn = 0
                yield NEXT_TURN
        return bool(self.chunks)

    def next_wait(self) -> WaitStep:
        """Return what to wait for, when no read is in flight and none can be started."""
        if self._unread:
            # If the next file is open, the recycler is over its budget. No request ends when the
            # GPU frees that memory, so the pass polls.
            return WaitStep(None if self._unread[0].is_open else self._unread[0].opening)
        # The stream is at its limit of open files, so it polls until one of them has closed. Those
        # closes have no deadline, so the stream's own is checked here.
        deadline = self._args.request_options["deadline"]
        if deadline is not None and self._core.clock() >= deadline:
            raise DeadlineError(errno.ETIMEDOUT, "The deadline passed", self._args.name)
        return WaitStep(None)

    def stop(self) -> None:
        """Cancel every request, and close every file."""
        discard_requests([request for request, _ in self.chunks])
        discard_requests([file.opening for file in self._unread])
        for file in (*self._draining, *self._unread):
            self._close(file)

    def _open_ahead(self) -> None:
        max_ahead = min(self._args.depth, MAX_OPENED_AHEAD)
        while self._sources is not None and len(self._unread) <= max_ahead:
            if not self._has_room_for_a_file():
                return
            try:
                with DeferSignals.letting_through():  # The application's iterable may block.
                    given = next(self._sources)
                source, transport = self._core.resolve(parse(given, self._cwd))
            except Exception as error:
                self._sources = None
                self.source_error = None if isinstance(error, StopIteration) else error
                return
            handle = OpenFile(self._core, transport, source, Mode.READ)
            op = handle.new_operation("open", **self._args.request_options)
            self._unread.append(_StreamFile(given, handle, handle.open(op, with_size=True)))
            self._requests_in_turn += 2  # The file must be closed too.

    def _has_room_for_a_file(self) -> bool:
        self._closings = [closing for closing in self._closings if not closing.done()]
        return len(self._unread) + len(self._draining) + len(self._closings) < self._max_files

    def _start_read(self, file: _StreamFile) -> None:
        nbytes = min(self._args.chunk_bytes, file.size - file.offset)
        data = self._recycler.empty((nbytes,), _UINT8)
        op = file.handle.new_operation("read", **self._args.request_options)
        op.plan(iovec.plan_contiguous, False, data, file.offset)
        request = file.handle.transfer(op)
        self.chunks.append((request, Chunk(data, file.given, file.offset)))
        file.forget_finished_reads()
        file.reads.append(request)
        file.offset += nbytes
        self._started_bytes += nbytes
        self._requests_in_turn += 1

    def _close_drained_files(self) -> None:
        """Close each file as soon as it has been read, though the consumer may be far behind."""
        while self._draining:
            self._draining[0].forget_finished_reads()
            if self._draining[0].reads:
                return
            self._close(self._draining.popleft())

    def _close(self, file: _StreamFile) -> None:
        core = self._core
        # Without a running loop no request can be made. The context then closes the file itself.
        if core.is_closing or not (core.is_blocking or asyncio._get_running_loop()):
            return
        if closing := file.handle.close(abandon=True, wait=False):
            closing.add_done_callback(mark_retrieved)
            self._closings.append(closing)
