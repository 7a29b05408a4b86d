"""The inside of a request: its state, and the coroutine that does its work.

That coroutine is no asyncio task. The dispatcher steps it, on whichever thread holds the lock, so
a request starts without a trip through the loop. It waits as one does on a condition variable:
whatever happens to it only wakes it, and it looks again. Nothing is ever thrown into it, so it
cannot be torn away from a buffer that a device is still using.
"""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Generator, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypedDict, TypeVar

from gpuio import _errands, _hooks
from gpuio._errors import BAD_ARGUMENT, ClosedError, DeadlineError, naming
from gpuio._failures import Failures
from gpuio._priority import Priority, as_priority
from gpuio.device._streams import Marker, current_markers
from gpuio.transports import File, Route, Soon, Transfer

if TYPE_CHECKING:
    from gpuio._dispatcher import Dispatcher, Move
    from gpuio._pieces import Plan
    from gpuio._request import Request

T = TypeVar("T")


class Steps(Protocol):
    """As much of a coroutine as the dispatcher uses."""

    def send(self, value: None, /) -> None: ...


Keywords = Mapping[str, Any]
StepsOf = Callable[..., Steps]
State = Literal["queued", "running", "done", "failed", "cancelled"]

LEAVE = "leave"
"""The verb of the operation that closes a context, which is no request of the application's."""

NAMES = object()
"""What an operation changes if a name may stand for another file after it."""

_ids = itertools.count(1)
_USUAL_PRIORITY = Priority.NORMAL  # an enum's members are slow to look up


def key_of(file: File) -> Hashable:
    """The same for a file by any name. Different files may share one."""
    return file.identity() or file.target.name


class PipelineOptions(TypedDict, total=False):
    """For all of a pipeline's requests."""

    priority: Priority | str
    timeout: float | None
    deadline: float | None
    user_data: object


class RequestOptions(PipelineOptions, total=False):
    """The keywords that every request takes."""

    wait: bool


class TransferOptions(RequestOptions, total=False):
    """The keywords that every call that moves data takes."""

    after: object


class Interrupted(Exception):
    """Ends the steps of an operation that was cancelled."""


class _Pause:
    if TYPE_CHECKING:

        def __await__(self) -> Generator[None, None, None]: ...
    else:
        __await__ = (None,).__iter__  # yields once, with no frame of its own


PAUSE = _Pause()
"""Await this to sleep until the operation is next woken, for whatever reason."""


class Group(set["Operation"]):
    """A handle's operations whose steps have not ended."""

    __slots__ = ("closed", "failures", "is_strict", "write_failure")

    def __init__(self) -> None:
        self.closed = False
        self.failures: Failures | None = Failures()
        """None once the handle is left, or fails to open: they are then the context's."""
        self.is_strict = False
        """Whether a write that failed or was cancelled spoils a replacement, even once seen."""
        self.write_failure: BaseException | None = None
        """Why the replacement may not take its name: what became of its first incomplete write."""

    def note_write(self, op: "Operation") -> None:
        """Remember a concluded write if it did not write all of its bytes."""
        if op.error:
            self.note_write_failure(op.error)
        elif op.moved < op.nbytes:
            why = f"{op.source} was not replaced: a write was stopped"
            self.note_write_failure(ClosedError(why))

    def note_write_failure(self, error: BaseException) -> None:
        if self.write_failure is None:
            # The copy has no traceback, which would hold the frames and buffers of a caller.
            self.write_failure = _copy_of(error)
            self.write_failure.add_note("A write failed, so the file was not replaced.")


def _copy_of(error: BaseException) -> BaseException:
    try:
        duplicate = copy.copy(error)
    except TypeError:  # Its class cannot be made again from its arguments.
        return ClosedError(str(error))
    duplicate.__notes__ = list(getattr(error, "__notes__", ()))
    return duplicate


class Protection:
    """Shared by an operation and its members. `_protection` says what it means to be active."""

    is_active = False


