"""What the application holds of an operation: a future of asyncio's, or of concurrent.futures."""

import asyncio
import concurrent.futures
import functools
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from gpuio._base.priority import Priority, as_priority
from gpuio._core import protection
from gpuio._core._records import EarlyDelivery, set_usual_request_class
from gpuio._core.blocking_future import BlockingFuture
from gpuio._core.observe.log_buffer import FAILED_UNRETRIEVED
from gpuio._core.operation import Operation
from gpuio._core.operation_info import Status
from gpuio._core.states import CANCELLED, DISCARD, DONE, STALLED
from gpuio._runtime.callbacks import log
from gpuio._runtime.finalizers import DropGuard
from gpuio._runtime.signals import DeferSignals
from gpuio.transports import Route

T = TypeVar("T")

_NO_MESSAGE = object()


if TYPE_CHECKING:  # `create_task` takes a request, and a type checker must know that.

    class _RequestBase(Coroutine[Any, Any, T]):
        def send(self, value: Any, /) -> Any: ...
        def throw(self, error: Any, /, *_: Any) -> Any: ...
        def close(self) -> None: ...
        def __await__(self) -> Generator[Any, None, T]: ...
else:
    _RequestBase = Generic


class Request(_RequestBase[T]):
    """A call that is under way. Once it is done, nothing touches its buffer.

    A request of an async context is an asyncio future: await it for its result, or give it to
    `create_task` or a `TaskGroup`. One that has nothing to wait for, such as a small cached read,
    may be awaited without the loop running in between. A request of a blocking context, made with
    `wait=False`, is a `concurrent.futures.Future`, and any thread may use it. A request keeps its
    buffer alive until it is done.

    `cancel()` only asks the request to stop. The request is done once it has stopped, and then
    raises `CancelledError`, however the IO ended. So a task that is cancelled while it awaits a
    request, as by `asyncio.timeout`, goes on only when the buffer is free. The one exception is
    `StalledError`, which says that the target does not answer and may still touch the buffer.

    Some of asyncio's helpers can return before their futures are done: `wait`, `as_completed`, a
    plain `gather` when one fails, and Python 3.11's `wait_for` when it is cancelled twice. Prefer
    the call's own `timeout`, a `TaskGroup`, or `gather(..., return_exceptions=True)`.
    `asyncio.wait` takes a request for a coroutine, so give it `create_task(request)`.

    Example:
        ```python
        request = ctx.read("data.bin", bytearray(1 << 20), priority="background")
        request.promote("urgent")  # Something needs the bytes after all.
        assert await request == request.transferred == 1 << 20
        assert request.state == "done"
        ```
    """

    __slots__ = ()

    _operation: Operation

    # Each subclass inherits these from its kind of future, or defines them.

    def done(self) -> bool:
        """Return whether the request has ended, so that nothing touches its buffer."""
        raise NotImplementedError

    def cancel(self) -> bool:
        """Ask the request to stop, and return without waiting for that.

        Returns:
            False if it is too late, because the request has ended in another way.
        """
        raise NotImplementedError

    def cancelled(self) -> bool:
        """Return whether the request has ended as cancelled."""
        raise NotImplementedError

    def result(self, timeout: float | None = None) -> T:
        """Return the request's result, or raise its failure.

        Args:
            timeout: The most seconds to wait, in a blocking context. The request goes on if they
                pass. An async context's request takes no timeout, and must be done already.

        Raises:
            CancelledError: The request was cancelled.
            TimeoutError: The timeout has passed.
        """
        raise NotImplementedError

    def exception(self) -> BaseException | None:
        """Return the request's failure, or None if it has succeeded. It waits as `result` does."""
        raise NotImplementedError

    def add_done_callback(self, callback: Callable[[Self], object], /) -> None:
        """Call back with the request once it is done.

        Args:
            callback: It runs on the context's event loop, or in a blocking context on any thread.
                There it may make requests only with `wait=False`, and waiting for anything of
                gpuio's raises `RuntimeError`. What it raises, even `SystemExit`, is only logged.
        """
        raise NotImplementedError

    def _deliver(self) -> None:
        """Take the outcome of the complete operation, and run the done callbacks."""
        raise NotImplementedError

    def _is_unretrieved(self) -> bool:
        """Whether nobody has retrieved the failure, and nobody is waiting for it."""
        raise NotImplementedError

    @property
    def id(self) -> int:
        """The request's number in this process, as logs and traces show it."""
        return self._operation.id

    @property
    def nbytes(self) -> int:
        """How many bytes were asked for."""
        return self._operation.nbytes

    @property
    def transferred(self) -> int:
        """How many bytes have moved so far."""
        with DeferSignals(), self._operation.core.lock:
            return self._operation.transferred

    @property
    def user_data(self) -> object:
        """The value of the call's keyword `user_data`. It may be set later, too."""
        return self._operation.user_data

    @user_data.setter
    def user_data(self, value: object) -> None:
        self._operation.user_data = value

    @property
    def route(self) -> Route | None:
        """The way that the bytes take, or None until the source is open."""
        scheduled = self._operation.scheduled
        return scheduled.transfer.route if scheduled else self._operation.route

    @property
    def state(self) -> Status:
        """One of "queued", "running", "done", "failed" and "cancelled"."""
        if not self.done():
            return "queued" if self._operation.started_at is None else "running"
        if self.cancelled():
            return "cancelled"
        return "failed" if self._operation.error else "done"

    def promote(self, priority: Priority | str) -> None:
        """Move what is left of the request to a higher priority class.

        Args:
            priority: The new class. The request's own class, or a lower one, changes nothing.

        Raises:
            ValueError: There is no such class.
        """
        op = self._operation
        op.core.call_from_application(
            functools.partial(op.promote, as_priority(priority, op.source))
        )

    def __repr__(self) -> str:
        return f"<gpuio.Request {self.id} {self._operation.source!r} {self.state}>"


