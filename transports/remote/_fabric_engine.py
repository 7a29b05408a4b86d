"""Moves slices over a link, by UCX or libfabric.

A slice is split into *parts*. Each part is one READ or WRITE on the control connection. The server
replies DATA when its memory is ready, the bytes go over the link, and the server replies DONE.
"""

import asyncio
import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpuio._base.errors import StalledError, UnavailableError
from gpuio._runtime.fork import leak
from gpuio.device import AMD, HOST, Pages
from gpuio.transports import Slice, Source
from gpuio.transports.engine import with_reason
from gpuio.transports.remote import _router, wire
from gpuio.transports.remote._bounce import BounceBufferPool
from gpuio.transports.remote._pending_requests import PendingRequest
from gpuio.transports.remote._rpc import RpcCall
from gpuio.transports.remote._session import RemoteSession
from gpuio.transports.remote.backends import EndpointCandidate, FabricBackend
from gpuio.transports.remote.endpoint import (
    BackendMissingError,
    FabricEndpoint,
    Messages,
    RegistrationError,
    contiguous_spans,
)
from gpuio.transports.remote.wire import Flag, Frame, Kind

SMALL_LANE_PARTS = 8
PIECES_PER_PART = 256
RETRY_WHEN_FULL_S = 10.0
RELINK_DELAYS_S = (10.0, 60.0, 600.0)
"""After a probe has failed, the link is tried again after each of these delays."""

PieceSpan = tuple[int, int, int]
"""An offset in the object, an address in memory, and a size."""
SliceCallback = Callable[[int, bool, Exception | None], None]


class _ServerFullError(UnavailableError):
    """The server has reached its limit of links, for now."""


class _ProbeError(UnavailableError):
    """Both endpoints opened, but the probe did not arrive. One side may only have been slow."""


