"""`gpuio.serve`, and the `Server` that it returns.

The application's event loop may be what imports this file. So it imports little, and a thread
imports the rest of the server when one is first entered.
"""

import asyncio
import os
import socket
import time
from collections.abc import Generator, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, cast

from gpuio._api import core_of
from gpuio._api.context import Context
from gpuio._base.errors import ClosedError
from gpuio._base.options import as_token
from gpuio._runtime.background_import import BackgroundImport
from gpuio._runtime.reserved_thread import ReservedThread
from gpuio.server._exports import Exports, StrPath
from gpuio.transports.remote import SHARED_MODULES
from gpuio.transports.remote.addresses import is_loopback
from gpuio.transports.remote.security import HOW_TO_MAKE_A_TOKEN, SHORT_TOKEN, Security

if TYPE_CHECKING:
    from gpuio._api.blocking import BlockingContext
    from gpuio.server._acceptor import Acceptor
    from gpuio.transports.remote.loops import LoopThread
else:
    BlockingContext = Context  # The two differ only for a type checker.

SERVER_IMPORT = BackgroundImport(
    *SHARED_MODULES,
    *(
        f"gpuio.server.{name}"
        for name in (
            *("_buffers", "_requests", "_rewriting", "_client_handle", "_socket_io", "_state"),
            *("_fabric_handler", "_client", "_tcp_handler", "_acceptor"),
        )
    ),
)

DRAIN_QUIET_S = 1.0
"""A draining server takes a client that has been quiet for this long to have no transfer left."""
DRAIN_POLL_S = 0.01


def serve(
    ctx: Context | BlockingContext,
    root: StrPath | None = None,
    *,
    regions: Iterable[str] = (),
    host: str = "127.0.0.1",
    port: int = 0,
    writable: bool = False,
    token: str | None = None,
    trusted_network: bool = False,
    follow_symlinks: bool = False,
    ucx: bool = True,
    libfabric: bool = True,
    max_connections: int | None = None,
    drain_timeout: float = 30.0,
) -> "Server":
    """Export a folder and named regions to clients, which use them by `rdma://` URIs.

    Nothing listens until the result is entered: by `async with` or `await` if the context is async,
    and by `with` if it is blocking. Off loopback, connections are [encrypted][encryption].
    The command `gpuio serve` has a flag for each argument.

    Args:
        ctx: The context that does the IO, with each client request's priority and deadline.
        root: The folder to export. A client's paths start there, and cannot lead out of it.
        regions: The names of the `mem://` regions to export, which may be exposed arrays. They
            need not exist yet.
        host: The address to listen on. Any but a loopback address needs a token of at least
            32 characters.
        port: The port to listen on. With 0, the server takes a free one.
        writable: Whether clients may write, rename and remove. If not, they get `EROFS`.
        token: The secret that clients must have. The default is the context's, and so
            `GPUIO_TOKEN`. Without one, the server serves only its own user.
        trusted_network: Whether data may cross the network in the clear, by plain TCP, UCX or
            libfabric, for the clients that say so too. The context's option does not count here.
        follow_symlinks: Whether symlinks may lead out of `root`, as those of a Hugging Face
            snapshot do.
        ucx: Whether clients that ask for UCX may use it, if it is installed. Its ports
            authenticate nobody: see [what a client can reach][reach].
        libfabric: Whether clients may use libfabric, if gpuio was built with it.
        max_connections: The limit on the connections of all clients together. The default is
            4,096, or half of the limit on open files if that is less.
        drain_timeout: How many seconds a closing server waits for the transfers in flight.

    Returns:
        A `Server` that is not listening yet.

    Raises:
        ValueError: There is nothing to serve, `host` needs a token or cannot be resolved, or
            another argument is not valid.
        TypeError: `regions` is a string, and not a list of names; or `trusted_network` is no bool.
        OSError: `root` is missing, or is not a folder.

    Example:
        ```python
        async with gpuio.serve(ctx, ".") as server, gpuio.Context() as client:
            await client.read(f"{server.url}/data.bin", first := bytearray(3))
        assert list(first) == [0, 1, 2]
        ```
    """
    core = core_of(ctx)
    exports = Exports(core, root, regions, writable, follow_symlinks)
    token = as_token(token) if token else core.options.token
    if max_connections is not None and max_connections < 2:
        raise ValueError(f"max_connections must be at least 2, not {max_connections}")
    if not drain_timeout >= 0:
        raise ValueError(f"drain_timeout must be a number of seconds, not {drain_timeout!r}")
    address = _address_of(host, port)
    if not isinstance(trusted_network, bool):  # The text "false" would count as true.
        raise TypeError(f"trusted_network must be True or False, not {trusted_network!r}")
    security = Security(token, trusted_network)
    if not token and not is_loopback(address[1][0]):
        raise ValueError(
            f"serving on {host or 'every address'} needs a token: {HOW_TO_MAKE_A_TOKEN}, "
            "and give --token-file, or token=, or set GPUIO_TOKEN"
        )
    if security.has_short_token and not is_loopback(address[1][0]):
        raise ValueError(SHORT_TOKEN)
    # The server passes `wait=False` to every call, so both kinds of context return requests.
    return Server(
        cast(Context, ctx),
        exports,
        address,
        security,
        ucx,
        libfabric,
        max_connections,
        drain_timeout,
    )


