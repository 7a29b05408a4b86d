"""A server, across reconnections. The coroutines here run on the transport's own thread."""

import asyncio
import builtins
import copy
import errno
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, TypeVar

from gpuio._runtime.gil import paced, sort_paced
from gpuio.transports import DirEntry, Mode, Stat, Target
from gpuio.transports.remote import backends, wire
from gpuio.transports.remote._fabric_engine import FabricEngine
from gpuio.transports.remote._rpc import RpcCall
from gpuio.transports.remote._session import RemoteSession
from gpuio.transports.remote.loops import LoopThread, to_thread
from gpuio.transports.remote.security import Security
from gpuio.transports.remote.wire import Flag, Kind

T = TypeVar("T")


class RemoteName(NamedTuple):
    """The path of a file on a server, or with `Flag.REGION` the name of a region."""

    text: str
    flags: int


class RemoteHandle(NamedTuple):
    """An object that the server has open for us. It is valid for as long as its session."""

    session: RemoteSession
    fabrics: dict[backends.FabricBackend, FabricEngine]
    id: int
    flags: int
    version: tuple[Stat, int]
    """The object's status and identity when it was opened."""
    name_identity: bytes


class Peer:
    """Makes the calls about names, and starts a session whenever one is needed."""

    def __init__(
        self,
        target: Target,
        host: str,
        port: int,
        security: Security,
        thread: LoopThread,
        writers: set[RemoteSession],
    ):
        self.target = target
        self.thread = thread
        self._host, self._port, self._security = host, port, security
        self.session: RemoteSession | None = None
        self._fabrics: dict[backends.FabricBackend, FabricEngine]
        self._connecting: asyncio.Task[RemoteSession | OSError] | None = None
        self._last_silence: tuple[float, OSError | None] = -math.inf, None
        """When a server that did not answer was last given up on, and with what error."""
        self._writers = writers
        """The sessions that may have asked the server for a change, until it has ended them. The
        context's peers of one server share this set."""

    async def open(self, call: RpcCall, name: RemoteName, mode: Mode, size: int) -> RemoteHandle:
        flags, body = name.flags | wire.OPEN_MODES.index(mode), wire.encode_names(name.text)

        async def attempt(session: RemoteSession) -> RemoteHandle:
            fabrics = self._fabrics
            if mode is not Mode.READ:
                await self._end_lost_writers(call, session)
            if mode is Mode.PATCH:  # This mode may create the file.
                call.make_uncancellable()
            frame = call.frame(Kind.OPEN, flags=flags, count=size, body=body)
            async with session.start_request(frame) as pending:
                reply = await pending.next_reply()
            version = wire.decode_stat(reply.body)
            name_identity = wire.decode_name_identity(reply.body)
            return RemoteHandle(session, fabrics, pending.id, reply.flags, version, name_identity)

        return await self._with_one_retry(call, attempt)

    async def stat(self, call: RpcCall, name: RemoteName) -> Stat:
        async def attempt(session: RemoteSession) -> Stat:
            reply = await session.request(_frame_with_names(call, Kind.STAT, name))
            return wire.decode_stat(reply.body)[0]

        return await self._with_one_retry(call, attempt)

    async def list(self, call: RpcCall, name: RemoteName) -> list[str]:
        return await self._listing(call, Kind.LIST, name, wire.decode_list)

    async def scandir(self, call: RpcCall, name: RemoteName) -> builtins.list[DirEntry]:
        return await self._listing(call, Kind.SCAN, name, wire.decode_entries)

    async def change(self, call: RpcCall, kind: Kind, *names: RemoteName) -> None:
        """Make, rename or remove. Once it is sent, the call is neither cancelled nor repeated."""
        session = await self._live_session(call)
        await self._end_lost_writers(call, session)
        call.make_uncancellable()
        await session.request(_frame_with_names(call, kind, *names))

    def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self.session:
            self.session.fail(OSError(errno.ESHUTDOWN, "The context was closed"))

    async def _end_lost_writers(self, call: RpcCall, session: RemoteSession) -> None:
        """Wait until the server can no longer act on a lost session. Call this before any change.

        A write that has failed here may still be on the network, or on its way to a slow disk. It
        must not land on top of a later write that succeeds.
        """
        while lost := next((each for each in self._writers if each.failure), None):
            session.raise_if_failed()  # A lost session cannot end itself, or another.
            if session.features & Flag.ENDS_SESSIONS:
                await session.request(call.frame(Kind.END_SESSION, body=lost.id))
            self._writers.discard(lost)
        self._writers.add(session)

    async def _listing(
        self, call: RpcCall, kind: Kind, name: RemoteName, decode: Callable[[bytes], Iterable[T]]
    ) -> builtins.list[T]:
        """Make a request whose answer comes in MORE frames, and return their items, sorted."""

        async def attempt(session: RemoteSession) -> builtins.list[bytes]:
            bodies = []
            async with session.start_request(_frame_with_names(call, kind, name)) as pending:
                while not pending.has_ended:
                    bodies.append((await pending.next_reply(Kind.MORE)).body)
            return bodies

        def decode_all(bodies: builtins.list[bytes]) -> builtins.list[T]:
            items = [item for body in bodies for item in paced(decode(body))]
            sort_paced(items)
            return items

        # A long listing would hold up the other requests on this thread.
        return await to_thread(decode_all, await self._with_one_retry(call, attempt))

    async def _with_one_retry(
        self, call: RpcCall, attempt: Callable[[RemoteSession], Awaitable[T]]
    ) -> T:
        """Make a request that is safe to repeat. Retry if the session had died unnoticed."""
        old = self.session
        session = await self._live_session(call)
        try:
            return await attempt(session)
        except ConnectionResetError:
            if session is not old or not session.failure:
                raise
        return await attempt(await self._live_session(call))

    async def _live_session(self, call: RpcCall) -> RemoteSession:
        if self.session and not self.session.failure:
            return self.session
        # A request that was queued when the server fell silent fails with it. Otherwise a long
        # queue would wait out the silence once for each of its requests.
        noticed_at, failure = self._last_silence
        if failure and call.submitted_at <= noticed_at:
            raise copy.copy(failure)
        self._connecting = self._connecting or self.thread.spawn(self._connect())
        if isinstance(outcome := await asyncio.shield(self._connecting), OSError):
            raise copy.copy(outcome)
        return outcome

    async def _connect(self) -> RemoteSession | OSError:
        """Start a session. A failure is returned, because every waiter may have been cancelled."""
        try:
            session = await RemoteSession.connect(
                self.thread, self._host, self._port, self._security
            )
        except OSError as error:
            self._remember_silence(error, time.monotonic())
            return error
        finally:
            self._connecting = None
        self.session = session
        self._fabrics = {backend: FabricEngine(session, backend) for backend in backends.ALL}
        session.ended.add_done_callback(
            lambda _: self._remember_silence(session.failure, session.failed_at)
        )
        return session

    def _remember_silence(self, failure: OSError | None, at: float) -> None:
        if failure and failure.errno == errno.ECONNABORTED:
            self._last_silence = at, copy.copy(failure)


def _frame_with_names(call: RpcCall, kind: Kind, *names: RemoteName) -> wire.Frame:
    body = wire.encode_names(*(name.text for name in names))
    return call.frame(kind, flags=names[0].flags, body=body)
