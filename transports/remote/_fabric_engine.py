"""Slices over a link. A slice goes in parts, and each is one exchange on the session's connection:
the server says DATA when its memory is ready, the messages cross, and it says DONE."""

import asyncio
import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpuio._base.errors import StalledError, UnavailableError
from gpuio._runtime.fork import leak
from gpuio.device import HOST, Pages
from gpuio.device._vendors import AMD
from gpuio.transports import Slice, Source
from gpuio.transports.engine import with_reason
from gpuio.transports.remote import _router, wire
from gpuio.transports.remote._bounce import Bouncer
from gpuio.transports.remote._pending_calls import Exchange
from gpuio.transports.remote._rpc import Petition
from gpuio.transports.remote._session import Session
from gpuio.transports.remote.backends import FabricBackend, Opener
from gpuio.transports.remote.endpoint import (
    BackendMissingError,
    Endpoint,
    Messages,
    UnregisteredError,
    end_to_end,
)
from gpuio.transports.remote.wire import Flag, Frame, Kind

URGENT_PARTS = 8
PIECES_PER_PART = 256
ASK_AGAIN_S = 10.0
RELINKS_S = (10.0, 60.0, 600.0)
"""The pauses before each further try, once a probe has failed."""

Span = tuple[int, int, int]
"""An offset, an address and a size."""
Report = Callable[[int, bool, Exception | None], None]


class _FullError(UnavailableError):
    """The server has all the links that it will have, for now."""


class _ProbeError(UnavailableError):
    """Both ends have opened a link, and no message has crossed. One may only have been slow."""


class Terms(NamedTuple):
    source: Source
    handle: int
    part_bytes: int
    shuns_gdr: bool
    bouncer: Bouncer


