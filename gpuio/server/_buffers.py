"""The memory that bytes pass through between a source and a client, and its bound."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

from gpuio._base.priority import Priority
from gpuio.device._allocations import aligned
from gpuio.transports.remote.wire import MAX_CHUNK_BYTES

Buffer = NDArray[np.uint8]

OWN, SHARED = 4, 52
"""Each class has a few, so that none starves. The highest that wants a shared one gets it."""
SMALL_BYTES = 64 << 10
"""So little needs no place: a connection has one such request at a time, in a buffer of its own."""


class Buffers:
    def __init__(self) -> None:
        self._idle: dict[int, list[Buffer]] = collections.defaultdict(list)
        """By how many places they take. Only libfabric's requests need more than one."""
        self._gathering = [asyncio.Lock() for _ in Priority]  # or each could have half its places
        self._taken = [0 for _ in Priority]
        self._lines: list[collections.deque[asyncio.Future[None]]]
        self._lines = [collections.deque() for _ in Priority]

    @property
    def are_wanted(self) -> bool:
        return any(self._lines)

    @contextlib.asynccontextmanager
    async def lease(self, nbytes: int, priority: Priority) -> AsyncIterator[Buffer]:
        places = max(-(-nbytes // MAX_CHUNK_BYTES), 1)
        with contextlib.ExitStack() as taken:
            async with self._gathering[priority] if places > 1 else contextlib.nullcontext():
                for _ in range(places):
                    await self._take_place(priority)
                    taken.callback(self._leave_place, priority)
            idle = self._idle[places]
            buffer = idle.pop() if idle else self._make(places)
            yield (part := buffer[:nbytes])
            if part.flags.writeable:
                idle.append(buffer)

    @staticmethod
    def retire(leased: Buffer) -> None:
        """It is not used again: a request that failed may have stalled, and still have it. The
        same goes for a lease that is left by an exception."""
        leased.flags.writeable = False

    def _make(self, places: int) -> Buffer:
        """Idle buffers of other sizes give way, so that all together stay within the bound."""
        room = OWN * len(Priority) + SHARED - sum(self._taken)
        for size, idle in self._idle.items():
            del idle[room // size :]
            room -= size * len(idle)
        return aligned(places * MAX_CHUNK_BYTES)

    def _has_room(self, priority: Priority) -> bool:
        shared = sum(max(taken - OWN, 0) for taken in self._taken)
        return self._taken[priority] < OWN or shared < SHARED

    async def _take_place(self, priority: Priority) -> None:
        line = self._lines[priority]
        if not line and self._has_room(priority):
            self._taken[priority] += 1
            return
        turn: asyncio.Future[None] = asyncio.Future()
        line.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._leave_place(priority)
            elif turn in line:
                line.remove(turn)
            raise

    def _leave_place(self, left: Priority) -> None:
        self._taken[left] -= 1
        for priority, line in zip(Priority, self._lines, strict=True):
            while line and self._has_room(priority):
                if not (turn := line.popleft()).done():
                    self._taken[priority] += 1
                    turn.set_result(None)
