"""The context: where every request is made."""

import dataclasses
import sys
import threading
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import numpy as np

from gpuio import checkpoints
from gpuio._api import allocation, at_exit, environment
from gpuio._api.context_ref import ContextReference
from gpuio._api.handle import MODES, Handle
from gpuio._base.errors import ARGUMENT_ERRORS, ClosedError, with_source_name
from gpuio._base.options import Options, resolve_options
from gpuio._base.source import Source, SourceLike
from gpuio._core import (
    OpenFile,
    Operation,
    Outcome,
    PipelineOptions,
    RequestOptions,
    TransferOptions,
    fast_path,
    io_ops,
)
from gpuio._core.dispatcher import Dispatcher
from gpuio._core.observe.progress import Progress
from gpuio._core.observe.trace import Trace
from gpuio._core.shutdown import Shutdown
from gpuio._runtime import fd_prealloc, fork, lazy_import
from gpuio._runtime.finalizers import on_drop
from gpuio._runtime.signals import DeferSignals, defers_signals
from gpuio.device import _arrays
from gpuio.device._placement import Placement
from gpuio.transports import Mode, Transport, iovec

if TYPE_CHECKING:
    from gpuio.arrays import Array
    from gpuio.pipelines import Stream

Framework = Literal["cupy", "numpy", "torch"]


