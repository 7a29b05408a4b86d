"""Accepts connections, authenticates them, and serves each in a task."""

import asyncio
import contextlib
import errno
import itertools
import logging
import os
import secrets
import select
import socket
from typing import Any

from gpuio._runtime.callbacks import GuardedLogger
from gpuio.server._client import ClientSession
from gpuio.server._state import ServerState, share_of_descriptors
from gpuio.server._tcp_handler import serve_data_connection
from gpuio.transports.remote import handshake, wire
from gpuio.transports.remote.connection import FrameConnection, disable_pacing_on_loopback
from gpuio.transports.remote.handshake import AuthenticatedClient
from gpuio.transports.remote.security import Security

log = GuardedLogger(logging.getLogger("gpuio.server"))

MAX_CONNECTIONS = 4096
MAX_DATA_CONNECTIONS = 32
"""One client may have this many."""
HANDSHAKE_TIMEOUT_S = 5.0
ACCEPTS_PER_TURN = 64
ACCEPT_RETRY_S = 0.1


class Acceptor:
    """Owns the listening socket and every connection."""

    def __init__(
        self, state: ServerState, listener: socket.socket, security: Security, limit: int | None
    ) -> None:
        self.clients: dict[bytes, ClientSession] = {}
        self.state, self._listener, self._security = state, listener, security
        self._limit = limit or share_of_descriptors(2, MAX_CONNECTIONS)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        # A client stops a request by closing its data connection, but nothing reads that connection
        # while the request is served. So this watches for the close.
        self._hangup_poller = select.epoll()
        self._data_tasks: dict[int, asyncio.Task[Any]] = {}
        self._loop.add_reader(self._hangup_poller.fileno(), self._on_hangup)
        self._connection_ids = itertools.count(1)
        self._retry_timer: asyncio.TimerHandle | None = None
        self._listen()

    async def close(self) -> None:
        """Stop listening, and cancel and wait for every connection's task."""
        if self._retry_timer:
            self._retry_timer.cancel()
        self._loop.remove_reader(self._listener.fileno())
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # A forked child may have a copy.
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._loop.remove_reader(self._hangup_poller.fileno())
        self._hangup_poller.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                sock, address = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # We may be out of descriptors, so do not spin.
                log.warning("The server cannot take a connection: %s", error)
                self._loop.remove_reader(self._listener.fileno())
                self._retry_timer = self._loop.call_later(ACCEPT_RETRY_S, self._listen)
                return
            connection = FrameConnection(sock)
            if len(self._tasks) >= self._limit:
                connection.post(handshake.greeting(), wire.encode_error(0, self._limit_error()))
                connection.close()
                continue
            self._tasks.add(
                task := self._loop.create_task(self._serve_connection(connection, address[0]))
            )
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _, connection=connection: connection.close())  # type: ignore[misc]

    async def _serve_connection(self, connection: FrameConnection, origin: str) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                peer = await handshake.authenticate_client(connection, self._security)
            if peer.session == handshake.NEW_SESSION:
                await self._serve_session(connection, peer)
            else:
                await self._serve_data_connection(connection, peer)
        except OSError as error:
            if not isinstance(error, ConnectionResetError | BrokenPipeError):
                log.info("A connection from %s was ended: %s", origin, error.strerror or "too slow")
            if isinstance(error, wire.ProtocolError | _RefusedError | PermissionError):
                connection.post(wire.encode_error(0, error))

    async def _serve_session(self, connection: FrameConnection, peer: AuthenticatedClient) -> None:
        if self.state.is_draining:
            raise _RefusedError(errno.ECONNREFUSED, "The server is shutting down")
        session = secrets.token_bytes(handshake.SESSION_BYTES)
        client = self.clients[session] = ClientSession(self.state, connection, peer.allows_clear)
        task = asyncio.current_task()
        assert task
        self.state.sessions[session] = connection, task
        task.add_done_callback(lambda _: self.state.sessions.pop(session))
        try:
            connection.post(peer.acceptance(self._security, session, self.state.features))
            await client.serve()
        except wire.ProtocolError as error:  # It must be sent before the shutdown below.
            connection.post(wire.encode_error(0, error))
            raise
        finally:
            connection.shutdown()
            del self.clients[session]
            await client.close()

    async def _serve_data_connection(
        self, connection: FrameConnection, peer: AuthenticatedClient
    ) -> None:
        client, task = self.clients.get(peer.session), asyncio.current_task()
        assert task
        if not client:
            raise _RefusedError(errno.ECONNRESET, "The session has ended")
        if not connection.tls and not client.allows_clear:
            raise _RefusedError(errno.EACCES, "The session's data connections need TLS")
        # One data connection is enough to work, so half the limit is kept for clients with none.
        count = len(client.live_data_connections())
        if count >= MAX_DATA_CONNECTIONS or (count and len(self._tasks) > self._limit // 2):
            raise self._limit_error()
        connection_id = next(self._connection_ids)
        client.data_connections[task] = connection_id, connection
        self._data_tasks[connection.fd] = task
        self._hangup_poller.register(connection.fd, select.EPOLLRDHUP | select.EPOLLONESHOT)
        try:
            features = self.state.features
            connection.post(peer.acceptance(self._security, peer.session, features, connection_id))
            await serve_data_connection(client, connection)
        finally:
            self._hangup_poller.unregister(connection.fd)
            del client.data_connections[task], self._data_tasks[connection.fd]

    def _on_hangup(self) -> None:
        for fd, _ in self._hangup_poller.poll(0):
            self._data_tasks[fd].cancel()

    def _limit_error(self) -> OSError:
        limits = f"{self._limit} connections, and {MAX_DATA_CONNECTIONS} for a client's data"
        return _RefusedError(errno.ECONNREFUSED, f"The server takes at most {limits}")


class _RefusedError(OSError):
    """The server refuses a connection, and tells the client why."""


def listen(family: socket.AddressFamily, address: Any) -> socket.socket:
    """Return a socket that listens at this address, for an `Acceptor`."""
    try:
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        code = error.errno or errno.EIO
        raise OSError(code, os.strerror(code), f"{address[0]}:{address[1]}") from None
    disable_pacing_on_loopback(listener, address[0])
    listener.setblocking(False)
    return listener
