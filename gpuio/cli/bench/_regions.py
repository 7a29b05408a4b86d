"""Rows L to N: a pinned region, which holds the start of the file."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._bulk_reads import bus, in_stride
from gpuio.cli.bench._fixture import GiB, KiB, Rig, Trial, timed
from gpuio.cli.bench._latency import mix
from gpuio.cli.bench._report import Results

MAX_BYTES = GiB
BLOCKS, BLOCK_BYTES = 4096, 32 * KiB


@contextlib.asynccontextmanager
async def _region(rig: Rig) -> AsyncIterator[tuple[gpuio.Context, str, Any]]:
    """A context, the region's name, and a view of it that the GPU can check and wipe."""
    source = f"mem://localhost/gpuio-bench-{os.getpid()}?pin=true&fallback=false"
    async with gpuio.Context() as ctx:
        view = await ctx.map(source, min(rig.size, MAX_BYTES), create=True)
        await ctx.read(rig.path, view)
        yield ctx, source, view


async def whole(rig: Rig, results: Results) -> None:
    async with _region(rig) as (ctx, source, view):
        buffer = rig.big[: view.size]
        trials = {
            "to the GPU": rig.filling(buffer, lambda: ctx.read(source, buffer)),
            "from the GPU": rig.filling(view, lambda: ctx.write(source, buffer)),
        }
        _add(results, await _beside_the_bus(rig, trials), at_least=95)


async def scattered(rig: Rig, results: Results) -> None:
    async with _region(rig) as (ctx, source, view):
        stored, cuda = view.reshape(-1, BLOCK_BYTES), rig.xp.cuda
        count = min(BLOCKS, len(stored))
        blocks = rig.big[: count * BLOCK_BYTES].reshape(count, -1)

        def trial(to_gpu: bool, move: Callable[[Any, Any], Any]) -> Trial:
            async def run() -> float:
                places, rows = (
                    rig.random.permutation(len(stored))[:count],
                    rig.random.permutation(count),
                )
                offsets = places * BLOCK_BYTES
                if to_gpu:
                    rig.wipe(blocks)
                else:
                    blocks[rows], stored[places] = stored[places], 0
                    cuda.get_current_stream().synchronize()
                seconds = await timed(lambda: move(offsets, rows))
                rig.verify(blocks[rows] if to_gpu else stored[places], offsets)
                return float(blocks.size / seconds)

            return run

        def one_by_one(to_gpu: bool) -> Trial:
            def move(offsets: Any, rows: Any) -> None:
                ends = (
                    (blocks.data.ptr + rows * BLOCK_BYTES).tolist(),
                    (view.data.ptr + offsets).tolist(),
                )
                stream, copy = cuda.get_current_stream(), cuda.runtime.memcpyAsync
                for to, origin in zip(*ends[:: 1 if to_gpu else -1], strict=True):
                    copy(to, origin, BLOCK_BYTES, cuda.runtime.memcpyDefault, stream.ptr)
                stream.synchronize()

            return trial(to_gpu, move)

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
        _add(results, await _beside_the_bus(rig, trials), at_least=80)


async def urgent(rig: Rig, results: Results) -> None:
    async with _region(rig) as (ctx, source, view):

        def read(buffer: Any, offset: int) -> Any:
            return ctx.read(source, buffer, offset, priority="urgent")

        for name, origin, big in (
            ("region", source, rig.big[: view.size]),
            ("file", rig.path, rig.big),
        ):
            found = await mix(rig, big, functools.partial(ctx.read, origin, big), read, view.size)
            results.add(f"beside a {name}: p50", found.p50_s, "ms")
            results.add(f"beside a {name}: p99", found.p99_s, "ms", at_most=0.5)
            results.add(f"beside a {name}: bulk", found.bulk_rate, "GB/s")


async def _beside_the_bus(rig: Rig, trials: dict[str, Trial]) -> dict[str, float]:
    """The bus's copies have a buffer of their own, so that they spoil no other's bytes."""
    spare = rig.xp.empty(min(rig.size, MAX_BYTES), np.uint8)
    ceilings = {
        "the bus, to the GPU": bus(rig, spare),
        "the bus, from the GPU": bus(rig, spare, False),
    }
    return await rig.medians({name: in_stride(each) for name, each in (trials | ceilings).items()})


def _add(results: Results, rates: dict[str, float], at_least: float) -> None:
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    for way in ("to the GPU", "from the GPU"):
        results.add(
            f"{way} / the bus", rates[way] / rates[f"the bus, {way}"], "%", at_least=at_least
        )
