"""A server, across its restarts. Its coroutines run on the transport's own thread."""

import asyncio
import copy
import errno
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from gpuio.transports import Mode, Stat, Target
from gpuio.transports.remote import backends, wire
from gpuio.transports.remote._fabric_engine import Ferry
from gpuio.transports.remote._rpc import Petition
from gpuio.transports.remote._session import Session
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.wire import Kind

T = TypeVar("T")

URGENT_WINDOW_BYTES = 64 << 20
BULK_WINDOW_BYTES = 2 << 30


class Name(NamedTuple):
    """Of an object on a server."""

    text: str
    flags: int


class Opening(NamedTuple):
    """A handle, which is good for as long as its session."""

    session: Session
    ferries: dict[backends.FabricBackend, Ferry]
    handle: int
    flags: int
    version: tuple[Stat, int]
    name_identity: bytes


class Peer:
    def __init__(self, name: str, host: str, port: int, token: str | None, thread: LoopThread):
        self.target = Target(name, URGENT_WINDOW_BYTES, BULK_WINDOW_BYTES)
        self.thread = thread
        self._host, self._port, self._token = host, port, token
        self.session: Session | None = None
        self._ferries: dict[backends.FabricBackend, Ferry]
        self._dialling: asyncio.Task[Session | OSError] | None = None
        self._silence: tuple[float, OSError | None] = -math.inf, None

    async def open(self, petition: Petition, name: Name, mode: Mode, size: int) -> Opening:
        flags, body = name.flags | wire.MODES.index(mode), wire.encode_names(name.text)

        async def ask(session: Session) -> Opening:
            ferries = self._ferries
            if mode is Mode.PATCH:  # which may create the file
                petition.insist()
            frame = petition.frame(Kind.OPEN, flags=flags, count=size, body=body)
            async with session.exchange(frame) as exchange:
                answer = await exchange.next()
            version = wire.decode_stat(answer.body)
            name_identity = wire.decode_name_identity(answer.body)
            return Opening(session, ferries, exchange.id, answer.flags, version, name_identity)

        return await self._harmlessly(petition, ask)

    async def stat(self, petition: Petition, name: Name) -> Stat:
        async def ask(session: Session) -> Stat:
            answer = await session.ask(_about(petition, Kind.STAT, name))
            return wire.decode_stat(answer.body)[0]

        return await self._harmlessly(petition, ask)

    async def list(self, petition: Petition, name: Name) -> list[str]:
        async def ask(session: Session) -> list[str]:
            names = []
            async with session.exchange(_about(petition, Kind.LIST, name)) as exchange:
                while not exchange.is_over:
                    names += wire.decode_names((await exchange.next(Kind.MORE)).body)
            return sorted(names)

        return await self._harmlessly(petition, ask)

    async def change(self, petition: Petition, kind: Kind, *names: Name) -> None:
        session = await self._connected(petition)
        petition.insist()
        await session.ask(_about(petition, kind, *names))

    def close(self) -> None:
        if self._dialling:
            self._dialling.cancel()
        if self.session:
            self.session.fail(OSError(errno.ESHUTDOWN, "The context was closed"))

    async def _harmlessly(self, petition: Petition, ask: Callable[[Session], Awaitable[T]]) -> T:
        """A connection may have died unnoticed, so what can be asked twice gets a second one."""
        old = self.session
        session = await self._connected(petition)
        try:
            return await ask(session)
        except ConnectionResetError:
            if session is not old or not session.failure:
                raise
        return await ask(await self._connected(petition))

    async def _connected(self, petition: Petition) -> Session:
        if self.session and not self.session.failure:
            return self.session
        # Else a long queue would wait for a silent server once for each of its requests.
        noticed_at, failure = self._silence
        if failure and petition.submitted_at <= noticed_at:
            raise copy.copy(failure)
        self._dialling = self._dialling or self.thread.spawn(self._dial())
        if isinstance(outcome := await asyncio.shield(self._dialling), OSError):
            raise copy.copy(outcome)
        return outcome

    async def _dial(self) -> Session | OSError:
        try:
            session = await Session.begin(self.thread, self._host, self._port, self._token)
        except OSError as error:
            self._note(error, time.monotonic())
            return error
        finally:
            self._dialling = None
        self.session = session
        self._ferries = {carrier: Ferry(session, carrier) for carrier in backends.ALL}
        session.ended.add_done_callback(lambda _: self._note(session.failure, session.failed_at))
        return session

    def _note(self, failure: OSError | None, at: float) -> None:
        if failure and failure.errno == errno.ECONNABORTED:
            self._silence = at, copy.copy(failure)


def _about(petition: Petition, kind: Kind, *names: Name) -> wire.Frame:
    body = wire.encode_names(*(name.text for name in names))
    return petition.frame(kind, flags=names[0].flags, body=body)
