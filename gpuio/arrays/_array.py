"""`Array`, as the application sees it. `_array_state` does the work."""

import functools
import io
import math
import operator
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from gpuio._base.caching import cached_property
from gpuio._base.errors import ClosedError
from gpuio._base.priority import Priority
from gpuio._base.source import Sources
from gpuio._core import Closable, ContextRef, Outcome, Request
from gpuio.arrays import kernels
from gpuio.arrays._array_state import ArrayState
from gpuio.arrays._inline_fetch import InlineFetcher
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import ChunkRows
from gpuio.arrays._views import View
from gpuio.formats import TensorLayout


class Array(Closable):
    """A file, a region or a remote object that is indexed as a NumPy array is.

    [`gpuio.open`][gpuio.open] and [`ctx.array`][gpuio.Context.array] return one. It reads only the
    bytes that a key selects, and keeps them in [the context's cache][array-cache], so the memory
    that it takes does not depend on the size of the file.

    In an async context, `fetch`, `store` and `sync` return a [`Request`][gpuio.Request], which is
    to be awaited. In a blocking context they return the result itself. `data[key]` and `data[key] =
    value` always block, so on an async context's own loop they raise `RuntimeError`.

    Keys and their errors are NumPy's, except that field names are not keys. Every result is a new
    array, which nothing changes later. To change a result changes nothing else, so write
    `data[3, 5] = 1`, and not `data[3][5] = 1`. The array itself cannot be compared: write
    `data[:] == 0`.

    Closing the array cancels its prefetches, waits for its other requests, and syncs it. It is also
    closed when its block or its context's is left, and when it is dropped.

    An array [follows changes to its file][array-changes], and can be given to
    [worker processes][array-workers].

    Example:
        ```python
        with gpuio.open("features.npy") as data:
            rows = data[[999, 12]]
        assert rows.shape == (2, 64)
        ```
    """

    _view: View | None = None
    _made_by: tuple[Callable[["Array"], "Array"], "Array"] | None = None
    """For a view, the call that made it, and the array that this was called on."""

    def __init__(
        self,
        ctx: ContextRef,
        source: Sources,
        shape: Any,
        dtype: Any,
        offset: int | None,
        name: str | None,
        mode: str,
        framework: str | None,
        device: object,
        options: Mapping[str, Any],
        check_changes: bool = True,
    ) -> None:
        """Do not call this. Use `gpuio.open` or `Context.array`."""
        args = OpenArgs.checked(shape, dtype, offset, name, mode, check_changes)
        self._state = ArrayState(ctx, source, args, framework, device, options)
        self._opening = self._state.opening

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return (self._view or self._state.layout).shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the results, whatever their framework.

        It is in the host's byte order, unless it is a record's.
        """
        return self._state.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all the elements in bytes, without the file's header."""
        return self.size * self.dtype.itemsize

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes that the file has for this array. Most formats have none."""
        return self._state.require_open().attrs

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of the chunks in which zarr or HDF5 stores it. Others and views have None."""
        return None if self._view else self._state.require_open().chunks

    @property
    def closed(self) -> bool:
        """Whether a close of the array has begun."""
        return self._state.file.closed

    def fetch(
        self,
        key: Any,
        out: Any = None,
        *,
        cache: bool = True,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[Any]:
        """Read `data[key]` into a new array, or into `out`.

        The fetch sees every change to the file that had ended before it began, and never mixes the
        bytes of two versions. If it is cancelled, it ends once nothing touches `out` any more, and
        `out` may hold a part of the result.

        A key on a GPU costs least if it is one array of int32 or int64 row numbers: cached rows
        then take one kernel. With any other key on a GPU, the call blocks until that stream's work
        is done, even on an event loop. The call also checks and copies a long key, which is much
        quicker for an array than for a list. In a file in Fortran order, columns are quick, and
        rows cost a cache line for each element.

        Args:
            key: A NumPy key: an integer, a slice, `...`, `None`, an array of integers, a mask, or a
                tuple of those. It may change once the call returns, unless it is on a GPU and
                `after` is given.
            out: A contiguous array of the result's shape and dtype, on any device, or a plain
                buffer of the result's size. By default a new array is made.
            cache: If false, the bytes are read straight into the result, and are not kept.
            priority: The class of the request: "urgent", "normal" or "background".
            timeout: The seconds from now after which the request fails.
            deadline: The time, on the clock of `Context.time`, at which the request fails.
            after: The GPU work that must be done before `key` and `out` are touched: a stream, an
                event, or "idle" for none. By default it is the work of the current stream.
            user_data: Any object, which the request and its trace record will hold.
            wait: In a blocking context, false returns the `Request` at once.

        Returns:
            `out`, or else a new array of this array's framework and device.

        Raises:
            IndexError: The key is invalid or out of bounds.
            ValueError: `out` does not fit the result, or the array is closed.
            FormatError: The file now holds another shape, dtype or order.
            ShortReadError: The file has been cut short before these bytes.
            DeadlineError: The timeout or the deadline has passed.
            StalledError: The target does not answer, and may still write to `out`.
            OSError: A read failed. It is ESTALE if another writer kept changing these bytes.

        Example:
            ```python
            async with ctx.array("features.npy") as data:
                rows = await data.fetch([7, 99], priority="urgent")
            ```
        """
        request: Request[Any] = self._state.prepare_fetch(
            self._view, key, out, cache, priority, timeout, deadline, after, user_data, wait
        )()
        return request

    def store(
        self,
        key: Any,
        value: Any,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Write `data[key] = value` through to the source.

        Once the request is done, the value may change, and every fetch sees what was stored. That
        is durable after `sync` or a close. A store that is cancelled ends once nothing reads the
        value any more. Like one that fails, it may have written a part.

        A store checks the file's name before and after it writes, which for a remote source takes
        four more round trips. If the file was replaced before the store, the store reaches the new
        file. If a local file was renamed, and nothing has its old name, the store still reaches it.

        Args:
            key: A NumPy key, as for `fetch`. Of an index that is repeated, the last value is kept.
            value: An array on any device, or anything that NumPy takes for one. It is converted and
                broadcast by NumPy's rules, and may always have leading axes of length 1. A large
                NumPy array is converted on a thread, so it is the request that raises what
                `np.errstate` asks for.
            priority: The class of the request: "urgent", "normal" or "background".
            timeout: The seconds from now after which the request fails.
            deadline: The time, on the clock of `Context.time`, at which the request fails.
            after: The GPU work that must be done before `key` and `value` are read: a stream, an
                event, or "idle" for none. By default it is the work of the current stream.
            user_data: Any object, which the request and its trace record will hold.
            wait: In a blocking context, false returns the `Request` at once.

        Returns:
            A request whose result is None.

        Raises:
            io.UnsupportedOperation: The array was opened with `mode="r"`, or is a view.
            IndexError: The key is invalid or out of bounds.
            ValueError: The value cannot be broadcast to the key's shape, or the array is closed.
            DeadlineError: The timeout or the deadline has passed.
            StalledError: The target does not answer, and may still read the value.
            OSError: A write failed. It is ESTALE if the file has been removed, was replaced during
                the store, or now holds another shape, dtype or order. In that last case it is a
                FormatError too, and nothing is written.

        Example:
            ```python
            async with ctx.array("features.npy", mode="r+") as data:
                await data.store(slice(10, 20), 1.0)
            ```
        """
        self._check_not_view()
        request: Request[None] = self._state.prepare_store(
            key,
            value,
            priority=priority,
            timeout=timeout,
            deadline=deadline,
            after=after,
            user_data=user_data,
            wait=wait,
        )()
        return request

    def prefetch(
        self,
        start: int,
        count: int,
        *,
        priority: Priority | str = Priority.BACKGROUND,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Begin to read some rows into the cache. This never blocks.

        If the rows do not all fit, the first of them are read. A fetch that needs them meanwhile
        shares the read, and promotes it. A cancel stops the reads, and the rows that have arrived
        stay cached. Closing the array cancels its prefetches.

        Args:
            start: The first row. A negative one counts from the end.
            count: The number of rows. Those beyond the end of the array are left out.
            priority: The class of the request: "urgent", "normal" or "background".
            timeout: The seconds from now after which the request fails.
            deadline: The time, on the clock of `Context.time`, at which the request fails.
            after: For a source in a GPU's memory, the work that must be done before it is read: a
                stream, an event, or "idle" for none. By default it is that of the current stream.
            user_data: Any object, which the request and its trace record will hold.
            wait: It is accepted as on every request, but has no effect.

        Returns:
            A request whose result is None, in a blocking context too. If it fails and nobody
            retrieves the failure, the next `sync` or close raises that.

        Raises:
            IndexError: `start` is out of bounds, or `count` is negative.
            ValueError: The array is closed.

        Example:
            ```python
            with gpuio.open("features.npy") as data:
                data.prefetch(500, 100)
                total = data[:100].sum() + data[500:600].sum()
            ```
        """
        start, count = operator.index(start), operator.index(count)
        op = self._state.require_open().new_operation(
            "prefetch",
            priority=priority,
            timeout=timeout,
            deadline=deadline,
            after=after,
            user_data=user_data,
            wait=False,
        )
        length = len(self)
        if count < 0 or not -length <= start <= length:
            raise IndexError(f"{op.source} has {length} rows, and not {count} from {start} on")
        start += length if start < 0 else 0
        rows = range(length)[start : start + count]
        if self._view:
            rows = self._view.stored_rows(rows, self._state.layout)
        request: Request[None] = self._state.prefetch(op, rows)
        return request

    def sync(
        self,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Wait for the earlier prefetches and stores, and make what was stored durable.

        A cancel does not stop those requests, and leaves it unknown whether they are durable.

        Once a sync has failed, every later sync and close of the array fails too, because the
        system may have dropped the values. Open the array again, and repeat the stores.

        Args:
            priority: The class of the request, to which those that it waits for are promoted.
            timeout: The seconds from now after which the request fails.
            deadline: The time, on the clock of `Context.time`, at which the request fails.
            user_data: Any object, which the request and its trace record will hold.
            wait: In a blocking context, false returns the `Request` at once.

        Returns:
            A request whose result is None.

        Raises:
            OSError: The sync failed, and so will every later sync and the close. Or an earlier
                request of this array failed, and nobody has retrieved its error, of whatever type.
            DeadlineError: The timeout or the deadline has passed.
            ValueError: The array is closed.
        """
        file = self._state.require_open()
        op = file.new_operation(
            "sync",
            priority=priority,
            timeout=timeout,
            deadline=deadline,
            user_data=user_data,
            wait=wait,
        )
        request: Request[None] = file.core.launch(op, file.sync)
        return request

    def kernel_view(
        self, *, cache_bytes: int | str | None = None, timeout: float | None = None
    ) -> "kernels.KernelView":
        """Return a view through which running kernels can index this array.

        Nothing happens until the view is entered. Within its block, pass it to any kernel that
        takes a `gpuio::array`. [Kernel views][kernel-views] says what entering and leaving do.

        Args:
            cache_bytes: The most that the view borrows of the context's cache, such as "256MiB".
                By default it is half of what no other view has. It takes no more than the array
                needs.
            timeout: The seconds that a kernel waits for one page, up to a day. By default it is
                the context's `stall_timeout`.

        Returns:
            A context manager: for `with` in a blocking context, and else for `async with`.

        Raises:
            UnavailableError: The array's device is not an NVIDIA GPU.
            ValueError: The array is big-endian, in Fortran order, closed, or not the whole of one
                plain file. Or an argument is bad. For the raw bytes of a file that is big-endian or
                in Fortran order, open it with an `offset`.

        Example:
            <!-- not run: it needs a GPU -->
            ```python
            with gpuio.open("features.npy") as data, data.kernel_view() as view:
                kernel(grid, block, (view, ids, out))
            ```
        """
        if self._view:
            raise ValueError(f"{self._state.source_text}: a kernel view needs the whole array")
        return kernels.KernelView(self._state, cache_bytes, timeout)

    def reshape(self, *shape: Any) -> "Array":
        """Return a view of the same elements in another shape, in C order. This reads nothing.

        A view is a read-only `Array`, which can be indexed, pickled, given to `batches` and viewed
        again. It shares this array's source and cache, so closing either closes both.

        Args:
            shape: The lengths of the axes, one by one or in a tuple. One of them may be -1.

        Raises:
            ValueError: The shape has another size, or NumPy would need a copy: for example, to
                flatten windows that overlap. Or the array is closed.

        Example:
            ```python
            with gpuio.open("data.bin", dtype="uint8") as pixels:
                assert pixels.reshape(-1, 32, 32).shape == (1024, 32, 32)
            ```
        """
        lengths = tuple(shape[0]) if len(shape) == 1 and np.iterable(shape[0]) else shape
        view = self._as_view(may_add_axis=True).reshaped(lengths)
        return self._derive(view, "reshape", view.shape)

    def rows(self, start: int | None, stop: int | None) -> "Array":
        """Return a view of `data[start:stop]`. This reads nothing: see `reshape`.

        Args:
            start: The first row, as in a slice. It may be negative or None.
            stop: The row after the last, as in a slice.

        Raises:
            ValueError: The array is closed.

        Example:
            ```python
            with gpuio.open("features.npy") as data:
                train, test = data.rows(0, -100), data.rows(-100, None)
                assert (len(train), len(test)) == (900, 100)
            ```
        """
        view = self._as_view()
        chosen = range(view.length)[start:stop]
        return self._derive(view.rows(chosen), "rows", chosen.start, chosen.stop)

    def windows(self, length: int, step: int | None = None) -> "Array":
        """Return a view whose row `i` is `data[i * step : i * step + length]`.

        This reads nothing: see `reshape`. Rows that fill no window are left out. No window spans
        two shards, so the windows begin anew at the start of each shard.

        Args:
            length: The rows in one window.
            step: The rows from the start of one window to that of the next. The default is
                `length`, with which windows do not overlap.

        Raises:
            ValueError: `length` or `step` is less than 1, or the array is closed.

        Example:
            ```python
            with gpuio.open("data.bin", dtype="uint16") as tokens:
                sample = tokens.windows(2049, 2048)[5]
                inputs, targets = sample[:-1], sample[1:]
            ```
        """
        length = operator.index(length)
        step = length if step is None else operator.index(step)
        if min(length, step) < 1:
            raise ValueError(f"a window's length and step must be positive, not {length}, {step}")
        view = self._as_view().windows(length, step, self._state.file.shard_starts)
        return self._derive(view, "windows", length, step)

    def invalidate(self) -> None:
        """Forget what is cached of this array, and have its header read again.

        Later fetches then see even the writes that set no timestamp, such as those through a memory
        map, and so do batches that were read ahead. An array on an object moves to its latest
        version. Any thread may call this, and it does no IO.

        Raises:
            ValueError: The array is closed.
        """
        self._state.invalidate()

    def __len__(self) -> int:
        """Return the length of the first axis."""
        if not (shape := self.shape):
            raise TypeError("len() of unsized object")
        return shape[0]

    def __iter__(self) -> Iterator[Any]:
        """Fetch the rows one by one, as `data[row]` does."""
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> NoReturn:
        """Raise TypeError. Otherwise `data != 0` would be True, which as a key selects all."""
        raise TypeError("an on-demand array cannot be compared: index it first, as in data[:] == 0")

    __contains__ = __eq__
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> Any:
        """Do `fetch(key)`, and block until it is done.

        In a blocking context, a small result for the host is read straight from the page cache, on
        the calling thread, if a local file has it all there. The file must be in C order and the
        host's byte order. That counts as a hit, and makes no request or trace record. The file is
        still checked, and is never mapped, so another process's `truncate` gives an error and not
        a SIGBUS.

        Raises:
            RuntimeError: The context is async, and its event loop is not running on another thread.
        """
        state = self._state
        file = state.file
        inline = file.read_cached and self._inline
        if inline and (result := inline.fetch(file, key)) is not None:
            return result
        state.check_may_block()
        return state.block_on(state.prepare_fetch(self._view, key))

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """Fetch some rows at once, and return a list of them. PyTorch's DataLoader calls this.

        It checks the file once for all the rows. A check costs about as much as reading a short
        row, so give your own Dataset a `__getitems__` that calls this one.
        """
        file = self._state.file
        inline = file.read_cached and self._inline
        if inline and (batch := inline.fetch_rows(file, rows)) is not None:
            return list(batch)
        if not all(isinstance(row, int | np.integer) for row in rows):
            return [self[key] for key in rows]  # A sampler may give any keys.
        return list(self[list(rows)])

    def __setitem__(self, key: Any, value: Any) -> None:
        """Do `store(key, value)`, and block until it is done.

        Raises:
            RuntimeError: The context is async, and its event loop is not running on another thread.
        """
        self._check_not_view()
        state = self._state
        state.check_may_block()
        state.block_on(state.prepare_store(key, value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Fetch the whole array to the host. Without this, NumPy would fetch each element alone."""
        if copy is False:
            raise ValueError("an on-demand array cannot be had without a copy")
        state = self._state
        state.check_may_block()
        out = np.empty(self.shape, self.dtype)
        whole = state.block_on(state.prepare_fetch(self._view, ..., out))
        return np.asarray(whole, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the array as a call of `gpuio.open`, and the layout that this must find.

        A view is pickled as its array and the call that made it.
        The pickle has only public names of gpuio's, so no move of a module breaks it.
        A source that may hold a secret refuses to be pickled, by a TypeError.
        """
        state = self._state
        if self.closed:
            raise ClosedError(f"{state.source_text}: the array is closed")
        if self._made_by:
            method, parent = self._made_by
            return method, (parent,)
        source, args = state.file.how_to_reopen()
        reopen = functools.partial(
            pkgutil.resolve_name("gpuio:open"),
            source,
            **args._asdict(),
            framework=state.placement.framework,
            device=state.placement.device_name,
            **({"store": state.store} if state.store else {}),
        )
        shards = {"shard_starts": starts} if (starts := state.shard_starts) else {}
        return reopen, (), state.layout._asdict() | shards

    def __setstate__(self, layout: dict[str, Any]) -> None:
        """Check that an unpickled array has the layout that the pickled one had."""
        shard_starts = layout.pop("shard_starts", None)
        self._state.expect_layout(TensorLayout(**layout), shard_starts)

    def __repr__(self) -> str:
        return self._state.describe(self._view)

    @cached_property
    def _inline(self) -> InlineFetcher | None:
        state = self._state
        if not self.shape:
            return None
        return InlineFetcher.of(self._view or View.whole(state.layout), state.placement)

    def _as_view(self, may_add_axis: bool = False) -> View:
        state = self._state
        if self.closed:
            raise ClosedError(f"{state.source_text}: the array is closed")
        if not self.shape and not may_add_axis:
            raise ValueError(f"{state.source_text}: an array of no axes has no rows")
        return self._view or View.whole(state.layout._replace(shape=self.shape or (1,)))

    def _derive(self, view: View, method: str, *args: object) -> "Array":
        derived = object.__new__(Array)
        derived._state, derived._opening, derived._view = self._state, self._opening, view
        derived._made_by = operator.methodcaller(method, *args), self
        return derived

    def _check_not_view(self) -> None:
        if self._view:
            why = "a view is read-only: store through the array that it was made from"
            raise io.UnsupportedOperation(f"{self._state.source_text}: {why}")

    def _check_kind(self, blocking: bool) -> None:
        core = self._state.file.core
        if blocking != core.is_blocking and not core.is_inherited:
            how = "`async with` or `aclose`" if blocking else "`with` or `close`"
            raise TypeError(f"{self._state.source_text}: an array of this context takes {how}")

    def _close(self, abandon: bool) -> Outcome:
        return self._state.close(abandon)


def access_to(array: Array) -> ArrayState:
    """Return an array's inside, of which a pipeline uses the part that is meant for it."""
    return array._state


def chunk_rows_of(array: Array) -> ChunkRows | None:
    """Return how the rows of an array or a view fall into chunks, if it is stored in chunks."""
    stored, view = array._state.file.chunk_rows, array._view
    if not stored or not view or not view.row_step or not stored.nbytes:
        return stored
    rows = max(stored.nbytes // view.row_step, 1)
    skipped = view.offsets.item(0) % stored.nbytes // view.row_step
    return ChunkRows(rows, stored.nbytes, skipped % rows)
