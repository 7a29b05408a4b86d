"""What the application holds of a request."""

import asyncio
import concurrent.futures
import functools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from gpuio import _protection
from gpuio._blocking_future import BlockingFuture
from gpuio._finalizers import DropGuard
from gpuio._foreign import log
from gpuio._interrupts import HeldBack
from gpuio._journal import FAILED_UNSEEN
from gpuio._operation import Operation, State
from gpuio._priority import Priority, as_priority
from gpuio.transports import Route

T = TypeVar("T")

_NO_MESSAGE = object()


class Request(Generic[T]):
    """A call that is under way. Once it is done, nothing touches its buffer.

    One from an async context is an asyncio future. One from a blocking context is a
    `concurrent.futures.Future`, and may be used from any thread.
    """

    __slots__ = ()

    _operation: Operation

    if TYPE_CHECKING:

        def done(self) -> bool: ...
        def cancel(self) -> bool: ...
        def cancelled(self) -> bool: ...
        def result(self, timeout: float | None = None) -> T: ...
        def exception(self) -> BaseException | None: ...
        def add_done_callback(self, callback: Callable[[Self], object], /) -> None: ...
        def __await__(self) -> Generator[Any, None, T]: ...
        def _settle(self) -> None: ...
        def _is_unseen(self) -> bool: ...

    @property
    def id(self) -> int:
        return self._operation.id

    @property
    def nbytes(self) -> int:
        """How many bytes were asked for."""
        return self._operation.nbytes

    @property
    def transferred(self) -> int:
        """How many have moved so far."""
        with HeldBack(), self._operation.dispatcher.lock:
            return self._operation.transferred

    @property
    def user_data(self) -> Any:
        return self._operation.user_data

    @user_data.setter
    def user_data(self, value: object) -> None:
        self._operation.user_data = value

    @property
    def route(self) -> Route | None:
        """The way that the bytes take, once the source is open."""
        move = self._operation.move
        return move.transfer.route if move else self._operation.route

    @property
    def state(self) -> State:
        if not self.done():
            return "queued" if self._operation.started is None else "running"
        if self.cancelled():
            return "cancelled"
        return "failed" if self._operation.error else "done"

    def promote(self, priority: Priority | str) -> None:
        """Move what is left of the request to a higher class. Any other class changes nothing."""
        operation = self._operation
        operation.dispatcher.promote(operation, as_priority(priority, operation.source))

    def __repr__(self) -> str:
        return f"<gpuio.Request {self.id} {self._operation.source!r} {self.state}>"


class AsyncRequest(Request[T], asyncio.Future[T]):  # type: ignore[misc]
    """A future whose `cancel` only asks, so that a cancelled task waits until its buffer is free.

    With `send`, `throw` and `close` it is a coroutine too, which `create_task` demands.
    """

    __slots__ = ("_message", "_operation")

    _waiter_was_cancelled = False

    def cancel(self, msg: object = _NO_MESSAGE) -> bool:
        if self.done():
            return False
        if msg is _NO_MESSAGE:
            msg = None
        elif self._operation.is_protected and _a_task_is_being_cancelled(self.get_loop()):
            # A task passes its own cancel on to the future that it awaits, always with a message
            # or None. If that refuses, the task is cancelled as soon as the future is done.
            self._waiter_was_cancelled = True
            self._operation.dispatcher.cancel_unless_protected(self._operation)
            return False
        self._message = msg
        self._operation.cancelled = True
        self._operation.dispatcher.cancel(self._operation)
        return True

    def send(self, _: None) -> Self:
        if self.done():
            raise StopIteration(self.result())
        self._asyncio_future_blocking = True
        return self

    def throw(self, error: BaseException | type[BaseException], *_: object) -> Self:
        # A task that is cancelled before its first step has not yet seen us as a future.
        if isinstance(error, asyncio.CancelledError) and self.cancel(next(iter(error.args), None)):
            return self.send(None)
        raise error

    def close(self) -> None:
        if not self._operation.is_protected:
            self.cancel()

    def _settle(self) -> None:
        operation = self._operation
        if operation.stalled:
            self._cancel_waiters_again()
        elif operation.cancelled:
            asyncio.Future.cancel(self, getattr(self, "_message", None))
        elif operation.error:
            if self._waiter_was_cancelled:  # That task takes the error, but raises CancelledError.
                _report_unseen(operation)
            self._fail(operation.error)
        else:
            self.set_result(operation.result)  # type: ignore[arg-type]

    def _cancel_waiters_again(self) -> None:
        """StalledError takes the place of a task's CancelledError, which must not be lost."""
        loop = self.get_loop()
        tasks = [t for t in asyncio.all_tasks(loop) if getattr(t, "_fut_waiter", None) is self]
        self._fail(self._operation.error)  # type: ignore[arg-type]
        for task in tasks:
            loop.call_soon(_renew_cancellation, task)

    def _is_unseen(self) -> bool:
        return self._log_traceback if self.done() else not self._callbacks

    def _fail(self, error: BaseException) -> None:
        self.__class__ = _with_finalizer(type(self))
        self.set_exception(error)


