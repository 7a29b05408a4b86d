"""A request that is made of others, and parts of which can be awaited."""

import asyncio
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from gpuio._core import (
    BlockingFuture,
    Core,
    CoroutineFunction,
    Operation,
    OperationGroup,
    Progress,
    ProgressReporter,
    Protection,
    Request,
    UnretrievedErrors,
    mark_retrieved,
    protection,
    request_classes_for,
)
from gpuio._runtime.signals import DeferSignals
from gpuio._runtime.thread_pool import Errands
from gpuio.checkpoints._arrays import Placed
from gpuio.device._streams import current_sync_points, named_sync_points
from gpuio.transports import Source

T = TypeVar("T")

CAPTURED = "captured"
REPORT_EVERY_S = 0.1


class MissingTensorError(KeyError, ValueError):
    __str__ = ValueError.__str__  # a KeyError would quote it


class _Milestone:
    """A future for a part of a job. Whoever gets the job's failure from it has seen that."""

    failed: Request[Any] | None = None
    """Kept until then, since to drop it would count its failure as unseen."""

    def exception(self, *timeout: Any, **keyword: Any) -> Any:
        error = super().exception(*timeout, **keyword)  # type: ignore[misc]
        request, self.failed = self.failed, None
        if request:
            mark_retrieved(request)
        return error

    def result(self, *timeout: Any, **keyword: Any) -> Any:
        try:
            self.exception(*timeout, **keyword)
            return super().result()  # type: ignore[misc]
        finally:
            del self  # or the error's frames would be in a cycle, with the caller's tensors


class _AsyncMilestone(_Milestone, asyncio.Future[Any]):
    def __await__(self) -> Generator[Any, None, Any]:
        if self.done() and not self.cancelled():  # asyncio would then not call `result`
            self.exception()
        return super().__await__()

    def __del__(self) -> None:
        """A failure that nobody saw is for the request to report."""


class _BlockingMilestone(_Milestone, BlockingFuture[Any]):
    pass


Milestone = _AsyncMilestone | _BlockingMilestone


class CompositeOp(Operation):
    """All but its constructor and `follow_all` are used under the context's lock."""

    def __init__(
        self,
        core: Core,
        verb: str,
        source: str,
        progress: Progress,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(core, verb, source, **options)
        self.meter = ProgressReporter(progress, source)
        self.milestones: dict[str, list[Milestone]] = {}
        """Those that are awaited, and not yet reached."""
        self.possible: Container[str] | None = None
        self._reached: dict[str, object] = {}
        self._shares: dict[Operation, int] = {}
        self._thread = Errands(1)
        self._next_report = 0

    @property
    def transferred(self) -> int:
        return self.moved + sum(min(op.transferred, most) for op, most in self._shares.items())

    def follow_all(self, tensors: Iterable[Placed]) -> None:
        users = {(each.user, each.stream) for each in tensors if each.user >= 0}
        if self.after is None:
            self.sync_points = list(
                {marker for user in users for marker in current_sync_points(*user)}
            )
        else:
            self.sync_points = named_sync_points(
                self.after, min((gpu for gpu, _ in users), default=-1)
            )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.source = error.filename or self.source  # such as one of its shards
            raise
        finally:
            self._thread.close()
            self.core.timers.cancel(self._next_report)

    async def delegate(
        self, verb: str, source: Source, steps: CoroutineFunction, *arguments: object
    ) -> Any:
        """Gives the result of a member that takes these steps, and is given up if it hangs."""
        async with OperationGroup(self) as crew:
            member = crew.start(verb, (), steps, *arguments, source=source.text)
        return member.result

    async def offload(self, op: Operation, blocking: Callable[[], T]) -> T:
        """On the job's one thread, in order, for itself or a member."""
        op.raise_if_stopped()
        return await op.run_in_thread(blocking, self._thread)

    def begin_moving(self, nbytes: int, possible: Container[str]) -> None:
        self.nbytes, self.started, self.possible = nbytes, self.core.clock(), possible
        for name in [name for name in self.milestones if name not in possible]:
            self._tell(self.milestones.pop(name), None, self._impossible(name))
        if self.meter:
            self._report()

    @contextlib.contextmanager
    def counting(self, member: Operation, share: int) -> Iterator[None]:
        """A member stands for so many of the job's bytes, whatever it moves to get them."""
        self._shares[member] = share
        try:
            yield
            self.moved += share
        except Exception:
            self.moved += min(member.moved, share)
            raise
        finally:
            del self._shares[member]

    def reach(self, name: str, result: object) -> None:
        if not self.is_complete:
            self._reached[name] = result
            if waiting := self.milestones.pop(name, None):
                self._tell(waiting, result, None)

    def milestone(self, name: str, request: Request[Any]) -> Milestone:
        """Each asker has its own, so that one who gives up spoils nothing."""
        future: Milestone
        if isinstance(request, asyncio.Future):
            future = _AsyncMilestone(loop=request.get_loop())
        else:
            future = _BlockingMilestone(self.core)
        if name in self._reached:
            future.set_result(self._reached[name])
        elif self.possible is not None and name not in self.possible:
            _resolve([future], None, self._impossible(name))
        elif request.done():
            self.fail([future], request)
        else:
            self.milestones.setdefault(name, []).append(future)
        return future

    def fail(self, futures: list[Milestone], request: Request[Any]) -> None:
        if self.error:
            for future in futures:
                future.failed = request
            _resolve(futures, None, self.error)
        for future in futures:
            future.cancel()

    def _impossible(self, name: str) -> Exception:
        return MissingTensorError(f"{self.source}: {name!r} is not among the tensors being loaded")

    def _tell(self, futures: list[Milestone], result: object, error: Exception | None) -> None:
        self.core.defer(functools.partial(_resolve, futures, result, error))

    def _report(self) -> None:
        if not self.is_complete:
            core = self.core
            core.defer(functools.partial(self.meter.report, self.transferred, self.nbytes))
            self._next_report = core.timers.set(core.clock() + REPORT_EVERY_S, self._report)


def _resolve(futures: list[Milestone], result: object, error: BaseException | None) -> None:
    for future in futures:
        with contextlib.suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)


