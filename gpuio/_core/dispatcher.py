"""Runs a context's operations, and hands their slices to the transports.

Every event takes the same course, be it a new request, a transport's report, a timer or a cancel:

1. Under the lock, the event changes some state, and wakes the operations that it concerns.
2. Still under the lock, `_run` steps those operations and starts the slices that the queues now
   allow, until nothing is left to do.
3. After the lock, `_deliver` gives each completed operation's outcome to its request. That runs the
   application's callbacks, which may make new requests.

The base class, in `csrc/executor.c`, does what is the same for every operation: it makes the
request, steps the coroutine, passes on its slices, and records the outcome. Whatever takes a
decision is in this file.
"""

import asyncio
import collections
import contextlib
import errno
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from gpuio._base.errors import ClosedError, DeadlineError, Error, ShortReadError, StalledError
from gpuio._base.options import Options
from gpuio._base.source import Source, SourceLike
from gpuio._core._records import RECENT_S, Executor, ScheduledSlice
from gpuio._core.fair_queue import PREEMPTION_WAIT_S, FairQueue
from gpuio._core.interface import CacheObserver, CoroutineFunction, Outcome
from gpuio._core.observe.log_buffer import DeferredLog
from gpuio._core.observe.stats import Stats
from gpuio._core.open_limit import OpenLimits
from gpuio._core.operation import Operation, report_later
from gpuio._core.operation_info import OperationCancelled, OperationInfo
from gpuio._core.reactor import Reactor
from gpuio._core.request import BlockingRequest
from gpuio._core.stalls import StallMonitor
from gpuio._core.states import CANCEL, CANCELLED, STALL, STOP, WaitingFor
from gpuio._core.timers import TimerHeap
from gpuio._core.unretrieved import RequestFuture, UnretrievedErrors
from gpuio._runtime import callbacks, fork
from gpuio._runtime.runtime import Runtime
from gpuio._runtime.signals import DeferSignals
from gpuio.device import DeviceResources
from gpuio.transports import File, Slice, Target, Transport
from gpuio.transports.registry import Registry, mangled_scheme

EARLY_DELIVERIES = 64
"""In each turn of the loop, this many awaits may take an outcome without waiting for the next."""
EARLY_S = 0.001
"""They may do so only for this long, since a task may do any amount of work between its awaits."""
PACED_DELIVERIES = 8
"""Beside urgent requests, other outcomes are delivered only this many at a time. Each wakes a task,
and an urgent request's task must wait for all the tasks that were woken before it."""

Environment: TypeAlias = Callable[["Dispatcher"], tuple[Runtime, Registry]]
"""Makes a context's runtime, and the registry of its transports."""

all_dispatchers = weakref.WeakSet["Dispatcher"]()
"""The dispatchers of this process's contexts."""


class _Queues(dict[Target, FairQueue]):
    def __missing__(self, target: Target) -> FairQueue:
        return self.setdefault(target, FairQueue(target))


