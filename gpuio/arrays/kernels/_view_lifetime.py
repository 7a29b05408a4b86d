"""The life of a kernel view, which is one operation from its entry to its end.

That operation, `ViewLifetime.op`, has no request. It takes these steps:

1. It waits for the array's earlier stores, borrows frames from the cache, and starts the thread
   that serves faults. The view is then *open*, and entering it returns.
2. It sleeps until the application leaves the view, or closes the array or the context.
3. It waits for the GPU's kernels, and raises the failure of any.
4. It writes back what they stored, and gives the frames back.

Entering and leaving are two short operations of their own, which only wait for that one.
"""

import errno
import io
from collections.abc import Hashable
from typing import Any

from numpy.typing import NDArray

from gpuio._base.errors import ClosedError, DeadlineError, UnavailableError
from gpuio._core import PAUSE, CoroutineFunction, Operation, OperationGroup, WaitingFor, join_all
from gpuio._runtime.thread_pool import run_in_thread
from gpuio.arrays import _store
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._cache import Cache
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays.kernels._fault_handler import FaultHandler, Reopen
from gpuio.arrays.kernels._frames import FaultQueue, FrameLayout, Frames, KernelFailure
from gpuio.arrays.kernels._view_args import ViewArgs
from gpuio.device import HOST, LineCache, synchronize_gpu
from gpuio.transports import Transfer


