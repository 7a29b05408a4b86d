"""Benchmarks of the latency of small reads, while large ones keep the same file busy."""

import asyncio
import contextlib
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._compute import gpu_kept_full
from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB, timed
from gpuio.cli.bench._load_generator import (
    MixedLoadResult,
    StartRead,
    measure_latencies,
    measure_mixed_load,
)
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._subprocesses import in_new_process
from gpuio.cli.bench._trials import whole_file_trial

PEER_THREADS = 128

LOAD_FRACTION = 0.7
SMALL_READ_BYTES, SMALL_TIMEOUT_S, SMALL_PER_S = MiB, 0.01, 500
LARGE_READ_BYTES, LARGE_TIMEOUT_S = GiB, 1.0


async def urgent_beside_bulk(fixture: BenchFixture, results: RowResults) -> None:
    """Send urgent reads beside bulk reads, by gpuio and then by KvikIO."""
    async with gpuio.Context() as ctx:
        alone = await _bulk_rate_alone(fixture, lambda: ctx.read(fixture.path, fixture.buffer))
        ours = await _measure_gpuio(fixture, ctx)
        awake = await _measure_gpuio(fixture, ctx, _loop_kept_awake)
    _add_mixed_load(results, ours, p99_ms=1)
    results.add("bulk alone", alone, "GB/s")
    results.add("bulk kept", ours.bulk_rate / alone, "%", at_least=90)
    results.add("on a loop that never sleeps: p50", awake.p50_s, "ms")
    results.add("on a loop that never sleeps: p99", awake.p99_s, "ms")
    results.add("on a loop that never sleeps: bulk kept", awake.bulk_rate / alone, "%")

    await _kvikio_baseline.tune(fixture)
    with (
        _kvikio_baseline.kvikio().CuFile(fixture.path) as file,
        _gpu_thread_pool(fixture, PEER_THREADS) as on_any_thread,
        _gpu_thread_pool(fixture, 1) as on_one_thread,
    ):
        baselines: dict[str, StartRead] = {
            "read": lambda buffer, offset: on_any_thread(file.read, buffer, None, offset),
            "raw_read on a kept thread": lambda buffer, offset: on_one_thread(
                file.raw_read, buffer, None, offset
            ),
        }
        for name, read in baselines.items():
            peer = await measure_mixed_load(
                fixture,
                fixture.buffer,
                lambda: on_any_thread(file.read, fixture.buffer),
                read,
                fixture.size,
            )
            results.add(f"KvikIO {name}: p99", peer.p99_s, "ms")
            results.add(f"KvikIO {name}: bulk", peer.bulk_rate, "GB/s")


async def urgent_beside_kernels(fixture: BenchFixture, results: RowResults) -> None:
    """Send urgent reads beside bulk reads, while kernels fill the GPU."""
    async with gpuio.Context() as ctx:
        _add_mixed_load(
            results,
            await _measure_gpuio(fixture, ctx, lambda: gpu_kept_full(fixture), after="idle"),
            p99_ms=3,
        )


async def urgent_on_kvikio(fixture: BenchFixture, results: RowResults) -> None:
    """Send urgent reads beside bulk reads, on gpuio's KvikIO engine."""
    await in_new_process(_urgent_on_kvikio, fixture, results)


async def _urgent_on_kvikio(fixture: BenchFixture, results: RowResults) -> None:
    async with gpuio.Context(engine="kvikio") as ctx:
        ours = await _measure_gpuio(fixture, ctx)
    tuning = await _kvikio_baseline.tune(fixture)
    with _kvikio_baseline.kvikio().CuFile(fixture.path) as file:
        peer = await _bulk_rate_alone(fixture, lambda: file.read(fixture.buffer))
    _add_mixed_load(results, ours, p99_ms=8)
    results.add(f"{tuning}, alone", peer, "GB/s")
    results.add("bulk / KvikIO", ours.bulk_rate / peer, "%", at_least=85)


