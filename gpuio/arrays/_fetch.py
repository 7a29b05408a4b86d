"""How the bytes of a selection reach a result, or just the cache.

Batch by batch: the cache gives what it has. Pieces that another read is bringing wait for that, and
then ask again. The rest are a *load*, which reads their lines into the cache's landing, copies the
pieces out, and has the lines kept. Of many, those that are whole lines and have no neighbour skip
the landing: they are read into the result, and kept from there. What could not stay in the cache
anyway is only read into the result, and so is a load for which there is no room.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuio._base.priority import Priority
from gpuio._core import Operation, OperationGroup, Stats, io_ops
from gpuio._runtime.signals import DeferSignals
from gpuio.arrays import _coalesce
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._cache import Cache
from gpuio.arrays._cache_manager import TICKS, CacheManager
from gpuio.arrays._coalesce import Runs
from gpuio.arrays._consistency import read_one_version
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._indexing import Pieces, Selection
from gpuio.device import _buffers
from gpuio.device._gpu import LINE_BYTES, MAX_PIECES, PIECE_BYTES, Lines
from gpuio.device._streams import current_sync_points, wait_for

READS_AHEAD = 2
"""Of one fetch, while it prepares the next."""
MANY_PIECES = 2048
"""With fewer, a second load would cost more than the landing does."""
MOST_SHARINGS = 3
"""How often a piece waits for the read of another, which may be cancelled or be evicted at once."""
PREFETCH_BYTES = 16 << 20
"""In one load, which a fetch that wants any of it has to wait for."""
URGENT_SHARE_BYTES = 1 << 20
"""The longest load of a lower class that an urgent fetch waits for, to get a small part of it."""
DIRECT_PIECE_BYTES = 1 << 30
PROBE_COST = 64  # looking for a piece takes as long as copying so many bytes


@dataclasses.dataclass
class Rows:
    """A key that is one array of row numbers, on the result's GPU."""

    address: int
    id_bytes: int
    length: int
    device: int
    stream: int | None
    shape: tuple[int, ...]
    """Of the result."""
    select: Callable[[], Selection]
    """By way of the host. It blocks."""
    tick: int | None = None
    has_missed: bool = False
    is_scalar = False

    def fetch(
        self,
        lines: Lines,
        version: FileSnapshot,
        address: int,
        check: Callable[[], bool] | None = None,
    ) -> bool:
        """Whether the cache had them all, and `check` passed. It is asked only once."""
        tensor, base, ids = version.tensor, version.base, (self.address, self.id_bytes, self.length)
        assert self.tick is not None
        self.has_missed = (
            self.has_missed
            or base is None
            or not lines.fetch_rows(
                base, *ids, tensor.shape[0], version.row_bytes, address, self.tick, check
            )
        )
        return not self.has_missed


async def fetch(
    op: Operation,
    backing: ArrayFile,
    wanted: Selection | Rows,
    finish: Callable[[], Any],
    is_ours: bool,
) -> Any:
    """Fill the operation's one transfer. Unless that is ours, the cache takes nothing from it."""
    if not op.transfers:
        return finish()
    shelf, (result,) = backing.shelf, op.transfers
    cache = shelf.cache(result.device)
    if isinstance(wanted, Rows):
        since = tick = wanted.tick = shelf.tick() if wanted.tick is None else wanted.tick
    else:
        since = _read_ahead(backing, cache, wanted, tick := shelf.tick())
    await io_ops.follow_streams(op)

    async def read(version: FileSnapshot, directly: bool) -> Selection | None:
        nonlocal wanted
        op.started_at = op.core.clock()
        await cache.open(op)
        op.raise_if_stopped()
        if isinstance(rows := wanted, Rows):
            rows.has_missed |= directly

            def on_the_gpu(lines: Lines) -> Selection | Rows:
                return rows if rows.fetch(lines, version, result.address) else rows.select()

            wanted = await cache.do(op, on_the_gpu, op.nbytes)
        if isinstance(wanted, Rows):
            op.moved = op.nbytes
            _count_rows(op.core.stats, wanted, op.nbytes)
            return None
        await _Gathering(op, shelf, version, cache, tick, since).run(wanted, directly, is_ours)
        return wanted

    await _make_native(op, await read_one_version(op, backing, read), cache)
    return finish()


async def fetch_directly(
    op: Operation, backing: ArrayFile, wanted: Selection, finish: Callable[[], Any]
) -> Any:
    async def read(version: FileSnapshot, _: bool) -> Selection:
        op.started_at = op.core.clock()
        await _Gathering(op, backing.shelf, version, cache, 0, 0).run(wanted, directly=True)
        return wanted

    if op.transfers:
        await io_ops.follow_streams(op)
        cache = backing.shelf.cache(op.transfers[0].device)
        await _make_native(op, await read_one_version(op, backing, read), cache)
    return finish()


