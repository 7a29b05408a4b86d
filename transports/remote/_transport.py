"""The names of what servers export."""

import asyncio
import errno
import functools
import os
import re
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuio.transports import Capability, File, Host, Mode, Soon, Source, Stat, Transport
from gpuio.transports.remote import wire
from gpuio.transports.remote._file import Parts, RemoteFile
from gpuio.transports.remote._oneshot_read import glance
from gpuio.transports.remote._peer import Name, Peer
from gpuio.transports.remote._router import Wishes
from gpuio.transports.remote._rpc import Petition
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.wire import Flag, Kind

T = TypeVar("T")

_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]+))(?::([0-9]{1,5}))?")


class _Peers:
    """One context's. No thread starts until it is needed."""

    def __init__(self, host: Host) -> None:
        self.parts = Parts(host)
        self._peers: dict[str, Peer] = {}
        self._thread: LoopThread | None = None

    def of(self, target: str, source: Source) -> Peer:
        if target not in self._peers:
            if not self._thread:
                self._thread = LoopThread("gpuio-remote")
                weakref.finalize(self, self._thread.stop).atexit = False
            token = self.parts.host.options.token
            self._peers[target] = Peer(target, *_address_of(source.host), token, self._thread)
        return self._peers[target]

    def close(self) -> None:
        if self._thread:
            for peer in self._peers.values():
                self._thread.call(peer.close)
            self._thread.stop()
            self._thread.join()
        self.parts.tcp.close()
        self.parts.bouncer.close()


class _Remote(Transport):
    options = ("region", "use_gdr", "via")

    def __init__(self, host: Host, peers: _Peers) -> None:
        super().__init__(host)
        self._peers = peers

    @staticmethod
    def check(source: Source) -> None:
        if "@" in source.host or "token" in source.options:  # and the message must not repeat it
            raise ValueError("an rdma:// URI takes no token: set GPUIO_TOKEN, or Context(token=)")
        try:
            _address_of(source.host)
        except ValueError:
            raise ValueError(
                f"{source.text}: an rdma:// URI takes a host, and a port from 1 to 65535 unless "
                f"that is {wire.DEFAULT_PORT}, as in rdma://server:7000/path"
            ) from None
        Wishes.of(source)
        if "region" in source.options and source.path not in ("", "/"):
            raise ValueError(f"{source.text}: a region has no path, as in rdma://server/?region=kv")
        if "\0" in source.options.get("region", ""):
            raise ValueError(f"{source.text!r}: a region's name cannot hold a null byte")

    def locate(self, source: Source) -> str:
        host, port = _address_of(source.host)
        return f"rdma://[{host}]:{port}" if ":" in host else f"rdma://{host}:{port}"

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        peer, name, parts = self._peers.of(target, source), _name_of(source), self._peers.parts

        async def ask(petition: Petition) -> RemoteFile:
            opening = await peer.open(petition, name, mode, size)
            try:
                petition.insist()
            except asyncio.CancelledError:
                opening.session.drop(opening.handle)
                raise
            return RemoteFile(parts, peer, source, name, mode, opening)

        def long_way(petition: Petition) -> Future[Any]:
            return petition.run(peer.thread, ask)

        return glance(parts, peer, source, name, long_way) or long_way(Petition(self.host.caller))

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        peer, name = self._peers.of(target, source), _name_of(source)
        return self._run(peer, lambda petition: peer.stat(petition, name))

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        peer, name = self._peers.of(target, source), _name_of(source)
        return self._run(peer, lambda petition: peer.list(petition, name))

    def _run(self, peer: Peer, work: Callable[[Petition], Awaitable[T]]) -> Future[T]:
        return Petition(self.host.caller).run(peer.thread, work)


class RemoteRegions(_Remote):
    capabilities = frozenset({Capability.GPU, Capability.PATCH, Capability.LIST})
    fixed_size = True
    builds_beside = True

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        # On the wire, to replace a region is to rewrite it: a client never changes its size.
        return super().open(target, source, Mode.REPLACE if mode is Mode.REWRITE else mode, size)


class RemoteTransport(_Remote):
    capabilities = frozenset(Capability) - {Capability.MAP}

    def __init__(self, host: Host) -> None:
        super().__init__(host, _Peers(host))
        self._regions = RemoteRegions(host, self._peers)

    def for_source(self, source: Source) -> Transport:
        return self._regions if "region" in source.options else self

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        if self.locate(new) != target:
            raise OSError(errno.EXDEV, f"{new.text} is on another server")
        peer, names = self._peers.of(target, source), (_name_of(source), _name_of(new))
        return self._run(peer, lambda petition: peer.change(petition, Kind.RENAME, *names))

    def remove(self, target: str, source: Source) -> Soon[None]:
        peer, name = self._peers.of(target, source), _name_of(source)
        return self._run(peer, lambda petition: peer.change(petition, Kind.REMOVE, name))

    def close(self) -> None:
        self._peers.close()


@functools.lru_cache(256)
def _address_of(authority: str) -> tuple[str, int]:
    match = _AUTHORITY.fullmatch(authority)
    if not match or not 0 < (port := int(match[3] or wire.DEFAULT_PORT)) < 1 << 16:
        raise ValueError(authority)
    return (match[1] or match[2]).lower(), port


def _name_of(source: Source) -> Name:
    region = source.options.get("region")
    name = Name(source.path, 0) if region is None else Name(region, Flag.REGION)
    wire.check_lengths(os.fsencode(name.text))
    return name
