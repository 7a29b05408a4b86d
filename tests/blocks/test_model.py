"""Seeded random operations, faults, crashes and cancels, against a dict as the model.

A key's block has another content each time that it is put after a removal. Every block that a get
restores must have its key's current content. If nothing can be lost, every key must be there.
"""

import asyncio
import contextlib
import errno
import random

import pytest

import gpuio
from gpuio.blocks import _folder_tier, _tier
from tests.blocks.cache import Cache, counters, file_of, flip

KEYS, WORKERS, ROWS_EACH = 24, 3, 8


class Model:
    """Each worker has its own rows and keys, and all share the tiers."""

    def __init__(self, seed, is_lossless):
        self.random, self.is_lossless = random.Random(seed), is_lossless
        self.cache = Cache(WORKERS * ROWS_EACH, (40, 9))
        self.versions = {(w, k): 0 for w in range(WORKERS) for k in range(KEYS)}
        self.present = dict.fromkeys(self.versions, False)
        """It is None for a key whose put has failed or was cancelled."""
        self.hits = 0

    async def work(self, worker, stores, steps):
        for _ in range(steps):
            first, count = self.random.randrange(KEYS), self.random.randint(1, ROWS_EACH)
            keys = [(worker, (first + i) % KEYS) for i in range(count)]
            rows = self.random.sample(range(worker * ROWS_EACH, (worker + 1) * ROWS_EACH), count)
            step = self.random.choice(
                [self.put, self.put, self.get, self.get, self.match, self.remove]
            )
            await step(self.random.choice(stores), keys, rows)

    def contents(self, keys):
        return [(key, self.versions[key]) for key in keys]

    async def finish(self, request):
        """Wait for a request, which is sometimes cancelled. Return None unless it succeeds."""
        if self.random.random() < 0.2:
            for _ in range(self.random.randrange(4)):
                await asyncio.sleep(self.random.choice([0, 1e-4]))
            request.cancel()
        with contextlib.suppress(asyncio.CancelledError, *(() if self.is_lossless else [OSError])):
            return await request

    async def put(self, store, keys, rows):
        self.cache.fill(self.contents(keys), rows)
        putting = store.put(map(str, keys), rows)
        putting.captured.add_done_callback(lambda _: self.cache.fill([None] * len(rows), rows))
        is_stored = await self.finish(putting) is not None
        await asyncio.sleep(0)
        self.present |= {key: is_stored or self.present[key] or None for key in keys}

    async def get(self, store, keys, rows):
        options = {name: self.random.random() < 0.3 for name in ("by_layer", "skip_misses")}
        timeout = self.random.choice([None, None, None, 3e-4])
        getting = store.get(map(str, keys), rows, timeout=timeout, **options)
        if await self.finish(getting) is None:
            return
        for key, row, is_restored in zip(keys, rows, getting.restored, strict=True):
            if is_restored:
                assert self.present[key] is not False and self.cache.has(
                    self.contents([key]), [row]
                )
                self.hits += 1
            else:
                assert not (self.is_lossless and self.present[key] and timeout is None)
                if not options["skip_misses"]:
                    break

    async def match(self, store, keys, _):
        count = await store.match(map(str, keys))
        assert False not in [self.present[key] for key in keys[:count]]
        assert not (self.is_lossless and keys[count:] and self.present[keys[count]])

    async def remove(self, store, keys, _):
        await store.remove(map(str, keys := keys[:2]))
        for key in keys:
            self.versions[key], self.present[key] = self.versions[key] + 1, False

    async def run(self, stores, steps):
        async with asyncio.TaskGroup() as group:
            for worker in range(WORKERS):
                group.create_task(self.work(worker, stores, steps))

    async def check_no_slot_is_lost(self, store):
        await store.clear()
        capacities = counters(store, "capacity_blocks")
        await store.put(range(max(capacities)), [0] * max(capacities))
        assert counters(store, "blocks") == capacities


@pytest.fixture(params=range(2))
def seed(request, monkeypatch):
    """With an odd seed, a folder's tier is flushed after every use."""
    if request.param % 2:
        monkeypatch.setattr(_folder_tier, "FLUSH_DELAY_S", 0)
    return request.param


@pytest.mark.parametrize("is_lossless", [True, False])
async def test_stores_on_one_folder(ctx, tmp_path, monkeypatch, seed, is_lossless):
    monkeypatch.setattr(_tier, "BATCH_PIECES", 6)
    model, tiers = Model(seed, is_lossless), {tmp_path: 160 if is_lossless else 20}
    for _ in range(2):
        async with model.cache.open(ctx, tiers) as one, model.cache.open(ctx, tiers) as other:
            await model.run([one, other], 25)
            assert (
                counters(one, "dropped") + counters(other, "dropped") == [0, 0] or not is_lossless
            )
        for name in () if is_lossless else ("blocks.0", "blocks.0", "table"):
            path = file_of(tmp_path, name)
            flip(path, model.random.randrange(path.stat().st_size))
    async with model.cache.open(ctx, tiers) as store:
        await model.check_no_slot_is_lost(store)
    assert model.hits


async def test_a_small_region_before_a_folder(ctx, region, tmp_path, seed):
    model = Model(seed, True)
    for _ in range(2):
        async with model.cache.open(ctx, {region: 10, tmp_path: 100}) as store:
            await model.run([store], 25)
            assert counters(store, "dropped") == [0, 0]
    assert model.hits


@pytest.mark.parametrize("seed", [21, 24])
async def test_simulated_faults_and_power_cuts(sim, seed):
    model, tiers = Model(seed, False), {"mem://localhost/kv": 6, "/kv": 12, "s3://bucket/kv": 30}
    sim.target("s3://bucket", latency=1e-3, jitter=1)
    for _ in range(2):
        async with gpuio.Context() as ctx, model.cache.open(ctx, tiers) as store:
            with (
                sim.fail("/kv", errno.EIO, on=("read", "write"), probability=0.05),
                sim.fail("s3://bucket", errno.ECONNRESET, on=("read", "write"), probability=0.05),
                sim.short_read("s3://bucket", probability=0.05),
            ):
                await model.run([store], 20)
            # This syncs the folder, so that no removal is undone. Its files come back empty.
            (name,) = await ctx.list("/kv")
            await ctx.write(f"/kv/{name}/sync", b"", durable=True)
        sim.cut_power("/kv")
    async with gpuio.Context() as ctx, model.cache.open(ctx, tiers) as store:
        await model.check_no_slot_is_lost(store)
    assert model.hits
