"""An open object on a server. It sends each slice down the data path that the router chose."""

import contextlib
import errno
import functools
import mmap
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from gpuio._base.caching import cached_property
from gpuio._base.errors import UnavailableError
from gpuio.device import AMD
from gpuio.transports import File, Host, Mode, Route, Slice, Soon, Source, Stat, Transfer, check_fit
from gpuio.transports.engine import FinishedCallback, _engine
from gpuio.transports.remote import _router, backends, ucx, wire
from gpuio.transports.remote._bounce import BounceBufferPool
from gpuio.transports.remote._fabric_engine import FabricSlice
from gpuio.transports.remote._peer import Peer, RemoteHandle, RemoteName
from gpuio.transports.remote._recheck import TruncationChecks
from gpuio.transports.remote._route_options import RouteOptions
from gpuio.transports.remote._rpc import RpcCall
from gpuio.transports.remote._session import RemoteSession
from gpuio.transports.remote._tcp import TcpEngine
from gpuio.transports.remote.wire import Flag, Kind

T = TypeVar("T")


class RemoteEngines:
    """The engines that all of one context's remote files share."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.tcp = TcpEngine(host)
        self.bounce_buffers = BounceBufferPool(host)

    def features_of(self, session: RemoteSession) -> _router.PeerFeatures:
        features, why_no_ucx = self.local_features
        return _router.PeerFeatures(
            features,
            session.features,
            why_no_ucx,
            session.is_loopback,
            session.why_encrypted,
            session.security.always_encrypts,
            session.security.is_trusted,
        )

    @cached_property
    def local_features(self) -> tuple[int, str | None]:
        """This machine's `Flag`s, and why it has no UCX. The first use searches /sys."""
        return ucx.features(), ucx.why_missing()


