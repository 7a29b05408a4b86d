"""The transport of rdma://. It parses URIs, and passes calls about names to a `Peer`."""

import asyncio
import builtins
import errno
import functools
import os
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuio._runtime.finalizers import on_drop
from gpuio.transports import Capability, DirEntry, File, Host, Mode, Soon, Source, Stat, Transport
from gpuio.transports.remote import wire
from gpuio.transports.remote._file import RemoteEngines, RemoteFile
from gpuio.transports.remote._oneshot_read import try_oneshot_read
from gpuio.transports.remote._peer import Peer, RemoteName
from gpuio.transports.remote._router import RouteOptions
from gpuio.transports.remote._rpc import RpcCall
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.wire import Flag, Kind

T = TypeVar("T")

_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]+))(?::([0-9]{1,5}))?")


class _PeerTable:
    """One context's servers, and the thread that talks to them. That starts with the first call."""

    def __init__(self, host: Host) -> None:
        self.engines = RemoteEngines(host)
        self._peers: dict[str, Peer] = {}
        self._thread: LoopThread | None = None

    def get(self, target: str, source: Source) -> Peer:
        if target not in self._peers:
            if not self._thread:
                self._thread = LoopThread("gpuio-remote")
                on_drop(self, self._thread.stop)
            token = self.engines.host.options.token
            self._peers[target] = Peer(target, *_address_of(source.host), token, self._thread)
        return self._peers[target]

    def close(self) -> None:
        if self._thread:
            for peer in self._peers.values():
                self._thread.call(peer.close)
            self._thread.stop()
            self._thread.join()
        self.engines.tcp.close()
        self.engines.bounce_buffers.close()


class _RemoteBase(Transport):
    """What the transports of remote files and of remote regions have in common."""

    options = ("region", "use_gdr", "via")

    def __init__(self, host: Host, peers: _PeerTable) -> None:
        super().__init__(host)
        self._peers = peers

    @staticmethod
    def check(source: Source) -> None:
        # The message must not repeat the URI, which holds a secret.
        if "@" in source.host or "token" in source.options:
            raise ValueError("an rdma:// URI takes no token: set GPUIO_TOKEN, or Context(token=)")
        try:
            _address_of(source.host)
        except ValueError:
            raise ValueError(
                f"{source.text}: an rdma:// URI takes a host, and a port from 1 to 65535 unless "
                f"that is {wire.DEFAULT_PORT}, as in rdma://server:7000/path"
            ) from None
        RouteOptions.of(source)
        if "region" in source.options and source.path not in ("", "/"):
            raise ValueError(f"{source.text}: a region has no path, as in rdma://server/?region=kv")
        if "\0" in source.options.get("region", ""):
            raise ValueError(f"{source.text!r}: a region's name cannot hold a null byte")

    def locate(self, source: Source) -> str:
        host, port = _address_of(source.host)
        return f"rdma://[{host}]:{port}" if ":" in host else f"rdma://{host}:{port}"

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        peer, name, engines = self._peers.get(target, source), _name_of(source), self._peers.engines

        async def open_file(call: RpcCall) -> RemoteFile:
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
        return oneshot or open_handle(RpcCall(self.host.caller))

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        peer, name = self._peers.get(target, source), _name_of(source)
        return self._run(peer, lambda call: peer.stat(call, name))

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        peer, name = self._peers.get(target, source), _name_of(source)
        return self._run(peer, lambda call: peer.list(call, name))

    def scandir(self, target: str, source: Source) -> Soon[builtins.list[DirEntry]]:
        peer, name = self._peers.get(target, source), _name_of(source)
        return self._run(peer, lambda call: peer.scandir(call, name))

    def _run(self, peer: Peer, work: Callable[[RpcCall], Awaitable[T]]) -> Future[T]:
        return RpcCall(self.host.caller).run(peer.thread, work)


class RemoteRegionTransport(_RemoteBase):
    """The transport of sources that have `?region=`."""

    capabilities = frozenset({Capability.GPU, Capability.PATCH, Capability.LIST, Capability.SCAN})
    fixed_size = True
    builds_beside = True

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        # The protocol has no mode for a rewrite. A region's replacement is one, because a client
        # can never change a region's size.
        return super().open(target, source, Mode.REPLACE if mode is Mode.REWRITE else mode, size)


class RemoteTransport(_RemoteBase):
    """The transport of remote files. It owns the transport of regions, and shares its peers."""

    capabilities = frozenset(Capability) - {Capability.MAP}

    def __init__(self, host: Host) -> None:
        super().__init__(host, _PeerTable(host))
        self._regions = RemoteRegionTransport(host, self._peers)

    def for_source(self, source: Source) -> Transport:
        return self._regions if "region" in source.options else self

    def mkdir(self, target: str, source: Source, parents: bool, exist_ok: bool) -> Soon[None]:
        flags = (Flag.PARENTS if parents else 0) | (Flag.EXIST_OK if exist_ok else 0)
        peer, name = self._peers.get(target, source), _name_of(source)._replace(flags=flags)
        return self._run(peer, lambda call: peer.change(call, Kind.MKDIR, name))

    def rmdir(self, target: str, source: Source) -> Soon[None]:
        peer, name = self._peers.get(target, source), _name_of(source)
        return self._run(peer, lambda call: peer.change(call, Kind.RMDIR, name))

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        if self.locate(new) != target:
            raise OSError(errno.EXDEV, f"{new.text} is on another server")
        peer, names = self._peers.get(target, source), (_name_of(source), _name_of(new))
        return self._run(peer, lambda call: peer.change(call, Kind.RENAME, *names))

    def remove(self, target: str, source: Source) -> Soon[None]:
        peer, name = self._peers.get(target, source), _name_of(source)
        return self._run(peer, lambda call: peer.change(call, Kind.REMOVE, name))

    def close(self) -> None:
        self._peers.close()


@functools.lru_cache(256)
def _address_of(authority: str) -> tuple[str, int]:
    match = _AUTHORITY.fullmatch(authority)
    if not match or not 0 < (port := int(match[3] or wire.DEFAULT_PORT)) < 1 << 16:
        raise ValueError(authority)
    return (match[1] or match[2]).lower(), port


def _name_of(source: Source) -> RemoteName:
    region = source.options.get("region")
    name = RemoteName(source.path, 0) if region is None else RemoteName(region, Flag.REGION)
    wire.check_lengths(os.fsencode(name.text))
    return name
