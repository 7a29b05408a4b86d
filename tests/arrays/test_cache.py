"""What the cache reads, what it keeps, and how much memory it takes."""

import asyncio
import errno
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuio
from gpuio.arrays import _file_snapshot, _gather
from gpuio.arrays._range_allocator import RangeAllocator
from tests import gpu
from tests.support import GiB, KiB, MiB, run_python, same


def some_rows(count, among, seed=0):
    return np.random.default_rng(seed).choice(among, count, replace=False)


async def test_a_row_is_read_once(side, disk):
    ids = some_rows(100, len(disk.rows) // 8) * 8
    async with side.context(cache_bytes="1MiB") as ctx, disk.open(ctx) as data:
        for key in (ids, side.put(ids), ids[::-1]):
            await data.fetch(key)
        assert disk.bytes_read() == 100 * 512
        counts = ctx.stats()["cache"]
        assert (counts["misses"], counts["miss_bytes"]) == (100, 100 * 512)
        assert (counts["hits"], counts["hit_bytes"]) == (200, 200 * 512)


async def test_near_rows_share_a_read_and_far_ones_bring_only_their_lines(disk, monkeypatch):
    tables = []
    transfer = _file_snapshot.FileSnapshot.make_transfer
    monkeypatch.setattr(
        _file_snapshot.FileSnapshot,
        "make_transfer",
        lambda *arguments: tables.append(arguments[-1].copy()) or transfer(*arguments),
    )
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx) as data:
        await data.fetch(([9000, 13, 10, 11, 10, 500], slice(100, 108)))
    (runs,) = tables
    assert (runs[0] // 512).tolist() == [10, 500, 9000]
    assert (runs[2] // 512).tolist() == [4, 5, 6]


async def test_concurrent_misses_make_one_read(side, disk):
    async with side.context(cache_bytes="1MiB") as ctx, disk.open(ctx) as data:
        results = await asyncio.gather(*(data.fetch([7, 900]) for _ in range(50)))
    assert all(same(side.get(result), disk.rows[[7, 900]]) for result in results)
    assert [read.nbytes for read in disk.reads()] == [1024]


async def test_concurrent_misses_make_one_read_when_they_take_many_fills(side, disk):
    ids = some_rows(500, len(disk.rows) // 8) * 8
    async with side.context(cache_bytes="1MiB") as ctx, disk.open(ctx) as data:
        results = await asyncio.gather(*(data.fetch(ids) for _ in range(8)))
    assert all(same(side.get(result), disk.rows[ids]) for result in results)
    assert disk.bytes_read() == 500 * 512


@pytest.mark.parametrize("fate", ["cancelled", "failed"])
async def test_a_fetch_outlives_the_read_that_it_was_sharing(disk, fate):
    disk.sim.target(disk.path, latency=1)
    disk.sim.fail(disk.path, on="read", count=int(fate == "failed"))
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx) as data:
        first, second = data.fetch([5]), data.fetch([5])
        await asyncio.sleep(0.5)
        if fate == "cancelled":
            first.cancel()
        assert same(await second, disk.rows[5])
        with pytest.raises(asyncio.CancelledError if fate == "cancelled" else OSError):
            await first


@pytest.mark.parametrize("window", [16, 200, 4000])
async def test_a_scan_leaves_the_rows_that_are_in_use(side, disk, window):
    hot = some_rows(400, len(disk.rows))
    async with side.context(cache_bytes="1MiB") as ctx, disk.open(ctx) as data:
        for _ in range(2):
            await data.fetch(hot)
        for start in range(0, 8000, window // 2):  # The windows overlap, so each row comes twice.
            await data.fetch(slice(start, start + window))
        before = ctx.stats()["cache"]["misses"]
        assert same(side.get(await data.fetch(hot)), disk.rows[hot])
        assert ctx.stats()["cache"]["misses"] == before


@pytest.mark.parametrize("rows", [1800, 2300])
async def test_a_loop_over_a_little_more_than_fits_leaves_the_rows_that_are_in_use(disk, rows):
    hot = some_rows(400, 20_000) + 10_000
    async with gpuio.Context(device="cpu", cache_bytes="1MiB") as ctx, disk.open(ctx) as data:
        for _ in range(2):
            await data.fetch(hot)
        for start in [*range(0, rows, 20)] * 3:
            await data.fetch(slice(start, start + 20))
        before = ctx.stats()["cache"]["misses"]
        await data.fetch(hot)
        assert ctx.stats()["cache"]["misses"] == before


async def test_a_large_scattered_store_leaves_the_rows_between(side, disk):
    kept, stored = np.arange(0, 30_000, 100), np.arange(55, 30_000, 10)
    async with side.context(cache_bytes="1MiB") as ctx, disk.open(ctx, mode="r+") as data:
        await data.fetch(np.append(kept, stored[::50]))
        await data.store(stored, 7)
        before = disk.bytes_read()
        assert same(side.get(await data.fetch(kept)), disk.rows[kept])
        assert disk.bytes_read() == before
        assert (side.get(await data.fetch(stored[::50])) == 7).all()


async def test_the_cache_follows_a_working_set_that_moves(disk):
    async with gpuio.Context(device="cpu", cache_bytes="1MiB") as ctx, disk.open(ctx) as data:
        for seed in range(6):
            ids = some_rows(600, len(disk.rows) // 8, seed) * 8 + seed
            for _ in range(5):
                before = ctx.stats()["cache"]["misses"]
                await data.fetch(ids)
            assert ctx.stats()["cache"]["misses"] - before <= 6


async def test_arrays_share_one_budget_and_keep_their_rows_apart(side, disk):
    disk.sim.put("/data/other", other := ~disk.rows)
    async with side.context(cache_bytes="256KiB") as ctx:
        one, two = await disk.open(ctx), await ctx.array("/data/other", other.shape)
        for seed in range(20):
            ids = some_rows(100, 1000, seed)
            assert same(side.get(await one.fetch(ids)), disk.rows[ids])
            assert same(side.get(await two.fetch(ids)), other[ids])
        assert 200 * KiB < ctx.stats()["memory"]["cache_bytes"] <= 256 * KiB


async def test_a_new_array_does_not_find_the_lines_of_a_closed_one(side, disk):
    async with side.context(cache_bytes="1MiB") as ctx:
        for offset in range(3):
            async with ctx.array(disk.path, (64, 512), offset=offset) as data:
                expected = disk.rows.reshape(-1)[offset:][: 64 * 512]
                assert same(side.get(await data.fetch(...)), expected)


async def test_no_result_changes_after_it_is_returned(side, disk):
    async with side.context(cache_bytes="64KiB") as ctx, disk.open(ctx, mode="r+") as data:
        keys = [3, slice(0, 20), [3, 4], slice(0, 4096)]
        results = [await data.fetch(key) for key in keys * 2]
        await data.store(slice(0, 4096), 0)
        for start in range(0, 8000, 1000):
            await data.fetch(slice(start, start + 30))
            await data.fetch(slice(start, start + 4096))
    for key, result in zip(keys * 2, results, strict=True):
        assert same(side.get(result), disk.rows[key])


def test_changing_a_result_does_not_change_the_cache(table):
    with gpuio.open(table[1], framework="numpy") as data:
        for _ in range(3):
            assert_array_equal(result := data[:5], table[0][:5])
            result[:] = -1


@pytest.mark.parametrize("cache_bytes", [0, 64 * KiB, 300 * KiB])
async def test_many_fetches_at_once_come_right_in_a_small_cache(side, table, cache_bytes):
    rows, random = table[0], np.random.default_rng(0)
    keys = [random.integers(0, 600, random.integers(1, 300)) for _ in range(60)]
    keys += [slice(start, start + 40) for start in range(0, 1600, 40)]
    async with side.context(cache_bytes=cache_bytes) as ctx, ctx.array(table[1]) as data:
        results = await asyncio.gather(*map(data.fetch, keys))
    for key, result in zip(keys, results, strict=True):
        assert same(side.get(result), rows[key])


def test_a_gpu_that_is_short_of_memory_gets_a_smaller_cache(on_gpu, cuda, table, caplog):
    cuda.most_allocated = 16 * MiB
    with on_gpu.context(cache_bytes=GiB) as ctx, ctx.array(table[1]) as data:
        with caplog.at_level(logging.WARNING, "gpuio"):
            assert_array_equal(data[:9].get(), table[0][:9])
        assert 4 * MiB < ctx.stats()["memory"]["cache_bytes"] <= 16 * MiB
    assert "cache" in caplog.text


def test_a_gpu_that_is_full_fails_the_fetch_and_not_the_array(on_gpu, cuda, table):
    with on_gpu.context(cache_bytes="16MiB") as ctx, ctx.array(table[1]) as data:
        cuda.most_allocated = MiB
        with pytest.raises(OSError, match="No cache can be made") as caught:
            data[:9]
        assert caught.value.errno == errno.ENOMEM
        cuda.most_allocated = GiB
        for _ in range(2):
            assert_array_equal(data[:9].get(), table[0][:9])
        assert ctx.stats()["cache"]["hits"]


def test_each_gpu_has_a_cache_and_a_store_reaches_both(on_gpu, cuda, table):
    with on_gpu.context(cache_bytes="1MiB") as ctx, ctx.array(table[1], mode="r+") as data:
        outs = [gpu.GpuArray(np.zeros((2, 128), "f4"), device) for device in (0, 1)]
        for value in (1, 2):
            data[[4, 9]] = value
            for out in outs:
                assert (data.fetch(gpu.GpuArray(np.array([9, 4])), out).get() == value).all()
        assert MiB < ctx.stats()["memory"]["cache_bytes"] <= 2 * MiB


def test_a_tebibyte_costs_no_more_memory_than_its_cache(tmp_path):
    program = """
        import resource, sys, numpy as np, gpuio
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        with gpuio.Context(blocking=True, device="cpu", cache_bytes="32MiB") as ctx:
            before = peak()
            with ctx.array(sys.argv[1], (1 << 31, 128), "f4", mode="w+") as data:
                data[-1] = 3
            with ctx.array(sys.argv[1]) as data:
                assert ctx.stats()["bytes"] < 1 << 20
                for seed in range(8):
                    assert not data[np.random.default_rng(seed).integers(0, 1 << 30, 4096)].any()
                assert data[::-(1 << 29), 5].tolist() == [3, 0, 0, 0]
        print(peak() - before)
    """
    assert int(run_python(program, tmp_path / "sparse.npy")) < 100
    assert (tmp_path / "sparse.npy").stat().st_blocks * 512 < MiB


@given(st.lists(st.integers(-8, 30).filter(bool)))
def test_allocated_ranges_never_overlap_and_merge_again(steps):
    allocator, taken = RangeAllocator(100, 64), []
    for step in steps:
        if step > 0 and (start := allocator.allocate(step)):
            taken.append((start, step))
        elif step < 0 and taken:
            allocator.free(*taken.pop(step % len(taken)))
        cells = [cell for start, size in taken for cell in range(start, start + size)]
        assert len(set(cells) & set(range(100, 164))) == len(cells) == allocator.used
    for part in taken:
        allocator.free(*part)
    assert allocator.allocate(64) == 100


def test_a_fetch_that_bypasses_the_cache_sees_stores_and_leaves_nothing_there(side, table):
    rows, ids = table[0].copy(), [7, 4000, 7, 8]
    with side.context() as ctx, ctx.array(table[1], mode="r+") as data:
        data[7] = rows[7] = -1
        for _ in range(2):
            assert_array_equal(side.get(data.fetch(side.put(ids), cache=False)), rows[ids])
        assert ctx.stats()["memory"]["cache_bytes"] == 0


@pytest.mark.parametrize("row_bytes", [512, 4608])
async def test_many_isolated_rows_skip_the_fill_buffer_and_are_still_read_once_and_kept(
    side, path, content, monkeypatch, row_bytes
):
    monkeypatch.setattr(_gather, "MIN_ISOLATED_PIECES", 8)
    rows = content[: 2000 * row_bytes].reshape(2000, -1).copy()
    ids = np.random.default_rng(0).permutation([*range(0, 1800, 9), 1900, 1901, 1901, 1903])
    async with (
        side.context(cache_bytes="32MiB") as ctx,
        ctx.array(path, rows.shape, mode="r+") as data,
    ):
        for result in await asyncio.gather(data.fetch(ids), data.fetch(ids)):
            assert_array_equal(side.get(result), rows[ids])
        assert_array_equal(side.get(await data.fetch(ids)), rows[ids])
        assert ctx.stats()["bytes"] <= 204 * row_bytes

        rows[ids[:50]] = 0
        await data.store(ids[:50], 0)
        assert_array_equal(side.get(await data.fetch(ids)), rows[ids])


async def test_an_urgent_row_waits_for_just_a_part_of_a_gather_of_isolated_rows(sim):
    sim.put("/data/table", size=GiB)
    sim.target("/data", bandwidth="1GB")
    ids = some_rows(4096, 1 << 17) * 2
    async with (
        gpuio.Context(device="cpu", cache_bytes="64MiB") as ctx,
        ctx.array("/data/table", (1 << 18, 4096)) as data,
    ):
        gather = data.fetch(ids, priority="background")
        await asyncio.sleep(0.001)
        began = ctx.time()
        await data.fetch([ids.max()], priority="urgent")
        assert ctx.time() - began < 0.006 and not gather.done()
        await gather
