"""Reads and writes over UCX. The link lives on a thread of its own, since driving it copies bytes
and changes the thread's CUDA context."""

import concurrent.futures
import errno
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gpuio._errors import UnavailableError
from gpuio.device import HOST
from gpuio.server._opened import Opened, Options, outcome
from gpuio.transports import Mapping, check_fit
from gpuio.transports.remote import wire
from gpuio.transports.remote.connection import Connection
from gpuio.transports.remote.loops import follow
from gpuio.transports.remote.ucx import Link, Messages
from gpuio.transports.remote.wire import Flag, Frame, Kind, Pieces

if TYPE_CHECKING:
    from gpuio.server._site import Site

T = TypeVar("T")

MAX_LINKS = 64


class Dock:
    """One client's."""

    def __init__(self, site: "Site", connection: Connection) -> None:
        self._site, self._connection = site, connection
        self._link: Link | None = None
        self._has_place = self._is_linked = self._is_closed = False

    async def link(self, frame: Frame) -> Frame:
        site = self._site
        if not site.features & Flag.UCX:
            raise OSError(errno.ENOTSUP, "The server offers no UCX")
        if self._has_place:
            raise OSError(errno.EISCONN, "A session has one link")
        if site.links >= MAX_LINKS:
            raise OSError(errno.EBUSY, f"The server has its limit of {MAX_LINKS} UCX links")
        site.links, self._has_place = site.links + 1, True
        try:
            link, address = await follow(self._run(self._open(self._connection.local_address)))
            flags = Flag.CUDA if link.has_cuda else 0
            self._connection.post(Frame(Kind.DATA, flags, id=frame.id, body=address))
            await follow(self._run(link.connect(frame.body)))
        except BaseException as error:
            self.close()
            if isinstance(error, UnavailableError):
                raise OSError(errno.ENOTSUP, str(error)) from None
            raise
        self._is_linked = True
        return Frame(Kind.DONE)

    async def carry(self, frame: Frame, opened: Opened, options: Options) -> Frame:
        if not self._is_linked:
            raise OSError(errno.ENOTCONN, "The session has no UCX link")
        opened.check(frame.kind is Kind.WRITE)
        if memory := opened.handle.memory():
            count = await self._directly(frame, opened, memory, options)
        else:
            count = await self._through_a_buffer(frame, opened, options)
        return Frame(Kind.DONE, count=count)

    def close(self) -> None:
        """Whatever is crossing then fails."""
        if self._has_place and not self._is_closed:
            self._site.links -= 1
            self._is_closed = True
            self._site.ucx_thread.call(lambda: self._link.close() if self._link else None)

    async def _open(self, local_address: str) -> tuple[Link, bytes]:
        # UCX trusts its peer with our memory, and any user of the machine can reach loopback.
        if not self._site.has_token and not self._connection.is_from_this_user():
            raise OSError(errno.EACCES, "Without a token, UCX is for the server's own user alone")
        self._link = link = await Link.open(local_address)
        if self._is_closed:
            link.close()
            raise OSError(errno.ECONNRESET, "The link was closed")
        return link, link.address

    async def _directly(
        self, frame: Frame, opened: Opened, memory: Mapping, options: Options
    ) -> int:
        pieces, write = Pieces.decode(frame, wire.MAX_DIRECT_BYTES), frame.kind is Kind.WRITE
        if write:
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
        pieces, write = Pieces.decode(frame, wire.MAX_CHUNK_BYTES), frame.kind is Kind.WRITE
        async with self._site.buffers.lease(pieces.nbytes, frame.priority) as buffer:
            count = pieces.nbytes if write else await opened.read(buffer, pieces, options)
            if count:
                spans = _end_to_end(buffer.ctypes.data, pieces.between(0, count))
                await follow(self._run(self._cross(frame, count, HOST, spans, buffer)))
            if write:
                await opened.write(buffer, pieces, options)
        return count

    async def _cross(
        self, frame: Frame, count: int, device: int, spans: Any, _keep: object
    ) -> None:
        """On the link's thread."""
        assert self._link
        sending, express = frame.kind is Kind.READ, bool(frame.flags & Flag.EXPRESS)
        crossed = self._link.move(Messages(sending, express, frame.id, device, spans))
        self._site.call(lambda: self._connection.post(Frame(Kind.DATA, id=frame.id, count=count)))
        try:
            await crossed
        except OSError:
            self._site.call(self._connection.hang_up)  # the client may be waiting for the rest
            raise

    def _run(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return self._site.ucx_thread.run(work)


def _end_to_end(address: int, pieces: Pieces) -> Iterator[tuple[int, int]]:
    sizes = pieces.table[:, 1]
    return zip((np.cumsum(sizes) - sizes + address).tolist(), sizes.tolist(), strict=True)