async def _make_native(op: Operation, version: FileSnapshot, cache: Cache) -> None:
    if width := swap_width(version.tensor.dtype):
        await cache.open(op)
        op.raise_if_stopped()
        await cache.swap(op, op.transfers[0].address, op.nbytes, width)


async def prefetch(
    op: Operation, backing: ArrayFile, device: int, wanted: Selection | range
) -> None:
    """A range is of rows. Of more than the cache holds, it takes the first."""
    shelf = backing.shelf
    op.has_buffer = False
    shelf.prefetches.add(op)
    try:
        await io_ops.follow_streams(op)
        version, cache = await backing.settled(op), shelf.cache(device)
        op.started_at = op.core.clock()
        await cache.open(op)
        if isinstance(wanted, range):
            wanted = _coalesce.first_rows(version.tensor, wanted, cache.capacity)
        can_cache = cache.capacity and version.base is not None and version.monitor.is_settled
        if wanted.nbytes and can_cache:
            await _Gathering(op, shelf, version, cache, shelf.now, shelf.now).run(wanted)
    finally:
        shelf.prefetches.discard(op)


def rows_at_once(backing: ArrayFile, rows: Rows, result: Any) -> bool:
    """On the caller's own thread, if the cache is idle and has them all.

    The kernel is quicker than a request's trips to the cache's thread and to the loop's. The file
    is checked while the kernel runs, which hides the time of that system call.
    """
    core = backing.core
    address, nbytes, _, _, stream, _ = _buffers.whole(result, True)
    wait_for(current_sync_points(rows.device, rows.stream))
    if stream is not None:
        wait_for([(rows.device, stream, False)])
    for gpu in backing.version.file.backing_gpus():
        wait_for(current_sync_points(gpu, None))
    with DeferSignals():
        with core.lock:
            version, cache = backing.version, backing.shelf.cache(rows.device)
            is_ready = cache.is_open and not core.is_closing and cache.is_idle
            if not is_ready or swap_width(version.tensor.dtype):
                return False
            check = backing.lock_free_check()
            if not check and not (backing.is_current() and cache.is_idle):
                return False
            rows.tick = backing.shelf.tick()
        if not cache.do_now(lambda lines: rows.fetch(lines, version, address, check)):
            return False
        _buffers.mark_modified(result)
        with core.lock:
            _count_rows(core.stats, rows, nbytes)
    return True


