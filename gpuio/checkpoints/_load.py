"""The steps of a load: read the headers, make a plan, and read the tensors batch by batch.

A load keeps its tensors in tables. Tensors that differ only in their offset and their address are
of one *kind*. Python checks and plans each kind once, and NumPy does the rest by columns. What must
be done for each tensor, such as making its array or freeing a long list, is done on the load's
thread, which shares the GIL.

1. `_catalog.py` joins the tables of the files' headers.
2. `_load_plan.py` checks every name, shape and dtype. An array of `into` is a *leaf*. Any other
   place that takes a value is a *slot*, whose tensors are further rows of the same plan. A meta
   tensor gets a made-up address, so that ties are found as they are for real ones. Only
   destinations whose addresses intersect are examined for ties.
3. Each batch is a child operation, and the next is allocated while some are in flight. A batch's
   tensors that are one piece each are one transfer, in the file's order. For the others, `_fill.py`
   plans the pieces of a kind's first tensor, and repeats those.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuio._core import Operation, OperationGroup, io_ops
from gpuio._runtime.gil import paced
from gpuio.checkpoints._allocator import Targets, finish, needs_finish
from gpuio.checkpoints._batches import TensorBatch
from gpuio.checkpoints._catalog import Catalog, read_catalog
from gpuio.checkpoints._file_list import Model, backing_gpus
from gpuio.checkpoints._files import CheckpointFiles
from gpuio.checkpoints._fill import fill, in_file_order
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._load_plan import LoadPlan, LoadPlanner
from gpuio.checkpoints._overlap_check import check_equal_where_shared, is_one_tensor
from gpuio.checkpoints._read_table import ReadGroup, TensorRead
from gpuio.checkpoints._requests import LoadOp
from gpuio.checkpoints._tensor_ref import TensorRef
from gpuio.checkpoints._verification import verifying
from gpuio.device import mark_tensors_modified
from gpuio.formats import Column, items_at, runs_of
from gpuio.transports import Target, Transfer, Transport

READ_AHEAD_BYTES, MAX_INFLIGHT_BATCHES = 512 << 20, 16
"""The limits on the batches in flight. A tensor that `ready` asks for may wait behind these."""


async def run_load(
    op: LoadOp,
    transport: Transport,
    source: Model,
    args: LoadArgs,
    find_catalog: Callable[[CheckpointFiles], Awaitable[Catalog]] | None = None,
) -> Any:
    """The coroutine of a load. A training run chooses its step in `find_catalog`."""
    with op.running(), _ending(op, args):
        for gpu in backing_gpus(source, transport):
            op.follow_gpu(gpu)
        await io_ops.follow_streams(op)
        if not args.is_checked:
            await _check_rest(op, args)
        async with CheckpointFiles(op, transport) as files:
            if find_catalog:
                catalog = await find_catalog(files)
            else:
                catalog = await read_catalog(op, files, source, args.wanted)
            planner = LoadPlanner(op, args, catalog)
            plan = await op.offload(op, planner.plan)
            await _BatchReader(op, files, args, plan).run()
        op.parts.set_names(op.parts.results)
        op.free_later(*args.temporaries)

        def last_step() -> Any:
            result = planner.result(plan, op.parts.results)
            # The names are freed after the result has been given, but nothing of the application's.
            if args.destinations:
                args.destinations.let_go()
            return result

        # Making a slot's value, or a tree's, may run the code of a framework or the application.
        items = sys.maxsize if plan.slots or plan.tree else len(plan.table.names)
        return await op.compute(op, last_step, max(items, catalog.item_count))


@contextlib.contextmanager
def _ending(op: LoadOp, args: LoadArgs) -> Iterator[None]:
    """Keep the request, which outlives the load, from holding the plan and the arguments."""
    try:
        yield
    except Exception:
        op.parts.forget_names()
        op.free_later(*args.temporaries)
        raise
    finally:
        args.allocator.close()


async def _check_rest(op: LoadOp, args: LoadArgs) -> None:
    """Check what the call has left of the arguments, and wait for the work on those arrays too."""
    followed = args.destinations.table.streams if args.destinations else set()
    await op.offload(op, functools.partial(args.check_rest, op.source))
    if args.destinations and args.caller_streams and op.after is None:
        streams, noted = args.destinations.table.streams - followed, args.caller_streams
        op.sync_points = list({point for each in streams for point in noted.sync_points(*each)})
        await io_ops.follow_streams(op)


def _is_enough(sizes: collections.deque[int], target: Target) -> bool:
    """Return whether batches of these sizes, oldest first, are as many as may be in flight."""
    scale = max(target.read_ahead_bytes // READ_AHEAD_BYTES, 1)
    ahead = sum(sizes) - sizes[0] if sizes else 0
    return len(sizes) >= scale * MAX_INFLIGHT_BATCHES or ahead >= scale * READ_AHEAD_BYTES


class _PreparedBatch(NamedTuple):
    """A batch whose arrays exist."""

    names: list[str]
    """These are of the batch's rows, and after them, of the rows that are tied to one."""
    targets: Targets
    """Its `arrays` go with `names`."""
    keep: list[Any]
    modified: list[Any]
    """The PyTorch tensors of `into` among those arrays."""
    transfers: list[Transfer]
    """These read the tensors that are one piece each."""
    others: Column
    """The indices in the batch of the remaining tensors."""