class Operation:
    __slots__ = (
        *("dispatcher", "verb", "source", "id", "began", "priority", "deadline", "after"),
        *("user_data", "wait", "transfers", "markers", "nbytes"),
        *("steps", "request", "group", "watchers", "awaited", "alarm", "changes", "unattended"),
        *("target", "fenced", "outlasting", "route", "started", "move", "moved"),
        *("reason", "cancelled", "concluded", "stalled", "result", "error", "protection"),
    )

    request_kinds: ClassVar[tuple[type, type] | None] = None
    """Its own classes of request, async and blocking."""

    def __init__(
        self, dispatcher: "Dispatcher", verb: str, source: str, options: Keywords | None = None
    ) -> None:
        self.dispatcher = dispatcher
        self.verb = verb
        self.source = source
        self.id = next(_ids)
        self.began = dispatcher.clock()
        self.priority = _USUAL_PRIORITY
        self.deadline = math.inf
        self.after: object = None
        self.user_data: object = None
        self.wait = True
        if options:
            self._take(**options)
        self.transfers: Sequence[Transfer] = ()
        self.markers: Sequence[Marker] = ()
        self.nbytes = 0

        self.steps: Steps | None = None
        self.request: Request[Any] | None = None  # until it has been told the outcome
        self.group: Group | None = None
        # Watchers are woken at its conclusion and at its end. The dict is made for the first one.
        self.watchers: dict[Operation, None] | tuple[()] = ()
        self.awaited: Collection[Operation] = ()  # those that it cannot end without
        self.alarm = 0
        self.changes: Hashable = None  # the `key_of` a file that it writes, or NAMES
        self.protection: Protection | None = None
        self.unattended = False  # nobody will ask for its outcome, so a failure joins `failures`

        self.target: str | None = None
        self.fenced = False  # it waits for the application's GPU work
        self.outlasting = False  # it waits for other operations
        self.route: Route | None = None
        self.started: float | None = None
        self.move: Move | None = None
        self.moved = 0

        self.reason: BaseException | None = None  # why it must stop
        self.cancelled = False
        self.concluded = False  # its outcome is fixed; its steps have ended, unless they are stuck
        self.stalled = False
        self.result: object = None
        self.error: BaseException | None = None

    def plan(
        self, build: "Callable[[bool, Any, Any, Any], Plan]", write: bool, what: Any, where: Any
    ) -> None:
        try:
            self.transfers, self.markers = build(write, what, where, self.after)
        except BAD_ARGUMENT as error:
            raise naming(self.source, error) from None
        for transfer in self.transfers:
            self.nbytes += transfer.nbytes
        if _hooks.on_plan:
            _hooks.on_plan(self)

    def follow(self, gpu: int) -> None:
        """Wait for the caller's work on this GPU too, unless `after` says what to wait for."""
        if self.after is None:
            self.markers = list({*self.markers, *current_markers(gpu, None)})

    @property
    def transferred(self) -> int:
        if not (move := self.move):
            return self.moved
        return self.moved + sum(self.dispatcher.moved(move.file, grant) for grant in move.grants)

    @property
    def is_protected(self) -> bool:
        return self.protection is not None and self.protection.is_active

    @property
    def state(self) -> State:
        if not self.concluded:
            return "queued" if self.started is None else "running"
        return "failed" if self.error else "cancelled" if self.cancelled else "done"

    @property
    def failures(self) -> Failures:
        """Where its failure waits to be seen."""
        return (self.group is not None and self.group.failures) or self.dispatcher.failures

    def has_missed(self, now: float) -> bool:
        """In virtual time, a request that expires ends at the very moment of its deadline."""
        return now > self.deadline or isinstance(self.error, DeadlineError)

    def wake(self) -> None:
        self.dispatcher.ready.append(self)

    def checkpoint(self) -> None:
        """Raise if the operation must stop. Steps call this before they begin anything."""
        if self.reason:
            raise self.reason

    async def outcome(self, soon: Soon[T], *, needed: bool = False) -> T:
        """Wait for a transport's answer. Unless it is `needed`, an interruption may withdraw it."""
        if not isinstance(soon, Future):
            return soon
        soon.add_done_callback(lambda _: self.dispatcher.post(self.wake))
        while not soon.done():
            if self.reason and not needed and soon.cancel():
                raise self.reason
            _errands.promote(soon, self.priority)
            await PAUSE
        return soon.result()

    def _take(
        self,
        /,
        priority: Priority | str = _USUAL_PRIORITY,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(f"{self.source}: a request takes no keyword {min(unknown)!r}")
        self.priority = (
            priority if type(priority) is Priority else as_priority(priority, self.source)
        )
        if timeout is not None:
            self.deadline = self.began + self._seconds("timeout", timeout)
        if deadline is not None:
            self.deadline = min(self.deadline, self._seconds("deadline", deadline))
        self.after, self.user_data, self.wait = after, user_data, wait

    def _seconds(self, name: str, value: float) -> float:
        try:
            if not math.isnan(value):
                return float(value)
        except TypeError:
            raise TypeError(f"{self.source}: {name} must be a number, not {value!r}") from None
        raise ValueError(f"{self.source}: {name} must be a number, not NaN")
