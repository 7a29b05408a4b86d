"""One context's client. It passes each of the transport's calls to the `Peer` of that server."""

import asyncio
import builtins
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuio._runtime.finalizers import on_drop
from gpuio._runtime.reserved_thread import ReservedThread
from gpuio.transports import DirEntry, File, Host, Mode, Soon, Source, Stat, Target
from gpuio.transports.remote import wire
from gpuio.transports.remote._file import RemoteEngines, RemoteFile
from gpuio.transports.remote._oneshot_read import try_oneshot_read
from gpuio.transports.remote._peer import Peer, RemoteName
from gpuio.transports.remote._rpc import RpcCall
from gpuio.transports.remote._session import RemoteSession
from gpuio.transports.remote.addresses import parse_authority
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.security import Security
from gpuio.transports.remote.wire import Flag, Kind

T = TypeVar("T")

PEER_SMALL_WINDOW_BYTES = 64 << 20
PEER_LARGE_WINDOW_BYTES = 2 << 30


class RemoteClient:
    """A context's servers, and the thread that talks to them. `Transport` documents the calls."""

    def __init__(self, host: Host, thread: ReservedThread) -> None:
        self._host = host
        self._engines = RemoteEngines(host)
        self._targets: dict[str, Target] = {}
        self._writers: dict[str, set[RemoteSession]] = {}
        self._peers: dict[tuple[str, Security], Peer] = {}
        """Sources that differ in their demands share a server's queue, but not a session."""
        self._default_security = Security(host.options.token, host.options.trusted_network)
        self._thread = LoopThread(thread)
        on_drop(self, self._thread.stop)

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        peer, name, engines = self._peer_of(target, source), _name_of(source), self._engines

        async def open_file(call: RpcCall) -> RemoteFile:
            _ = engines.local_features  # Otherwise the context's loop would have to find them.
            handle = await peer.open(call, name, mode, size)
            try:  # If the call was cancelled meanwhile, nobody else would close the handle.
                call.make_uncancellable()
            except asyncio.CancelledError:
                handle.session.drop_handle(handle.id)
                raise
            return RemoteFile(engines, peer, source, name, mode, handle)

        def open_handle(call: RpcCall) -> Future[Any]:
            return call.run(peer.thread, open_file)

        oneshot = try_oneshot_read(engines, peer, source, name, open_handle)
        return oneshot or open_handle(RpcCall(self._host.caller))

    def stat(self, target: str, source: Source) -> Future[Stat]:
        peer, name = self._peer_of(target, source), _name_of(source)
        return self._run(lambda call: peer.stat(call, name))

    def list(self, target: str, source: Source) -> Future[list[str]]:
        peer, name = self._peer_of(target, source), _name_of(source)
        return self._run(lambda call: peer.list(call, name))

    def scandir(self, target: str, source: Source) -> Future[builtins.list[DirEntry]]:
        peer, name = self._peer_of(target, source), _name_of(source)
        return self._run(lambda call: peer.scandir(call, name))

    def mkdir(self, target: str, source: Source, parents: bool, exist_ok: bool) -> Future[None]:
        flags = (Flag.PARENTS if parents else 0) | (Flag.EXIST_OK if exist_ok else 0)
        return self._change(target, source, Kind.MKDIR, _name_of(source)._replace(flags=flags))

    def rmdir(self, target: str, source: Source) -> Future[None]:
        return self._change(target, source, Kind.RMDIR, _name_of(source))

    def rename(self, target: str, source: Source, new: Source) -> Future[None]:
        peer, names = self._peer_of(target, source, new), (_name_of(source), _name_of(new))
        return self._run(lambda call: peer.change(call, Kind.RENAME, *names))

    def remove(self, target: str, source: Source) -> Future[None]:
        return self._change(target, source, Kind.REMOVE, _name_of(source))

    def close(self) -> None:
        for peer in self._peers.values():
            self._thread.call(peer.close)
        self._thread.stop()
        self._thread.join()
        self._engines.tcp.close()
        self._engines.bounce_buffers.close()

    def _peer_of(self, target: str, source: Source, *others: Source) -> Peer:
        security = self._default_security
        if source.options or others:
            security = Security.of(self._host.options, source, *others)
        if not (peer := self._peers.get((target, security))):
            shared = self._targets.setdefault(
                target, Target(target, PEER_SMALL_WINDOW_BYTES, PEER_LARGE_WINDOW_BYTES)
            )
            writers = self._writers.setdefault(target, set())
            peer = Peer(shared, *parse_authority(source.host), security, self._thread, writers)
            self._peers[target, security] = peer
        return peer

    def _change(self, target: str, source: Source, kind: Kind, name: RemoteName) -> Future[None]:
        peer = self._peer_of(target, source)
        return self._run(lambda call: peer.change(call, kind, name))

    def _run(self, work: Callable[[RpcCall], Awaitable[T]]) -> Future[T]:
        return RpcCall(self._host.caller).run(self._thread, work)


def _name_of(source: Source) -> RemoteName:
    region = source.options.get("region")
    name = RemoteName(source.path, 0) if region is None else RemoteName(region, Flag.REGION)
    wire.check_lengths(os.fsencode(name.text))
    return name
