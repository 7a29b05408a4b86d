"""What all of a running server's clients share. Only its loop may use that, except for `call`."""

import asyncio
import errno
import math
import resource
import time
from collections.abc import Callable
from typing import Any

from gpuio._api import core_of
from gpuio._api.context import Context
from gpuio._runtime.reserved_thread import ReservedThread
from gpuio.server._buffers import ChunkBufferPool
from gpuio.server._exports import Exports
from gpuio.server._socket_io import SocketWorkers
from gpuio.transports.remote import backends, ucx, wire
from gpuio.transports.remote.backends import FabricBackend
from gpuio.transports.remote.connection import FrameConnection
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.wire import Flag, Frame, Kind

MAX_HANDLES_IN_ALL = 65_536


def share_of_descriptors(divisor: int, limit: int) -> int:
    """Return a share of the descriptor limit, which leaves some for the application."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if descriptors < 0 else min(descriptors // divisor, limit)


class RequestActivity:
    """Tells a draining server whether its clients are done."""

    def __init__(self) -> None:
        self.count = 0
        """How many requests of all clients are in flight."""
        self.last_ended = -math.inf
        self.last_pinged = -math.inf
        """A client pings while it waits, perhaps for bytes that are still on the network."""

    def begin(self) -> None:
        self.count += 1

    def end(self) -> None:
        self.count -= 1
        self.last_ended = time.monotonic()


class ServerState:
    """All clients share one server's memory, descriptors and threads, so each of those has a limit.

    | What | Limit | Past the limit |
    |---|---|---|
    | Connections | `max_connections`, and 32 for one client's data | `ECONNREFUSED` |
    | Requests in flight | 1,024 of one client, and 8,192 in all | `EAGAIN` |
    | Open handles | 4,096 of one client. In all, `ulimit -n` / 4, up to 65,536 | `EMFILE` |
    | Links, by UCX and libfabric together | 64 | The client uses TCP |
    | A path | 4,095 bytes | `ENAMETOOLONG` |
    | A handshake | 5 s, and 8 KiB for TLS's | The connection ends |
    | Buffers | 64 of 4 MiB | Requests wait, by priority |

    gpuio's client seldom shows these errors. It sends up to 256 requests of each class and queues
    the rest, and asks a busy server again for ten seconds. It goes on with the connections that it
    has, and asks for a link again after ten seconds.

    Room is kept for those who need it most. Past half of `max_connections`, each client gets only
    one data connection. Normal requests may take seven eighths of the requests in flight, and
    background ones six eighths of those and seven eighths of the handles. Each class has four
    buffers of its own, and a libfabric request takes up to four. A slow TCP client gives up its
    buffer after 0.1 s if another wants one, but a disk that hangs keeps those of its requests until
    `stall_timeout`. Each connection also takes 64 KiB, and up to 0.6 MiB more with TLS.
    """

    def __init__(
        self, ctx: Context, exports: Exports, offers_ucx: bool, offers_libfabric: bool
    ) -> None:
        self.ctx, self.exports = ctx, exports
        self.features = Flag.ENDS_SESSIONS | (ucx.features() if offers_ucx else 0)
        """The `Flag`s that the handshake tells each client."""
        if offers_libfabric and backends.binding_path():
            self.features |= backends.LIBFABRIC.feature
        self.core = core_of(ctx)
        self.buffers = ChunkBufferPool()
        self.socket_workers = SocketWorkers(self.core.options.threads)
        self.activity = RequestActivity()
        self.sessions: dict[bytes, tuple[FrameConnection, asyncio.Task[Any]]] = {}
        """Each session's control connection and task, until the last of its requests has ended."""
        self.links = self.handles = 0
        """How many links and handles all clients have, with those that are being opened."""
        self.max_handles = share_of_descriptors(4, MAX_HANDLES_IN_ALL)
        self.is_draining = False
        self._loop = asyncio.get_running_loop()
        self._threads: dict[FabricBackend, LoopThread] = {}

    def thread_of(self, backend: FabricBackend) -> LoopThread:
        """Return the thread on which a backend's endpoints live."""
        if backend not in self._threads:
            self._threads[backend] = LoopThread(ReservedThread(f"gpuio-{backend.name.lower()}"))
        return self._threads[backend]

    def sources(self, frame: Frame, count: int, to_change: bool) -> list[Any]:
        """Return the sources for the `count` names in a frame, or raise if one is refused."""
        if self.is_draining:
            raise OSError(errno.ESHUTDOWN, "The server is shutting down")
        is_region = bool(frame.flags & Flag.REGION)
        if is_region and frame.kind in (Kind.RENAME, Kind.REMOVE):
            raise OSError(errno.ENOTSUP, "A region is the server's own to remove")
        names = wire.decode_names(frame.body, count)
        return [self.exports.source(name, is_region, to_change) for name in names]

    def call(self, callback: Callable[[], object]) -> None:
        """From any thread: call back on the server's loop."""
        self._loop.call_soon_threadsafe(callback)

    async def close(self) -> None:
        self.socket_workers.close()
        for thread in self._threads.values():
            thread.stop()
            await asyncio.wrap_future(thread.ended)
