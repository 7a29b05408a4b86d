"""Serves reads and writes over a link.

The endpoint lives on its backend's thread, because driving it copies or registers memory, and
changes the thread's CUDA context. Everything else here runs on the server's loop.
"""

import concurrent.futures
import contextlib
import errno
from collections.abc import Coroutine
from typing import Any, TypeVar

from gpuio._base.errors import UnavailableError
from gpuio.device import HOST
from gpuio.server._client_handle import ClientHandle
from gpuio.server._requests import FrameOptions, awaitable_of
from gpuio.server._state import ServerState
from gpuio.transports import MappedRegion, check_fit
from gpuio.transports.remote import wire
from gpuio.transports.remote.backends import FabricBackend
from gpuio.transports.remote.connection import FrameConnection
from gpuio.transports.remote.endpoint import (
    BackendMissingError,
    FabricEndpoint,
    Messages,
    RegistrationError,
    contiguous_spans,
)
from gpuio.transports.remote.loops import wrap_future
from gpuio.transports.remote.wire import Flag, Frame, Kind, Pieces

T = TypeVar("T")

MAX_FABRIC_LINKS = 64


class FabricHandler:
    """Serves one client's reads and writes over one UCX or libfabric endpoint."""

    def __init__(
        self, state: ServerState, connection: FrameConnection, backend: FabricBackend
    ) -> None:
        self._state, self._connection, self._backend = state, connection, backend
        self._endpoint: FabricEndpoint | None = None
        self._is_counted = self.is_linked = self.is_closed = False

    async def link(self, frame: Frame) -> Frame:
        """Serve a LINK: open an endpoint, send its address, and wait for the probe."""
        state = self._state
        if not state.features & self._backend.feature:
            raise OSError(errno.ENOTSUP, f"The server offers no {self._backend.name}")
        if self._is_counted:
            raise OSError(errno.EISCONN, f"A session has one {self._backend.name} link")
        if state.links >= MAX_FABRIC_LINKS:
            raise OSError(errno.EBUSY, f"The server has its limit of {MAX_FABRIC_LINKS} links")
        state.links, self._is_counted = state.links + 1, True
        try:
            opening = self._open_endpoint(self._connection.local_address, frame.body)
            endpoint, address = await wrap_future(self._run(opening))
            flags = Flag.CUDA if endpoint.has_cuda else 0
            self._connection.post(Frame(Kind.DATA, flags, id=frame.id, body=address))
            connecting = self._run(endpoint.connect(frame.body))
            await wrap_future(connecting, on_cancel=self.close)
        except BaseException as error:
            self.close()
            if isinstance(error, UnavailableError):
                is_missing = isinstance(error, BackendMissingError)
                code = wire.BACKEND_MISSING if is_missing else errno.ENOTSUP
                raise OSError(code, str(error)) from None
            raise
        self.is_linked = True
        return Frame(Kind.DONE)

    async def transfer(self, frame: Frame, handle: ClientHandle, options: FrameOptions) -> Frame:
        """Serve a READ or WRITE. A region's memory goes to the link directly, if it can."""
        if not self.is_linked:
            raise OSError(errno.ENOTCONN, f"The session has no {self._backend.name} link")
        handle.check_usable(frame.kind is Kind.WRITE)
        flags, memory = 0, handle.open_file.file.memory()
        if memory and self._can_transfer_in_place(memory, frame):
            with contextlib.suppress(RegistrationError):
                count = await self._transfer_in_place(frame, handle, memory, options)
                return Frame(Kind.DONE, count=count)
            flags = Flag.STAGED
        return Frame(Kind.DONE, flags, count=await self._transfer_by_buffer(frame, handle, options))

    def close(self) -> None:
        """Close the endpoint, which fails the transfers in flight."""
        if self._is_counted and not self.is_closed:
            self._state.links -= 1
            self.is_closed = True
            thread = self._state.thread_of(self._backend)
            thread.call(lambda: self._endpoint.close() if self._endpoint else None)

    async def _open_endpoint(
        self, local_address: str, client_address: bytes
    ) -> tuple[FabricEndpoint, bytes]:
        self._endpoint = endpoint = await self._backend.accept(local_address, client_address)
        if self.is_closed:
            endpoint.close()
            raise OSError(errno.ECONNRESET, "The link was closed")
        return endpoint, endpoint.address

    def _can_transfer_in_place(self, memory: MappedRegion, frame: Frame) -> bool:
        assert self._endpoint
        if memory.address or not self._backend.can_stage:
            return True
        return self._endpoint.has_cuda and not frame.flags & Flag.STAGED

    async def _transfer_in_place(
        self, frame: Frame, handle: ClientHandle, memory: MappedRegion, options: FrameOptions
    ) -> int:
        pieces = Pieces.decode(frame, self._backend.max_direct_bytes)
        if write := frame.kind is Kind.WRITE:
            check_fit(memory.nbytes, pieces.end_offset(), memory.writable)
        elif pieces.end_offset() > memory.nbytes:
            available = memory.nbytes - int(pieces.table[0, 0])
            if len(pieces.table) > 1 or available <= 0:
                return 0
            pieces = pieces.between(0, available)
        base, device = (
            (memory.address, HOST) if memory.address else (memory.gpu_address, memory.gpu)
        )
        spans = [(base + offset, size) for offset, size in pieces.table.tolist()]

        def start() -> concurrent.futures.Future[None]:
            return self._run(self._move(frame, pieces.nbytes, device, spans, memory.keep))

        await awaitable_of(handle.transfer_in_place(write, pieces.nbytes, start, options))
        return pieces.nbytes

    async def _transfer_by_buffer(
        self, frame: Frame, handle: ClientHandle, options: FrameOptions
    ) -> int:
        pieces, write = Pieces.decode(frame, self._backend.part_bytes), frame.kind is Kind.WRITE
        async with self._state.buffers.lease(pieces.nbytes, frame.priority) as buffer:
            count = pieces.nbytes if write else await handle.read(buffer, pieces, options)
            if count:
                sizes = pieces.between(0, count).table[:, 1].tolist()
                spans = contiguous_spans(buffer.ctypes.data, sizes)
                await wrap_future(self._run(self._move(frame, count, HOST, spans, buffer)))
            if write:
                await handle.write(buffer, pieces, options)
        return count

    async def _move(self, frame: Frame, count: int, device: int, spans: Any, keep: object) -> None:
        """On the backend's thread: post the messages, send DATA, and wait for them to complete."""
        assert self._endpoint
        sending, small_lane = frame.kind is Kind.READ, bool(frame.flags & Flag.SMALL_LANE)
        moving = self._endpoint.move(Messages(sending, small_lane, frame.id, device, spans, keep))
        self._state.call(lambda: self._connection.post(Frame(Kind.DATA, id=frame.id, count=count)))
        try:
            await moving
        except Exception:
            # The client may be waiting for the other messages, so end its session.
            self._state.call(self._connection.shutdown)
            raise

    def _run(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return self._state.thread_of(self._backend).run(work)
