"""The coroutines of a fetch and a prefetch.

A fetch has one transfer, which is its result. `_consistency` chooses the snapshot to read, and
`_gather` brings the bytes. A key that is one array of row numbers on the GPU takes a shortcut: one
kernel copies the rows out of the cache, and only a miss brings the key to the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.priority import Priority
from gpuio._core import Operation, Stats, io_ops
from gpuio._runtime.signals import DeferSignals
from gpuio.arrays import _coalesce
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._cache import Cache
from gpuio.arrays._consistency import read_one_version
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._gather import Gather
from gpuio.arrays._indexing import ByteSelection
from gpuio.device import (
    MAX_PIECE_BYTES,
    LineCache,
    current_sync_points,
    mark_modified,
    memory_of,
    wait_for_sync_points,
)


class GpuRows:
    """A key that is one array of row numbers, on the result's GPU."""

    is_scalar = False

    def __init__(
        self,
        address: int,
        id_bytes: int,
        length: int,
        device: int,
        stream: int | None,
        shape: tuple[int, ...],
        select_on_host: Callable[[], ByteSelection],
    ) -> None:
        self.address, self.id_bytes, self.length = address, id_bytes, length
        self.device, self.stream = device, stream
        self.shape = shape
        """The shape of the result."""
        self.select_on_host = select_on_host
        """This copies the key to the host, and so blocks."""
        self.tick: int | None = None
        self.has_missed = False

    def copy_from_cache(
        self,
        lines: LineCache,
        snapshot: FileSnapshot,
        address: int,
        check: Callable[[], bool] | None = None,
    ) -> bool:
        """Copy the rows to an address. Return whether the cache had them all, and `check` passed.

        After one miss, the cache is not asked again.
        """
        base_key, ids = snapshot.base_key, (self.address, self.id_bytes, self.length)
        row_count, row_bytes = snapshot.layout.shape[0], snapshot.row_bytes
        assert self.tick is not None
        self.has_missed = (
            self.has_missed
            or base_key is None
            or not lines.fetch_rows(base_key, *ids, row_count, row_bytes, address, self.tick, check)
        )
        return not self.has_missed


class Access(NamedTuple):
    """A fetch through the cache. `Gather` explains the two ticks."""

    wanted: ByteSelection | GpuRows
    tick: int
    since: int


def note_access(file: ArrayFile, device: int, wanted: ByteSelection | GpuRows) -> Access:
    """Give a fetch its ticks, and prefetch what is likely to follow it."""
    manager = file.cache_manager
    if isinstance(wanted, GpuRows):
        wanted.tick = manager.next_tick() if wanted.tick is None else wanted.tick
        return Access(wanted, wanted.tick, wanted.tick)
    tick = manager.next_tick()
    return Access(wanted, tick, _read_ahead(file, manager.cache(device), wanted, tick))


async def fetch(op: Operation, file: ArrayFile, access: Access, owns_result: bool) -> None:
    """Fill the result through the cache.

    `owns_result` is false for the application's `out`, from which the cache must copy nothing.
    """
    manager, (result,), (wanted, tick, since) = file.cache_manager, op.transfers, access
    cache = manager.cache(result.device)

    async def read(snapshot: FileSnapshot, bypass_cache: bool) -> ByteSelection | None:
        nonlocal wanted
        op.started_at = op.core.clock()
        await cache.open(op)
        op.raise_if_stopped()
        if isinstance(rows := wanted, GpuRows):
            rows.has_missed |= bypass_cache

            def copy_or_select(lines: LineCache) -> ByteSelection | GpuRows:
                is_hit = rows.copy_from_cache(lines, snapshot, result.address)
                return rows if is_hit else rows.select_on_host()

            wanted = await cache.run(op, copy_or_select, op.nbytes)
        if isinstance(wanted, GpuRows):
            op.moved = op.nbytes
            _count_hits(op.core.stats, wanted, op.nbytes)
            return None
        gather = Gather(op, manager, snapshot, cache, tick, since)
        await gather.run(wanted, bypass_cache, owns_result)
        return wanted

    await to_host_byte_order(op, (await read_one_version(op, file, read)).layout.dtype, cache)


