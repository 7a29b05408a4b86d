"""The inside of a request: its arguments, its state, and the ways in which its coroutine waits.

That coroutine is not an asyncio task. The dispatcher steps it, on whichever thread holds the
context's lock, so a request starts without a trip through the event loop.

It waits as a thread waits on a condition variable: every event only wakes it, and it checks again
what it is waiting for. No exception is ever thrown into it. So a cancel cannot make it leave while
a device is still using its buffer. `states` describes how it is stopped.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import ClassVar, TypeVar

from gpuio._base.priority import Priority
from gpuio._core._records import Pause, QueueEntry
from gpuio._core.inflight import InflightSet
from gpuio._core.interface import Core, Steppable
from gpuio._core.operation_info import OperationInfo
from gpuio._core.states import TRANSITIONS, Event, WaitingFor
from gpuio._core.unretrieved import RequestFuture, UnretrievedErrors
from gpuio._runtime import callbacks, thread_pool
from gpuio.device import SyncPoint, current_sync_points
from gpuio.transports import Errands, File, Slice, Soon

T = TypeVar("T")


PAUSE = Pause()
"""A coroutine awaits this to sleep until its operation is next woken, for whatever reason."""


class Protection:
    """Shared by an operation and its children. `protection` says what it means to be active."""

    is_active = False


class Operation(OperationInfo):
    """One unit of a context's work. Only its constructor, `plan` and `follow_gpu` may be used
    without the context's lock, and only before it is launched."""

    __slots__ = ()

    core: Core
    after: object
    """The call's keyword of that name."""
    blocks_caller: bool
    """The call's keyword `wait`."""
    sync_points: Sequence[SyncPoint]
    """The application's GPU work that must be done before the buffers are touched."""
    has_buffer: bool
    """Whether the application must be told of a child's stall. A prefetch has no buffer."""
    is_detached: bool
    """Whether nobody will ask for its outcome, so that a failure counts as unretrieved."""

    coroutine: Steppable | None
    """It is set while the coroutine runs, and so while the operation may touch its buffers."""
    request: RequestFuture | None
    """It is set until the request has been told the outcome."""
    inflight: "InflightSet[Operation] | None"
    """The set of the resource that it uses."""
    protection: Protection | None
    timer: int
    """The timer of its deadline. Once it is stopping, the timer that gives it up as stalled."""
    scheduled: QueueEntry | None
    """The transfer that it has in a queue."""

    waiting_for: WaitingFor
    watchers: "dict[Operation, None] | tuple[()]"
    """The operations to wake when this one is completed, and when its coroutine ends."""
    joining: Collection["Operation"]
    """The operations that this one is waiting for, and cannot end without."""

    request_classes: ClassVar[tuple[type, type] | None] = None
    """A subclass may name its own classes of request here: see `request_classes_for`."""

    # Before it is launched. Its constructor and `plan` are in C, and `_records.pyi` documents them.

    def _set_deadline(self, timeout: float | None, deadline: float | None) -> None:
        """The constructor calls this if either keyword is given."""
        if deadline is not None:
            self.deadline = _seconds(self.source, "deadline", deadline)
        if timeout is not None:
            expires_at = self.submitted_at + _seconds(self.source, "timeout", timeout)
            self.deadline = min(self.deadline, expires_at)

    def follow_gpu(self, gpu: int) -> None:
        """Wait for the caller's work on this GPU too, unless `after` says what to wait for."""
        if self.after is None:
            self.sync_points = list({*self.sync_points, *current_sync_points(gpu, None)})

    # Its state

    def apply(self, event: Event) -> None:
        """Change `state` as the table of transitions says."""
        self.state = TRANSITIONS[self.state][event]

    @property
    def transferred(self) -> int:
        if not (scheduled := self.scheduled):
            return self.moved
        return self.moved + sum(self._moved(scheduled.file, slice_) for slice_ in scheduled.slices)

    @property
    def is_protected(self) -> bool:
        return self.protection is not None and self.protection.is_active

    @property
    def unretrieved(self) -> UnretrievedErrors:
        """Where its failure is kept until somebody retrieves it."""
        return (self.inflight is not None and self.inflight.unretrieved) or self.core.unretrieved

    def promote(self, priority: Priority) -> None:
        """Raise its class. Its coroutine is woken, to pass that on to whatever it waits for."""
        if priority < self.priority and not self.is_complete:
            self.priority = priority
            self.wake()

    def wake(self) -> None:
        """Have the dispatcher step its coroutine. A needless wake does no harm."""
        self.core.ready.append(self)

    def wake_watchers(self) -> None:
        for watcher in self.watchers:
            watcher.wake()

    # Within its coroutine

    def raise_if_stopped(self) -> None:
        """Raise if the operation must stop. A coroutine calls this before it begins anything."""
        if self.stop_reason:
            raise self.stop_reason

    async def wait_for(self, soon: Soon[T], *, shield: bool = False) -> T:
        """Return a value, or wait for a future and return its result.

        If the operation is stopped meanwhile, a future whose work has not begun is cancelled,
        unless `shield` is true. One whose work has begun is always waited for.
        """
        if not isinstance(soon, Future):
            return soon
        if not soon.done():
            soon.add_done_callback(lambda _: self.core.post(self.wake))
        while not soon.done():
            if self.stop_reason and not shield and soon.cancel():
                raise self.stop_reason
            thread_pool.promote(soon, self.priority)
            await PAUSE
        return soon.result()

    async def run_in_thread(self, function: Callable[[], T], pool: Errands | None = None) -> T:
        """Make a blocking call on a thread of its own, and wait for it even if stopped.

        Given a pool, the call waits its turn there, and is dropped if the operation stops first.
        """
        running = self.core.runtime.run_in_thread(function, pool)
        return await self.wait_for(running, shield=pool is None)

    async def watch(self, other: "Operation") -> None:
        """Sleep until the next wake. The other's completion and its end will each cause one."""
        other.watchers = other.watchers or {}
        other.watchers[self] = None
        await PAUSE

    async def next_turn(self) -> None:
        """Let the event loop serve others. Long work calls this about once in a millisecond."""
        has_passed = False

        def resume() -> None:
            nonlocal has_passed
            has_passed = True
            self.wake()

        self.core.post(resume)
        while not has_passed:
            await PAUSE

    async def sleep_until(self, when: float) -> None:
        """Sleep until the context's clock shows this time, or raise if the operation is stopped."""
        timer = self.core.timers.set(when, self.wake)
        try:
            while self.core.clock() < when:
                self.raise_if_stopped()
                await PAUSE
        finally:
            self.core.timers.cancel(timer)

    @contextlib.contextmanager
    def waiting(self, kind: WaitingFor) -> Iterator[None]:
        """Say what the waits within the block are for, so that the target is not blamed."""
        before, self.waiting_for = self.waiting_for, kind
        try:
            yield
        finally:
            self.waiting_for = before

    def _moved(self, file: File, slice_: Slice) -> int:
        try:
            return file.moved(slice_)
        except Exception as error:
            report_later(self.core, "A transport's count of moved bytes", error)
            return 0


def report_later(core: Core, what: str, error: BaseException) -> None:
    """Log, after the lock, an exception that belongs to no request."""
    core.defer(functools.partial(callbacks.report, what, error))


def _seconds(source: str, name: str, value: float) -> float:
    try:
        if not math.isnan(value):
            return float(value)
    except TypeError:
        raise TypeError(f"{source}: {name} must be a number, not {value!r}") from None
    raise ValueError(f"{source}: {name} must be a number, not NaN")
