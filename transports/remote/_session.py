"""One session with a server: its control connection, its heartbeat and its data connections.

A session lives on the transport's own thread. It never recovers from a failure: `Peer` makes
another.
"""

import asyncio
import contextlib
import copy
import encodings.idna  # noqa: F401 (A lookup would import it lazily, which is not fork-safe.)
import errno
import functools
import socket
import time
from collections.abc import AsyncIterator
from typing import Any, Self

from gpuio._base.priority import Priority
from gpuio._runtime.thread_pool import run_in_thread
from gpuio.transports.engine import _engine
from gpuio.transports.remote import handshake, wire
from gpuio.transports.remote._pending_requests import PendingRequest, PendingRequests
from gpuio.transports.remote.addresses import is_loopback
from gpuio.transports.remote.connection import (
    FrameConnection,
    disable_pacing_on_loopback,
    silence_error,
)
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.security import Security
from gpuio.transports.remote.wire import Frame, Kind

HEARTBEAT_S = 0.5
MAX_MISSED_HEARTBEATS = 8
"""We count heartbeats instead of time, so that a delay of our own is not blamed on the server."""
MAX_MISSED_WHILE_LINKING = 40
"""The server holds its GIL while it loads UCX or libfabric, perhaps from a slow disk."""
RECONNECT_DELAY_S = 1.0
"""After a data connection could not be made, a session that has others waits this long to retry."""
CONNECT_ATTEMPTS = 3

ServerAddress = tuple[socket.AddressFamily, Any]


