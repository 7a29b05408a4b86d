"""Brings the bytes of a selection into a result, or for a prefetch, only into the cache.

The selection is taken in batches of pieces, and the event loop gets a turn between two batches.
Each piece comes in the first of these ways that works:

1. The cache has it.
2. A fill in flight is reading it. The piece waits for that fill, and then starts again at 1.
3. A new fill reads its lines into the fill buffer, copies the piece out, and caches the lines.
   In a large batch, an *isolated* piece, which is whole lines with no other piece near it, skips
   the fill buffer: it is read into the result, and cached from there.
4. It is read into the result, and not cached. That is for a selection that is too large to stay in
   the cache, and for pieces that find no room in the fill buffer.
"""

import collections
import functools

import numpy as np

from gpuio._base.priority import Priority
from gpuio._core import Operation, OperationGroup
from gpuio.arrays import _coalesce
from gpuio.arrays._cache import Cache
from gpuio.arrays._cache_manager import TICK_MODULUS, CacheManager
from gpuio.arrays._coalesce import Runs
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._indexing import Pieces, PieceSource
from gpuio.device import LINE_BYTES, MAX_PIECE_BYTES, MAX_TABLE_PIECES, LineCache

PIPELINED_READS = 2
"""A fetch leaves this many reads in flight while it prepares the next batch."""
MIN_ISOLATED_PIECES = 2048
"""For fewer isolated pieces, a fill of their own would cost more than the fill buffer does."""
MAX_SHARED_WAITS = 3
"""How often a piece waits for another's fill, which may be cancelled or be evicted at once."""
PREFETCH_FILL_BYTES = 16 << 20
"""The largest fill of a prefetch. A fetch that wants any part of a fill waits for all of it."""
URGENT_SHARE_BYTES = 1 << 20
"""The largest fill of a lower class that an urgent fetch waits for, to get a small part of it."""
UNCACHED_PIECE_BYTES = 1 << 30
UNCACHED_PIECES = 1 << 15
"""A batch that bypasses the cache has this many pieces, which are planned within a millisecond."""
LOOKUP_COST_BYTES = 64
"""Looking for one piece in the cache takes as long as copying this many bytes."""


