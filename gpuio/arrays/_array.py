"""What the application holds of an on-demand array."""

import asyncio
import functools
import io
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Unpack

import numpy as np

from gpuio._base.errors import ClosedError, FormatError
from gpuio._base.priority import Priority
from gpuio._base.source import SourceLike
from gpuio._core import Closable, ContextRef, Operation, Outcome, RequestOptions, TransferOptions
from gpuio._runtime.finalizers import on_drop
from gpuio._runtime.fork import after_fork
from gpuio._runtime.signals import DeferSignals
from gpuio.arrays import _convert, _fetch, _store
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._fetch import Rows
from gpuio.arrays._indexing import Selection, select
from gpuio.arrays._opening import OpenArgs, check_alike
from gpuio.arrays.kernels import KernelView, ViewArgs
from gpuio.device import HOST, Memory, _buffers
from gpuio.device._placement import Placement
from gpuio.device._streams import current_sync_points
from gpuio.device._vendors import AMD
from gpuio.formats import TensorLayout
from gpuio.transports import iovec

Call = Callable[[], Outcome]
"""A request that has been prepared on the caller's thread, whose streams it follows."""

_reopening = threading.RLock()  # a signal's handler may index an array while this is held


class Array(Closable):
    """What `gpuio.open` and `Context.array` give. It is indexed as a NumPy array is.

    A result is the caller's own: nothing changes it later. Its methods block or give a `Request`,
    as those of its context do.
    """

    def __init__(
        self,
        ctx: ContextRef,
        source: SourceLike,
        shape: Any,
        dtype: Any,
        offset: int | None,
        name: str | None,
        mode: str,
        framework: str | None,
        device: object,
        options: RequestOptions,
        check_changes: bool = True,
    ) -> None:
        wish = OpenArgs.of(shape, dtype, offset, name, mode, check_changes)
        parsed, transport = ctx.core.resolve(source)
        core = ctx.core
        self._ctx = ctx  # a context that is dropped closes itself
        self._home = Placement.choose(framework, device, core.options.device)
        new_file = wish.new_file(parsed) if wish.mode == "w+" else None
        self._own = backing = ArrayFile(core, transport, parsed, wish)
        self._cancel_finalizer = on_drop(self, functools.partial(_close_dropped, backing))
        op = Operation(core, "open", parsed.text, **options)
        op.blocks_caller, op.inflight = True, backing.operations
        self._opening = core.launch(op, backing.open, new_file)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's, whatever the framework, and in the host's byte order."""
        stored = self._tensor.dtype
        return stored.newbyteorder("=") if _fetch.swap_width(stored) else stored

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    @property
    def closed(self) -> bool:
        return self._own.operations.closed

    def fetch(
        self, key: Any, out: Any = None, *, cache: bool = True, **options: Unpack[TransferOptions]
    ) -> Outcome:
        """`data[key]`, in a new array or in `out`. Without `cache`, it is read straight there."""
        return self._fetching(key, out, options, cache)()

    def store(self, key: Any, value: Any, **options: Unpack[TransferOptions]) -> Outcome:
        """`data[key] = value`. Once it is done, the value may change, and every fetch sees it."""
        return self._storing(key, value, options)()

    def prefetch(self, start: int, count: int, **options: Unpack[RequestOptions]) -> Outcome:
        """Begin to bring some rows into the cache. It gives its `Request`, and never blocks."""
        start, count = operator.index(start), operator.index(count)
        op = self._operation("prefetch", {"priority": Priority.BACKGROUND, **options})
        if count < 0 or not -len(self) <= start <= len(self):
            raise IndexError(f"{op.source} has {len(self)} rows, and not {count} from {start} on")
        start += len(self) if start < 0 else 0
        op.blocks_caller, rows = False, range(len(self))[start : start + count]
        self._backing.version.follow_its_gpus(op)
        return op.core.launch(op, _fetch.prefetch, self._own, self._home.device, rows)

    def sync(self, **options: Unpack[RequestOptions]) -> Outcome:
        """Wait for the prefetches and stores so far, make those durable, and raise any failure
        that nobody saw."""
        op = self._operation("sync", options)
        return op.core.launch(op, self._own.sync)

    def kernel_view(
        self, *, cache_bytes: int | str | None = None, timeout: float | None = None
    ) -> KernelView:
        """Enter it, to have an argument for kernels that take a `gpuio::array`.

        It borrows `cache_bytes` of the context's cache, by default up to half of what is not lent.
        A kernel waits for a page for `timeout` seconds at most, by default `stall_timeout`.
        """
        terms = ViewArgs.of(self._open_backing(), self._home.device, cache_bytes, timeout)
        return KernelView(self, terms)

    def invalidate(self) -> None:
        """Forget what is cached, so that later fetches see even writes that set no timestamp."""
        backing = self._open_backing()
        # Not `core.call`, which would settle an event loop's futures on this thread.
        with DeferSignals(), backing.core.lock:
            backing.invalidate()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> NoReturn:
        """Or `data != 0` would be plain True, which as a key selects everything."""
        raise TypeError("an on-demand array cannot be compared: index it first, as in data[:] == 0")

    __contains__ = __eq__
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> Any:
        self._refuse_on_the_loop()
        return self._block_on(self._fetching(key, None, {}))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._refuse_on_the_loop()
        self._block_on(self._storing(key, value, {}))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Or NumPy would fetch it element by element."""
        if copy is False:
            raise ValueError("an on-demand array cannot be had without a copy")
        self._refuse_on_the_loop()
        whole = self._block_on(self._fetching(..., np.empty(self.shape, self.dtype), {}))
        return np.asarray(whole, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed:
            raise ClosedError(f"{self._own.source.text}: the array is closed")
        return _open_again, (self._ctx, self._arguments(), self._tensor)

    def __repr__(self) -> str:
        form = f" {self.shape} {self.dtype}" if self._own.tensor else ""
        return f"<gpuio.Array {self._own.source.text!r}{form}{' closed' * self.closed}>"

    @property
    def _tensor(self) -> TensorLayout:
        if not self._own.tensor:
            why = "not open yet: await it, or use `async with`"
            raise ClosedError(f"{self._own.source.text}: the array is {why}")
        return self._own.tensor

    @property
    def _backing(self) -> ArrayFile:
        """A forked child opens the file again."""
        if self._own.core.is_inherited and not self.closed:
            with _reopening:
                if self._own.core.is_inherited:
                    ctx = self._ctx if self._own.core.is_blocking else self._ctx.default()
                    self._twin = _open_again(ctx, self._arguments(), self._tensor)
                    self._own = self._twin._own
        return self._own

    def _open_backing(self) -> ArrayFile:
        backing = self._backing
        if self.closed or not self._tensor:
            raise ClosedError(f"{backing.source.text}: the array is closed")
        return backing

    def _arguments(self) -> dict[str, Any]:
        """With which another process finds the same array."""
        source, wish = self._own.source, self._own.wish.narrowed_to(self._tensor)
        is_uri = source.text.lower().startswith(f"{source.scheme}://")
        return {
            "source": source.text if is_uri else source.path,
            **wish._asdict(),
            "mode": "r" if wish.mode == "r" else "r+",
            "framework": self._home.framework,
            "device": self._home.device_name,
        }

    def _operation(self, verb: str, options: Any) -> Operation:
        backing = self._open_backing()
        return backing.new_operation(verb, **options)

    def _check(self, options: Any) -> Outcome:
        """For a pipeline: a request that looks for changes to the file, or None if it has none."""
        backing = self._open_backing()
        with backing.core.lock:
            if backing.is_current():
                return None
        op = self._operation("stat", options)
        return op.core.launch(op, backing.check)

    def _select(self, key: Any, after: object = None) -> Selection:
        to_numpy = functools.partial(_convert.to_numpy, after)
        return select(self._tensor, key, to_numpy)

    def _fetching(self, key: Any, out: Any, options: TransferOptions, cache: bool = True) -> Call:
        backing, home = self._open_backing(), self._home
        core, after = backing.core, options.get("after")
        blocks = core.is_blocking and options.get("wait", True)
        memory = None if out is None else _buffers.whole(out, True)
        is_left_alone = blocks or after is not None
        rows = self._as_rows(key, memory, is_left_alone) if cache else None
        wanted = rows or self._select(key, after)

        if out is None:
            result = home.empty(core.gpus.pool, wanted.shape, self.dtype)
        else:
            _convert.check_out(result := out, wanted.shape, self.dtype, home)
        if memory and memory[1] != (nbytes := math.prod(wanted.shape) * self.dtype.itemsize):
            raise ValueError(f"out has {memory[1]} bytes, but the result has {nbytes}")

        def finish() -> Any:
            return home.finish(result, self.dtype, wanted.is_scalar) if out is None else out

        if rows and blocks and not options and _fetch.rows_at_once(backing, rows, result):
            return finish

        op = self._operation("fetch", options)
        op.plan(iovec.plan_contiguous, False, result, 0)
        if after is None and rows:
            op.sync_points = list({*op.sync_points, *current_sync_points(rows.device, rows.stream)})
        elif after is not None and out is None and home.device != HOST:  # it was allocated there
            op.sync_points = list({*op.sync_points, *current_sync_points(home.device, None)})
        backing.version.follow_its_gpus(op)
        steps = (
            functools.partial(_fetch.fetch, is_ours=out is None) if cache else _fetch.fetch_directly
        )
        return functools.partial(core.launch, op, steps, backing, wanted, finish)

    def _as_rows(self, key: Any, out: Memory | None, is_left_alone: bool) -> Rows | None:
        """If the GPU can look the key up by itself, which takes a kernel."""
        at, size, device = out[:3] if out else (0, 0, self._home.device)
        tensor = self._tensor
        if not HOST < device < AMD or isinstance(key, slice | tuple | np.ndarray):
            return None
        if not tensor.shape or tensor.fortran_order or not tensor.nbytes:
            return None
        ids = _buffers.indices(key)
        if ids and not is_left_alone:
            ids = _buffers.indices(key := _convert.copy_of(key))
        if not ids:
            return None
        (address, nbytes, its_device, _, stream, _), shape, id_bytes = ids
        if its_device != device or not nbytes or (address < at + size and at < address + nbytes):
            return None
        on_the_host = functools.partial(self._select, key, "idle")
        shape += tensor.shape[1:]
        return Rows(address, id_bytes, nbytes // id_bytes, device, stream, shape, on_the_host)

    def _storing(self, key: Any, value: Any, options: TransferOptions) -> Call:
        op, backing = self._operation("store", options), self._own
        if backing.wish.mode == "r":
            raise io.UnsupportedOperation(f'{op.source} is read-only: open it with mode="r+"')
        wanted = self._select(key, op.after)
        buffer, layout = _convert.laid_out(op.after, value, wanted.shape, self._tensor.dtype)
        op.plan(iovec.plan_contiguous, True, buffer, 0)
        op.nbytes = wanted.nbytes
        backing.version.follow_its_gpus(op)
        return functools.partial(op.core.launch, op, _store.store, backing, wanted, layout)

    def _refuse_on_the_loop(self) -> None:
        core = self._backing.core
        loop = core.loop
        is_elsewhere = loop and loop.is_running() and loop is not asyncio._get_running_loop()
        if not is_elsewhere and not core.is_blocking and not self.closed:
            raise RuntimeError(
                f"{self._own.source.text}: indexing would block the context's event loop: "
                "use `await data.fetch(key)` and `await data.store(key, value)`"
            )

    def _block_on(self, call: Call) -> Any:
        core = self._own.core
        if core.is_blocking:
            return call()

        async def on_the_loop() -> Any:
            return await call()

        assert core.loop
        return asyncio.run_coroutine_threadsafe(on_the_loop(), core.loop).result()

    def _check_kind(self, blocking: bool) -> None:
        core = self._own.core
        if blocking != core.is_blocking and not core.is_inherited:
            how = "`async with` or `aclose`" if blocking else "`with` or `close`"
            raise TypeError(f"{self._own.source.text}: an array of this context takes {how}")

    def _close(self, abandon: bool) -> Outcome:
        backing = self._own
        if backing.core.is_inherited:
            backing.operations.closed = True
        try:
            return backing.close(abandon)
        finally:
            # The finalizer holds the backing, whose errors may hold this array by their tracebacks.
            if backing.closing:
                self._cancel_finalizer()


def _open_again(ctx: ContextRef, arguments: dict[str, Any], tensor: TensorLayout) -> Array:
    """In another process, by which time the name may hold an array of another kind."""
    with DeferSignals():
        array = Array(ctx, **arguments, options={})
    try:
        check_alike(array._own.source, tensor, array._tensor)
    except FormatError:
        array.close()
        raise
    return array


def _close_dropped(backing: ArrayFile) -> None:
    """A finaliser may run on any thread, even under one of our locks."""

    def close() -> None:
        if not backing.closing and not core.is_closing:
            backing.close_detached()

    core = backing.core
    loop = core.loop
    if loop and not loop.is_closed() and not core.is_closing and not backing.closing:
        loop.call_soon_threadsafe(core.call, close)


def _in_child() -> None:
    global _reopening
    _reopening = threading.RLock()


after_fork(_in_child)
