"""A view's life, which is one operation from its entry to its end."""

import errno
import io
from collections.abc import Hashable
from typing import Any

from numpy.typing import NDArray

from gpuio._base.errors import ClosedError, DeadlineError, UnavailableError
from gpuio._core import PAUSE, Operation, OperationGroup, WaitingFor, join_all
from gpuio._runtime.thread_pool import run_in_thread
from gpuio.arrays import _store
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._cache import Cache
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays.kernels._fault_handler import FaultHandler, Reopen
from gpuio.arrays.kernels._frames import Failure, Frames, Mail, Plan
from gpuio.arrays.kernels._view_args import ViewArgs
from gpuio.device import HOST, synchronize
from gpuio.device._gpu import Lines
from gpuio.transports import Transfer


class Session:
    """All but the constructor runs under the context's lock."""

    def __init__(self, backing: ArrayFile, terms: ViewArgs, argument: NDArray[Any], reopen: Reopen):
        self.op = Operation(backing.core, "view", backing.source.text)
        self.op.inflight = backing.operations
        self._backing, self._terms, self._argument, self._reopen = backing, terms, argument, reopen
        self._writable = backing.wish.mode != "r"
        self._porter: FaultHandler | None = None
        self._entered_at: tuple[
            FileSnapshot, int, int
        ]  # with its counts of changes and of views' writes
        self._is_open = self._is_ending = self._may_be_in_use = False
        self._failure: BaseException | None = None

    @property
    def failure(self) -> BaseException | None:
        return self._failure or self.op.error

    async def enter(self, op: Operation) -> None:
        op.core.start(self.op, self._live(self.op))
        op.waiting_for = WaitingFor.OPERATIONS
        while not self._is_open and not self.op.is_complete:
            if op.stop_reason:
                self.end()
            await op.watch(self.op)
        if not self._is_open:
            raise self.op.error or ClosedError(f"{op.source}: the array was closed")
        self.op.is_detached = True

    async def leave(self, op: Operation, abandon: bool) -> None:
        """With `abandon`, no more faults are served, so that the kernels end soon."""
        self.op.is_detached = False
        if abandon and self._porter:
            self._porter.desk.refuse()
        self.end()
        await join_all(op, [self.op])

    def end(self) -> None:
        self._is_ending = True
        if self._is_open:
            self.op.wake()
        else:
            self.op.core.cancel(self.op)

    def update_stats(self) -> None:
        if self._porter:
            self._porter.update_stats()

    def has_written_to(self, key: Hashable) -> bool:
        return bool(self._porter and self._porter.has_written and self._entered_at[0].key == key)

    async def _live(self, op: Operation) -> None:
        backing, shelf = self._backing, self._backing.shelf
        shelf.views[self] = None
        try:
            stores = [o for o in backing.operations if o.verb == "store" and o.id < op.id]
            await OperationGroup(op).watch(stores)
            version, cache = await backing.settled(op), shelf.cache(self._terms.gpu)
            self._entered_at = version, version.monitor.foreign_changes, version.views_that_wrote
            await self._note_route(op, version)
            await cache.open(op)
            address, plan = self._borrow(cache, version)
            try:
                await self._use(op, version, cache, Frames(cache.device, address, plan))
            finally:
                if not self._may_be_in_use:
                    cache.give_back(address)
                if self._porter:
                    await self._dismiss(op, version, cache, self._porter)
        finally:
            self.update_stats()
            del shelf.views[self]

    async def _note_route(self, op: Operation, version: FileSnapshot) -> None:
        """The native engine's faults are no requests, and so would not tell of a fallback."""
        source, file = version.source, version.file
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

    def _borrow(self, cache: Cache, version: FileSnapshot) -> tuple[int, Plan]:
        asked, free = self._terms.cache_bytes, cache.lendable.largest()
        budget_bytes = free // 2 if asked is None else asked
        plan = Plan.within(budget_bytes, version.tensor.nbytes, self._writable)
        if asked is not None and asked < plan.nbytes:
            raise ValueError(f"{self.op.source}: the view's cache_bytes is under {plan.nbytes}")
        if (address := cache.borrow(plan.nbytes)) is None:
            raise OSError(
                errno.ENOMEM,
                f"The view needs {plan.nbytes} bytes of the cache, which has {free} to lend. "
                "Raise the context's cache_bytes, or give its views less",
            )
        return address, plan

    async def _use(
        self, op: Operation, version: FileSnapshot, cache: Cache, frames: Frames
    ) -> None:
        cache.vacate()
        spare = cache.spare_mail.pop() if cache.spare_mail else None

        def prepare(_: Lines) -> Mail:
            (mail := spare or Mail(cache.device)).empty()
            frames.empty(mail, self._terms.timeout_s)
            return mail

        mail = await cache.do(op, prepare, 0)
        self._porter = porter = FaultHandler(op.core, version, self._writable, mail, self._reopen)
        try:
            await op.wait_for(porter.ready, shield=True)
            op.raise_if_stopped()
            self._argument[()] = frames.argument(version.tensor.nbytes)
            await self._stay_open(op, porter)
            await self._finish(op, version, cache, frames, porter)
        except Exception as error:
            if not self._is_open:
                raise
            self._fail(error)

    async def _stay_open(self, op: Operation, porter: FaultHandler) -> None:
        """Until it is ended, and the GPU has done all that was launched by then."""
        self._is_open = self._may_be_in_use = True
        op.waiting_for = WaitingFor.OPERATIONS
        op.wake_watchers()
        while not self._is_ending and not op.stop_reason:
            await PAUSE
        self._argument[()] = 0
        idle = run_in_thread(synchronize, self._terms.gpu)
        idle.add_done_callback(lambda _: op.core.post(op.wake))
        while not idle.done():
            if op.stop_reason:
                porter.desk.refuse()
            await PAUSE
        idle.result()  # if it fails, kernels may still be running, and the memory stays theirs
        self._may_be_in_use = False

    async def _finish(
        self,
        op: Operation,
        version: FileSnapshot,
        cache: Cache,
        frames: Frames,
        porter: FaultHandler,
    ) -> None:
        failure, details = await op.run_in_thread(frames.failure)
        if failure:
            raise self._error_for(failure, details, porter)
        stored = frames.stored() if self._writable else iter(())
        runs = await op.run_in_thread(lambda: next(stored, None)) if self._writable else None
        if runs is None and not porter.has_written:
            return await self._check_unchanged(op, version)
        await self._confirm_written(op, version)  # or the stores could land in another array
        while runs is not None:
            # Not by a crew, since what was stored is written even if the view was cancelled.
            write = Operation(op.core, "write", op.source)
            write.transfers = [version.transfer(True, cache.device, cache, runs)]
            write.nbytes, write.inflight = write.transfers[0].nbytes, version.transfers
            op.core.start(write, _store.write(write, version))
            op.core.stop_if_idle([write])
            while write.coroutine:  # even if it is stuck, the frames are its own
                if write.error:
                    self._fail(write.error)
                await op.watch(write)
            if write.error or write.is_cancelled:
                raise write.error or ClosedError(f"{op.source}: the context is closed")
            op.core.stats.written_back_bytes += write.nbytes
            runs = await op.run_in_thread(lambda: next(stored, None))
        await self._confirm_written(op, version)

    async def _confirm_written(self, op: Operation, version: FileSnapshot) -> None:
        """By an operation of its own, since stores are written even if the view was cancelled."""
        check = Operation(op.core, "stat", op.source)
        check.inflight = version.transfers
        op.core.start(check, self._backing.confirm_written(check, version))
        op.core.stop_if_idle([check])
        while not check.is_complete:
            await op.watch(check)
        if check.error:
            raise check.error

    async def _check_unchanged(self, op: Operation, version: FileSnapshot) -> None:
        """Raise if kernels may have read pages from before and after another writer's change.

        What views write reaches the file past the context, and looks like such a change.
        """
        if op.stop_reason:
            return
        await version.monitor.check(op)
        _, changes, views_that_wrote = self._entered_at
        views = self._backing.shelf.views
        if version.views_that_wrote != views_that_wrote:
            return
        if any(view.has_written_to(version.key) for view in views):
            return
        if version.monitor.foreign_changes != changes:
            raise OSError(
                errno.ESTALE,
                "Another writer changed the file while the view was open, "
                "so kernels may have read parts of two versions",
            )

    async def _dismiss(
        self, op: Operation, version: FileSnapshot, cache: Cache, porter: FaultHandler
    ) -> None:
        porter.dismiss()
        self._tell_of_writes(version, porter)
        await op.wait_for(porter.gone, shield=True)
        if self._failure:  # a write that hung may have landed only now
            self._tell_of_writes(version, porter)
        if not self._may_be_in_use:
            cache.spare_mail.append(porter.mail)

    def _tell_of_writes(self, version: FileSnapshot, porter: FaultHandler) -> None:
        if porter.has_written:
            version.writes += 1
            for each in self._backing.shelf.versions_of(version.key):
                each.views_that_wrote += 1
                each.forget()

    def _fail(self, error: BaseException) -> None:
        """It is told at once, since a read that has timed out may never end."""
        op, self._failure = self.op, self._failure or error
        if isinstance(error, OSError) and error.errno is not None:
            error.filename = op.source
        if not op.is_complete:
            op.core.complete(op, None, error)

    def _error_for(
        self, failure: Failure, details: list[int], porter: FaultHandler
    ) -> BaseException:
        name, (first, count, size) = self.op.source, details
        match failure:
            case Failure.TIMED_OUT:
                why = f"A kernel waited {self._terms.timeout_s:g} s for a page"
                return DeadlineError(errno.ETIMEDOUT, why)
            case Failure.OUT_OF_RANGE:
                what = f"index {first} is" if count == 1 else f"{count} elements from {first} are"
                return IndexError(f"{name}: in a kernel, {what} out of bounds for size {size}")
            case Failure.READ_ONLY:
                return io.UnsupportedOperation(f'{name} is read-only: open it with mode="r+"')
            case Failure.WRONG_VERSION:
                return UnavailableError(
                    f"{name}: a kernel was compiled with another version of gpuio/device.cuh. "
                    "Compile it again; CuPy keeps old ones in ~/.cupy/kernel_cache"
                )
        return porter.failure()