class ViewLifetime:
    """One use of a view, from its entry to its end.

    All but the constructor and `failure` runs under the context's lock.
    """

    # These two are set in step 1.
    _snapshot: FileSnapshot
    _cache: Cache

    def __init__(
        self, file: ArrayFile, args: ViewArgs, record: NDArray[Any], reopen: Reopen
    ) -> None:
        """`record` is the kernels' argument. It is zeros except while the view is open."""
        self.op = file.new_operation("view")
        self._file, self._args, self._record, self._reopen = file, args, record, reopen
        self._writable = file.args.mode != "r"
        self._handler: FaultHandler | None = None
        self._changes_at_entry = self._views_that_wrote_at_entry = 0
        self._has_opened = self._is_ending = self._kernels_may_run = False
        self._failure: BaseException | None = None

    @property
    def failure(self) -> BaseException | None:
        return self._failure or self.op.error

    async def enter(self, entering: Operation) -> None:
        """Start the view's operation, and wait until the view is open."""
        entering.core.start(self.op, self._run())
        entering.waiting_for = WaitingFor.OPERATIONS
        while not self._has_opened and not self.op.is_complete:
            if entering.stop_reason:
                self.end()
            await entering.watch(self.op)
        if not self._has_opened:
            raise self.op.error or ClosedError(f"{entering.source}: the array was closed")
        # If the application never leaves the view, a close of the array raises its failure.
        self.op.is_detached = True

    async def leave(self, leaving: Operation, abandon: bool) -> None:
        """End the view, and wait. With `abandon`, faults are refused, so that kernels end soon."""
        self.op.is_detached = False
        if abandon and self._handler:
            self._handler.server.refuse()
        self.end()
        await join_all(leaving, [self.op])

    # `OpenView` documents these three.

    def end(self) -> None:
        self._is_ending = True
        if self._has_opened:
            self.op.wake()
        else:
            self.op.core.cancel(self.op)

    def update_stats(self) -> None:
        if self._handler:
            self._handler.update_stats()

    def has_written_to(self, file_key: Hashable) -> bool:
        handler = self._handler
        return bool(handler and handler.has_written and self._snapshot.file_key == file_key)

    # The view's operation

    async def _run(self) -> None:
        op, file, manager = self.op, self._file, self._file.cache_manager
        manager.views[self] = None
        try:
            stores = [o for o in file.operations if o.verb == "store" and o.id < op.id]
            await OperationGroup(op).watch(stores)
            self._snapshot = snapshot = await file.settled_snapshot(op)
            self._cache = cache = manager.cache(self._args.gpu)
            self._changes_at_entry = snapshot.monitor.certain_changes
            self._views_that_wrote_at_entry = snapshot.views_that_wrote
            await self._check_route()
            await cache.open(op)
            address, layout = self._borrow_frames()
            try:
                await self._use_frames(Frames(cache.device, address, layout))
            finally:
                if not self._kernels_may_run:
                    cache.end_loan(address)
                if self._handler:
                    await self._stop_handler(self._handler)
        finally:
            self.update_stats()
            del manager.views[self]

    async def _check_route(self) -> None:
        """Report a fallback now, because the faults that a transport serves itself report none."""
        op, source, file = self.op, self._snapshot.source, self._snapshot.file
        if not file.fault_server():
            return
        op.target = file.target.name
        try:
            route = await op.wait_for(file.prepare(Transfer(False, HOST, None, 1)))
        finally:
            op.target = None
        if route.reason and not source.flag("fallback", True):
            raise UnavailableError(f"{source.text}: {route.reason}")
        if route.reason:
            op.core.stats.record_fallback(source.text, route)

    def _borrow_frames(self) -> tuple[int, FrameLayout]:
        wanted_bytes, free = self._args.cache_bytes, self._cache.lendable.largest_free()
        budget_bytes = free // 2 if wanted_bytes is None else wanted_bytes
        layout = FrameLayout.within(budget_bytes, self._snapshot.layout.nbytes, self._writable)
        if wanted_bytes is not None and wanted_bytes < layout.nbytes:
            raise ValueError(f"{self.op.source}: the view's cache_bytes is under {layout.nbytes}")
        if (address := self._cache.borrow(layout.nbytes)) is None:
            raise OSError(
                errno.ENOMEM,
                f"The view needs {layout.nbytes} bytes of the cache, which has {free} to lend. "
                "Raise the context's cache_bytes, or give its views less",
            )
        return address, layout

    async def _use_frames(self, frames: Frames) -> None:
        op, snapshot, cache = self.op, self._snapshot, self._cache
        cache.update_lent_ways()
        spare = cache.spare_fault_queues.pop() if cache.spare_fault_queues else None

        # This is a task of the cache, so that it runs after the lines have left the frames.
        def prepare(_: LineCache) -> FaultQueue:
            (queue := spare or FaultQueue(cache.device)).clear()
            frames.clear(queue, self._args.timeout_s)
            return queue

        queue = await cache.run(op, prepare, 0)
        handler = FaultHandler(op.core, snapshot, self._writable, queue, self._reopen)
        self._handler = handler
        try:
            await op.wait_for(handler.started, shield=True)
            op.raise_if_stopped()
            self._record[()] = frames.kernel_argument(snapshot.layout.nbytes)
            await self._stay_open(handler)
            failure, bounds = await op.run_in_thread(frames.read_failure)
            if failure:
                raise self._error_for(failure, bounds, handler)
            await self._write_back(frames, handler)
        except Exception as error:
            if not self._has_opened:
                raise
            self._fail(error)

    async def _stay_open(self, handler: FaultHandler) -> None:
        """Wait until the view is ended, and the GPU has done all that was launched by then."""
        op = self.op
        self._has_opened = self._kernels_may_run = True
        op.waiting_for = WaitingFor.OPERATIONS
        op.wake_watchers()
        while not self._is_ending and not op.stop_reason:
            await PAUSE
        self._record[()] = 0
        # `op.run_in_thread` would not do, because a stop during this wait must refuse the faults.
        synchronizing = run_in_thread(synchronize_gpu, self._args.gpu)
        synchronizing.add_done_callback(lambda _: op.core.post(op.wake))
        while not synchronizing.done():
            if op.stop_reason:
                handler.server.refuse()
            await PAUSE
        synchronizing.result()  # If this raises, kernels may still run, and keep their memory.
        self._kernels_may_run = False

    async def _write_back(self, frames: Frames, handler: FaultHandler) -> None:
        """Write the stores that are still in the frames, and check that the file is the same."""
        op, snapshot, cache = self.op, self._snapshot, self._cache
        dirty = frames.dirty_runs()
        runs = await op.run_in_thread(lambda: next(dirty, None)) if self._writable else None
        if runs is None and not handler.has_written:
            return await self._check_unchanged()
        # Without this first check, the stores could be written into another array.
        await self._run_shielded("stat", self._file.check_not_replaced)
        while runs is not None:
            transfer = snapshot.make_transfer(True, cache.device, cache, runs)
            await self._run_shielded("write", _store.write, transfer)
            op.core.stats.written_back_bytes += transfer.nbytes
            runs = await op.run_in_thread(lambda: next(dirty, None))
        await self._run_shielded("stat", self._file.check_not_replaced)

    async def _run_shielded(
        self, verb: str, function: CoroutineFunction, transfer: Transfer | None = None
    ) -> None:
        """Run `function(step, snapshot)` as an operation, and raise its failure.

        It is no child of the view's, because stores are written even if the view is cancelled.
        """
        op = self.op
        step = Operation(op.core, verb, op.source)
        step.inflight = self._snapshot.operations
        if transfer:
            step.transfers, step.nbytes = [transfer], transfer.nbytes
        op.core.start(step, function(step, self._snapshot))
        await join_all(op, [step], shield=True)
        if step.error or (transfer and step.is_cancelled):
            self._fail(error := step.error or ClosedError(f"{op.source}: the context is closed"))
            # A write that has stalled may still read the frames, so they cannot be given back yet.
            while transfer and step.coroutine:
                await op.watch(step)
            raise error

    async def _check_unchanged(self) -> None:
        """Raise if kernels may have read pages from before and after another writer's change.

        A view's writes bypass the context, and look like such a change. So nothing is raised if any
        view has written to the file.
        """
        snapshot = self._snapshot
        if self.op.stop_reason:
            return
        await snapshot.monitor.check(self.op)
        if snapshot.views_that_wrote != self._views_that_wrote_at_entry:
            return
        if any(view.has_written_to(snapshot.file_key) for view in self._file.cache_manager.views):
            return
        if snapshot.monitor.certain_changes != self._changes_at_entry:
            raise OSError(
                errno.ESTALE,
                "Another writer changed the file while the view was open, "
                "so kernels may have read parts of two versions",
            )

    async def _stop_handler(self, handler: FaultHandler) -> None:
        handler.stop()
        self._record_writes(handler)
        await self.op.wait_for(handler.ended, shield=True)
        if self._failure:  # A write that hung may have reached the file only now.
            self._record_writes(handler)
        if not self._kernels_may_run:
            self._cache.spare_fault_queues.append(handler.queue)

    def _record_writes(self, handler: FaultHandler) -> None:
        """If the handler has written evicted pages, have them synced, and drop the file's lines."""
        if handler.has_written:
            self._snapshot.writes += 1
            for snapshot in self._file.cache_manager.snapshots_of(self._snapshot.file_key):
                snapshot.views_that_wrote += 1
                snapshot.forget()

    def _fail(self, error: BaseException) -> None:
        """Complete the view's operation now, because a read that has timed out may never end."""
        op, self._failure = self.op, self._failure or error
        if isinstance(error, OSError) and error.errno is not None:
            error.filename = op.source
        if not op.is_complete:
            op.core.complete(op, None, error)

    def _error_for(
        self, failure: KernelFailure, bounds: list[int], handler: FaultHandler
    ) -> BaseException:
        name, (first, count, size) = self.op.source, bounds
        match failure:
            case KernelFailure.TIMED_OUT:
                why = f"A kernel waited {self._args.timeout_s:g} s for a page"
                return DeadlineError(errno.ETIMEDOUT, why)
            case KernelFailure.OUT_OF_RANGE:
                what = f"index {first} is" if count == 1 else f"{count} elements from {first} are"
                return IndexError(f"{name}: in a kernel, {what} out of bounds for size {size}")
            case KernelFailure.READ_ONLY:
                return io.UnsupportedOperation(f'{name} is read-only: open it with mode="r+"')
            case KernelFailure.WRONG_VERSION:
                return UnavailableError(
                    f"{name}: a kernel was compiled with another version of gpuio/device.cuh. "
                    "Compile it again; CuPy keeps old ones in ~/.cupy/kernel_cache"
                )
        return handler.refusal_error()
