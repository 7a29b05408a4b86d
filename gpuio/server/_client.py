"""Serves one client's control connection."""

import asyncio
import errno
import functools
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, ClassVar

from gpuio._base.priority import Priority
from gpuio._runtime.gil import clear_paced
from gpuio.server._client_handle import ClientHandle
from gpuio.server._fabric_handler import FabricHandler
from gpuio.server._requests import as_os_error, awaitable_of, options_of
from gpuio.server._state import ServerState
from gpuio.transports import Mode, Stat, check_fit
from gpuio.transports.remote import backends, wire
from gpuio.transports.remote.connection import FrameConnection
from gpuio.transports.remote.loops import ShieldedFuture, to_thread
from gpuio.transports.remote.wire import Flag, Frame, Kind

MAX_HANDLES_PER_CLIENT = 4096
MAX_REQUESTS_IN_ALL = 8192

_EMPTY_DONE = Frame(Kind.DONE)


class ClientSession:
    """One client's requests, handles, links and data connections. Each request is a task."""

    def __init__(self, state: ServerState, connection: FrameConnection, allows_clear: bool) -> None:
        self.state = state
        self.allows_clear = allows_clear
        """Whether the client may have links, and data connections without TLS."""
        self.data_connections: dict[asyncio.Task[Any], tuple[int, FrameConnection]] = {}
        """Each connection and its ID, by the task that serves it."""
        self.handles: dict[int, ClientHandle] = {}
        """The open handles, by the ID of the OPEN that made each."""
        self._connection = connection
        self._fabrics = {
            backend: FabricHandler(state, connection, backend) for backend in backends.ALL
        }
        self._requests: dict[int, asyncio.Task[Frame]] = {}
        self._openings: set[int] = set()
        self._closings: set[Any] = set()
        self._last_id = 0
        # Listings take turns, so a client that reads no replies holds only one list in memory for
        # each priority.
        self._listing_locks = [asyncio.Lock() for _ in Priority]

    async def serve(self) -> None:
        """Serve requests until the connection ends, which raises OSError."""
        while True:
            frame = await self._connection.receive()
            if frame.kind is Kind.PING:
                self.state.activity.last_pinged = time.monotonic()
                busy = [
                    connection_id
                    for connection_id, connection in self.live_data_connections()
                    if not connection.is_waiting
                ]
                self._connection.post(Frame(Kind.DONE, body=wire.encode_numbers(busy)))
            elif frame.kind is Kind.CANCEL:
                self._cancel(frame.id)
            else:
                self._start_request(frame)
            await self._connection.drain()

    async def close(self) -> None:
        """After `serve`: cancel every request, and drop every handle and replacement."""
        for fabric in self._fabrics.values():
            fabric.close()
        tasks = [*self.data_connections, *self._requests.values()]
        for task in tasks:
            task.cancel()
        await _wait_for_all(tasks)
        for request_id in list(self.handles):
            self._cancel(request_id)
        await _wait_for_all(list(self._closings))

    def live_data_connections(self) -> list[tuple[int, FrameConnection]]:
        """Return each ID and connection, unless the client has closed it to stop a request."""
        return [entry for task, entry in self.data_connections.items() if not task.cancelling()]

    def get_handle(self, handle_id: int) -> ClientHandle:
        if handle_id not in self.handles:
            raise OSError(errno.EBADF, "There is no such handle")
        return self.handles[handle_id]

    def _start_request(self, frame: Frame) -> None:
        handler = self.HANDLERS.get(frame.kind)
        if not handler or frame.id <= self._last_id:
            raise wire.protocol_error(f"The {frame.kind.name} is out of turn")
        self._last_id = frame.id
        if error := self._why_too_busy(frame.kind, frame.priority):
            return self._connection.post(
                wire.encode_error(frame.id, error)._replace(flags=Flag.BUSY)
            )
        self.state.activity.begin()
        if frame.kind is Kind.OPEN:
            self._openings.add(frame.id)
            self.state.handles += 1
        task = self._requests[frame.id] = asyncio.ensure_future(handler(self, frame))
        task.add_done_callback(functools.partial(self._send_reply, frame.id))

    def _why_too_busy(self, kind: Kind, priority: Priority) -> OSError | None:
        """Return the error for a request that is past a limit, or None.

        Lower priorities get less of what all clients share, so that higher ones find room.
        """
        state, handles = self.state, len(self.handles) + len(self._openings) + len(self._closings)
        max_handles = state.max_handles
        if priority is Priority.BACKGROUND:
            max_handles -= max_handles // 8
        max_requests = MAX_REQUESTS_IN_ALL - MAX_REQUESTS_IN_ALL // 8 * priority
        if kind is Kind.OPEN and (
            handles >= MAX_HANDLES_PER_CLIENT or state.handles >= max_handles
        ):
            limits = f"{MAX_HANDLES_PER_CLIENT} handles of a client, and {max_handles} in all"
            return OSError(errno.EMFILE, f"The server keeps at most {limits}")
        is_full = (
            len(self._requests) >= wire.MAX_SESSION_REQUESTS or state.activity.count >= max_requests
        )
        # COMMIT and CLOSE are always taken, because the limit on handles bounds them.
        if is_full and kind not in (Kind.COMMIT, Kind.CLOSE):
            limits = f"{wire.MAX_SESSION_REQUESTS} requests of a client, and {max_requests} in all"
            return OSError(errno.EAGAIN, f"The server takes at most {limits}")
        return None

    def _send_reply(self, request_id: int, task: asyncio.Task[Frame]) -> None:
        del self._requests[request_id]
        self.state.activity.end()
        if request_id in self._openings:
            self._openings.remove(request_id)
            self.state.handles -= 1
        try:
            reply = task.result()._replace(id=request_id)
        except (Exception, asyncio.CancelledError) as error:
            reply = wire.encode_error(request_id, as_os_error(error))
        self._connection.post(reply)

    def _cancel(self, request_id: int) -> None:
        """Cancel a request. If it was an OPEN that has succeeded, drop its handle."""
        if task := self._requests.get(request_id):
            task.cancel()
        if request_id in self.handles and (closing := self._remove_handle(request_id).drop()):
            self._closings.add(waiting := awaitable_of(closing))
            waiting.add_done_callback(self._closings.discard)  # type: ignore[attr-defined]

    def _remove_handle(self, request_id: int) -> ClientHandle:
        self.state.handles -= 1
        return self.handles.pop(request_id)

    def _options(self, frame: Frame) -> dict[str, Any]:
        return options_of(self.state.core, frame)

    async def _open(self, frame: Frame) -> Frame:
        mode, options = wire.OPEN_MODES[frame.flags & wire.MODE_MASK], self._options(frame)
        (source,) = self.state.sources(frame, 1, mode is not Mode.READ)
        is_region = bool(frame.flags & Flag.REGION)
        if is_region and mode is Mode.PATCH:  # A client may not create a region.
            mode = Mode.UPDATE
        elif is_region and mode is Mode.REPLACE:  # Nor may it replace a missing one.
            await awaitable_of(self.state.ctx.stat(source, **options))
        handle = await ClientHandle.open(self.state.core, source, mode, options, frame.count)
        try:
            stat = await handle.stat(options)
            if is_region:
                check_fit(stat.size, frame.count)
            file = handle.open_file.file
            memory, identity, name_identity = file.memory(), file.identity(), file.name_identity()
        except BaseException:
            handle.drop()
            raise
        self.handles[frame.id] = handle
        self.state.handles += 1
        flags = Flag.ON_GPU if memory and not memory.address else 0
        return Frame(Kind.DONE, flags, body=wire.encode_stat(stat, identity) + name_identity)

    async def _stat(self, frame: Frame) -> Frame:
        if _is_about_all_regions(frame):
            return Frame(Kind.DONE, body=wire.encode_stat(Stat(0, 0, True)))
        (source,) = self.state.sources(frame, 1, to_change=False)
        stat = await awaitable_of(self.state.ctx.stat(source, **self._options(frame)))
        return Frame(Kind.DONE, body=wire.encode_stat(stat))

    async def _list(self, frame: Frame) -> Frame:
        """Serve a LIST or a SCAN."""
        ctx, options, has_status = self.state.ctx, self._options(frame), frame.kind is Kind.SCAN
        call: Any = ctx.scandir if has_status else ctx.list
        async with self._listing_locks[frame.priority]:
            if _is_about_all_regions(frame):
                exported = self.state.exports.regions
                existing = await awaitable_of(call("mem://localhost/", **options))
                items = [x for x in existing if (x.name if has_status else x) in exported]
            else:
                (source,) = self.state.sources(frame, 1, to_change=False)
                items = await awaitable_of(call(source, **options))
            encode = wire.encode_entries if has_status else wire.encode_list
            for body in await to_thread(_encode_and_free, encode, items):
                self._connection.post(Frame(Kind.MORE, id=frame.id, body=body))
                await self._connection.drain()
                await asyncio.sleep(0)  # `drain` does not wait if the socket has taken everything.
        return _EMPTY_DONE

    async def _mkdir(self, frame: Frame) -> Frame:
        (source,) = self.state.sources(frame, 1, to_change=True)
        parents, exist_ok = bool(frame.flags & Flag.PARENTS), bool(frame.flags & Flag.EXIST_OK)
        ctx, options = self.state.ctx, self._options(frame)
        await awaitable_of(ctx.mkdir(source, parents=parents, exist_ok=exist_ok, **options))
        return _EMPTY_DONE

    async def _rmdir(self, frame: Frame) -> Frame:
        (source,) = self.state.sources(frame, 1, to_change=True)
        await awaitable_of(self.state.ctx.rmdir(source, **self._options(frame)))
        return _EMPTY_DONE

    async def _rename(self, frame: Frame) -> Frame:
        old, new = self.state.sources(frame, 2, to_change=True)
        await awaitable_of(self.state.ctx.rename(old, new, **self._options(frame)))
        return _EMPTY_DONE

    async def _remove(self, frame: Frame) -> Frame:
        (source,) = self.state.sources(frame, 1, to_change=True)
        await awaitable_of(self.state.ctx.remove(source, **self._options(frame)))
        return _EMPTY_DONE

    async def _fstat(self, frame: Frame) -> Frame:
        stat = await self.get_handle(frame.handle).stat(self._options(frame))
        return Frame(Kind.DONE, body=wire.encode_stat(stat))

    async def _sync(self, frame: Frame) -> Frame:
        (handle := self.get_handle(frame.handle)).check_usable(write=True)
        # A durable write of nothing syncs all that was written before it.
        await awaitable_of(handle.open_file.write(b"", 0, durable=True, **self._options(frame)))
        return _EMPTY_DONE

    async def _close(self, frame: Frame) -> Frame:
        handle, commit = self.get_handle(frame.handle), frame.kind is Kind.COMMIT
        if commit and handle.mode is not Mode.REPLACE:
            raise OSError(errno.EBADF, "The handle is not a replacement")
        self._remove_handle(frame.handle)
        abandon = handle.mode is Mode.REPLACE and not commit
        flags = frame.flags if commit else 0
        await handle.close(
            abandon, bool(flags & Flag.DURABLE), bool(flags & Flag.IF_MISSING), frame.priority
        )
        return _EMPTY_DONE

    async def _end_session(self, frame: Frame) -> Frame:
        """End a session that the client has lost, and wait until it can change nothing more."""
        if found := self.state.sessions.get(frame.body):
            connection, task = found
            connection.shutdown()
            await asyncio.wait([task])
        return _EMPTY_DONE

    async def _link(self, frame: Frame) -> Frame:
        if not self.allows_clear:
            raise OSError(
                errno.EACCES, "A link needs --trusted-network, and ?trusted=true on the client"
            )
        fabric = self._fabrics[backend := backends.backend_of(frame)]
        # A second LINK means that the client's probe has failed, and that it is trying again.
        if fabric.is_closed or fabric.is_linked:
            fabric.close()
            self._fabrics[backend] = FabricHandler(self.state, self._connection, backend)
        return await self._fabrics[backend].link(frame)

    async def _transfer(self, frame: Frame) -> Frame:
        fabric = self._fabrics[backends.backend_of(frame)]
        return await fabric.transfer(frame, self.get_handle(frame.handle), self._options(frame))

    HANDLERS: ClassVar[dict[Kind, Callable[["ClientSession", Frame], Awaitable[Frame]]]] = {
        Kind.OPEN: _open,
        Kind.STAT: _stat,
        Kind.LIST: _list,
        Kind.SCAN: _list,
        Kind.MKDIR: _mkdir,
        Kind.RMDIR: _rmdir,
        Kind.RENAME: _rename,
        Kind.REMOVE: _remove,
        Kind.FSTAT: _fstat,
        Kind.SYNC: _sync,
        Kind.COMMIT: _close,
        Kind.CLOSE: _close,
        Kind.END_SESSION: _end_session,
        Kind.LINK: _link,
        Kind.READ: _transfer,
        Kind.WRITE: _transfer,
    }
    """Each returns the request's DONE, or raises what becomes its ERROR."""


def _is_about_all_regions(frame: Frame) -> bool:
    """Return whether the frame has the empty region name, which is the folder of all regions."""
    return bool(frame.flags & Flag.REGION) and frame.body == b"\0"


def _encode_and_free(encode: Callable[[Any], Iterable[bytes]], items: list[Any]) -> list[bytes]:
    """Return a listing's frame bodies. Even freeing its items would hold up the loop."""
    bodies = list(encode(items))
    clear_paced(items)
    return bodies


def _wait_for_all(futures: list[Any]) -> ShieldedFuture[None]:
    """Wait for futures and ignore their failures. A cancel does not cut the wait short."""
    done: ShieldedFuture[None] = ShieldedFuture()
    gathered = asyncio.gather(*futures, return_exceptions=True)
    gathered.add_done_callback(lambda _: done.set_result(None))
    return done