class _Part:
    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.nbytes = sum(size for *_, size in spans)
        self.outcome: asyncio.Future[int | Exception] = asyncio.Future()
        """Set once the buffer is free, which may be before the exchange is over."""
        self.exchange: Exchange | None = None
        self.is_bound = False
        """It must be seen through: the link has the buffer, or the object may yet change."""
        self.bounce: Pages | None = None
        """What crosses in the buffer's place, if it is staged."""

    def settle(self, outcome: int | Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class Trip:
    """A slice that is under way. `stop` and `abandon` are for the session's thread."""

    def __init__(self, piece: Slice, petition: Petition, terms: Terms) -> None:
        self.piece, self.petition, self.terms = piece, petition, terms
        self.moved = 0
        self.parts: list[_Part] = []
        self.is_spoilt = self.is_staged = False
        self.objection: UnavailableError | None = None
        self.sending: asyncio.Task[None] | None = None

    def stop(self) -> None:
        if self.sending:
            self.sending.cancel()

    def abandon(self) -> None:
        self.stop()
        for part in self.parts:
            if part.exchange and not part.outcome.done():
                part.exchange.cancel()
            if not part.is_bound:
                part.settle(wire.decode_error(errno.ECANCELED))

    def note_staging(self, reason: str) -> None:
        """That was not foreseen. The peer is committed by now, so the bytes cross in any case."""
        transfer, source = self.piece.transfer, self.terms.source
        transfer.route = with_reason(_router.as_staged(transfer.route), reason)
        if not source.flag("fallback", True):
            self.objection = UnavailableError(f"{source.text}: {reason}")

    def cut(self) -> Iterator[_Part]:
        spans: list[Span] = []
        room = self.terms.part_bytes
        for offset, address, size in self.piece.transfer.pieces(self.piece.start, self.piece.end):
            while size:
                spans.append((offset, address, some := min(size, room)))
                offset += some
                address += some
                size -= some
                room -= some
                if not room or len(spans) == PIECES_PER_PART:
                    yield _Part(spans)
                    spans, room = [], self.terms.part_bytes
        if spans:
            yield _Part(spans)


class _Lane(NamedTuple):
    turn: asyncio.Lock
    room: asyncio.Semaphore


class Ferry:
    """One session's, for one carrier. Nothing is loaded until `connect`."""

    def __init__(self, session: Session, carrier: FabricBackend) -> None:
        self.linked: _router.Linked | None = None
        self.refusal: str | None = None
        self._session, self._carrier = session, carrier
        self._link: Endpoint
        self._connecting: asyncio.Task[str | None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._relinks_s = iter(RELINKS_S)
        in_flight = carrier.bulk_parts, URGENT_PARTS
        self._lanes = [_Lane(asyncio.Lock(), asyncio.Semaphore(parts)) for parts in in_flight]

    async def connect(self) -> str | None:
        """Afterwards it is linked or has a refusal, unless this gives what must be installed."""
        self._connecting = self._connecting or self._session.thread.spawn(self._connect())
        absence = await asyncio.shield(self._connecting)
        self._session.check()
        return absence

    def start(self, trip: Trip, report: Report) -> None:
        if self._carrier.can_stage and (device := trip.piece.transfer.device) != HOST:
            trip.is_staged = trip.terms.shuns_gdr or not self._link.has_cuda or device >= AMD
        trip.sending = self._session.thread.spawn(self._send_parts(trip))
        self._session.thread.spawn(self._see_through(trip, report))

    async def _connect(self) -> str | None:
        session = self._session
        try:
            openers = await self._carrier.propose(session.local_address, session.features)
        except UnavailableError as error:
            return self._give_up([error])
        failures: list[UnavailableError] = []
        for opener in openers:
            try:
                link, server_has_cuda = await self._link_by(opener)
            except UnavailableError as error:
                failures.append(error)
                continue
            missed = None if opener.hardware == openers[0].hardware else str(failures[0])
            self._link, self.refusal = link, None
            self.linked = _router.Linked(link.transports, link.has_cuda, server_has_cuda, missed)
            session.ended.add_done_callback(lambda _: self._link.close(session.failure))
            return None
        return self._give_up(failures)

    def _give_up(self, failures: list[UnavailableError]) -> str | None:
        self.refusal = next(
            (str(x) for x in failures if not isinstance(x, BackendMissingError)), None
        )
        kinds = set(map(type, failures))
        if _FullError in kinds:
            self._later(ASK_AGAIN_S, self._forget_refusal)
        elif _ProbeError in kinds and (pause_s := next(self._relinks_s, 0)):
            self._later(pause_s, self._relink)
        return None if self.refusal else str(failures[-1])

    def _later(self, seconds: float, callback: Callable[[], None]) -> None:
        if not self._timer:
            self._session.ended.add_done_callback(self._drop_timer)
        self._timer = asyncio.get_running_loop().call_later(seconds, callback)

    def _drop_timer(self, _: object) -> None:
        if self._timer:
            self._timer.cancel()

    def _forget_refusal(self) -> None:
        self._connecting = self.refusal = None

    def _relink(self) -> None:
        """The refusal stands meanwhile, so that no request waits for a probe that may fail too."""
        if not self._session.failure:
            self._connecting = self._session.thread.spawn(self._connect())

    async def _link_by(self, opener: Opener) -> tuple[Endpoint, bool]:
        """Also whether the server's end can have GPU memory."""
        kind = UnavailableError
        try:
            with contextlib.ExitStack() as on_failure:
                link = await opener.open()
                on_failure.callback(link.close)
                self._session.links_under_way += 1
                try:
                    frame = Frame(Kind.LINK, self._carrier.flag, body=link.address)
                    async with self._session.exchange(frame) as exchange:
                        answer = await exchange.next(Kind.DATA)
                        kind = _ProbeError
                        await link.connect(answer.body)
                        await exchange.next()
                finally:
                    self._session.links_under_way -= 1
                on_failure.pop_all()
        except OSError as error:
            if error.errno == wire.ABSENT:
                raise BackendMissingError(f"on the server, {error.strerror}") from None
            why = f"the server refuses {self._carrier.name}: {error.strerror}"
            raise (_FullError if error.errno == errno.EBUSY else kind)(why) from None
        except BackendMissingError:
            raise
        except UnavailableError as error:
            raise kind(str(error)) from None
        return link, bool(answer.flags & Flag.CUDA)

    async def _send_parts(self, trip: Trip) -> None:
        lane = self._lanes[trip.piece.urgent]
        async with lane.turn:
            for part in trip.cut():
                await lane.room.acquire()
                if trip.is_spoilt:
                    return lane.room.release()
                trip.parts.append(part)
                part.outcome.add_done_callback(lambda _: lane.room.release())
                self._session.thread.spawn(self._carry(trip, part))

    async def _see_through(self, trip: Trip, report: Report) -> None:
        assert trip.sending
        await asyncio.wait([trip.sending])
        outcomes = [await part.outcome for part in trip.parts]
        if stall := next((x for x in outcomes if isinstance(x, StalledError)), None):
            return report(0, False, stall)  # any other end would say that the buffer is free
        moved = 0
        for part, outcome in zip(trip.parts, outcomes, strict=True):
            if isinstance(outcome, Exception):
                return report(moved, False, outcome)
            moved += outcome
            if outcome < part.nbytes:
                return report(moved, True, None)
        report(moved, False, None)

    async def _carry(self, trip: Trip, part: _Part) -> None:
        write = trip.piece.transfer.write
        pieces = wire.Pieces(np.array(part.spans, np.int64)[:, ::2], part.nbytes)
        flags = Flag.EXPRESS * trip.piece.urgent | Flag.STAGED * trip.terms.shuns_gdr
        frame = trip.petition.frame(
            Kind.WRITE if write else Kind.READ,
            flags=self._carrier.flag | flags,
            handle=trip.terms.handle,
            count=part.nbytes,
            body=pieces.encode(),
        )
        outcome: int | Exception
        try:
            if part.outcome.done():
                return
            part.is_bound = write
            if write and trip.is_staged:  # now, so that the server is not kept waiting for a GPU
                await _stage(trip, part)
            async with self._session.exchange(frame) as part.exchange:
                outcome = await self._cross(trip, part, part.exchange)
            trip.moved += outcome
            if part.bounce:
                trip.terms.bouncer.give_back(part.bounce)
            outcome = trip.objection or outcome
        except Exception as error:
            outcome = error
            if isinstance(error, wire.ProtocolError) or self._link.failure:
                self._session.fail(self._link.failure or wire.breach(str(error.args[-1])))
        part.bounce = None
        trip.is_spoilt |= outcome != part.nbytes
        part.settle(outcome)

    async def _cross(self, trip: Trip, part: _Part, exchange: Exchange) -> int:
        piece, crossed = trip.piece, 0
        write = piece.transfer.write
        answer = await exchange.next(Kind.DATA)
        if answer.kind is Kind.DATA:
            if not 0 < (crossed := answer.count) <= part.nbytes:
                raise wire.breach("The server offers what was not asked for")
            spans = list(_first_bytes(part.spans, crossed))
            try:
                await self._move(trip, part, exchange.id, spans)
            except Exception as error:  # the server's messages would never be met
                self._link.close(error if isinstance(error, OSError) else None)
                raise
            if part.bounce and not write:
                await trip.terms.bouncer.copy(trip.terms.source, piece, spans, part.bounce)
            answer = await exchange.next()
        if answer.count != crossed or (write and crossed != part.nbytes):
            raise wire.breach("The server's counts do not add up")
        if answer.flags & Flag.STAGED:
            trip.note_staging("the server's libfabric cannot register the region")
        return crossed

    async def _move(self, trip: Trip, part: _Part, tag: int, spans: list[tuple[int, int]]) -> None:
        transfer, express = trip.piece.transfer, trip.piece.urgent
        sizes = [size for _, size in spans]
        if part.outcome.done():
            return await self._link.discard(express, tag, sizes)
        part.is_bound = True
        if not trip.is_staged:
            try:
                direct = Messages(transfer.write, express, tag, transfer.device, spans, transfer)
                return await self._link.move(direct)
            except StalledError:
                leak(transfer.keep)  # which the transfer drops as its request ends
                raise
            except UnregisteredError as error:
                trip.is_staged = True
                trip.note_staging(str(error.strerror))
        bounce = part.bounce or await _stage(trip, part)
        bounced = end_to_end(bounce.address, sizes)
        await self._link.move(Messages(transfer.write, express, tag, HOST, bounced, bounce))


async def _stage(trip: Trip, part: _Part) -> Pages:
    source, bouncer = trip.terms.source, trip.terms.bouncer
    part.bounce = bounce = bouncer.take()
    if trip.piece.transfer.write:
        await bouncer.copy(source, trip.piece, [span[1:] for span in part.spans], bounce)
    return bounce


def _first_bytes(spans: list[Span], nbytes: int) -> Iterator[tuple[int, int]]:
    for _, address, size in spans:
        if nbytes > 0:
            yield address, min(size, nbytes)
        nbytes -= size
