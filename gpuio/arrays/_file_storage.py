"""The storage of an array that lies in one file as plain bytes."""

from gpuio._core import Core, Operation
from gpuio.arrays import _fetch
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._fetch import Access, GpuRows
from gpuio.arrays._indexing import ByteSelection
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import text_to_reopen
from gpuio.transports import Source, Transport


class FileStorage(ArrayFile):
    """`ArrayFile` keeps the file open and current. This class adds the fetches."""

    def __init__(self, core: Core, transport: Transport, source: Source, args: OpenArgs) -> None:
        super().__init__(core, transport, source, args)
        self._new_file = args.new_file(source) if args.mode == "w+" else None

    async def open(self, op: Operation) -> None:
        await self.open_file(op, self._new_file)

    def begin_fetch(
        self, op: Operation, wanted: ByteSelection | GpuRows, use_cache: bool
    ) -> Access | ByteSelection | GpuRows:
        return _fetch.note_access(self, op.transfers[0].device, wanted) if use_cache else wanted

    async def fetch(
        self, op: Operation, wanted: Access | ByteSelection, use_cache: bool, owns_result: bool
    ) -> None:
        if isinstance(wanted, Access):
            await _fetch.fetch(op, self, wanted, owns_result)
        else:
            await _fetch.fetch_uncached(op, self, wanted)

    async def prefetch(self, op: Operation, device: int, rows: range) -> None:
        await _fetch.prefetch(op, self, device, rows)

    def invalidate(self) -> None:
        self.snapshot.invalidate()

    def follow_backing_gpus(self, op: Operation) -> None:
        self.snapshot.follow_backing_gpus(op)

    def how_to_reopen(self) -> tuple[str, OpenArgs]:
        assert self.layout
        mode = "r" if self.args.mode == "r" else "r+"  # "w+" would replace the file.
        return text_to_reopen(self.source), self.args.narrowed_to(self.layout)._replace(mode=mode)
