"""Rows W to Y: kernels that read an on-demand array. No peer does that without a special driver."""

import functools
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._fixture import WORD, KiB, MiB, Rig, Trial, WrongBytesError, timed
from gpuio.cli.bench._report import Results

PAGE_BYTES, WARP, THREADS = 4 * KiB, 32, 256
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


async def one_fault(rig: Rig, results: Results) -> None:
    with rig.blocking_context() as ctx, ctx.array(rig.path, dtype=np.uint64, offset=0) as data:
        for _ in range(2):
            _, each_s = await _fault(rig, ctx, data, rig.settings.samples, 1, WARP)
    results.add("p50", float(np.percentile(each_s, 50)), "us", at_most=30)
    results.add("p99", float(np.percentile(each_s, 99)), "us")


async def full_grid(rig: Rig, results: Results) -> None:
    async def trial() -> float:
        count, blocks = rig.size // PAGE_BYTES, rig.full_grid(THREADS)
        return (await _fault(rig, ctx, data, count, blocks, THREADS))[0]

    with rig.blocking_context() as ctx, ctx.array(rig.path, dtype=np.uint64, offset=0) as data:
        rate = (await rig.medians({"gpuio": trial}))["gpuio"]
    results.add("faults", rate, "M/s", at_least=3)


async def second_pass(rig: Rig, results: Results) -> None:
    count = 1 << (min(RESIDENT_BYTES, rig.size // 2) // WORD).bit_length() - 1
    plain = rig.big[: count * WORD]
    with rig.blocking_context() as ctx:
        ctx.read(rig.path, plain)
        for whose, length in (("a file that fits", count), ("a part of a larger", None)):
            with (
                ctx.array(rig.path, length, np.uint64, offset=0) as data,
                data.kernel_view(cache_bytes=count * WORD * 5 // 4) as view,
            ):
                for order, step in STEPS.items():
                    sums = functools.partial(_sums, rig, plain.view(np.uint64), step)
                    trials = {"gpuio": sums("sum_view", view), "peer": sums("sum_plain", plain)}
                    rates = await rig.medians(trials)
                    share = rates["gpuio"] / rates["peer"]
                    results.add(f"{whose}, {order}: gpuio", rates["gpuio"], "GB/s")
                    results.add(f"{whose}, {order}: / an ordinary array", share, "%", at_least=25)
        surplus = ctx.stats()["cache"]["fault_bytes"] / (2 * count * WORD) - 1
    results.add("faults after the first pass", surplus, "%", at_most=0)


@functools.cache
def _kernel(cupy: Any, name: str) -> Any:
    kernel = cupy.RawKernel(SOURCE, name, options=(f"-I{gpuio.get_include()}",))
    kernel.compile()
    return kernel


async def _fault(
    rig: Rig, ctx: gpuio.Context, data: gpuio.Array, count: int, blocks: int, threads: int
) -> tuple[float, Any]:
    """On different pages, in a new view. Gives the rate, and each fault's seconds."""
    xp, kernel = rig.xp, _kernel(rig.xp, "fault")
    pages = rig.random.permutation(rig.size // PAGE_BYTES)[:count]
    on_gpu, out = xp.asarray(pages), xp.zeros((len(pages), WARP), np.uint64)
    each_ns, before = xp.zeros(len(pages), np.int64), ctx.stats()["cache"]["faults"]

    def work() -> None:
        kernel((blocks,), (threads,), (view, on_gpu, np.int64(len(pages)), out, each_ns))
        rig.settle()

    with data.kernel_view() as view:
        rig.settle()
        seconds = await timed(work)
    rig.verify(out.view(np.uint8), pages * PAGE_BYTES)
    faults = ctx.stats()["cache"]["faults"] - before
    return min(faults, len(pages)) / seconds, each_ns.get() / 1e9


def _sums(rig: Rig, words: Any, step: int, name: str, data: Any) -> Trial:
    kernel, blocks = _kernel(rig.xp, name), rig.full_grid(THREADS)
    out = rig.xp.empty(blocks * THREADS, np.uint64)

    def work() -> None:
        for _ in range(PASSES):
            kernel((blocks,), (THREADS,), (data, np.int64(words.size), np.uint64(step), out))
        rig.settle()

    async def trial() -> float:
        rig.wipe(out)
        seconds = await timed(work)
        if out.sum() != words.sum():
            raise WrongBytesError("the words that a kernel read are not the file's")
        return float(PASSES * words.nbytes / seconds)

    return trial
