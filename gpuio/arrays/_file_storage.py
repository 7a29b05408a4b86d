"""The storage of an array that lies in one file as plain bytes."""

import numpy as np

from gpuio._core import Core, Operation
from gpuio.arrays import _fetch
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._fetch import Access, GpuRows
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._indexing import ByteSelection
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import text_to_reopen
from gpuio.transports import KnownFiles, Revision, Source, Transport


class FileStorage(ArrayFile):
    """`ArrayFile` keeps the file open and current. This class adds the fetches."""

    def __init__(self, core: Core, transport: Transport, source: Source, args: OpenArgs) -> None:
        super().__init__(core, transport, source, args)
        self._new_file = args.new_file(source) if args.mode == "w+" else None
        self._known_as: tuple[FileSnapshot, Revision] | None = None

    async def open(self, op: Operation) -> None:
        await self.open_file(op, self._new_file)
        self._update_known_file()

    def begin_fetch(
        self, op: Operation, wanted: ByteSelection | GpuRows, use_cache: bool
    ) -> Access | ByteSelection | GpuRows:
        return _fetch.note_access(self, op.transfers[0].device, wanted) if use_cache else wanted

    async def fetch(
        self, op: Operation, wanted: Access | ByteSelection, use_cache: bool, owns_result: bool
    ) -> None:
        if isinstance(wanted, Access):
            await _fetch.fetch(op, self, wanted, owns_result)
            # Reading ahead needs to see each access of a pattern, and so goes on to the end of it.
            self._update_known_file(is_wanted=wanted.since == wanted.tick)
        else:
            await _fetch.fetch_uncached(op, self, wanted)

    async def prefetch(self, op: Operation, device: int, rows: range) -> None:
        await _fetch.prefetch(op, self, device, rows)

    def invalidate(self) -> None:
        self.snapshot.invalidate()
        self._update_known_file(is_wanted=False)

    def follow_backing_gpus(self, op: Operation) -> None:
        self.snapshot.follow_backing_gpus(op)

    def how_to_reopen(self) -> tuple[str, OpenArgs]:
        assert self.layout
        mode = "r" if self.args.mode == "r" else "r+"  # "w+" would replace the file.
        return text_to_reopen(self.source), self.args.narrowed_to(self.layout)._replace(mode=mode)

    def add_to(self, known: KnownFiles, index: int) -> bool:
        """Make this a known file, if any change to it from now on would show in its revision."""
        snapshot = self.snapshot
        known.forget(index)
        return (
            snapshot.monitor.shows_every_change
            and snapshot.header_epoch == snapshot.checked_epoch
            and snapshot.layout.is_c_order
            and known.add(
                index, self.source, snapshot.file, snapshot.monitor.revision, snapshot.layout.offset
            )
        )

    def _update_known_file(self, is_wanted: bool = True) -> None:
        """Offer `read_cached` for the present revision, or stop offering it."""
        now = self.snapshot, self.snapshot.monitor.revision
        if not self.core.is_blocking or (is_wanted and now == self._known_as):
            return
        self.read_cached = self._known_as = None
        if is_wanted and not self.closed:
            known = self._transport.known_files(1)
            if known and self.add_to(known, 0):
                starts = np.array([0, self.snapshot.layout.nbytes], np.int64)
                self.read_cached, self._known_as = known.reader(starts.tobytes()), now

    def _on_closing(self) -> None:
        self.read_cached = self._known_as = None
        super()._on_closing()
