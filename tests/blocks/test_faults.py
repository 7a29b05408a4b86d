"""Damage, failures, deadlines and slow tiers. Simulated folders have a file for each block."""

import asyncio
import errno
import os

import numpy as np
import pytest

import gpuio
from gpuio.blocks._format import RECORD
from tests import gpu
from tests.blocks.cache import Cache, counters, file_of, flip, flip_stored
from tests.support import KiB, MiB, is_open

REGION = "mem://localhost/kv"


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("on_gpu", [False, True])
async def test_a_corrupt_block_is_a_miss_and_is_dropped(ctx, tmp_path, by_layer, on_gpu):
    cache = Cache(8, on_gpu=on_gpu)
    async with cache.open(ctx, {tmp_path: 8}) as store:
        await cache.put(store, range(6))
        flip_stored(tmp_path, 3 * cache.slot_bytes + 1000)
        assert await cache.get(store, range(6), by_layer=by_layer) == 3
        assert await store.contains(range(6)) == [True] * 3 + [False] + [True] * 2
        assert counters(store, "dropped") == [1]
    async with cache.open(ctx, {tmp_path: 8}) as store:
        assert await cache.put(store, range(6)) == 1
        assert await cache.get(store, range(6)) == 6


@pytest.mark.parametrize("by_layer", [False, True])
async def test_blocks_that_were_swapped_or_cut_off_are_misses(ctx, cache, tmp_path, by_layer):
    async with cache.open(ctx, {tmp_path: 8}) as store:
        await cache.put(store, range(8))
        slots = np.fromfile(path := file_of(tmp_path, "blocks.0"), np.uint8).reshape(8, -1)
        path.write_bytes(slots[[0, 2, 1, 3, 4, 5, 6]].tobytes()[:-500])
        assert await cache.get(store, range(8), skip_misses=True, by_layer=by_layer) == 4
        assert counters(store, "dropped") == [4]


async def test_a_file_that_a_power_cut_has_emptied_is_dropped(ctx, cache, region, remote, tmp_path):
    async with cache.open(ctx, {remote: 8}) as store:
        await cache.put(store, [0])
    file_of(tmp_path, "*").write_bytes(b"")
    async with cache.open(ctx, {region: 8, remote: 8}) as store:
        assert (await cache.get(store, [0]), counters(store, "dropped")) == (0, [0, 1])
        assert await cache.put(store, [0]) == 1
    assert file_of(tmp_path, "*").stat().st_size == cache.slot_bytes


async def test_a_damaged_table_or_journal_loses_only_what_it_must(ctx, cache, tmp_path):
    async with cache.open(ctx, {tmp_path: 8}) as store:
        await cache.put(store, range(8))
    for slot, offset in enumerate([0, 16, 24, 28, 36]):
        flip(file_of(tmp_path, "table"), slot * RECORD.itemsize + offset)
    os.truncate(file_of(tmp_path, "table"), 8 * RECORD.itemsize - 1)
    file_of(tmp_path, "journal").write_bytes(b"garbage")
    async with cache.open(ctx, {tmp_path: 8}) as store:
        assert await cache.get(store, range(8), skip_misses=True) == 2
        os.truncate(file_of(tmp_path, "journal"), 0)
        with pytest.raises(gpuio.FormatError, match="journal is damaged"):
            await cache.open(ctx, {tmp_path: 8})
        assert (await cache.get(store, [5]), counters(store, "errors")) == (0, [1])


@pytest.mark.parametrize("nbytes", [0, 4096])
async def test_a_record_s_size_does_not_lead_past_a_slot(ctx, cache, shm, tmp_path, nbytes):
    view = await ctx.map(REGION, MiB, create=True)
    async with cache.open(ctx, {tmp_path: 8}) as store:
        await cache.put(store, range(8))
    async with cache.open(ctx, {tmp_path: 8}) as store:
        record = np.fromfile(file_of(tmp_path, "table"), RECORD, 1)
        record["nbytes"] = nbytes
        store._store._tiers[0].journal.append(-1, record.tobytes())
    async with cache.open(ctx, {REGION: 1, tmp_path: 8}) as store:
        await cache.get(store, [0])
        assert not view[cache.slot_bytes :].any()


