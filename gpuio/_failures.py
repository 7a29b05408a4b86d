"""Failures that nobody has seen, to be raised when their context or handle is left."""

import weakref
from typing import Any

from gpuio._operation import Operation
from gpuio._request import Request


class Failures:
    """Holds no request, because one that has raised holds its caller's frames, buffers and all."""

    def __init__(self) -> None:
        self._requests: weakref.WeakValueDictionary[int, Request[Any]]
        self._requests = weakref.WeakValueDictionary()
        self._dropped: dict[int, Operation] = {}  # the first of each group, by the group's id

    def add(self, request: Request[Any]) -> None:
        self._requests[request.id] = request

    def adopt(self, operation: Operation) -> None:
        """Keep the failure of a request that was dropped unseen."""
        if operation.error:
            self._dropped.setdefault(id(operation.group), operation)

    def take(self, group: set[Operation] | None = None) -> BaseException | None:
        """The earliest unseen failure of one handle, or of all. It then counts as seen."""
        unseen = [
            request
            for request in list(self._requests.values())
            if request._is_unseen() and (group is None or request._operation.group is group)
        ]
        operations = [request._operation for request in unseen]
        for key in list(self._dropped):
            if group is None or key == id(group):
                operations.append(self._dropped.pop(key))
        if not operations:
            return None
        first = min(operations, key=lambda operation: operation.id)
        if request := self._requests.pop(first.id, None):
            request.add_done_callback(lambda done: done.cancelled() or done.exception())
        return first.error
