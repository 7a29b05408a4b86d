"""Benchmarks of kernels that index an on-demand array.

They have no peer, because no other library does this without a special driver.
"""

import functools
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._fixture import (
    WORD_BYTES,
    BenchFixture,
    KiB,
    MiB,
    Trial,
    WrongBytesError,
    timed,
)
from gpuio.cli.bench._report import RowResults

FAULT_PAGE_BYTES, WARP_THREADS, BLOCK_THREADS = 4 * KiB, 32, 256
RESIDENT_BYTES = 256 * MiB
PASSES = 8

SOURCE = """
#include <gpuio/device.cuh>

typedef unsigned long long Word;

// Each warp takes the first 32 words of a page.
extern "C" __global__ void fault(gpuio::array<Word> data, const long long *pages, long long count,
                                 Word *out, long long *ns) {
    const long long first = blockIdx.x * blockDim.x + threadIdx.x;
    for (long long i = first; i < count * 32; i += gridDim.x * blockDim.x) {
        const long long index = pages[i / 32] * 512 + i % 32, began = gpuio::detail::now_ns();
        out[i] = data[index];
        if (i % 32 == 0) ns[i / 32] = gpuio::detail::now_ns() - began;
    }
}

// `count` is a power of two and `step` is odd, so each word is read once.
template <class Array> __device__ void sum(Array data, long long count, Word step, Word *out) {
    const long long first = blockIdx.x * blockDim.x + threadIdx.x;
    Word total = 0;
    for (long long i = first; i < count; i += gridDim.x * blockDim.x)
        total += data[i * step & (count - 1)];
    out[first] = total;
}

extern "C" __global__ void sum_view(gpuio::array<Word> data, long long n, Word step, Word *out) {
    sum(data, n, step, out);
}

extern "C" __global__ void sum_plain(const Word *data, long long n, Word step, Word *out) {
    sum(data, n, step, out);
}
"""
STEPS = {"in order": 1, "scattered": 0x9E3779B97F4A7C15}


async def fault_latency(fixture: BenchFixture, results: RowResults) -> None:
    """Time each fault of a running kernel on warm pages of 4 KiB.

    The time is taken inside the kernel, by one warp whose faults come back to back.

    It is mostly the GPU's round trips over the bus.
    """
    with (
        fixture.blocking_context() as ctx,
        ctx.array(fixture.path, dtype=np.uint64, offset=0) as data,
    ):
        # The first round only warms up.
        for _ in range(2):
            _, each_s = await _run_faults(
                fixture, ctx, data, fixture.settings.samples, 1, WARP_THREADS
            )
    results.add("p50", float(np.percentile(each_s, 50)), "us", at_most=30)
    results.add("p99", float(np.percentile(each_s, 99)), "us")


async def fault_rate(fixture: BenchFixture, results: RowResults) -> None:
    """Count the faults per second of a grid that fills the GPU.

    It faults once on each page of the warm file, in a random order.

    The limit is the CPUs' copying, and after that the bus.
    """

    async def trial() -> float:
        count, blocks = fixture.size // FAULT_PAGE_BYTES, fixture.full_grid_blocks(BLOCK_THREADS)
        return (await _run_faults(fixture, ctx, data, count, blocks, BLOCK_THREADS))[0]

    with (
        fixture.blocking_context() as ctx,
        ctx.array(fixture.path, dtype=np.uint64, offset=0) as data,
    ):
        rate = (await fixture.median_rates({"gpuio": trial}))["gpuio"]
    results.add("faults", rate, "M/s", at_least=3)


async def second_pass(fixture: BenchFixture, results: RowResults) -> None:
    """Sum 256 MiB that a view already has, in order and scattered.

    The file fits in its view, and then it does not. The ceiling is the same kernel on an ordinary
    array.

    An atomic operation pins the page for each access. A view therefore has about the same rate on
    an H200 as on an H100, although the H200's ordinary arrays are faster.
    """
    count = 1 << (min(RESIDENT_BYTES, fixture.size // 2) // WORD_BYTES).bit_length() - 1
    plain = fixture.buffer[: count * WORD_BYTES]
    with fixture.blocking_context() as ctx:
        ctx.read(fixture.path, plain)
        for case, length in (("a file that fits", count), ("a part of a larger", None)):
            with (
                ctx.array(fixture.path, length, np.uint64, offset=0) as data,
                data.kernel_view(cache_bytes=count * WORD_BYTES * 5 // 4) as view,
            ):
                for order, step in STEPS.items():
                    sums = functools.partial(_sum_trial, fixture, plain.view(np.uint64), step)
                    trials = {"gpuio": sums("sum_view", view), "peer": sums("sum_plain", plain)}
                    rates = await fixture.median_rates(trials)
                    share = rates["gpuio"] / rates["peer"]
                    results.add(f"{case}, {order}: gpuio", rates["gpuio"], "GB/s")
                    results.add(f"{case}, {order}: / an ordinary array", share, "%", at_least=25)
        surplus = ctx.stats()["cache"]["fault_bytes"] / (2 * count * WORD_BYTES) - 1
    results.add("faults after the first pass", surplus, "%", at_most=0)


@functools.cache
def _kernel(cupy: Any, name: str) -> Any:
    kernel = cupy.RawKernel(SOURCE, name, options=(f"-I{gpuio.get_include()}",))
    kernel.compile()
    return kernel


async def _run_faults(
    fixture: BenchFixture,
    ctx: gpuio.BlockingContext,
    data: gpuio.BlockingArray,
    count: int,
    blocks: int,
    threads: int,
) -> tuple[float, Any]:
    """Fault on `count` different pages in a new view. Return the rate and each one's seconds."""
    xp, kernel = fixture.xp, _kernel(fixture.xp, "fault")
    pages = fixture.random.permutation(fixture.size // FAULT_PAGE_BYTES)[:count]
    on_gpu, out = xp.asarray(pages), xp.zeros((len(pages), WARP_THREADS), np.uint64)
    each_ns, before = xp.zeros(len(pages), np.int64), ctx.stats()["cache"]["faults"]

    def work() -> None:
        kernel((blocks,), (threads,), (view, on_gpu, np.int64(len(pages)), out, each_ns))
        fixture.synchronize()

    with data.kernel_view() as view:
        fixture.synchronize()
        seconds = await timed(work)
    fixture.verify(out.view(np.uint8), pages * FAULT_PAGE_BYTES)
    faults = ctx.stats()["cache"]["faults"] - before
    return min(faults, len(pages)) / seconds, each_ns.get() / 1e9


def _sum_trial(fixture: BenchFixture, words: Any, step: int, name: str, data: Any) -> Trial:
    kernel, blocks = _kernel(fixture.xp, name), fixture.full_grid_blocks(BLOCK_THREADS)
    out = fixture.xp.empty(blocks * BLOCK_THREADS, np.uint64)

    def work() -> None:
        for _ in range(PASSES):
            kernel((blocks,), (BLOCK_THREADS,), (data, np.int64(words.size), np.uint64(step), out))
        fixture.synchronize()

    async def trial() -> float:
        fixture.clear(out)
        seconds = await timed(work)
        if out.sum() != words.sum():
            raise WrongBytesError("the words that a kernel read are not the file's")
        return float(PASSES * words.nbytes / seconds)

    return trial