class RemoteSession:
    """Sends requests on the control connection, and keeps the data connections open."""

    def __init__(
        self,
        thread: LoopThread,
        address: ServerAddress,
        security: Security,
        connection: FrameConnection,
        accepted: handshake.HandshakeReply,
    ) -> None:
        self.thread = thread
        self.features = accepted.features
        self.local_address = connection.local_address
        self.is_loopback = is_loopback(self.local_address)
        self.is_encrypted = bool(connection.tls) and not handshake.both_trust(
            security, accepted.features
        )
        """Whether data needs TLS. On a trusted network, only the control connection has it."""
        self.why_encrypted = security.why_encrypted() if self.is_encrypted else None
        self.failure: OSError | None = None
        self.failed_at = 0.0
        self.ended = asyncio.get_running_loop().create_future()
        """It is done once the session has failed or been closed."""
        self.data_connections = _engine.ConnectionPool()
        """The native engine's workers take their connections from this pool."""
        self.connections_wanted = 0
        """How many data connections `TcpEngine` has work for."""
        self.connect_error: OSError | None = None
        """Why the last data connection could not be made."""
        self.links_in_progress = 0
        self._address, self.id = address, accepted.session
        self.security = security
        self._control = connection
        self._pending = PendingRequests(connection)
        # Each priority has a quarter of the server's limit, so none waits for another. The last
        # quarter is for cancelled requests, which the server counts until they have stopped.
        share = wire.MAX_SESSION_REQUESTS // 4
        self._request_slots = [asyncio.Semaphore(share) for _ in Priority]
        # Opens that wait for a handle must leave room for the requests that would free one.
        self._open_slots = [asyncio.Semaphore(max(share // 2, 1)) for _ in Priority]
        self._has_replied = False
        self._busy_on_server: set[int] = set()
        self._connecting: set[asyncio.Task[None]] = set()
        self._reconnect_at = 0.0
        thread.spawn(self._receive_replies())

    @classmethod
    async def connect(cls, thread: LoopThread, host: str, port: int, security: Security) -> Self:
        """Start a session at the first of the host's addresses that works."""
        failures = []
        for address in await _resolve_host(host, port):
            try:
                return cls(thread, address, security, *await _connect(address, security))
            except OSError as error:
                failures.append(error)
        # Any other error says more than a refusal, which may be from the wrong address family.
        raise min(failures, key=lambda error: error.errno == errno.ECONNREFUSED)

    @contextlib.asynccontextmanager
    async def start_request(self, frame: Frame) -> AsyncIterator[PendingRequest]:
        """Send a request, for a block that reads its replies. Leaving early cancels it."""
        open_slots = self._open_slots[frame.priority]
        open_slot = open_slots if frame.kind is Kind.OPEN else contextlib.nullcontext()
        async with open_slot, self._request_slots[frame.priority]:
            self.raise_if_failed()
            pending = PendingRequest(self._pending, frame)
            try:
                yield pending
            finally:
                pending.close()

    async def request(self, frame: Frame) -> Frame:
        """Send a request, and return its DONE."""
        async with self.start_request(frame) as pending:
            return await pending.next_reply()

    def drop_handle(self, handle: int) -> None:
        """Close a handle without waiting for the server."""
        self._control.post(Frame(Kind.CANCEL, id=handle))

    def raise_if_failed(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)

    def fail(self, failure: OSError) -> None:
        """End the session, and with it every request and transfer. Only the first call counts."""
        if self.failure:
            return
        self.failed_at = time.monotonic()
        self.failure = copy.copy(failure)  # The copy has no traceback to keep frames alive.
        self.data_connections.fail(failure.errno or errno.EIO)
        self._control.shutdown()
        for pending in self._pending.values():
            pending.replies.put_nowait(self.failure)
        for task in self._connecting:
            task.cancel()
        self.ended.set_result(None)

    def fail_threadsafe(self, failure: OSError) -> None:
        """Call `fail` from another thread. The data connections take nothing more from now on."""
        self.data_connections.fail(failure.errno or errno.EIO)
        self.thread.call(functools.partial(self.fail, failure))

    def add_connections(self) -> None:
        """Start data connections until there are `connections_wanted`."""
        count = self.data_connections.count()
        if not self.failure and (not count or time.monotonic() >= self._reconnect_at):
            for _ in range(self.connections_wanted - count - len(self._connecting)):
                self._connecting.add(self.thread.spawn(self._add_connection()))

    async def _add_connection(self) -> None:
        try:
            for tries_left in reversed(range(CONNECT_ATTEMPTS)):
                try:
                    connection, accepted = await _connect(
                        self._address, self.security, self.id, allows_clear=not self.is_encrypted
                    )
                    return self.data_connections.add(
                        connection.socket.detach(), accepted.connection_id, connection.tls
                    )
                except ConnectionRefusedError:
                    # The server may still be counting a connection that we have just closed.
                    if not tries_left or self.data_connections.count():
                        raise
                    await asyncio.sleep(HEARTBEAT_S / 10)
        except OSError as error:
            self._reconnect_at = time.monotonic() + RECONNECT_DELAY_S
            self.connect_error = copy.copy(error)
            if len(self._connecting) > 1 or self.data_connections.count():
                return  # Another connection can do the work.
            if error.errno in (errno.ECONNABORTED, errno.ECONNRESET):
                self.fail(error)
            self.data_connections.refuse()
        finally:
            self._connecting.discard(asyncio.current_task())

    async def _receive_replies(self) -> None:
        heartbeat = self.thread.spawn(self._send_heartbeats())
        try:
            while True:
                frame = await self._control.receive()
                self._has_replied = True
                if pending := self._pending.get(frame.id):
                    pending.replies.put_nowait(frame)
                elif not frame.id and frame.kind is Kind.ERROR:
                    raise wire.decode_error(frame.count, frame.body)
                elif not frame.id:  # This is the reply to a PING.
                    self._busy_on_server.update(wire.decode_numbers(frame.body))
        except OSError as error:
            self.fail(error)
        finally:
            self.fail(OSError(errno.ESHUTDOWN, "The context was closed"))
            heartbeat.cancel()
            self._control.close()

    async def _send_heartbeats(self) -> None:
        """Ping the server while anything waits for it, and fail the session if it falls silent.

        A data connection is silent if it waits and moves no byte, unless the server's reply says
        that it is busy with that connection's IO. So a slow disk is not taken for a lost server.
        """
        missed: dict[object, int] = {}
        while max(missed.values(), default=0) < (
            MAX_MISSED_WHILE_LINKING if self.links_in_progress else MAX_MISSED_HEARTBEATS
        ):
            self._has_replied, self._busy_on_server = False, set()
            waiting = self.data_connections.waiting()
            if expects_reply := bool(self._pending or waiting):
                self._control.post(Frame(Kind.PING))
            self.add_connections()
            await asyncio.sleep(HEARTBEAT_S)
            # Each key is a connection's ID and its byte count, so any progress restarts its count.
            silent: list[object] = [each for each in waiting if each[0] not in self._busy_on_server]
            if expects_reply and not self._has_replied:
                silent.append(self)
            missed = {each: missed.get(each, 0) + 1 for each in silent}
        self.fail(silence_error(max(missed.values()) * HEARTBEAT_S))


async def _resolve_host(host: str, port: int) -> list[ServerAddress]:
    try:
        try:
            found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
        except socket.gaierror:
            lookup = run_in_thread(socket.getaddrinfo, host, port, 0, socket.SOCK_STREAM)
            found = await asyncio.wrap_future(lookup)
    except (socket.gaierror, UnicodeError) as error:
        why = getattr(error, "strerror", error)
        raise OSError(errno.EHOSTUNREACH, f"The host's name cannot be resolved ({why})") from None
    return [(family, address) for family, *_, address in found]


async def _connect(
    address: ServerAddress,
    security: Security,
    session: bytes = handshake.NEW_SESSION,
    allows_clear: bool | None = None,
) -> tuple[FrameConnection, handshake.HandshakeReply]:
    """Connect and authenticate, to start a session or to add a data connection to one.

    A session's first connection has no `allows_clear` yet, and is plain only on loopback.
    """
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(address[0], socket.SOCK_STREAM))
        connection = FrameConnection(sock, MAX_MISSED_HEARTBEATS * HEARTBEAT_S)
        on_failure.callback(connection.close)
        disable_pacing_on_loopback(sock, address[1][0])
        if (code := sock.connect_ex(address[1])) == errno.EINPROGRESS:
            await connection.wait(writing=True)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise wire.decode_error(code)
        if allows_clear is None:
            allows_clear = connection.is_loopback and not security.always_encrypts
        accepted = await handshake.authenticate_to_server(
            connection, security, session, use_tls=not allows_clear
        )
        on_failure.pop_all()
    return connection, accepted
