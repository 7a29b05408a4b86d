"""Benchmarks of a pinned region of shared memory, which holds the start of the file."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._fixture import (
    BenchFixture,
    GiB,
    KiB,
    Stopwatch,
    StopwatchTrial,
    Trial,
    region_uri,
    timed,
)
from gpuio.cli.bench._load_generator import add_urgent_latency, measure_mixed_load
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_trial, with_warm_up

MAX_REGION_BYTES = GiB
SCATTERED_BLOCKS, SCATTERED_BLOCK_BYTES = 4096, 32 * KiB


@contextlib.asynccontextmanager
async def _region(fixture: BenchFixture) -> AsyncIterator[tuple[gpuio.Context, str, Any]]:
    """Yield a context, the region's URI, and a view of it that the GPU can verify and clear."""
    source = f"{region_uri()}?pin=true&fallback=false"
    async with gpuio.Context() as ctx:
        view = await ctx.map(source, min(fixture.size, MAX_REGION_BYTES), create=True)
        await ctx.read(fixture.path, view)
        yield ctx, source, view


async def whole_region(fixture: BenchFixture, results: RowResults) -> None:
    """Copy a pinned region of 1 GiB to the GPU and back, beside the bus.

    Each turn is two runs, of which the second counts.
    """
    async with _region(fixture) as (ctx, source, view):
        buffer = fixture.buffer[: view.size]
        trials = {
            "to the GPU": fixture.read_trial(buffer, lambda: ctx.read(source, buffer)),
            "from the GPU": fixture.read_trial(view, lambda: ctx.write(source, buffer)),
        }
        _add_rates(results, await _rates_beside_the_bus(fixture, trials), at_least=95)


async def scattered_blocks(fixture: BenchFixture, results: RowResults) -> None:
    """Copy 4,096 scattered blocks of 32 KiB of a pinned region in one request, both ways.

    The peer is a loop of `cudaMemcpyAsync`, from Python. Each turn is two runs, of which the second
    counts.

    gpuio's kernel takes a little longer than the bus, whatever its grid. Python on cold caches
    comes before it, and waking the loop comes after. `cudaMemcpyBatchAsync` was slower.
    """
    async with _region(fixture) as (ctx, source, view):
        stored, cuda = view.reshape(-1, SCATTERED_BLOCK_BYTES), fixture.xp.cuda
        count = min(SCATTERED_BLOCKS, len(stored))
        if count < SCATTERED_BLOCKS:
            results.notes.append(f"Scaled down to {count:,} of {SCATTERED_BLOCKS:,} blocks.")
        blocks = fixture.buffer[: count * SCATTERED_BLOCK_BYTES].reshape(count, -1)

        def trial(to_gpu: bool, transfer: Callable[[Any, Any], Any]) -> StopwatchTrial:
            async def run(stopwatch: Stopwatch = timed) -> float:
                stored_rows, rows = (
                    fixture.random.permutation(len(stored))[:count],
                    fixture.random.permutation(count),
                )
                offsets = stored_rows * SCATTERED_BLOCK_BYTES
                if to_gpu:
                    fixture.clear(blocks)
                else:
                    blocks[rows], stored[stored_rows] = stored[stored_rows], 0
                    cuda.get_current_stream().synchronize()
                seconds = await stopwatch(lambda: transfer(offsets, rows))
                fixture.verify(blocks[rows] if to_gpu else stored[stored_rows], offsets)
                return float(blocks.size / seconds)

            return run

        def one_by_one(to_gpu: bool) -> StopwatchTrial:
            def transfer(offsets: Any, rows: Any) -> None:
                addresses = (
                    (blocks.data.ptr + rows * SCATTERED_BLOCK_BYTES).tolist(),
                    (view.data.ptr + offsets).tolist(),
                )
                stream, copy = cuda.get_current_stream(), cuda.runtime.memcpyAsync
                for to, origin in zip(*addresses[:: 1 if to_gpu else -1], strict=True):
                    copy(to, origin, SCATTERED_BLOCK_BYTES, cuda.runtime.memcpyDefault, stream.ptr)
                stream.synchronize()

            return trial(to_gpu, transfer)

        trials = {
            "to the GPU": trial(
                True, lambda at, rows: ctx.read_many(source, blocks, at, rows=rows)
            ),
            "from the GPU": trial(
                False, lambda at, rows: ctx.write_many(source, blocks, at, rows=rows)
            ),
            "to the GPU, a loop of cudaMemcpyAsync": one_by_one(True),
            "from the GPU, a loop of cudaMemcpyAsync": one_by_one(False),
        }
        _add_rates(results, await _rates_beside_the_bus(fixture, trials), at_least=85)
        for name in ("to the GPU", "from the GPU"):
            await add_urgent_latency(fixture, results, ctx, name, trials[name])


async def urgent_region_reads(fixture: BenchFixture, results: RowResults) -> None:
    """Send urgent reads of 64 KiB of a pinned region by name, one every 2 ms.

    Beside them are bulk reads of that region, and then of the warm file.

    Most of a read's time is spent in the call, on the copy and on Python with cold caches. The rest
    goes to waking the loop and to answering.
    """
    async with _region(fixture) as (ctx, source, view):

        def read(buffer: Any, offset: int) -> Any:
            return ctx.read(source, buffer, offset, priority="urgent")

        for name, origin, bulk_buffer in (
            ("region", source, fixture.buffer[: view.size]),
            ("file", fixture.path, fixture.buffer),
        ):
            found = await measure_mixed_load(
                fixture,
                bulk_buffer,
                functools.partial(ctx.read, origin, bulk_buffer),
                read,
                view.size,
            )
            results.add(f"beside a {name}: p50", found.p50_s, "ms")
            results.add(f"beside a {name}: p99", found.p99_s, "ms", at_most=0.5)
            results.add(f"beside a {name}: bulk", found.bulk_rate, "GB/s")


async def _rates_beside_the_bus(
    fixture: BenchFixture, trials: Mapping[str, Trial]
) -> dict[str, float]:
    """Return the median rates of the trials, and of the bus in both directions.

    The bus's copies use a buffer of their own, so that they overwrite no other trial's bytes.
    """
    spare = fixture.xp.empty(min(fixture.size, MAX_REGION_BYTES), np.uint8)
    ceilings = {
        "the bus, to the GPU": bus_trial(fixture, spare),
        "the bus, from the GPU": bus_trial(fixture, spare, False),
    }
    return await fixture.median_rates(
        {name: with_warm_up(each) for name, each in {**trials, **ceilings}.items()}
    )


def _add_rates(results: RowResults, rates: dict[str, float], at_least: float) -> None:
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    for direction in ("to the GPU", "from the GPU"):
        results.add(
            f"{direction} / the bus",
            rates[direction] / rates[f"the bus, {direction}"],
            "%",
            at_least=at_least,
        )
