"""One authenticated connection to a server, its heartbeat and its lanes.

It lives on the transport's own thread. Once it has failed it stays so, and `Peer` makes another.
"""

import asyncio
import contextlib
import copy
import encodings.idna  # noqa: F401 (or the first lookup would, and a fork might not wait for it)
import errno
import socket
import time
from collections.abc import AsyncIterator
from typing import Any, Self

from gpuio._base.priority import Priority
from gpuio._runtime.thread_pool import run_in_thread
from gpuio.transports.engine import _engine
from gpuio.transports.remote import handshake, wire
from gpuio.transports.remote._pending_calls import Exchange, Exchanges
from gpuio.transports.remote.connection import Connection, is_loopback, silence, spare_pacing
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.wire import Frame, Kind

BEAT_S = 0.5
MISSED_BEATS = 8
"""They are counted, not timed, so that a stall of our own is not blamed on the server."""
MISSED_BEATS_LINKING = 40
"""A server that loads a library holds its GIL meanwhile, and its disk may be a slow one."""
REDIAL_S = 1.0
DIALS = 3

Address = tuple[socket.AddressFamily, Any]


class Session:
    def __init__(
        self,
        thread: LoopThread,
        address: Address,
        token: str | None,
        connection: Connection,
        welcome: handshake.Welcome,
    ) -> None:
        self.thread = thread
        self.features = welcome.features
        self.local_address = connection.local_address
        self.is_loopback = is_loopback(self.local_address)
        self.failure: OSError | None = None
        self.failed_at = 0.0
        self.ended = asyncio.get_running_loop().create_future()
        self.lanes = _engine.Lanes()
        self.lanes_wanted = 0
        self.lane_refusal: OSError | None = None
        self.links_under_way = 0
        self._address, self._token, self._secret = address, token, welcome.session
        self._connection = connection
        self._exchanges = Exchanges(connection)
        # Each priority has its own share of the server's limit, so none waits for another. The
        # last quarter is for cancelled requests, which linger there.
        share = wire.MAX_REQUESTS // 4
        self._room = [asyncio.Semaphore(share) for _ in Priority]
        # Opens that wait for a handle must leave room for the requests that would free one.
        self._room_for_opens = [asyncio.Semaphore(max(share // 2, 1)) for _ in Priority]
        self._was_heard = False
        self._lanes_at_work: set[int] = set()
        self._dials: set[asyncio.Task[None]] = set()
        self._redial_at = 0.0
        thread.spawn(self._listen())

    @classmethod
    async def begin(cls, thread: LoopThread, host: str, port: int, token: str | None) -> Self:
        failures = []
        for address in await _addresses_of(host, port):
            try:
                return cls(thread, address, token, *await _dial(address, token))
            except OSError as error:
                failures.append(error)
        raise min(failures, key=lambda error: error.errno == errno.ECONNREFUSED)

    @contextlib.asynccontextmanager
    async def exchange(self, frame: Frame) -> AsyncIterator[Exchange]:
        """Leaving it early cancels the request."""
        room_for_opens = self._room_for_opens[frame.priority]
        share = room_for_opens if frame.kind is Kind.OPEN else contextlib.nullcontext()
        async with share, self._room[frame.priority]:
            self.check()
            exchange = Exchange(self._exchanges, frame)
            try:
                yield exchange
            finally:
                exchange.end()

    async def ask(self, frame: Frame) -> Frame:
        async with self.exchange(frame) as exchange:
            return await exchange.next()

    def drop(self, handle: int) -> None:
        """Close it without waiting."""
        self._connection.post(Frame(Kind.CANCEL, id=handle))

    def check(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)

    def fail(self, failure: OSError) -> None:
        if self.failure:
            return
        self.failed_at = time.monotonic()
        self.failure = copy.copy(failure)  # without its frames
        self.lanes.fail(failure.errno or errno.EIO)
        self._connection.hang_up()
        for exchange in self._exchanges.values():
            exchange.answers.put_nowait(self.failure)
        for dial in self._dials:
            dial.cancel()
        self.ended.set_result(None)

    def add_lanes(self) -> None:
        """Up to `lanes_wanted`, if the server will have them."""
        count = self.lanes.count()
        if not self.failure and (not count or time.monotonic() >= self._redial_at):
            for _ in range(self.lanes_wanted - count - len(self._dials)):
                self._dials.add(self.thread.spawn(self._add_lane()))

    async def _add_lane(self) -> None:
        try:
            for tries_left in reversed(range(DIALS)):
                try:
                    connection, welcome = await _dial(self._address, self._token, self._secret)
                    return self.lanes.add(connection.socket.detach(), welcome.lane)
                except ConnectionRefusedError:  # perhaps for a lane that we have only just closed
                    if not tries_left or self.lanes.count():
                        raise
                    await asyncio.sleep(BEAT_S / 10)
        except OSError as error:
            self._redial_at, self.lane_refusal = time.monotonic() + REDIAL_S, copy.copy(error)
            if len(self._dials) > 1 or self.lanes.count():
                return
            if error.errno in (errno.ECONNABORTED, errno.ECONNRESET):
                self.fail(error)
            self.lanes.refuse()
        finally:
            self._dials.discard(asyncio.current_task())

    async def _listen(self) -> None:
        beating = self.thread.spawn(self._beat())
        try:
            while True:
                frame = await self._connection.receive()
                self._was_heard = True
                if exchange := self._exchanges.get(frame.id):
                    exchange.answers.put_nowait(frame)
                elif not frame.id and frame.kind is Kind.ERROR:
                    raise wire.decode_error(frame.count, frame.body)
                elif not frame.id:
                    self._lanes_at_work.update(wire.decode_numbers(frame.body))
        except OSError as error:
            self.fail(error)
        finally:
            self.fail(OSError(errno.ESHUTDOWN, "The context was closed"))
            beating.cancel()
            self._connection.close()

    async def _beat(self) -> None:
        """A server may be slow on a lane where it says that it is at work, but never silent."""
        missed: dict[object, int] = {}
        while max(missed.values(), default=0) < (
            MISSED_BEATS_LINKING if self.links_under_way else MISSED_BEATS
        ):
            self._was_heard, self._lanes_at_work = False, set()
            waiting = self.lanes.waiting()
            if is_awaited := bool(self._exchanges or waiting):
                self._connection.post(Frame(Kind.PING))
            self.add_lanes()
            await asyncio.sleep(BEAT_S)
            # A lane that has moved a byte since then is another key.
            silent: list[object] = [lane for lane in waiting if lane[0] not in self._lanes_at_work]
            silent += [self] * (is_awaited and not self._was_heard)
            missed = {each: missed.get(each, 0) + 1 for each in silent}
        self.fail(silence(max(missed.values()) * BEAT_S))


async def _addresses_of(host: str, port: int) -> list[Address]:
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


async def _dial(
    address: Address, token: str | None, session: bytes = handshake.NEW_SESSION
) -> tuple[Connection, handshake.Welcome]:
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(address[0], socket.SOCK_STREAM))
        connection = Connection(sock, MISSED_BEATS * BEAT_S)
        on_failure.callback(connection.close)
        spare_pacing(sock, address[1][0])
        if (code := sock.connect_ex(address[1])) == errno.EINPROGRESS:
            await connection.wait(writing=True)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise wire.decode_error(code)
        welcome = await handshake.introduce(connection, token, session)
        on_failure.pop_all()
    return connection, welcome
