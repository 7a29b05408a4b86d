"""An open object on a server."""

import contextlib
import errno
import functools
import mmap
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from gpuio._base.errors import UnavailableError
from gpuio.device._vendors import AMD
from gpuio.transports import File, Host, Mode, Route, Slice, Soon, Source, Stat, Transfer, check_fit
from gpuio.transports.engine import Report, _engine
from gpuio.transports.remote import _router, backends, ucx, wire
from gpuio.transports.remote._bounce import Bouncer
from gpuio.transports.remote._fabric_engine import Terms, Trip
from gpuio.transports.remote._peer import Name, Opening, Peer
from gpuio.transports.remote._recheck import Rechecks
from gpuio.transports.remote._rpc import Petition
from gpuio.transports.remote._session import Session
from gpuio.transports.remote._tcp import TcpEngine
from gpuio.transports.remote.wire import Flag, Kind

T = TypeVar("T")


class Parts:
    """What a transport shares with its files."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.tcp = TcpEngine(host)
        self.bouncer = Bouncer(host)

    def ends_of(self, session: Session) -> _router.Ends:
        features, why_no_ucx = self._ours
        return _router.Ends(features, session.features, why_no_ucx, session.is_loopback)

    @functools.cached_property
    def _ours(self) -> tuple[int, str | None]:
        return ucx.features(), ucx.why_missing()


class RemoteFile(File):
    def __init__(
        self, parts: Parts, peer: Peer, source: Source, name: Name, mode: Mode, opening: Opening
    ) -> None:
        self.target = peer.target
        self._parts, self._peer = parts, peer
        self._source, self._name, self._mode = source, name, mode
        self._wishes = _router.Wishes.of(source)
        self._carrier = backends.LIBFABRIC if self._wishes.via == "libfabric" else backends.UCX
        self._opening = opening
        self._rechecks = Rechecks(parts.host)

    def identity(self) -> int:
        return self._opening.version[1]

    def name_identity(self) -> bytes:
        return self._opening.name_identity

    def prepare(self, transfer: Transfer) -> Soon[Route]:
        if transfer.write and self._name.flags & Flag.REGION:
            check_fit(self._opening.version[0].size, transfer.reach())
        if not self._opening.session.failure and (route := self._route(transfer, self._opening)):
            return route

        async def arrange(petition: Petition) -> Route:
            opening = await self._current(petition)
            while not (route := self._route(transfer, opening)):
                if absence := await opening.ferries[self._carrier].connect():
                    raise UnavailableError(f"{self._source.text}: {absence}")
            return route

        return self._run(arrange)

    def start(self, piece: Slice) -> None:
        host, transfer = self._parts.host, piece.transfer
        opening = transfer.state
        assert isinstance(opening, Opening)
        if transfer.route.engine == "tcp":
            return self.start_on_a_lane(piece, opening)

        def report(moved: int, at_end: bool, error: Exception | None) -> None:
            piece.state = None
            host.post(lambda: host.finished(piece, moved, at_end, error))

        is_ipc = transfer.route.path == "cuda_ipc"
        part_bytes = wire.MAX_DIRECT_BYTES if is_ipc else self._carrier.part_bytes
        shuns_gdr = self._carrier.can_stage and _router.shuns_gdr(self._wishes, _piece_of(transfer))
        terms = Terms(self._source, opening.handle, part_bytes, shuns_gdr, self._parts.bouncer)
        piece.state = trip = Trip(piece, Petition(host.caller), terms)
        ferry = opening.ferries[self._carrier]
        self._peer.thread.call(functools.partial(ferry.start, trip, report))

    def start_on_a_lane(self, piece: Slice, opening: Opening | None = None) -> None:
        opening = opening or self._opening
        session = opening.session
        report: Report = self._parts.host.finished
        if not self._name.flags & Flag.REGION:  # which never shrinks
            report = self._rechecks.reporter(piece, opening)
        raw = _engine.open_remote(session.lanes, opening.handle, b"")
        self._parts.tcp.start(self.target.name, session, raw, self._source, piece, report)

    def stop(self, piece: Slice) -> None:
        if isinstance(state := piece.state, _engine.Job):
            state.stop()
        elif isinstance(state, Trip):
            self._peer.thread.call(state.stop)

    def abandon(self, piece: Slice) -> None:
        self._rechecks.abandon(piece)
        if isinstance(state := piece.state, _engine.Job):
            state.abandon()
        elif isinstance(state, Trip):
            self._peer.thread.call(state.abandon)

    def moved(self, piece: Slice) -> int:
        if isinstance(state := piece.state, _engine.Job):
            return state.moved()
        return state.moved if isinstance(state, Trip) else self._rechecks.moved(piece)

    def stat(self) -> Soon[Stat]:
        async def ask(petition: Petition) -> Stat:
            return wire.decode_stat((await self._ask(petition, Kind.FSTAT)).body)[0]

        return self._run(ask)

    def sync(self) -> Soon[None]:
        async def ask(petition: Petition) -> None:
            await self._ask(petition, Kind.SYNC)

        return self._run(ask)

    def commit(self, durable: bool) -> Soon[None]:
        async def ask(petition: Petition) -> None:
            petition.insist()
            await self._ask(petition, Kind.COMMIT, Flag.DURABLE if durable else 0)

        return self._run(ask)

    def close(self) -> Soon[None]:
        async def ask(petition: Petition) -> None:
            with contextlib.suppress(ConnectionError):  # every write has had its answer
                if not self._opening.session.failure:
                    await self._ask(petition, Kind.CLOSE)

        if self._mode in (Mode.UPDATE, Mode.PATCH):  # a network file system may fail only now
            return self._run(ask)
        self._peer.thread.call(lambda: self._opening.session.drop(self._opening.handle))
        return None

    def _run(self, work: Callable[[Petition], Awaitable[T]]) -> Future[T]:
        return Petition(self._parts.host.caller).run(self._peer.thread, work)

    async def _ask(self, petition: Petition, kind: Kind, flags: int = 0) -> wire.Frame:
        opening = await self._current(petition)
        return await opening.session.ask(petition.frame(kind, flags=flags, handle=opening.handle))

    async def _current(self, petition: Petition) -> Opening:
        """After a lost connection, a reader goes on if the name still has the very same object."""
        old = self._opening
        if not old.session.failure:
            return old
        if self._mode is not Mode.READ:
            old.session.check()
        try:
            new = await self._peer.open(petition, self._name, self._mode, 0)
        except FileNotFoundError:
            raise _stale() from None
        if new.version == old.version and self._opening is old:
            self._opening = new
            return new
        new.session.drop(new.handle)
        if new.version != old.version:
            raise _stale()
        return self._opening

    def _route(self, transfer: Transfer, opening: Opening) -> Route | None:
        ends, ferry = self._parts.ends_of(opening.session), opening.ferries[self._carrier]
        cargo = _router.Cargo(
            transfer.device >= 0,
            bool(opening.flags & Flag.ON_GPU),
            _piece_of(transfer),
            transfer.count > 1,
            ferry.linked is not None and _maps_a_file(transfer.keep),
            transfer.device >= AMD,
        )
        route = _router.choose(self._wishes, ends, cargo, ferry.linked or ferry.refusal)
        transfer.state = opening
        if route and route.path == "cuda_ipc":
            transfer.slice_bytes = wire.MAX_DIRECT_BYTES  # a millisecond, within one card
        return route


def _piece_of(transfer: Transfer) -> int:
    """Its pieces' mean size."""
    return transfer.nbytes // transfer.count


def _maps_a_file(keep: object) -> bool:
    """As far as NumPy knows. Asking the kernel would cost more than most reads do."""
    if isinstance(keep, list):
        return any(_maps_a_file(memory[-1]) for memory in keep)
    while isinstance(keep, np.ndarray | memoryview) and not isinstance(keep, np.memmap):
        keep = keep.obj if isinstance(keep, memoryview) else keep.base
    return memoryview(keep).readonly if isinstance(keep, mmap.mmap) else isinstance(keep, np.memmap)


def _stale() -> OSError:
    return OSError(errno.ESTALE, "The connection was lost, and the file has changed since")