class _SlicePart:
    """The bytes of one READ or WRITE."""

    def __init__(self, spans: list[PieceSpan]) -> None:
        self.spans = spans
        self.nbytes = sum(size for *_, size in spans)
        self.outcome: asyncio.Future[int | Exception] = asyncio.Future()
        """The count or the error. It is set once the buffer is free, perhaps before DONE."""
        self.request: PendingRequest | None = None
        self.is_committed = False
        """Whether a cancel must wait: the link has the buffer, or the object may yet change."""
        self.bounce: Pages | None = None
        """What the link is given in place of the buffer, if the slice is staged."""

    def resolve(self, outcome: int | Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class FabricSlice:
    """A slice in flight. Call `stop` and `abandon` on the session's thread."""

    def __init__(
        self,
        slice_: Slice,
        call: RpcCall,
        source: Source,
        handle_id: int,
        part_bytes: int,
        prefers_staging: bool,
        bounce_buffers: BounceBufferPool,
    ) -> None:
        self.slice_, self.call, self.source, self.handle_id = slice_, call, source, handle_id
        self.part_bytes, self.prefers_staging = part_bytes, prefers_staging
        self.bounce_buffers = bounce_buffers
        self.moved = 0
        self.parts: list[_SlicePart] = []
        self.has_ended_early = False
        """Whether a part has failed or met the end of the object, so that no more are sent."""
        self.is_staged = False
        self.fallback_error: UnavailableError | None = None
        """What the slice must end in, because it was staged in spite of `fallback=false`."""
        self.sender: asyncio.Task[None] | None = None

    def stop(self) -> None:
        """Send no further part."""
        if self.sender:
            self.sender.cancel()

    def abandon(self) -> None:
        """Also cancel the parts in flight, and end at once those that are not committed."""
        self.stop()
        for part in self.parts:
            if part.request and not part.outcome.done():
                part.request.cancel()
            if not part.is_committed:
                part.resolve(wire.decode_error(errno.ECANCELED))

    def note_unplanned_staging(self, reason: str) -> None:
        """Amend the route. The bytes move even with `fallback=false`, as the peer expects them."""
        transfer, source = self.slice_.transfer, self.source
        transfer.route = with_reason(_router.as_staged(transfer.route), reason)
        if not source.flag("fallback", True):
            self.fallback_error = UnavailableError(f"{source.text}: {reason}")

    def split(self) -> Iterator[_SlicePart]:
        spans: list[PieceSpan] = []
        room = self.part_bytes
        for offset, address, size in self.slice_.transfer.pieces(
            self.slice_.start, self.slice_.end
        ):
            while size:
                spans.append((offset, address, taken := min(size, room)))
                offset += taken
                address += taken
                size -= taken
                room -= taken
                if not room or len(spans) == PIECES_PER_PART:
                    yield _SlicePart(spans)
                    spans, room = [], self.part_bytes
        if spans:
            yield _SlicePart(spans)


class _FabricLane(NamedTuple):
    order: asyncio.Lock
    """A slice holds this while it sends its parts, which keeps the lane first in, first out."""
    slots: asyncio.Semaphore
    """Limits the parts in flight."""


class FabricEngine:
    """One session's link by one backend. Nothing is loaded until `connect`."""

    def __init__(self, session: RemoteSession, backend: FabricBackend) -> None:
        self.link_info: _router.LinkInfo | None = None
        self.why_no_link: str | None = None
        self._session, self._backend = session, backend
        self._endpoint: FabricEndpoint
        self._connecting: asyncio.Task[str | None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._relink_delays_s = iter(RELINK_DELAYS_S)
        in_flight = backend.large_lane_parts, SMALL_LANE_PARTS
        self._lanes = [_FabricLane(asyncio.Lock(), asyncio.Semaphore(parts)) for parts in in_flight]

    async def connect(self) -> str | None:
        """Try to make the link, and set either `link_info` or `why_no_link`.

        If the backend is not installed, set neither, and return what must be installed.
        """
        self._connecting = self._connecting or self._session.thread.spawn(self._connect())
        missing = await asyncio.shield(self._connecting)
        self._session.raise_if_failed()
        return missing

    def start(self, job: FabricSlice, report: SliceCallback) -> None:
        if self._backend.can_stage and (device := job.slice_.transfer.device) != HOST:
            job.is_staged = job.prefers_staging or not self._endpoint.has_cuda or device >= AMD
        job.sender = self._session.thread.spawn(self._send_parts(job))
        self._session.thread.spawn(self._report_when_done(job, report))

    async def _connect(self) -> str | None:
        session = self._session
        try:
            candidates = await self._backend.candidates(session.local_address, session.features)
        except UnavailableError as error:
            return self._give_up([error])
        failures: list[UnavailableError] = []
        for candidate in candidates:
            try:
                endpoint, server_has_cuda = await self._try_link(candidate)
            except UnavailableError as error:
                failures.append(error)
                continue
            why_not_faster = (
                None if candidate.hardware == candidates[0].hardware else str(failures[0])
            )
            self._endpoint, self.why_no_link = endpoint, None
            self.link_info = _router.LinkInfo(
                endpoint.transports, endpoint.has_cuda, server_has_cuda, why_not_faster
            )
            session.ended.add_done_callback(lambda _: self._endpoint.close(session.failure))
            return None
        return self._give_up(failures)

    def _give_up(self, failures: list[UnavailableError]) -> str | None:
        """Record why no candidate worked, and schedule another attempt if that may help."""
        self.why_no_link = next(
            (str(each) for each in failures if not isinstance(each, BackendMissingError)), None
        )
        error_classes = set(map(type, failures))
        if _ServerFullError in error_classes:
            self._call_later(RETRY_WHEN_FULL_S, self._allow_new_attempt)
        elif _ProbeError in error_classes and (delay_s := next(self._relink_delays_s, 0)):
            self._call_later(delay_s, self._relink)
        return None if self.why_no_link else str(failures[-1])

    def _call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        if not self._timer:
            self._session.ended.add_done_callback(self._cancel_timer)
        self._timer = asyncio.get_running_loop().call_later(seconds, callback)

    def _cancel_timer(self, _: object) -> None:
        if self._timer:
            self._timer.cancel()

    def _allow_new_attempt(self) -> None:
        self._connecting = self.why_no_link = None

    def _relink(self) -> None:
        """Try again in the background. Requests stay on TCP, since this probe may fail too."""
        if not self._session.failure:
            self._connecting = self._session.thread.spawn(self._connect())

    async def _try_link(self, candidate: EndpointCandidate) -> tuple[FabricEndpoint, bool]:
        """Return a connected endpoint, and whether the server's endpoint can use GPU memory."""
        error_class = UnavailableError
        try:
            with contextlib.ExitStack() as on_failure:
                endpoint = await candidate.open()
                on_failure.callback(endpoint.close)
                self._session.links_in_progress += 1
                try:
                    frame = Frame(Kind.LINK, self._backend.flag, body=endpoint.address)
                    async with self._session.start_request(frame) as request:
                        reply = await request.next_reply(Kind.DATA)
                        error_class = _ProbeError
                        await endpoint.connect(reply.body)
                        await request.next_reply()
                finally:
                    self._session.links_in_progress -= 1
                on_failure.pop_all()
        except OSError as error:
            if error.errno == wire.BACKEND_MISSING:
                raise BackendMissingError(f"on the server, {error.strerror}") from None
            why = f"the server refuses {self._backend.name}: {error.strerror}"
            raise (_ServerFullError if error.errno == errno.EBUSY else error_class)(why) from None
        except BackendMissingError:
            raise
        except UnavailableError as error:
            raise error_class(str(error)) from None
        return endpoint, bool(reply.flags & Flag.CUDA)

    async def _send_parts(self, job: FabricSlice) -> None:
        lane = self._lanes[job.slice_.urgent]
        async with lane.order:
            for part in job.split():
                await lane.slots.acquire()
                if job.has_ended_early:
                    return lane.slots.release()
                job.parts.append(part)
                part.outcome.add_done_callback(lambda _: lane.slots.release())
                self._session.thread.spawn(self._run_part(job, part))

    async def _report_when_done(self, job: FabricSlice, report: SliceCallback) -> None:
        assert job.sender
        await asyncio.wait([job.sender])
        outcomes = [await part.outcome for part in job.parts]
        if stall := next((each for each in outcomes if isinstance(each, StalledError)), None):
            # Any other outcome would tell the context that the buffer is free.
            return report(0, False, stall)
        moved = 0
        for part, outcome in zip(job.parts, outcomes, strict=True):
            if isinstance(outcome, Exception):
                return report(moved, False, outcome)
            moved += outcome
            if outcome < part.nbytes:
                return report(moved, True, None)
        report(moved, False, None)

    async def _run_part(self, job: FabricSlice, part: _SlicePart) -> None:
        write = job.slice_.transfer.write
        pieces = wire.Pieces(np.array(part.spans, np.int64)[:, ::2], part.nbytes)
        flags = Flag.SMALL_LANE * job.slice_.urgent | Flag.STAGED * job.prefers_staging
        frame = job.call.frame(
            Kind.WRITE if write else Kind.READ,
            flags=self._backend.flag | flags,
            handle=job.handle_id,
            count=part.nbytes,
            body=pieces.encode(),
        )
        outcome: int | Exception
        try:
            if part.outcome.done():
                return
            part.is_committed = write
            # Stage the bytes before the WRITE, so that the server never waits for our GPU.
            if write and job.is_staged:
                await _stage(job, part)
            async with self._session.start_request(frame) as part.request:
                outcome = await self._transfer(job, part, part.request)
            job.moved += outcome
            if part.bounce:
                job.bounce_buffers.release(part.bounce)
            outcome = job.fallback_error or outcome
        except Exception as error:
            outcome = error
            if isinstance(error, wire.ProtocolError) or self._endpoint.failure:
                self._session.fail(
                    self._endpoint.failure or wire.protocol_error(str(error.args[-1]))
                )
        part.bounce = None
        job.has_ended_early |= outcome != part.nbytes
        part.resolve(outcome)

    async def _transfer(self, job: FabricSlice, part: _SlicePart, request: PendingRequest) -> int:
        """Read a part's replies, move its bytes when the server is ready, and return the count."""
        slice_, nbytes = job.slice_, 0
        write = slice_.transfer.write
        reply = await request.next_reply(Kind.DATA)
        if reply.kind is Kind.DATA:
            if not 0 < (nbytes := reply.count) <= part.nbytes:
                raise wire.protocol_error("The server offers what was not asked for")
            spans = list(_first_bytes(part.spans, nbytes))
            try:
                await self._move(job, part, request.id, spans)
            except Exception as error:  # Closing keeps the server from waiting for our messages.
                self._endpoint.close(error if isinstance(error, OSError) else None)
                raise
            if part.bounce and not write:
                await job.bounce_buffers.copy(job.source, slice_, spans, part.bounce)
            reply = await request.next_reply()
        if reply.count != nbytes or (write and nbytes != part.nbytes):
            raise wire.protocol_error("The server's counts do not add up")
        if reply.flags & Flag.STAGED:
            job.note_unplanned_staging("the server's libfabric cannot register the region")
        return nbytes

    async def _move(
        self, job: FabricSlice, part: _SlicePart, tag: int, spans: list[tuple[int, int]]
    ) -> None:
        transfer, small_lane = job.slice_.transfer, job.slice_.urgent
        sizes = [size for _, size in spans]
        if part.outcome.done():  # The read was abandoned, and its buffer given back.
            return await self._endpoint.discard(small_lane, tag, sizes)
        part.is_committed = True
        if not job.is_staged:
            try:
                direct = Messages(transfer.write, small_lane, tag, transfer.device, spans, transfer)
                return await self._endpoint.move(direct)
            except StalledError:
                leak(transfer.keep)  # The transfer would drop it when its request ends.
                raise
            except RegistrationError as error:
                job.is_staged = True
                job.note_unplanned_staging(str(error.strerror))
        bounce = part.bounce or await _stage(job, part)
        bounced = contiguous_spans(bounce.address, sizes)
        await self._endpoint.move(Messages(transfer.write, small_lane, tag, HOST, bounced, bounce))


async def _stage(job: FabricSlice, part: _SlicePart) -> Pages:
    """Give a part a bounce buffer, and fill that if the part is a write."""
    part.bounce = bounce = job.bounce_buffers.acquire()
    if job.slice_.transfer.write:
        await job.bounce_buffers.copy(
            job.source, job.slice_, [span[1:] for span in part.spans], bounce
        )
    return bounce


def _first_bytes(spans: list[PieceSpan], nbytes: int) -> Iterator[tuple[int, int]]:
    """Yield the address and the size of each span, up to a total of `nbytes`."""
    for _, address, size in spans:
        if nbytes > 0:
            yield address, min(size, nbytes)
        nbytes -= size
