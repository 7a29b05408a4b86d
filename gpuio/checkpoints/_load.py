"""The steps of a load: read the headers, make a plan, and read the tensors batch by batch.

Each batch is a child operation. While some batches are in flight, the next is being allocated.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from gpuio._core import Operation, OperationGroup, io_ops
from gpuio.checkpoints._catalog import Catalog, read_catalog
from gpuio.checkpoints._file_list import FileList, backing_gpus
from gpuio.checkpoints._files import CheckpointFiles
from gpuio.checkpoints._fill import fill
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._load_plan import LoadPlan, LoadPlanner
from gpuio.checkpoints._overlap_check import check_equal_where_shared
from gpuio.checkpoints._requests import LoadOp
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._tensor_read import TensorRead, finish, needs_finish
from gpuio.device import mark_modified
from gpuio.transports import Source, Transport

MAX_BATCH_BYTES, MAX_BATCH_TENSORS = 64 << 20, 2048
READ_AHEAD_BYTES, MAX_INFLIGHT_BATCHES = 512 << 20, 16
"""The limits on the batches in flight. A tensor that `ready` asks for may wait behind these."""
MAX_QUICK_PLAN_TENSORS, MAX_QUICK_PLAN_METADATA_BYTES = 1000, 64 << 10
"""A load with more than this is planned on its thread, so as not to hold up the event loop."""


async def run_load(
    op: LoadOp, transport: Transport, source: Source | FileList, args: LoadArgs
) -> Any:
    """The coroutine of a load."""
    with op.running():
        for gpu in backing_gpus(source, transport):
            op.follow_gpu(gpu)
        await io_ops.follow_streams(op)
        async with CheckpointFiles(op, transport) as files:
            catalog = await read_catalog(op, files, source, args.wanted)
            planner, is_quick = LoadPlanner(op, args, catalog), _is_quick_to_plan(catalog)
            plan = planner.plan() if is_quick else await op.offload(op, planner.plan)
            await _BatchReader(op, files, args, plan).run()
        make_result = functools.partial(planner.result, plan)
        return await op.offload(op, make_result) if plan.tree and not is_quick else make_result()


def _is_quick_to_plan(catalog: Catalog) -> bool:
    if len(catalog.shard_of) > MAX_QUICK_PLAN_TENSORS:
        return False
    metadata = [shard.header.metadata for shard in catalog.shards] or [catalog.metadata]
    metadata_bytes = sum(len(text) for each in metadata for text in each.values())
    return metadata_bytes <= MAX_QUICK_PLAN_METADATA_BYTES


@dataclasses.dataclass(eq=False)
class _TensorBatch:
    """Tensors of one file, which are read by one child and become ready together."""

    shard: Shard
    reads: list[TensorRead] = dataclasses.field(default_factory=list)
    nbytes: int = 0


class _BatchReader:
    """Carries out the plan of one load."""

    def __init__(
        self, parent: LoadOp, files: CheckpointFiles, args: LoadArgs, plan: LoadPlan
    ) -> None:
        self._parent, self._files, self._args = parent, files, args
        self._tied, self._to_compare = plan.tied, plan.to_compare
        self._pending = collections.OrderedDict.fromkeys(_in_batches(plan.reads))
        """The batches that have not been started."""
        self._batch_of = {
            name: batch
            for batch in self._pending
            for read in batch.reads
            for name, _ in self._results_of(read)
        }
        self._batches_left = collections.Counter(batch.shard for batch in self._pending)

    async def run(self) -> None:
        parent, files = self._parent, self._files
        parent.parts.set_names(set(self._batch_of))
        parent.start_progress(sum(batch.nbytes for batch in self._pending))
        for pair in self._to_compare:
            source = pair[0].shard.source
            await parent.run_child("read", source, check_equal_where_shared, parent, files, pair)

        sizes = collections.deque[int]()  # These are of the batches in flight, oldest first.
        async with OperationGroup(parent) as group:
            while self._pending:
                batch = self._take_next()
                shard = batch.shard
                if not shard.opened:
                    await parent.run_child("open", shard.source, shard.reopen, files)
                group.start("read", (), self._read_batch, batch, source=shard.source.text)
                sizes.append(batch.nbytes)
                while (
                    len(sizes) >= MAX_INFLIGHT_BATCHES or sum(sizes) - sizes[0] >= READ_AHEAD_BYTES
                ):
                    sizes.popleft()
                    await group.wait(len(sizes))

    def _take_next(self) -> _TensorBatch:
        """Take a batch for which the application is waiting, or else the next in order."""
        awaited = (self._batch_of[name] for name in self._parent.parts.awaited)
        batch = next((b for b in awaited if b in self._pending), None) or next(iter(self._pending))
        del self._pending[batch]
        return batch

    def _results_of(self, read: TensorRead) -> list[tuple[str, Any]]:
        """Return each name and array that a read fills: its own, and those tied to it."""
        return [(read.name, read.result), *self._tied.get(read, ())]

    async def _read_batch(self, op: Operation, batch: _TensorBatch) -> None:
        parent, allocator = self._parent, self._args.allocator
        shard, reads, opened = batch.shard, batch.reads, batch.shard.opened
        assert opened
        with parent.counting(op, batch.nbytes), self._modifying(reads):
            if allocator:
                await parent.offload(op, lambda: allocator.allocate(op.core, reads))
                op.sync_points = allocator.sync_points
                await io_ops.follow_streams(op)
            await fill(op, parent, opened, reads)
            if allocator and any(map(needs_finish, reads)):
                await parent.offload(op, lambda: list(map(finish, reads)))
        parent.route = op.route or parent.route
        is_abandoned = parent.is_complete  # This child was stuck, and the load ended without it.
        for read in reads:
            read.destination = None
            for name, result in () if is_abandoned else self._results_of(read):
                parent.parts.set_result(name, result)
        self._batches_left[shard] -= 1
        if not self._batches_left[shard]:
            await self._files.close(op, opened)

    @contextlib.contextmanager
    def _modifying(self, reads: list[TensorRead]) -> Iterator[None]:
        """Make autograd refuse a graph that used the application's tensors before or meanwhile."""
        in_place = reads if self._args.destinations else []
        arrays = [array for read in in_place for _, array in self._results_of(read)]
        for array in arrays:
            mark_modified(array)
        try:
            yield
        finally:
            for array in arrays:
                mark_modified(array)


def _in_batches(reads: list[TensorRead]) -> Iterator[_TensorBatch]:
    """Yield the reads in batches, file by file, and within a file in the order given."""
    by_shard: dict[Shard, list[TensorRead]] = collections.defaultdict(list)
    for read in reads:
        by_shard[read.shard].append(read)
    for shard, shard_reads in by_shard.items():
        batch = _TensorBatch(shard)
        for read in shard_reads:
            nbytes = read.in_file.nbytes
            if batch.reads and (
                batch.nbytes + nbytes > MAX_BATCH_BYTES or len(batch.reads) == MAX_BATCH_TENSORS
            ):
                yield batch
                batch = _TensorBatch(shard)
            batch.reads.append(read)
            batch.nbytes += nbytes
        yield batch
