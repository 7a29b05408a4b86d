"""Failures that nobody has seen, to be raised when their context or handle is left."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuio._operation import Operation
    from gpuio._request import Request


def mark_as_seen(request: "Request[Any]") -> None:
    if not request.cancelled():
        request.exception()


class Failures:
    """Holds no request, because one that has raised holds its caller's frames, buffers and all."""

    def __init__(self) -> None:
        self._requests: dict[int, weakref.ref[Request[Any]]] = {}
        self._dropped: Operation | None = None

    def add(self, request: "Request[Any]") -> None:
        number, requests = request.id, self._requests
        # The callback is no Python function, since a Ctrl-C that struck in one would be lost.
        requests[number] = weakref.ref(request, functools.partial(requests.pop, number))

    def adopt(self, operation: "Operation") -> None:
        """Keep the failure of a request that was dropped unseen, if it is the earliest."""
        if operation.error and (not self._dropped or operation.id < self._dropped.id):
            self._dropped = operation

    def pass_to(self, other: "Failures") -> None:
        for request in self._alive():
            other.add(request)
        if self._dropped:
            other.adopt(self._dropped)
        self._requests.clear()
        self._dropped = None

    def take(self, among: "Callable[[Request[Any]], bool] | None" = None) -> BaseException | None:
        """The earliest unseen failure, which then counts as seen. The others are only logged.

        Requests that `among` rejects are left for a later call.
        """
        requests = list(filter(among, self._alive()))
        unseen = {request._operation: request for request in requests if request._is_unseen()}
        first = min(filter(None, [self._dropped, *unseen]), key=lambda op: op.id, default=None)
        for request in requests:
            self._requests.pop(request.id, None)
        self._dropped = None
        if first in unseen:
            unseen[first].add_done_callback(mark_as_seen)
        return first.error if first else None

    def _alive(self) -> "list[Request[Any]]":
        return [request for reference in self._requests.copy().values() if (request := reference())]
