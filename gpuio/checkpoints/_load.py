"""Reads tensors, batch by batch. While one batch is on its way, the next is being allocated.

A tensor whose bytes can lie in its destination as they do in the file is read straight there. Any
other goes through the host, in chunks. So does every member of a .npz file, for its checksum.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuio._core import Operation, OperationGroup, io_ops
from gpuio.checkpoints import _strides
from gpuio.checkpoints._catalog import Catalog, find
from gpuio.checkpoints._comparison import compare
from gpuio.checkpoints._composite_op import CompositeOp, Load
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles, transfer_of
from gpuio.checkpoints._lists import FileList, backing_gpus
from gpuio.checkpoints._load_args import LoadArgs, Plan, catalog_files
from gpuio.checkpoints._members import read_members
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._strides import Grid, Key, Pairing
from gpuio.checkpoints._tensor_read import Item, finish, needs_finish
from gpuio.device import HOST, _buffers
from gpuio.transports import Source, Transfer, Transport

BATCH_BYTES, BATCH_TENSORS = 64 << 20, 2048
LEAD_BYTES, LEAD_BATCHES = 512 << 20, 16
"""In flight. A tensor that is asked for by `ready` may have to wait for so much."""
CHUNK_BYTES = 16 << 20
PLANNED_AT_ONCE = 1000  # more tensors are planned on the job's thread
METADATA_AT_ONCE_BYTES = 64 << 10  # and so is more metadata


async def load(job: Load, transport: Transport, source: Source | FileList, order: LoadArgs) -> Any:
    with job.running():
        for gpu in backing_gpus(source, transport):
            job.follow_gpu(gpu)
        await io_ops.follow_streams(job)
        async with CheckpointFiles(job, transport) as files:
            catalog = await find(job, files, source, order.wanted)
            planning = functools.partial(order.plan, job, source.text, catalog)
            is_short = _is_quick_to_plan(catalog)
            plan = planning() if is_short else await job.offload(job, planning)
            await _Reading(job, files, order, plan).run()
        finishing = functools.partial(order.result, catalog, plan)
        return await job.offload(job, finishing) if plan.layout and not is_short else finishing()


def _is_quick_to_plan(catalog: Catalog) -> bool:
    if len(catalog.shards) > PLANNED_AT_ONCE:
        return False
    metadata = [shard.metadata for shard in catalog_files(catalog)] or [catalog.metadata]
    return sum(len(text) for each in metadata for text in each.values()) <= METADATA_AT_ONCE_BYTES


@dataclasses.dataclass(eq=False)
class _Batch:
    """Tensors of one file, which become ready together."""

    shard: Shard
    items: list[Item] = dataclasses.field(default_factory=list)
    nbytes: int = 0


class _Reading:
    def __init__(
        self, job: CompositeOp, files: CheckpointFiles, order: LoadArgs, plan: Plan
    ) -> None:
        self._job, self._files, self._order, self._tied = job, files, order, plan.tied
        self._to_compare = plan.to_compare
        self._waiting = collections.OrderedDict.fromkeys(_in_batches(plan.items))
        self._batch_of = {
            name: batch
            for batch in self._waiting
            for item in batch.items
            for name, _ in self._names_of(item)
        }
        self._left = collections.Counter(batch.shard for batch in self._waiting)

    async def run(self) -> None:
        job, sizes = self._job, collections.deque[int]()
        job.begin_moving(sum(batch.nbytes for batch in self._waiting), set(self._batch_of))
        for pair in self._to_compare:
            arguments = job, self._files, self._fill, pair, CHUNK_BYTES
            await job.delegate("read", pair[0].shard.source, compare, *arguments)
        async with OperationGroup(job) as crew:
            while self._waiting:
                shard = (batch := self._next()).shard
                if not shard.opened:
                    await job.delegate("open", shard.source, shard.reopen, self._files)
                crew.start("read", (), self._read, batch, source=shard.source.text)
                sizes.append(batch.nbytes)
                while len(sizes) >= LEAD_BATCHES or sum(sizes) - sizes[0] >= LEAD_BYTES:
                    sizes.popleft()
                    await crew.wait(len(sizes))

    def _next(self) -> _Batch:
        wanted = (self._batch_of[name] for name in self._job.milestones)
        batch = next((b for b in wanted if b in self._waiting), None) or next(iter(self._waiting))
        del self._waiting[batch]
        return batch

    def _names_of(self, item: Item) -> list[tuple[str, Any]]:
        return [(item.name, item.result), *self._tied.get(item, ())]

    async def _read(self, op: Operation, batch: _Batch) -> None:
        job, shard, items, allocator = self._job, batch.shard, batch.items, self._order.allocator
        opened = shard.opened
        assert opened
        with job.counting(op, batch.nbytes), self._modifying(items):
            if allocator:
                await job.offload(op, lambda: allocator.provide(op.core, items))
                op.sync_points = allocator.sync_points
                await io_ops.follow_streams(op)
            await self._fill(op, opened, items)
            if allocator and any(map(needs_finish, items)):
                await job.offload(op, lambda: list(map(finish, items)))
        job.route = op.route or job.route
        for item in items:
            item.out = None
            for name, result in self._names_of(item):
                job.reach(name, result)
        self._left[shard] -= 1
        if not self._left[shard]:
            await self._files.close(op, opened)

    @contextlib.contextmanager
    def _modifying(self, items: list[Item]) -> Iterator[None]:
        """Make autograd refuse a graph that used the application's tensors before or meanwhile."""
        filled = items if self._order.destinations else []
        arrays = [array for item in filled for _, array in self._names_of(item)]
        for array in arrays:
            _buffers.mark_modified(array)
        try:
            yield
        finally:
            for array in arrays:
                _buffers.mark_modified(array)

    async def _fill(self, op: Operation, opened: CheckpointFile, items: list[Item]) -> None:
        """Read items of one file into their destinations."""
        if items[0].shard.kind == "npz":
            await read_members(self._job, op, opened, items, CHUNK_BYTES)
            return
        indirect: list[Item] = []
        for transfer in _direct_transfers(items, indirect):
            await opened.move(op, [transfer])
        for chunks in _in_chunks(indirect):
            await self._through_the_host(op, opened, chunks)

    async def _through_the_host(
        self, op: Operation, opened: CheckpointFile, chunks: list[tuple[Item, Key, int]]
    ) -> None:
        data = np.empty(sum(nbytes for *_, nbytes in chunks), np.uint8)
        base = address = data.ctypes.data
        tables: list[Any] = []
        landings: list[tuple[Item, Key, Grid]] = []
        for item, key, nbytes in chunks:
            pairing, landing = _strides.stretches(item.source.at(key), address)
            tables += pairing.tables()
            landings.append((item, key, landing))
            address += nbytes
        await opened.move(op, [transfer_of(False, HOST, np.concatenate(tables, axis=1), [data])])

        def assign() -> None:
            for item, key, landing in landings:
                assert item.out
                item.out.assign(key, landing.view(data, item.tensor.dtype, base))

        await self._job.offload(op, assign)


