"""Takes connections, lets in those that prove themselves, and sees them out."""

import asyncio
import contextlib
import errno
import itertools
import logging
import secrets
import select
import socket
from typing import Any

from gpuio._runtime.callbacks import GuardedLogger
from gpuio.server._client import Client
from gpuio.server._state import Site
from gpuio.server._tcp_handler import serve_lane
from gpuio.transports.remote import handshake, wire
from gpuio.transports.remote.connection import Connection

log = GuardedLogger(logging.getLogger("gpuio.server"))

MAX_CONNECTIONS = 4096
MAX_LANES = 32
HANDSHAKE_S = 5.0
ACCEPTS_PER_TURN = 64
PAUSE_S = 0.1


class Door:
    def __init__(self, site: Site, listener: socket.socket, token: str | None, limit: int) -> None:
        self.clients: dict[bytes, Client] = {}
        self._site, self._listener, self._token, self._limit = site, listener, token, limit
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        # A lane is not read while its request is served, but hanging up must stop that request.
        self._hang_ups = select.epoll()
        self._lanes: dict[int, asyncio.Task[Any]] = {}
        self._loop.add_reader(self._hang_ups.fileno(), self._on_hang_up)
        self._numbers = itertools.count(1)
        self._pause: asyncio.TimerHandle | None = None
        self._listen()

    async def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # a forked child may have a copy
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._loop.remove_reader(self._hang_ups.fileno())
        self._hang_ups.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                sock, address = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                log.warning("The server cannot take a connection: %s", error)
                self._loop.remove_reader(self._listener.fileno())
                self._pause = self._loop.call_later(PAUSE_S, self._listen)
                return
            connection = Connection(sock)
            if len(self._tasks) >= self._limit:
                connection.post(handshake.greeting(), wire.encode_error(0, self._full()))
                connection.close()
                continue
            self._tasks.add(task := self._loop.create_task(self._see_to(connection, address[0])))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _, connection=connection: connection.close())  # type: ignore[misc]

    async def _see_to(self, connection: Connection, origin: str) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                visitor = await handshake.examine(connection, self._token)
            if visitor.session == handshake.NEW_SESSION:
                await self._serve_session(connection, visitor)
            else:
                await self._serve_lane(connection, visitor)
        except OSError as error:
            if not isinstance(error, ConnectionResetError | BrokenPipeError):
                log.info("A connection from %s was ended: %s", origin, error.strerror or "too slow")
            if isinstance(error, wire.ProtocolError | Refusal | PermissionError):
                connection.post(wire.encode_error(0, error))

    async def _serve_session(self, connection: Connection, visitor: handshake.Visitor) -> None:
        if self._site.is_draining:
            raise Refusal(errno.ECONNREFUSED, "The server is shutting down")
        session = secrets.token_bytes(handshake.SESSION_BYTES)
        client = self.clients[session] = Client(self._site, connection)
        try:
            connection.post(visitor.welcome(self._token, session, self._site.features))
            await client.serve()
        except wire.ProtocolError as error:
            connection.post(wire.encode_error(0, error))
            raise
        finally:
            connection.hang_up()
            del self.clients[session]
            await client.close()

    async def _serve_lane(self, connection: Connection, visitor: handshake.Visitor) -> None:
        client, task = self.clients.get(visitor.session), asyncio.current_task()
        assert task
        if not client:
            raise Refusal(errno.ECONNRESET, "The session has ended")
        # A client can do with one lane, so half the places are kept for those who have none.
        has = len(client.live_lanes())
        if has >= MAX_LANES or (has and len(self._tasks) > self._limit // 2):
            raise self._full()
        number = next(self._numbers)
        client.lanes[task], self._lanes[connection.fd] = (number, connection), task
        self._hang_ups.register(connection.fd, select.EPOLLRDHUP | select.EPOLLONESHOT)
        try:
            connection.post(
                visitor.welcome(self._token, visitor.session, self._site.features, number)
            )
            await serve_lane(client, connection)
        finally:
            self._hang_ups.unregister(connection.fd)
            del client.lanes[task], self._lanes[connection.fd]

    def _on_hang_up(self) -> None:
        for fd, _ in self._hang_ups.poll(0):
            self._lanes[fd].cancel()

    def _full(self) -> OSError:
        limits = f"{self._limit} connections, and {MAX_LANES} lanes of a client"
        return Refusal(errno.ECONNREFUSED, f"The server takes at most {limits}")


class Refusal(OSError):
    """The client is told why."""