class Gather:
    """One attempt to bring a selection. A prefetch has no result, and its pieces no address."""

    def __init__(
        self,
        op: Operation,
        manager: CacheManager,
        snapshot: FileSnapshot,
        cache: Cache,
        tick: int,
        since: int,
    ) -> None:
        """`tick` is the logical time of this access, from `CacheManager.next_tick`.

        A hit on a line that was last used after the tick `since` does not make that line hot.
        """
        self._op, self._manager, self._snapshot, self._cache = op, manager, snapshot, cache
        self._tick, self._recent_ticks = tick, (tick - since) % TICK_MODULUS
        self._result = op.transfers[0] if op.transfers else None
        # A read that stalls may outlast the operation, and must keep the result's memory alive.
        self._keep = self._result and self._result.keep
        self._group = OperationGroup(op, snapshot.operations)
        self._max_fill_bytes = max(cache.fill_buffer_bytes // 4, 2 * MAX_PIECE_BYTES)
        if not self._result:
            self._max_fill_bytes = min(self._max_fill_bytes, PREFETCH_FILL_BYTES)
        self._is_too_large = self._may_fill_in_place = self._has_read_uncached = False
        self._monitor_at_start = snapshot.monitor.is_settled, snapshot.monitor.changes
        # Each entry has some pieces, the fills that they wait for, and their waits that are left.
        self._shared: collections.deque[tuple[Pieces, list[Operation], int]] = collections.deque()

    async def run(
        self, wanted: PieceSource, bypass_cache: bool = False, owns_result: bool = False
    ) -> None:
        """Bring the selection, and have the monitor check the file after any read of it."""
        self._may_fill_in_place = (
            owns_result and not wanted.is_regular and not wanted.run_bytes % LINE_BYTES
        )
        result, snapshot = self._result, self._snapshot
        async with self._group as group:
            if result and (bypass_cache or not self._cache.capacity or snapshot.base_key is None):
                batches = wanted.batches(result.address, UNCACHED_PIECE_BYTES, UNCACHED_PIECES)
                for number, pieces in enumerate(batches):
                    if number:
                        await self._op.next_turn()
                    self._start_uncached_read(pieces)
                    await group.wait(PIPELINED_READS)
            else:
                await self._bring_through_cache(wanted)
        if self._has_read_uncached and snapshot.is_cacheable:
            await snapshot.monitor.check(self._op)

    async def _bring_through_cache(self, wanted: PieceSource) -> None:
        result, count = self._result, MAX_TABLE_PIECES
        is_large = wanted.run_bytes >= LINE_BYTES and wanted.nbytes > self._cache.capacity // 2
        self._is_too_large = bool(result) and is_large
        if not self._is_too_large and not self._may_fill_in_place:
            # A batch should fit in one fill, with an eighth to spare for partial lines and gaps.
            count = min(
                count, self._max_fill_bytes * 7 // 8 // min(wanted.run_bytes, MAX_PIECE_BYTES)
            )
        batches = wanted.batches(result.address if result else 0, MAX_PIECE_BYTES, count)
        for number, pieces in enumerate(batches):
            if number:
                await self._op.next_turn()
            if not result:
                pieces[1] = 0
            await self._bring(pieces, MAX_SHARED_WAITS)
            await self._wait_for_shared(leave=PIPELINED_READS)
            if result:
                await self._group.wait(PIPELINED_READS)
        await self._wait_for_shared(leave=0)

    async def _bring(self, pieces: Pieces, waits_left: int) -> None:
        """Copy each piece from the cache, or arrange for a read to bring it.

        After a wait this looks in the cache again, because another fetch may have read the pieces.
        """
        while pieces.size:
            pieces = await self._share_fills(await self._copy_from_cache(pieces), waits_left)
            if pieces.size and not self._is_too_large:
                if self._may_fill_in_place and pieces.shape[1] >= MIN_ISOLATED_PIECES:
                    pieces = self._start_large_batch(pieces)
                else:
                    pieces = self._start_buffered_fills(pieces)
            if pieces.size and (self._is_too_large or not await self._wait_for_room()):
                if self._result:
                    self._start_uncached_read(pieces)
                return

    # 1. The cache

    async def _copy_from_cache(self, pieces: Pieces) -> Pieces:
        """Copy out the pieces that are cached, and return the others."""
        op, base_key = self._op, self._snapshot.base_key
        assert base_key is not None
        op.raise_if_stopped()
        nbytes = _coalesce.total_bytes(pieces) if self._result else 0

        def look_up(part: Pieces, lines: LineCache) -> bytes:
            return lines.fetch(base_key, part, self._tick, self._recent_ticks)

        parts = _coalesce.split_pieces(pieces, nbytes, self._cache.step_bytes)
        steps = [functools.partial(look_up, part) for part in parts]
        cost = nbytes + LOOKUP_COST_BYTES * pieces.shape[1]
        is_missing = b"".join(await self._cache.run_steps(op, steps, cost))
        if b"\0" not in is_missing:
            return pieces
        missing = pieces.compress(np.frombuffer(is_missing, np.bool_), axis=1)
        if self._result:
            nbytes -= _coalesce.total_bytes(missing)
            op.moved += nbytes
            op.core.stats.hits += pieces.shape[1] - missing.shape[1]
            op.core.stats.hit_bytes += nbytes
        return missing

    # 2. Fills in flight

    async def _share_fills(self, pieces: Pieces, waits_left: int) -> Pieces:
        """Set aside the pieces that fills in flight are reading, and return the others."""
        inflight = self._snapshot.inflight_reads[self._cache]
        if not pieces.size or not waits_left or not inflight.fills:
            return pieces
        is_shared, fills = await inflight.overlapping(self._op, pieces)
        if not fills or any(self._is_too_slow_to_share(fill, pieces) for fill in fills):
            return pieces
        self._group.promote(fills)
        self._shared.append((pieces.compress(is_shared, axis=1), fills, waits_left - 1))
        return pieces.compress(~is_shared, axis=1)

    def _is_too_slow_to_share(self, fill: Operation, pieces: Pieces) -> bool:
        """Return whether reading the pieces again beats waiting for a lower class's fill."""
        priority = self._op.priority
        max_bytes = URGENT_SHARE_BYTES if priority is Priority.URGENT else PREFETCH_FILL_BYTES
        is_long = fill.priority > priority and fill.nbytes > max_bytes
        return is_long and fill.nbytes > 2 * int(pieces[2].sum())

    async def _wait_for_shared(self, leave: int) -> None:
        """Bring the pieces that were set aside, but for the newest `leave` entries."""
        while len(self._shared) > leave:
            pieces, fills, waits_left = self._shared.popleft()
            await self._group.watch(fills)
            await self._bring(pieces, waits_left)

    # 3. New fills

    def _start_large_batch(self, pieces: Pieces) -> Pieces:
        """Start fills, in place for the isolated pieces. Return the pieces that found no room.

        Some isolated pieces go first, so that they are read while the other fills are planned. The
        rest go last, so that the fill buffer is emptied while they are read.
        """
        isolated, clustered = _coalesce.partition_by_isolation(pieces)
        if isolated.shape[1] < MIN_ISOLATED_PIECES:
            return self._start_buffered_fills(pieces)
        fill_count = max(-(-int(isolated[2].sum()) // self._max_fill_bytes), 2)
        first, *others = np.array_split(isolated, fill_count, axis=1)
        self._start_fill_in_place(first)
        rest = self._start_buffered_fills(clustered) if clustered.size else clustered
        for part in others:
            self._start_fill_in_place(part)
        return rest

    def _start_fill_in_place(self, pieces: Pieces) -> None:
        runs = pieces.copy()
        np.add.accumulate(runs[2], out=runs[2])
        transfer = self._snapshot.make_transfer(False, self._cache.device, self._keep, runs)
        self._group.start("read", [transfer], self._fill, pieces, runs, False)
        self._op.core.start_queued_slices()

    def _start_buffered_fills(self, pieces: Pieces) -> Pieces:
        """Start fills for the pieces that fit in the fill buffer. Return those that did not fit."""
        cache, rest = self._cache, [pieces[:, :0]]
        buffer = cache.fill_buffer
        # Prefetches leave half of the buffer to fetches.
        limit = cache.fill_buffer_bytes if self._result else cache.fill_buffer_bytes // 2
        for part, runs in _coalesce.group_into_fills(pieces, self._max_fill_bytes):
            nbytes = int(runs[2, -1])
            if buffer.used + nbytes > limit or not (address := buffer.allocate(nbytes)):
                rest.append(part)
                continue
            runs[1] += address
            try:
                transfer = self._snapshot.make_transfer(False, cache.device, cache, runs)
                self._group.start("read", [transfer], self._buffered_fill, part, runs)
            except BaseException:
                buffer.free(address, nbytes)
                raise
        return np.concatenate(rest, axis=1) if len(rest) > 1 else rest[0]

    async def _wait_for_room(self) -> bool:
        """Wait for one fill to end, and return whether there was one to wait for.

        A fetch waits only for a fill that it needs in any case. A prefetch waits for any.
        """
        group = self._group
        if group.children:
            await group.wait_for_oldest()
            return True
        needed = [fill for _, fills, _ in self._shared for fill in fills]
        candidates = needed if self._result else reversed(self._cache.fills)
        if fill := next((fill for fill in candidates if not fill.is_complete), None):
            await group.watch([fill])
        return fill is not None

    async def _buffered_fill(self, fill: Operation, pieces: Pieces, runs: Runs) -> None:
        cache = self._cache
        cache.fills[fill] = None
        try:
            await self._fill(fill, pieces, runs, copies_out=bool(self._result))
        finally:
            del cache.fills[fill]
            cache.fill_buffer.free(int(runs[1, 0]), int(runs[2, -1]))

    async def _fill(self, fill: Operation, pieces: Pieces, runs: Runs, copies_out: bool) -> None:
        """Read the runs, copy the pieces out of them if asked to, and cache their lines."""
        cache, snapshot, has_result = self._cache, self._snapshot, bool(self._result)
        inflight = snapshot.inflight_reads[cache]
        inflight.add(fill, runs)
        try:
            await snapshot.transfer(fill)
            fill.raise_if_stopped()
            # The cache keeps only bytes that are known to be of one settled revision.
            await snapshot.monitor.check(fill)
            is_unchanged = self._monitor_at_start == (True, snapshot.monitor.changes)
            base_key = snapshot.base_key if is_unchanged else None

            def copy_out(part: Pieces, lines: LineCache) -> None:
                lines.deliver(runs, part)

            def admit(part: Runs, lines: LineCache) -> None:
                # Staleness is checked only here, because a write's `forget` may overtake this task.
                if base_key is not None and not inflight.is_stale(fill):
                    lines.admit(base_key, part, self._manager.tick, self._recent_ticks, has_result)

            nbytes, step_bytes = int(runs[2, -1]), cache.step_bytes
            parts = _coalesce.split_pieces(pieces, nbytes, step_bytes) if copies_out else []
            steps = [functools.partial(copy_out, part) for part in parts]
            steps += [functools.partial(admit, p) for p in _coalesce.split_runs(runs, step_bytes)]
            await cache.run_steps(fill, steps, nbytes + LOOKUP_COST_BYTES * pieces.shape[1])
            if has_result:
                self._count_misses(pieces)
            else:
                fill.core.stats.prefetched_bytes += fill.nbytes
        finally:
            inflight.remove(fill)

    # 4. Reads that are not cached

    def _start_uncached_read(self, pieces: Pieces) -> None:
        self._has_read_uncached, runs = True, _coalesce.join_adjacent(pieces)
        transfer = self._snapshot.make_transfer(False, self._cache.device, self._keep, runs)
        self._group.start("read", [transfer], self._read_uncached, pieces)

    async def _read_uncached(self, read: Operation, pieces: Pieces) -> None:
        await self._snapshot.transfer(read)
        self._count_misses(pieces)

    def _count_misses(self, pieces: Pieces) -> None:
        stats, nbytes = self._op.core.stats, _coalesce.total_bytes(pieces)
        self._op.moved += nbytes
        stats.misses += pieces.shape[1]
        stats.miss_bytes += nbytes
