"""The records that every request needs, in C. `csrc/core.h` lists the files.

Each base class here holds the fields that `core.h` lists for it, and calls some methods of its one
subclass, which documents both. The subclass must set every field before it calls a method.
"""

from collections.abc import Callable, Generator
from typing import Any

from gpuio._base.edf_queue import EdfEntry
from gpuio._base.priority import Priority
from gpuio.transports import File, Slice, Transfer
from gpuio.transports.iovec import Plan

SMALL_COST: int
"""A transfer that costs no more than this takes the small lane."""
MAX_SLICE_COST: int
"""Only the fastest routes have longer slices, and a window must hold several of them."""
CREDIT: int
"""The credit that a flow of the small lane has while the large lane is idle."""
SHARE: int
"""Each class gets this many times the share of the next."""
RECENT_S: int
"""For this long after a class was seen, lower classes may fill only an eighth of the window. Its
next arrival then has little to preempt."""

def cost_of(transfer: Transfer, /) -> int:
    """Return a transfer's bytes, plus 64 KiB for itself and 4 KiB for each further piece."""

def next_operation_id() -> int:
    """Take the next number of those that operations get."""

def set_usual_request_class(kind: type, /) -> None:
    """Name the class of an async context's requests, for operations with no `request_classes`."""

class OperationFields:
    def __init__(
        self,
        core: Any,
        verb: str,
        source: str,
        priority: Priority | str = ...,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
        after: object = None,
    ) -> None:
        """The arguments from `priority` on are the keywords of the public calls."""

    def plan(
        self, build: Callable[[bool, Any, Any, Any], Plan], write: bool, buffers: Any, where: Any, /
    ) -> None:
        """Check the buffers and turn them into transfers. `build` is a function of `iovec`."""

class Pause:
    """An awaitable that yields once."""

    def __await__(self) -> Generator[None]: ...

class Executor:
    def submit(self, op: Any, function: Any, /, *args: object, cleanup: bool = False) -> Any:
        """Take the lock, make the operation's request, and `start` it. Return the request."""

    def start(self, op: Any, coroutine: Any) -> None: ...
    def complete(self, op: Any, result: object, error: BaseException | None) -> None: ...
    def enqueue(self, op: Any, file: File, transfer: Transfer, partial: bool, /) -> QueueEntry:
        """Add a transfer to its target's queue, and start it if it competes with nothing."""

    def start_slice(self, slice_: ScheduledSlice, now: float, /) -> None:
        """Give a slice to its file. If that raises, report the slice as failed."""

    def finished(self, slice_: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        """Take a transport's report, and wake the operation if its transfer is over."""

    def _step_ready(self) -> None:
        """Step each operation in `ready`, and complete those whose coroutines end."""

    def _take_outcomes(self, most: int | None, /) -> list[Any]:
        """Remove and return all of `_urgent_outcomes`, and up to `most` of `_outcomes`."""

    def _deliver_each(self, ops: list[Any], /) -> None:
        """Without the lock: tell the request of each operation of its outcome."""

class QueueEntry(EdfEntry):
    """A transfer in a queue. It is over when both `todo` and `slices` are empty."""

    transfer: Transfer
    priority: Priority
    cost: int
    is_small: bool
    flow: Any
    limit: int
    """Nothing beyond this position is handed out."""
    todo: list[tuple[int, int]]
    """A heap of the ranges that are queued, and have not been handed out."""
    slices: dict[ScheduledSlice, None]
    """The slices that are in flight."""
    preemptions: int
    awaited_slices: int
    """How many of its preempted slices its flow is waiting for."""

    # `Executor.enqueue` sets the rest, which the queue does not use.
    operation: Any
    file: File
    queue: Any
    partial: bool
    """Whether the read may stop at the end of the file."""
    end: int
    """The position in the transfer at which the file ended, or else the transfer's size."""

    def __new__(
        cls, transfer: Transfer, priority: Priority, deadline: float, number: int, arrived: float, /
    ) -> QueueEntry: ...

class ScheduledSlice(Slice):
    """A slice that a queue has handed out. At run time it has only the attributes of its base."""

    owner: QueueEntry
    flow: Any
    cost: int
    tag: float
    is_preempted: bool
    is_awaited: bool
    """Once it is preempted: whether its owner keeps its place in the flow until it is reported."""

class FlowAccount:
    """The base of a flow: what it has in flight, and what it has been served."""

    def room(self, now: float, /) -> int:
        """Return how much of its lane's window the flow may fill."""

class LaneAccount:
    """The base of a lane: what it has in flight, and how many transfers wait in it."""

class QueueAccounts:
    def add_and_take(self, entry: QueueEntry, now: float, /) -> ScheduledSlice | None:
        """Hand out a transfer of one slice that competes with nothing, or else `add` it."""

    def finish(self, slice_: ScheduledSlice, moved: int, /) -> None:
        """Take back a slice whose first `moved` bytes are done, and `_settle` it if need be."""

    def _hand_out(
        self, entry: QueueEntry, start: int, end: int, cost: int, is_preemptible: bool, /
    ) -> ScheduledSlice:
        """Make a slice, and charge the entry's flow for it."""

    def _earn_credit(self, slice_: ScheduledSlice, spent: int, /) -> None:
        """If a slice is large, give the small lane the credit for this much of its cost."""

    def _release(self, slice_: ScheduledSlice, /) -> None:
        """Give a slice's room back to its flow and its lane."""

class EarlyDelivery:
    """A base of `AsyncRequest`. Its `await` may deliver outcomes: see `csrc/delivery.c`."""

class Counters:
    """The counters of one class on one target."""

    requests: int
    nbytes: int
    failed: int
    cancelled: int
    missed: int
    def latencies(self) -> bytes:
        """Return the seconds that the last 4,096 successful operations took, as doubles."""

class StatsTables:
    """The base of `Stats`: the tables in which the executor counts each complete operation."""
