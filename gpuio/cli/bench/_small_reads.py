"""Benchmarks of many small reads from the page cache, each of which is a request."""

import asyncio
import contextlib
import functools
import importlib.util
import itertools
import os
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import BenchFixture, KiB, Stopwatch, StopwatchTrial, timed
from gpuio.cli.bench._load_generator import add_urgent_latency
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_if_gpu

TASKS = 64
SMALL_BLOCK_BYTES, MEDIUM_BLOCK_BYTES = 4 * KiB, 256 * KiB
READS_PER_SAMPLE = 8

AsyncRead = Callable[[Any, Any], Awaitable[object]]


class _TaskReads:
    """Makes trials in which many tasks read random blocks. Their rates are in reads per second.

    With `one_block`, each task reads one block into one buffer over and over. Both then stay in the
    CPU's caches, so that little is left but the library's own cost.
    """

    def __init__(self, fixture: BenchFixture, block_bytes: int, one_block: bool = False) -> None:
        count = min(fixture.settings.samples * READS_PER_SAMPLE, fixture.size // block_bytes)
        count = max(count, TASKS)
        self._fixture, self._repeats = fixture, count // TASKS if one_block else 1
        self._rows = fixture.xp.empty((TASKS if one_block else count, block_bytes), np.uint8)
        self._buffers = list(self._rows)

    def gpuio_trials(self, ctx: gpuio.Context, handle: gpuio.Handle) -> dict[str, StopwatchTrial]:
        return {
            "on a handle": self.trial(handle.read),
            "by name": self.trial(functools.partial(ctx.read, self._fixture.path)),
        }

    def trial(
        self, read: AsyncRead, offset_first: bool = False, as_memoryviews: bool = False
    ) -> StopwatchTrial:
        """Make a trial of `read`, which takes a buffer and an offset, or else the reverse."""
        fixture, rows = self._fixture, self._rows
        buffers = [each.data for each in self._buffers] if as_memoryviews else self._buffers

        async def task(firsts: list[Any], seconds: list[Any]) -> None:
            for first, second in zip(firsts, seconds, strict=True):
                await read(first, second)

        async def run(stopwatch: Stopwatch = timed) -> float:
            offsets = fixture.random_offsets(*rows.shape).tolist()
            arguments = (offsets, buffers) if offset_first else (buffers, offsets)
            shares = [
                [each[start::TASKS] * self._repeats for each in arguments] for start in range(TASKS)
            ]
            fixture.clear(rows)
            elapsed_s = await stopwatch(lambda: asyncio.gather(*itertools.starmap(task, shares)))
            fixture.verify(rows, offsets)
            return len(rows) * self._repeats / elapsed_s

        return run


async def small_reads_to_gpu(fixture: BenchFixture, results: RowResults) -> None:
    """Read random blocks of 4 KiB to the GPU from 64 tasks, on a handle and by name.

    The peer is KvikIO's `read` under `asyncio.to_thread`. gpuio goes first, because KvikIO's
    threads leave CUDA streams behind.

    The limit is the loop's one thread, and no single step dominates. Asking the caller's stream,
    finding the buffer, queueing the read and running its coroutine each take about as long, and
    most of the rest goes to asyncio's future and task.
    """
    reads = _TaskReads(fixture, SMALL_BLOCK_BYTES)
    async with gpuio.Context() as ctx, ctx.open(fixture.path) as handle:
        trials = reads.gpuio_trials(ctx, handle)
        rates = await fixture.median_rates(trials)
        results.add("on a handle", rates["on a handle"], "k/s", at_least=150)
        await add_urgent_latency(fixture, results, ctx, "on a handle", trials["on a handle"])
    # A read this small skips KvikIO's pool, so its settings make no difference.
    with _kvikio_baseline.kvikio().CuFile(fixture.path) as file:
        peer = reads.trial(
            lambda buffer, offset: asyncio.to_thread(file.read, buffer, None, offset)
        )
        rates |= await fixture.median_rates({"peer": peer})
    _add_rates(results, rates, "to_thread(KvikIO read)", speedup_bar=8)


async def medium_reads_to_gpu(fixture: BenchFixture, results: RowResults) -> None:
    """Read random blocks of 256 KiB to the GPU from 64 tasks, on a handle and by name."""
    reads = _TaskReads(fixture, MEDIUM_BLOCK_BYTES)
    async with gpuio.Context() as ctx, ctx.open(fixture.path) as handle:
        trials = reads.gpuio_trials(ctx, handle)
        rates = await fixture.median_rates({**trials, **bus_if_gpu(fixture)})
        for name in trials:
            results.add(name, rates[name] * MEDIUM_BLOCK_BYTES, "GB/s", at_least=20)
        if fixture.settings.gpu:
            results.add("the bus", rates["the bus"], "GB/s")
        await add_urgent_latency(fixture, results, ctx, "on a handle", trials["on a handle"])


async def small_reads_to_host(fixture: BenchFixture, results: RowResults) -> None:
    """Read random blocks of 4 KiB to host memory from 64 tasks, on a handle and by name.

    The peers are `os.preadv` under `asyncio.to_thread`, and turbofile if it is installed. turbofile
    gets arrays or memoryviews, whichever is quicker. It is also compared with gpuio where each task
    reads one block over and over, which leaves little but each library's own cost.

    gpuio makes three system calls where turbofile makes one. One asks the page cache, so that a
    miss cannot make the loop wait for the disk, and one checks for a truncation.
    """
    fixture = fixture.on_host()
    reads = _TaskReads(fixture, SMALL_BLOCK_BYTES)
    async with gpuio.Context() as ctx, ctx.open(fixture.path) as handle:
        with open(fixture.path, "rb") as file:
            fd, trials = file.fileno(), reads.gpuio_trials(ctx, handle)
            peer = reads.trial(
                lambda buffer, offset: asyncio.to_thread(os.preadv, fd, [buffer], offset)
            )
            rates = await fixture.median_rates({**trials, "peer": peer})
        results.add("on a handle", rates["on a handle"], "k/s")
        _add_rates(results, rates, "to_thread(os.preadv)", speedup_bar=4)
        await _add_times_beside_turbofile(fixture, results, handle)
        await add_urgent_latency(fixture, results, ctx, "on a handle", trials["on a handle"])


async def _add_times_beside_turbofile(
    fixture: BenchFixture, results: RowResults, handle: gpuio.Handle
) -> None:
    """Record the time of each read. turbofile gets arrays or memoryviews, whichever is quicker."""
    async with contextlib.AsyncExitStack() as stack:
        file = None
        if importlib.util.find_spec("turbofile"):
            turbofile = importlib.import_module("turbofile")
            file = await stack.enter_async_context(turbofile.open(fixture.path, "rb"))
        else:
            results.notes.append("turbofile is not installed. It needs Python 3.12 or later.")
        for name, one_block in (("random blocks", False), ("one block for each task", True)):
            reads = _TaskReads(fixture, SMALL_BLOCK_BYTES, one_block)
            trials = {"gpuio": reads.trial(handle.read)}
            if file:
                trials["arrays"] = reads.trial(file.readinto_at, offset_first=True)
                trials["views"] = reads.trial(
                    file.readinto_at, offset_first=True, as_memoryviews=True
                )
            rates = await fixture.median_rates(trials)
            ours = rates.pop("gpuio")
            results.add(f"{name}: on a handle", 1 / ours, "us")
            if file:
                results.add(f"{name}: turbofile", 1 / max(rates.values()), "us")
                results.add(f"{name}: handle / that", max(rates.values()) / ours, "x", at_most=2.5)


def _add_rates(results: RowResults, rates: dict[str, float], peer: str, speedup_bar: int) -> None:
    results.add("by name", rates["by name"], "k/s")
    results.add(peer, rates["peer"], "k/s")
    results.add("handle / peer", rates["on a handle"] / rates["peer"], "x", at_least=speedup_bar)
