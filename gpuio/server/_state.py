"""What all of a running server's clients share."""

import asyncio
import errno
import math
import resource
import time
from collections.abc import Callable
from typing import Any

from gpuio._api.context import Context
from gpuio.server._buffers import Buffers
from gpuio.server._exports import Exports
from gpuio.server._socket_io import Pump
from gpuio.transports.remote import wire
from gpuio.transports.remote.backends import FabricBackend
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.wire import Flag, Frame, Kind

MAX_HANDLES = 65_536


def share_of_descriptors(parts: int, most: int) -> int:
    """The application that a server runs in needs some too."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return most if descriptors < 0 else min(descriptors // parts, most)


class Activity:
    """The requests that are under way."""

    def __init__(self) -> None:
        self.count = 0
        self.last_ended = self.last_awaited = -math.inf
        """A client pings while it waits, perhaps for bytes that are still on their way."""

    def begin(self) -> None:
        self.count += 1

    def end(self) -> None:
        self.count -= 1
        self.last_ended = time.monotonic()


class Site:
    def __init__(self, ctx: Context, exports: Exports, features: int) -> None:
        self.ctx, self.exports, self.features = ctx, exports, features
        self.buffers = Buffers()
        self.pump = Pump(ctx._dispatcher.options.threads)
        self.activity = Activity()
        self.links = self.handles = 0
        self.most_handles = share_of_descriptors(4, MAX_HANDLES)
        self.is_draining = False
        self._loop = asyncio.get_running_loop()
        self._threads: dict[FabricBackend, LoopThread] = {}

    def thread_of(self, carrier: FabricBackend) -> LoopThread:
        if carrier not in self._threads:
            self._threads[carrier] = LoopThread(f"gpuio-{carrier.name.lower()}")
        return self._threads[carrier]

    def sources(self, frame: Frame, count: int, to_change: bool) -> list[Any]:
        """What the names in a frame stand for, as the context takes them."""
        if self.is_draining:
            raise OSError(errno.ESHUTDOWN, "The server is shutting down")
        is_region = bool(frame.flags & Flag.REGION)
        if is_region and frame.kind in (Kind.RENAME, Kind.REMOVE):
            raise OSError(errno.ENOTSUP, "A region is the server's own to remove")
        names = wire.decode_names(frame.body, count)
        return [self.exports.source(name, is_region, to_change) for name in names]

    def call(self, callback: Callable[[], object]) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(callback)

    async def close(self) -> None:
        self.pump.close()
        for thread in self._threads.values():
            thread.stop()
            await asyncio.wrap_future(thread.ended)