@functools.cache
def _with_finalizer(kind: type[AsyncRequest[Any]]) -> type[AsyncRequest[Any]]:
    """The class that a request changes to when it fails, which reports a failure that nobody saw.

    Other requests have no `__del__`. It would slow each small read, and lose a Ctrl-C in it.
    """

    def report_if_unseen(request: AsyncRequest[Any]) -> None:
        if request._log_traceback:
            request._operation.failures.adopt(request._operation)
            asyncio.Future.__del__(request)

    return type(kind.__name__, (kind,), {"__slots__": (), "__del__": report_if_unseen})


def _a_task_is_being_cancelled(loop: asyncio.AbstractEventLoop) -> bool:
    return any(task.cancelling() for task in asyncio.all_tasks(loop))


def _renew_cancellation(task: asyncio.Task[Any]) -> None:
    if task.cancelling() and task.cancel():
        task.uncancel()  # it is the same request to cancel, and not one more


class CancelledError(concurrent.futures.CancelledError, asyncio.CancelledError):
    """What a cancelled blocking request raises, whichever of the two the caller catches."""


class BlockingRequest(Request[T], BlockingFuture[T]):
    _askers = 0  # calls that have had the outcome, or are waiting for it
    _unseen_report: DropGuard | None = None
    """Set once it has failed. Unless it is cancelled, it reports the failure as unseen."""

    def cancel(self) -> bool:
        return self._operation.dispatcher.cancel(self._operation)

    def running(self) -> bool:
        return self.state == "running"

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with HeldBack():
            self._askers += 1
            try:
                error = BlockingFuture.exception(self, timeout)
            except concurrent.futures.CancelledError:
                raise CancelledError(f"{self._operation.source}: cancelled") from None
            except BaseException:
                self._askers -= 1
                raise
            if self._unseen_report:
                self._unseen_report.cancel()
            return error

    def _count_as_seen(self) -> None:
        """For one who is sure to ask for the outcome."""
        self._askers += 1

    def _see_through(self, interrupts: HeldBack) -> T:
        """The result. On Ctrl-C the request is cancelled unless it is protected, and has ended
        before that is raised, unless there is a second one."""
        dispatcher = self._operation.dispatcher
        self._askers = 1
        try:
            self._wait(interrupts)
        except BaseException:
            self._askers = 0  # so that a stall is still raised when the context is left
            dispatcher.cancel_unless_protected(self._operation)
            if _protection.ctrl_c_count() > 1:  # An earlier one led to this call, as to a close.
                _protection.cancel_all(dispatcher)
            try:
                self._wait(interrupts)
            except BaseException:
                _protection.cancel_all(dispatcher)
                dispatcher.lose_patience()
                raise
            raise
        try:
            if self._unseen_report or self.cancelled():
                return self.result()
            return self._operation.result  # type: ignore[return-value]
        finally:
            # The caller never gets this request, and its frames would keep the buffer in a cycle.
            self._exception = self._operation.error = None

    def _settle(self) -> None:
        operation = self._operation
        if operation.cancelled and not operation.stalled:
            concurrent.futures.Future.cancel(self)
            self.set_running_or_notify_cancel()
        elif operation.error:
            self._unseen_report = DropGuard(functools.partial(_report_unseen, operation))
            self.set_exception(operation.error)
        else:
            self.set_result(operation.result)  # type: ignore[arg-type]

    def _is_unseen(self) -> bool:
        return not self._askers


def _report_unseen(operation: Operation) -> None:
    operation.failures.adopt(operation)
    with HeldBack():  # The logger would take a Ctrl-C for a handler's failure, and only print it.
        log.error(FAILED_UNSEEN, operation.source, operation.error)
