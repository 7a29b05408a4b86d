"""Rows H, I and K: many small reads."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import KiB, Rig, Trial, timed
from gpuio.cli.bench._report import Results
from gpuio.cli.bench._subprocesses import in_new_process

TASKS = 64
BLOCK_BYTES = 4 * KiB
READS_PER_SAMPLE = 8
PIECES = 65536
PIECES_PER_S = {4 * KiB: 5, 512: 11}  # the bars, in millions

Read = Callable[[Any, int], Awaitable[object]]


async def to_gpu(rig: Rig, results: Results) -> None:
    await in_new_process(_to_gpu, rig, results)


async def _to_gpu(rig: Rig, results: Results) -> None:
    trial = _tasks(rig, rig.xp)
    async with gpuio.Context() as ctx, ctx.open(rig.path) as handle:
        by_name = functools.partial(ctx.read, rig.path)
        rates = await rig.medians({"handle": trial(handle.read), "name": trial(by_name)})
    # A read this small skips KvikIO's pool, so its settings make no difference.
    with _kvikio_baseline.kvikio().CuFile(rig.path) as file:
        peer = trial(lambda buffer, offset: asyncio.to_thread(file.read, buffer, None, offset))
        rates |= await rig.medians({"peer": peer})
    _add_rates(results, rates, "to_thread(KvikIO read)", times=8)


async def to_host(rig: Rig, results: Results) -> None:
    await in_new_process(_to_host, Rig(rig.settings._replace(gpu=False)), results)


async def _to_host(rig: Rig, results: Results) -> None:
    trial = _tasks(rig, np)
    async with gpuio.Context() as ctx, ctx.open(rig.path) as handle:
        with open(rig.path, "rb") as file:
            fd = file.fileno()
            trials = {
                "handle": trial(handle.read),
                "name": trial(functools.partial(ctx.read, rig.path)),
                "peer": trial(lambda buffer, at: asyncio.to_thread(os.preadv, fd, [buffer], at)),
            }
            rates = await rig.medians(trials)
    _add_rates(results, rates, "to_thread(os.preadv)", times=4)


async def scattered(rig: Rig, results: Results) -> None:
    async with gpuio.Context() as ctx, ctx.open(rig.path) as handle:
        for nbytes, bar in PIECES_PER_S.items():
            table = np.memmap(rig.path, np.uint8, "r").reshape(-1, nbytes)
            blocks = rig.xp.empty((PIECES, nbytes), np.uint8)
            trials = {
                "name": gathering(rig, blocks, functools.partial(ctx.read_many, rig.path)),
                "handle": gathering(rig, blocks, handle.read_many),
                "peer": gathering(rig, blocks, functools.partial(_from_memmap, rig, table)),
            }
            rates = await rig.medians(trials)
            results.add(f"{nbytes} B, by name", rates["name"], "M/s", at_least=bar)
            results.add(f"{nbytes} B, on a handle", rates["handle"], "M/s")
            results.add(f"{nbytes} B, cupy.asarray(memmap[ids])", rates["peer"], "M/s")


def _tasks(rig: Rig, xp: Any) -> Callable[[Read], Trial]:
    count = max(rig.settings.samples * READS_PER_SAMPLE, TASKS)
    rows = xp.empty((count, BLOCK_BYTES), np.uint8)
    buffers = list(rows)

    async def trial(read: Read) -> float:
        async def task(reads: list[tuple[Any, int]]) -> None:
            for buffer, offset in reads:
                await read(buffer, offset)

        offsets = rig.offsets(count, BLOCK_BYTES)
        reads = list(zip(buffers, offsets.tolist(), strict=True))
        shares = [reads[first::TASKS] for first in range(TASKS)]
        rig.wipe(rows)
        seconds = await timed(lambda: asyncio.gather(*map(task, shares)))
        rig.verify(rows, offsets)
        return count / seconds

    return lambda read: functools.partial(trial, read)


def _add_rates(results: Results, rates: dict[str, float], name: str, times: int) -> None:
    results.add("on a handle", rates["handle"], "k/s")
    results.add("by name", rates["name"], "k/s")
    results.add(name, rates["peer"], "k/s")
    results.add("handle / peer", rates["handle"] / rates["peer"], "x", at_least=times)


def gathering(rig: Rig, blocks: Any, read_many: Callable[..., Any]) -> Trial:
    count, nbytes = blocks.shape

    async def trial() -> float:
        offsets, rows = rig.offsets(count, nbytes), rig.random.permutation(count)
        rig.wipe(blocks)
        seconds = await timed(lambda: read_many(blocks, offsets, rows=rows))
        rig.verify(blocks, offsets[np.argsort(rows)])
        return float(count / seconds)

    return trial


def _from_memmap(rig: Rig, table: Any, blocks: Any, offsets: Any, rows: Any) -> None:
    blocks[rig.xp.asarray(rows)] = rig.xp.asarray(table[offsets // table.shape[1]])
    rig.settle()
