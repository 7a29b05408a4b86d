"""The inside of an `Array`: it turns the application's calls into operations.

This code runs on the caller's thread, because an operation follows that thread's GPU streams.
"""

import asyncio
import contextlib
import functools
import io
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gpuio._base.caching import cached_property
from gpuio._base.errors import ClosedError, FormatError
from gpuio._base.priority import Priority
from gpuio._base.source import Sources
from gpuio._base.store_settings import StoreSettings, settings_for
from gpuio._core import ContextRef, Core, Operation, Outcome, Request, io_ops
from gpuio._runtime.finalizers import on_drop
from gpuio._runtime.fork import after_fork
from gpuio._runtime.signals import DeferSignals
from gpuio.arrays import _convert, _fetch, _kinds, _store
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._fetch import GpuRows
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._indexing import ByteSelection, select
from gpuio.arrays._opening import OpenArgs, check_same_layout
from gpuio.arrays._storage import Generation, Storage
from gpuio.arrays._views import View
from gpuio.device import (
    AMD,
    HOST,
    Memory,
    Placement,
    current_sync_points,
    gpu_indices_of,
    memory_of,
)
from gpuio.formats import TensorLayout
from gpuio.transports import iovec

PreparedCall = Callable[[], Outcome]
"""Launches an operation that has been prepared. An async context's loop must be the caller."""

_NORMAL = Priority.NORMAL

# The lock is reentrant because a signal's handler may index an array while it is held.
_reopen_lock = threading.RLock()


