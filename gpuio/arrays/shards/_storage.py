"""A list of sources opens as one read-only array, which has their rows one after another.

- Shards may have any lengths, any transports, and any formats but zarr and HDF5. One that differs
  from the first in its dtype or its other axes is a `FormatError` that names it. One with no rows
  always fits.
- The opening visits every shard. At most 128 then stay open, and no more than one for every 32
  descriptors that the process may have. The others are opened when they are read, which fails if
  they have been removed. Objects in buckets all stay open, and so stay on their versions.
- Only open shards are cached. If there are more local files than that, they are read through the
  page cache alone.
- A fetch sees changes, and never mixes two versions of one shard. A shard whose shape has changed
  is a `FormatError`, and one that never stops changing is `ESTALE`.
- A worker process visits every shard again, unless it was forked and finds all its rows in the
  page cache.
- Shards have no kernel view.
"""

import contextlib
import errno
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError, ShortReadError
from gpuio._base.source import SourceLike, parse
from gpuio._core import (
    Core,
    CoroutineFunction,
    OpenKind,
    Operation,
    OperationGroup,
    close_file,
    io_ops,
)
from gpuio.arrays import _coalesce, _fetch
from gpuio.arrays._consistency import FIRST_BACKOFF_S, MAX_FETCH_ATTEMPTS
from gpuio.arrays._gather import UNCACHED_PIECE_BYTES, Gather
from gpuio.arrays._indexing import ByteSelection, Integers, Pieces
from gpuio.arrays._intervals import Intervals
from gpuio.arrays._multi_file import MultiFileStorage
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import text_to_reopen
from gpuio.arrays.shards._pieces import Mask, PieceList, ShardedPieces
from gpuio.arrays.shards._pool import ArrayShard, ShardFile, ShardPool
from gpuio.formats import TensorLayout
from gpuio.transports import INLINE_BYTES, FileSet, KnownFiles, Source, Transfer, Transport, iovec

SOURCES_CHECKED_IN_CALL = 256
"""An async context's call checks this many sources, and its opening checks the others."""
PIECES_PER_TURN = 16384
SHARDS_PER_TURN = 4
"""Sorting this many pieces, or starting on this many shards, takes about a millisecond."""
SHARDS_IN_FLIGHT = 64
UNKNOWN = -1


