"""One client's session: its requests and its handles."""

import asyncio
import errno
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from gpuio._base.priority import Priority
from gpuio.server._client_handle import Opened
from gpuio.server._fabric_handler import Dock
from gpuio.server._requests import as_os_error, options_of, outcome
from gpuio.server._state import Site
from gpuio.transports import Mode, Stat, check_fit
from gpuio.transports.remote import backends, wire
from gpuio.transports.remote.connection import Connection
from gpuio.transports.remote.loops import ShieldedFuture
from gpuio.transports.remote.wire import Flag, Frame, Kind

MAX_HANDLES = 4096
MAX_REQUESTS_IN_ALL = 8192

_DONE = Frame(Kind.DONE)


class Client:
    def __init__(self, site: Site, connection: Connection) -> None:
        self.site = site
        self.lanes: dict[asyncio.Task[Any], tuple[int, Connection]] = {}
        """With their numbers."""
        self.handles: dict[int, Opened] = {}
        self._connection = connection
        self._docks = {carrier: Dock(site, connection, carrier) for carrier in backends.ALL}
        self._requests: dict[int, asyncio.Task[Frame]] = {}
        self._openings: set[int] = set()
        self._closings: set[Any] = set()
        self._last_id = 0
        # A client that does not read its answers holds only one list for each priority.
        self._listings = [asyncio.Lock() for _ in Priority]

    async def serve(self) -> None:
        while True:
            frame = await self._connection.receive()
            if frame.kind is Kind.PING:
                self.site.activity.last_awaited = time.monotonic()
                at_work = [number for number, lane in self.live_lanes() if not lane.is_waiting]
                self._connection.post(Frame(Kind.DONE, body=wire.encode_numbers(at_work)))
            elif frame.kind is Kind.CANCEL:
                self._cancel(frame.id)
            else:
                self._begin(frame)
            await self._connection.drain()

    async def close(self) -> None:
        """Once `serve` has ended. A replacement that was not committed leaves the old file."""
        for dock in self._docks.values():
            dock.close()
        tasks = [*self.lanes, *self._requests.values()]
        for task in tasks:
            task.cancel()
        await _all_done(tasks)
        for number in list(self.handles):
            self._cancel(number)
        await _all_done(list(self._closings))

    def live_lanes(self) -> list[tuple[int, Connection]]:
        """Not those that the client has closed, which only wait for their request to stop."""
        return [lane for task, lane in self.lanes.items() if not task.cancelling()]

    def opened(self, number: int) -> Opened:
        if number not in self.handles:
            raise OSError(errno.EBADF, "There is no such handle")
        return self.handles[number]

    def _begin(self, frame: Frame) -> None:
        handler = _HANDLERS.get(frame.kind)
        if not handler or frame.id <= self._last_id:
            raise wire.breach(f"The {frame.kind.name} is out of turn")
        self._last_id = frame.id
        if refusal := self._why_too_busy(frame.kind, frame.priority):
            return self._connection.post(
                wire.encode_error(frame.id, refusal)._replace(flags=Flag.BUSY)
            )
        self.site.activity.begin()
        if frame.kind is Kind.OPEN:
            self._openings.add(frame.id)
            self.site.handles += 1
        task = self._requests[frame.id] = asyncio.ensure_future(handler(self, frame))
        task.add_done_callback(functools.partial(self._answer, frame.id))

    def _why_too_busy(self, kind: Kind, priority: Priority) -> OSError | None:
        """Lower priorities get less of what all clients share, so that higher ones find room."""
        site, handles = self.site, len(self.handles) + len(self._openings) + len(self._closings)
        most_handles = site.most_handles
        if priority is Priority.BACKGROUND:
            most_handles -= most_handles // 8
        most_requests = MAX_REQUESTS_IN_ALL - MAX_REQUESTS_IN_ALL // 8 * priority
        if kind is Kind.OPEN and (handles >= MAX_HANDLES or site.handles >= most_handles):
            limits = f"{MAX_HANDLES} handles of a client, and {most_handles} in all"
            return OSError(errno.EMFILE, f"The server keeps at most {limits}")
        is_full = len(self._requests) >= wire.MAX_REQUESTS or site.activity.count >= most_requests
        if is_full and kind not in (Kind.COMMIT, Kind.CLOSE):  # which the handles bound
            limits = f"{wire.MAX_REQUESTS} requests of a client, and {most_requests} in all"
            return OSError(errno.EAGAIN, f"The server takes at most {limits}")
        return None

    def _answer(self, number: int, task: asyncio.Task[Frame]) -> None:
        del self._requests[number]
        self.site.activity.end()
        if number in self._openings:
            self._openings.remove(number)
            self.site.handles -= 1
        try:
            answer = task.result()._replace(id=number)
        except (Exception, asyncio.CancelledError) as error:
            answer = wire.encode_error(number, as_os_error(error))
        self._connection.post(answer)

    def _cancel(self, number: int) -> None:
        if task := self._requests.get(number):
            task.cancel()
        if number in self.handles and (closing := self._take(number).drop()):
            self._closings.add(waiting := outcome(closing))
            waiting.add_done_callback(self._closings.discard)  # type: ignore[attr-defined]

    def _take(self, number: int) -> Opened:
        self.site.handles -= 1
        return self.handles.pop(number)

    def _options(self, frame: Frame) -> dict[str, Any]:
        return options_of(self.site.ctx, frame)

    async def _open(self, frame: Frame) -> Frame:
        mode, options = wire.MODES[frame.flags & wire.MODE_MASK], self._options(frame)
        (source,) = self.site.sources(frame, 1, mode is not Mode.READ)
        is_region = bool(frame.flags & Flag.REGION)
        if is_region and mode is Mode.PATCH:  # a client makes no region
            mode = Mode.UPDATE
        elif is_region and mode is Mode.REPLACE:  # nor by replacing one that is missing
            await outcome(self.site.ctx.stat(source, **options))
        opened = await Opened.open(self.site.ctx, source, mode, options, frame.count)
        try:
            stat = await opened.stat(options)
            if is_region:
                check_fit(stat.size, frame.count)
            memory, identity = opened.handle.memory(), opened.handle.identity()
            name_identity = opened.handle.name_identity()
        except BaseException:
            opened.drop()
            raise
        self.handles[frame.id] = opened
        self.site.handles += 1
        flags = Flag.ON_GPU if memory and not memory.address else 0
        return Frame(Kind.DONE, flags, body=wire.encode_stat(stat, identity) + name_identity)

    async def _stat(self, frame: Frame) -> Frame:
        if _is_about_all_regions(frame):
            return Frame(Kind.DONE, body=wire.encode_stat(Stat(0, 0, True)))
        request = self.site.ctx.stat(*self.site.sources(frame, 1, False), **self._options(frame))
        return Frame(Kind.DONE, body=wire.encode_stat(await outcome(request)))

    async def _list(self, frame: Frame) -> Frame:
        ctx, options = self.site.ctx, self._options(frame)
        async with self._listings[frame.priority]:
            if _is_about_all_regions(frame):
                there = await outcome(ctx.list("mem://localhost/", **options))
                names = sorted(self.site.exports.regions.keys() & there)
            else:
                names = await outcome(ctx.list(*self.site.sources(frame, 1, False), **options))
            for body in wire.encode_list(names):
                self._connection.post(Frame(Kind.MORE, id=frame.id, body=body))
                await self._connection.drain()
        return _DONE

    async def _rename(self, frame: Frame) -> Frame:
        await outcome(
            self.site.ctx.rename(*self.site.sources(frame, 2, True), **self._options(frame))
        )
        return _DONE

    async def _remove(self, frame: Frame) -> Frame:
        await outcome(
            self.site.ctx.remove(*self.site.sources(frame, 1, True), **self._options(frame))
        )
        return _DONE

    async def _fstat(self, frame: Frame) -> Frame:
        stat = await self.opened(frame.handle).stat(self._options(frame))
        return Frame(Kind.DONE, body=wire.encode_stat(stat))

    async def _sync(self, frame: Frame) -> Frame:
        (opened := self.opened(frame.handle)).check(write=True)
        await outcome(opened.handle.write(b"", durable=True, **self._options(frame)))
        return _DONE

    async def _close(self, frame: Frame) -> Frame:
        opened, commit = self.opened(frame.handle), frame.kind is Kind.COMMIT
        if commit and opened.mode is not Mode.REPLACE:
            raise OSError(errno.EBADF, "The handle is not a replacement")
        self._take(frame.handle)
        abandon = opened.mode is Mode.REPLACE and not commit
        await opened.close(abandon, commit and bool(frame.flags & Flag.DURABLE), frame.priority)
        return _DONE

    async def _link(self, frame: Frame) -> Frame:
        dock = self._docks[carrier := backends.of(frame)]
        if dock.is_closed or dock.is_linked:  # the client's probe has failed, and it tries again
            dock.close()
            self._docks[carrier] = Dock(self.site, self._connection, carrier)
        return await self._docks[carrier].link(frame)

    async def _carry(self, frame: Frame) -> Frame:
        dock = self._docks[backends.of(frame)]
        return await dock.carry(frame, self.opened(frame.handle), self._options(frame))


_HANDLERS: dict[Kind, Callable[[Client, Frame], Awaitable[Frame]]] = {
    Kind.OPEN: Client._open,
    Kind.STAT: Client._stat,
    Kind.LIST: Client._list,
    Kind.RENAME: Client._rename,
    Kind.REMOVE: Client._remove,
    Kind.FSTAT: Client._fstat,
    Kind.SYNC: Client._sync,
    Kind.COMMIT: Client._close,
    Kind.CLOSE: Client._close,
    Kind.LINK: Client._link,
    Kind.READ: Client._carry,
    Kind.WRITE: Client._carry,
}


def _is_about_all_regions(frame: Frame) -> bool:
    return bool(frame.flags & Flag.REGION) and frame.body == b"\0"


def _all_done(futures: list[Any]) -> ShieldedFuture[None]:
    done: ShieldedFuture[None] = ShieldedFuture()
    gathered = asyncio.gather(*futures, return_exceptions=True)
    gathered.add_done_callback(lambda _: done.set_result(None))
    return done
