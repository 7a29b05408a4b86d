"""Sends requests on a timetable, whether or not earlier ones have been answered.

Each latency counts from when the request was due, so a delay in sending it counts too.
"""

import asyncio
import contextlib
import ctypes
import functools
import math
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import gpuio
from gpuio.cli.bench._fixture import BenchFixture, KiB, timed

TFD_TIMER_ABSTIME = 1

URGENT_BYTES = 64 * KiB
URGENT_PERIOD_S = 0.002
StartRead = Callable[[Any, int], Any]
"""A function that starts a read into a buffer from an offset, and returns a future."""


class MixedLoadResult(NamedTuple):
    p50_s: float
    p99_s: float
    bulk_rate: float


async def measure_mixed_load(
    fixture: BenchFixture,
    bulk_buffer: Any,
    bulk: Callable[[], Awaitable[Any]],
    urgent: StartRead,
    span_bytes: int,
    during: Any = contextlib.nullcontext,
) -> MixedLoadResult:
    """Measure the latency of urgent reads, and the rate of the bulk reads beside them.

    `bulk` fills `bulk_buffer` over and over, while `urgent` reads at regular times from the first
    `span_bytes` of the source. `during` makes a context manager that encloses the measurement.
    """
    count = fixture.settings.samples
    rows = fixture.xp.empty((count, URGENT_BYTES), np.uint8)
    offsets = fixture.random_offsets(count, URGENT_BYTES) % span_bytes
    reads = list(zip(rows, offsets.tolist(), strict=True))
    await asyncio.gather(bulk(), urgent(*reads[0]))
    fixture.clear(rows)
    fixture.clear(bulk_buffer)

    rates = []
    with during():
        times_s = [number * URGENT_PERIOD_S for number in range(count)]
        sending = asyncio.create_task(
            measure_latencies(times_s, lambda index, _: urgent(*reads[index]))
        )
        while not sending.done():
            rates.append(bulk_buffer.size / await timed(bulk))
    latencies_s = sending.result()
    fixture.verify(rows, offsets)
    fixture.verify_start(bulk_buffer)
    return MixedLoadResult(
        percentile(latencies_s, 50), percentile(latencies_s, 99), statistics.median(rates)
    )


async def measure_latencies(
    times_s: Sequence[float], send: Callable[[int, float], asyncio.Future[Any]]
) -> list[float]:
    """Call `send(index, due)` at each of `times_s` from now, and return the latencies.

    A request that missed its deadline has an infinite latency. The timetable runs on a timerfd,
    because the loop's own timers are as coarse as the latencies that are to be measured.
    """
    loop, libc = asyncio.get_running_loop(), ctypes.CDLL(None)
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
    start = time.monotonic() + 0.01
    due_times = [start + after for after in times_s]
    measured = [math.inf] * len(due_times)
    finished: asyncio.Future[None] = loop.create_future()
    sent = answered = 0

    def on_answer(index: int, request: asyncio.Future[Any]) -> None:
        nonlocal answered
        answered += 1
        if finished.done() or request.cancelled():
            return
        error = request.exception()
        if not error:
            measured[index] = time.monotonic() - due_times[index]
        if error and not isinstance(error, gpuio.DeadlineError):
            finished.set_exception(error)
        elif answered == len(due_times):
            finished.set_result(None)

    def on_timer() -> None:
        nonlocal sent
        while sent < len(due_times) and due_times[sent] <= time.monotonic():
            send(sent, due_times[sent]).add_done_callback(functools.partial(on_answer, sent))
            sent += 1
        next_ns = math.ceil(due_times[sent] * 1e9) if sent < len(due_times) else 0
        libc.timerfd_settime(
            timer, TFD_TIMER_ABSTIME, (ctypes.c_long * 4)(0, 0, *divmod(next_ns, 10**9)), None
        )

    loop.add_reader(timer, on_timer)
    try:
        on_timer()
        await finished
    finally:
        loop.remove_reader(timer)
        os.close(timer)
    return measured


def percentile(samples: Sequence[float], rank: float) -> float:
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]
