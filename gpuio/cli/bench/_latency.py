"""Rows D to G: small reads that are in a hurry, beside large ones."""

import asyncio
import contextlib
import statistics
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._bulk_reads import reading
from gpuio.cli.bench._fixture import GiB, KiB, MiB, Rig, timed
from gpuio.cli.bench._load_generator import latencies, percentile
from gpuio.cli.bench._report import Results
from gpuio.cli.bench._subprocesses import in_new_process

URGENT_BYTES = 64 * KiB
PERIOD_S = 0.002
PEER_CALLERS = 128

LOAD = 0.7
SMALL_BYTES, SMALL_ALLOWED_S, SMALL_PER_S = MiB, 0.01, 500
LARGE_BYTES, LARGE_ALLOWED_S = GiB, 1.0

KERNEL_NS = 10_000_000
SPIN = """
extern "C" __global__ void spin(unsigned long long ns) {
    unsigned long long began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - began < ns);
}
"""

Read = Callable[[Any, int], Any]
"""Starts a read into a buffer from an offset, and gives a future."""


class Mixed(NamedTuple):
    p50_s: float
    p99_s: float
    bulk_rate: float


async def beside_bulk(rig: Rig, results: Results) -> None:
    async with gpuio.Context() as ctx:
        alone = await _in_a_loop(rig, lambda: ctx.read(rig.path, rig.big))
        ours = await _ours(rig, ctx)
        awake = await _ours(rig, ctx, _loop_awake)
    _add_ours(results, ours, p99_ms=1)
    results.add("bulk alone", alone, "GB/s")
    results.add("bulk kept", ours.bulk_rate / alone, "%", at_least=90)
    results.add("on a loop that never sleeps: p50", awake.p50_s, "ms")
    results.add("on a loop that never sleeps: p99", awake.p99_s, "ms")
    results.add("on a loop that never sleeps: bulk kept", awake.bulk_rate / alone, "%")

    await _kvikio_baseline.tune(rig)
    with (
        _kvikio_baseline.kvikio().CuFile(rig.path) as file,
        _callers(rig, PEER_CALLERS) as anyone,
        _callers(rig, 1) as kept,
    ):
        baselines: dict[str, Read] = {
            "read": lambda buffer, at: anyone(file.read, buffer, None, at),
            "raw_read on a kept thread": lambda buffer, at: kept(file.raw_read, buffer, None, at),
        }
        for name, read in baselines.items():
            peer = await mix(rig, rig.big, lambda: anyone(file.read, rig.big), read, rig.size)
            results.add(f"KvikIO {name}: p99", peer.p99_s, "ms")
            results.add(f"KvikIO {name}: bulk", peer.bulk_rate, "GB/s")


async def beside_kernels(rig: Rig, results: Results) -> None:
    async with gpuio.Context() as ctx:
        _add_ours(results, await _ours(rig, ctx, lambda: _gpu_filled(rig), after="idle"), p99_ms=3)


async def on_kvikio(rig: Rig, results: Results) -> None:
    await in_new_process(_on_kvikio, rig, results)


async def _on_kvikio(rig: Rig, results: Results) -> None:
    async with gpuio.Context(engine="kvikio") as ctx:
        ours = await _ours(rig, ctx)
    tuning = await _kvikio_baseline.tune(rig)
    with _kvikio_baseline.kvikio().CuFile(rig.path) as file:
        peer = await _in_a_loop(rig, lambda: file.read(rig.big))
    _add_ours(results, ours, p99_ms=8)
    results.add(f"{tuning}, alone", peer, "GB/s")
    results.add("bulk / KvikIO", ours.bulk_rate / peer, "%", at_least=85)