async def test_a_lower_tier_stands_in_for_a_damaged_copy(ctx, cache, shm, tmp_path):
    view = await ctx.map(REGION, MiB, create=True)
    async with cache.open(ctx, {REGION: 8, tmp_path: 8}) as store:
        await cache.put(store, range(4))
        view[cache.slot_bytes : 3 * cache.slot_bytes] ^= 1
        flip_stored(tmp_path, 2 * cache.slot_bytes)
        assert await cache.get(store, range(4)) == 2
        assert (counters(store, "dropped"), counters(store, "blocks")) == ([2, 1], [3, 3])


async def test_a_layer_is_reported_only_for_the_blocks_that_are_right_in_it(ctx, tmp_path):
    cache = Cache(4, (MiB // 2,) * 4)
    async with cache.open(ctx, {tmp_path: 4}) as store:
        await cache.put(store, range(4))
        flip_stored(tmp_path, 2 * cache.slot_bytes + 2 * MiB - 1)
        getting = store.get(range(4), range(4), by_layer=True)
        counts = [await getting.layer(number) for number in range(4)]
        assert counts == sorted(counts, reverse=True) and counts[-1] == await getting == 2


async def test_the_first_layer_arrives_long_before_the_last(sim, ctx):
    cache = Cache(1, (2 * MiB,) * 4)
    async with cache.open(ctx, {"/kv": 1}) as store:
        await cache.put(store, [0])
        sim.target("/kv", bandwidth="2MiB")
        cache.fill([None])
        started, getting = ctx.time(), store.get([0], [0], by_layer=True)
        for number in range(4):
            assert await getting.layer(number) == 1
            assert ctx.time() - started == pytest.approx(number + 1, abs=0.1)
        assert await getting == 1 and cache.has([0])


async def test_a_deadline_gives_the_blocks_that_have_arrived(sim, ctx, cache):
    async with cache.open(ctx, {"/kv": 40}) as store:
        await cache.put(store, range(40))
        sim.target("/kv", bandwidth=10 * cache.slot_bytes, queue_depth=1)
        started = ctx.time()
        assert await cache.get(store, range(40), timeout=1.05) == 10
        assert ctx.time() - started == pytest.approx(1.05, abs=0.01)
        rows = [layer.copy() for layer in cache.layers]
        await asyncio.sleep(10)
        assert all(map(np.array_equal, rows, cache.layers))
        assert await cache.get(store, range(40), timeout=0) == 0
        assert counters(store, "dropped") + counters(store, "errors") == [0, 0]


async def test_a_block_that_is_being_read_is_not_evicted(sim, ctx, cache):
    async with cache.open(ctx, {"/kv": 4}) as store:
        await cache.put(store, range(3))
        with sim.delay("/kv", 5, on="read"):
            getting = store.get(range(3), [20, 21, 22])
            assert await cache.put(store, range(10, 20)) == 1
            assert not getting.done() and await getting == 3
        assert cache.has(range(3), [20, 21, 22])


async def test_puts_that_outrun_the_disk_wait_and_delay_no_get(sim, ctx):
    cache = Cache(64, (4 * KiB, 8))
    sim.target("/kv", bandwidth=cache.slot_bytes, queue_depth=1)
    async with cache.open(ctx, {REGION: 8, "/kv": 100}) as store:
        keys, rows = cache.fill(range(40))
        puts = [store.put(keys[at : at + 4], rows[at : at + 4]) for at in range(0, 40, 4)]
        await asyncio.sleep(0.1)
        assert [put.captured.done() for put in puts] == [True] * 2 + [False] * 8
        assert await store.get(range(8), range(40, 48), timeout=0.01) == 8
        assert (
            await store.get([39], [50], timeout=6) == 1
        )  # Its put passes the 36 blocks before it.
        assert await asyncio.gather(*puts) == [4] * 10
        assert await cache.get(store, range(40)) == 40


async def test_a_put_ends_only_once_the_disk_has_its_blocks(sim, ctx, cache):
    sim.target("/kv", latency=1)
    async with cache.open(ctx, {REGION: 8, "/kv": 8}) as store:
        first = store.put(*cache.fill([0, 1]))
        await first.captured
        assert await cache.put(store, range(3)) == 1
        assert counters(store, "written_bytes") == [3 * cache.slot_bytes] * 2 and await first == 2
        cancelled = store.put(*cache.fill([3]))
        await cancelled.captured
        cancelled.cancel()
        assert await cache.put(store, [3]) == 0 and len(sim.files()) == 4


async def test_a_removal_wins_over_the_puts_before_it(sim, ctx, cache):
    sim.target("/kv", latency=1)
    async with cache.open(ctx, {REGION: 8, "/kv": 8}) as store:
        putting = store.put(*cache.fill(range(4)))
        await putting.captured
        await store.remove([1])
        await putting
        assert await store.contains(range(4)) == [True, False, True, True]
        putting = store.put(*cache.fill([5, 6]))
        await store.clear()
        await putting
        assert counters(store, "blocks") == [0, 0]
    assert sim.files() == []


async def test_a_listing_does_not_undo_the_removal_of_a_block_that_is_being_put(
    sim, ctx, cache, monkeypatch
):
    async with cache.open(ctx, {"/kv": 8}) as store:
        (tier,) = store._store._tiers

        async def write_and_answer_late(op, *arguments, write=tier.write):
            await write(op, *arguments)
            await op.sleep_until(ctx.time() + 10)

        monkeypatch.setattr(tier, "write", write_and_answer_late)
        putting = store.put(*cache.fill([0]))
        await asyncio.sleep(5)
        await store.remove([0])
        await store.match([])  # This starts a listing, which finds the file.
        await putting
        assert await store.contains([0]) == [False]
    assert sim.files() == []


async def test_an_evicted_file_that_stayed_does_not_outlast_its_removal(sim, ctx, cache):
    async with cache.open(ctx, {"/kv": 1}) as store:
        await cache.put(store, [0])
        with sim.fail("/kv", errno.EACCES, on="remove"), pytest.raises(PermissionError):
            await cache.put(store, [1])
        await store.remove([0])
        assert sim.files() == []


async def test_a_put_takes_over_from_one_that_is_cancelled(ctx, source):
    cache = Cache(8, on_gpu=True)
    async with cache.open(ctx, {source: 8}) as store:
        await cache.put(store, [0])  # A real driver would not load the kernel while a stream waits.
        cache.fill([1, 1, 2])
        with gpu.Stream() as stream:
            stream.hold()
            first, second = (
                store.put([1], [0], after=stream),
                store.put([1, 2], [1, 2], after="idle"),
            )
            first.cancel()
            assert await second == 2
        assert first.captured.cancelled() and await cache.get(store, [1, 2]) == 2


async def test_a_tier_that_fails_is_passed_over(sim, ctx, cache, caplog):
    async with cache.open(ctx, {"rdma://near/kv": 8, "/kv": 8}) as store:
        await cache.put(store, [0, 1])
        with sim.fail("rdma://near", errno.ECONNREFUSED):
            assert await cache.get(store, [0, 1]) == 2
            with pytest.raises(ConnectionRefusedError, match="near"):
                await cache.put(store, [2])
        assert await cache.get(store, range(3)) == 3
        assert counters(store, "dropped") == [0, 0] and counters(store, "errors")[0] > 0
    assert caplog.text.count("The tier rdma://near/kv has failed") == 1


async def test_a_server_s_full_disk_evicts(sim, ctx, cache):
    async with cache.open(ctx, {"/kv": 100}) as store:
        full = sim.fill_disk("/kv", room=5 * cache.slot_bytes)
        for key in range(20):
            assert await cache.put(store, [key]) == 1
        assert await cache.get(store, range(15, 20)) == 5
        full.clear()
        await asyncio.sleep(31)
        assert await cache.put(store, range(20, 40)) == 20


async def test_a_tier_that_hangs_is_a_stall_and_then_a_miss(sim, cache):
    async with gpuio.Context(stall_timeout=1) as ctx, cache.open(ctx, {"/kv": 8}) as store:
        await cache.put(store, [0])
        sim.stall("/kv", 10, on="read", count=1)
        with pytest.raises(gpuio.StalledError):
            await store.get([0], [5], timeout=1)
        assert await store.get([0], [6]) == 0
        await asyncio.sleep(10)
        assert await store.get([0], [6]) == 1


async def test_an_opening_that_is_cancelled_leaves_nothing(ctx, cache, shm, tmp_path):
    async def open_store():
        async with cache.open(ctx, {REGION: 8, tmp_path: 8}):
            await asyncio.sleep(100)

    for turns in range(1, 40, 3):
        task = asyncio.create_task(open_store())
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    await ctx.aclose()
    assert not is_open(tmp_path) and not os.listdir(shm)