class _BatchReader:
    """Carries out the plan of one load."""

    def __init__(
        self, parent: LoadOp, files: CheckpointFiles, args: LoadArgs, plan: LoadPlan
    ) -> None:
        self._parent, self._files, self._args, self._plan = parent, files, args, plan
        self._pending = collections.OrderedDict.fromkeys(range(len(plan.batches)))
        """The numbers of the batches that have not been started."""
        self._batches_left = collections.Counter(batch.shard for batch in plan.batches)
        placements = {kind.placement for kind in plan.table.kinds if kind.placement}
        self._sync_points = args.allocator.sync_points(placements)

    async def run(self) -> None:
        parent, files, plan = self._parent, self._files, self._plan
        parent.parts.set_names(plan)
        parent.start_progress(sum(batch.nbytes for batch in plan.batches))
        for rows in plan.ties.to_compare:
            pair = [self._read_of(row, None) for row in rows]
            if is_one_tensor(*pair):
                continue
            source = pair[0].shard.source
            await parent.run_child("read", source, check_equal_where_shared, parent, files, *pair)

        sizes = collections.deque[int]()  # These are of the batches in flight, oldest first.
        async with OperationGroup(parent) as group:
            while self._pending:
                batch = self._take_next()
                shard = batch.shard
                if not shard.opened:
                    await parent.run_child("open", shard.source, shard.reopen, files)
                assert shard.opened
                target = shard.opened.target
                group.start("read", (), self._read_batch, batch, source=shard.source.text)
                sizes.append(batch.nbytes)
                while _is_enough(sizes, target):
                    sizes.popleft()
                    await group.wait(len(sizes))

    def _take_next(self) -> TensorBatch:
        """Take a batch for which the application is waiting, or else the next in order."""
        awaited = map(self._plan.batch_number_of, self._parent.parts.awaited)
        number = next((n for n in awaited if n in self._pending), next(iter(self._pending)))
        del self._pending[number]
        return self._plan.batches[number]

    async def _read_batch(self, op: Operation, batch: TensorBatch) -> None:
        parent, shard, opened = self._parent, batch.shard, batch.shard.opened
        assert opened
        with parent.counting(op, batch.nbytes):
            prepare = functools.partial(self._prepare, batch)
            if self._plan.table.is_new.item(batch.rows.item(0)):
                prepared = await parent.offload(op, prepare)
                op.sync_points = self._sync_points
                await io_ops.follow_streams(op)
            else:
                prepared = await parent.compute(op, prepare, batch.rows.size)
            names, (arrays, _, _), keep, modified, transfers, others = prepared
            try:
                async with verifying(op, parent, opened, shard.checksums, shard.tensors) as file:
                    if transfers:
                        await file.transfer(op, transfers)
                    if others.size:
                        await fill(op, parent, file, self._groups(batch, prepared), keep)
            finally:
                mark_tensors_modified(modified)  # A graph may have used them meanwhile.
            if self._plan.views or self._plan.needs_finish[batch.rows].any():
                arrays = await parent.offload(op, functools.partial(self._finish, batch, arrays))
            if len(arrays) < len(names):
                arrays = self._with_tied(batch.rows, arrays)
        parent.route = op.route or parent.route
        if not parent.is_complete:  # Otherwise this child was stuck, and the load ended without it.
            parent.parts.set_results(names, arrays)
        self._batches_left[batch.shard] -= 1
        if not self._batches_left[batch.shard]:
            await self._files.close(op, opened)

    def _prepare(self, batch: TensorBatch) -> _PreparedBatch:
        """Allocate or look up a batch's arrays, and make the transfers of its simple tensors."""
        plan, table, rows = self._plan, self._plan.table, batch.rows
        tied = np.array(plan.rows_tied_to(rows), np.int64)
        if table.is_new.item(rows.item(0)):
            pool = self._parent.core.gpus.pool
            with self._args.allocator.on_callers_streams():
                plan.reservations.reserve_for(rows)
                targets = self._args.allocator.allocate(pool, table, plan.slabs, rows)
            keep, modified = targets.arrays, []
        else:
            assert self._args.destinations
            targets, keep = self._look_up(rows, tied)
            modified = self._args.destinations.table.torch_tensors_among(targets.arrays)
            mark_tensors_modified(modified)  # Autograd must refuse a graph of the old values.

        sizes = table.sizes[rows]
        # Even an empty member of an archive has a checksum to verify.
        is_direct = (table.is_one_piece[rows] | (sizes == 0)) & (not batch.shard.header.members)
        is_direct |= (sizes == 0) & self._args.places.is_meta
        pieces, is_read = np.stack((table.starts[rows], targets.addresses, sizes)), sizes > 0
        is_read &= is_direct
        transfers = [
            in_file_order(device, pieces[:, is_read & (targets.devices == device)], keep)
            for device in set(targets.devices[is_read].tolist())
        ]
        names = items_at(table.names, np.concatenate((rows, tied)))
        return _PreparedBatch(names, targets, keep, modified, transfers, np.flatnonzero(~is_direct))

    def _with_tied(self, rows: Column, arrays: list[Any]) -> list[Any]:
        """Return the rows' new arrays, followed by the array of each row that is tied to one."""
        others_of = self._plan.ties.others_of
        pairs = zip(rows.tolist(), arrays, strict=True)
        return arrays + [array for row, array in pairs for _ in others_of.get(row, ())]

    def _look_up(self, rows: Column, tied: Column) -> tuple[Targets, list[Any]]:
        """Return the arrays of `into` for these rows, and what keeps their memory in place."""
        assert self._args.destinations
        refs, ref_rows = self._args.destinations.table, self._plan.ref_rows
        arrays = items_at(refs.arrays, ref_rows[np.concatenate((rows, tied))])
        targets = Targets(arrays, refs.addresses[ref_rows[rows]], self._plan.devices[rows])
        return targets, items_at(refs.keeps, ref_rows[rows])

    def _groups(self, batch: TensorBatch, prepared: _PreparedBatch) -> Iterator[ReadGroup]:
        """Yield the batch's tensors that its first transfers do not read."""
        table, rows, (arrays, addresses, _) = self._plan.table, batch.rows, prepared.targets

        def read_at(indices: Column, number: int) -> TensorRead:
            return self._read_of(rows.item(index := indices.item(number)), arrays[index])

        for run in runs_of(table.kind_numbers[rows[prepared.others]]):
            indices = prepared.others[run]
            starts = table.starts[rows[indices]]
            yield ReadGroup(starts, addresses[indices], functools.partial(read_at, indices))

    def _read_of(self, row: int, result: Any) -> TensorRead:
        """Return a row as an object. `result` is its new array, if it has one yet."""
        table = self._plan.table
        if (destinations := self._args.destinations) and (
            result is None or not table.is_new.item(row)
        ):
            return table.read(row, destinations.table.ref(self._plan.ref_rows.item(row)))
        dtype = table.kind_at(row).result_dtype
        return table.read(row, TensorRef.of(result, writable=True)._replace(dtype=dtype))

    def _finish(self, batch: TensorBatch, arrays: list[Any]) -> list[Any]:
        if self._plan.views:
            with self._args.allocator.on_callers_streams():
                return self._plan.views.results(batch.rows, arrays)
        kinds = map(self._plan.table.kind_at, batch.rows.tolist())
        pairs = paced(zip(kinds, arrays, strict=True))
        return [finish(kind, array) if needs_finish(kind) else array for kind, array in pairs]