async def deadlines(rig: Rig, results: Results) -> None:
    """Both kinds of read arrive at random, and the peer gets the same timetable."""
    async with gpuio.Context() as ctx:
        capacity = (await rig.medians({"": reading(rig, ctx)}))[""]
        large_bytes, count = min(LARGE_BYTES, rig.size), rig.settings.samples
        seconds = count / SMALL_PER_S
        larges = max(round((LOAD * capacity * seconds - count * SMALL_BYTES) / large_bytes), 1)

        rows = rig.xp.empty((count, SMALL_BYTES), np.uint8)
        offsets = rig.offsets(count, SMALL_BYTES)
        parts = rig.big[: min(rig.size // large_bytes, larges) * large_bytes].reshape(
            -1, large_bytes
        )
        reads = [(row, int(at), SMALL_ALLOWED_S) for row, at in zip(rows, offsets, strict=True)]
        for number in range(larges):
            part = number % len(parts)
            reads.append((parts[part], part * large_bytes, LARGE_ALLOWED_S))
        order = rig.random.permutation(len(reads))
        times_s = np.sort(rig.random.uniform(0, seconds, len(reads))).tolist()

        async def misses(read: Callable[[Any, int, float], Any]) -> float:
            def send(index: int, due: float) -> Any:
                buffer, offset, allowed_s = reads[order[index]]
                return read(buffer, offset, due + allowed_s)

            rig.wipe(rows)
            rig.wipe(parts)
            taken_s = np.array(await latencies(times_s, send))[np.argsort(order)]
            arrived = np.isfinite(taken_s)
            rig.verify(rows[np.flatnonzero(arrived[:count])], offsets[arrived[:count]])
            if arrived[count:].all():
                rig.verify_start(parts)
            return float(np.mean(taken_s > [allowed_s for _, _, allowed_s in reads]))

        ours = await misses(lambda buffer, at, by: ctx.read(rig.path, buffer, at, deadline=by))

    await _kvikio_baseline.tune(rig)
    with _kvikio_baseline.kvikio().CuFile(rig.path) as file, _callers(rig, PEER_CALLERS) as anyone:
        peer = await misses(lambda buffer, at, _: anyone(file.read, buffer, None, at))
    results.add("load", (count * SMALL_BYTES + larges * large_bytes) / seconds, "GB/s")
    results.add("gpuio misses", ours, "%", at_most=1)
    results.add("KvikIO misses", peer, "%")


def _add_ours(results: Results, ours: Mixed, p99_ms: float) -> None:
    results.add("p50", ours.p50_s, "ms")
    results.add("p99", ours.p99_s, "ms", at_most=p99_ms)
    results.add("bulk", ours.bulk_rate, "GB/s")


async def _ours(
    rig: Rig, ctx: gpuio.Context, during: Any = contextlib.nullcontext, **after: Any
) -> Mixed:
    def urgent(buffer: Any, offset: int) -> Any:
        return ctx.read(rig.path, buffer, offset, priority="urgent", **after)

    return await mix(
        rig, rig.big, lambda: ctx.read(rig.path, rig.big, **after), urgent, rig.size, during
    )


async def _in_a_loop(rig: Rig, bulk: Callable[[], Any]) -> float:
    rig.wipe(rig.big)
    rates = [rig.size / await timed(bulk) for _ in range(1 + 4 * rig.settings.runs)]
    rig.verify_start(rig.big)
    return statistics.median(rates[1:])


async def mix(
    rig: Rig,
    big: Any,
    bulk: Callable[[], Awaitable[Any]],
    urgent: Read,
    span: int,
    during: Any = contextlib.nullcontext,
) -> Mixed:
    """`bulk` fills `big` over and over, and `urgent` reads within the first `span` bytes."""
    count = rig.settings.samples
    rows = rig.xp.empty((count, URGENT_BYTES), np.uint8)
    offsets = rig.offsets(count, URGENT_BYTES) % span
    reads = list(zip(rows, offsets.tolist(), strict=True))
    await asyncio.gather(bulk(), urgent(*reads[0]))
    rig.wipe(rows)
    rig.wipe(big)

    rates = []
    with during():
        times_s = [number * PERIOD_S for number in range(count)]
        pacing = asyncio.create_task(latencies(times_s, lambda index, _: urgent(*reads[index])))
        while not pacing.done():
            rates.append(big.size / await timed(bulk))
    taken_s = pacing.result()
    rig.verify(rows, offsets)
    rig.verify_start(big)
    return Mixed(percentile(taken_s, 50), percentile(taken_s, 99), statistics.median(rates))


@contextlib.contextmanager
def _callers(rig: Rig, threads: int) -> Iterator[Callable[..., Any]]:
    """Runs the peer's blocking calls, on threads that have the GPU's context."""
    loop, runtime = asyncio.get_running_loop(), rig.xp.cuda.runtime
    with ThreadPoolExecutor(threads, initializer=runtime.free, initargs=(0,)) as pool:
        yield lambda *call: loop.run_in_executor(pool, *call)


@contextlib.contextmanager
def _loop_awake() -> Iterator[None]:
    async def turn() -> None:
        while True:
            await asyncio.sleep(0)

    turning = asyncio.create_task(turn())
    try:
        yield
    finally:
        turning.cancel()


@contextlib.contextmanager
def _gpu_filled(rig: Rig) -> Iterator[None]:
    """Keeps kernels queued whose blocks take every thread that the GPU has."""
    cuda = rig.xp.cuda
    kernel, blocks = rig.xp.RawKernel(SPIN, "spin"), rig.full_grid(256)
    running, stop = threading.Event(), threading.Event()

    def launch() -> None:
        try:
            with cuda.Stream(non_blocking=True) as stream:
                queued = []
                while not stop.is_set():
                    kernel((blocks,), (256,), (np.uint64(KERNEL_NS),))
                    queued.append(stream.record(cuda.Event(block=True, disable_timing=True)))
                    running.set()
                    if len(queued) > 2:
                        queued.pop(0).synchronize()
                stream.synchronize()
        finally:
            running.set()

    with ThreadPoolExecutor(1) as pool:
        launching = pool.submit(launch)
        try:
            running.wait()
            yield
        finally:
            stop.set()
        launching.result()
