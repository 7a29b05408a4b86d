"""Futures for the parts of a request, such as one tensor of a load, or the capture of a save."""

import asyncio
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Container, Generator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar

from gpuio._core.blocking_future import BlockingFuture
from gpuio._core.interface import Core
from gpuio._core.request import Request
from gpuio._core.unretrieved import mark_retrieved

T = TypeVar("T")


class PartFuture(Generic[T]):
    """A future for a part of a request, as `Loading.ready` and `Saving.captured` give.

    In an async context it is an asyncio future: await it. In a blocking context it is a
    `concurrent.futures.Future`: call `result()`.

    If the request fails before the part is done, the future raises that failure, which then counts
    as retrieved. If the request is cancelled, so is the future. Cancelling the future affects
    neither the request nor any other future.
    """

    if TYPE_CHECKING:

        def done(self) -> bool:
            """Return whether the part is done, or the request has ended without it."""

        def cancel(self) -> bool:
            """Stop waiting for the part. The request goes on."""

        def cancelled(self) -> bool:
            """Return whether the future, or the request before the part was done, was cancelled."""

        def result(self, timeout: float | None = None) -> T:
            """Return the result, or raise the failure. Only a blocking context's waits for it."""

        def exception(self) -> BaseException | None:
            """Return the failure, or None if the part is done."""

        def add_done_callback(self, callback: Callable[[Self], object], /) -> None:
            """Call back with the future once it is done."""

        def __await__(self) -> Generator[Any, None, T]: ...


class _RetrievingFuture(PartFuture[Any]):
    """A failure that is retrieved from this future counts as retrieved from the request too."""

    failed_request: Request[Any] | None = None
    """It is kept until then, because dropping it would report its failure as unretrieved."""

    def exception(self, *args: Any, **kwargs: Any) -> BaseException | None:
        error = super().exception(*args, **kwargs)
        request, self.failed_request = self.failed_request, None
        if request:
            mark_retrieved(request)
        return error

    def result(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self.exception(*args, **kwargs)
            return super().result()
        finally:
            del self  # Otherwise the error's traceback would hold the caller's tensors in a cycle.


class _AsyncPartFuture(_RetrievingFuture, asyncio.Future[Any]):  # type: ignore[misc]
    def __await__(self) -> Generator[Any, None, Any]:
        if self.done() and not self.cancelled():  # asyncio would then not call our `result`.
            self.exception()
        return super().__await__()

    def __del__(self) -> None:
        """Log nothing. It is the request that reports a failure that nobody has retrieved."""


class _BlockingPartFuture(_RetrievingFuture, BlockingFuture[Any]):
    pass


_Future: TypeAlias = _AsyncPartFuture | _BlockingPartFuture


class PartTable:
    """The parts of one operation by name, and the futures that wait for them.

    All but `end` is used under the context's lock.
    """

    def __init__(self, core: Core, source: str) -> None:
        self._core, self._source = core, source
        self.awaited: dict[str, list[_Future]] = {}
        """The futures of the parts that are not yet done."""
        self._names: Container[str] | None = None
        self.results: dict[str, object] = {}
        """The results of the parts that are done."""

    def new_future(
        self, name: str, request: Request[Any], error: BaseException | None
    ) -> PartFuture[Any]:
        """Return a future for a part. `error` is the request's failure, if it has one.

        Each caller gets a future of its own, so that its cancel or timeout affects no other.
        """
        future: _Future
        if isinstance(request, asyncio.Future):
            future = _AsyncPartFuture(loop=request.get_loop())
        else:
            future = _BlockingPartFuture(self._core)
        if name in self.results:
            future.set_result(self.results[name])
        elif self._names is not None and name not in self._names:
            future.set_exception(self._no_such_part(name))
        elif request.done():
            _fail_or_cancel([future], request, error)
        else:
            self.awaited.setdefault(name, []).append(future)
        return future

    def set_names(self, names: Container[str]) -> None:
        """Say which parts there are. A future for any other fails, now or when it is made."""
        self._names = names
        for name in [name for name in self.awaited if name not in names]:
            futures, error = self.awaited.pop(name), self._no_such_part(name)
            self._core.defer(functools.partial(_resolve, futures, None, error))

    def forget_names(self) -> None:
        """Let go of the names, since the request is failing. Every further future gets that."""
        self._names = None

    def set_results(self, names: list[str], results: list[Any]) -> None:
        self.results.update(zip(names, results, strict=True))
        for name in list(filter(self.awaited.__contains__, names)) if self.awaited else ():
            self.set_result(name, self.results[name])

    def set_result(self, name: str, result: object) -> None:
        self.results[name] = result
        if futures := self.awaited.pop(name, None):
            self._core.defer(functools.partial(_resolve, futures, result, None))

    def end(self, request: Request[Any], error: BaseException | None) -> None:
        """End the futures that still wait, now that the request is done."""
        with self._core.lock:
            awaited, self.awaited = self.awaited, {}
        _fail_or_cancel([each for futures in awaited.values() for each in futures], request, error)

    def _no_such_part(self, name: str) -> Exception:
        return KeyError(f"{self._source}: the request has no part {name!r}")


def _fail_or_cancel(
    futures: list[_Future], request: Request[Any], error: BaseException | None
) -> None:
    if error:
        for future in futures:
            future.failed_request = request
        _resolve(futures, None, error)
    for future in futures:
        future.cancel()


def _resolve(futures: list[_Future], result: object, error: BaseException | None) -> None:
    for future in futures:
        # The application may have cancelled the future.
        with contextlib.suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)