class _Staged(Request[T]):
    _operation: CompositeOp

    def _milestone(self, name: str) -> Any:
        if self._operation.core.is_inherited:
            raise RuntimeError("this request was made before the fork, and is the parent's")
        with DeferSignals(), self._operation.core.lock:
            return self._operation.milestone(name, self)

    def _deliver(self) -> None:
        job = self._operation
        if job.status == "done":
            job.meter.report(job.nbytes, job.nbytes)
        job.meter.close()
        super()._deliver()
        with job.core.lock:
            waiting, job.milestones = job.milestones, {}
        job.fail([future for futures in waiting.values() for future in futures], self)


class Loading(_Staged[Any]):
    """The `Request` of `Context.load`."""

    _operation: "Load"

    @property
    def missing(self) -> list[str]:
        """The names that were asked for and that the file lacks, once its headers are read."""
        return list(self._operation.missing)

    @property
    def unexpected(self) -> list[str]:
        """The names in the file that `into` lacks, once its headers are read."""
        return list(self._operation.unexpected)

    def ready(self, name: str) -> Any:
        """A future for one tensor, which can then be used while the rest loads. It goes next."""
        return self._milestone(name)


class Saving(_Staged[int]):
    """The `Request` of `Context.save`."""

    @property
    def captured(self) -> Any:
        """A future that is done once the tensors may change again."""
        return self._milestone(CAPTURED)

    _is_waking_waiters = False

    def _deliver(self) -> None:
        protection.release(self._operation)
        if self._operation.error and isinstance(self, asyncio.Future):
            # Those who await it learn of its failure only on the loop's next turn.
            self._is_waking_waiters = True
            super()._deliver()
            self.get_loop().call_soon(setattr, self, "_is_waking_waiters", False)
        else:
            super()._deliver()


class Load(CompositeOp):
    request_classes = request_classes_for(Loading)
    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()


class Save(CompositeOp):
    request_classes = request_classes_for(Saving)
    overwrite = False
    """Whether it may write over a checkpoint in place, where none can be built beside that."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.protection = Protection()

    @property
    def unretrieved(self) -> UnretrievedErrors:
        return self.core.unretrieved_saves

    def raise_earlier_failure(self) -> None:
        """Raise the failure of one of the context's earlier saves, if nobody has seen it."""

        def is_over(request: Any) -> bool:
            return bool(request.done() and not request._is_waking_waiters)

        with self.core.lock:
            failure = self.unretrieved.take(among=is_over)
        if failure:
            failure.add_note(
                "An earlier save failed, and nobody has seen that. "
                f"The save to {self.source} was not begun: call it again."
            )
            try:
                raise failure
            finally:
                del failure  # Its traceback would be in a cycle with the caller's tensors.

    def reach(self, name: str, result: object) -> None:
        if not self.is_complete and not self.stop_reason:
            protection.protect(self)
        super().reach(name, result)
