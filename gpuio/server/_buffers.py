"""The buffers that bytes pass through between a source and a client.

Their memory is bounded by a number of *slots*, each of `MAX_CHUNK_BYTES`.
"""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

from gpuio._base.priority import Priority
from gpuio.device import aligned_empty
from gpuio.transports.remote.wire import MAX_CHUNK_BYTES

Buffer = NDArray[np.uint8]

RESERVED_SLOTS, SHARED_SLOTS = 4, 52
"""Each priority has its own slots, so none starves. A shared slot goes to the highest priority."""
UNPOOLED_BYTES = 64 << 10
"""A request of up to this size needs no slot, because a connection has only one at a time."""


class ChunkBufferPool:
    def __init__(self) -> None:
        self._idle: dict[int, list[Buffer]] = collections.defaultdict(list)
        """The idle buffers, by how many slots they take. Only libfabric needs more than one."""
        # One request at a time collects several slots, or two could deadlock with half each.
        self._multi_slot_locks = [asyncio.Lock() for _ in Priority]
        self._taken = [0 for _ in Priority]
        self._waiters: list[collections.deque[asyncio.Future[None]]]
        self._waiters = [collections.deque() for _ in Priority]

    @property
    def has_waiters(self) -> bool:
        return any(self._waiters)

    @contextlib.asynccontextmanager
    async def lease(self, nbytes: int, priority: Priority) -> AsyncIterator[Buffer]:
        """Wait for a buffer. If the block raises, the buffer is not used again: see `retire`."""
        slots = max(-(-nbytes // MAX_CHUNK_BYTES), 1)
        with contextlib.ExitStack() as taken:
            async with self._multi_slot_locks[priority] if slots > 1 else contextlib.nullcontext():
                for _ in range(slots):
                    await self._acquire_slot(priority)
                    taken.callback(self._release_slot, priority)
            idle = self._idle[slots]
            buffer = idle.pop() if idle else self._allocate(slots)
            yield (part := buffer[:nbytes])
            if part.flags.writeable:
                idle.append(buffer)

    @staticmethod
    def retire(leased: Buffer) -> None:
        """Keep a leased buffer from being reused, because a stalled request may still have it."""
        leased.flags.writeable = False

    def _allocate(self, slots: int) -> Buffer:
        """Make a buffer. First free idle ones of other sizes, to keep the total in bounds."""
        room = RESERVED_SLOTS * len(Priority) + SHARED_SLOTS - sum(self._taken)
        for size, idle in self._idle.items():
            del idle[room // size :]
            room -= size * len(idle)
        return aligned_empty(slots * MAX_CHUNK_BYTES)

    def _has_room(self, priority: Priority) -> bool:
        shared = sum(max(taken - RESERVED_SLOTS, 0) for taken in self._taken)
        return self._taken[priority] < RESERVED_SLOTS or shared < SHARED_SLOTS

    async def _acquire_slot(self, priority: Priority) -> None:
        waiters = self._waiters[priority]
        if not waiters and self._has_room(priority):
            self._taken[priority] += 1
            return
        waiter: asyncio.Future[None] = asyncio.Future()
        waiters.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self._release_slot(priority)
            elif waiter in waiters:
                waiters.remove(waiter)
            raise

    def _release_slot(self, holder: Priority) -> None:
        self._taken[holder] -= 1
        for priority, waiters in zip(Priority, self._waiters, strict=True):
            while waiters and self._has_room(priority):
                if not (waiter := waiters.popleft()).done():
                    self._taken[priority] += 1
                    waiter.set_result(None)
