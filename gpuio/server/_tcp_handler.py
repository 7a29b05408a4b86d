"""Reads and writes on a TCP data connection, one at a time.

Bytes that have been announced must cross, or the two ends would be out of step. So a failure of the
source is held back until they have, and only a failure of the connection itself is raised.
"""

import contextlib
import socket
import time
from collections.abc import AsyncIterator, Awaitable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from gpuio._base.errors import StalledError
from gpuio.server._buffers import SMALL_BYTES, Buffer
from gpuio.server._client_handle import Opened
from gpuio.server._requests import as_os_error, options_of, outcome
from gpuio.server._state import Site
from gpuio.transports.remote import wire
from gpuio.transports.remote.connection import Connection, silence
from gpuio.transports.remote.wire import Frame, Kind, Pieces

if TYPE_CHECKING:
    from gpuio.server._client import Client

T = TypeVar("T")

LEASE_S = 0.1
"""A slow client keeps a buffer for longer only while nobody else wants one."""
SENT_AT_ONCE_BYTES = 512 << 10
"""The loop gives this much to a socket sooner than it could hand it to a thread."""
_ZEROS = memoryview(bytes(SMALL_BYTES))


async def serve_lane(client: "Client", connection: Connection) -> None:
    while True:
        frame = await connection.receive()
        if frame.kind not in (Kind.READ, Kind.WRITE):
            raise wire.breach(f"A lane takes READ and WRITE, not {frame.kind.name}")
        client.site.activity.begin()
        try:
            if frame.kind is Kind.READ and not frame.handle:
                await _glance(client.site, connection, frame)
            else:
                await _Chunk(client, connection, frame).serve()
            await connection.drain()
        finally:
            client.site.activity.end()


async def _glance(site: Site, connection: Connection, frame: Frame) -> None:
    """A small read by name."""
    where, name = frame.body[: Pieces.ROW_BYTES], frame.body[Pieces.ROW_BYTES :]
    piece = Pieces.decode(frame._replace(body=where), wire.MAX_GLANCE_BYTES)
    buffer, offset = np.empty(piece.nbytes, np.uint8), int(piece.table[0, 0])
    try:
        (source,) = site.sources(frame._replace(body=name), 1, to_change=False)
        options = options_of(site.ctx, frame)
        count = await outcome(site.ctx.read(source, buffer, offset, partial=True, **options))
    except Exception as error:
        connection.post(wire.encode_error(0, as_os_error(error)))
    else:
        data, done = Frame(Kind.DATA, count=count), Frame(Kind.DONE, count=count)
        connection.post(data, buffer.data[:count], done)