class Dispatcher(Executor):
    """One context's core. It is the `Core` of features and the `Host` of transports, and those
    two protocols document the members that they name."""

    # Without slots, CPython looks up the methods of an object with this many attributes slowly.
    __slots__ = (
        *("options", "gpus", "runtime", "registry", "resolve", "launch", "lock", "reactor"),
        *("log", "cache_observer", "unretrieved", "unretrieved_saves", "resources", "stalls"),
        *("open_limits", "shutdown", "is_inherited", "_is_running", "_callback_state"),
        *("post", "watch", "stop_if_idle", "stalled_targets", "__dict__", "__weakref__"),
    )

    launch: Callable[..., Outcome]
    clock: Callable[[], float]
    resolve: Callable[[SourceLike | Source], tuple[Source, Transport]]

    def __init__(self, options: Options, environment: Environment) -> None:
        self.options = options
        self._make_lock()
        self.launch = self.submit
        self.loop: asyncio.AbstractEventLoop | None = None
        self.reactor = Reactor(self.call, self._callback_failed)
        self.post, self.watch = self.reactor.post, self.reactor.watch
        self.gpus = DeviceResources(options, self.watch)
        self.timers = TimerHeap()
        self.log = DeferredLog()
        self.stats = Stats(self.log)
        self.recorders: tuple[Callable[[OperationInfo, float], None], ...] = ()
        """Each is given every completed operation and the time, under the lock."""
        self.cache_observer: CacheObserver | None = None
        self.unretrieved = UnretrievedErrors()
        self.unretrieved_saves = UnretrievedErrors()
        self.resources: dict[Any, None] = {}
        self.shutdown: object = None
        """This keeps the context's `Shutdown` alive, to close a context that was dropped."""
        self.caller: Any = None
        """The operation that is being stepped, or whose slice is being started."""
        self.is_blocking = self.is_closing = self.is_inherited = False

        # These dicts serve as sets that keep their order, so that a simulation's seed replays.
        self.live: dict[Operation, None] = {}
        """The operations that are not yet complete."""
        self.stuck: dict[Operation, None] = {}
        """The operations that are complete, but whose coroutines have not ended."""
        self.changed_queues: dict[FairQueue, None] = {}
        """The queues that may have a slice to start or to preempt."""
        self.ready: collections.deque[Operation] = collections.deque()
        self.creating: dict[object, Operation] = {}
        """By name, the operations that are naming a new file if it is missing: see `list_ops`."""
        self.queues = _Queues()
        self.stalls = StallMonitor(self, self.live, self.request_stop)
        self.stop_if_idle, self.stalled_targets = self.stalls.stop_if_idle, self.stalls.targets

        self._completed: list[Operation] = []
        """The operations that have been completed since the log was last written."""
        self._outcomes: collections.deque[Operation] = collections.deque()
        self._urgent_outcomes: collections.deque[Operation] = collections.deque()
        """These two hold the complete operations whose requests have yet to be told."""
        self._deferred: list[Callable[[], object]] = []
        self._is_running = self._is_delivery_scheduled = False
        self._callback_state = threading.local()
        with self.lock:  # The environment may show this dispatcher to other threads.
            self.use_environment(*environment(self))
        all_dispatchers.add(self)
        fork.after_fork(self._after_fork)

    # Setting it up

    def use_environment(self, runtime: Runtime, registry: Registry) -> None:
        """Take time and threads from this runtime, and transports from this registry.

        The context will close this registry, and not the one that it had before.
        """
        self.runtime, self.clock = runtime, runtime.clock
        self.registry, self.resolve = registry, registry.resolve
        self._timer_at = math.inf
        self._urgent_at = -math.inf
        """When an urgent read or write was last completed."""
        # Queues remember times of the old clock. A transfer that is under way keeps its own queue.
        self.queues.clear()
        if not self.live:
            self.timers, self.open_limits = TimerHeap(), OpenLimits(runtime)
            self.stalls.forget_watched()

    def become_blocking(self) -> None:
        self.reactor.start_thread()
        self.loop, self.launch, self.is_blocking = self.reactor.loop, self._launch_blocking, True

    def move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self.loop:
            self.reactor.bind(loop)
            self.loop, self._loop_keyword = loop, {"loop": loop}
            self._timer_at, self._is_delivery_scheduled = math.inf, False

    def _make_lock(self) -> None:
        self.lock = threading.RLock()
        self._acquire, self._release = self.lock.acquire, self.lock.release

    def _after_fork(self) -> None:
        fork.leak(self)
        all_dispatchers.discard(self)
        self._make_lock()  # The thread that held the old one is not in this process.
        self.is_inherited = self.is_closing = True

    # Where events come in

    def _launch_blocking(
        self, op: Operation, function: CoroutineFunction, *args: object, cleanup: bool = False
    ) -> Outcome:
        """This is `launch` in a blocking context. In an async one, `launch` is just `submit`."""
        with DeferSignals() as signals:
            request = self.submit(op, function, *args, cleanup=cleanup)
            self._deliver()
            if not op.blocks_caller:
                return request
            try:
                return request._block(signals)
            finally:
                del request  # Its finalizer runs here, while signals are still deferred.

    def call(self, callback: Callable[[], object]) -> None:
        with self.lock:
            try:
                callback()
            except BaseException as error:
                self._callback_failed(error)
            self._run()
        self._deliver()

    def post_for(self, caller: Any, callback: Callable[[], None]) -> None:
        def call_for_caller() -> None:
            outer, self.caller = self.caller, caller
            try:
                callback()
            finally:
                self.caller = outer

        self.post(call_for_caller)

    def call_from_application(self, callback: Callable[[], object]) -> None:
        if not self.is_inherited:
            with DeferSignals() if self.is_blocking else contextlib.nullcontext():
                self.call(callback)

    def _callback_failed(self, error: BaseException) -> None:
        report_later(self, "A transport's callback", error)
        # The callback may have been about to report a slice, for which an operation would then wait
        # for ever. So each one that has slices in flight is stopped if its target falls silent.
        self.stop_if_idle(op for op in self.live if op.scheduled)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        self.timers.run_due(self.clock())

    # What the base class calls for a new operation, under the lock

    def _refuse(self, op: Operation) -> NoReturn:
        if self.is_inherited:
            raise ClosedError(f"{op.source} was opened before the fork: open it again")
        closed = "handle" if op.inflight is not None and op.inflight.closed else "context"
        raise ClosedError(f"{op.source}: the {closed} is closed")

    def _make_blocking_request(self, op: Operation) -> object:
        if op.blocks_caller and threading.current_thread() is self.reactor.thread:
            raise RuntimeError("a callback cannot block on its own context: pass wait=False")
        return op.request_classes[1](self) if op.request_classes else BlockingRequest(self)

    def _adopt_loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if loop is None:
            raise RuntimeError(
                "this context is async, and no event loop is running in this thread: "
                "for blocking calls, use gpuio.Context(blocking=True)"
            )
        if self.reactor.loop and not self.reactor.loop.is_closed():
            raise RuntimeError(
                "this context belongs to another event loop: "
                "to share one between threads, use gpuio.Context(blocking=True)"
            )
        self.move_to(loop)

    def _set_timer(self, op: Operation) -> None:
        if op.deadline <= op.submitted_at:
            self._on_deadline(op)
        elif op.deadline < math.inf:
            op.timer = self.timers.set(op.deadline, lambda: self._on_deadline(op))

    # Stopping operations, under the lock

    def _on_deadline(self, op: Operation) -> None:
        self.request_stop(op, DeadlineError(errno.ETIMEDOUT, "The deadline passed", op.source))

    def cancel(self, op: Operation) -> None:
        op.apply(CANCEL)
        self.request_stop(op, OperationCancelled())

    def request_stop(self, op: Operation, reason: BaseException) -> None:
        """Wake an operation so that it stops. It is given up if that takes `stall_timeout`."""
        op.apply(STOP)
        if op.stop_reason or op.is_complete:
            return
        op.stop_reason = reason
        self.timers.cancel(op.timer)
        self.stalls.give_up_later(op)
        op.wake()

    def give_up_on_stopping(self) -> None:
        def is_late(op: Operation) -> bool:
            return bool(op.stop_reason) and op.waiting_for is not WaitingFor.OPERATIONS

        def give_up() -> None:
            while late := list(filter(is_late, self.live)):
                for op in late:
                    self.stalls.give_up(op)
                self._run()

        self.call_from_application(give_up)

    # What the base class calls as an operation ends, under the lock

    def _on_change(self, op: Operation) -> None:
        if self.cache_observer:
            self.cache_observer.on_change(op)

    def _end_late(self, op: Operation) -> None:
        """Handle the end of a coroutine whose operation was complete already."""
        self.stuck.pop(op, None)
        self.stalls.on_late_end(op)
        op.wake_watchers()

    def _keep_failure(self, op: Operation, error: BaseException) -> None:
        if op.state is not CANCELLED:
            op.error = _for_the_application(error, op.source)
            if op.request:
                op.unretrieved.add_request(op.request)
            elif op.is_detached:
                op.unretrieved.add_dropped(op)
                if op.unretrieved is self.unretrieved:
                    self.log.failed_unretrieved(op.source, op.error)
        if op.inflight is not None and op.inflight.needs_every_write and op.verb == "write":
            op.inflight.check_write(op)

    # Running, under the lock

    def defer(self, callback: Callable[[], object]) -> None:
        self._deferred.append(callback)

    def _run(self) -> None:
        """Step the woken operations and start the queues' slices, until nothing is left to do."""
        if self._is_running:  # A finalizer or a signal's handler has interrupted this very loop.
            return
        self._is_running = True
        try:
            ready, changed, timers = self.ready, self.changed_queues, self.timers
            while ready or changed:
                self._step_ready()
                if changed:
                    now = self.clock()
                    if timers.due <= now:  # This comes first, so that nothing expired is started.
                        timers.run_due(now)
                    if not ready:
                        self._start_slices(changed.popitem()[0], now)
            if timers.due < self._timer_at:
                self._timer_at = timers.due
                self.reactor.set_timer(timers.due - self.clock(), self._on_timer)
        finally:
            self._is_running = False

    # Slices, under the lock

    def start_queued_slices(self) -> None:
        if self.timers.due > (now := self.clock()):
            for queue in list(self.changed_queues):
                self._start_slices(queue, now)

    def _start_slices(self, queue: FairQueue, now: float) -> None:
        if queue.preempted:
            self._stop_preempted(queue, now)
        while not self.ready and (slice_ := queue.take(now)):
            self.start_slice(slice_, now)

    def stop_slice(self, file: File, slice_: Slice, abandon: bool = False) -> None:
        """Ask a transport to stop a slice.

        If that raises, the slice may still be running. So its operation goes on waiting for the
        slice's report, and if it was cancelled and none comes, it ends as stalled.
        """
        try:
            if abandon:
                file.abandon(slice_)
            else:
                file.stop(slice_)
        except BaseException as error:
            report_later(self, "A transport's stop", error)

    def note_progress(self, target: str) -> None:
        self.stats.progress_notes[target] += 1

    def _on_slice_error(self, op: Operation, error: Exception) -> None:
        """`finished` calls this for a slice that has failed."""
        self.request_stop(op, error)
        if isinstance(error, StalledError):  # Any other end would say that the buffer is free.
            op.apply(STALL)
            op.stop_reason = error

    def _on_end_of_file(self, slice_: ScheduledSlice, moved: int) -> None:
        """`finished` calls this for a read that has met the end of its file."""
        entry = slice_.owner
        entry.end = min(entry.end, slice_.start + moved)
        entry.queue.truncate(entry, entry.end if entry.partial else 0)

    def _stop_preempted(self, queue: FairQueue, now: float) -> None:
        # The oldest is stopped first, because its transport is the nearest to beginning it.
        slices: list[Any] = queue.preempted[::-1]
        queue.preempted.clear()
        for slice_ in slices:
            if slice_ in slice_.owner.slices:
                self.stop_slice(slice_.owner.file, slice_)

        def stop_waiting() -> None:
            for slice_ in slices:
                queue.stop_awaiting(slice_)
            self.changed_queues[queue] = None

        self.timers.set(now + PREEMPTION_WAIT_S, stop_waiting)

    # After the lock

    def is_pacing(self) -> bool:
        is_on_its_loop = not self.is_blocking and asyncio._get_running_loop() is self.loop
        return is_on_its_loop and self.clock() - self._urgent_at < RECENT_S

    def _deliver_soon(self) -> None:
        """Deliver on the loop's next turn, unless an `await` does so first: see `delivery.c`."""
        assert self.loop
        self.loop.call_soon(self._deliver_on_turn)
        self._is_delivery_scheduled = True
        self._early_deliveries = PACED_DELIVERIES if self.is_pacing() else EARLY_DELIVERIES
        self._early_until = self.clock() + EARLY_S

    def _deliver_on_turn(self) -> None:
        self._is_delivery_scheduled = False
        self._deliver()

    def _deliver(self) -> None:
        if not (self._completed or self._outcomes or self._deferred or self.log.messages):
            return
        with self.lock:
            if self._is_running:
                return
            is_paced = len(self._outcomes) > PACED_DELIVERIES and self.is_pacing()
            ops = self._take_outcomes(PACED_DELIVERIES if is_paced else None)
            completed, self._completed = self._completed, []
            deferred, self._deferred = self._deferred, []
        if is_paced and not self._is_delivery_scheduled:
            self._deliver_soon()
        self.log.flush(completed)
        for callback in deferred:
            self.run_callback("A callback", callback)
        self._deliver_each(ops)

    def _report_undelivered(self, request: RequestFuture, error: BaseException) -> None:
        # A request whose loop has been closed is done, but cannot tell its callbacks.
        if not (isinstance(error, RuntimeError) and request.done()):
            callbacks.report("Finishing a request", error)

    def run_callback(self, what: str, callback: Callable[..., object], *args: object) -> None:
        state = self._callback_state
        before, state.is_in_callback = getattr(state, "is_in_callback", False), True
        try:
            with DeferSignals.hidden():
                callbacks.call(what, callback, *args)
        finally:
            state.is_in_callback = before

    def check_may_wait(self) -> None:
        if self.is_inherited:
            raise RuntimeError("this request was made before the fork, and is the parent's")
        is_in_callback = getattr(self._callback_state, "is_in_callback", False)
        if is_in_callback or threading.current_thread() is self.reactor.thread:
            raise RuntimeError("a callback cannot wait for a request: it would wait for itself")


def _for_the_application(error: BaseException, source: str) -> BaseException:
    """Name the source as it was given, and leave out frames that say nothing to the caller."""
    if isinstance(error, OSError | Error):
        error.__traceback__ = error.__context__ = None
    if isinstance(error, OSError) and error.errno is not None:
        error.filename = source
        if error.errno == errno.ENOENT and (scheme := mangled_scheme(source)):
            error.strerror = (
                f"No such local file. Give a URI that starts with {scheme}:// as a str, because "
                "pathlib.Path drops one of its slashes"
            )
            error.args = error.errno, error.strerror
    elif isinstance(error, ShortReadError):
        error.filename = error.filename or source
    return error
