"""How a context starts, is entered, closes, and starts again in a forked child.

## Ctrl-C and other signals

Ctrl-C in a blocking call cancels its request, and is raised once the buffer is free. Under
`gpuio.run` it cancels the main task. A second Ctrl-C waits no longer for a target that hangs: what
had been asked to stop then ends with `StalledError`.

During a blocking call, a Python handler of SIGTERM, SIGALRM, SIGHUP, SIGUSR1 or SIGUSR2 runs only
while the call waits, or at its end. It may use the context, and what it raises is treated as Ctrl-C
is. Under `gpuio.run`, such a handler may call `sys.exit` if it was set before the run.

## The end of the program

A blocking context finishes its requests when the program, or a `multiprocessing` worker, ends. It
is still open in the `atexit` handlers that were registered after `import gpuio`, and closed in the
others. An async context that was never closed cancels its requests at exit, and waits for that.

## Captured saves {#captured-saves}

Once `Context.save` has captured its tensors, gpuio finishes the save, because a program that fails
needs its last checkpoint most.

- The save is waited for when an exception leaves the context, when `asyncio.run` or the program
  ends, and at the first Ctrl-C.
- It is also waited for when a task that awaits it is cancelled, as by `asyncio.timeout` or a
  `TaskGroup`. The task gets its `CancelledError` afterwards.
- If its target makes no progress for `stall_timeout` during such a wait, the save ends with
  `StalledError`.
- It stops only on its own `cancel()`, its own `timeout` or `deadline`, or a second Ctrl-C. Python
  3.11's `asyncio.wait_for` calls that `cancel()`.

## Forks

In a forked child, such as a DataLoader's worker, an inherited context starts afresh at its first
call. The parent's requests and handles stay the parent's, and waiting for one raises
`RuntimeError`. If the parent had initialised CUDA, a GPU buffer raises `UnavailableError`. If it
had loaded KvikIO, the child uses the native engine. Such a child must end with `os._exit`, as
those of `multiprocessing` do, because KvikIO's exit handlers fail there.

A fork waits up to 10 s while gpuio is importing something on another thread, such as KvikIO at its
first use. What a signal's handler raises in that wait is raised in the parent just after the fork,
and a second such signal cuts the wait short. A child that is forked during an import cannot import
that module, and a library that is imported meanwhile sees only the second half of the fork.
"""

import dataclasses
import sys
import threading
from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Literal, Self, cast

from gpuio._api import at_exit, environment
from gpuio._base.errors import ClosedError
from gpuio._base.options import Options, resolve_options
from gpuio._base.store_settings import StoreSettings
from gpuio._core.dispatcher import Dispatcher
from gpuio._core.shutdown import Shutdown
from gpuio._runtime import fd_prealloc, fork
from gpuio._runtime.signals import DeferSignals

if TYPE_CHECKING:
    from gpuio._api.blocking import BlockingContext
else:
    BlockingContext = Self  # At run time, `with` returns the context itself.


