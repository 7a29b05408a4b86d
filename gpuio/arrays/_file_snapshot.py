"""One open file that an array's name has led to, and what the caches hold of it."""

import collections
from collections.abc import Sequence

import numpy as np

from gpuio._core import InflightSet, Operation, io_ops
from gpuio.arrays._cache import Cache
from gpuio.arrays._coalesce import Runs, sizes_of
from gpuio.arrays._indexing import Integers
from gpuio.arrays._inflight_reads import InflightReads
from gpuio.arrays._monitor import ChangeMonitor
from gpuio.device import HOST, LINE_BYTES
from gpuio.formats import TensorLayout
from gpuio.transports import File, Source, Transfer, Transport


class FileSnapshot:
    """One open file, and the array's layout in it. Those are fixed, but the values may change."""

    def __init__(
        self,
        transport: Transport,
        source: Source,
        file: File,
        layout: TensorLayout,
        monitor: ChangeMonitor,
    ) -> None:
        self.transport, self.source, self.file, self.layout = transport, source, file, layout
        self.monitor, monitor.on_change = monitor, self.invalidate
        self.opened_size = monitor.size
        """The size of the file when its header was first read."""
        self.is_cacheable = not (monitor.is_enabled and transport.fixed_size)
        """A region or a drive has no timestamps, so only reading it shows another's writes."""
        self.is_closed = False
        self.file_key = io_ops.cache_key(file)
        """What a write to this file, by any of its names, says that it `invalidates`."""
        self.line_count = layout.nbytes // LINE_BYTES + 1
        self.row_bytes = layout.strides[0] if layout.shape else 0
        """The distance from one row to the next."""
        self.base_key: int | None = None
        """The cache key of its first line. It is None if the snapshot is never cached."""
        self.inflight_reads: dict[Cache, InflightReads] = collections.defaultdict(InflightReads)
        """This has an entry for each cache that may hold lines of the snapshot."""
        self.operations = InflightSet[Operation]()
        """The reads, writes and syncs that are using `file`."""
        self.writes = self.synced_writes = 0
        """How many writes have ended, and how many of those are durable."""
        self.header_epoch = self.checked_epoch = 0
        """The first grows whenever the header may have changed. The second is its value when the
        header was last checked."""
        self.invalidations = 0
        """How often values that had been read of it were declared out of date, as by a write."""
        self.views_that_wrote = 0
        """How many kernel views of the same file have ended after writing to it."""

    def is_same_file(self, other: "FileSnapshot") -> bool:
        return self.monitor.identity == other.monitor.identity

    def follow_backing_gpus(self, op: Operation) -> None:
        """If the source is in a GPU's memory, make the operation wait for the caller's work."""
        for gpu in self.file.backing_gpus():
            op.follow_gpu(gpu)

    def make_transfer(self, write: bool, device: int, keep: object, runs: Runs) -> Transfer:
        """Return the transfer that `read_many` or `write_many` would make for these runs.

        The last run is cut at the end of the array, which may lie within a line.
        """
        table = runs.copy()
        nbytes, last_offset = table.item(2, -1), table.item(0, -1)
        last_bytes = nbytes - (table.item(2, -2) if table.shape[1] > 1 else 0)
        if (excess := last_offset + last_bytes - self.layout.nbytes) > 0:
            table[2, -1] = nbytes = nbytes - excess
        table[0] += self.layout.offset
        return Transfer(write, device, keep, nbytes, table=table)

    async def transfer(self, op: Operation) -> None:
        """Carry out the operation's transfers on this file."""
        if not self._try_read_inline(op):
            await io_ops.transfer(op, self.transport, self.file, self.source, False, False)

    def _try_read_inline(self, op: Operation) -> bool:
        """Read one short run from the page cache, with no queue and no worker, as `read` would."""
        transfer, target = op.transfers[0], self.file.target.name
        table = transfer.table
        if transfer.write or transfer.device != HOST or table is None or table.shape[1] > 1:
            return False
        if (
            op.sync_points
            or op.stop_reason
            or len(op.transfers) > 1
            or target in op.core.stalled_targets
        ):
            return False
        run = Transfer(False, HOST, transfer.keep, transfer.nbytes, table.item(0), table.item(1))
        if route := self.file.try_transfer(run):
            op.target, op.route = target, route
            op.started_at, op.moved = op.submitted_at, transfer.nbytes
        return bool(route)

    def invalidate(self) -> None:
        """Have its header and all its lines read again."""
        self.header_epoch += 1
        self.forget()

    def forget(self, written: Sequence[Transfer] = ()) -> None:
        """Drop from the caches the lines that these transfers wrote, or with none, every line."""
        if not written:
            self._forget_lines(np.array([0]), np.array([self.line_count]))
        for transfer in written:
            table = transfer.table
            offsets = np.array([transfer.offset]) if table is None else table[0]
            starts = offsets - self.layout.offset
            self.header_epoch += bool(starts.min() < 0)  # The header lies before the array.
            ends = starts + (transfer.nbytes if table is None else sizes_of(table))
            firsts = np.maximum(starts // LINE_BYTES, 0)
            counts = np.minimum(-(-ends // LINE_BYTES), self.line_count) - firsts
            if (inside := counts > 0).any():
                self._forget_lines(firsts[inside], counts[inside])

    def _forget_lines(self, firsts: Integers, counts: Integers) -> None:
        self.invalidations += 1
        if (base_key := self.base_key) is None:
            return
        for cache, inflight in self.inflight_reads.items():
            start, end = int(firsts.min()), int((firsts + counts).max())
            inflight.mark_stale(start * LINE_BYTES, end * LINE_BYTES)
            cache.forget(base_key, firsts, counts)