class Context:
    """Schedules IO between sources and buffers.

    Entered with `async with`, its methods return a `Request` that is already queued. Entered with
    `with`, or made with `blocking=True`, they block, and may be called from any thread.

    An option that is left out is taken from `GPUIO_<NAME>`, or else has its default.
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
    ) -> None:
        options = resolve_options(
            engine=engine,
            device=device,
            staging_bytes=staging_bytes,
            cache_bytes=cache_bytes,
            capture_bytes=capture_bytes,
            threads=threads,
            stall_timeout=stall_timeout,
            token=token,
        )
        # This comes before the dispatcher's own reset, which marks the dispatcher as closed.
        fork.after_fork(self._after_fork)
        self._start(options, blocking)

    def read(
        self,
        source: SourceLike,
        buffer: Any,
        offset: int = 0,
        *,
        partial: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """Fill the buffer from an offset, and give the count of bytes.

        If the source ends first, raise ShortReadError, or with `partial` give the shorter count.
        """
        if self._dispatcher.is_blocking:
            plan = (iovec.plan_contiguous, False, buffer, offset)
            return self._transfer(source, Mode.READ, plan, options, partial=partial)
        parsed, transport = self._dispatcher.resolve(source)
        op = Operation(self._dispatcher, "read", parsed.text, **options)
        op.plan(iovec.plan_contiguous, False, buffer, offset)
        if fast_path.is_eligible(self._dispatcher, op) and (
            request := fast_path.read_by_name(
                self._dispatcher,
                op,
                transport,
                parsed,
                lambda op, file: io_ops.transfer(op, transport, file, parsed, partial, False),
            )
        ):
            return request
        return self._launch(op, transport, parsed, Mode.READ, partial, False)

    def write(
        self,
        source: SourceLike,
        buffer: Any,
        offset: int | None = None,
        *,
        durable: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """Replace the source with the buffer, atomically; or, given an offset, patch it in place.

        With `durable`, the bytes and a new name would survive a power cut once this is done.
        """
        mode = Mode.REPLACE if offset is None else Mode.PATCH
        plan = (iovec.plan_contiguous, True, buffer, 0 if offset is None else offset)
        return self._transfer(source, mode, plan, options, durable=durable)

    def read_many(
        self,
        source: SourceLike,
        buffers: Any,
        offsets: Any,
        *,
        rows: Any = None,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """Read many pieces in one request.

        - A list of buffers: `offsets[i]` fills `buffers[i]`.
        - One array: `offsets[i]` fills its row `rows[i]`, which by default is row `i`.
        - A list of arrays, and offsets in two dimensions: `offsets[k, i]` fills
          `buffers[k][rows[i]]`.
        """
        plan = (iovec.plan_vectored, False, buffers, (offsets, rows))
        return self._transfer(source, Mode.READ, plan, options)

    def write_many(
        self,
        source: SourceLike,
        buffers: Any,
        offsets: Any,
        *,
        rows: Any = None,
        durable: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """Patch many pieces in one request, laid out as for `read_many`."""
        plan = (iovec.plan_vectored, True, buffers, (offsets, rows))
        return self._transfer(source, Mode.PATCH, plan, options, durable=durable)

    @defers_signals
    def open(
        self,
        source: SourceLike,
        mode: Literal["r", "r+", "w"] = "r",
        *,
        durable: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Handle:
        """Open a source to read ("r"), to read and patch ("r+"), or to build its replacement ("w").

        With `durable`, what was written would survive a power cut once the handle is left.
        """
        parsed, transport = self._dispatcher.resolve(source)
        if mode not in MODES:
            raise ValueError(f"{parsed.text}: unknown mode {mode!r}: use {', '.join(MODES)}")
        file = OpenFile(self._dispatcher, transport, parsed, MODES[mode], durable)
        return Handle(self, file, options)

    def stat(self, source: SourceLike, **options: Unpack[RequestOptions]) -> Outcome:
        """The source's `size`, `mtime_ns` and `is_dir`."""
        return self._metadata_op("stat", options, source)

    def list(self, folder: SourceLike, **options: Unpack[RequestOptions]) -> Outcome:
        """The names in a folder, sorted."""
        return self._metadata_op("list", options, folder)

    def rename(
        self, source: SourceLike, target: SourceLike, **options: Unpack[RequestOptions]
    ) -> Outcome:
        """Give the source another name within its transport, atomically, in place of any holder."""
        return self._metadata_op("rename", options, source, target)

    def remove(self, source: SourceLike, **options: Unpack[RequestOptions]) -> Outcome:
        """Remove a file."""
        return self._metadata_op("remove", options, source)

    @defers_signals
    def empty(
        self,
        shape: Any,
        dtype: Any = np.uint8,
        *,
        device: object = None,
        framework: Framework | None = None,
    ) -> Any:
        """An array that is aligned for direct IO, on "cuda:N", "rocm:N", "cpu" or "pinned".

        Its memory is used again only when no array refers to it, and its stream has passed.
        """
        self._check_open()
        return allocation.empty(self._dispatcher, _arrays.spec_of(shape, dtype, framework), device)

    @defers_signals
    def map(
        self,
        source: SourceLike,
        shape: Any = None,
        dtype: Any = np.uint8,
        *,
        create: bool = False,
        framework: Framework | None = None,
        **options: Unpack[RequestOptions],
    ) -> Outcome:
        """A view of a region, by default all of it, which stays valid as long as it is referenced.

        With `create`, a region that is missing is made, of just that size and full of zeros.
        """
        parsed, transport = self._dispatcher.resolve(source)
        if create and shape is None:
            raise ValueError(f"{parsed.text}: to create a region, give its shape")
        form = _arrays.spec_of(shape, dtype, framework)
        op = Operation(self._dispatcher, "map", parsed.text, **options)
        return self._dispatcher.launch(op, allocation.map_steps, transport, parsed, form, create)

    @defers_signals
    def expose(self, source: SourceLike, array: Any) -> None:
        """Make an array a region of this process, until that is removed or the context closed."""
        self._check_open()
        allocation.expose(self._dispatcher, *self._dispatcher.resolve(source), array)

    @defers_signals
    def array(
        self,
        source: SourceLike,
        shape: Any = None,
        dtype: Any = None,
        offset: int | None = None,
        *,
        name: str | None = None,
        mode: Literal["r", "r+", "w+"] = "r",
        framework: Framework | Literal["jax"] | None = None,
        device: object = None,
        check_changes: bool = True,
        **options: Unpack[RequestOptions],
    ) -> "Array":
        """An array whose bytes are fetched as they are indexed. In an async context, await it.

        The source is raw bytes of a `shape` and `dtype` from `offset` on, a .npy file, or the
        tensor `name` of a safetensors file. "r+" allows writes, and "w+" makes it anew, of zeros.
        Every fetch checks whether another writer has changed it, unless `check_changes` is false.
        """
        array_class: type[Array] = lazy_import.module("gpuio.arrays").Array
        return array_class(
            ContextReference(self),
            source,
            shape,
            dtype,
            offset,
            name,
            mode,
            framework,
            device,
            options,
            check_changes,
        )

    @defers_signals
    def stream(
        self,
        sources: SourceLike | Iterable[SourceLike],
        *,
        chunk_bytes: int | str = 64 << 20,
        depth: int = 4,
        framework: Framework | Literal["jax"] | None = None,
        device: object = None,
        progress: Progress = None,
        **options: Unpack[PipelineOptions],
    ) -> "Stream":
        """The sources' bytes, in order, as `Chunk`s. Iterate with `async for`, or `for` if the
        context is blocking. `depth` chunks are read ahead."""
        self._check_open()
        home = self._home(framework, device)
        stream_class: type[Stream] = lazy_import.module("gpuio.pipelines").Stream
        return stream_class(
            ContextReference(self), sources, chunk_bytes, depth, home, progress, options
        )

    @defers_signals
    def load(
        self,
        source: SourceLike | Iterable[SourceLike],
        *,
        names: Iterable[str] | None = None,
        slices: Any = None,
        into: Any = None,
        strict: bool = True,
        cast: bool = False,
        framework: Framework | Literal["jax"] | None = None,
        device: object = None,
        progress: Progress = None,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """The array of a .npy file; or by name, those of a .npz or safetensors file, of a sharded
        index, of a model's folder, or of a list of files. Its request is a `Loading`.

        `slices` gives some names a key, so that only that part is read. `into` is filled in place,
        and must have the file's shapes, and its dtypes unless `cast`. If `strict`, it must also
        have the same names as the file, unless `names` chooses a part. Otherwise the request's
        `missing` and `unexpected` list the differences, and only a load that fills nothing raises.
        """
        parsed, transport = checkpoints.resolve(self._dispatcher, source)
        op = checkpoints.Load(self._dispatcher, "load", parsed.text, progress, options)
        try:
            order = checkpoints.LoadArgs.of(
                op,
                names=names,
                slices=slices,
                into=into,
                strict=strict,
                cast=cast,
                home=self._home(framework, device) if into is None else None,
                may_stay_on_host=device is None,
            )
        except ARGUMENT_ERRORS as error:
            raise with_source_name(parsed.text, error) from None
        return self._dispatcher.launch(op, checkpoints.load, transport, parsed, order)

    @defers_signals
    def inspect(
        self, source: SourceLike | Iterable[SourceLike], **options: Unpack[RequestOptions]
    ) -> Outcome:
        """The `Contents` of what `load` takes. Only headers are read."""
        parsed, transport = checkpoints.resolve(self._dispatcher, source)
        op = checkpoints.Inspection(self._dispatcher, "inspect", parsed.text, None, options)
        return self._dispatcher.launch(op, checkpoints.inspect, transport, parsed)

    @defers_signals
    def save(
        self,
        target: SourceLike,
        state: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        overwrite: bool = False,
        progress: Progress = None,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """Write one array as .npy, or named or nested ones as safetensors: durably, and whole or
        not at all. Its request is a `Saving`, and gives the file's size.

        The new checkpoint is built beside the old one. Where that is impossible, as on a raw drive,
        a target that holds a checkpoint is refused. `overwrite=True` writes over it there, which
        gives up the old checkpoint even if the save fails. Elsewhere it changes nothing.

        If an earlier save of this context has failed and nobody has seen that, this call raises
        that failure and begins nothing.
        """
        parsed, transport = self._dispatcher.resolve(target)
        op = checkpoints.Save(self._dispatcher, "save", parsed.text, progress, options)
        op.overwrite = overwrite
        op.raise_earlier_failure()
        try:
            image = checkpoints.CheckpointLayout.of(op, parsed, state, metadata)
        except ARGUMENT_ERRORS as error:
            raise with_source_name(parsed.text, error) from None
        for gpu in transport.backing_gpus(parsed):  # Kernels may still be using an exposed array.
            op.follow_gpu(gpu)
        return self._dispatcher.launch(op, checkpoints.save, parsed, image)

    def time(self) -> float:
        """The clock that `deadline` is given in."""
        return self._dispatcher.clock()

    def stats(self) -> dict[str, Any]:
        """A snapshot of what the context has done and holds, which converts to JSON."""
        dispatcher = self._dispatcher
        with DeferSignals(), dispatcher.lock:
            if dispatcher.cache_observer:
                dispatcher.cache_observer.update_stats()
            return {
                **dispatcher.stats.snapshot(list(dispatcher.live)),
                "stalled": sorted(filter(None, dispatcher.stalls.targets)),
                "memory": {
                    **dispatcher.gpus.usage(),
                    "cache_bytes": dispatcher.cache_observer.memory_bytes()
                    if dispatcher.cache_observer
                    else 0,
                },
            }

    def trace(self, *, limit: int = 100_000) -> Trace:
        """Record requests from now until the trace is left or stopped, up to the last `limit`."""
        trace = Trace(limit)
        trace._attach(self._dispatcher)
        return trace

    def close(self) -> None:
        """Leave a blocking context: wait for its requests, and raise a failure that nobody saw."""
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        """Leave an async context: wait for its requests, and raise a failure that nobody saw."""
        await self.__aexit__(None, None, None)

    def __enter__(self) -> Self:
        self._check_open()
        if not self._dispatcher.is_blocking:
            self._refuse_if_async()
            self._become_blocking(self._dispatcher, self._shutdown)
        return self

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

    @defers_signals
    def _transfer(
        self,
        given: SourceLike,
        mode: Mode,
        plan: tuple[Any, ...],
        options: TransferOptions,
        durable: bool = False,
        partial: bool = False,
    ) -> Outcome:
        source, transport = self._dispatcher.resolve(given)
        verb = "read" if mode is Mode.READ else "write"
        op = Operation(self._dispatcher, verb, source.text, **options)
        op.plan(*plan)
        if mode is Mode.REPLACE and transport.fixed_size:
            mode = Mode.PATCH
        return self._launch(op, transport, source, mode, partial, durable)

    def _launch(
        self,
        op: Operation,
        transport: Transport,
        source: Source,
        mode: Mode,
        partial: bool,
        durable: bool,
    ) -> Outcome:
        for gpu in transport.backing_gpus(source):
            op.follow_gpu(gpu)
        return self._dispatcher.launch(
            op, io_ops.transfer_by_name, transport, source, mode, partial, durable
        )

    def _home(self, framework: str | None, device: object) -> Placement:
        return Placement.choose(framework, device, self._dispatcher.options.device)

    @defers_signals
    def _metadata_op(self, verb: str, options: RequestOptions, *given: SourceLike) -> Outcome:
        sources, transports = zip(*map(self._dispatcher.resolve, given), strict=True)
        source, transport = sources[0], transports[0]
        if transports[-1] is not transport:
            raise ValueError(f"{source.text} and {sources[-1].text} are on different transports")
        op = Operation(self._dispatcher, verb, source.text, **options)
        ask = getattr(transport, verb)
        return self._dispatcher.launch(
            op, io_ops.metadata_op, transport, source, lambda target: ask(target, *sources)
        )

    def _start(self, options: Options, blocking: bool) -> None:
        fd_prealloc.grow()
        at_exit.register_worker_exit()
        dispatcher = Dispatcher(options, environment.default)
        shutdown = Shutdown(dispatcher)
        if blocking:
            self._become_blocking(dispatcher, shutdown)
        self._dispatcher, self._shutdown = dispatcher, shutdown

    def _become_blocking(self, dispatcher: Dispatcher, shutdown: Shutdown) -> None:
        dispatcher.become_blocking()
        shutdown.cancel_exit_hook = at_exit.close_at_the_end(shutdown.close_blocking)
        on_drop(self, shutdown.close_in_background)

    def _after_fork(self) -> None:
        """Forget the parent's dispatcher. `__getattr__` makes a new one when it is first needed."""
        self._restarting = threading.Lock()
        if "_dispatcher" in vars(self) and not self._dispatcher.is_closing:
            options = self._dispatcher.options
            if "kvikio" in sys.modules:  # KvikIO's threads are not in this process.
                options = dataclasses.replace(options, engine="native")
            self._restart = options, self._dispatcher.is_blocking
            fork.leak(self._shutdown)
            del self._dispatcher, self._shutdown

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("_dispatcher", "_shutdown") and "_restart" in vars(self):
                with DeferSignals(), self._restarting:
                    if name not in vars(self):
                        self._start(*self._restart)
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


def core_of(context: Any) -> Dispatcher:
    """Return a context's core, for the server and the tools. In a forked child it is a new one."""
    core: Dispatcher = context._dispatcher
    return core
