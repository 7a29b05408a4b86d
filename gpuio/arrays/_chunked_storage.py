"""A chunked array, as `Array` sees it."""

import io
import math
from typing import TYPE_CHECKING, Any

from gpuio._base.errors import FormatError
from gpuio._core import Core, Operation, io_ops
from gpuio.arrays._multi_file import MultiFileStorage
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import ChunkRows
from gpuio.chunked import RunGrid, open_reader
from gpuio.formats import TensorLayout
from gpuio.transports import Source, Transport

if TYPE_CHECKING:
    from gpuio.chunked import ChunkedReader


class ChunkedStorage(MultiFileStorage):
    """An array of zarr or HDF5. Opening it raises `otherwise` if the source is neither."""

    _reader: "ChunkedReader"
    _notes_at_each_read = True

    def __init__(
        self, core: Core, transport: Transport, source: Source, args: OpenArgs, otherwise: Exception
    ) -> None:
        super().__init__(core, source, args)
        self._transport, self._otherwise = transport, [otherwise]

    async def open(self, op: Operation) -> None:
        reader, manager = None, self._manager
        try:
            arguments = self._transport, self.source, self.args.name, self.args.check_changes
            if not (reader := await open_reader(op, *arguments, lambda: manager.changes)):
                raise self._otherwise.pop()
            self._adopt(reader)
        except BaseException:
            if reader:
                reader.close()
            self._on_open_failed()
            raise
        finally:
            self._otherwise.clear()
        if not self.closed:
            self._register()

    def _adopt(self, reader: "ChunkedReader") -> None:
        args, source, store = self.args, self.source, reader.store
        if args.mode != "r":
            why = 'gpuio only reads zarr and HDF5 arrays: open it with the mode "r"'
            raise io.UnsupportedOperation(f"{source.text}: {why}")
        layout = store.layout
        shape, dtype = layout.shape, layout.result_dtype
        has_dtype = args.dtype is None or args.dtype in (dtype, layout.dtype)
        if not has_dtype or args.shape not in (None, shape):
            why = f"it holds the shape {shape} of {dtype}, not what was asked for"
            raise FormatError(f"{source.text}: {why}")
        self._reader = reader
        self.layout, self.attrs = TensorLayout(shape, dtype, 0), layout.attrs
        if store.is_chunked:
            self.chunks = layout.chunk_shape
        if store.is_chunked and shape:
            rows = layout.chunk_shape[0]
            self.chunk_rows = ChunkRows(rows, rows * math.prod(shape[1:]) * dtype.itemsize)

    async def fetch(self, op: Operation, wanted: Any, use_cache: bool, owns_result: bool) -> None:
        (result,), runs = op.transfers, RunGrid(wanted.start, wanted.run_bytes, wanted.axes)
        op.started_at = op.core.clock()
        selections, device, keep = [(runs, result.address)], result.device, result.keep
        await self._reader.read(op, selections, device, keep, use_cache, self.note_file)

    async def prefetch(self, op: Operation, device: int, rows: range) -> None:
        assert self.layout
        prefetches = self._manager.prefetches  # Closing the context cancels these.
        op.has_buffer = False
        prefetches.add(op)
        try:
            await io_ops.follow_streams(op)
            op.started_at = op.core.clock()
            row_bytes, capacity = self.layout.strides[0], self._reader.resources.cache.capacity
            count = min(len(rows), capacity // 2 // max(row_bytes, 1))
            if count and row_bytes:
                wanted = RunGrid(rows.start * row_bytes, count * row_bytes)
                await self._reader.read(op, [(wanted, 0)], None, None, use_cache=True)
        finally:
            prefetches.discard(op)

    def invalidate(self) -> None:
        self._reader.files.forget()
        self._begin_generation()

    def follow_backing_gpus(self, op: Operation) -> None:
        for gpu in self._transport.backing_gpus(self.source):
            op.follow_gpu(gpu)

    async def _release(self, op: Operation, abandon: bool, failure: BaseException | None) -> None:
        if self.layout:
            self._reader.close()
        if failure:
            raise failure
