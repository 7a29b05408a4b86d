"""The inside of a request: its state, and the coroutine that does its work.

That coroutine is no asyncio task. The dispatcher steps it, on whichever thread holds the lock, so
a request starts without a trip through the loop. It waits as one does on a condition variable:
whatever happens to it only wakes it, and it looks again. Nothing is ever thrown into it, so it
cannot be torn away from a buffer that a device is still using.
"""

import itertools
import math
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from gpuio._priority import Priority, as_priority
from gpuio.transports import Route, Soon, Transfer

if TYPE_CHECKING:
    from gpuio._dispatcher import Dispatcher, Move
    from gpuio._pieces import Plan
    from gpuio._request import Request
    from gpuio.device._streams import Marker

T = TypeVar("T")
Steps = Coroutine[None, None, Any]

_ids = itertools.count(1)


class RequestOptions(TypedDict, total=False):
    """The keywords that every request takes."""

    priority: Priority | str
    timeout: float | None
    deadline: float | None
    user_data: object
    wait: bool


class TransferOptions(RequestOptions, total=False):
    """The keywords that every call that moves data takes."""

    after: object


class Interrupted(Exception):
    """Ends the steps of an operation that was cancelled."""


@types.coroutine
def pause() -> Generator[None, None, None]:
    """Until the operation is next woken, for whatever reason."""
    yield


class Operation:
    # What most operations never change stays here, in the class, which makes them cheap to create.
    deadline = math.inf
    nbytes = 0
    moved = 0
    transfers: Sequence[Transfer] = ()
    markers: "Sequence[Marker]" = ()
    move: "Move | None" = None
    route: Route | None = None
    target: str | None = None
    """The target that it counts under."""
    on_target = False
    """Its file is open, so `target` is no longer a guess."""
    group: "set[Operation] | None" = None
    """Its handle's operations. It leaves that set when its steps end."""
    watchers: "tuple[Operation, ...]" = ()
    """Woken when it is concluded, and when its steps end."""
    alarm = 0
    started = False

    reason: BaseException | None = None
    """Why it must stop."""
    cancelled = False
    concluded = False
    """Its outcome is fixed. Its steps have ended too, unless they are stuck."""
    stalled = False
    result: object = None
    error: BaseException | None = None

    steps: Steps | None = None
    request: "Request[Any] | None" = None
    """Until it has been told the outcome."""

    def __init__(
        self,
        dispatcher: "Dispatcher",
        source: str,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> None:
        self.dispatcher = dispatcher
        self.source = source
        self.id = next(_ids)
        self.began = dispatcher.clock()
        self.priority = priority if type(priority) is Priority else as_priority(priority)
        self.after = after
        self.user_data = user_data
        self.wait = wait
        if timeout is not None:
            self.deadline = self.began + self._seconds("timeout", timeout)
        if deadline is not None:
            self.deadline = min(self.deadline, self._seconds("deadline", deadline))

    def plan(self, build: "Callable[..., Plan]", *arguments: object) -> None:
        try:
            self.transfers, self.markers = build(*arguments, self.after)
        except (ValueError, BufferError) as error:
            raise ValueError(f"{self.source}: {error}") from None
        except TypeError as error:
            raise TypeError(f"{self.source}: {error}") from None
        for transfer in self.transfers:
            self.nbytes += transfer.nbytes

    @property
    def transferred(self) -> int:
        move = self.move
        return self.moved + (sum(map(move.file.moved, move.grants)) if move else 0)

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
            await pause()
        return soon.result()

    def _seconds(self, name: str, value: float) -> float:
        try:
            if not math.isnan(value):
                return float(value)
        except TypeError:
            raise TypeError(f"{self.source}: {name} must be a number, not {value!r}") from None
        raise ValueError(f"{self.source}: {name} must be a number, not NaN")
