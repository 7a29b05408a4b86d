"""Benchmarks of a paged KV cache that keeps each block in a file.

Each layer is an array with a page for each block. A block's file holds its page of every layer.
"""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import gpuio
from gpuio._base.cgroup import usable_cores
from gpuio.cli.bench._cuda_baseline import PlainCuda
from gpuio.cli.bench._fixture import (
    BenchFixture,
    GiB,
    Stopwatch,
    StopwatchTrial,
    Trial,
    timed,
)
from gpuio.cli.bench._load_generator import add_urgent_latency
from gpuio.cli.bench._many_files import ManyFiles, request_each
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_if_gpu

BLOCKS, LAYERS = 1024, 64
TOKENS, HEADS, HEAD_SIZE = 16, 8, 128
PAGE_SHAPE = TOKENS, HEADS, HEAD_SIZE
PAGE_BYTES = TOKENS * HEADS * HEAD_SIZE * 2
FILE_BYTES = LAYERS * PAGE_BYTES


class _PagedCache:
    """The layers of a cache, in which file `i` belongs to the block `rows[i]`.

    A page's axes are token, head and channel. With `head_first`, the heads are outermost in memory.
    """

    def __init__(self, fixture: BenchFixture, blocks: int, head_first: bool = False) -> None:
        self._fixture = fixture
        page = (HEADS, TOKENS, HEAD_SIZE) if head_first else PAGE_SHAPE
        # Integers stand in for 16-bit floats, whose NaNs a copy need not keep bit for bit.
        self._memory = [fixture.xp.empty((blocks, *page), np.int16) for _ in range(LAYERS)]
        self.layers = [each.swapaxes(1, 2) if head_first else each for each in self._memory]
        self.rows = fixture.random.permutation(blocks)
        self.offsets = np.repeat(np.arange(LAYERS)[:, None] * PAGE_BYTES, blocks, axis=1)
        self._page_starts = self.offsets + np.argsort(self.rows) * FILE_BYTES
        """For each page of each layer, where the fixture's file has its bytes."""

    def fill(self) -> None:
        """Give the cache the bytes that its files should get."""
        for layer, starts in zip(self.layers, self._page_starts, strict=True):
            pages = self._fixture.pieces(starts, PAGE_BYTES)
            layer[...] = pages.view(layer.dtype).reshape(layer.shape)
        self._fixture.synchronize()

    def read_trial(self, read: Callable[[], Any]) -> StopwatchTrial:
        """Make a trial of `read`, which fills the cache from its files."""
        fixture = self._fixture

        async def trial(stopwatch: Stopwatch = timed) -> float:
            for memory in self._memory:
                fixture.clear(memory)
            seconds = await stopwatch(read)
            for layer, starts in zip(self.layers, self._page_starts, strict=True):
                pages = fixture.xp.ascontiguousarray(layer).reshape(len(layer), -1)
                fixture.verify(pages.view(np.uint8), starts)
            return len(self.rows) * FILE_BYTES / seconds

        return trial


async def read_in_one_request(fixture: BenchFixture, results: RowResults) -> None:
    """Fill a paged KV cache from 1,024 warm files of 2 MiB, with one `read_many`.

    The cache has 64 layers, whose pages have 16 tokens, 8 heads and 128 channels of 2 bytes. A file
    holds one block's page of every layer. *Head first* is a cache whose heads are outermost in
    memory. The peer, *plain CUDA*, is a C program with its best number of threads, each with two
    pinned slots and a kernel that moves a file's pages.
    """
    files = _block_files(fixture, results)
    cache, head_first = (_PagedCache(fixture, len(files.contents), each) for each in (False, True))

    def by_gpuio(cache: _PagedCache) -> StopwatchTrial:
        return cache.read_trial(
            lambda: ctx.read_many(paths, cache.layers, cache.offsets, rows=cache.rows)
        )

    async with gpuio.Context() as ctx:
        with files.written() as paths:
            ours = {"gpuio": by_gpuio(cache), "gpuio, head first": by_gpuio(head_first)}
            ceilings = await _plain_cuda_if_gpu(
                fixture, cache, lambda move: cache.read_trial(lambda: move(paths, to_gpu=True))
            )
            rates = await fixture.median_rates({**ours, **ceilings, **bus_if_gpu(fixture)})
            _add_rates(results, rates, at_least=40)
            await add_urgent_latency(fixture, results, ctx, "gpuio", ours["gpuio"])


