"""Rows A to C: a warm file to the GPU."""

import asyncio
import time
from typing import Any

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import GiB, Rig, Trial, timed
from gpuio.cli.bench._report import Results
from gpuio.cli.bench._subprocesses import in_new_process

BUSY_STEP_S = 0.005
BACK_TO_BACK = 4


def reading(rig: Rig, ctx: gpuio.Context) -> Trial:
    return rig.filling(rig.big, lambda: ctx.read(rig.path, rig.big))


async def warm_file(rig: Rig, results: Results) -> None:
    tuning = await _kvikio_baseline.tune(rig)
    free_bytes = rig.xp.cuda.runtime.memGetInfo
    async with gpuio.Context() as ctx:
        before = free_bytes()[0]
        await ctx.read(rig.path, rig.big)
        taken = before - free_bytes()[0]
        with _kvikio_baseline.kvikio().CuFile(rig.path) as file:
            peer = in_stride(rig.filling(rig.big, lambda: file.read(rig.big)))
            ours = in_stride(reading(rig, ctx))
            rates = await rig.medians({"ours": ours, "peer": peer, "bus": bus(rig, rig.big)})
        staging = ctx.stats()["memory"]["staging_bytes"]
    results.add("gpuio", rates["ours"], "GB/s")
    results.add(str(tuning), rates["peer"], "GB/s")
    results.add("the bus, from pinned memory", rates["bus"], "GB/s")
    results.add("gpuio / the bus", rates["ours"] / rates["bus"], "%")
    results.add("gpuio / KvikIO", rates["ours"] / rates["peer"], "x", at_least=1.05)
    results.add("staging", staging, "MiB", at_most=256)
    results.add("free GPU memory lost", taken, "MiB")


async def busy_loop(rig: Rig, results: Results) -> None:
    async def read_while_busy() -> None:
        async def compute() -> None:
            while True:
                until = time.perf_counter() + BUSY_STEP_S
                while time.perf_counter() < until:
                    pass
                await asyncio.sleep(0)

        computing = asyncio.create_task(compute())
        try:
            await ctx.read(rig.path, rig.big)
        finally:
            computing.cancel()

    async with gpuio.Context() as ctx:
        busy = rig.filling(rig.big, read_while_busy)
        rates = await rig.medians({"idle": reading(rig, ctx), "busy": busy})
    results.add("busy loop", rates["busy"], "GB/s")
    results.add("idle loop", rates["idle"], "GB/s")
    results.add("busy / idle", rates["busy"] / rates["idle"], "%", at_least=85)


async def two_cores(rig: Rig, results: Results) -> None:
    await in_new_process(_on_two_cores, rig, results, cores=2)


async def _on_two_cores(rig: Rig, results: Results) -> None:
    async def read_back_to_back() -> None:
        for _ in range(BACK_TO_BACK):
            await ctx.read(rig.path, rig.big)

    def then_resting(trial: Trial) -> Trial:
        """gpuio unpins the page cache after a read, which must not fall into another's time."""

        async def rested() -> float:
            rate = await trial()
            while ctx.stats()["memory"]["pinned_page_cache_bytes"]:
                await asyncio.sleep(0.01)
            return rate

        return rested

    tuning = await _kvikio_baseline.tune(rig)
    async with gpuio.Context() as ctx:
        with _kvikio_baseline.kvikio().CuFile(rig.path) as file:
            trials = {
                "ours": then_resting(reading(rig, ctx)),
                "loop": then_resting(rig.filling(rig.big, read_back_to_back)),
                "peer": in_stride(rig.filling(rig.big, lambda: file.read(rig.big))),
            }
            rates = await rig.medians(trials)
    results.add("gpuio", rates["ours"], "GB/s")
    results.add(f"gpuio, {BACK_TO_BACK} reads back to back", BACK_TO_BACK * rates["loop"], "GB/s")
    results.add(str(tuning), rates["peer"], "GB/s")
    results.add("gpuio / KvikIO", rates["ours"] / rates["peer"], "x", at_least=2)


def in_stride(trial: Trial) -> Trial:
    """Counts the second of two runs, so that no contender starts cold after another's turn."""

    async def second() -> float:
        await trial()
        return await trial()

    return second


def bus(rig: Rig, buffer: Any, to_gpu: bool = True) -> Trial:
    cuda, nbytes = rig.xp.cuda, min(rig.size, GiB)
    pinned = cuda.PinnedMemory(nbytes)

    def copy() -> None:
        start = buffer.data.copy_from_host_async if to_gpu else buffer.data.copy_to_host_async
        start(pinned.ptr, nbytes)
        cuda.get_current_stream().synchronize()

    async def trial() -> float:
        return nbytes / await timed(copy)

    return trial