async def fetch_uncached(op: Operation, file: ArrayFile, wanted: ByteSelection) -> None:
    """Read straight into the result."""

    async def read(snapshot: FileSnapshot, _: bool) -> ByteSelection:
        op.started_at = op.core.clock()
        await Gather(op, file.cache_manager, snapshot, cache, 0, 0).run(wanted, bypass_cache=True)
        return wanted

    cache = file.cache_manager.cache(op.transfers[0].device)
    await to_host_byte_order(op, (await read_one_version(op, file, read)).layout.dtype, cache)


async def prefetch(
    op: Operation, file: ArrayFile, device: int, wanted: ByteSelection | range
) -> None:
    """Read a selection into a device's cache, or as many of a range of rows as fit."""
    manager = file.cache_manager
    op.has_buffer = False
    manager.prefetches.add(op)
    try:
        await io_ops.follow_streams(op)
        snapshot, cache = await file.settled_snapshot(op), manager.cache(device)
        op.started_at = op.core.clock()
        await cache.open(op)
        if isinstance(wanted, range):
            wanted = _coalesce.rows_that_fit(snapshot.layout, wanted, cache.capacity)
        can_cache = cache.capacity and snapshot.base_key is not None and snapshot.monitor.is_settled
        if wanted.nbytes and can_cache:
            await Gather(op, manager, snapshot, cache, manager.tick, manager.tick).run(wanted)
    finally:
        manager.prefetches.discard(op)


def try_fetch_rows_inline(file: ArrayFile, rows: GpuRows, result: Any) -> bool:
    """Fill the result on the caller's own thread, if the cache is idle and has all the rows.

    The kernel takes less time than an operation would need to reach the cache's thread and the
    loop's. The file is checked while the kernel runs, which hides the time of that system call.
    """
    core = file.core
    address, nbytes, _, _, stream, _ = memory_of(result, True)
    wait_for_sync_points(current_sync_points(rows.device, rows.stream))
    if stream is not None:
        wait_for_sync_points([(rows.device, stream, False)])
    for gpu in file.snapshot.file.backing_gpus():
        wait_for_sync_points(current_sync_points(gpu, None))
    with DeferSignals():
        with core.lock:
            snapshot, cache = file.snapshot, file.cache_manager.cache(rows.device)
            is_ready = cache.is_open and not core.is_closing and cache.is_idle
            if not is_ready or swap_width(snapshot.layout.dtype):
                return False
            check = file.lock_free_check()
            # `is_current` may post an invalidation, after which the cache is no longer idle.
            if not check and not (file.is_current() and cache.is_idle):
                return False
            rows.tick = file.cache_manager.next_tick()
        if not cache.run_now(lambda lines: rows.copy_from_cache(lines, snapshot, address, check)):
            return False
        mark_modified(result)
        with core.lock:
            _count_hits(core.stats, rows, nbytes)
    return True


def swap_width(dtype: np.dtype[Any]) -> int:
    """Return the size of the numbers whose bytes a fetch must reverse, or 0 if it need not.

    Records keep their byte order.
    """
    if dtype.isnative or dtype.names:
        return 0
    return {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)


async def to_host_byte_order(op: Operation, stored: np.dtype[Any], cache: Cache) -> None:
    if width := swap_width(stored):
        await cache.open(op)
        op.raise_if_stopped()
        await cache.swap_bytes(op, op.transfers[0].address, op.nbytes, width)


def _count_hits(stats: Stats, rows: GpuRows, nbytes: int) -> None:
    stats.hits += rows.length * -(-nbytes // rows.length // MAX_PIECE_BYTES)
    stats.hit_bytes += nbytes


def _read_ahead(file: ArrayFile, cache: Cache, wanted: ByteSelection, tick: int) -> int:
    """Note an access, and prefetch what is likely to follow it. Return `Advice.since`.

    A failure of the prefetch is dropped. A fetch that needs those bytes reads them, and raises.
    """
    # Lines on probation are sure of a quarter of the cache, and those just read take half of that.
    budget_bytes = min(cache.capacity // 8, cache.fill_buffer_bytes // 2)
    since, ahead = file.readahead.note_access(wanted, tick, budget_bytes, cache.capacity // 3)
    if ahead:
        op = file.new_operation("prefetch", priority=Priority.BACKGROUND)
        file.snapshot.follow_backing_gpus(op)
        file.core.start(op, prefetch(op, file, cache.device, ahead))
    return since