class AsyncRequest(EarlyDelivery, asyncio.Future[T], Request[T]):  # type: ignore[misc]
    """A future whose `cancel` only asks, so that a cancelled task waits until its buffer is free.

    With `send`, `throw` and `close` it is a coroutine too, which `create_task` demands.
    """

    __slots__ = ("_message", "_operation")

    __repr__ = Request.__repr__

    _waiter_was_cancelled = False

    def cancel(self, msg: object = _NO_MESSAGE) -> bool:
        """Ask the request to stop. Return False if it is done already."""
        if self.done():
            return False
        op = self._operation
        if msg is _NO_MESSAGE:
            msg = None
        elif op.is_protected and _a_task_is_being_cancelled(self.get_loop()):
            # A task passes its own cancel on to the future that it awaits, always with a message
            # or None. If the future refuses, the task is cancelled as soon as the future is done.
            self._waiter_was_cancelled = True
            protection.cancel_unless_protected(op)
            return False
        self._message = msg
        if op.is_complete:
            op.apply(DISCARD)
        op.core.call_from_application(functools.partial(op.core.cancel, op))
        return True

    def send(self, _: None) -> Self:
        if self.done():
            raise StopIteration(self.result())
        self._asyncio_future_blocking = True
        return self

    def throw(self, error: BaseException | type[BaseException], *_: object) -> Self:
        # A task that is cancelled before its first step has not yet seen this object as a future.
        if isinstance(error, asyncio.CancelledError) and self.cancel(next(iter(error.args), None)):
            return self.send(None)
        raise error

    def close(self) -> None:
        if not self._operation.is_protected:
            self.cancel()

    def _deliver(self) -> None:
        op = self._operation
        if op.state is DONE:
            self.set_result(op.result)  # type: ignore[arg-type]
        elif op.state is CANCELLED:
            super().cancel(getattr(self, "_message", None))
        elif op.state is STALLED:
            self._fail_and_cancel_waiters_again()
        else:
            if self._waiter_was_cancelled:  # That task takes the error, but raises CancelledError.
                _report_unretrieved(op)
            self._fail()

    def _fail_and_cancel_waiters_again(self) -> None:
        """Fail with StalledError, and renew the cancel of each task that awaits this request.

        That error takes the place of the task's CancelledError, so the cancel would be lost.
        """
        loop = self.get_loop()
        tasks = [t for t in asyncio.all_tasks(loop) if getattr(t, "_fut_waiter", None) is self]
        self._fail()
        for task in tasks:
            loop.call_soon(_renew_cancellation, task)

    def _is_unretrieved(self) -> bool:
        return self._log_traceback if self.done() else not self._callbacks

    def _fail(self) -> None:
        assert self._operation.error
        self.__class__ = _with_finalizer(type(self))
        self.set_exception(self._operation.error)


