"""Benchmarks of the latency of small reads, while large ones keep the same file busy."""

import asyncio
import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._compute import gpu_kept_full
from gpuio.cli.bench._fixture import BenchFixture, timed
from gpuio.cli.bench._load_generator import (
    MixedLoadResult,
    StartRead,
    measure_mixed_load,
)
from gpuio.cli.bench._report import RowResults


async def urgent_beside_bulk(fixture: BenchFixture, results: RowResults) -> None:
    """Send an urgent read of 64 KiB every 2 ms, while the whole warm file is read over and over.

    gpuio is measured on an ordinary event loop, and on one that never sleeps. KvikIO has the
    settings in which its bulk read is fastest. It is measured with `read` on a pool of threads, and
    with `raw_read` on one thread that is kept for the urgent reads.

    Much of the p99 is the time that the loop takes to wake: beside the same bulk read, a call that
    does nothing has a good part of it. Other sizes of slice, fewer workers and shorter backlogs
    have not shortened it.
    """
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
        _kvikio_baseline.thread_pool(fixture) as on_any_thread,
        _kvikio_baseline.thread_pool(fixture, 1) as on_one_thread,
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
    """Send urgent reads beside bulk reads as `urgent-read` does, while kernels fill the GPU.

    The reads pass `after="idle"`, so they do not wait for those kernels.
    """
    async with gpuio.Context() as ctx:
        _add_mixed_load(
            results,
            await _measure_gpuio(fixture, ctx, lambda: gpu_kept_full(fixture), after="idle"),
            p99_ms=3,
        )


async def urgent_on_kvikio(fixture: BenchFixture, results: RowResults) -> None:
    """Send urgent reads beside bulk reads as `urgent-read` does, with `engine="kvikio"`.

    The bulk rate is compared with that of KvikIO itself, at its best settings and with no urgent
    reads beside it.
    """
    async with gpuio.Context(engine="kvikio") as ctx:
        ours = await _measure_gpuio(fixture, ctx)
    tuning = await _kvikio_baseline.tune(fixture)
    with _kvikio_baseline.kvikio().CuFile(fixture.path) as file:
        peer = await _bulk_rate_alone(fixture, lambda: file.read(fixture.buffer))
    _add_mixed_load(results, ours, p99_ms=8)
    results.add(f"{tuning}, alone", peer, "GB/s")
    results.add("bulk / KvikIO", ours.bulk_rate / peer, "%", at_least=85)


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
