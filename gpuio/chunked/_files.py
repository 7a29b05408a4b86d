"""Opens the files of a store, and tells their versions apart.

No file stays open between two fetches. What has been read of one is kept together with its
`FileVersion`, and is good for as long as the file is found to have that same object.
"""

import contextlib
import errno
import math
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from gpuio._base.timestamps import OLD_CHANGE_S, USUAL_TICK_S, WHOLE_SECONDS_TICK_S
from gpuio._core import Operation, io_ops
from gpuio.chunked._native import BufferPool, HostBuffer
from gpuio.device import HOST
from gpuio.formats.chunk_codecs import Bytes
from gpuio.transports import CachedFile, File, Mode, Revision, Source, Transfer, Transport

SIZE_CLASS_BITS = 2
"""Buffers for stored bytes come in four sizes for each power of two, so that they can be reused."""


class FileChangedError(OSError):
    """A file has changed while it was being read, so the fetch is to start again."""

    def __init__(self, source: Source) -> None:
        super().__init__(errno.ESTALE, "The file has changed while it was read", source.text)


class FileVersion:
    """One state of a file."""

    def __init__(self, stamp: Hashable, key: Hashable, settles_at: float) -> None:
        self.stamp = stamp
        """Its identity, size and timestamps, or None if there is no such file."""
        self.key = key
        """Its `cache_key`, or None if there is no such file."""
        self.settles_at = settles_at
        """Until this time, another change might get the same timestamps."""
        self.is_whole = False
        """Whether the write that set these timestamps is known to have ended."""
        self.checked_tick = self.own_changes = 0
        self.checked_at = -math.inf

    @property
    def sure_stamp(self) -> Hashable:
        """Its stamp, or None if a change since the last check might not show in that."""
        return self.stamp if self.checked_at >= self.settles_at else None


def _is_missing(error: FileNotFoundError) -> bool:
    """Return False if the file is only out of reach: behind a broken symlink, or on the Hub."""
    return not any(words in str(error.strerror) for words in ("broken symlink", "HF_HUB_OFFLINE"))


class _Table(Protocol):
    def get(self, key: Hashable) -> Any: ...
    def put(self, key: Hashable, value: object, nbytes: int = 0) -> None: ...


class StoreFile:
    """A file that one operation has open."""

    size: int
    stamp: Hashable
    key: Hashable
    version: FileVersion | None
    """It is None if a change might go unnoticed, so that nothing of the file may be kept."""

    def __init__(self, op: Operation, files: "StoreFiles", source: Source, file: File) -> None:
        self._op, self._transport, self.source, self._file = op, files.transport, source, file
        self.buffers, self._observer = files.buffers, files.transport.observe(source, file)
        self._changed_ns = 0

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[Bytes]:
        """Read ranges, each an offset and a size, in one transfer. Return an array for each."""
        buffer, starts = await self.read_packed(ranges)
        pairs = zip(ranges, starts, strict=True)
        data = np.frombuffer(memoryview(buffer), np.uint8)
        return [data[start : start + nbytes] for (_, nbytes), start in pairs]

    async def read_packed(
        self, ranges: Sequence[tuple[int, int]], spare_bytes: int = 0
    ) -> tuple[HostBuffer, list[int]]:
        """As `read`, but return one buffer, and where each range starts in it.

        The ranges lie there in the file's order, and at least `spare_bytes` follow the last.
        """
        starts, position, previous_end = [0] * len(ranges), 0, -1
        pieces: list[list[int]] = []  # Each has an offset, and a start and an end in the buffer.
        for number in sorted(range(len(ranges)), key=ranges.__getitem__):
            offset, nbytes = ranges[number]
            starts[number] = position
            if nbytes:
                if offset == previous_end:
                    pieces[-1][2] += nbytes
                else:
                    pieces.append([offset, position, position + nbytes])
                previous_end = offset + nbytes
                position += nbytes
        needed = position + spare_bytes
        step = 1 << max(needed.bit_length() - 1 - SIZE_CLASS_BITS, 0)
        buffer = self.buffers.take(needed + -needed % step)
        address = buffer.address
        if len(pieces) == 1:
            await self.transfer(Transfer(False, HOST, buffer, position, pieces[0][0], address))
        elif pieces:
            offsets, firsts, ends = zip(*pieces, strict=True)
            table = np.array((offsets, [address + first for first in firsts], ends), np.int64)
            await self.transfer(Transfer(False, HOST, buffer, position, table=table))
        return buffer, starts

    async def transfer(self, transfer: Transfer) -> None:
        op = self._op
        op.transfers = [transfer]
        op.nbytes += transfer.nbytes
        await io_ops.transfer(op, self._transport, self._file, self.source)
        transfer.keep = None

    async def take_stamp(self) -> Hashable:
        if self._observer:
            # `wait_for` takes a plain value too, but awaiting it would slow every small read.
            found: Any = self._observer.of_file()
            revision = found if type(found) is Revision else await self._op.wait_for(found)
            self.size, self._changed_ns = revision.size, revision.ctime_ns
            stamp: Hashable = revision[:4]
            return stamp
        stat = await self._op.wait_for(self._file.stat())
        if stat.is_dir:
            raise IsADirectoryError(errno.EISDIR, "Is a directory")
        self.size, self._changed_ns = stat.size, stat.mtime_ns
        return self._file.identity(), stat.size, stat.mtime_ns, stat.mtime_ns

    async def wait_for_writes(self) -> None:
        """Wait for a write in progress, which has set the timestamps as it began."""
        if self._observer and _is_recent(self._changed_ns):
            await self._op.wait_for(self._observer.wait_for_writes())

    def seconds_to_settle(self) -> float:
        """Return how long from now a second change might not show in the stamp."""
        if self._transport.fixed_size:  # A region has no timestamps.
            return math.inf
        if self._transport.version_check_s is not None:
            return 0
        if observer := self._observer:
            return _seconds_to_settle(self._changed_ns, observer.tick_s, observer.shares_our_clock)
        return _seconds_to_settle(self._changed_ns, USUAL_TICK_S, False)


