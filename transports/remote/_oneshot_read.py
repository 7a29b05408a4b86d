"""A small read by name, in one round trip: a lane carries the name, and nothing is opened.

If that fails for any reason, the read is done again in the usual way. So it is that way alone which
words errors, and which gets over a connection that had died unnoticed.
"""

from collections.abc import Callable
from concurrent.futures import Future

from gpuio._base.errors import DeadlineError
from gpuio.transports import File, Route, Slice, Soon, Source, Stat, Transfer
from gpuio.transports.engine import _engine
from gpuio.transports.remote import _router, wire
from gpuio.transports.remote._file import Parts, RemoteFile
from gpuio.transports.remote._peer import Name, Peer
from gpuio.transports.remote._rpc import Petition

Open = Callable[[Petition], Future[RemoteFile]]


def glance(parts: Parts, peer: Peer, source: Source, name: Name, long_way: Open) -> File | None:
    """For the request that is opening the file, if that can go this way."""
    transfers, session = parts.host.caller.transfers, peer.session
    if len(transfers) != 1 or name.flags or not session or session.failure:
        return None
    (transfer,) = transfers
    if transfer.write or transfer.count > 1 or transfer.nbytes > wire.MAX_GLANCE_BYTES:
        return None
    cargo = _router.Cargo(transfer.device >= 0, False, transfer.nbytes, False, False)
    route = _router.choose(_router.Wishes.of(source), parts.ends_of(session), cargo, None)
    return route and _Glance(parts, peer, source, name, long_way, route)


class _Glance(File):
    def __init__(
        self, parts: Parts, peer: Peer, source: Source, name: Name, long_way: Open, route: Route
    ) -> None:
        assert peer.session
        self.target = peer.target
        self._parts, self._peer, self._source, self._name = parts, peer, source, name
        self._session, self._route, self._long_way = peer.session, route, long_way
        self._petition = Petition(parts.host.caller)
        self._opening: Future[RemoteFile] | None = None
        self._file: RemoteFile | None = None
        self._is_abandoned = False

    def prepare(self, transfer: Transfer) -> Route:
        return self._route

    def start(self, piece: Slice) -> None:
        if self._file:
            return self._file.start_on_a_lane(piece)
        raw = _engine.open_remote(self._session.lanes, 0, wire.encode_names(self._name.text))
        self._parts.tcp.start(
            self.target.name, self._session, raw, self._source, piece, self._ended
        )

    def stop(self, piece: Slice) -> None:
        if isinstance(piece.state, _engine.Job):
            piece.state.stop()

    def abandon(self, piece: Slice) -> None:
        self._is_abandoned = True
        if isinstance(piece.state, _engine.Job):
            piece.state.abandon()
        elif self._opening:
            self._opening.cancel()

    def stat(self) -> Soon[Stat]:
        peer, petition = self._peer, Petition(self._parts.host.caller)
        return petition.run(peer.thread, lambda petition: peer.stat(petition, self._name))

    def close(self) -> Soon[None]:
        return self._file.close() if self._file else None

    def _ended(self, piece: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        host = self._parts.host
        if not isinstance(error, OSError) or isinstance(error, DeadlineError) or self._is_abandoned:
            return host.finished(piece, moved, at_end, error)
        piece.state, self._opening = None, self._long_way(self._petition)
        self._opening.add_done_callback(lambda _: host.post(lambda: self._opened(piece)))

    def _opened(self, piece: Slice) -> None:
        assert self._opening
        opening, self._opening, error = self._opening, None, None
        try:
            self._file = opening.result()
        except Exception as raised:
            error = raised
        self._parts.host.finished(piece, 0, False, error)  # so it is offered again
