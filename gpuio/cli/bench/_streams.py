"""Benchmarks of streams of the warm file."""

import asyncio
import functools
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._compute import make_compute_step
from gpuio.cli.bench._fixture import (
    BenchFixture,
    MiB,
)
from gpuio.cli.bench._report import RowResults

STREAM_CHUNK_BYTES = 64 * MiB


async def _consume(fixture: BenchFixture, ctx: gpuio.Context, compute: Any = None) -> None:
    """Stream the file, and copy each chunk to the fixture's buffer so that it can be verified."""
    async for chunk in ctx.stream(
        fixture.path, chunk_bytes=min(STREAM_CHUNK_BYTES, fixture.size // 8)
    ):
        fixture.buffer[chunk.offset : chunk.offset + chunk.data.size] = chunk.data
        if compute:
            compute(chunk.data.size)
    fixture.synchronize()


def _context(fixture: BenchFixture) -> gpuio.Context:
    return gpuio.Context(device="cuda" if fixture.settings.gpu else "cpu")


async def stream_beside_compute(fixture: BenchFixture, results: RowResults) -> None:
    """Stream the warm file in chunks of 64 MiB, with as much compute as IO.

    The time is divided by that of the IO alone, so perfect overlap gives 1 and none gives 2. It
    includes a copy of each chunk, by which the row verifies the bytes.

    That copy and the wait for the first chunk are most of what is added. A greater `depth` has
    gained nothing.
    """
    compute, rates = make_compute_step(fixture), []

    async def overlapped() -> float:
        """Return the time with compute over that of the IO alone, measured just before it."""
        read = fixture.read_trial(fixture.buffer, lambda: ctx.read(fixture.path, fixture.buffer))
        rates.append(
            rate := max(
                await read(),
                await fixture.read_trial(fixture.buffer, lambda: _consume(fixture, ctx))(),
            )
        )
        busy = functools.partial(_consume, fixture, ctx, lambda nbytes: compute(nbytes / rate))
        return rate / await fixture.read_trial(fixture.buffer, busy)()

    async with _context(fixture) as ctx:
        ratio = (await fixture.median_rates({"": overlapped}))[""]
    results.add("the IO alone", float(np.median(rates[1:])), "GB/s")
    results.add("time with compute / IO alone", ratio, "x", at_most=1.1)


async def three_streams(fixture: BenchFixture, results: RowResults) -> None:
    """Run three streams of the warm file at once, and again with one whose consumer has stopped.

    Their total rate is compared with that of one stream.
    """

    async def together(running: int, stalled: int) -> float:
        idle = [
            aiter(ctx.stream(fixture.path, chunk_bytes=min(STREAM_CHUNK_BYTES, fixture.size // 8)))
            for _ in range(stalled)
        ]

        def consume() -> Any:
            return asyncio.gather(
                *(_consume(fixture, ctx) for _ in range(running)), *map(anext, idle)
            )

        return running * await fixture.read_trial(fixture.buffer, consume)()

    cases = {"one": (1, 0), "three": (3, 0), "three, of which one stalls": (2, 1)}
    async with _context(fixture) as ctx:
        rates = await fixture.median_rates(
            {name: functools.partial(together, *case) for name, case in cases.items()}
        )
    results.add("one", one := rates.pop("one"), "GB/s")
    for name, rate in rates.items():
        results.add(f"{name} / one", rate / one, "%", at_least=90)