def _is_recent(changed_ns: int) -> bool:
    return time.time_ns() - changed_ns <= OLD_CHANGE_S * 1e9


def _seconds_to_settle(changed_ns: int, tick_s: float, is_by_our_clock: bool) -> float:
    if not _is_recent(changed_ns):
        return 0
    age_s = (time.time_ns() - changed_ns) / 1e9
    tick_s = WHOLE_SECONDS_TICK_S if tick_s and not changed_ns % 10**9 else tick_s
    return tick_s - max(age_s, 0) if is_by_our_clock else tick_s


class StoreFiles:
    """The files of one source. It is used under the context's lock."""

    def __init__(
        self,
        op: Operation,
        transport: Transport,
        known: _Table,
        buffers: BufferPool,
        ticks: Iterator[int],
        check_changes: bool,
        count_own_changes: Callable[[], int],
    ) -> None:
        self.transport, self.known, self.buffers = transport, known, buffers
        self._core, self._ticks, self._check_changes = op.core, ticks, check_changes
        self._count_own_changes = count_own_changes
        self._interval_s = (transport.version_check_s or 0) if check_changes else math.inf
        self._owner = object()

    def forget(self) -> None:
        """Give every file a new version."""
        self._owner = object()

    def current_version(self, source: Source, since_tick: int) -> FileVersion | None:
        """Return a file's version for a fetch of this tick, or None if it must be looked at."""
        version: FileVersion | None = self.known.get((self._owner, source.path))
        if not version or (self._check_changes and version.checked_at < version.settles_at):
            return None
        if version.checked_tick >= since_tick:
            return version
        is_recent = self._core.clock() - version.checked_at < self._interval_s
        return version if is_recent and version.own_changes == self._count_own_changes() else None

    def try_find(self, source: Source) -> tuple[FileVersion, CachedFile] | None:
        """Look at a file without opening it. Return None if that might wait, or is not enough."""
        began = self._owner, next(self._ticks), self._core.clock(), self._count_own_changes()
        if not (file := self.transport.try_find(source)):
            return None
        wait_s = _seconds_to_settle(changed_ns := file.revision.ctime_ns, USUAL_TICK_S, True)
        version = self._note(source, file.revision[:4], file.identity, wait_s, *began)
        if not version or (self._may_be_half_written(version) and _is_recent(changed_ns)):
            return None
        return version, file

    def settles_at(self, source: Source) -> float:
        version: FileVersion | None = self.known.get((self._owner, source.path))
        return version.settles_at if version else math.inf

    @contextlib.asynccontextmanager
    async def opened(self, op: Operation, source: Source) -> AsyncIterator[StoreFile | None]:
        """Open a file for the child `op`, or give None if there is no such file.

        Leaving the block raises FileChangedError if the file was rewritten in place meanwhile.
        """
        transport, clock = self.transport, self._core.clock
        op.target = target = await op.wait_for(transport.locate(source))
        semaphore = await io_ops.acquire_permit(op, target, "large")
        try:
            op.raise_if_stopped()
            began = self._owner, next(self._ticks), clock(), self._count_own_changes()
            file: File | None = None
            try:
                opened = stamp = None
                try:
                    file = await op.wait_for(transport.open(target, source, Mode.READ, 0))
                    found = StoreFile(op, self, source, file)
                    # Some transports first ask for the object when they are asked for its stamp.
                    opened, stamp = found, await found.take_stamp()
                    found.key = io_ops.cache_key(file)
                except FileNotFoundError as error:
                    if not _is_missing(error):
                        raise
                if not opened:
                    self._note(source, None, None, 0, *began)
                    yield None
                    return
                opened.stamp, moved, wait_s = stamp, op.nbytes, opened.seconds_to_settle()
                opened.version = version = self._note(source, stamp, opened.key, wait_s, *began)
                if version and self._may_be_half_written(version):
                    await opened.wait_for_writes()
                    version.is_whole = True
                yield opened
                may_change = self._check_changes and transport.version_check_s is None
                if may_change and op.nbytes > moved and await opened.take_stamp() != stamp:
                    raise FileChangedError(source)
            finally:
                if file:
                    await op.wait_for(file.close(), shield=True)
        finally:
            semaphore.release(clock())

    def _may_be_half_written(self, version: FileVersion) -> bool:
        return self._check_changes and not version.is_whole

    def _note(
        self,
        source: Source,
        stamp: Hashable,
        key: Hashable,
        wait_s: float,
        owner: object,
        tick: int,
        began_at: float,
        own_changes: int,
    ) -> FileVersion | None:
        """Record what a check has found. Return the version, unless it has yet to settle."""
        version: FileVersion | None = self.known.get(name := (owner, source.path))
        # Without checks, a version is used before it has settled, and so may hide an own write.
        may_hide_write = (
            version
            and not self._check_changes
            and version.checked_at < version.settles_at
            and version.own_changes != own_changes
        )
        if not version or version.stamp != stamp or may_hide_write:
            settles_at = self._core.clock() + wait_s if wait_s > 0 else -math.inf
            self.known.put(name, version := FileVersion(stamp, key, settles_at))
        if tick > version.checked_tick:
            version.checked_tick, version.checked_at = tick, began_at
            version.own_changes = own_changes
        return version if began_at >= version.settles_at or not self._check_changes else None
