"""A block store with a tier in each object store."""

import pytest

import gpuio
from tests.blocks.cache import Cache, counters
from tests.support import MiB

pytestmark = pytest.mark.objects


@pytest.mark.parametrize("widths", [(300, 20), (5 * MiB, 4 * MiB)])
async def test_a_bucket_is_a_tier(bucket, shm, widths):
    cache, tier = Cache(4, widths), bucket.uri("kv")
    async with gpuio.Context(device="cpu", **bucket.options) as ctx:
        async with cache.open(ctx, {tier: 3}) as store:
            assert await cache.put(store, range(4)) == 3
            assert await cache.put(store, ["new"]) == 1
            await store.remove(["new"])
        async with cache.open(ctx, {"mem://localhost/kv": 1, tier: 3}) as store:
            assert await cache.get(store, range(4), by_layer=True) == 2
            assert await cache.get(store, range(4)) == 2
            await store.clear()
            assert counters(store, "blocks") + counters(store, "errors") == [0] * 4
        async with cache.open(ctx, {tier: 3}) as store:
            assert await store.match([0]) == 0