class BaseContext:
    """Owns a context's dispatcher. Its only subclass, `Context`, adds the calls.

    A context is of neither kind at first. It becomes blocking by `blocking=True` or by `with`, and
    async by its first request on an event loop. After that, its kind never changes.
    """

    def __init__(
        self,
        *,
        blocking: bool = False,
        engine: Literal["auto", "kvikio", "native"] | None = None,
        device: str | None = None,
        staging_bytes: int | str | None = None,
        cache_bytes: int | str | None = None,
        capture_bytes: int | str | None = None,
        threads: int | None = None,
        stall_timeout: float | None = None,
        token: str | None = None,
        trusted_network: bool | None = None,
        stores: Mapping[str, StoreSettings] | None = None,
    ) -> None:
        """Making a context does not initialise CUDA.

        An option that is left out is taken from the variable `GPUIO_<NAME>`, or else has its
        default. So `GPUIO_STAGING_BYTES=64MiB` sets `staging_bytes`. A size is a count of bytes, or
        text such as "256MiB".

        Args:
            blocking: Whether its calls block even without a `with`. End it with `close`.
            engine: What moves the bytes of local files. "auto", the default, chooses KvikIO where
                GPUDirect Storage works, and elsewhere gpuio's "native" engine. "kvikio" always
                uses KvikIO, and needs the NVIDIA driver even for host buffers. See `Route`.
            device: Where the arrays that gpuio allocates are: "cuda:N", "rocm:N" or "cpu". The
                default is the current GPU, or else the host.
            staging_bytes: The most pinned staging memory for each GPU. It grows as needed. The
                default is 128 MiB, and the least is 256 KiB.
            cache_bytes: The size of the arrays' cache on each device. The default is 1 GiB.
            capture_bytes: The most host memory for the copies that `save` makes. The default is a
                quarter of what the process may use.
            threads: The number of workers for each mount, beside one that is kept for small
                requests. The default is two fewer than the usable cores, but from 4 to 24. If it
                is set, it also limits the threads that decode the chunks of zarr and HDF5, which
                otherwise use every core, up to 32.
            stall_timeout: How many seconds a target may take to stop a request, before that raises
                `StalledError`. The default is 30.
            token: The secret for `rdma://` servers and for `serve`. "" means none, even if
                `GPUIO_TOKEN` is set.
            trusted_network: Whether data may go in the clear, by plain TCP, UCX or libfabric, to
                the `rdma://` servers that say so too. By default it is encrypted off loopback.
                On loopback, this lets GPU arrays go by UCX, whose ports every user can reach.
            stores: `S3Settings`, `GoogleSettings` or `AzureSettings`, by a key such as "s3://" for
                a scheme or "s3://name" for one bucket. The default is each vendor's usual chain.
                `GPUIO_STORES` holds the same as JSON.

        Raises:
            ValueError: An option, or its variable, has a bad value.
        """
        options = resolve_options(
            engine=engine,
            device=device,
            staging_bytes=staging_bytes,
            cache_bytes=cache_bytes,
            capture_bytes=capture_bytes,
            threads=threads,
            stall_timeout=stall_timeout,
            token=token,
            trusted_network=trusted_network,
            stores=stores,
        )
        # This must run before the dispatcher's own reset, which marks the dispatcher as closing.
        fork.after_fork(self._after_fork)
        self._start(options, blocking)

    @property
    def blocking(self) -> bool:
        """Whether the context's calls wait, and return their results in place of requests."""
        return self._dispatcher.is_blocking

    def close(self) -> None:
        """Close a blocking context, as the end of its `with` block would.

        This waits for its requests, and closes the handles and arrays that are still open. Ctrl-C
        cancels those requests, except for captured saves. A second close does nothing.

        Raises:
            TypeError: The context is async.
            Exception: The first failure of a request that nobody has retrieved.
        """
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        """Close an async context, as the end of its `async with` block would.

        This waits for its requests, and closes the handles and arrays that are still open. If it
        is cancelled, it cancels those requests, except for captured saves, and still waits for
        them. A second close does nothing.

        Raises:
            TypeError: The context is blocking.
            Exception: The first failure of a request that nobody has retrieved.
        """
        await self.__aexit__(None, None, None)

    def __enter__(self) -> "BlockingContext":
        self._check_open()
        if not self._dispatcher.is_blocking:
            self._refuse_if_async()
            self._become_blocking(self._dispatcher, self._shutdown)
        return cast("BlockingContext", self)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._dispatcher.is_blocking:
            self._refuse_if_async()
        self._shutdown.close_blocking(cancel=kind is not None)
        if kind is None:
            self._raise_unretrieved()

    async def __aenter__(self) -> Self:
        self._check_open()
        self._refuse_if_blocking()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._refuse_if_blocking()
        if closing := self._shutdown.begin(cancel=kind is not None):
            await closing
        if kind is None:
            self._raise_unretrieved()

    def _start(self, options: Options, blocking: bool) -> None:
        fd_prealloc.grow()
        at_exit.register_worker_exit()
        dispatcher = Dispatcher(options, environment.default)
        shutdown = Shutdown(dispatcher)
        shutdown.close_when_dropped(self)
        if blocking:
            self._become_blocking(dispatcher, shutdown)
        # These are set last, because in a forked child another thread may use them at once.
        self._dispatcher, self._shutdown = dispatcher, shutdown

    def _become_blocking(self, dispatcher: Dispatcher, shutdown: Shutdown) -> None:
        dispatcher.become_blocking()
        shutdown.cancel_exit_hook = at_exit.close_at_exit(shutdown.close_blocking)

    def _after_fork(self) -> None:
        """Forget the parent's dispatcher. `__getattr__` makes a new one when it is first needed."""
        self._restart_lock = threading.Lock()
        if "_dispatcher" in vars(self) and not self._dispatcher.is_closing:
            options = self._dispatcher.options
            if "kvikio" in sys.modules:  # KvikIO's threads are not in this process.
                options = dataclasses.replace(options, engine="native")
            self._restart_args = options, self._dispatcher.is_blocking
            del self._dispatcher, self._shutdown

    if not TYPE_CHECKING:  # A type checker would otherwise accept every misspelled method.

        def __getattr__(self, name):
            if name in ("_dispatcher", "_shutdown") and "_restart_args" in vars(self):
                with DeferSignals(), self._restart_lock:
                    if name not in vars(self):
                        self._start(*self._restart_args)
            return object.__getattribute__(self, name)

    def _check_open(self) -> None:
        if self._dispatcher.is_closing:
            raise ClosedError("the context is closed")

    def _refuse_if_async(self) -> None:
        if self._dispatcher.loop:
            raise TypeError("this context is async: use `async with` or `await ctx.aclose()`")

    def _refuse_if_blocking(self) -> None:
        if self._dispatcher.is_blocking:
            raise TypeError("this context is blocking: use `with` or `ctx.close()`")

    def _raise_unretrieved(self) -> None:
        self._dispatcher.unretrieved_saves.move_to(self._dispatcher.unretrieved)
        if failure := self._dispatcher.unretrieved.take():
            try:
                raise failure
            finally:
                del failure  # Its traceback would be in a cycle with the caller's buffers.


def core_of(context: "BaseContext | BlockingContext") -> Dispatcher:
    """Return a context's core, for the server and the tools. In a forked child it is a new one."""
    return cast(BaseContext, context)._dispatcher
