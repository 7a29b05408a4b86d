"""Priority in the queues of arrays, and their cost when many fetches are under way."""

import asyncio
import threading
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuio
from gpuio._base.priority import Priority
from gpuio._runtime.runtime import Runtime
from gpuio.arrays import _cache, _inflight_reads, _task_queue
from tests.support import KiB, MiB, until


@pytest.fixture
def held_cache(monkeypatch):
    """Clear `going` to stop the cache's thread before its next step. `steps` counts those done."""
    state = types.SimpleNamespace(going=threading.Event(), steps=0)
    run_now = _cache.Cache.run_now

    def held(cache, task):
        assert state.going.wait(60)
        state.steps += 1
        return run_now(cache, task)

    state.going.set()
    monkeypatch.setattr(_cache.Cache, "run_now", held)
    monkeypatch.setattr(_cache, "INLINE_TASK_BYTES", -1)
    monkeypatch.setattr(_cache, "HOST_STEP_BYTES", 64 * KiB)
    yield state
    state.going.set()


@pytest.mark.parametrize("is_promoted", [False, True])
async def test_an_urgent_fetch_passes_background_ones_in_the_cache(table, held_cache, is_promoted):
    rows, path = table
    async with gpuio.Context(device="cpu", cache_bytes="32MiB") as ctx, ctx.array(path) as data:
        await data.fetch(...)
        held_cache.going.clear()
        bulk = [data.fetch(..., priority="background") for _ in range(10)]
        urgent = data.fetch([7], priority="background" if is_promoted else "urgent")
        urgent.promote("urgent")
        before, took, hit = held_cache.steps, [], rows[7].tobytes()
        result = urgent._operation.transfers[0]
        set_result = _task_queue.CacheTask.set_result

        def note(task, results):
            if gpuio.transports.copy_out(-1, result.address, 512) == hit:
                took.append(held_cache.steps - before)
            set_result(task, results)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_task_queue.CacheTask, "set_result", note)
            held_cache.going.set()
            assert_array_equal(await urgent, rows[[7]])
            for result_of_bulk in await asyncio.gather(*bulk):
                assert_array_equal(result_of_bulk, rows)
    assert took[0] <= 2  # These are the step that had begun, and its own.


def test_a_lower_class_gets_every_ninth_turn_of_the_cache():
    tasks, order, going = (
        _task_queue.TaskQueue(types.SimpleNamespace(runtime=Runtime())),
        [],
        threading.Event(),
    )
    tasks.run_first(going.wait)
    waiting = [
        tasks.run_for(
            types.SimpleNamespace(priority=priority, deadline=np.inf, id=0),
            [lambda priority=priority: order.append(priority)] * 20,
        )
        for priority in (Priority.BACKGROUND, Priority.URGENT)
    ]
    going.set()
    for task in waiting:
        task.result(60)
    tasks.pool.close()
    assert order[:18] == [*[Priority.URGENT] * 8, Priority.BACKGROUND] * 2


async def test_a_store_that_overtakes_a_background_fill_leaves_no_stale_line(table, held_cache):
    async with gpuio.Context(device="cpu") as ctx, ctx.array(table[1], mode="r+") as data:
        await data.fetch(4000)
        cache = data._state.file.cache_manager.cache(-1)
        prefetch = data.prefetch(0, 100)
        held_cache.going.clear()
        cache.post(lambda _: None, 1)
        held_cache.going.set()
        await until(lambda: cache.fills or prefetch.done())
        held_cache.going.clear()
        cache.post(lambda _: None, 1)  # This keeps the fill's own task in the queue.
        await data.store(5, 7)
        held_cache.going.set()
        await prefetch
        assert (await data.fetch(5) == 7).all()


async def test_an_urgent_fetch_does_not_wait_for_a_long_background_fill(disk):
    disk.sim.target(disk.path, bandwidth=MiB, latency=0)
    async with gpuio.Context(device="cpu", cache_bytes="256MiB") as ctx, disk.open(ctx) as data:
        bulk = data.fetch(..., priority="background")
        await asyncio.sleep(0.1)
        began = ctx.time()
        assert_array_equal(await data.fetch([9000], priority="urgent"), disk.rows[[9000]])
        assert ctx.time() - began < 4  # The fill that has this row takes 14 s.
        bulk.cancel()


@pytest.mark.parametrize("rows", [1, 2])
async def test_many_misses_at_once_sort_each_run_only_a_few_times(disk, monkeypatch, rows):
    count, sizes, sort = 500, [], _inflight_reads._merged
    monkeypatch.setattr(_inflight_reads, "SMALL_TABLE_RUNS", 1)
    monkeypatch.setattr(
        _inflight_reads,
        "_merged",
        lambda parts: sizes.append(sum(p.shape[1] for p in parts)) or sort(parts),
    )
    ids = np.random.default_rng(0).permutation(count * rows).reshape(count, rows) * 8
    async with gpuio.Context(device="cpu", cache_bytes="16MiB") as ctx, disk.open(ctx) as data:
        results = await asyncio.gather(*(data.fetch(key) for key in [*ids, *ids[::50]]))
    assert_array_equal(np.stack(results[:count]), disk.rows[ids])
    assert disk.bytes_read() == ids.size * 512
    assert sum(sizes) <= (30 * ids.size if rows > 1 else 0)


async def test_a_row_that_is_in_the_page_cache_needs_no_worker_and_counts_as_a_miss(table):
    rows, path = table
    async with gpuio.Context(device="cpu") as ctx, ctx.array(path) as data:
        await data.fetch(0)
        read = ctx.read(path, bytearray(8))
        is_possible = read.done()  # Not every file system can say what it has cached.
        await read
        before = ctx.stats()["cache"]
        for hits in range(2):
            fetch = data.fetch(900)
            assert fetch.done() or not is_possible
            assert_array_equal(await fetch, rows[900])
            after = ctx.stats()["cache"]
            assert (after["hits"] - before["hits"], after["misses"] - before["misses"]) == (hits, 1)