def _in_batches(items: list[Item]) -> Iterator[_Batch]:
    """In the order that they were named, but file by file."""
    by_shard: dict[Shard, list[Item]] = collections.defaultdict(list)
    for item in items:
        by_shard[item.shard].append(item)
    for shard, its_items in by_shard.items():
        batch = _Batch(shard)
        for item in its_items:
            nbytes = item.source.nbytes
            if batch.items and (
                batch.nbytes + nbytes > BATCH_BYTES or len(batch.items) == BATCH_TENSORS
            ):
                yield batch
                batch = _Batch(shard)
            batch.items.append(item)
            batch.nbytes += nbytes
        yield batch


def _direct_transfers(items: list[Item], indirect: list[Item]) -> Iterator[Transfer]:
    """The items that cannot go straight to their places are put in `indirect`."""
    whole: dict[int, list[tuple[int, int, int]]] = collections.defaultdict(list)
    kept = [item.out.keep for item in items if item.out]
    for item in items:
        out = item.out
        assert out
        if not item.source.nbytes:
            continue
        is_as_stored = out.dtype == item.tensor.dtype
        if is_as_stored and out.is_contiguous and item.source.strides == out.grid.strides:
            whole[out.device].append((item.source.start, out.grid.start, out.grid.nbytes))
            continue
        pairing = Pairing.of(item.source, out.grid)
        if not is_as_stored or not pairing.is_worthwhile():
            indirect.append(item)
        elif pairing.axes:
            for table in pairing.tables():
                yield transfer_of(False, out.device, table, [out.keep])
        else:
            whole[out.device].append((*pairing.starts, pairing.run_bytes))
    for device, pieces in whole.items():
        yield transfer_of(False, device, np.array(sorted(pieces), np.int64).T, kept)


def _in_chunks(items: list[Item]) -> Iterator[list[tuple[Item, Key, int]]]:
    """Parts of items, each with the room that it takes, in groups that are one read."""
    group: list[tuple[Item, Key, int]] = []
    total = 0
    for item in items:
        for key in _strides.chunks(item.source, CHUNK_BYTES):
            nbytes = _strides.stretched_bytes(item.source.at(key))
            nbytes += -nbytes % 16
            if group and total + nbytes > CHUNK_BYTES:
                yield group
                group, total = [], 0
            group.append((item, key, nbytes))
            total += nbytes
    if group:
        yield group