set_usual_request_class(AsyncRequest)


@functools.cache
def _with_finalizer(kind: type[AsyncRequest[Any]]) -> type[AsyncRequest[Any]]:
    """Return the class that a request changes to when it fails, to report an unretrieved failure.

    Other requests have no `__del__`. It would slow each small read, and lose a Ctrl-C in it.
    """

    def report_if_unretrieved(request: AsyncRequest[Any]) -> None:
        if request._log_traceback:
            request._operation.unretrieved.add_dropped(request._operation)
            kind.__del__(request)

    return type(kind.__name__, (kind,), {"__slots__": (), "__del__": report_if_unretrieved})


def _a_task_is_being_cancelled(loop: asyncio.AbstractEventLoop) -> bool:
    return any(task.cancelling() for task in asyncio.all_tasks(loop))


def _renew_cancellation(task: asyncio.Task[Any]) -> None:
    if task.cancelling() and task.cancel():
        task.uncancel()  # It is the same request to cancel, so the task's count must not grow.


class CancelledError(concurrent.futures.CancelledError, asyncio.CancelledError):
    """What a cancelled blocking request raises, whichever of the two the caller catches."""


class BlockingRequest(BlockingFuture[T], Request[T]):
    """A request of a blocking context."""

    __repr__ = Request.__repr__

    _retrievers = 0
    """How many calls have retrieved the outcome, or are waiting for it."""
    _unretrieved_report: DropGuard | None = None
    """It is set once the request has failed. Unless it is cancelled, it reports the failure."""

    def cancel(self) -> bool:
        """Ask the request to stop. Return False if it has ended in another way."""
        op = self._operation
        op.core.call_from_application(functools.partial(op.core.cancel, op))
        return op.is_cancelled

    def running(self) -> bool:
        return self.state == "running"

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with DeferSignals():
            self._retrievers += 1
            try:
                error = BlockingFuture.exception(self, timeout)
            except concurrent.futures.CancelledError:
                raise CancelledError(f"{self._operation.source}: cancelled") from None
            except BaseException:
                self._retrievers -= 1
                raise
            if self._unretrieved_report:
                self._unretrieved_report.cancel()
            return error

    def promise_retrieval(self) -> None:
        """Promise that the outcome will be retrieved, so that a close does not raise it."""
        self._retrievers += 1

    def _block(self, signals: DeferSignals) -> T:
        """Wait for the result, for a blocking call.

        Ctrl-C cancels the request unless it is protected, and is raised once the request has ended.
        A second Ctrl-C is raised at once.
        """
        op = self._operation
        self._retrievers = 1
        try:
            self._wait(signals)
        except BaseException:
            self._retrievers = 0  # If the request stalls, closing the context must raise that.
            protection.cancel_unless_protected(op)
            # An earlier Ctrl-C may have led to this call, as it does to the close of a context.
            protection.cancel_all_if_pressed_twice(op.core)
            try:
                self._wait(signals)
            except BaseException:
                protection.cancel_all(op.core)
                op.core.give_up_on_stopping()
                raise
            raise
        try:
            return op.result if op.state is DONE else self.result()  # type: ignore[return-value]
        finally:
            # The caller never gets this request, and its frames would keep the buffer in a cycle.
            self._exception = op.error = None

    def _deliver(self) -> None:
        op = self._operation
        if op.state is DONE:
            self.set_result(op.result)  # type: ignore[arg-type]
        elif op.state is CANCELLED:
            concurrent.futures.Future.cancel(self)
            self.set_running_or_notify_cancel()
        else:
            self._unretrieved_report = DropGuard(functools.partial(_report_unretrieved, op))
            self.set_exception(op.error)

    def _is_unretrieved(self) -> bool:
        return not self._retrievers


def request_classes_for(base: type[Request[Any]]) -> tuple[type, type]:
    """Return an async and a blocking subclass of `base`, for `Operation.request_classes`."""
    name = base.__name__
    return type(name, (base, AsyncRequest), {}), type(name, (base, BlockingRequest), {})


def _report_unretrieved(op: Operation) -> None:
    op.unretrieved.add_dropped(op)
    # The logger would take a Ctrl-C for a handler's failure, and only print it.
    with DeferSignals():
        log.error(FAILED_UNRETRIEVED, op.source, op.error)
