"""What pipelines share: one pass is a generator, which is driven by `for` or by `async for`."""

import abc
import asyncio
import contextlib
import math
import operator
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar, cast

from gpuio._core import Core, Operation, PipelineOptions, Request, mark_retrieved
from gpuio._runtime import fork
from gpuio._runtime.signals import DeferSignals, in_critical_section

T = TypeVar("T")

NAP_S = 0.001


class Wait(NamedTuple):
    """For a request to succeed; or with none, for a moment."""

    request: Request[Any] | None


class Shortcut(NamedTuple):
    """An item, and a cheaper way to those after it than resuming the pass."""

    item: Any
    take: Callable[[], Any]
    """Gives the next item, or None if the pass must be resumed for it. It takes no lock and makes
    no request, so signals need not be held back, which costs two system calls."""


Pass: TypeAlias = Generator[T | Wait | Shortcut, None, None]


def at_least(least: int, name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def abandon(requests: Iterable[Request[Any]]) -> None:
    """Nobody will want their bytes, so nobody need hear of their failures."""
    for request in requests:
        request.add_done_callback(mark_retrieved)
        if request.done():
            mark_retrieved(request)
        else:
            request.cancel()


class Pipeline(abc.ABC, Generic[T]):
    """Each loop over it is a new pass, which stops its IO when it is left."""

    def __init__(self, core: Core, name: str, options: PipelineOptions) -> None:
        if unknown := options.keys() - PipelineOptions.__annotations__.keys():
            raise TypeError(f"{name} takes no keyword {min(unknown)!r}")
        checked = Operation(core, "stream", name, **options)
        self._core, self._name = core, name
        self._options: dict[str, Any] = {
            "priority": checked.priority,
            "deadline": checked.deadline if checked.deadline < math.inf else None,
            "user_data": checked.user_data,
            "wait": False,
        }
        self._passes = weakref.WeakSet[_Iterator[T]]()

    def __iter__(self) -> "_Iterator[T]":
        self._follow_fork()
        if not self._core.is_blocking:
            raise TypeError(f"{self._name}: its context is async: use `async for`")
        return self._begin()

    def __aiter__(self) -> "_Iterator[T]":
        self._follow_fork()
        if self._core.is_blocking:
            raise TypeError(f"{self._name}: its context is blocking: use `for`")
        return self._begin()

    def close(self) -> None:
        """Stop the passes whose iterators are still referenced."""
        for each in list(self._passes):
            each.close()

    async def aclose(self) -> None:
        self.close()

    @abc.abstractmethod
    def _pass(self) -> Pass[T]: ...

    @abc.abstractmethod
    def _current_core(self) -> Core:
        """In a forked child, the one that takes the place of the parent's."""

    def _follow_fork(self) -> None:
        if self._core.is_inherited:
            self._core = self._current_core()

    def _begin(self) -> "_Iterator[T]":
        self._passes.add(iterator := _Iterator(self._pass(), self._core))
        return iterator


class _Iterator(Generic[T]):
    """Not an async generator, which would go on reading until the loop got round to closing it."""

    def __init__(self, steps: Pass[T], core: Core) -> None:
        self._steps, self._core = steps, core
        self._turn = threading.Lock()
        self._is_closed = self._has_failed = False
        self._shortcut: Callable[[], T | None] | None = None

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._refuse_if_inherited()
        if not self._core.is_blocking:
            raise RuntimeError("next() would block the context's event loop: use `await anext()`")
        self._core.check_may_wait()
        if (item := self._take_shortcut()) is not None:
            return item
        while True:
            with DeferSignals(), self._serving():
                if not isinstance(step := self._resume(), Wait):
                    return step
                if step.request:
                    step.request.result()
                else:
                    time.sleep(NAP_S)

    async def __anext__(self) -> T:
        self._refuse_if_inherited()
        if self._core.is_blocking:
            raise TypeError("this iterator's context is blocking: use next()")
        try:
            with self._serving():
                await asyncio.sleep(0)  # or a consumer that is never kept waiting starves the loop
                if (item := self._take_shortcut()) is not None:
                    return item
                while isinstance(step := self._resume(), Wait):
                    await (step.request or asyncio.sleep(NAP_S))
                return step
        except StopIteration:
            raise StopAsyncIteration from None

    def close(self) -> None:
        """While a consumer is being served, it is that which stops the pass."""
        self._is_closed, self._shortcut = True, None
        if self._core.is_inherited:  # its requests are the parent's
            return
        loop = self._core.loop
        if loop and loop.is_running() and not self._is_at_home():
            loop.call_soon_threadsafe(self.close)  # only the loop may cancel its futures
            return
        with DeferSignals():
            if self._turn.acquire(blocking=False):
                try:
                    self._steps.close()
                finally:
                    self._turn.release()

    async def aclose(self) -> None:
        self.close()

    def __del__(self) -> None:
        """The collector may run this on any thread, and in the midst of anything."""
        loop = self._core.loop
        if self._core.is_inherited:  # closing the pass would take locks of the parent's threads
            fork.leak(self._steps)
        elif (
            loop
            and loop.is_running()
            and (not self._is_at_home() or in_critical_section(sys._getframe().f_back))
        ):
            loop.call_soon_threadsafe(self._steps.close)
        else:
            self.close()

    def _resume(self) -> T | Wait:
        self._shortcut = None
        if isinstance(step := next(self._steps), Shortcut):
            self._shortcut = step.take
            return cast(T, step.item)
        return step

    def _take_shortcut(self) -> T | None:
        try:
            return take() if (take := self._shortcut) else None
        except BaseException:
            self._has_failed = True  # or the pass would go on without the item that was lost
            self.close()
            raise

    def _is_at_home(self) -> bool:
        """Whether this thread may make and cancel the context's requests."""
        core = self._core
        return core.is_blocking or core.loop is asyncio._get_running_loop()

    def _refuse_if_inherited(self) -> None:
        if self._core.is_inherited:
            raise RuntimeError(
                "this iterator was made before the fork, and is the parent's: "
                "begin another loop over its pipeline"
            )

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        if self._has_failed:  # it must not seem to have come to its end
            raise RuntimeError("this pass was stopped by an error or a cancel: begin another")
        if not self._turn.acquire(blocking=False):
            raise RuntimeError("a pipeline's iterator serves one consumer at a time")
        try:
            yield
        except BaseException as error:
            self._is_closed, self._has_failed = True, not isinstance(error, StopIteration)
            raise
        finally:
            self._turn.release()
            if self._is_closed:
                self.close()
