"""Puts asyncio's loops on virtual time.

The loop is not ours to choose: `asyncio.run` or a test runner makes it. So we take over its clock
and its selector in place, when it runs. Where it would sleep, the clock jumps instead. Nothing else
in gpuio touches a loop's private parts.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from gpuio.testing._time import VirtualTime

MAX_HOLD_S = 2.0
"""How long, in real time, the clock stands still for one piece of work on a thread or a GPU."""
POLL_S = 0.001

# A task that polls with sleep(0) never lets its loop idle. Past so many turns, each takes time.
FREE_TURNS = 1000
TURN_S = 20e-6


class VirtualLoops:
    """Takes over every selector loop that runs on the timeline's thread, until it is closed."""

    def __init__(self, timeline: VirtualTime, is_busy: Callable[[], bool]) -> None:
        """`is_busy` says whether real work is under way that the clock should wait for."""
        self.taken: dict[asyncio.AbstractEventLoop, _Selector] = {}
        self._timeline = timeline
        self._is_busy = is_busy
        self._run_forever = run_forever = asyncio.BaseEventLoop.run_forever

        def run_in_virtual_time(loop: asyncio.BaseEventLoop) -> None:
            self._take(loop)
            run_forever(loop)

        asyncio.BaseEventLoop.run_forever = run_in_virtual_time  # type: ignore[assignment]
        self._take(asyncio._get_running_loop())

    def close(self) -> None:
        asyncio.BaseEventLoop.run_forever = self._run_forever  # type: ignore[method-assign]
        for selector in self.taken.values():
            selector.undo()

    def _take(self, loop: asyncio.AbstractEventLoop | None) -> None:
        ours = threading.current_thread() is self._timeline.thread
        if ours and isinstance(loop, asyncio.SelectorEventLoop):
            if loop not in self.taken:
                self.taken[loop] = _Selector(loop, self._timeline, self._is_busy)
            self._timeline.wake_loop = self.taken[loop].wake


class _Selector:
    """Stands in for one loop's selector."""

    def __init__(self, loop: Any, timeline: VirtualTime, is_busy: Callable[[], bool]) -> None:
        self._loop = loop
        self._timeline = timeline
        self._is_busy = is_busy
        self._selector = loop._selector
        self._resolution = loop._clock_resolution
        self._turns = 0
        self._holds: dict[object, float] = {}
        """The real work that holds the clock still, and the real time at which each hold ends."""

        self._shift_timers(timeline.now() - loop.time())
        self._run_in_executor = loop.run_in_executor
        self._shutdown = loop.shutdown_default_executor
        loop.time = timeline.now
        loop.run_in_executor = self._run_in_executor_and_hold
        loop.shutdown_default_executor = self._shut_down_and_hold
        loop._selector = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._selector, name)

    def undo(self) -> None:
        loop = self._loop
        del loop.time, loop.run_in_executor, loop.shutdown_default_executor
        loop._clock_resolution = self._resolution
        if not loop.is_closed():
            loop._selector = self._selector
            self._shift_timers(loop.time() - self._timeline.now())

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(lambda: None)

    def select(self, timeout: float | None) -> Any:
        timeline, scheduled = self._timeline, self._loop._scheduled
        self._turns += 1
        if self._turns > FREE_TURNS and not self._is_held():
            self._advance(timeline.now() + TURN_S)
        elif timeline.timers.due <= timeline.now():
            self._advance(timeline.now())
        if timeout == 0:
            return self._selector.select(0)

        timer = scheduled[0].when() if scheduled else math.inf
        while not (events := self._selector.select(0)) and timeline.now() < timer:
            until = min(timer, timeline.timers.due)
            if until == math.inf:
                return self._selector.select(None)
            if until > timeline.now():
                self._turns = 0
                if self._is_held():
                    return self._selector.select(POLL_S)
            self._advance(until)
        return events

    def _advance(self, until: float) -> None:
        self._timeline.advance(until)
        # A timer is due if it is before now plus this, so the sum must not round down to now.
        self._loop._clock_resolution = max(self._resolution, 2 * math.ulp(until))

    def _is_held(self) -> bool:
        now = time.monotonic()
        if self._is_busy():
            self._holds.setdefault(self, now + MAX_HOLD_S)
        else:
            self._holds.pop(self, None)
        return bool(self._holds) and next(reversed(self._holds.values())) > now

    def _run_in_executor_and_hold(self, executor: Any, func: Any, *args: Any) -> Any:
        future = self._run_in_executor(executor, func, *args)
        self._holds[future] = time.monotonic() + MAX_HOLD_S
        future.add_done_callback(self._holds.pop)
        return future

    async def _shut_down_and_hold(self, *args: Any, **keywords: Any) -> None:
        self._holds[self._loop] = math.inf
        try:
            await self._shutdown(*args, **keywords)
        finally:
            del self._holds[self._loop]

    def _shift_timers(self, seconds: float) -> None:
        for timer in self._loop._scheduled:
            timer._when += seconds