class ArrayState:
    """The state that an array shares with its views and its kernel views.

    The storage is closed when the last of them is dropped. A request in flight does not count as a
    holder, but that close waits for it.
    """

    def __init__(
        self,
        ctx: ContextRef,
        source: Sources,
        args: OpenArgs,
        framework: str | None,
        device: object,
        options: Mapping[str, Any],
    ) -> None:
        core = ctx.core
        self._ctx = ctx  # A context that nothing refers to would close itself.
        self.file = file = _kinds.first_storage(core, source, args)
        """In a forked child this is the parent's, until `require_open` has replaced it."""
        self.source_text = file.source.text
        self.placement = Placement.choose(framework, device, core.options.device)
        self._cancel_finalizer = on_drop(self, functools.partial(_close_dropped, file))
        op = file.new_operation("open", **options)
        op.blocks_caller = True
        self.opening = core.launch(op, _open, file, weakref.ref(self))

    def replace_storage(self, storage: Storage) -> None:
        """Go on with another kind of storage, after the opening of the first has failed."""
        self._cancel_finalizer()
        self.file = storage
        self._cancel_finalizer = on_drop(self, functools.partial(_close_dropped, storage))

    @property
    def layout(self) -> TensorLayout:
        if not (layout := self.file.layout):
            raise self._not_open_yet()
        return layout

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the results."""
        stored = self.layout.dtype
        return stored.newbyteorder("=") if _fetch.swap_width(stored) else stored

    def describe(self, view: View | None = None) -> str:
        file = self.file
        form = f" {(view or file.layout).shape} {self.dtype}" if file.layout else ""
        return f"<gpuio.Array {file.source.text!r}{form}{' closed' * file.closed}>"

    def require_open(self) -> Storage:
        """Return the array's storage in this process, or raise ClosedError."""
        if self.file.core.is_inherited:
            self._reopen_after_fork()
        file = self.file
        if file.operations.closed:
            raise ClosedError(f"{file.source.text}: the array is closed")
        if not file.layout:
            raise self._not_open_yet()
        return file

    def require_file(self, what: str) -> ArrayFile:
        """Do as `require_open`, for something that only an array in one plain file has."""
        if not isinstance(file := self.require_open(), ArrayFile):
            raise ValueError(f"{self.source_text}: {what} needs an array in one plain file")
        return file

    def _not_open_yet(self) -> ClosedError:
        why = "the array is not open yet: await it, or use `async with`"
        return ClosedError(f"{self.source_text}: {why}")

    # Fetches and stores

    def prepare_fetch(
        self,
        view: View | None,
        key: Any,
        out: Any = None,
        cache: bool = True,
        priority: Priority | str = _NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> PreparedCall:
        file, placement, dtype = self.require_open(), self.placement, self.dtype
        core = file.core
        blocks = core.is_blocking and wait
        memory = None if out is None else memory_of(out, True)
        rows = None
        if cache and not view and isinstance(file, ArrayFile):
            rows = self._as_gpu_rows(key, memory, blocks or after is not None)
        to_numpy = functools.partial(_convert.to_numpy, after)
        wanted = rows or (
            view.select(key, to_numpy) if view else select(self.layout, key, to_numpy)
        )

        if out is None:
            result = placement.empty(core.gpus.pool, wanted.shape, dtype)
        else:
            _convert.check_out(result := out, wanted.shape, dtype, placement)
        if memory and memory[1] != (nbytes := math.prod(wanted.shape) * dtype.itemsize):
            raise ValueError(f"out has {memory[1]} bytes, but the result has {nbytes}")

        def finish() -> Any:
            return placement.finish(result, dtype, wanted.is_scalar) if out is None else out

        # An inline fetch has no operation, so it could honour none of the keywords.
        if (
            rows
            and blocks
            and isinstance(file, ArrayFile)
            and priority is _NORMAL
            and timeout is deadline is after is user_data is None
            and _fetch.try_fetch_rows_inline(file, rows, result)
        ):
            return finish

        op = Operation(
            core, "fetch", file.source.text, priority, timeout, deadline, user_data, wait, after
        )
        op.inflight = file.operations
        op.plan(iovec.plan_contiguous, False, result, 0)
        if after is None and rows:
            op.sync_points = list({*op.sync_points, *current_sync_points(rows.device, rows.stream)})
        elif after is not None and out is None and placement.device != HOST:
            # The result was allocated on the current stream, whatever `after` says.
            op.sync_points = list({*op.sync_points, *current_sync_points(placement.device, None)})
        file.follow_backing_gpus(op)
        return functools.partial(core.launch, op, _fill, file, wanted, cache, out is None, finish)

    def prepare_store(self, key: Any, value: Any, **options: Any) -> PreparedCall:
        file = self.require_open()
        op = file.new_operation("store", **options)
        if not isinstance(file, ArrayFile):
            raise io.UnsupportedOperation(f"{op.source} is read-only: it is not one plain file")
        if file.args.mode == "r":
            raise io.UnsupportedOperation(f'{op.source} is read-only: open it with mode="r+"')
        wanted = self._select(key, op.after)
        buffer, repeat = _convert.lay_out(op.after, value, wanted.shape, self.layout.dtype)
        op.plan(iovec.plan_contiguous, True, buffer, 0)
        op.nbytes = wanted.nbytes
        file.snapshot.follow_backing_gpus(op)
        return functools.partial(file.core.launch, op, _store.store, file, wanted, repeat)

    def prefetch(self, op: Operation, rows: range) -> Outcome:
        self.file.follow_backing_gpus(op)
        return op.core.launch(op, self.file.prefetch, self.placement.device, rows)

    def invalidate(self) -> None:
        file = self.require_open()
        # `core.call` would deliver an event loop's requests on this thread.
        with DeferSignals(), file.core.lock:
            file.invalidate()

    def _select(self, key: Any, after: object) -> ByteSelection:
        return select(self.layout, key, functools.partial(_convert.to_numpy, after))

    def _as_gpu_rows(self, key: Any, out: Memory | None, is_key_stable: bool) -> GpuRows | None:
        """Return the key as `GpuRows` if one of our kernels can look it up, or else None.

        The key is copied unless the caller leaves it alone until the fetch is done.
        """
        out_address, out_bytes, device = out[:3] if out else (0, 0, self.placement.device)
        layout = self.layout
        if not HOST < device < AMD or isinstance(key, slice | tuple | np.ndarray):
            return None
        if not layout.shape or layout.fortran_order or not layout.nbytes:
            return None
        ids = gpu_indices_of(key)
        if ids and not is_key_stable:
            ids = gpu_indices_of(key := _convert.copy_of(key))
        if not ids:
            return None
        (address, nbytes, ids_device, _, stream, _), shape, id_bytes = ids
        overlaps_out = address < out_address + out_bytes and out_address < address + nbytes
        if ids_device != device or not nbytes or overlaps_out:
            return None
        select_on_host = functools.partial(self._select, key, "idle")
        shape += layout.shape[1:]
        return GpuRows(address, id_bytes, nbytes // id_bytes, device, stream, shape, select_on_host)

    # Indexing, which blocks in either kind of context

    def check_may_block(self) -> None:
        """Raise if the context is async, and no other thread is running its event loop."""
        if self.file.core.is_inherited:
            self._reopen_after_fork()
        core = self.file.core
        if core.is_blocking or self.file.closed:
            return
        loop = core.loop
        if not (loop and loop.is_running() and loop is not asyncio._get_running_loop()):
            raise RuntimeError(
                f"{self.source_text}: indexing would block the context's event loop: "
                "use `await data.fetch(key)` and `await data.store(key, value)`"
            )

    def block_on(self, call: PreparedCall) -> Any:
        core = self.file.core
        if core.is_blocking:
            return call()

        async def call_on_loop() -> Any:
            return await call()

        assert core.loop
        return asyncio.run_coroutine_threadsafe(call_on_loop(), core.loop).result()

    # For pipelines

    @property
    def core(self) -> Core:
        """The core of the array's context. This raises ClosedError unless the array is open."""
        return self.require_open().core

    @property
    def shard_count(self) -> int:
        starts = self.file.shard_starts
        return 1 if starts is None else len(starts) - 1

    @property
    def generation(self) -> Generation | None:
        """As `Storage.generation`."""
        return self.file.generation

    def check_for_changes(self, options: Mapping[str, Any]) -> Request[None] | None:
        """Bring `generation` up to date. Return a request for that, or None if it is up to date.

        `options` has the keywords of the request. They must not let it block.
        """
        file = self.require_open()
        with file.core.lock:
            if file.is_current():
                return None
        op = file.new_operation("stat", **options)
        request: Request[None] = file.core.launch(op, file.check_for_changes)
        return request

    def lock_free_check(self, generation: Generation | None) -> Callable[[], bool] | None:
        """Return a function that returns True only while the array has this generation.

        Any thread may call it. If it returns False, or there is none, use `check_for_changes`.
        """
        file = self.file
        with file.core.lock:
            check = file.lock_free_check()
            return check if check and generation and generation == file.generation else None

    # Opening it again, and closing it

    @property
    def store(self) -> StoreSettings | None:
        """The settings of its bucket. Without them, its name might lead to another store."""
        return settings_for(self.file.core.options.stores, self.file.source)

    @property
    def shard_starts(self) -> list[int] | None:
        starts = self.file.shard_starts
        return None if starts is None else starts.tolist()

    def expect_layout(self, expected: TensorLayout, shard_starts: list[int] | None) -> None:
        """Close an array that was just reopened, and raise, if its source holds another kind."""
        try:
            check_same_layout(self.file.source, expected, self.layout)
            if shard_starts != self.shard_starts:
                raise FormatError(f"{self.source_text}: the shards' lengths have changed")
        except FormatError:
            self.close(abandon=False)
            raise

    @contextlib.contextmanager
    def reopen_on_new_context(self, snapshot: FileSnapshot) -> Iterator[ArrayFile]:
        """Open a snapshot's bytes, as a raw array, on a blocking context of their own."""
        (source, args), options = self.file.how_to_reopen(), self.file.core.options
        layout = snapshot.layout
        raw = OpenArgs((layout.nbytes,), None, layout.offset, None, args.mode, check_changes=False)
        with self._ctx.new_blocking(
            device="cpu",
            threads=options.threads,
            stall_timeout=options.stall_timeout,
            token=options.token,
            trusted_network=options.trusted_network,
            stores=options.stores,
        ) as ctx:
            copy, abandon = ArrayState(ctx, source, raw, None, None, {}), True
            try:
                file = copy.require_file("a kernel view")
                if file.snapshot.file.identity() != snapshot.file.identity():
                    why = "has been replaced: call invalidate(), and enter again"
                    raise FormatError(f"{self.source_text} {why}")
                yield file
                abandon = False
            finally:
                copy.close(abandon)

    def _reopen_after_fork(self) -> None:
        with _reopen_lock:
            inherited, placement = self.file, self.placement
            if not inherited.core.is_inherited or inherited.closed:
                return
            ctx = self._ctx if inherited.core.is_blocking else self._ctx.default(self.store)
            source, args = inherited.how_to_reopen()
            with DeferSignals():
                copy = ArrayState(ctx, source, args, placement.framework, placement.device_name, {})
            copy.expect_layout(self.layout, self.shard_starts)
            # The copy is kept because its finalizer closes the new file.
            self._reopened, self.file = copy, copy.file

    def close(self, abandon: bool) -> Outcome:
        file = self.file
        if file.core.is_inherited:
            file.operations.closed, file.read_cached = True, None
        try:
            return file.close(abandon)
        finally:
            # The finalizer holds the file, whose errors may hold this object by their tracebacks.
            if file.closing:
                self._cancel_finalizer()


async def _open(op: Operation, storage: Storage, state_ref: weakref.ref[ArrayState]) -> None:
    """Open the storage, or one of another kind if the source turns out to need that."""
    try:
        return await storage.open(op)
    except Exception as error:
        if storage.closed or op.stop_reason or not (other := _kinds.next_storage(storage, error)):
            raise
    if not (state := state_ref()):
        return None
    state.replace_storage(other)
    del state  # Dropping the array must close it.
    other.operations.add(op)  # A close waits for the opening.
    try:
        await other.open(op)
    finally:
        other.operations.discard(op)


async def _fill(
    op: Operation,
    storage: Storage,
    wanted: ByteSelection | GpuRows,
    use_cache: bool,
    owns_result: bool,
    finish: Callable[[], Any],
) -> Any:
    """Fill a fetch's result, and return `finish()`."""
    if op.transfers:
        planned = storage.begin_fetch(op, wanted, use_cache)
        await io_ops.follow_streams(op)
        await storage.fetch(op, planned, use_cache, owns_result)
    return finish()


def _close_dropped(file: Storage) -> None:
    """Have the loop close the file. A finalizer may run on any thread, even under our locks."""

    def close() -> None:
        if not file.closing and not core.is_closing:
            file.close_detached()

    core = file.core
    loop = core.loop
    if loop and not loop.is_closed() and not core.is_closing and not file.closing:
        loop.call_soon_threadsafe(core.call, close)


def _reset_after_fork() -> None:
    global _reopen_lock
    _reopen_lock = threading.RLock()


after_fork(_reset_after_fork)