async def read_file_by_file(fixture: BenchFixture, results: RowResults) -> None:
    """Fill the cache of `kv-read` with a request for each file, and time the calls themselves.

    The layers are CuPy's arrays, and then PyTorch's. The caller yields to the loop every 0.25 ms.

    The urgent reads beside it wait mostly for Python's garbage collections, which thousands of
    outstanding requests cause.
    """
    files = _block_files(fixture, results)
    cache = _PagedCache(fixture, len(files.contents))
    column, rows = cache.offsets[:, :1].copy(), cache.rows[:, None].tolist()
    # What a call must check of its 64 buffers depends on their framework.
    frameworks = {"CuPy" if fixture.settings.gpu else "NumPy": cache.layers}
    if importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        if torch.cuda.is_available() or not fixture.settings.gpu:
            frameworks["PyTorch"] = [torch.from_dlpack(layer) for layer in cache.layers]
    call_times_s: dict[str, list[float]] = {name: [] for name in frameworks}

    def start(name: str, number: int) -> Any:
        started = time.perf_counter()
        request = ctx.read_many(paths[number], frameworks[name], column, rows=rows[number])
        call_times_s[name].append(time.perf_counter() - started)
        return request

    def trial(name: str) -> StopwatchTrial:
        return cache.read_trial(lambda: request_each(functools.partial(start, name), len(rows)))

    async with gpuio.Context() as ctx:
        with files.written() as paths:
            ours = {name: trial(name) for name in frameworks}
            rates = await fixture.median_rates({**ours, **bus_if_gpu(fixture)})
            for name, rate in rates.items():
                results.add(name, rate, "GB/s", at_least=15 if name in ours else None)
            for name, each in ours.items():
                results.add(f"{name}: in each call", statistics.median(call_times_s[name]), "us")
                await add_urgent_latency(fixture, results, ctx, name, each)


async def write_in_one_request(fixture: BenchFixture, results: RowResults) -> None:
    """Write the cache of `kv-read` to new files with one `write_many`, beside plain CUDA.

    Nothing is synced.
    """
    files = _block_files(fixture, results)
    cache, head_first = (_PagedCache(fixture, len(files.contents), each) for each in (False, True))

    def by_gpuio(cache: _PagedCache) -> StopwatchTrial:
        cache.fill()
        return files.write_trial(
            lambda paths: ctx.write_many(paths, cache.layers, cache.offsets, rows=cache.rows)
        )

    async with gpuio.Context() as ctx:
        ours = {"gpuio": by_gpuio(cache), "gpuio, head first": by_gpuio(head_first)}
        ceilings = await _plain_cuda_if_gpu(
            fixture, cache, lambda move: files.write_trial(lambda paths: move(paths, to_gpu=False))
        )
        bus = bus_if_gpu(fixture, to_gpu=False)
        _add_rates(results, await fixture.median_rates({**ours, **ceilings, **bus}), at_least=22)
        await add_urgent_latency(fixture, results, ctx, "gpuio", ours["gpuio"])


def _block_files(fixture: BenchFixture, results: RowResults) -> ManyFiles:
    return ManyFiles(fixture, results.scale(fixture, BLOCKS, "files", 2 * GiB), FILE_BYTES)


async def _plain_cuda_if_gpu(
    fixture: BenchFixture,
    cache: _PagedCache,
    make_trial: Callable[[Callable[..., float]], StopwatchTrial],
) -> dict[str, Trial]:
    """Return the trial of plain CUDA with its best number of threads, or none without a GPU."""
    if not fixture.settings.gpu:
        return {}

    async def own_time(work: Callable[[], float]) -> float:
        return work()

    cores = usable_cores()
    plain = PlainCuda(fixture, cache.layers, cache.rows, cores)
    trials = [
        functools.partial(make_trial(functools.partial(plain.move, threads)), own_time)
        for threads in sorted({max(cores * 3 // 4, 1), max(cores - 2, 1), cores})
    ]
    # A page's first two reads are slower than later ones.
    for _ in range(2):
        await trials[-1]()
    return {"plain CUDA": await fixture.fastest(trials)}


def _add_rates(results: RowResults, rates: dict[str, float], at_least: float) -> None:
    for name, rate in rates.items():
        results.add(name, rate, "GB/s", at_least=at_least if name == "gpuio" else None)
    if "plain CUDA" in rates:
        results.add("gpuio / plain CUDA", rates["gpuio"] / rates["plain CUDA"], "%")
