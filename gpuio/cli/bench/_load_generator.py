"""Sends requests on a timetable, whether or not earlier ones have been answered."""

import asyncio
import ctypes
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import gpuio

_ABSOLUTE = 1


async def latencies(
    times_s: Sequence[float], send: Callable[[int, float], asyncio.Future[Any]]
) -> list[float]:
    """Call `send(i, due)` at each time from now, and measure from `due` to the answer.

    A request that expired has an infinite latency. The clock is a timerfd, since the loop's own
    timers have steps as long as the latencies to be measured.
    """
    loop, libc = asyncio.get_running_loop(), ctypes.CDLL(None)
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
    start = time.monotonic() + 0.01
    dues = [start + after for after in times_s]
    measured = [math.inf] * len(dues)
    finished: asyncio.Future[None] = loop.create_future()
    sent = answered = 0

    def on_answer(index: int, request: asyncio.Future[Any]) -> None:
        nonlocal answered
        answered += 1
        if finished.done() or request.cancelled():
            return
        error = request.exception()
        if not error:
            measured[index] = time.monotonic() - dues[index]
        if error and not isinstance(error, gpuio.DeadlineError):
            finished.set_exception(error)
        elif answered == len(dues):
            finished.set_result(None)

    def on_timer() -> None:
        nonlocal sent
        while sent < len(dues) and dues[sent] <= time.monotonic():
            send(sent, dues[sent]).add_done_callback(functools.partial(on_answer, sent))
            sent += 1
        next_ns = math.ceil(dues[sent] * 1e9) if sent < len(dues) else 0
        libc.timerfd_settime(
            timer, _ABSOLUTE, (ctypes.c_long * 4)(0, 0, *divmod(next_ns, 10**9)), None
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
