"""The heart of a context: it steps operations, and drives each target's queue.

Every event takes the same course. Under the lock, it changes some state, and `_run` then steps
the operations that were woken and feeds the queues that changed, until all is quiet. After the
lock, `_deliver` settles the requests that were concluded, which runs the application's callbacks.
"""

import asyncio
import collections
import contextlib
import errno
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from gpuio import _foreign, _gate
from gpuio._alarms import Alarms
from gpuio._errors import ClosedError, DeadlineError, Error, StalledError
from gpuio._express import Express
from gpuio._failures import Failures
from gpuio._interrupts import HeldBack
from gpuio._journal import Journal
from gpuio._operation import LEAVE, Interrupted, Operation, Steps, StepsOf
from gpuio._options import Options
from gpuio._priority import Priority
from gpuio._reactor import Reactor
from gpuio._request import AsyncRequest, BlockingRequest, Request
from gpuio._scheduler import RETURN_S, Grant, Job, Queue
from gpuio._stats import Stats
from gpuio._watchdog import Watchdog
from gpuio.device import Gpus
from gpuio.transports import File, Slice, Target


class Move(Job):
    """A job, with what the dispatcher needs to carry out its grants."""

    __slots__ = ("end", "file", "operation", "partial", "queue")

    operation: Operation
    file: File
    queue: Queue
    partial: bool
    end: int
    """The position at which the object ended, or the transfer's size."""


class Listener(Protocol):
    """The hook of on-demand arrays. It is called under the lock."""

    def before_write(self, operation: Operation) -> None:
        """An operation is about to write to the file that its `changes` names."""

    def on_change(self, operation: Operation) -> None:
        """An operation that has `changes` has ended, well or not. Nobody has been told yet."""

    def on_new_name(self) -> None:
        """A region has been exposed or mapped, which may have given a name its object."""

    def on_closing(self) -> None: ...
    def on_closed(self) -> None:
        """This alone is called without the lock."""

    def update_stats(self) -> None: ...
    def memory_bytes(self) -> int: ...


class _Queues(dict[Target, Queue]):
    def __missing__(self, target: Target) -> Queue:
        return self.setdefault(target, Queue(target))


