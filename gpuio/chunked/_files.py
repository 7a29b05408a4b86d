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
from gpuio.transports import File, Mode, Revision, Source, Transfer, Transport

SIZE_CLASS_BITS = 2
"""Buffers for stored bytes come in four sizes for each power of two, so that they can be reused."""


class FileChangedError(OSError):
    """A file has changed while it was being read, so the fetch is to start again."""

    def __init__(self, source: Source) -> None:
        super().__init__(errno.ESTALE, "The file has changed while it was read", source.text)


class FileVersion:
    """One state of a file."""

    def __init__(self, stamp: Hashable, settles_at: float) -> None:
        self.stamp = stamp
        """Its identity, size and timestamps, or None if there is no such file."""
        self.settles_at = settles_at
        """Until this time, another change might get the same timestamps."""
        self.checked_tick = self.own_changes = 0
        self.checked_at = -math.inf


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
        return self._file.identity(), stat.size, stat.mtime_ns

    def seconds_to_settle(self) -> float:
        """Return how long from now a second change might not show in the stamp."""
        observer, age_s = self._observer, (time.time_ns() - self._changed_ns) / 1e9
        if self._transport.fixed_size:  # A region has no timestamps.
            return math.inf
        if self._transport.version_check_s is not None or age_s > OLD_CHANGE_S:
            return 0
        tick_s = observer.tick_s if observer else USUAL_TICK_S
        tick_s = WHOLE_SECONDS_TICK_S if tick_s and not self._changed_ns % 10**9 else tick_s
        return tick_s - max(age_s, 0) if observer and observer.shares_our_clock else tick_s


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
        if not version or version.checked_at < version.settles_at:
            return None
        if version.checked_tick >= since_tick:
            return version
        is_recent = self._core.clock() - version.checked_at < self._interval_s
        if is_recent and version.own_changes == self._count_own_changes():
            return version
        return version if self._check_inline(source, version) else None

    def _check_inline(self, source: Source, version: FileVersion) -> bool:
        """Return whether a file is found to have this version without any wait."""
        transport = self.transport
        try:
            if transport.fixed_size or not (file := transport.try_open(source)):
                return False
            try:
                observer = transport.observe(source, file)
                revision = observer and observer.of_file()
            finally:
                file.close()
        except OSError:
            return False
        if not isinstance(revision, Revision) or revision[:4] != version.stamp:
            return False
        version.checked_tick, version.checked_at = next(self._ticks), self._core.clock()
        version.own_changes = self._count_own_changes()
        return True

    def was_missing(self, source: Source) -> bool:
        """Return whether there was no such file at the last look."""
        version: FileVersion | None = self.known.get((self._owner, source.path))
        return version is not None and version.stamp is None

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
                except FileNotFoundError as error:
                    if not _is_missing(error):
                        raise
                version = self._note(source, opened, stamp, *began)
                if not opened:
                    yield None
                    return
                opened.stamp, opened.version, moved = stamp, version, op.nbytes
                yield opened
                may_change = self._check_changes and transport.version_check_s is None
                if may_change and op.nbytes > moved and await opened.take_stamp() != stamp:
                    raise FileChangedError(source)
            finally:
                if file:
                    await op.wait_for(file.close(), shield=True)
        finally:
            semaphore.release(clock())

    def _note(
        self,
        source: Source,
        opened: StoreFile | None,
        stamp: Hashable,
        owner: object,
        tick: int,
        began_at: float,
        own_changes: int,
    ) -> FileVersion | None:
        """Record what a check has found. Return the version, if that has settled."""
        version: FileVersion | None = self.known.get(key := (owner, source.path))
        has_no_timestamps = self.transport.fixed_size
        if (
            not version
            or version.stamp != stamp
            or (has_no_timestamps and version.own_changes != own_changes)
        ):
            wait_s = opened.seconds_to_settle() if opened and self._check_changes else 0
            version = FileVersion(stamp, self._core.clock() + wait_s if wait_s > 0 else -math.inf)
            self.known.put(key, version)
        if tick > version.checked_tick:
            version.checked_tick, version.checked_at = tick, began_at
            version.own_changes = own_changes
        return version if began_at >= version.settles_at else None
