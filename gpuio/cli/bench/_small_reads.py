"""Benchmarks of many small reads from the page cache."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import BenchFixture, KiB, Trial, timed
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._subprocesses import in_new_process
from gpuio.cli.bench._trials import read_many_trial

TASKS = 64
SMALL_BLOCK_BYTES = 4 * KiB
READS_PER_SAMPLE = 8
SCATTERED_PIECES = 65536
PIECE_RATE_BARS = {4 * KiB: 5, 512: 11}
"""For each size of a piece, the millions of pieces per second that gpuio should reach."""

AsyncRead = Callable[[Any, int], Awaitable[object]]


async def small_reads_to_gpu(fixture: BenchFixture, results: RowResults) -> None:
    """Read small blocks to the GPU from many tasks, beside KvikIO on threads (row H)."""
    await in_new_process(_small_reads_to_gpu, fixture, results)


async def _small_reads_to_gpu(fixture: BenchFixture, results: RowResults) -> None:
    trial = _make_task_trials(fixture, fixture.xp)
    async with gpuio.Context() as ctx, ctx.open(fixture.path) as handle:
        by_name = functools.partial(ctx.read, fixture.path)
        rates = await fixture.median_rates({"handle": trial(handle.read), "name": trial(by_name)})
    # A read this small skips KvikIO's pool, so its settings make no difference.
    with _kvikio_baseline.kvikio().CuFile(fixture.path) as file:
        peer = trial(lambda buffer, offset: asyncio.to_thread(file.read, buffer, None, offset))
        rates |= await fixture.median_rates({"peer": peer})
    _add_rates(results, rates, "to_thread(KvikIO read)", speedup_bar=8)


async def small_reads_to_host(fixture: BenchFixture, results: RowResults) -> None:
    """Read small blocks to the host from many tasks, beside `preadv` on threads (row K)."""
    await in_new_process(
        _small_reads_to_host, BenchFixture(fixture.settings._replace(gpu=False)), results
    )


async def _small_reads_to_host(fixture: BenchFixture, results: RowResults) -> None:
    trial = _make_task_trials(fixture, np)
    async with gpuio.Context() as ctx, ctx.open(fixture.path) as handle:
        with open(fixture.path, "rb") as file:
            fd = file.fileno()
            trials = {
                "handle": trial(handle.read),
                "name": trial(functools.partial(ctx.read, fixture.path)),
                "peer": trial(
                    lambda buffer, offset: asyncio.to_thread(os.preadv, fd, [buffer], offset)
                ),
            }
            rates = await fixture.median_rates(trials)
    _add_rates(results, rates, "to_thread(os.preadv)", speedup_bar=4)


async def scattered_pieces(fixture: BenchFixture, results: RowResults) -> None:
    """Read many small pieces with `read_many`, beside indexing a memmap (row I)."""
    async with gpuio.Context() as ctx, ctx.open(fixture.path) as handle:
        for nbytes, bar in PIECE_RATE_BARS.items():
            table = np.memmap(fixture.path, np.uint8, "r").reshape(-1, nbytes)
            blocks = fixture.xp.empty((SCATTERED_PIECES, nbytes), np.uint8)
            trials = {
                "name": read_many_trial(
                    fixture, blocks, functools.partial(ctx.read_many, fixture.path)
                ),
                "handle": read_many_trial(fixture, blocks, handle.read_many),
                "peer": read_many_trial(
                    fixture, blocks, functools.partial(_from_memmap, fixture, table)
                ),
            }
            rates = await fixture.median_rates(trials)
            results.add(f"{nbytes} B, by name", rates["name"], "M/s", at_least=bar)
            results.add(f"{nbytes} B, on a handle", rates["handle"], "M/s")
            results.add(f"{nbytes} B, cupy.asarray(memmap[ids])", rates["peer"], "M/s")


def _make_task_trials(fixture: BenchFixture, xp: Any) -> Callable[[AsyncRead], Trial]:
    """Return a function that makes a trial in which many tasks call a given read function."""
    count = max(fixture.settings.samples * READS_PER_SAMPLE, TASKS)
    rows = xp.empty((count, SMALL_BLOCK_BYTES), np.uint8)
    buffers = list(rows)

    async def trial(read: AsyncRead) -> float:
        async def task(reads: list[tuple[Any, int]]) -> None:
            for buffer, offset in reads:
                await read(buffer, offset)

        offsets = fixture.random_offsets(count, SMALL_BLOCK_BYTES)
        reads = list(zip(buffers, offsets.tolist(), strict=True))
        shares = [reads[first::TASKS] for first in range(TASKS)]
        fixture.clear(rows)
        seconds = await timed(lambda: asyncio.gather(*map(task, shares)))
        fixture.verify(rows, offsets)
        return count / seconds

    return lambda read: functools.partial(trial, read)


def _add_rates(results: RowResults, rates: dict[str, float], name: str, speedup_bar: int) -> None:
    results.add("on a handle", rates["handle"], "k/s")
    results.add("by name", rates["name"], "k/s")
    results.add(name, rates["peer"], "k/s")
    results.add("handle / peer", rates["handle"] / rates["peer"], "x", at_least=speedup_bar)


def _from_memmap(fixture: BenchFixture, table: Any, blocks: Any, offsets: Any, rows: Any) -> None:
    blocks[fixture.xp.asarray(rows)] = fixture.xp.asarray(table[offsets // table.shape[1]])
    fixture.synchronize()