def _count_rows(stats: Stats, rows: Rows, nbytes: int) -> None:
    stats.hits += rows.length * -(-nbytes // rows.length // PIECE_BYTES)
    stats.hit_bytes += nbytes


def swap_width(dtype: np.dtype[Any]) -> int:
    """Of the numbers to turn round so that they are the host's; or 0. Records stay as they are."""
    if dtype.isnative or dtype.names:
        return 0
    return {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)


def _read_ahead(backing: ArrayFile, cache: Cache, wanted: Selection, tick: int) -> int:
    """Nobody hears of a failure: a fetch that needs those bytes will try again, and tell."""
    # Lines on probation are sure of a quarter of the cache, and those just read take half of that.
    budget_bytes = min(cache.capacity // 8, cache.landing_bytes // 2)
    since, ahead = backing.readahead.note(wanted, tick, budget_bytes, cache.capacity // 3)
    if ahead:
        core = backing.core
        op = Operation(core, "prefetch", backing.source.text, Priority.BACKGROUND)
        op.inflight = backing.operations
        backing.version.follow_its_gpus(op)
        core.start(op, prefetch(op, backing, cache.device, ahead))
    return since


class _Gathering:
    """For a prefetch there is no result, and pieces have no address."""

    def __init__(
        self,
        op: Operation,
        shelf: CacheManager,
        version: FileSnapshot,
        cache: Cache,
        tick: int,
        since: int,
    ) -> None:
        self._op, self._shelf, self._version, self._cache = op, shelf, version, cache
        self._tick, self._recent = tick, (tick - since) % TICKS
        self._result = op.transfers[0] if op.transfers else None
        self._keep = self._result and self._result.keep  # for reads that outlast the operation
        self._crew = OperationGroup(op, version.transfers)
        self._load_bytes = max(cache.landing_bytes // 4, 2 * PIECE_BYTES)
        if not self._result:
            self._load_bytes = min(self._load_bytes, PREFETCH_BYTES)
        self._is_bulk = self._may_skip_landing = self._has_read_directly = False
        self._generation = version.monitor.is_settled, version.monitor.changes
        self._shared: collections.deque[tuple[Pieces, list[Operation], int]] = collections.deque()

    async def run(self, wanted: Selection, directly: bool = False, is_ours: bool = False) -> None:
        await self._gather(wanted, directly, is_ours)
        if self._has_read_directly and self._version.is_cacheable:
            await self._version.monitor.check(self._op)

    async def _gather(self, wanted: Selection, directly: bool, is_ours: bool) -> None:
        result, cache = self._result, self._cache
        self._may_skip_landing = (
            is_ours and not wanted.is_regular and not wanted.run_bytes % LINE_BYTES
        )
        async with self._crew as crew:
            if result and (directly or not cache.capacity or self._version.base is None):
                for pieces in wanted.batches(result.address, DIRECT_PIECE_BYTES, MAX_PIECES):
                    self._read_directly(pieces)
                    await crew.wait(READS_AHEAD)
                return

            count = MAX_PIECES
            is_large = wanted.run_bytes >= LINE_BYTES and wanted.nbytes > cache.capacity // 2
            self._is_bulk = bool(result) and is_large
            if not self._is_bulk and not self._may_skip_landing:  # with room for edges and gaps
                count = min(count, self._load_bytes * 7 // 8 // min(wanted.run_bytes, PIECE_BYTES))
            for pieces in wanted.batches(result.address if result else 0, PIECE_BYTES, count):
                if not result:
                    pieces[1] = 0
                await self._serve(pieces, MOST_SHARINGS)
                await self._take_shared(leave=READS_AHEAD)
                if result:
                    await crew.wait(READS_AHEAD)
            await self._take_shared(leave=0)

    async def _serve(self, pieces: Pieces, sharings: int) -> None:
        """After any wait it looks afresh, since others may have asked for the same meanwhile."""
        while pieces.size:
            pieces = self._share(await self._from_cache(pieces), sharings)
            if pieces.size and not self._is_bulk:
                are_many = self._may_skip_landing and pieces.shape[1] >= MANY_PIECES
                pieces = (self._load_many if are_many else self._load_what_fits)(pieces)
            if pieces.size and (self._is_bulk or not await self._wait_for_room()):
                if self._result:
                    self._read_directly(pieces)
                return

    def _share(self, pieces: Pieces, sharings: int) -> Pieces:
        """Gives those that no load is bringing."""
        flights = self._version.flights[self._cache]
        if not pieces.size or not sharings or not flights.loads:
            return pieces
        shared, loads = flights.bringing(pieces)
        if not loads or any(self._would_hold_up(load, pieces) for load in loads):
            return pieces
        self._crew.promote(loads)
        self._shared.append((pieces.compress(shared, axis=1), loads, sharings - 1))
        return pieces.compress(~shared, axis=1)

    def _would_hold_up(self, load: Operation, pieces: Pieces) -> bool:
        """Whether reading these pieces again is quicker than waiting for a lower class's load."""
        priority = self._op.priority
        most_bytes = URGENT_SHARE_BYTES if priority is Priority.URGENT else PREFETCH_BYTES
        is_long = load.priority > priority and load.nbytes > most_bytes
        return is_long and load.nbytes > 2 * int(pieces[2].sum())

    async def _take_shared(self, leave: int) -> None:
        while len(self._shared) > leave:
            pieces, loads, sharings = self._shared.popleft()
            await self._crew.watch(loads)
            await self._serve(pieces, sharings)

    async def _from_cache(self, pieces: Pieces) -> Pieces:
        """Gives those that are missing."""
        op, base = self._op, self._version.base
        assert base is not None
        op.raise_if_stopped()
        nbytes = _coalesce.bytes_in(pieces) if self._result else 0

        def look_up(group: Pieces, lines: Lines) -> bytes:
            return lines.fetch(base, group, self._tick, self._recent)

        groups = _coalesce.pieces_in_steps(pieces, nbytes, self._cache.step_bytes)
        steps = [functools.partial(look_up, group) for group in groups]
        cost = nbytes + PROBE_COST * pieces.shape[1]
        flags = b"".join(await self._cache.do_in_steps(op, steps, cost))
        if b"\0" not in flags:
            return pieces
        missing = pieces.compress(np.frombuffer(flags, np.bool_), axis=1)
        if self._result:
            nbytes -= _coalesce.bytes_in(missing)
            op.moved += nbytes
            op.core.stats.hits += pieces.shape[1] - missing.shape[1]
            op.core.stats.hit_bytes += nbytes
        return missing

    def _load_many(self, pieces: Pieces) -> Pieces:
        """Gives the rest. Lone pieces go first, to be read while the others are planned; and last,
        so that the landing is emptied meanwhile."""
        alone, near = _coalesce.set_apart(pieces)
        if alone.shape[1] < MANY_PIECES:
            return self._load_what_fits(pieces)
        parts = max(-(-int(alone[2].sum()) // self._load_bytes), 2)
        first, *others = np.array_split(alone, parts, axis=1)
        self._load_in_place(first)
        rest = self._load_what_fits(near) if near.size else near
        for group in others:
            self._load_in_place(group)
        return rest

    def _load_in_place(self, pieces: Pieces) -> None:
        runs = pieces.copy()
        np.add.accumulate(runs[2], out=runs[2])
        transfer = self._version.transfer(False, self._cache.device, self._keep, runs)
        self._crew.start("read", [transfer], self._load, pieces, runs, False)
        self._op.core.start_queued_slices()

    def _load_what_fits(self, pieces: Pieces) -> Pieces:
        """Gives the rest."""
        cache, rest = self._cache, [pieces[:, :0]]
        most_used = cache.landing_bytes if self._result else cache.landing_bytes // 2
        for group, runs in _coalesce.in_loads(pieces, self._load_bytes):
            nbytes = int(runs[2, -1])
            if cache.landing.used + nbytes > most_used or not (at := cache.landing.take(nbytes)):
                rest.append(group)
                continue
            runs[1] += at
            try:
                transfer = self._version.transfer(False, cache.device, cache, runs)
                self._crew.start("read", [transfer], self._load_by_landing, group, runs)
            except BaseException:
                cache.landing.give(at, nbytes)
                raise
        return np.concatenate(rest, axis=1) if len(rest) > 1 else rest[0]

    async def _wait_for_room(self) -> bool:
        """Whether it did. A fetch waits only for loads that it needs in any case."""
        crew = self._crew
        if crew.children:
            await crew.wait_for_oldest()
            return True
        needed = [load for _, loads, _ in self._shared for load in loads]
        candidates = needed if self._result else reversed(self._cache.loads)
        if load := next((load for load in candidates if not load.is_complete), None):
            await crew.watch([load])
        return load is not None

    async def _load_by_landing(self, load: Operation, pieces: Pieces, runs: Runs) -> None:
        cache = self._cache
        cache.loads[load] = None
        try:
            await self._load(load, pieces, runs, delivers=bool(self._result))
        finally:
            del cache.loads[load]
            cache.landing.give(int(runs[1, 0]), int(runs[2, -1]))

    async def _load(self, load: Operation, pieces: Pieces, runs: Runs, delivers: bool) -> None:
        cache, version, has_result = self._cache, self._version, bool(self._result)
        flights = version.flights[cache]
        flights.add(load, runs)
        try:
            await version.move(load)
            load.raise_if_stopped()
            # The cache keeps only bytes that are known to be of one settled revision.
            await version.monitor.check(load)
            base = version.base if self._generation == (True, version.monitor.changes) else None

            def deliver(group: Pieces, lines: Lines) -> None:
                lines.deliver(runs, group)

            def admit(part: Runs, lines: Lines) -> None:
                # This is asked only now, since a write's `forget` may have overtaken this task.
                if base is not None and not flights.is_spoiled(load):
                    lines.admit(base, part, self._shelf.now, self._recent, has_result)

            nbytes, step_bytes = int(runs[2, -1]), cache.step_bytes
            groups = _coalesce.pieces_in_steps(pieces, nbytes, step_bytes) if delivers else []
            steps = [functools.partial(deliver, group) for group in groups]
            steps += [
                functools.partial(admit, p) for p in _coalesce.runs_in_steps(runs, step_bytes)
            ]
            await cache.do_in_steps(load, steps, nbytes + PROBE_COST * pieces.shape[1])
            if has_result:
                self._count_misses(pieces)
            else:
                load.core.stats.prefetched_bytes += load.nbytes
        finally:
            flights.remove(load)

    def _read_directly(self, pieces: Pieces) -> None:
        async def steps(read: Operation) -> None:
            await self._version.move(read)
            self._count_misses(pieces)

        self._has_read_directly, runs = True, _coalesce.joined(pieces)
        transfer = self._version.transfer(False, self._cache.device, self._keep, runs)
        self._crew.start("read", [transfer], steps)

    def _count_misses(self, pieces: Pieces) -> None:
        stats, nbytes = self._op.core.stats, _coalesce.bytes_in(pieces)
        self._op.moved += nbytes
        stats.misses += pieces.shape[1]
        stats.miss_bytes += nbytes
