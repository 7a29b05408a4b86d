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
from gpuio.device import HOST, Placement
from gpuio.formats.chunk_codecs import Bytes
from gpuio.transports import File, Mode, Revision, Source, Transfer, Transport

_ON_HOST = Placement("numpy", HOST)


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


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    """Suppress the error that says that a file does not exist."""
    try:
        yield
    except FileNotFoundError as error:
        if "HF_HUB_OFFLINE" in str(error.strerror):  # The file is only missing from a cache.
            raise


class _Table(Protocol):
    def get(self, key: Hashable) -> Any: ...
    def put(self, key: Hashable, value: object, nbytes: int = 0) -> None: ...


class StoreFile:
    """A file that one operation has open."""

    size: int
    stamp: Hashable
    version: FileVersion | None
    """It is None if a change might go unnoticed, so that nothing of the file may be kept."""

    def __init__(self, op: Operation, transport: Transport, source: Source, file: File) -> None:
        self._op, self._transport, self.source, self._file = op, transport, source, file
        self._observer = transport.observe(source, file)
        self._changed_ns = 0

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[Bytes]:
        """Read ranges, each an offset and a size, in one transfer. Return an array for each."""
        total = sum([nbytes for _, nbytes in ranges])
        # A large buffer comes from the context's pool, whose pages are already faulted in.
        data = _ON_HOST.empty(self._op.core.gpus.pool, (total,), np.dtype(np.uint8))
        address, position = data.ctypes.data, 0
        parts, pieces = [data] * len(ranges), list[list[int]]()
        previous_end = -1
        for number in sorted(range(len(ranges)), key=ranges.__getitem__):
            offset, nbytes = ranges[number]
            parts[number] = data[position : position + nbytes]
            if offset == previous_end:
                pieces[-1][2] += nbytes
            elif nbytes:
                pieces.append([offset, address + position, position + nbytes])
            previous_end = offset + nbytes if nbytes else previous_end
            position += nbytes
        if len(pieces) == 1:
            await self.transfer(Transfer(False, HOST, data, position, pieces[0][0], address))
        elif pieces:
            table = np.ascontiguousarray(np.array(pieces, np.int64).T)
            await self.transfer(Transfer(False, HOST, data, position, table=table))
        return parts

    async def transfer(self, transfer: Transfer) -> None:
        op = self._op
        op.transfers = [transfer]
        op.nbytes += transfer.nbytes
        await io_ops.transfer(op, self._transport, self._file, self.source)
        transfer.keep = None

    async def take_stamp(self) -> Hashable:
        if self._observer:
            revision = await self._op.wait_for(self._observer.of_file())
            self.size, self._changed_ns = revision.size, revision.ctime_ns
            return revision[:4]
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
        ticks: Iterator[int],
        check_changes: bool,
        count_own_changes: Callable[[], int],
    ) -> None:
        self.transport, self.known = transport, known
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
            with _unless_missing():
                file = await op.wait_for(transport.open(target, source, Mode.READ, 0))
            try:
                opened = StoreFile(op, transport, source, file) if file else None
                stamp = None
                with _unless_missing():  # Some transports first ask for the object here.
                    stamp = opened and await opened.take_stamp()
                opened = opened if stamp else None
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