class Dispatcher:
    # Without slots, CPython looks up the methods of an object with this many attributes slowly.
    __slots__ = (
        *("options", "clock", "lock", "reactor", "watch", "post", "thread", "gpus", "alarms"),
        *("journal", "stats", "recorders", "listener", "failures", "save_failures"),
        *("watchdog", "caller", "closing"),
        *("inherited", "live", "stuck", "ready", "changed", "stalled", "queues", "_gates"),
        *("_concluded", "_news", "_running", "_delivery_is_due", "_timer_at", "_calling_back"),
        *("__dict__", "__weakref__"),
    )

    def __init__(self, options: Options) -> None:
        self.options = options
        self.clock: Callable[[], float] = time.monotonic
        self.lock = threading.RLock()
        self.reactor = Reactor(self._handle_event, self._callback_failed)
        self.watch, self.post = self.reactor.watch, self.reactor.post
        self.thread: threading.Thread | None = None
        """The loop's thread, in a blocking context."""
        self.gpus = Gpus(options, self.watch)
        self.alarms = Alarms()
        self.journal = Journal()
        self.stats = Stats(self.journal)
        self.recorders: tuple[Callable[[Operation, float], None], ...] = ()
        """Each is told of every conclusion and its time, under the lock."""
        self.listener: Listener | None = None
        self.failures = Failures()
        self.save_failures = Failures()
        """The failures of saves are kept apart, because the next save raises them too."""
        self.watchdog = Watchdog(self)
        self.caller: Any = None
        """The operation that is being stepped, or whose slice is being started."""
        self.closing = False
        self.inherited = False
        """This is a forked child's copy, which can do nothing."""

        self.live: dict[Operation, None] = {}
        """The operations that are not yet concluded."""
        self.stuck: dict[Operation, None] = {}
        """Those that are concluded, and whose steps have still not ended."""
        self.ready: collections.deque[Operation] = collections.deque()
        self.changed: dict[Queue, None] = {}  # not a set, whose order no seed replays
        self.stalled: dict[str | None, set[Operation]] = {}
        """The targets that do not answer, and what is stuck on each."""
        self.queues = _Queues()
        self._gates: dict[tuple[str, Priority, _gate.Kind], _gate.Gate] = {}
        self._concluded: list[Operation] = []
        self._news: list[Callable[[], object]] = []
        self._running = self._delivery_is_due = False
        self._timer_at = math.inf
        self._calling_back = threading.local()

    def become_blocking(self) -> None:
        self.reactor.start_thread()
        self.thread = self.reactor.thread

    def move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self.reactor.loop:
            self.reactor.bind(loop)
            self._timer_at, self._delivery_is_due = math.inf, False

    def use_clock(self, clock: Callable[[], float]) -> None:
        self.clock, self._timer_at = clock, math.inf
        self.queues.clear()  # they remember times; a job that is under way keeps its own
        if not self.live:
            self.alarms, self.watchdog, self._gates = Alarms(), Watchdog(self), {}

    def gate(self, target: str, priority: Priority, kind: _gate.Kind) -> _gate.Gate:
        key = (target, priority, kind)
        return self._gates.get(key) or self._gates.setdefault(key, _gate.Gate(_gate.places()))

    def look_at_live(self) -> list[Operation]:
        """From any thread. In one step, since an express read takes no lock."""
        return list(self.live)

    def check_may_wait(self) -> None:
        """Raise if this thread's wait for a request of a blocking context might never end."""
        if self.inherited:
            raise RuntimeError("this request was made before the fork, and is the parent's")
        if threading.current_thread() is self.thread or getattr(self._calling_back, "now", False):
            raise RuntimeError("a callback cannot wait for a request: it would wait for itself")

    def run_callback(self, what: str, callback: Callable[..., object], *arguments: object) -> None:
        """Call the application back, on a thread that may have more requests to finish."""
        before, self._calling_back.now = getattr(self._calling_back, "now", False), True
        try:
            with HeldBack.hidden():
                _foreign.call(what, callback, *arguments)
        finally:
            self._calling_back.now = before

    # Events

    def launch(
        self, operation: Operation, steps: StepsOf, *arguments: object, cleanup: bool = False
    ) -> Any:
        """Begin `steps(operation, *arguments)`. Gives its request, or a blocking call's result."""
        if self.thread:
            return self._launch_blocking(operation, steps, arguments, cleanup)
        request = self._launch(operation, steps, arguments, cleanup)
        if (self._concluded or self._news) and not self._delivery_is_due:
            self._deliver_soon()
        return request

    def call(self, callback: Callable[[], object]) -> None:
        with self.lock:
            try:
                callback()
            finally:
                self._run()
        self._deliver()

    def _handle_event(self, callback: Callable[[], object]) -> None:
        """As `call`, for the loop. The callback may be a transport's, and may raise anything."""
        with self.lock:
            try:
                callback()
            except BaseException as error:
                self._callback_failed(error)
            self._run()
        self._deliver()

    def cancel(self, operation: Operation) -> bool:
        self._call_for_application(lambda: self.withdraw(operation))
        return operation.cancelled

    def promote(self, operation: Operation, priority: Priority) -> None:
        def raise_class() -> None:
            if priority < operation.priority and not operation.concluded:
                operation.priority = priority
                operation.wake()

        self._call_for_application(raise_class)

    def cancel_unless_protected(self, operation: Operation) -> None:
        """For a waiter that was interrupted. A protected operation is stopped only if it stalls."""

        def ask() -> None:
            if operation.is_protected:
                self.watchdog.watch([operation])
            else:
                self.withdraw(operation)

        self._call_for_application(ask)

    def lose_patience(self) -> None:
        """Give up now on whatever has been asked to stop, for a user who will wait no longer."""

        def give_up() -> None:
            while late := [op for op in self.live if op.reason and not op.outlasting]:
                for operation in late:
                    self._give_up(operation)
                self._run()

        self._call_for_application(give_up)

    def _call_for_application(self, callback: Callable[[], object]) -> None:
        if self.inherited:
            return
        with HeldBack() if self.thread else contextlib.nullcontext():
            self.call(callback)

    def _launch(
        self, operation: Operation, steps: StepsOf, arguments: tuple[object, ...], cleanup: bool
    ) -> Any:
        with self.lock:
            request = self._admit(operation, cleanup)
            self.begin(operation, steps(operation, *arguments), request)
            if self.ready or self.changed or self.alarms.due < self._timer_at:
                self._run()
        return request

    def _launch_blocking(
        self, operation: Operation, steps: StepsOf, arguments: tuple[object, ...], cleanup: bool
    ) -> Any:
        with HeldBack() as interrupts:
            request = self._launch(operation, steps, arguments, cleanup)
            self._deliver()
            if not operation.wait:
                return request
            try:
                return request._see_through(interrupts)
            finally:
                del request  # here, since Python would ignore an interrupt in its finaliser

    # Under the lock

    def begin(self, operation: Operation, steps: Steps, request: Request[Any] | None) -> None:
        operation.steps, operation.request = steps, request
        self.enlist(operation)
        self._step(operation)

    def enlist(self, operation: Operation) -> None:
        self.live[operation] = None
        if operation.group is not None:
            operation.group.add(operation)
        if operation.deadline <= operation.began:
            self._expire(operation)
        elif operation.deadline < math.inf:
            operation.alarm = self.alarms.set(operation.deadline, lambda: self._expire(operation))

    def start(self, grant: Grant, now: float) -> None:
        move: Any = grant.job
        if move.operation.started is None:
            move.operation.started = now
        outer, self.caller = self.caller, move.operation
        try:
            move.file.start(grant)
        except Exception as error:
            self.finished(grant, 0, False, error)
        finally:
            self.caller = outer

    def stop(self, file: File, piece: Slice, abandon: bool = False) -> None:
        """Ask a transport to stop a slice.

        If that raises, the slice may still be running. So its request goes on waiting for the
        slice's report, and if it was cancelled and none comes, it ends as stalled.
        """
        try:
            if abandon:
                file.abandon(piece)
            else:
                file.stop(piece)
        except BaseException as error:
            self.report_later("A transport's stop", error)

    def moved(self, file: File, piece: Slice) -> int:
        """How much of a slice in flight is done, or 0 if its transport fails to tell."""
        try:
            return file.moved(piece)
        except Exception as error:
            self.report_later("A transport's count of moved bytes", error)
            return 0

    def report_later(self, what: str, error: BaseException) -> None:
        """Log, after the lock, an exception that belongs to no request."""
        self.tell(functools.partial(_foreign.report, what, error))

    def _callback_failed(self, error: BaseException) -> None:
        """The callback may have been about to report a slice, for which a request would then wait
        for ever. So each request that is moving bytes is stopped once its target falls silent."""
        self.report_later("A transport's callback", error)
        self.watchdog.watch(op for op in self.live if op.move or type(op.steps) is Express)

    def finished(self, piece: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        grant: Any = piece
        if type(grant) is Express:
            grant.finish(moved, error)
            return
        move: Move = grant.job
        move.operation.moved += moved
        move.queue.finish(grant, moved)
        if error:
            self.interrupt(move.operation, error)
            if isinstance(error, StalledError):  # any other end would say that the buffer is free
                move.operation.stalled, move.operation.reason = True, error
        elif at_end:
            move.end = min(move.end, piece.start + moved)
            move.queue.cut(move, move.end if move.partial else 0)
        if not move.grants and not move.todo:
            self.ready.append(move.operation)
        self.changed[move.queue] = None

    def withdraw(self, operation: Operation) -> None:
        if not operation.concluded:
            operation.cancelled = True
            self.interrupt(operation, Interrupted())

    def interrupt(self, operation: Operation, reason: BaseException) -> None:
        """Ask an operation to stop, and give up on it if it has not after `stall_timeout`."""
        if operation.reason or operation.concluded:
            return
        operation.reason = reason
        self.alarms.cancel(operation.alarm)
        self._give_up_later(operation)
        operation.wake()

    def end(self, operation: Operation, result: object, error: BaseException | None) -> None:
        """Nothing touches the operation's buffers any more."""
        operation.steps = operation.reason = None
        if operation.changes and self.listener:
            self.listener.on_change(operation)
        for transfer in operation.transfers:
            transfer.keep = None
        if operation.group is not None:
            operation.group.discard(operation)
        if not operation.concluded:
            self.conclude(operation, result, error)
            operation.watchers = ()  # A watcher's error would keep its caller's frames alive.
            return
        self.stuck.pop(operation, None)
        if stuck := self.stalled.get(operation.target):
            stuck.discard(operation)
            if not stuck:
                del self.stalled[operation.target]
                self.journal.recovered(operation.target)
        for watcher in operation.watchers:
            watcher.wake()

    def conclude(self, operation: Operation, result: object, error: BaseException | None) -> None:
        operation.concluded = True
        operation.result = result
        del self.live[operation]
        if operation.steps:
            self.stuck[operation] = None
        if operation.alarm:
            self.alarms.cancel(operation.alarm)
        if error:
            self._note_failure(operation, error)
        for watcher in operation.watchers:
            watcher.wake()
        self._account(operation)

    def conclude_at_once(self, operation: Operation) -> None:
        """For a success that was never enlisted."""
        operation.concluded = True
        self._account(operation)
        if not self._delivery_is_due:
            self._deliver_soon()

    def tell(self, news: Callable[[], object]) -> None:
        """Have this called after the lock, before any request that is concluded later is done."""
        self._news.append(news)

    def feed_now(self) -> None:
        """For a step that has queued slices, and has more to do before it pauses."""
        if self.alarms.due > (now := self.clock()):
            for queue in list(self.changed):
                self._feed(queue, now)

    def keep_timer(self) -> None:
        if self.alarms.due < self._timer_at:
            self._timer_at = self.alarms.due
            self.reactor.set_timer(self._timer_at - self.clock(), self._on_timer)

    def _note_failure(self, operation: Operation, error: BaseException) -> None:
        if operation.stalled or not operation.cancelled:
            operation.error = _for_the_application(error, operation.source)
            if operation.request:
                operation.failures.add(operation.request)
            elif operation.unattended:  # now, since its steps may outlast a close
                operation.failures.adopt(operation)
                if operation.failures is self.failures:
                    self.journal.failed_unseen(operation.source, operation.error)
        group = operation.group
        if group is not None and group.is_strict and operation.verb == "write":
            group.note_write(operation)

    def _account(self, operation: Operation) -> None:
        now = self.clock()
        if operation.target:
            self.stats.record(operation, operation.target, now)
        for recorder in self.recorders:
            recorder(operation, now)
        self._concluded.append(operation)

    def _admit(self, operation: Operation, cleanup: bool) -> Any:
        if self.closing and not cleanup:
            if self.inherited:
                raise ClosedError(f"{operation.source} was opened before the fork: open it again")
            raise ClosedError(f"{operation.source}: the context is closed")
        if operation.group is not None and operation.group.closed:
            raise ClosedError(f"{operation.source}: the handle is closed")
        request: Request[Any]
        for_async, for_blocking = operation.request_kinds or (AsyncRequest, BlockingRequest)
        if self.thread:
            if operation.wait and threading.current_thread() is self.thread:
                raise RuntimeError("a callback cannot block on its own context: pass wait=False")
            request = for_blocking(self)
        else:
            loop = asyncio._get_running_loop()
            if loop is None or loop is not self.reactor.loop:
                self._bind(loop)
            request = for_async(loop=loop)
        request._operation = operation
        return request

    def _bind(self, loop: asyncio.AbstractEventLoop | None) -> None:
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

    def _step(self, operation: Operation) -> None:
        if operation.steps is None:
            return
        result = error = None
        outer, self.caller = self.caller, operation
        try:
            operation.steps.send(None)
            return
        except StopIteration as end:
            result = end.value
        except BaseException as raised:
            error = raised
        finally:
            self.caller = outer

        self.end(operation, result, error)
        del error  # Its traceback has this frame, and that cycle would hold the callers' frames.

    def _run(self) -> None:
        if self._running:  # a finaliser or a signal handler has called in; the outer run goes on
            return
        self._running = True
        try:
            ready, changed, alarms = self.ready, self.changed, self.alarms
            while ready or changed:
                while ready:
                    self._step(ready.popleft())
                if changed:
                    now = self.clock()
                    if alarms.due <= now:  # first, so that what has expired is never started
                        alarms.ring(now)
                    if not ready:
                        self._feed(changed.popitem()[0], now)
            self.keep_timer()
        finally:
            self._running = False

    def _feed(self, queue: Queue, now: float) -> None:
        if queue.recalled:
            self._recall(queue, now)
        while not self.ready and (grant := queue.take(now)):
            self.start(grant, now)

    def _recall(self, queue: Queue, now: float) -> None:
        grants: list[Any] = queue.recalled[::-1]  # the oldest first: it is nearest to being begun
        queue.recalled.clear()
        for grant in grants:
            if grant in grant.job.grants:
                self.stop(grant.job.file, grant)

        def go_on() -> None:
            for grant in grants:
                queue.stop_awaiting(grant)
            self.changed[queue] = None

        self.alarms.set(now + RETURN_S, go_on)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        self.alarms.ring(self.clock())

    def _expire(self, operation: Operation) -> None:
        error = DeadlineError(errno.ETIMEDOUT, "The deadline passed", operation.source)
        self.interrupt(operation, error)

    def _give_up_later(self, operation: Operation) -> None:
        """A context's close gets more time while a protected operation is under way, since the
        program may end once the close has. The watchdog stops such an operation if it stalls."""
        is_excused = operation.verb == LEAVE and any(other.is_protected for other in self.live)
        then = self._give_up_later if is_excused else self._give_up
        patience_ends = self.clock() + self.options.stall_timeout
        operation.alarm = self.alarms.set(patience_ends, lambda: then(operation))

    def _give_up(self, operation: Operation) -> None:
        operation.stalled = True
        error = StalledError(
            f"{operation.source}: no answer {self.options.stall_timeout:g} s after the request "
            "was stopped. Its buffer may still be read or written, and must not be used again"
        )
        self.conclude(operation, None, error)
        if not operation.target or operation.fenced:
            return
        if operation.target not in self.stalled:
            self.journal.stalled(operation.target, operation.source)
            for other in list(self.live):
                if other.target == operation.target and not other.outlasting:
                    self.interrupt(other, self.stalled_error(other))
        self.stalled.setdefault(operation.target, set()).add(operation)

    def stalled_error(self, operation: Operation) -> StalledError:
        return StalledError(f"{operation.source}: {operation.target} does not answer")

    # After the lock

    def _deliver_soon(self) -> None:
        """Not now: a task that awaits one cached read after another would never yield."""
        assert self.reactor.loop
        self._delivery_is_due = True
        self.reactor.loop.call_soon(self._deliver)

    def _deliver(self) -> None:
        self._delivery_is_due = False
        if not self._concluded and not self._news and not self.journal.notices:
            return
        with self.lock:
            if self._running:
                return
            operations, self._concluded = self._concluded, []
            news, self._news = self._news, []
        self.journal.write(operations)
        for each in news:
            self.run_callback("A callback", each)
        for operation in operations:
            request, operation.request = operation.request, None
            if request:
                try:
                    request._settle()
                except BaseException as error:
                    # A request whose loop has been closed is done, but cannot tell its callbacks.
                    if not (isinstance(error, RuntimeError) and request.done()):
                        _foreign.report("Finishing a request", error)


def _for_the_application(error: BaseException, source: str) -> BaseException:
    """Name the source as it was given, and leave out frames that say nothing to the caller."""
    if isinstance(error, OSError | Error):
        error.__traceback__ = error.__context__ = None
    if isinstance(error, OSError) and error.errno is not None:
        error.filename = source
    return error
