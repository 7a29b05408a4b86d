"""Which blocks a full tier gives up."""

import pytest

from tests.blocks.cache import Cache, counters
from tests.support import KiB


@pytest.fixture
def cache():
    return Cache(32, (4 * KiB, 200))


async def test_a_prefix_loses_its_tail_first(ctx, cache, source):
    async with cache.open(ctx, {source: 8}) as store:
        await cache.put(store, range(4))
        await cache.put(store, range(8))
        for number in range(1, 5):
            await cache.put(store, [f"new {number}"])
            assert await store.contains(range(8)) == [True] * (8 - number) + [False] * number
        assert counters(store, "evictions") == [4]


async def test_a_put_that_is_too_long_keeps_its_head(ctx, cache, region, tmp_path, remote):
    tiers = {region: 4, tmp_path / "local": 20, f"{remote}/served": 12}
    async with cache.open(ctx, tiers) as store:
        assert await cache.put(store, range(30)) == 20
        assert await cache.get(store, range(30)) == 20
        assert counters(store, "hits") == [4, 16, 0]
    async with cache.open(ctx, {f"{remote}/served": 12}) as store:
        assert await store.match(range(30)) == 12


async def test_a_scan_leaves_the_blocks_that_were_hit(ctx, cache, source):
    async with cache.open(ctx, {source: 8}) as store:
        await cache.put(store, range(4))
        await cache.get(store, range(4))
        for first in range(100, 120, 2):
            await cache.put(store, [first, first + 1])
        await cache.put(store, range(200, 230))
        assert await cache.get(store, range(4)) == 4


async def test_a_scan_of_a_slow_tier_leaves_the_quick_tier_s_hits(ctx, cache, region, tmp_path):
    async with cache.open(ctx, {region: 8, tmp_path: 40}) as store:
        await cache.put(store, range(100, 130))
        await cache.put(store, range(4))
        await cache.get(store, range(4))
        for key in range(108, 130):
            assert await cache.get(store, [key]) == 1
        before = counters(store, "hits")[0]
        await cache.get(store, range(4))
        assert counters(store, "hits")[0] == before + 4


async def test_half_of_a_tier_is_always_open_to_new_blocks(ctx, cache, region):
    async with cache.open(ctx, {region: 8}) as store:
        await cache.put(store, range(8))
        await cache.get(store, range(8))
        assert await cache.put(store, range(10, 14)) == 4
        assert await store.match(range(8)) == 4


async def test_held_blocks_stay_until_each_hold_is_released(ctx, cache, source):
    async with cache.open(ctx, {source: 4}) as store:
        await cache.put(store, [0, 1])
        assert [await store.hold([0, 9]), await store.hold([0])] == [[True, False], [True]]
        for first in (10, 20):
            assert await cache.put(store, range(first, first + 8)) == 3
            assert await store.contains([0, 1]) == [True, False]
            store.release([0, 9])
        await cache.put(store, range(30, 38))
        assert await store.contains([0]) == [False]


async def test_the_order_and_the_capacity_outlast_a_restart(ctx, cache, tmp_path):
    def disk_bytes():
        return sum(path.stat().st_blocks * 512 for path in tmp_path.glob("*/*"))

    async with cache.open(ctx, {tmp_path: 16}) as store:
        await cache.put(store, range(8))
        await cache.put(store, range(16))
    async with cache.open(ctx, {tmp_path: 16}) as store:
        await cache.put(store, range(100, 106))
        assert await store.match(range(16)) == 10
    assert disk_bytes() <= cache.capacity(tmp_path, 16)
    async with cache.open(ctx, {tmp_path: 5}) as store:
        assert await cache.get(store, range(16)) == 5
        await cache.put(store, range(200, 230))
    assert disk_bytes() <= cache.capacity(tmp_path, 5)
    async with cache.open(ctx, {tmp_path: 30}) as store:
        assert await cache.put(store, range(300, 325)) == 25
        assert counters(store, "evictions") == [0]


async def test_a_served_folder_is_cut_to_a_smaller_capacity(ctx, cache, remote, tmp_path):
    async with cache.open(ctx, {remote: 10}) as store:
        await cache.put(store, range(10))
    (next(tmp_path.iterdir()) / "notes.txt").write_text("not a block")
    async with cache.open(ctx, {remote: 3}) as store:
        assert await cache.get(store, range(10), skip_misses=True) == 3
    assert len(list(tmp_path.glob("*/*"))) == 3 + 1


@pytest.mark.parametrize("on_gpu", [False, True])
async def test_a_full_disk_evicts(ctx, tmp_path, limit_file_size, on_gpu):
    cache = Cache(32, (4 * KiB, 200), on_gpu)
    async with cache.open(ctx, {tmp_path: 100}) as store:
        limit_file_size(6 * cache.slot_bytes + 1000)
        assert await cache.put(store, range(10)) == 6
        for first in range(10, 40, 3):
            assert await cache.put(store, range(first, first + 3)) == 3
        assert await cache.get(store, range(37, 40)) == 3
        assert counters(store, "capacity_blocks") + counters(store, "errors") == [6, 0]