class RemoteFile(File):
    """A file or region that the server has open. In `Mode.READ` it outlives a lost session."""

    def __init__(
        self,
        engines: RemoteEngines,
        peer: Peer,
        source: Source,
        name: RemoteName,
        mode: Mode,
        handle: RemoteHandle,
    ) -> None:
        self.target = peer.target
        self._engines, self._peer = engines, peer
        self._source, self._name, self._mode = source, name, mode
        self._route_options = RouteOptions.of(source)
        self._backend = (
            backends.LIBFABRIC if self._route_options.via == "libfabric" else backends.UCX
        )
        self._handle = handle
        self._truncation_checks = TruncationChecks(engines.host)

    def identity(self) -> int:
        return self._handle.version[1]

    def name_identity(self) -> bytes:
        return self._handle.name_identity

    def prepare(self, transfer: Transfer) -> Soon[Route]:
        if transfer.write and self._name.flags & Flag.REGION:
            check_fit(self._handle.version[0].size, transfer.end_offset())
        if not self._handle.session.failure and (route := self._route(transfer, self._handle)):
            return route

        async def connect_and_route(call: RpcCall) -> Route:
            handle = await self._live_handle(call)
            while not (route := self._route(transfer, handle)):
                if missing := await handle.fabrics[self._backend].connect():
                    raise UnavailableError(f"{self._source.text}: {missing}")
            return route

        return self._run(connect_and_route)

    def start(self, slice_: Slice) -> None:
        host, transfer = self._engines.host, slice_.transfer
        handle = transfer.state
        assert isinstance(handle, RemoteHandle)
        if transfer.route.engine == "tcp":
            return self.start_on_tcp(slice_, handle)

        def report(moved: int, at_end: bool, error: Exception | None) -> None:
            slice_.state = None
            host.post(lambda: host.finished(slice_, moved, at_end, error))

        is_ipc = transfer.route.path == "cuda_ipc"
        part_bytes = wire.MAX_DIRECT_BYTES if is_ipc else self._backend.part_bytes
        prefers_staging = self._backend.can_stage and _router.prefers_staging(
            self._route_options, _mean_piece_bytes(transfer)
        )
        call, bounce_buffers = RpcCall(host.caller), self._engines.bounce_buffers
        slice_.state = job = FabricSlice(
            slice_, call, self._source, handle.id, part_bytes, prefers_staging, bounce_buffers
        )
        self._peer.thread.call(functools.partial(handle.fabrics[self._backend].start, job, report))

    def start_on_tcp(self, slice_: Slice, handle: RemoteHandle | None = None) -> None:
        handle = handle or self._handle
        session = handle.session
        report: FinishedCallback = self._engines.host.finished
        if slice_.transfer.write and self._mode is not Mode.REPLACE:
            report = self._on_patched
        # A region never shrinks, and a server that encrypts has copied the bytes.
        elif not self._name.flags & Flag.REGION and not session.is_encrypted:
            report = self._truncation_checks.callback_for(slice_, handle)
        file = _engine.open_remote(session.data_connections, handle.id, b"")
        self._engines.tcp.start(self.target.name, session, file, self._source, slice_, report)

    def stop(self, slice_: Slice) -> None:
        if isinstance(state := slice_.state, _engine.Job):
            state.stop()
        elif isinstance(state, FabricSlice):
            self._peer.thread.call(state.stop)

    def abandon(self, slice_: Slice) -> None:
        self._truncation_checks.abandon(slice_)
        if isinstance(state := slice_.state, _engine.Job):
            state.abandon()
        elif isinstance(state, FabricSlice):
            self._peer.thread.call(state.abandon)

    def moved(self, slice_: Slice) -> int:
        if isinstance(state := slice_.state, _engine.Job):
            return state.moved()
        if isinstance(state, FabricSlice):
            return state.moved
        return self._truncation_checks.moved(slice_)

    def stat(self) -> Soon[Stat]:
        async def work(call: RpcCall) -> Stat:
            return wire.decode_stat((await self._request(call, Kind.FSTAT)).body)[0]

        return self._run(work)

    def sync(self) -> Soon[None]:
        async def work(call: RpcCall) -> None:
            await self._request(call, Kind.SYNC)

        return self._run(work)

    def commit(self, durable: bool) -> Soon[None]:
        return self._commit(Flag.DURABLE if durable else 0)

    def commit_new(self, durable: bool) -> Soon[None]:
        return self._commit(Flag.IF_MISSING | (Flag.DURABLE if durable else 0))

    def close(self) -> Soon[None]:
        async def work(call: RpcCall) -> None:
            with contextlib.suppress(ConnectionError):  # Every write has had its reply.
                if not self._handle.session.failure:
                    await self._request(call, Kind.CLOSE)

        # The server's close is awaited, because a network file system may report a failed write
        # only then.
        if self._mode in (Mode.UPDATE, Mode.PATCH):
            return self._run(work)
        self._peer.thread.call(lambda: self._handle.session.drop_handle(self._handle.id))
        return None

    def _on_patched(self, slice_: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        """Give up the session if a patch has lost its data connection.

        The server may still write those bytes. Only the end of the session, which the context's
        next change waits for, shows that it no longer can.
        """
        if isinstance(error, ConnectionError) and not isinstance(error, ConnectionRefusedError):
            self._handle.session.fail_threadsafe(OSError(error.errno, error.strerror))
        self._engines.host.finished(slice_, moved, at_end, error)

    def _commit(self, flags: int) -> Soon[None]:
        async def work(call: RpcCall) -> None:
            call.make_uncancellable()
            await self._request(call, Kind.COMMIT, flags)

        return self._run(work)

    def _run(self, work: Callable[[RpcCall], Awaitable[T]]) -> Future[T]:
        return RpcCall(self._engines.host.caller).run(self._peer.thread, work)

    async def _request(self, call: RpcCall, kind: Kind, flags: int = 0) -> wire.Frame:
        handle = await self._live_handle(call)
        return await handle.session.request(call.frame(kind, flags=flags, handle=handle.id))

    async def _live_handle(self, call: RpcCall) -> RemoteHandle:
        """Return the handle, opened again if its session was lost.

        Only a reader can go on, and only if the name still has the same version of the same object.
        """
        old = self._handle
        if not old.session.failure:
            return old
        if self._mode is not Mode.READ:
            old.session.raise_if_failed()
        try:
            new = await self._peer.open(call, self._name, self._mode, 0)
        except FileNotFoundError:
            raise _stale_error() from None
        if new.version == old.version and self._handle is old:
            self._handle = new
            return new
        new.session.drop_handle(new.id)
        if new.version != old.version:
            raise _stale_error()
        return self._handle

    def _route(self, transfer: Transfer, handle: RemoteHandle) -> Route | None:
        """Return the transfer's route, or None if a link must be tried first."""
        features, fabric = self._engines.features_of(handle.session), handle.fabrics[self._backend]
        traits = _router.TransferTraits(
            transfer.device >= 0,
            bool(handle.flags & Flag.ON_GPU),
            _mean_piece_bytes(transfer),
            transfer.count > 1,
            fabric.link_info is not None and _maps_a_file(transfer.keep),
            transfer.device >= AMD,
        )
        route = _router.choose(
            self._route_options, features, traits, fabric.link_info or fabric.why_no_link
        )
        transfer.state = handle  # The route holds only for this handle's session.
        if route and route.path == "cuda_ipc":
            transfer.slice_bytes = wire.MAX_DIRECT_BYTES  # One GPU copies this in a millisecond.
        return route


def _mean_piece_bytes(transfer: Transfer) -> int:
    return transfer.nbytes // transfer.count


def _maps_a_file(keep: object) -> bool:
    """Return whether NumPy knows a buffer to be a mapped file.

    Asking the kernel would cost more than most reads do.
    """
    if isinstance(keep, list | tuple):
        return any(map(_maps_a_file, keep))
    while isinstance(keep, np.ndarray | memoryview) and not isinstance(keep, np.memmap):
        keep = keep.obj if isinstance(keep, memoryview) else keep.base
    return memoryview(keep).readonly if isinstance(keep, mmap.mmap) else isinstance(keep, np.memmap)


def _stale_error() -> OSError:
    return OSError(errno.ESTALE, "The connection was lost, and the file has changed since")
