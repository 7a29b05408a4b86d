"""The benchmark of making thousands of small files."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gpuio
from gpuio._base.cgroup import usable_cores
from gpuio.cli.bench._fixture import BenchFixture, GiB, KiB
from gpuio.cli.bench._load_generator import add_urgent_latency
from gpuio.cli.bench._many_files import ManyFiles, request_each, share_out
from gpuio.cli.bench._report import RowResults

FILES, FILE_BYTES = 4096, 128 * KiB
POOL_THREADS = (1, 2, 4, 8, 16, 32)


async def write_new_files(fixture: BenchFixture, results: RowResults) -> None:
    """Write 4,096 new files of 128 KiB from host memory.

    gpuio uses one `write_many`, and then a `write` for each file, yielding to the loop every 0.25
    ms. The peer is a pool with the best of 1 to 32 threads, which open, write and rename. Nothing
    is synced.
    """
    fixture, count = fixture.on_host(), results.scale(fixture, FILES, "files", GiB)
    files = ManyFiles(fixture, count, FILE_BYTES)
    blocks, offsets = files.contents.copy(), np.zeros(count, np.int64)
    buffers = list(blocks)

    def by_pool(threads: int, paths: list[str]) -> None:
        def write(number: int) -> None:
            temporary = f"{paths[number]}.tmp"
            fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                os.write(fd, buffers[number])
            finally:
                os.close(fd)
            os.rename(temporary, paths[number])

        share_out(pool, threads, write, count)

    async with gpuio.Context() as ctx:
        ours = {
            "one write_many": files.write_trial(
                lambda paths: ctx.write_many(paths, blocks, offsets)
            ),
            "a write each": files.write_trial(
                lambda paths: request_each(lambda i: ctx.write(paths[i], buffers[i]), count)
            ),
        }
        with ThreadPoolExecutor(max(POOL_THREADS)) as pool:
            pools = {
                files.write_trial(functools.partial(by_pool, threads)): threads
                for threads in POOL_THREADS
                if threads <= 2 * usable_cores()
            }
            await next(reversed(pools))()  # This starts the threads.
            searched = {trial: await trial() for trial in pools}
            fastest = max(searched, key=searched.__getitem__)
            peer = f"a thread pool of {pools[fastest]}"
            rates = await fixture.median_rates({**ours, peer: fastest})
        for name, rate in rates.items():
            results.add(name, rate / FILE_BYTES, "k/s")
        for name, trial in ours.items():
            results.add(f"{name} / the pool", rates[name] / rates[peer], "x", at_least=1)
            await add_urgent_latency(fixture, results, ctx, name, trial)
