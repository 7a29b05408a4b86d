"""`KernelView`, as the application sees it. `_view_lifetime` does the work."""

import asyncio
from types import TracebackType
from typing import Any, Self

import numpy as np

from gpuio._base.errors import ClosedError
from gpuio._core import Operation, Outcome
from gpuio.arrays._array_state import ArrayState
from gpuio.arrays.kernels._frames import ARGUMENT
from gpuio.arrays.kernels._view_args import ViewArgs
from gpuio.arrays.kernels._view_lifetime import ViewLifetime


class KernelView(np.ndarray[Any, Any]):
    """The argument for a kernel that takes a `gpuio::array`. `Array.kernel_view` returns one.

    It is valid only while it is entered: by `with` in a blocking context, or else by `async with`.
    Any number of kernels, on any streams, may use it meanwhile. A page stays on the GPU from one
    kernel to the next, but the view starts empty each time that it is entered. After it has ended,
    CuPy refuses to launch with it. A copy of it, as in a CUDA graph, is then a dangling pointer.

    It is a NumPy array of one record, because CuPy passes those to a kernel by value. A launcher in
    C++ takes `view.ctypes.data` as a pointer to a `gpuio::array`.

    Only the bytes that a kernel stored are written, when their page is evicted or the view ends. So
    other writers of the same pages lose nothing, but many short stores with gaps make as many
    writes. A writable view keeps a ninth of its memory for noting those bytes. The stores are
    durable after the array's `sync` or close.

    The file is checked when the view is entered and when it is left. In between, the view stays on
    a file that is replaced, and it and other users of the file may or may not see each other's
    writes. Once it has ended, every array of the context sees its stores.

    The first failure ends every wait. Elements that cannot be had are then zeros, and nothing more
    is written, so no value that was computed from those zeros reaches the view's file. Only the
    stores that had been evicted by then are in the file. The array stays usable, and other views go
    on, so a kernel that stores to one view what it read from another should ask `failed()` first.

    A local file's faults are served by the native engine's threads, whatever `engine` is. They run
    no Python and make no CUDA call, so they go on even if the application holds the GIL or the
    driver. Any other source's faults are urgent requests, which need the GIL. In an async context
    those go to a blocking context of the view's own, so the loop may block meanwhile. That context
    opens the source again, and entering fails if it is gone or is another file by then. If the
    source is on a GPU that is full or held up, the faults time out.

    A view has 4.5 MiB of pinned memory, and a thread that polls. The thread spins for 2 ms after a
    fault, and then sleeps for up to 0.25 ms at a time. During a burst of faults on a cached local
    file, up to `threads` more threads poll, each with a descriptor.

    Example:
        <!-- not run: it needs a GPU -->
        ```python
        async with data.kernel_view(cache_bytes="256MiB") as view:
            kernel(grid, block, (view, ids, out))
        ```
    """

    _array: ArrayState
    _args: ViewArgs
    _record: np.ndarray[Any, Any]
    _lifetime: ViewLifetime | None = None

    def __new__(
        cls, array: ArrayState, cache_bytes: int | str | None, timeout: float | None
    ) -> Self:
        """Do not call this. Use `Array.kernel_view`."""
        file = array.require_file("a kernel view")
        args = ViewArgs.checked(file, array.placement.device, cache_bytes, timeout)
        self = super().__new__(cls, (), ARGUMENT, buffer=(record := np.zeros((), ARGUMENT)))
        self._array, self._args, self._record = array, args, record
        return self

    @property
    def size(self) -> int:
        """The number of records, which is 1.

        CuPy reads this at each launch, so a launch outside the block never reaches the GPU.

        Raises:
            RuntimeError: The view is not entered.
        """
        if not np.asarray(self)["state"]:
            raise ClosedError("the kernel view is not open: launch inside its `with`")
        return 1

    def __enter__(self) -> Self:
        """Open the view, in a blocking context.

        This waits for the array's earlier stores, and borrows a part of the cache. If it is
        interrupted, the view holds nothing.

        Returns:
            The view itself.

        Raises:
            TypeError: The context is async.
            RuntimeError: The view is open already, or the array is closed.
            ValueError: The view's `cache_bytes` is too small for one set of frames.
            OSError: The cache has too little to lend (ENOMEM), or memory cannot be pinned.
            FormatError: The file now holds another shape, dtype or order.
        """
        self._check_may_enter(blocking=True)
        try:
            self._enter()
        except BaseException:
            self._leave(abandon=True)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Wait for all the GPU's work so far, write the kernels' stores back, and end the view.

        The wait is that of `cudaDeviceSynchronize`. Closing the array or its context does the same.

        If Ctrl-C or a cancel ends the block, further faults are refused, so that the kernels end
        soon, and none of the errors below is raised. Any other exception lets the kernels finish,
        and keeps their stores.

        Raises:
            IndexError: A kernel's index or range was out of bounds.
            io.UnsupportedOperation: A kernel stored to a read-only array.
            DeadlineError: A kernel waited longer than the view's `timeout` for a page. Its time in
                the queue, behind warps that are being served, does not count.
            ShortReadError: The file has been cut short.
            UnavailableError: A kernel was compiled with another version of the header.
            OSError: A read or write failed. It is ESTALE if kernels stored to a file that has been
                replaced, or may have read two versions of one that another process wrote to. Such
                a write is noticed only if no view of the context stored to that file.
        """
        self._leave(abandon := _is_interruption(error))
        self._raise_failure(abandon)

    async def __aenter__(self) -> Self:
        """Open the view, in an async context, as `__enter__` does in a blocking one.

        If this is cancelled, the view holds nothing.

        Raises:
            TypeError: The context is blocking. The other errors are those of `__enter__`.
        """
        self._check_may_enter(blocking=False)
        try:
            await self._enter()
        except BaseException:
            self._leave(abandon=True)
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """End the view as `__exit__` does, with the same errors.

        If this is cancelled, further faults are refused, and it still waits for the kernels.
        """
        if leaving := self._leave(abandon := _is_interruption(error)):
            await leaving
        self._raise_failure(abandon)

    def __repr__(self) -> str:
        # NumPy makes views and copies of this class without `__new__`, and those have no array.
        array = self._array.describe() if hasattr(self, "_array") else "an array"
        return f"<gpuio kernel view of {array}>"

    __str__ = __repr__

    def _check_may_enter(self, blocking: bool) -> None:
        file = self._array.require_file("a kernel view")
        if blocking != file.core.is_blocking:
            how = "`async with`" if blocking else "`with`"
            raise TypeError(f"{file.source.text}: a kernel view of this context takes {how}")
        if self._lifetime and self._lifetime.op.coroutine:
            raise RuntimeError(f"{file.source.text}: this kernel view is open already")

    def _enter(self) -> Outcome:
        file = self._array.require_file("a kernel view")
        reopen = self._array.reopen_on_new_context
        op = file.new_operation("open")
        self._lifetime = ViewLifetime(file, self._args, self._record, reopen)
        return file.core.launch(op, self._lifetime.enter)

    def _leave(self, abandon: bool) -> Outcome:
        """Launch the end of the view. Return None if there is nothing to end."""
        lifetime = self._lifetime
        if not lifetime or not lifetime.op.coroutine or lifetime.op.is_complete:
            return None
        if (core := lifetime.op.core).is_inherited:
            return None
        # This is not one of the array's operations, which are refused once it begins to close.
        op = Operation(core, "close", lifetime.op.source)
        return core.launch(op, lifetime.leave, abandon, cleanup=True)

    def _raise_failure(self, abandon: bool) -> None:
        lifetime, self._lifetime = self._lifetime, None
        if lifetime and lifetime.failure and not abandon:
            raise lifetime.failure


def _is_interruption(error: BaseException | None) -> bool:
    """Return whether an exception must neither be delayed for long nor be replaced by another."""
    return isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
