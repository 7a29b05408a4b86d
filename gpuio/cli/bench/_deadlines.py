"""The benchmark of how many deadlines are missed under a steady load."""

from collections.abc import Callable
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB
from gpuio.cli.bench._load_generator import (
    measure_latencies,
)
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import whole_file_trial

LOAD_FRACTION = 0.7
SMALL_READ_BYTES, SMALL_TIMEOUT_S, SMALL_PER_S = MiB, 0.01, 500
LARGE_READ_BYTES, LARGE_TIMEOUT_S = GiB, 1.0


async def missed_deadlines(fixture: BenchFixture, results: RowResults) -> None:
    """Count the deadlines that small and large reads miss under a steady load.

    Reads of 1 MiB have 10 ms, and 500 of them arrive in a second. Reads of 1 GiB have 1 s, and
    bring the load to 70% of gpuio's own rate. Both kinds arrive at random times, and KvikIO, at its
    best settings, gets the same timetable.
    """
    async with gpuio.Context() as ctx:
        capacity = (await fixture.median_rates({"": whole_file_trial(fixture, ctx)}))[""]
        large_bytes, count = min(LARGE_READ_BYTES, fixture.size), fixture.settings.samples
        seconds = count / SMALL_PER_S
        large_count = max(
            round((LOAD_FRACTION * capacity * seconds - count * SMALL_READ_BYTES) / large_bytes), 1
        )

        rows = fixture.xp.empty((count, SMALL_READ_BYTES), np.uint8)
        offsets = fixture.random_offsets(count, SMALL_READ_BYTES)
        parts = fixture.buffer[
            : min(fixture.size // large_bytes, large_count) * large_bytes
        ].reshape(-1, large_bytes)
        reads = [
            (row, int(offset), SMALL_TIMEOUT_S) for row, offset in zip(rows, offsets, strict=True)
        ]
        for number in range(large_count):
            part = number % len(parts)
            reads.append((parts[part], part * large_bytes, LARGE_TIMEOUT_S))
        order = fixture.random.permutation(len(reads))
        times_s = np.sort(fixture.random.uniform(0, seconds, len(reads))).tolist()

        async def miss_rate(read: Callable[[Any, int, float], Any]) -> float:
            def send(index: int, due: float) -> Any:
                buffer, offset, timeout_s = reads[order[index]]
                return read(buffer, offset, due + timeout_s)

            fixture.clear(rows)
            fixture.clear(parts)
            latencies_s = np.array(await measure_latencies(times_s, send))[np.argsort(order)]
            arrived = np.isfinite(latencies_s)
            fixture.verify(rows[np.flatnonzero(arrived[:count])], offsets[arrived[:count]])
            if arrived[count:].all():
                fixture.verify_start(parts)
            return float(np.mean(latencies_s > [timeout_s for _, _, timeout_s in reads]))

        ours = await miss_rate(
            lambda buffer, offset, deadline: ctx.read(
                fixture.path, buffer, offset, deadline=deadline
            )
        )

    await _kvikio_baseline.tune(fixture)
    with (
        _kvikio_baseline.kvikio().CuFile(fixture.path) as file,
        _kvikio_baseline.thread_pool(fixture) as on_any_thread,
    ):
        peer = await miss_rate(
            lambda buffer, offset, _: on_any_thread(file.read, buffer, None, offset)
        )
    results.add("load", (count * SMALL_READ_BYTES + large_count * large_bytes) / seconds, "GB/s")
    results.add("gpuio misses", ours, "%", at_most=1)
    results.add("KvikIO misses", peer, "%")
