"""Slices over UCX. A slice goes in parts, and each is one exchange on the session's connection:
the server says DATA when its memory is ready, the messages cross, and it says DONE."""

import asyncio
import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpuio._errors import UnavailableError
from gpuio.transports import Slice
from gpuio.transports.remote import wire
from gpuio.transports.remote._errand import Errand
from gpuio.transports.remote._exchange import Exchange
from gpuio.transports.remote._session import Session
from gpuio.transports.remote.ucx import Link, Messages
from gpuio.transports.remote.wire import Flag, Frame, Kind

PARTS_IN_FLIGHT = 8
PIECES_PER_PART = 256

Span = tuple[int, int, int]
"""An offset, an address and a size."""
Report = Callable[[int, bool, Exception | None], None]


class _Part:
    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.nbytes = sum(size for *_, size in spans)
        self.outcome: asyncio.Future[int | Exception] = asyncio.Future()
        """Set once the buffer is free, which may be before the exchange is over."""
        self.exchange: Exchange | None = None
        self.is_bound = False
        """It must be seen through: UCX has the buffer, or the object may yet change."""

    def settle(self, outcome: int | Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class Trip:
    """A slice that is under way. `stop` and `abandon` are for the session's thread."""

    def __init__(self, piece: Slice, errand: Errand, handle: int, part_bytes: int) -> None:
        self.piece, self.errand, self.handle, self.part_bytes = piece, errand, handle, part_bytes
        self.moved = 0
        self.parts: list[_Part] = []
        self.is_spoilt = False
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

    def cut(self) -> Iterator[_Part]:
        spans: list[Span] = []
        room = self.part_bytes
        for offset, address, size in self.piece.transfer.pieces(self.piece.start, self.piece.end):
            while size:
                spans.append((offset, address, some := min(size, room)))
                offset += some
                address += some
                size -= some
                room -= some
                if not room or len(spans) == PIECES_PER_PART:
                    yield _Part(spans)
                    spans, room = [], self.part_bytes
        if spans:
            yield _Part(spans)


class _Lane(NamedTuple):
    turn: asyncio.Lock
    room: asyncio.Semaphore


class Ferry:
    """One session's. Nothing is loaded until `connect`."""

    def __init__(self, session: Session) -> None:
        self.link: Link | None = None
        self.refusal: str | None = None
        self.server_has_cuda = False
        self._session = session
        self._connecting: asyncio.Task[None] | None = None
        self._lanes = [_Lane(asyncio.Lock(), asyncio.Semaphore(PARTS_IN_FLIGHT)) for _ in range(2)]

    async def connect(self) -> None:
        """Afterwards there is a link or a refusal."""
        self._connecting = self._connecting or self._session.thread.spawn(self._connect())
        await asyncio.shield(self._connecting)
        self._session.check()

    def start(self, trip: Trip, report: Report) -> None:
        trip.sending = self._session.thread.spawn(self._send_parts(trip))
        self._session.thread.spawn(self._see_through(trip, report))

    async def _connect(self) -> None:
        try:
            with contextlib.ExitStack() as on_failure:
                link = await Link.open(self._session.local_address)
                on_failure.callback(link.close)
                self._session.is_linking = True
                async with self._session.exchange(Frame(Kind.LINK, body=link.address)) as exchange:
                    answer = await exchange.next(Kind.DATA)
                    await link.connect(answer.body)
                    await exchange.next()
                on_failure.pop_all()
        except UnavailableError as error:
            self.refusal = str(error)
        except OSError as error:
            self.refusal = f"the server refuses UCX: {error.strerror}"
        else:
            self.link, self.server_has_cuda = link, bool(answer.flags & Flag.CUDA)
            self._session.ended.add_done_callback(lambda _: link.close(self._session.failure))
        finally:
            self._session.is_linking = False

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
        frame = trip.errand.frame(
            Kind.WRITE if write else Kind.READ,
            flags=Flag.EXPRESS if trip.piece.urgent else 0,
            handle=trip.handle,
            count=part.nbytes,
            body=pieces.encode(),
        )
        outcome: int | Exception
        try:
            if part.outcome.done():
                return
            part.is_bound = write
            async with self._session.exchange(frame) as part.exchange:
                outcome = await self._cross(trip, part, part.exchange)
            trip.moved += outcome
        except Exception as error:
            outcome = error
            assert self.link
            if isinstance(error, wire.ProtocolError) or self.link.failure:
                self._session.fail(self.link.failure or wire.breach(str(error.args[-1])))
        trip.is_spoilt |= outcome != part.nbytes
        part.settle(outcome)

    async def _cross(self, trip: Trip, part: _Part, exchange: Exchange) -> int:
        assert self.link
        transfer, express, crossed = trip.piece.transfer, trip.piece.urgent, 0
        answer = await exchange.next(Kind.DATA)
        if answer.kind is Kind.DATA:
            if (crossed := answer.count) > part.nbytes:
                raise wire.breach("The server offers more than was asked for")
            spans = list(_first_bytes(part.spans, crossed))
            if not part.outcome.done():
                part.is_bound = True
                device = transfer.device
                await self.link.move(Messages(transfer.write, express, exchange.id, device, spans))
            else:
                await self.link.discard(express, exchange.id, len(spans))
            answer = await exchange.next()
        if answer.count != crossed or (transfer.write and crossed != part.nbytes):
            raise wire.breach("The server's counts do not add up")
        return crossed


def _first_bytes(spans: list[Span], nbytes: int) -> Iterator[tuple[int, int]]:
    for _, address, size in spans:
        if nbytes > 0:
            yield address, min(size, nbytes)
        nbytes -= size
