"""The operation of a load, an inspection or a save.

It moves no bytes itself. Its children do, and each of them is what `read_many` or `write_many`
would make. So if a target hangs, only a child is stuck, and the parent can still end.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from gpuio._core import (
    Core,
    CoroutineFunction,
    Operation,
    OperationGroup,
    Progress,
    ProgressReporter,
)
from gpuio._runtime.gil import clear_paced
from gpuio._runtime.thread_pool import Errands
from gpuio.device import HOST, current_sync_points, named_sync_points
from gpuio.transports import Source

T = TypeVar("T")

PROGRESS_INTERVAL_S = 0.1
MAX_QUICK_ITEMS = 256
"""Light work on so many items does not hold up the event loop, and is not worth a thread."""


class CompositeOp(Operation):
    """An operation that works through children, and has one thread for whatever blocks.

    Only its constructor, `free_later` and its `follow_` methods may be used without the lock.
    """

    verifies = True
    """Whether the checksums of the files that it reads are verified."""

    def __init__(
        self, core: Core, verb: str, source: str, progress: Progress, options: Mapping[str, Any]
    ) -> None:
        super().__init__(core, verb, source, **options)
        self.progress = ProgressReporter(progress, source)
        self._progress_timer = 0
        self._shares: dict[Operation, int] = {}
        """For each child that is moving data, how many of this operation's bytes it stands for."""
        self._thread = Errands(1)
        self._temporaries: list[Any] = []

    def follow_streams(self, streams: Collection[tuple[int, int | None]]) -> None:
        """Wait for the caller's GPU work on some tensors, or else for what `after` names.

        `streams` has each GPU that may be using them, with the stream that a tensor declares.
        """
        if self.after is None:
            points = {point for stream in streams for point in current_sync_points(*stream)}
            self.sync_points = list(points)
        else:
            first_gpu = min((gpu for gpu, _ in streams), default=HOST)
            self.sync_points = named_sync_points(self.after, first_gpu)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enclose the body of the coroutine. At its end, stop the thread and the reports."""
        try:
            yield
        except OSError as error:
            # The core puts the source in the error, which must still name the shard that failed.
            self.source = error.filename or self.source
            raise
        finally:
            if any(len(each) > MAX_QUICK_ITEMS for each in self._temporaries):
                self.core.runtime.run_in_thread(self._free_temporaries, self._thread)
            else:
                self._temporaries = []
            self._thread.close()
            self.core.timers.cancel(self._progress_timer)

    async def run_child(
        self, verb: str, source: Source, function: CoroutineFunction, *args: object
    ) -> Any:
        """Run `function(child, *args)` as a child, and return its result."""
        async with OperationGroup(self) as group:
            child = group.start(verb, (), function, *args, source=source.text)
        return child.result

    async def offload(self, op: Operation, function: Callable[[], T]) -> T:
        """Make a blocking call for `op`, which is this operation or a child. Calls run in order."""
        op.raise_if_stopped()
        return await op.run_in_thread(function, self._thread)

    async def compute(self, op: Operation, function: Callable[[], T], items: int) -> T:
        """As `offload`, for a call that only computes. With few items, it is made at once."""
        return function() if items <= MAX_QUICK_ITEMS else await self.offload(op, function)

    def free_later(self, *containers: Any) -> None:
        """Have the thread empty these lists, dicts and sets at the end, if they are long.

        The event loop would otherwise free all of their items in one step.
        """
        self._temporaries += containers

    async def conclude(self, make_result: Callable[[], T], items: int) -> T:
        """As `compute`, for the last step. The temporaries are gone before its result is given."""

        def last_step() -> T:
            result = make_result()
            self._free_temporaries()
            return result

        return await self.compute(self, last_step, max([items, *map(len, self._temporaries)]))

    def _free_temporaries(self) -> None:
        while self._temporaries:
            clear_paced(self._temporaries.pop())

    # Progress

    @property
    def transferred(self) -> int:
        in_flight = (min(child.transferred, share) for child, share in self._shares.items())
        return self.moved + sum(in_flight)

    def start_progress(self, nbytes: int) -> None:
        """Set the operation's size, show it as running, and begin to report its progress."""
        self.nbytes, self.started_at = nbytes, self.core.clock()
        if self.progress:
            self._report_progress()

    @contextlib.contextmanager
    def counting(self, child: Operation, share: int) -> Iterator[None]:
        """Count a child's work in the block as `share` bytes, however many it really moves."""
        self._shares[child] = share
        try:
            yield
            self.moved += share
        except Exception:
            self.moved += min(child.moved, share)
            raise
        finally:
            del self._shares[child]

    def _report_progress(self) -> None:
        if not self.is_complete:
            core = self.core
            core.defer(functools.partial(self.progress.report, self.transferred, self.nbytes))
            due = core.clock() + PROGRESS_INTERVAL_S
            self._progress_timer = core.timers.set(due, self._report_progress)
