"""A flush tells the journal of blocks that were used. It must not bring back any that have gone."""

import asyncio
import contextlib
import threading

import pytest

from tests.blocks.cache import Cache, counters, flip_stored
from tests.support import until


@pytest.fixture
def cache():
    return Cache(widths=(4096, 200))


@contextlib.asynccontextmanager
async def flush_in_flight(ctx, store):
    """Keep a flush from writing its records, and so every later write too, until the block ends."""
    (tier,), began, go = store._store._tiers, threading.Event(), threading.Event()

    def append_late(*arguments, append=tier.journal.append):
        began.set()
        go.wait()
        return append(*arguments)

    tier.journal.append = append_late
    try:
        ctx._dispatcher.call(lambda: tier.start_in_background("flush", tier._flush))
        await until(began.is_set)
        yield
    finally:
        go.set()
    await until(lambda: not store._store.operations)


async def test_a_corrupt_block_stays_dropped(ctx, cache, tmp_path):
    async with cache.open(ctx, {tmp_path: 4}) as store:
        await cache.put(store, range(2))
        flip_stored(tmp_path, 0)
        async with flush_in_flight(ctx, store):
            assert await cache.get(store, range(2)) == 0
        assert await store.contains(range(2)) == [False, True]
        assert (await cache.put(store, range(2)), await cache.get(store, range(2))) == (1, 2)
        assert counters(store, "dropped") == [1]


async def test_another_store_s_flush_does_not_bring_back_a_corrupt_block(ctx, cache, tmp_path):
    async with cache.open(ctx, {tmp_path: 4}) as store:
        async with cache.open(ctx, {tmp_path: 4}) as other:
            await cache.put(other, range(2))
            flip_stored(tmp_path, 0)
            assert await cache.get(store, range(2)) == 0
        assert await store.contains(range(2)) == [False, True]
    async with cache.open(ctx, {tmp_path: 4}) as store:
        assert await store.contains(range(2)) == [False, True]


@pytest.mark.parametrize("is_being_evicted", [False, True])
@pytest.mark.parametrize("how", ["remove", "clear"])
async def test_a_removed_block_stays_removed(ctx, cache, tmp_path, how, is_being_evicted):
    async with cache.open(ctx, {tmp_path: 2}) as store, cache.open(ctx, {tmp_path: 2}) as other:

        async def remove_and_look():
            await (store.remove([1]) if how == "remove" else store.clear())
            return await other.contains([1])

        await cache.put(store, range(2))
        async with flush_in_flight(ctx, store):
            puts = [store.put(*cache.fill([2]))] if is_being_evicted else []
            await until(lambda: counters(store, "blocks") == [2 - len(puts)])
            removing = asyncio.create_task(remove_and_look())
            await asyncio.sleep(0.02)  # A removal that does not wait for the journal ends now.
        assert (await asyncio.gather(removing, *puts))[0] == [False]
        assert await store.contains([1]) == await other.contains([1]) == [False]


async def test_a_removal_finishes_one_that_was_cancelled(ctx, cache, tmp_path):
    async with cache.open(ctx, {tmp_path: 2}) as store, cache.open(ctx, {tmp_path: 2}) as other:
        await cache.put(store, range(2))
        async with flush_in_flight(ctx, store):
            removing = store.remove([1])
            await until(lambda: counters(store, "blocks") == [1])
            removing.cancel()
        await asyncio.gather(removing, return_exceptions=True)
        assert await store.contains([1]) == [False]
        await store.remove([1])
        assert await other.contains([1]) == [False]
