"""Benchmarks of one large read, from the page cache to the GPU."""

import asyncio
import time

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import BenchFixture, Trial
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_trial, whole_file_trial, with_warm_up

BUSY_STEP_S = 0.005
BACK_TO_BACK = 4


async def warm_file_to_gpu(fixture: BenchFixture, results: RowResults) -> None:
    """Read the whole warm file to the GPU, beside KvikIO and the bus.

    KvikIO has the best of 2 to 32 threads and tasks of 1 to 16 MiB. The bus's rate is that of one
    copy of up to 1 GiB from pinned memory. Each turn of gpuio and of KvikIO is two runs, of which
    the second counts. The row also reports gpuio's staging memory, and the GPU memory that the
    first read has taken. gpuio allocates none for a read, but the driver takes some for its streams
    and pinned slots.

    Where the CPUs are the limit, one of gpuio's workers copies as fast as one of KvikIO's. But
    KvikIO at its best takes every core, and gpuio leaves two for urgent reads.
    """
    tuning = await _kvikio_baseline.tune(fixture)
    free_bytes = fixture.xp.cuda.runtime.memGetInfo
    async with gpuio.Context() as ctx:
        before = free_bytes()[0]
        await ctx.read(fixture.path, fixture.buffer)
        gpu_bytes_used = before - free_bytes()[0]
        with _kvikio_baseline.kvikio().CuFile(fixture.path) as file:
            peer = with_warm_up(
                fixture.read_trial(fixture.buffer, lambda: file.read(fixture.buffer))
            )
            ours = with_warm_up(whole_file_trial(fixture, ctx))
            rates = await fixture.median_rates(
                {"ours": ours, "peer": peer, "bus": bus_trial(fixture, fixture.buffer)}
            )
        staging = ctx.stats()["memory"]["staging_bytes"]
    results.add("gpuio", rates["ours"], "GB/s")
    results.add(str(tuning), rates["peer"], "GB/s")
    results.add("the bus, from pinned memory", rates["bus"], "GB/s")
    results.add("gpuio / the bus", rates["ours"] / rates["bus"], "%")
    results.add("gpuio / KvikIO", rates["ours"] / rates["peer"], "x", at_least=1.05)
    results.add("staging", staging, "MiB", at_most=256)
    results.add("free GPU memory lost", gpu_bytes_used, "MiB")


async def warm_file_on_busy_loop(fixture: BenchFixture, results: RowResults) -> None:
    """Read the whole warm file while the event loop runs Python in steps of 5 ms.

    The ceiling is the same read on an idle loop.
    """

    async def read_while_busy() -> None:
        async def compute() -> None:
            while True:
                until = time.perf_counter() + BUSY_STEP_S
                while time.perf_counter() < until:
                    pass
                await asyncio.sleep(0)

        computing = asyncio.create_task(compute())
        try:
            await ctx.read(fixture.path, fixture.buffer)
        finally:
            computing.cancel()

    async with gpuio.Context() as ctx:
        busy = fixture.read_trial(fixture.buffer, read_while_busy)
        rates = await fixture.median_rates({"idle": whole_file_trial(fixture, ctx), "busy": busy})
    results.add("busy loop", rates["busy"], "GB/s")
    results.add("idle loop", rates["idle"], "GB/s")
    results.add("busy / idle", rates["busy"] / rates["idle"], "%", at_least=85)


async def warm_file_on_two_cores(fixture: BenchFixture, results: RowResults) -> None:
    """Read the whole warm file in a process that has two cores, beside KvikIO.

    KvikIO has the best of 2 to 32 threads and tasks of 1 to 16 MiB. gpuio is timed for one read,
    and for four reads back to back. After each of its runs the row waits until the page cache is
    unpinned, since that would slow the next run.
    """

    async def read_back_to_back() -> None:
        for _ in range(BACK_TO_BACK):
            await ctx.read(fixture.path, fixture.buffer)

    def then_wait_for_unpin(trial: Trial) -> Trial:
        """Wait after a trial for gpuio to unpin the page cache, which would slow the next."""

        async def run() -> float:
            rate = await trial()
            while ctx.stats()["memory"]["pinned_page_cache_bytes"]:
                await asyncio.sleep(0.01)
            return rate

        return run

    tuning = await _kvikio_baseline.tune(fixture)
    async with gpuio.Context() as ctx:
        with _kvikio_baseline.kvikio().CuFile(fixture.path) as file:
            trials = {
                "ours": then_wait_for_unpin(whole_file_trial(fixture, ctx)),
                "loop": then_wait_for_unpin(fixture.read_trial(fixture.buffer, read_back_to_back)),
                "peer": with_warm_up(
                    fixture.read_trial(fixture.buffer, lambda: file.read(fixture.buffer))
                ),
            }
            rates = await fixture.median_rates(trials)
    results.add("gpuio", rates["ours"], "GB/s")
    results.add(f"gpuio, {BACK_TO_BACK} reads back to back", BACK_TO_BACK * rates["loop"], "GB/s")
    results.add(str(tuning), rates["peer"], "GB/s")
    results.add("gpuio / KvikIO", rates["ours"] / rates["peer"], "x", at_least=2)