class Shards(MultiFileStorage):
    """Its bytes are numbered as if the shards' elements lay end to end, in C order."""

    shard_starts: Integers
    _intervals: Intervals

    def __init__(self, core: Core, sources: Sequence[SourceLike], args: OpenArgs) -> None:
        if not sources:
            raise ValueError("the list of sources is empty, so the array has no dtype or shape")
        if args.mode != "r":
            raise ValueError(f"a list of sources is read-only: it cannot have the mode {args.mode}")
        checked = len(sources) if core.is_blocking else SOURCES_CHECKED_IN_CALL
        self._shards = [ArrayShard(*core.resolve(source), args) for source in sources[:checked]]
        self._unchecked, self._cwd = list(sources[checked:]), None
        if self._unchecked:
            with contextlib.suppress(FileNotFoundError):
                self._cwd = os.getcwd()
        first = self._shards[0].source
        others = f" and {len(sources) - 1} more" * (len(sources) > 1)
        super().__init__(core, first._replace(text=first.text + others), args)
        self._pool = ShardPool(core)
        self._gpus: set[int] = set()
        self._known: KnownFiles | None = None
        self._known_by: Transport | None = None
        self._numbers: dict[ArrayShard, int] = {}
        self._targets: dict[str, int] = {}
        self._known_on = np.empty(0, np.int64)
        """For each shard that is a known file, the number of its target, and otherwise UNKNOWN."""
        self._data_offsets = np.empty(0, np.int64)
        self._window_bits = 0
        self._changes = 0
        """How often a shard has been found to differ from what was last read of it."""

    # Opening and closing

    async def open(self, op: Operation) -> None:
        try:
            await self._resolve_the_rest(op)
            self._prepare_known_files()
            await self._for_each(op, ((self._find_rows, shard, ()) for shard in self._shards))
            layout = self._join()
        except BaseException as error:
            self._on_open_failed()
            if not isinstance(error, GeneratorExit):
                await self._pool.close(op)
            raise
        self.layout = layout
        if not self.closed:
            self._register()

    async def _resolve_the_rest(self, op: Operation) -> None:
        for number, source in enumerate(self._unchecked):
            if not number % 128:
                await op.next_turn()
                op.raise_if_stopped()
            self._shards.append(ArrayShard(*self.core.resolve(parse(source, self._cwd)), self.args))
        self._unchecked.clear()

    def _prepare_known_files(self) -> None:
        count = len(self._shards)
        self._known_on = np.full(count, UNKNOWN)
        self._data_offsets = np.zeros(count, np.int64)
        for transport in dict.fromkeys(shard.transport for shard in self._shards):
            if known := transport.known_files(count):
                self._known, self._known_by = known, transport
                break
        self._numbers = {shard: number for number, shard in enumerate(self._shards)}

    async def _find_rows(self, op: Operation, shard: ArrayShard) -> None:
        try:
            async with self._pool.use(op, shard) as file:
                self._gpus.update(file.snapshot.file.backing_gpus())
                if file.snapshot.monitor.shows_every_change:  # It may become a known file.
                    self._note_shard(op, file)
                self._remember(shard, file)
        except (FormatError, IsADirectoryError) as error:
            error.add_note("Each shard must be one file of plain values, and not zarr or HDF5.")
            raise

    def _join(self) -> TensorLayout:
        """Return the layout of all the rows, or raise FormatError for a shard that does not fit."""
        layouts = [shard.layout for shard in self._shards if shard.layout]
        # The shape and the dtype of a shard with no rows are often NumPy's defaults.
        first = next((i for i, layout in enumerate(layouts) if layout.shape[:1] != (0,)), 0)
        row_shape, dtype = layouts[first].shape[1:], layouts[first].dtype
        for shard, (shape, its_dtype, *_) in zip(self._shards, layouts, strict=True):
            if not shape:
                raise FormatError(f"{shard.source.text} has no axis along which it could be joined")
            if shape[0] and (shape[1:] != row_shape or its_dtype != dtype):
                raise FormatError(
                    f"{shard.source.text} holds the shape {shape} of {its_dtype}, which does not "
                    f"fit the shape {layouts[first].shape} of {dtype} in "
                    f"{self._shards[first].source.text}: shards may differ only in their lengths"
                )
        lengths = [layout.shape[0] for layout in layouts]
        layout = TensorLayout((sum(lengths), *row_shape), dtype, 0)
        if layout.nbytes > iovec.MAX_OFFSET:
            raise FormatError(f"{self.source.text}: no array can have the shape {layout.shape}")
        self.shard_starts = np.append(0, np.cumsum(lengths)) * layout.strides[0]
        self._intervals = Intervals(self.shard_starts)
        if self._known and self.core.is_blocking and not self.closed:
            self.read_cached = self._known.reader(self.shard_starts.tobytes())
        return layout

    def how_to_reopen(self) -> tuple[list[str], OpenArgs]:
        return [text_to_reopen(shard.source) for shard in self._shards], self.args

    def follow_backing_gpus(self, op: Operation) -> None:
        for gpu in self._gpus:
            op.follow_gpu(gpu)

    def invalidate(self) -> None:
        self._begin_generation()
        self._forget_known_files()
        self._pool.invalidate()

    def _on_closing(self) -> None:
        self.read_cached = None
        super()._on_closing()

    async def _release(self, op: Operation, abandon: bool, failure: BaseException | None) -> None:
        self._forget_known_files()
        await self._pool.close(op)
        if failure:
            raise failure

    def _note_shard(self, op: Operation, file: ShardFile) -> None:
        snapshot, monitor = file.snapshot, file.snapshot.monitor
        is_sure = monitor.shows_every_change and self.core.clock() >= monitor.settles_at
        stamp = monitor.revision[:4] if is_sure else None
        self.note_file(op, snapshot.transport, snapshot.source, snapshot.file_key, stamp)

    # Known files

    def _remember(self, shard: ArrayShard, file: ShardFile) -> None:
        """Let later fetches read a shard without opening it, for as long as it stays as it is."""
        number, snapshot = self._numbers[shard], file.snapshot
        self._changes += shard.revision not in (None, snapshot.monitor.revision)
        shard.revision = snapshot.monitor.revision
        if not self._known or shard.transport is not self._known_by:
            return
        self._known_on[number] = UNKNOWN
        if file.add_to(self._known, number):
            target = snapshot.file.target.name
            self._known_on[number] = self._targets.setdefault(target, len(self._targets))
            self._data_offsets[number] = snapshot.layout.offset
            end = snapshot.layout.offset + snapshot.layout.nbytes
            self._window_bits = max(self._window_bits, end.bit_length())

    def _forget_known_files(self) -> None:
        if self._known:
            for number in np.flatnonzero(self._known_on != UNKNOWN).tolist():
                self._known.forget(number)
            self._known_on[:] = UNKNOWN

    # Fetches

    async def fetch(
        self, op: Operation, wanted: ByteSelection, use_cache: bool, owns_result: bool
    ) -> None:
        assert self.layout
        (result,), op.started_at = op.transfers, self.core.clock()
        cache = self._manager.cache(result.device)
        for _ in range(MAX_FETCH_ATTEMPTS):
            changes, op.moved, count = self._changes, 0, 0
            for pieces in wanted.batches(result.address, UNCACHED_PIECE_BYTES, PIECES_PER_TURN):
                is_long = pieces.shape[1] > PIECES_PER_TURN // 2
                if is_long:
                    await op.next_turn()
                sharded = ShardedPieces.of(pieces, self._intervals)
                if is_long:
                    await op.next_turn()
                await self._read_batch(op, sharded, use_cache)
                op.moved += _coalesce.total_bytes(pieces)
                count += 1
            # One batch has one version of each shard, but two batches might have two.
            if count == 1 or changes == self._changes:
                return await _fetch.to_host_byte_order(op, self.layout.dtype, cache)
        raise OSError(errno.ESTALE, "Another writer kept changing the shards while they were read")

    async def _read_batch(self, op: Operation, pieces: ShardedPieces, use_cache: bool) -> None:
        is_left = np.ones(len(pieces.shards), np.bool_)
        # The cache drops a shard that is closed, so it is of no use for more than stay open.
        if not use_cache or len(self._shards) > self._pool.max_idle:
            await self._read_sets(op, pieces, is_left)
        if left := np.flatnonzero(is_left).tolist():
            if use_cache:
                await self._manager.cache(op.transfers[0].device).open(op)
            shards, read, numbers = self._shards, self._read_shard, pieces.shards
            await self._for_each(
                op, ((read, shards[numbers[i]], (pieces.of_shard(i), use_cache)) for i in left)
            )
            await op.next_turn()

    async def _read_sets(self, op: Operation, pieces: ShardedPieces, is_left: Mask) -> None:
        """Read the known files, in one set for each target. Clear `is_left` where that works."""
        if len(pieces.shards).bit_length() + self._window_bits > 62:
            return
        known_on = self._known_on[pieces.shards]
        async with OperationGroup(op) as group:
            for target in self._targets.values():
                if (is_member := known_on == target).any():
                    members = pieces.subset(is_member)
                    group.start("fetch", op.transfers, self._read_set, members, is_member, is_left)

    async def _read_set(
        self, op: Operation, members: ShardedPieces, is_member: Mask, is_left: Mask
    ) -> None:
        assert self._known
        assert self._known_by
        (result,), (pieces, shards, bounds), bits = op.transfers, members, self._window_bits
        origins = (np.arange(len(shards)) << bits) + self._data_offsets[shards]
        runs = pieces.copy()
        runs[0] += origins.repeat(bounds[1:] - bounds[:-1])
        runs = _coalesce.join_adjacent(runs)
        transfer = Transfer(False, result.device, result.keep, runs.item(2, -1), table=runs)
        sizes = np.add.reduceat(pieces[2], bounds[:-1]).tobytes()
        files, are_unchanged = self._known.open_set(shards.tolist(), sizes, bits)
        group, source = OperationGroup(op), self._shards[shards[0]].source
        try:
            async with group:
                read = group.start("read", [transfer], _transfer, self._known_by, files, source)
            op.route, is_read = read.route, np.frombuffer(files.finished(), np.bool_)
        finally:
            await close_file(op, files, list(group.children))
        is_unchanged = np.frombuffer(await op.wait_for(are_unchanged()), np.bool_)
        is_left[is_member] = ~(is_read & is_unchanged)
        op.core.stats.misses += pieces.shape[1]
        op.core.stats.miss_bytes += read.moved

    async def _read_shard(
        self, op: Operation, shard: ArrayShard, pieces: Pieces, use_cache: bool
    ) -> None:
        """Read one shard's pieces, again and again until they are all of one version of it."""
        manager = self._manager
        cache = manager.cache(op.transfers[0].device)
        async with self._pool.use(op, shard) as file:
            for attempt in range(MAX_FETCH_ATTEMPTS):
                generation = file.generation
                try:
                    snapshot = await file.settled_snapshot(op)
                    if before := file.generation:
                        self._note_shard(op, file)
                        tick = manager.next_tick()
                        gather = Gather(op, manager, snapshot, cache, tick, tick)
                        await gather.run(PieceList(pieces, snapshot.layout), not use_cache)
                        if before.changes == snapshot.monitor.changes:
                            return self._remember(shard, file)
                except (FormatError, ShortReadError):
                    # A writer such as `np.save` first empties the file, which is soon whole again.
                    await file.snapshot.monitor.check(op)
                    is_last = attempt == MAX_FETCH_ATTEMPTS - 1
                    if is_last or (generation and generation == file.generation):
                        raise
                await op.sleep_until(op.core.clock() + FIRST_BACKOFF_S * 2**attempt / 2)
        raise OSError(errno.ESTALE, "Another writer kept changing the shard while it was read")

    async def prefetch(self, op: Operation, device: int, rows: range) -> None:
        assert self.layout
        op.has_buffer, row_bytes = False, self.layout.strides[0]
        self._manager.prefetches.add(op)
        try:
            await io_ops.follow_streams(op)
            await (cache := self._manager.cache(device)).open(op)
            if not rows or not row_bytes:
                return
            rows, firsts = (
                rows[: max(cache.capacity // row_bytes, 1)],
                self.shard_starts // row_bytes,
            )
            first, last = (firsts.searchsorted([rows[0], rows[-1]], "right") - 1).tolist()
            calls = []
            for number in range(first, last + 1)[: self._pool.max_idle]:
                start, end = firsts[number : number + 2].tolist()
                within = range(max(rows.start, start) - start, min(rows.stop, end) - start)
                calls.append((self._prefetch_shard, self._shards[number], (device, within)))
            await self._for_each(op, calls)
        finally:
            self._manager.prefetches.discard(op)

    async def _prefetch_shard(
        self, op: Operation, shard: ArrayShard, device: int, rows: range
    ) -> None:
        async with self._pool.use(op, shard) as file:
            await file.prefetch(op, device, rows)

    async def _for_each(
        self, op: Operation, calls: Iterable[tuple[CoroutineFunction, ArrayShard, tuple[Any, ...]]]
    ) -> None:
        """Run `function(child, shard, *args)` for each call, in children that name their shards."""
        try:
            async with OperationGroup(op) as group:
                for number, (function, shard, args) in enumerate(calls, 1):
                    name = shard.source.text
                    group.start(op.verb, op.transfers, function, shard, *args, source=name)
                    if not number % SHARDS_PER_TURN:
                        await op.next_turn()
                    await group.wait(SHARDS_IN_FLIGHT)
        except OSError as error:
            op.source = error.filename or op.source  # The application's error gets this name.
            raise


async def _transfer(op: Operation, transport: Transport, files: FileSet, source: Source) -> None:
    kind: OpenKind = "small" if op.nbytes <= INLINE_BYTES else "large"
    permit = await io_ops.acquire_permit(op, files.target.name, kind)
    try:
        await io_ops.transfer(op, transport, files, source, partial=True)
    finally:
        permit.release(op.core.clock())
