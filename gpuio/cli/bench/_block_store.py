"""Benchmarks of a block store, for two sizes of block. Each block is a row of 64 arrays."""

import asyncio
import contextlib
import functools
import itertools
import os
import shutil
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._direct_io import DIRECT_IO_SETTINGS, direct_io, evict, nvme_uri
from gpuio.cli.bench._fixture import (
    BenchFixture,
    GiB,
    KiB,
    MiB,
    Trial,
    WrongBytesError,
    region_uri,
    timed,
)
from gpuio.cli.bench._load_generator import percentile
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_trial, with_warm_up
from gpuio.device import aligned_empty

LAYERS = 64
BLOCK_SIZES = {"2 MiB": 2 * MiB, "256 KiB": 256 * KiB}
MAX_CACHE_BYTES = GiB
RESTORED_BLOCKS = 16
SPILL_BYTES, SPILLS_IN_FLIGHT = 64 * MiB, 4
PAUSE_S = 0.002
"""Restores are so far apart, as those of separate prompts would be."""
STORED_KEYS, MATCHED_KEYS, KEYS_PER_PUT = 1_000_000, 1000, 50_000


class _Layers:
    """The arrays of a cache, in which the block of key `i` is in the row `rows[i]`."""

    def __init__(self, fixture: BenchFixture, block_bytes: int) -> None:
        self._fixture, self.block_bytes = fixture, block_bytes
        self.nbytes = min(fixture.size, MAX_CACHE_BYTES)
        self.count, page_bytes = self.nbytes // block_bytes, block_bytes // LAYERS
        self.arrays = [fixture.xp.empty((self.count, page_bytes), np.uint8) for _ in range(LAYERS)]
        self.keys, self.rows = list(range(self.count)), fixture.random.permutation(self.count)
        starts = np.argsort(self.rows) * block_bytes
        self._page_starts = starts + np.arange(LAYERS)[:, None] * page_bytes
        for array, each in zip(self.arrays, self._page_starts, strict=True):
            array[...] = fixture.pieces(each, page_bytes).view(np.uint8)
        fixture.synchronize()

    def open(self, ctx: gpuio.Context, *sources: str) -> gpuio.BlockStore:
        """Open a store, each of whose tiers has room for the whole cache."""
        tiers = dict.fromkeys(sources, self.nbytes + self.nbytes // 16)
        return ctx.block_store(tiers, self.arrays, namespace="bench")

    def verify(self) -> None:
        for array, starts in zip(self.arrays, self._page_starts, strict=True):
            self._fixture.verify(array, starts)

    def restore_trial(self, store: gpuio.BlockStore, before: Callable[[], object] = int) -> Trial:
        async def trial() -> float:
            for array in self.arrays:
                self._fixture.clear(array)
            before()
            seconds = await timed(lambda: store.get(self.keys, self.rows))
            self.verify()
            return self.nbytes / seconds

        return trial

    def spill_trial(self, store: gpuio.BlockStore) -> Trial:
        """Make a trial that stores the cache again. The next restore verifies that."""

        async def trial() -> float:
            await store.clear()
            return self.nbytes / await timed(lambda: store.put(self.keys, self.rows))

        return trial


def _region(fixture: BenchFixture) -> str:
    return region_uri() + "?pin=true&fallback=false" * fixture.settings.gpu


@contextlib.contextmanager
def _folder(fixture: BenchFixture) -> Iterator[str]:
    try:
        yield (folder := f"{fixture.path}-blocks")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


async def pinned_memory(fixture: BenchFixture, results: RowResults) -> None:
    """Spill a cache of up to 1 GiB to a pinned region, and restore it, with checksums.

    A block is a row of 64 arrays, and has 2 MiB or 256 KiB. The rows are shuffled. A spill is one
    put into an empty tier, and a restore is one get. The ceiling is a plain copy over the bus.
    """
    for size, block_bytes in BLOCK_SIZES.items():
        layers = _Layers(fixture, block_bytes)
        async with gpuio.Context() as ctx, layers.open(ctx, _region(fixture)) as store:
            trials = {"spill": layers.spill_trial(store), "restore": layers.restore_trial(store)}
            for name in list(trials) if fixture.settings.gpu else ():
                bus = bus_trial(fixture, fixture.buffer, name == "restore")
                trials[f"{name}: the bus"] = with_warm_up(bus)
            rates = await fixture.median_rates(trials)
        for name, rate in rates.items():
            results.add(f"{size}: {name}", rate, "GB/s")
            if bus_rate := rates.get(f"{name}: the bus"):
                results.add(f"{size}: {name} / the bus", rate / bus_rate, "%", at_least=85)


async def warm_folder(fixture: BenchFixture, results: RowResults) -> None:
    """Restore a cache of up to 1 GiB from a folder that is in the page cache, with checksums.

    A block is a row of 64 arrays, and has 2 MiB or 256 KiB. One get fills all rows, shuffled.
    """
    for size, block_bytes in BLOCK_SIZES.items():
        layers = _Layers(fixture, block_bytes)
        with _folder(fixture) as folder:
            async with gpuio.Context() as ctx, layers.open(ctx, folder) as store:
                spill_rate = await layers.spill_trial(store)()
                _sync_blocks(folder)
                trial = with_warm_up(layers.restore_trial(store))
                rates = await fixture.median_rates({size: trial})
        results.add(f"{size}: restore", rates[size], "GB/s", at_least=35)
        results.add(f"{size}: the first spill", spill_rate, "GB/s")


async def cold_folder(fixture: BenchFixture, results: RowResults) -> None:
    """Restore a cache of up to 1 GiB from the disk, by a path and by nvme://, with checksums.

    A block is a row of 64 arrays, and has 2 MiB or 256 KiB. The store's files are evicted from the
    page cache before each get, which fills all rows, shuffled. The ceiling is direct IO of one new
    file of that size into a buffer on the host, with no checksums, at the best of three settings.
    """
    for size, block_bytes in BLOCK_SIZES.items():
        with _folder(fixture) as folder:
            rates = await _cold_rates(fixture, _Layers(fixture, block_bytes), folder)
        for name, rate in rates.items():
            results.add(f"{size}: {name}", rate, "GB/s")
        for name in ("a path", "nvme://"):
            share = rates[name] / rates["direct IO"]
            results.add(f"{size}: {name} / direct IO", share, "%", at_least=90)


async def _cold_rates(fixture: BenchFixture, layers: _Layers, folder: str) -> dict[str, float]:
    async with (
        gpuio.Context() as ctx,
        layers.open(ctx, folder) as by_path,
        layers.open(ctx, nvme_uri(folder)) as direct,
    ):
        await layers.spill_trial(by_path)()
        paths, host = _sync_blocks(folder), aligned_empty(layers.nbytes)
        plain_path = os.path.join(folder, "plain")
        direct_io(fixture.path, host, False, *DIRECT_IO_SETTINGS[0])
        direct_io(plain_path, host, True, *DIRECT_IO_SETTINGS[0])

        def make_cold() -> None:
            for path in paths:
                evict(path)

        async def ceiling(threads: int, call_bytes: int) -> float:
            return host.size / await timed(
                lambda: direct_io(plain_path, host, False, threads, call_bytes)
            )

        ceilings = [functools.partial(ceiling, *each) for each in DIRECT_IO_SETTINGS]
        trials = {
            "a path": layers.restore_trial(by_path, make_cold),
            "nvme://": layers.restore_trial(direct, make_cold),
            "direct IO": await fixture.fastest(ceilings),
        }
        return await fixture.median_rates(trials)


def _sync_blocks(folder: str) -> list[str]:
    """Write the files that have a folder's blocks to the disk, and return their paths."""
    paths = [path for path in Path(folder).glob("*/blocks.*") if path.stat().st_size]
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return list(map(str, paths))


async def restores_beside_spills(fixture: BenchFixture, results: RowResults) -> None:
    """Time restores of 16 blocks from pinned memory, on an idle store and beside spills.

    A get starts 2 ms after the last has ended. The spills are four puts at a time, of up to 64 MiB
    each, under new keys. The second case has a folder below the memory.
    """
    for size, block_bytes in BLOCK_SIZES.items():
        layers = _Layers(fixture, block_bytes)
        with _folder(fixture) as folder:
            for name, sources in {
                "memory": [_region(fixture)],
                "memory and folder": [_region(fixture), folder],
            }.items():
                async with gpuio.Context() as ctx, layers.open(ctx, *sources) as store:
                    idle, busy, rate = await _restore_latencies(fixture, layers, store)
                layers.verify()
                label = f"{size}, {name}"
                results.add(f"{label}: idle p99", idle, "ms")
                results.add(f"{label}: busy p99", busy, "ms")
                results.add(f"{label}: busy / idle", busy / idle, "x", at_most=2)
                results.add(f"{label}: spills", rate, "GB/s")


async def _restore_latencies(
    fixture: BenchFixture, layers: _Layers, store: gpuio.BlockStore
) -> tuple[float, float, float]:
    """Return the p99 of restores without spills and with them, and the spills' rate."""
    count = min(RESTORED_BLOCKS, layers.count // 2)
    keys, rows = layers.keys[:count], layers.rows[:count]
    await store.put(keys, rows)

    async def p99() -> float:
        samples = []
        for _ in range(1 + fixture.settings.samples):
            await asyncio.sleep(PAUSE_S)
            started = time.perf_counter()
            if await store.get(keys, rows) != count:
                raise WrongBytesError("a block that was stored has not been restored")
            samples.append(time.perf_counter() - started)
        return percentile(samples[1:], 99)

    idle = await p99()
    spilled_rows = layers.rows[count:][
        : min(SPILL_BYTES, layers.nbytes // 16) // layers.block_bytes or 1
    ]
    started = time.perf_counter()
    async with _spills(store, spilled_rows) as counts:
        busy = await p99()
        rate = sum(counts) * layers.block_bytes / (time.perf_counter() - started)
    return idle, busy, rate


@contextlib.asynccontextmanager
async def _spills(store: gpuio.BlockStore, rows: Any) -> AsyncIterator[list[int]]:
    """Put the rows again and again under new keys. Yield a list that gets each put's count."""
    new_keys, is_over = map(str, itertools.count()), False
    counts: list[int] = []

    async def spill() -> None:
        while not is_over:
            counts.append(await store.put(itertools.islice(new_keys, len(rows)), rows))

    async with asyncio.TaskGroup() as group:
        for _ in range(SPILLS_IN_FLIGHT):
            group.create_task(spill())
        try:
            yield counts
        finally:
            is_over = True


async def match_and_restart(fixture: BenchFixture, results: RowResults) -> None:
    """Match a thousand keys among a million in a folder, and open that folder again.

    The keys have 32 bytes. The time of a match is a median. The restart reads a warm table.
    """
    count = max(results.scale(fixture, STORED_KEYS, "keys", GiB), 2 * MATCHED_KEYS)
    hashes = np.frombuffer(fixture.random.bytes(32 * count), "V32")
    layers = [np.zeros((1, 8), np.uint8)]
    with _folder(fixture) as folder:
        async with gpuio.Context() as ctx:
            open_store = functools.partial(
                ctx.block_store, {folder: 64 * count + 8 * MiB}, layers, namespace="bench"
            )
            async with open_store() as store:
                for start in range(0, count, KEYS_PER_PUT):
                    keys = hashes[start : start + KEYS_PER_PUT].tolist()
                    await store.put(keys, np.zeros(len(keys), np.int64))
            started = time.perf_counter()
            async with open_store() as store:
                restart_s = time.perf_counter() - started
                firsts = fixture.random.integers(0, count - MATCHED_KEYS, fixture.settings.samples)
                for name, step in (("stored together", 1), ("stored apart", count // MATCHED_KEYS)):
                    places = [(first + np.arange(MATCHED_KEYS) * step) % count for first in firsts]
                    times_s = [await _time_match(store, hashes[each].tolist()) for each in places]
                    results.add(
                        f"match, keys {name}", statistics.median(times_s), "us", at_most=200
                    )
    results.add("restart", restart_s, "ms", at_most=1000)


async def _time_match(store: gpuio.BlockStore, keys: list[bytes]) -> float:
    started = time.perf_counter()
    if await store.match(keys) != len(keys):
        raise WrongBytesError("a key that was stored has not been found")
    return time.perf_counter() - started
