"""Threads that move the server's buffers to and from sockets, without the GIL."""

import asyncio
import os

from gpuio._base.priority import Priority
from gpuio.device import status_error
from gpuio.server._buffers import Buffer
from gpuio.transports.engine import _engine
from gpuio.transports.remote.loops import ShieldedFuture


class Pump:
    def __init__(self, threads: int) -> None:
        self._mailbox: _engine.Mailbox[tuple[ShieldedFuture[int], Buffer]] = _engine.Mailbox()
        self._pool = _engine.Pool(self._mailbox, threads)
        self._loop = asyncio.get_running_loop()
        self._fd = os.dup(self._mailbox.fileno())
        self._loop.add_reader(self._fd, self._collect)
        # Normal and background jobs share one queue of the pool, which is first in, first out.
        # This many keep every thread busy, and hold up a normal job for only one turn.
        self._room_for_background = asyncio.Semaphore(2 * threads)

    async def move(self, socket: int, buffer: Buffer, inward: bool, priority: Priority) -> int:
        """Gives how many bytes crossed before the socket kept them waiting."""
        if priority is not Priority.BACKGROUND:
            return await self._start(socket, buffer, inward, priority is Priority.URGENT)
        async with self._room_for_background:
            return await self._start(socket, buffer, inward, False)

    def _start(
        self, socket: int, buffer: Buffer, inward: bool, urgent: bool
    ) -> ShieldedFuture[int]:
        done: ShieldedFuture[int] = ShieldedFuture()
        memory = _engine.open_memory(buffer.ctypes.data, buffer.size, _engine.BY_CPU)
        self._pool.submit(
            (done, buffer),  # the token, which keeps the buffer alive
            memory,  # in a file's place, so what comes in is written
            None,  # staging
            inward,
            urgent,
            False,  # in place
            *(0, buffer.size),  # start and end
            *(0, 0, 0, 1),  # offset, address, table and count: one piece
            socket,
            *(0, 0),  # priority and deadline, which only a client sends
        )
        return done

    def close(self) -> None:
        """Once nothing is under way."""
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        if self._pool.close():
            self._mailbox.close()

    def _collect(self) -> None:
        for (done, _), moved, _, status, _ in self._mailbox.drain():
            if status:
                done.fail(status_error(status))
            else:
                done.set_result(moved)
