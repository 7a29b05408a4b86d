"""`gpuio.serve`, and the server that it gives."""

import asyncio
import errno
import os
import socket
import time
from collections.abc import Generator, Iterable
from types import TracebackType
from typing import Any, Self

from gpuio._api.context import Context
from gpuio._base.errors import ClosedError
from gpuio._base.options import as_token
from gpuio.server._acceptor import MAX_CONNECTIONS, Door
from gpuio.server._exports import Exports, StrPath
from gpuio.server._state import Site, share_of_descriptors
from gpuio.transports.remote import backends
from gpuio.transports.remote import ucx as _ucx
from gpuio.transports.remote.connection import is_loopback, spare_pacing
from gpuio.transports.remote.loops import LoopThread

QUIET_S = 1.0
"""A client that has a handle open, and has been quiet for this long, is not in mid-transfer."""
LOOK_S = 0.01


def serve(
    ctx: Context,
    root: StrPath | None = None,
    *,
    regions: Iterable[str] = (),
    host: str = "127.0.0.1",
    port: int = 0,
    writable: bool = False,
    token: str | None = None,
    follow_symlinks: bool = False,
    ucx: bool = True,
    libfabric: bool = True,
    max_connections: int | None = None,
    drain_timeout: float = 30.0,
) -> "Server":
    """Export a folder and named regions, with the context doing the IO.

    Enter what this gives with `async with` or `with`, as the context was. Beyond loopback it needs
    a token, which by default is the context's. Without one it serves only its own user. The data
    is not encrypted.
    """
    exports = Exports(root, regions, writable, follow_symlinks)
    token = as_token(token) if token else ctx._dispatcher.options.token
    if max_connections is not None and max_connections < 2:
        raise ValueError(f"max_connections must be at least 2, not {max_connections}")
    if not drain_timeout >= 0:
        raise ValueError(f"drain_timeout must be a number of seconds, not {drain_timeout!r}")
    address = _address_of(host, port)
    if not token and not is_loopback(address[1][0]):
        raise ValueError(
            f"serving on {host or 'every address'} needs a token: "
            "give --token-file, or token=, or set GPUIO_TOKEN"
        )
    limit = max_connections or share_of_descriptors(2, MAX_CONNECTIONS)
    return Server(ctx, exports, address, token, ucx, libfabric, limit, drain_timeout)


class Server:
    """Leaving it lets the transfers that have begun end, unless the block raised."""

    def __init__(
        self,
        ctx: Context,
        exports: Exports,
        address: tuple[socket.AddressFamily, Any],
        token: str | None,
        offers_ucx: bool,
        offers_libfabric: bool,
        connection_limit: int,
        drain_timeout_s: float,
    ) -> None:
        self._ctx, self._exports, self._address, self._token = ctx, exports, address, token
        self._offers_ucx, self._offers_libfabric = offers_ucx, offers_libfabric
        self._connection_limit = connection_limit
        self._drain_timeout_s = drain_timeout_s
        self._bound: tuple[str, int] | None = None
        self._running: tuple[Site, Door] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._drained_by = 0.0
        self._thread: LoopThread | None = None
        self._pid = os.getpid()  # a forked child leaves it to its parent

    @property
    def port(self) -> int:
        if not self._bound:
            raise RuntimeError("the server is not listening yet: enter it first")
        return self._bound[1]

    @property
    def url(self) -> str:
        port, host = self.port, self._address[1][0]
        return f"rdma://[{host}]:{port}" if ":" in host else f"rdma://{host}:{port}"

    def close(self) -> None:
        """Leave the server, in a blocking context."""
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        """Leave the server, in an async context. Cancelling this cuts the drain short."""
        await self.__aexit__(None, None, None)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._expect(blocking=False)
        await self._start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._expect(blocking=False)
        if os.getpid() == self._pid:
            await self._stop(drain=kind is None)

    def __enter__(self) -> Self:
        self._expect(blocking=True)
        self._thread = self._thread or LoopThread("gpuio-server")
        try:
            self._thread.run(self._start()).result()
        except BaseException:
            self.__exit__(BaseException, None, None)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._expect(blocking=True)
        if (thread := self._thread) and os.getpid() == self._pid:
            self._thread = None
            try:
                thread.run(self._stop(drain=kind is None)).result()
            finally:
                self._drained_by = 0
                thread.stop()
                thread.join()

    def __repr__(self) -> str:
        return f"<gpuio.Server {self.url if self._running else 'not listening'}>"

    def _expect(self, blocking: bool) -> None:
        if blocking != self._ctx._dispatcher.is_blocking:
            how = "`async with` or `aclose`" if blocking else "`with` or `close`"
            raise TypeError(f"a server on this context takes {how}")

    async def _start(self) -> None:
        if self._closing:
            raise ClosedError("the server is closed")
        if self._running:
            return
        self._ctx._check_open()
        listener = _listen(*self._address)
        self._bound = listener.getsockname()[:2]
        features = _ucx.features() if self._offers_ucx else 0
        if self._offers_libfabric and backends.shim_path():
            features |= backends.LIBFABRIC.feature
        site = Site(self._ctx, self._exports, features)
        self._running = site, Door(site, listener, self._token, self._connection_limit)

    async def _stop(self, drain: bool) -> None:
        if not self._closing:
            if not self._running:
                return
            self._drained_by = time.monotonic() + self._drain_timeout_s * drain
            self._closing = asyncio.create_task(self._drain_and_close(*self._running))
        try:
            await asyncio.shield(self._closing)
        except asyncio.CancelledError:
            self._drained_by = 0
            await asyncio.shield(self._closing)
            raise

    async def _drain_and_close(self, site: Site, door: Door) -> None:
        site.is_draining, activity = True, site.activity
        try:
            while (now := time.monotonic()) < self._drained_by and (
                activity.count
                or now < activity.last_awaited + QUIET_S
                or (site.handles and now < activity.last_ended + QUIET_S)
            ):
                await asyncio.sleep(LOOK_S)
        finally:
            await door.close()
            await site.close()
            self._running = None


def _address_of(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port < 1 << 16:
        raise ValueError(f"the port must be from 0 to 65535, not {port}")
    try:
        name = host.removeprefix("[").removesuffix("]") or None
        found = socket.getaddrinfo(name, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
    except (socket.gaierror, UnicodeError) as error:
        raise ValueError(f"the host {host!r} cannot be resolved: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address


def _listen(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        code = error.errno or errno.EIO
        raise OSError(code, os.strerror(code), f"{address[0]}:{address[1]}") from None
    spare_pacing(listener, address[0])
    listener.setblocking(False)
    return listener
