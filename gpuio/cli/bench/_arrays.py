"""Benchmarks of on-demand arrays, indexed in a blocking context as applications do."""

import contextlib
import errno
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _aio_baseline
from gpuio.cli.bench._compute import make_compute_step
from gpuio.cli.bench._direct_io import cached_fraction, evict, nvme_uri
from gpuio.cli.bench._fixture import WORD_BYTES, BenchFixture, GiB, KiB, MiB, Trial, timed
from gpuio.cli.bench._report import RowResults
from gpuio.device import aligned_empty

LOOKUP_ROWS = 65536
MEMMAP_SPEEDUP_BARS = {512: 3, 4 * KiB: 10}
"""For each size of an array's row in bytes, how many times faster than a memmap gpuio should be."""
CACHED_CALLS = 20
AIO_QUEUES = ((1, 32), (1, 256), (4, 128))
"""The settings of `AioReader` to try: the threads, and the depth of each one's queue."""
SCAN_BYTES, SCAN_WINDOW_BYTES = 2 * GiB, 16 * MiB


async def warm_rows(fixture: BenchFixture, results: RowResults) -> None:
    """Look up 65,536 random rows that are in the page cache, but not in gpuio's cache.

    The rows have 512 B, and then 4 KiB. The peer is `cupy.asarray(memmap[ids])`. The process has
    freed a block of 16 MiB before the row begins, after which glibc keeps its heap. In a process
    that has not, NumPy's temporary arrays take page faults, and lookups are slower.

    With small rows, reading takes about half of the call. Before it, the rows are listed, looked up
    in the cache and told from their neighbours. After it, the last ones are cached.
    """
    with fixture.blocking_context() as ctx:
        for nbytes, bar in MEMMAP_SPEEDUP_BARS.items():
            mapped = np.memmap(fixture.path, np.uint64, "r").reshape(-1, nbytes // WORD_BYTES)
            with ctx.array(fixture.path, mapped.shape, np.uint64) as data:
                peer = functools.partial(_from_memmap, fixture, mapped)
                trials = {
                    "gpuio": _lookup_trial(
                        fixture, nbytes, data.__getitem__, lambda: _empty_cache(data)
                    ),
                    "peer": _lookup_trial(fixture, nbytes, peer, lambda: None),
                }
                rates = await fixture.median_rates(trials)
            _add_comparison(results, nbytes, rates, "cupy.asarray(memmap[ids])", "x", bar)


async def cached_rows(fixture: BenchFixture, results: RowResults) -> None:
    """Look up 65,536 random rows that are all in gpuio's cache, with the indices on the GPU.

    The ceiling is `table[ids]` on an ordinary array in the GPU's memory, which queues 20 lookups
    and waits once.

    Each of gpuio's calls must wait for its kernel, to learn of misses. The check of the file runs
    beside that kernel.
    """
    with fixture.blocking_context(cache_bytes=fixture.size * 3 // 2) as ctx:
        ctx.read(fixture.path, fixture.buffer)
        for nbytes in MEMMAP_SPEEDUP_BARS:
            table = fixture.buffer.view(np.uint64).reshape(-1, nbytes // WORD_BYTES)
            with ctx.array(fixture.path, table.shape, np.uint64) as data:
                data.prefetch(0, len(data)).result()
                trials = {
                    "gpuio": _resident_lookup_trial(fixture, nbytes, data),
                    "peer": _resident_lookup_trial(fixture, nbytes, table),
                    "gpuio, busy": _resident_lookup_trial(fixture, nbytes, data, computed=True),
                    "peer, busy": _resident_lookup_trial(fixture, nbytes, table, computed=True),
                }
                rates = await fixture.median_rates(trials)
            _add_comparison(results, nbytes, rates, "table[ids], resident", "%", 50)
            share = rates["gpuio, busy"] / rates["peer, busy"]
            results.add(f"{nbytes} B: the same, with ids that a kernel is still making", share, "%")
        counts = ctx.stats()["cache"]
    results.add("not cached", counts["misses"] / max(counts["hits"], 1), "%", at_most=0)


async def cold_rows(fixture: BenchFixture, results: RowResults) -> None:
    """Look up 65,536 random rows that must come from the disk, on `nvme://`.

    The ceiling is the disk's own random reads by Linux's AIO, with sorted offsets and the best of
    three queues.
    """
    cached_fractions: list[float] = []

    def evict_caches() -> None:
        _empty_cache(data)
        evict(fixture.path)
        cached_fractions.append(cached_fraction(fixture.path))

    with contextlib.ExitStack() as stack:
        ctx = stack.enter_context(fixture.blocking_context())
        readers = [
            stack.enter_context(contextlib.closing(_aio_baseline.AioReader(*q))) for q in AIO_QUEUES
        ]
        for nbytes in MEMMAP_SPEEDUP_BARS:
            with ctx.array(
                nvme_uri(fixture.path), (fixture.size // nbytes, nbytes // WORD_BYTES), np.uint64
            ) as data:
                evict_caches()
                disk = await fixture.fastest(
                    [_direct_read_trial(fixture, nbytes, one) for one in readers]
                )
                ours = _lookup_trial(fixture, nbytes, data.__getitem__, evict_caches)
                rates = await fixture.median_rates({"gpuio": ours, "peer": disk})
            _add_comparison(results, nbytes, rates, "the disk's random reads", "%", 80, "k/s")
    results.add("still in memory before a cold read", max(cached_fractions), "%", at_most=0)


async def cold_scan(fixture: BenchFixture, results: RowResults) -> None:
    """Scan 2 GiB of a cold array in windows of 16 MiB, with as much compute as IO.

    The time is divided by that of the IO alone, so perfect overlap gives 1 and none gives 2. The IO
    alone is the quicker of one whole `read` and a scan with no compute, just before each run.
    """
    nbytes = min(fixture.size, SCAN_BYTES)
    window = min(SCAN_WINDOW_BYTES, nbytes // 4)
    whole, compute = fixture.buffer[:nbytes], make_compute_step(fixture)

    async def read() -> float:
        evict(fixture.path)
        return await fixture.read_trial(whole, lambda: ctx.read(source, whole))()

    async def scan(step_s: float) -> float:
        _empty_cache(data)
        evict(fixture.path)
        windows, started = [], time.perf_counter()
        for start in range(0, nbytes, window):
            windows.append(data[start : start + window])
            compute(step_s)
        fixture.synchronize()
        seconds = time.perf_counter() - started
        for index, part in enumerate(windows):
            fixture.verify(part.reshape(1, -1), [index * window])
        return nbytes / seconds

    async def overlapped() -> float:
        """Return the time with compute over the time of the IO alone.

        A disk's rate drifts, so the IO alone is measured again just before each run.
        """
        rates.append(rate := max(await read(), await scan(0)))
        return rate / await scan(window / rate)

    for name, source in (("nvme://", nvme_uri(fixture.path)), ("a path", fixture.path)):
        rates: list[float] = []
        with fixture.blocking_context() as ctx, ctx.array(source, nbytes) as data:
            ratio = (await fixture.median_rates({name: overlapped}))[name]
        results.add(f"{name}: the IO alone", float(np.median(rates[1:])), "GB/s")
        results.add(f"{name}: time with compute / IO alone", ratio, "x", at_most=1.2)


def _empty_cache(data: gpuio.BlockingArray) -> None:
    data.invalidate()
    data[[0]]  # A lookup waits for the invalidation.


def _lookup_offsets(fixture: BenchFixture, nbytes: int) -> Any:
    """Return the offsets of random rows. A small file gets fewer, or most would be repeats."""
    return fixture.random_offsets(min(LOOKUP_ROWS, fixture.size // (16 * KiB)), nbytes)


def _lookup_trial(
    fixture: BenchFixture, nbytes: int, look_up: Callable[[Any], Any], prepare: Callable[[], None]
) -> Trial:
    async def trial() -> float:
        ids = (offsets := _lookup_offsets(fixture, nbytes)) // nbytes
        prepare()
        started = time.perf_counter()
        rows = look_up(ids)
        seconds = time.perf_counter() - started
        fixture.verify(rows.view(np.uint8), offsets)
        return len(ids) / seconds

    return trial


def _from_memmap(fixture: BenchFixture, mapped: Any, ids: Any) -> Any:
    rows = fixture.xp.asarray(mapped[ids])
    fixture.synchronize()
    return rows


def _resident_lookup_trial(
    fixture: BenchFixture, nbytes: int, table: Any, computed: bool = False
) -> Trial:
    """Make a trial of several lookups with one wait at the end, so that their kernels queue up.

    With `computed`, the indices of each lookup come from a kernel that may still be running.
    """

    async def trial() -> float:
        offsets = [_lookup_offsets(fixture, nbytes) for _ in range(CACHED_CALLS)]
        keys = [fixture.xp.asarray(each // nbytes) for each in offsets]
        fixture.synchronize()
        started = time.perf_counter()
        gathered = [table[ids + 0 if computed else ids] for ids in keys]
        fixture.synchronize()
        seconds = time.perf_counter() - started
        for rows, each in zip(gathered, offsets, strict=True):
            fixture.verify(rows.view(np.uint8), each)
        return sum(map(len, keys)) / seconds

    return trial


def _direct_read_trial(
    fixture: BenchFixture, nbytes: int, reader: _aio_baseline.AioReader
) -> Trial:
    """Make a trial of the disk's own random reads, sorted by offset.

    It reads 4 KiB for each row if the disk refuses a direct read as small as a row.
    """
    try:
        reader.read(fixture.path, aligned_empty(nbytes).reshape(1, -1), nbytes)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        nbytes = 4 * KiB
    memory = aligned_empty(LOOKUP_ROWS * nbytes).reshape(LOOKUP_ROWS, -1)

    async def trial() -> float:
        offsets = np.sort(_lookup_offsets(fixture, nbytes))
        fixture.clear(rows := memory[: len(offsets)])
        seconds = await timed(lambda: reader.read(fixture.path, rows, offsets))
        fixture.verify(rows, offsets)
        return len(offsets) / seconds

    return trial


def _add_comparison(
    results: RowResults,
    nbytes: int,
    rates: dict[str, float],
    peer: str,
    unit: str,
    bar: float,
    rate_unit: str = "M/s",
) -> None:
    results.add(f"{nbytes} B: gpuio", rates["gpuio"], rate_unit)
    results.add(f"{nbytes} B: {peer}", rates["peer"], rate_unit)
    results.add(f"{nbytes} B: gpuio / that", rates["gpuio"] / rates["peer"], unit, at_least=bar)
