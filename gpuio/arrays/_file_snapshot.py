"""One version of an array's file, open, and what the caches have of it."""

import collections
from collections.abc import Sequence

import numpy as np

from gpuio._core import InflightSet, Operation, io_ops
from gpuio.arrays._cache import Cache
from gpuio.arrays._coalesce import Runs, sizes_of
from gpuio.arrays._inflight_reads import Flights
from gpuio.arrays._monitor import Monitor
from gpuio.device import HOST
from gpuio.device._gpu import LINE_BYTES
from gpuio.formats import TensorLayout
from gpuio.transports import File, Source, Transfer, Transport


class FileSnapshot:
    def __init__(
        self,
        transport: Transport,
        source: Source,
        file: File,
        tensor: TensorLayout,
        monitor: Monitor,
    ) -> None:
        self.transport, self.source, self.file, self.tensor = transport, source, file, tensor
        self.monitor, monitor.on_change = monitor, self.invalidate
        self.size = monitor.size
        """Of the file, when its header was first read."""
        self.is_cacheable = not (monitor.is_on and transport.fixed_size)
        """A region or a drive has no timestamps, so only reading it shows another's writes."""
        self.is_closed = False
        self.key = io_ops.cache_key(file)
        self.lines = tensor.nbytes // LINE_BYTES + 1
        self.row_bytes = tensor.strides[0] if tensor.shape else 0
        """The distance from one row to the next."""
        self.base: int | None = None
        """The key of its first line. None if it is never cached, as when there are too few keys."""
        self.flights: dict[Cache, Flights] = collections.defaultdict(Flights)
        """For each cache that it has used."""
        self.transfers = InflightSet[Operation]()
        self.writes = self.synced = 0
        """How many writes have ended, and how many of those are durable."""
        self.doubts = self.doubts_settled = 0
        """How often its header may have changed, and how many of those times a look has covered."""
        self.views_that_wrote = 0
        """How many kernel views of the same file have ended after writing to it."""

    def is_same_file(self, other: "FileSnapshot") -> bool:
        return self.monitor.identity == other.monitor.identity

    def invalidate(self) -> None:
        """Have its header and all its lines read again."""
        self.doubts += 1
        self.forget()

    def transfer(self, write: bool, device: int, keep: object, runs: Runs) -> Transfer:
        """As `read_many` or `write_many` would make it. A last line is cut at the array's end."""
        table = runs.copy()
        nbytes, last_offset = table.item(2, -1), table.item(0, -1)
        last_bytes = nbytes - (table.item(2, -2) if table.shape[1] > 1 else 0)
        if (excess := last_offset + last_bytes - self.tensor.nbytes) > 0:
            table[2, -1] = nbytes = nbytes - excess
        table[0] += self.tensor.offset
        return Transfer(write, device, keep, nbytes, table=table)

    async def move(self, op: Operation) -> None:
        if not self._read_at_once(op):
            await io_ops.transfer(op, self.transport, self.file, self.source, False, False)

    def _read_at_once(self, op: Operation) -> bool:
        """One short run that is in the page cache needs no queue and no worker, as for `read`."""
        part, target = op.transfers[0], self.file.target.name
        if part.write or part.device != HOST or part.table is None or part.table.shape[1] > 1:
            return False
        if (
            op.sync_points
            or op.stop_reason
            or len(op.transfers) > 1
            or target in op.core.stalled_targets
        ):
            return False
        offset, address = part.table.item(0), part.table.item(1)
        run = Transfer(False, HOST, part.keep, part.nbytes, offset, address)
        if route := self.file.try_transfer(run):
            op.target, op.route, op.started_at, op.moved = (
                target,
                route,
                op.submitted_at,
                part.nbytes,
            )
        return bool(route)

    def follow_its_gpus(self, op: Operation) -> None:
        for gpu in self.file.backing_gpus():
            op.follow_gpu(gpu)

    def forget(self, written: Sequence[Transfer] = ()) -> None:
        """What these transfers wrote, or with none, everything."""
        if not written:
            self._forget(np.array([0]), np.array([self.lines]))
        for transfer in written:
            table = transfer.table
            offsets = np.array([transfer.offset]) if table is None else table[0]
            starts = offsets - self.tensor.offset
            self.doubts += bool(starts.min() < 0)
            ends = starts + (transfer.nbytes if table is None else sizes_of(table))
            firsts = np.maximum(starts // LINE_BYTES, 0)
            counts = np.minimum(-(-ends // LINE_BYTES), self.lines) - firsts
            if (inside := counts > 0).any():
                self._forget(firsts[inside], counts[inside])

    def _forget(self, firsts: Runs, counts: Runs) -> None:
        if (base := self.base) is None:
            return
        for cache, flights in self.flights.items():
            flights.spoil(int(firsts.min()) * LINE_BYTES, int((firsts + counts).max()) * LINE_BYTES)
            cache.forget(base, firsts, counts)