async def missed_deadlines(fixture: BenchFixture, results: RowResults) -> None:
    """Count the deadlines that small and large reads miss under a steady load.

    Both kinds of read arrive at random times, and KvikIO gets the same timetable.
    """
    async with gpuio.Context() as ctx:
        capacity = (await fixture.median_rates({"": whole_file_trial(fixture, ctx)}))[""]
        large_bytes, count = min(LARGE_READ_BYTES, fixture.size), fixture.settings.samples
        seconds = count / SMALL_PER_S
        large_count = max(
            round((LOAD_FRACTION * capacity * seconds - count * SMALL_READ_BYTES) / large_bytes), 1
        )

        rows = fixture.xp.empty((count, SMALL_READ_BYTES), np.uint8)
        offsets = fixture.random_offsets(count, SMALL_READ_BYTES)
        parts = fixture.buffer[
            : min(fixture.size // large_bytes, large_count) * large_bytes
        ].reshape(-1, large_bytes)
        reads = [
            (row, int(offset), SMALL_TIMEOUT_S) for row, offset in zip(rows, offsets, strict=True)
        ]
        for number in range(large_count):
            part = number % len(parts)
            reads.append((parts[part], part * large_bytes, LARGE_TIMEOUT_S))
        order = fixture.random.permutation(len(reads))
        times_s = np.sort(fixture.random.uniform(0, seconds, len(reads))).tolist()

        async def miss_rate(read: Callable[[Any, int, float], Any]) -> float:
            def send(index: int, due: float) -> Any:
                buffer, offset, timeout_s = reads[order[index]]
                return read(buffer, offset, due + timeout_s)

            fixture.clear(rows)
            fixture.clear(parts)
            latencies_s = np.array(await measure_latencies(times_s, send))[np.argsort(order)]
            arrived = np.isfinite(latencies_s)
            fixture.verify(rows[np.flatnonzero(arrived[:count])], offsets[arrived[:count]])
            if arrived[count:].all():
                fixture.verify_start(parts)
            return float(np.mean(latencies_s > [timeout_s for _, _, timeout_s in reads]))

        ours = await miss_rate(
            lambda buffer, offset, deadline: ctx.read(
                fixture.path, buffer, offset, deadline=deadline
            )
        )

    await _kvikio_baseline.tune(fixture)
    with (
        _kvikio_baseline.kvikio().CuFile(fixture.path) as file,
        _gpu_thread_pool(fixture, PEER_THREADS) as on_any_thread,
    ):
        peer = await miss_rate(
            lambda buffer, offset, _: on_any_thread(file.read, buffer, None, offset)
        )
    results.add("load", (count * SMALL_READ_BYTES + large_count * large_bytes) / seconds, "GB/s")
    results.add("gpuio misses", ours, "%", at_most=1)
    results.add("KvikIO misses", peer, "%")


def _add_mixed_load(results: RowResults, ours: MixedLoadResult, p99_ms: float) -> None:
    results.add("p50", ours.p50_s, "ms")
    results.add("p99", ours.p99_s, "ms", at_most=p99_ms)
    results.add("bulk", ours.bulk_rate, "GB/s")


async def _measure_gpuio(
    fixture: BenchFixture, ctx: gpuio.Context, during: Any = contextlib.nullcontext, **after: Any
) -> MixedLoadResult:
    def urgent(buffer: Any, offset: int) -> Any:
        return ctx.read(fixture.path, buffer, offset, priority="urgent", **after)

    return await measure_mixed_load(
        fixture,
        fixture.buffer,
        lambda: ctx.read(fixture.path, fixture.buffer, **after),
        urgent,
        fixture.size,
        during,
    )


async def _bulk_rate_alone(fixture: BenchFixture, bulk: Callable[[], Any]) -> float:
    fixture.clear(fixture.buffer)
    rates = [fixture.size / await timed(bulk) for _ in range(1 + 4 * fixture.settings.runs)]
    fixture.verify_start(fixture.buffer)
    return statistics.median(rates[1:])


@contextlib.contextmanager
def _gpu_thread_pool(fixture: BenchFixture, threads: int) -> Iterator[Callable[..., Any]]:
    """Yield a function that runs a blocking call on a thread that has the CUDA context."""
    loop, runtime = asyncio.get_running_loop(), fixture.xp.cuda.runtime
    with ThreadPoolExecutor(threads, initializer=runtime.free, initargs=(0,)) as pool:
        yield lambda *call: loop.run_in_executor(pool, *call)


@contextlib.contextmanager
def _loop_kept_awake() -> Iterator[None]:
    """Keep the event loop from sleeping, so that no latency includes waking it."""

    async def spin() -> None:
        while True:
            await asyncio.sleep(0)

    spinning = asyncio.create_task(spin())
    try:
        yield
    finally:
        spinning.cancel()
