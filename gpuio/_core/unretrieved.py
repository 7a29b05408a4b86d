"""Keeps the failures that nobody has retrieved, to raise one when a context or a handle closes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from gpuio._core.operation_info import OperationInfo


class RequestFuture(Protocol):
    """The part of a `Request` that the rest of the core uses."""

    @property
    def _operation(self) -> OperationInfo: ...
    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def exception(self) -> BaseException | None: ...
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...
    def _deliver(self) -> None: ...
    def _is_unretrieved(self) -> bool: ...


def mark_retrieved(request: RequestFuture) -> None:
    """Retrieve the outcome of a request that is done, so that its failure is not raised later."""
    if not request.cancelled():
        request.exception()


class UnretrievedErrors:
    """The unretrieved failures of one context, or of one resource.

    It holds their requests weakly, because an error that was raised holds its caller's buffers.
    """

    def __init__(self) -> None:
        self._requests: dict[int, weakref.ref[RequestFuture]] = {}
        self._earliest_dropped: OperationInfo | None = None

    def add_request(self, request: RequestFuture) -> None:
        """Keep track of a request that has failed, and whose failure may yet be retrieved."""
        number, requests = request._operation.id, self._requests
        # The callback is not a Python function, since a Ctrl-C that arrived in one would be lost.
        requests[number] = weakref.ref(request, functools.partial(requests.pop, number))

    def add_dropped(self, op: OperationInfo) -> None:
        """Keep a failure that nobody can retrieve any more, if it is the earliest such."""
        if op.error and (not self._earliest_dropped or op.id < self._earliest_dropped.id):
            self._earliest_dropped = op

    def move_to(self, other: "UnretrievedErrors") -> None:
        for request in self._alive():
            other.add_request(request)
        if self._earliest_dropped:
            other.add_dropped(self._earliest_dropped)
        self._requests.clear()
        self._earliest_dropped = None

    def take(self, among: Callable[[RequestFuture], bool] | None = None) -> BaseException | None:
        """Return the earliest unretrieved failure, and forget the others, which are only logged.

        Requests that `among` rejects are kept for a later call.
        """
        requests = list(filter(among, self._alive()))
        unretrieved = {each._operation: each for each in requests if each._is_unretrieved()}
        candidates = filter(None, [self._earliest_dropped, *unretrieved])
        first = min(candidates, key=lambda op: op.id, default=None)
        for request in requests:
            self._requests.pop(request._operation.id, None)
        self._earliest_dropped = None
        if first in unretrieved:
            unretrieved[first].add_done_callback(mark_retrieved)
        return first.error if first else None

    def _alive(self) -> list[RequestFuture]:
        return [request for reference in self._requests.copy().values() if (request := reference())]
