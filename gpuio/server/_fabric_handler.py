"""Reads and writes over a link. That lives on its carrier's thread, since driving it copies or
registers bytes, and changes the thread's CUDA context."""

import concurrent.futures
import contextlib
import errno
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from gpuio._base.errors import UnavailableError
from gpuio.device import HOST
from gpuio.server._client_handle import Opened
from gpuio.server._requests import Options, outcome
from gpuio.transports import MappedRegion, check_fit
from gpuio.transports.remote import wire
from gpuio.transports.remote.backends import FabricBackend
from gpuio.transports.remote.connection import Connection
from gpuio.transports.remote.endpoint import (
    BackendMissingError,
    Endpoint,
    Messages,
    UnregisteredError,
    end_to_end,
)
from gpuio.transports.remote.loops import wrap_future
from gpuio.transports.remote.wire import Flag, Frame, Kind, Pieces

if TYPE_CHECKING:
    from gpuio.server._state import Site

T = TypeVar("T")

MAX_LINKS = 64


class Dock:
    """One client's, for one carrier."""

    def __init__(self, site: "Site", connection: Connection, carrier: FabricBackend) -> None:
        self._site, self._connection, self._carrier = site, connection, carrier
        self._link: Endpoint | None = None
        self._has_place = self.is_linked = self.is_closed = False

    async def link(self, frame: Frame) -> Frame:
        site = self._site
        if not site.features & self._carrier.feature:
            raise OSError(errno.ENOTSUP, f"The server offers no {self._carrier.name}")
        if self._has_place:
            raise OSError(errno.EISCONN, f"A session has one {self._carrier.name} link")
        if site.links >= MAX_LINKS:
            raise OSError(errno.EBUSY, f"The server has its limit of {MAX_LINKS} links")
        site.links, self._has_place = site.links + 1, True
        try:
            opening = self._open(self._connection.local_address, frame.body)
            link, address = await wrap_future(self._run(opening))
            flags = Flag.CUDA if link.has_cuda else 0
            self._connection.post(Frame(Kind.DATA, flags, id=frame.id, body=address))
            connecting = self._run(link.connect(frame.body))
            await wrap_future(connecting, on_cancel=self.close)
        except BaseException as error:
            self.close()
            if isinstance(error, UnavailableError):
                code = wire.ABSENT if isinstance(error, BackendMissingError) else errno.ENOTSUP
                raise OSError(code, str(error)) from None
            raise
        self.is_linked = True
        return Frame(Kind.DONE)

    async def carry(self, frame: Frame, opened: Opened, options: Options) -> Frame:
        if not self.is_linked:
            raise OSError(errno.ENOTCONN, f"The session has no {self._carrier.name} link")
        opened.check(frame.kind is Kind.WRITE)
        flags = 0
        if (memory := opened.handle.memory()) and self._may_lend(memory, frame):
            with contextlib.suppress(UnregisteredError):
                return Frame(Kind.DONE, count=await self._directly(frame, opened, memory, options))
            flags = Flag.STAGED
        return Frame(Kind.DONE, flags, count=await self._through_a_buffer(frame, opened, options))

    def close(self) -> None:
        """Whatever is crossing then fails."""
        if self._has_place and not self.is_closed:
            self._site.links -= 1
            self.is_closed = True
            thread = self._site.thread_of(self._carrier)
            thread.call(lambda: self._link.close() if self._link else None)

    async def _open(self, local_address: str, proposal: bytes) -> tuple[Endpoint, bytes]:
        self._link = link = await self._carrier.accept(local_address, proposal)
        if self.is_closed:
            link.close()
            raise OSError(errno.ECONNRESET, "The link was closed")
        return link, link.address

    def _may_lend(self, memory: MappedRegion, frame: Frame) -> bool:
        assert self._link
        if memory.address or not self._carrier.can_stage:
            return True
        return self._link.has_cuda and not frame.flags & Flag.STAGED

    async def _directly(
        self, frame: Frame, opened: Opened, memory: MappedRegion, options: Options
    ) -> int:
        pieces = Pieces.decode(frame, self._carrier.most_direct_bytes)
        if write := frame.kind is Kind.WRITE:
            check_fit(memory.nbytes, pieces.reach(), memory.writable)
        elif pieces.reach() > memory.nbytes:
            there = memory.nbytes - int(pieces.table[0, 0])
            if len(pieces.table) > 1 or there <= 0:
                return 0
            pieces = pieces.between(0, there)
        base, device = (
            (memory.address, HOST) if memory.address else (memory.gpu_address, memory.gpu)
        )
        spans = [(base + offset, size) for offset, size in pieces.table.tolist()]

        def cross() -> concurrent.futures.Future[None]:
            return self._run(self._cross(frame, pieces.nbytes, device, spans, memory.keep))

        await outcome(opened.handle.lend(write, pieces.nbytes, cross, **options))
        return pieces.nbytes

    async def _through_a_buffer(self, frame: Frame, opened: Opened, options: Options) -> int:
        pieces, write = Pieces.decode(frame, self._carrier.part_bytes), frame.kind is Kind.WRITE
        async with self._site.buffers.lease(pieces.nbytes, frame.priority) as buffer:
            count = pieces.nbytes if write else await opened.read(buffer, pieces, options)
            if count:
                sizes = pieces.between(0, count).table[:, 1].tolist()
                spans = end_to_end(buffer.ctypes.data, sizes)
                await wrap_future(self._run(self._cross(frame, count, HOST, spans, buffer)))
            if write:
                await opened.write(buffer, pieces, options)
        return count

    async def _cross(self, frame: Frame, count: int, device: int, spans: Any, keep: object) -> None:
        """On the link's thread."""
        assert self._link
        sending, express = frame.kind is Kind.READ, bool(frame.flags & Flag.EXPRESS)
        crossed = self._link.move(Messages(sending, express, frame.id, device, spans, keep))
        self._site.call(lambda: self._connection.post(Frame(Kind.DATA, id=frame.id, count=count)))
        try:
            await crossed
        except Exception:
            self._site.call(self._connection.hang_up)  # the client may be waiting for the rest
            raise

    def _run(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return self._site.thread_of(self._carrier).run(work)