class _Chunk:
    def __init__(self, client: "Client", connection: Connection, frame: Frame) -> None:
        self._site, self._connection, self._frame = client.site, connection, frame
        self._pieces = Pieces.decode(frame, wire.MAX_LANE_BYTES)
        self._options = options_of(client.site.ctx, frame)
        self._announced = self._crossed = 0
        self._failure: OSError | None = None
        self._opened: Opened
        try:
            self._opened = client.opened(frame.handle)
            self._opened.check(frame.kind is Kind.WRITE)
        except OSError as error:
            self._failure = error

    async def serve(self) -> None:
        if self._frame.kind is Kind.WRITE:
            await self._write()
        elif not self._failure and self._pieces.nbytes <= SMALL_BYTES:
            buffer = np.empty(self._pieces.nbytes, np.uint8)
            count = await self._try(self._opened.read(buffer, self._pieces, self._options), 0)
            self._crossed = count
            data = Frame(Kind.DATA, count=count)
            return self._connection.post(data, buffer.data[:count], self._verdict())
        elif not self._failure:
            await self._read()
        self._connection.post(self._verdict())

    def _verdict(self) -> Frame:
        if self._failure:
            return wire.encode_error(0, self._failure)
        return Frame(Kind.DONE, count=self._crossed)

    async def _try(self, io: Awaitable[T], otherwise: T) -> T:
        try:
            return await io
        except Exception as error:
            self._failure = as_os_error(error)
            return otherwise

    async def _read(self) -> None:
        pieces = self._pieces
        offset = int(pieces.table[0, 0])
        is_one_long_piece = len(pieces.table) == 1 and pieces.nbytes >= wire.SENDFILE_BYTES
        if is_one_long_piece and self._opened.can_send(offset + pieces.nbytes):
            await self._announce(pieces.nbytes)
            await self._send_file(offset)
        while self._crossed < pieces.nbytes and not self._failure and await self._read_some():
            pass
        for at in range(self._crossed, self._announced, len(_ZEROS)):
            self._connection.post(_ZEROS[: self._announced - at])
            await self._connection.drain()

    async def _read_some(self) -> bool:
        """Whether there was anything."""
        start, is_owed = self._crossed, self._crossed < self._announced
        end = min(self._announced if is_owed else self._pieces.nbytes, start + wire.MAX_CHUNK_BYTES)
        async with self._lease(end - start, inward=False) as buffer:
            rest = self._pieces.between(start, end)
            if count := await self._try(self._opened.read(buffer, rest, self._options), 0):
                if not is_owed:
                    await self._announce(count)
                self._crossed += await self._pump(buffer[:count], inward=False)
        return bool(count)

    async def _announce(self, count: int) -> None:
        self._announced += count
        self._connection.post(Frame(Kind.DATA, count=count))
        await self._connection.drain()

    async def _send_file(self, offset: int) -> None:
        """It leaves the rest if the file seems to have shrunk, for a plain read to make sure."""
        had_room = False
        while left := self._pieces.nbytes - self._crossed:
            at = offset + self._crossed
            self._opened.check(write=False)
            request = self._opened.handle.send(self._connection.fd, at, left, **self._options)
            try:
                await outcome(request)
            except StalledError as error:  # it may yet send
                raise as_os_error(error) from None
            except Exception as error:
                self._failure = as_os_error(error)
            self._crossed += (sent := request.transferred)
            if self._failure or sent == left or (had_room and not sent):
                return
            await self._connection.wait(writing=True)
            had_room = True

    async def _write(self) -> None:
        pieces = self._pieces
        while left := min(pieces.nbytes - self._crossed, wire.MAX_CHUNK_BYTES):
            async with self._lease(left, inward=True) as buffer:
                if pieces.nbytes <= SMALL_BYTES:
                    buffer.data[:] = await self._connection.receive_bytes(count := left)
                else:
                    count = await self._pump(buffer, inward=True)
                if count and not self._failure:
                    part = pieces.between(self._crossed, self._crossed + count)
                    await self._try(self._opened.write(buffer[:count], part, self._options), None)
                self._crossed += count

    @contextlib.asynccontextmanager
    async def _lease(self, nbytes: int, inward: bool) -> AsyncIterator[Buffer]:
        if self._pieces.nbytes <= SMALL_BYTES:
            yield np.empty(nbytes, np.uint8)
            return
        if inward or self._crossed:
            await self._connection.wait(writing=not inward)
        async with self._site.buffers.lease(nbytes, self._frame.priority) as buffer:
            had_failed = self._failure
            yield buffer
            if self._failure and not had_failed:
                self._site.buffers.retire(buffer)

    async def _pump(self, buffer: Buffer, inward: bool) -> int:
        connection, site = self._connection, self._site
        count, began = 0, time.monotonic()
        if not inward and buffer.size <= SENT_AT_ONCE_BYTES:
            with contextlib.suppress(BlockingIOError):
                count = connection.socket.send(buffer.data, socket.MSG_NOSIGNAL)
            if count == buffer.size:
                return count
        while True:
            moved = await site.pump.move(
                connection.fd, buffer[count:], inward, self._frame.priority
            )
            if (count := count + moved) == buffer.size:
                return count
            quiet_s = 0.0
            while not await connection.ready(not inward, LEASE_S) and not site.buffers.are_wanted:
                if (quiet_s := quiet_s + LEASE_S) > connection.patience_s:
                    raise silence()
            if site.buffers.are_wanted and time.monotonic() - began > LEASE_S:
                return count