class Server:
    """A server of files and regions. [`gpuio.serve`][gpuio.serve] makes one.

    Entering it starts to listen. That raises OSError if the address cannot be bound,
    UnavailableError if it is not loopback and OpenSSL is missing, and ClosedError if the server or
    its context is closed. It raises TypeError for `with` on an async context, or `async with` on a
    blocking one. An async server may also be awaited, and ended by `aclose`.

    Leaving its block *drains* it. It refuses new clients and new names. It ends once no request is
    under way, and for a second no client has waited or used an open handle. After `drain_timeout`,
    or at once if the block raises or is cancelled, the transfers that are left are cancelled. IO
    that hangs is then waited for until the context's `stall_timeout`.

    A blocking server runs on a thread of its own. An async one runs on the application's loop, so a
    loop that is blocked for four seconds looks like a stopped server. Its IO shows in the context's
    statistics and traces, as one request for each chunk of up to 16 MiB.

    Example:
        ```python
        server = await gpuio.serve(ctx, ".")
        assert "data.bin" in await ctx.list(server.url)
        await server.aclose()
        ```
    """

    def __init__(
        self,
        ctx: Context,
        exports: Exports,
        address: tuple[socket.AddressFamily, Any],
        security: Security,
        offers_ucx: bool,
        offers_libfabric: bool,
        connection_limit: int | None,
        drain_timeout_s: float,
    ) -> None:
        self._ctx, self._exports, self._address, self._security = ctx, exports, address, security
        self._offers_ucx, self._offers_libfabric = offers_ucx, offers_libfabric
        self._connection_limit = connection_limit
        self._drain_timeout_s = drain_timeout_s
        self._bound: tuple[str, int] | None = None
        self._acceptor: Acceptor | None = None
        """It exists while the server listens."""
        self._closing: asyncio.Task[None] | None = None
        self._closes = 0
        """By this count, a start that has waited for the import sees a close in the meantime."""
        self._drain_deadline = 0.0
        self._thread: LoopThread | None = None
        """In a blocking context, the server's loop runs on this thread."""
        self._pid = os.getpid()  # A forked child leaves the server to its parent.

    @property
    def port(self) -> int:
        """The port that the server listens on, or did until it was closed.

        Raises:
            RuntimeError: The server has not been entered.
        """
        if not self._bound:
            raise RuntimeError("the server is not listening yet: enter it first")
        return self._bound[1]

    @property
    def url(self) -> str:
        """The `rdma://host:port` to which a client adds a path or `/?region=name`.

        Raises:
            RuntimeError: The server has not been entered.
        """
        port, host = self.port, self._address[1][0]
        return f"rdma://[{host}]:{port}" if ":" in host else f"rdma://{host}:{port}"

    def close(self) -> None:
        """Drain and close the server, in a blocking context, as the end of its block would.

        Ctrl-C cuts the drain short. A second close does nothing.

        Raises:
            TypeError: The context is async.
        """
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        """Drain and close the server, in an async context, as the end of its block would.

        A cancel cuts the drain short: it cancels the transfers in flight, and waits for them to
        stop. A second close waits for the first.

        Raises:
            TypeError: The context is blocking.
        """
        await self.__aexit__(None, None, None)

    def __await__(self) -> Generator[Any, None, Self]:
        """Start to listen, for a server that `aclose` will close."""
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._check_kind(blocking=False)
        await self._start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._check_kind(blocking=False)
        if os.getpid() == self._pid:
            await self._stop(drain=kind is None)

    def __enter__(self) -> Self:
        self._check_kind(blocking=True)
        SERVER_IMPORT.then(None).result()
        from gpuio.transports.remote.loops import LoopThread

        self._thread = self._thread or LoopThread(ReservedThread("gpuio-server"))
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
        self._check_kind(blocking=True)
        if (thread := self._thread) and os.getpid() == self._pid:
            self._thread = None
            try:
                thread.run(self._stop(drain=kind is None)).result()
            finally:
                self._drain_deadline = 0
                thread.stop()
                thread.join()

    def __repr__(self) -> str:
        return f"<gpuio.Server {self.url if self._acceptor else 'not listening'}>"

    def _check_kind(self, blocking: bool) -> None:
        if blocking != core_of(self._ctx).is_blocking:
            how = "`async with` or `aclose`" if blocking else "`with` or `close`"
            raise TypeError(f"a server on this context takes {how}")

    async def _start(self) -> None:
        closes_before = self._closes
        if not SERVER_IMPORT.is_done:
            await asyncio.wrap_future(SERVER_IMPORT.then(None))
        from gpuio.server._acceptor import Acceptor, listen
        from gpuio.server._state import ServerState
        from gpuio.transports.remote import tls

        if not is_loopback(self._address[1][0]):
            await tls.ensure_loaded()
        if self._closing or self._closes != closes_before:
            raise ClosedError("the server is closed")
        if self._acceptor:
            return
        if core_of(self._ctx).is_closing:
            raise ClosedError("the context is closed")
        listener = listen(*self._address)
        self._bound = listener.getsockname()[:2]
        state = ServerState(self._ctx, self._exports, self._offers_ucx, self._offers_libfabric)
        self._acceptor = Acceptor(state, listener, self._security, self._connection_limit)

    async def _stop(self, drain: bool) -> None:
        self._closes += 1
        if not self._closing:
            if not self._acceptor:
                return
            self._drain_deadline = time.monotonic() + self._drain_timeout_s * drain
            self._closing = asyncio.create_task(self._drain_and_close(self._acceptor))
        try:
            await asyncio.shield(self._closing)
        except asyncio.CancelledError:
            self._drain_deadline = 0
            await asyncio.shield(self._closing)
            raise

    async def _drain_and_close(self, acceptor: "Acceptor") -> None:
        state = acceptor.state
        state.is_draining, activity = True, state.activity
        try:
            while (now := time.monotonic()) < self._drain_deadline and (
                activity.count
                or now < activity.last_pinged + DRAIN_QUIET_S
                or (state.handles and now < activity.last_ended + DRAIN_QUIET_S)
            ):
                await asyncio.sleep(DRAIN_POLL_S)
        finally:
            await acceptor.close()
            await state.close()
            self._acceptor = None


def _address_of(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """Resolve the address to listen on. IPv4 is preferred."""
    if not 0 <= port < 1 << 16:
        raise ValueError(f"the port must be from 0 to 65535, not {port}")
    try:
        name = host.removeprefix("[").removesuffix("]")
        # Given text, `getaddrinfo` would import the codec for names that are not ASCII.
        encoded = name.encode("ascii" if name.isascii() else "idna") or None
        found = socket.getaddrinfo(encoded, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
    except (socket.gaierror, UnicodeError) as error:
        raise ValueError(f"the host {host!r} cannot be resolved: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address
