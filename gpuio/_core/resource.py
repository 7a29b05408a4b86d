"""How anything that a context holds open is closed: a handle's file, an array's, a stream's."""

import abc
from collections.abc import Collection
from typing import Any

from gpuio._base.priority import Priority
from gpuio._core.inflight import InflightSet
from gpuio._core.interface import Core, Outcome
from gpuio._core.operation import Operation
from gpuio._core.task_group import join_all, join_stuck
from gpuio.transports import File, Source


class Resource(abc.ABC):
    """Something open that operations use. A subclass opens it, and says how it is released.

    A close always takes these steps, whether the application or the context asks for it:

    1. New requests are refused.
    2. The operations in flight are waited for, or cancelled first if the close *abandons* them.
    3. `_release` is given the earliest failure that nobody has retrieved, and raises it.

    A second close waits for the first.
    """

    def __init__(self, core: Core, source: Source) -> None:
        self.core, self.source = core, source
        self.operations = InflightSet[Operation]()
        self.closing: Operation | None = None
        """The operation of the first close."""
        self._close_priority = Priority.NORMAL

    @property
    def closed(self) -> bool:
        return self.operations.closed

    def new_operation(self, verb: str, **options: Any) -> Operation:
        """Make an operation that a close of this resource will wait for."""
        op = Operation(self.core, verb, self.source.text, **options)
        op.inflight = self.operations
        return op

    def close(self, abandon: bool, priority: Priority | None = None, wait: bool = True) -> Outcome:
        """Close it for the application. Return None if there is nothing to wait for."""
        if self.core.is_inherited:  # The file is the parent's to commit or to discard.
            return None
        if self.closing and self.closing.is_complete:
            return self._on_second_close(abandon)
        priority = self._close_priority if priority is None else priority
        op = Operation(self.core, "close", self.source.text, priority, wait=wait)
        return self.core.launch(op, self._close, abandon, cleanup=True)

    def close_detached(self) -> Operation:
        """Under the lock: close what the application has left open. A failure is the context's."""
        op = Operation(self.core, "close", self.source.text)
        op.is_detached = True
        self.core.start(op, self._close_left_open(op))
        return op

    def _register(self) -> None:
        """Have the context close this resource, if it is still open when the context closes."""
        self.core.resources[self] = None

    def _on_open_failed(self) -> None:
        """Call this if the opening fails. That failure, and any later one, is the context's."""
        self.core.resources.pop(self, None)
        self.operations.unretrieved = None

    async def _close(self, op: Operation, abandon: bool) -> None:
        if self.closing:
            await join_all(op, [self.closing])
            return self._on_second_close(abandon)
        operations = self.operations
        self.closing, operations.closed = op, True
        self.core.resources.pop(self, None)
        self._on_closing()
        while others := [other for other in operations if not other.is_complete]:
            await join_all(op, sorted(others, key=lambda other: other.id), cancel=abandon)

        failure = None
        unretrieved, operations.unretrieved = operations.unretrieved, None
        if unretrieved and abandon:
            unretrieved.move_to(self.core.unretrieved)
        elif unretrieved:
            failure = unretrieved.take()
        await self._release(op, abandon, failure)

    async def _close_left_open(self, op: Operation) -> None:
        await self._close(op, abandon=False)

    def _on_closing(self) -> None:  # noqa: B027
        """This is called when the first close begins, before it waits for any operation."""

    def _on_second_close(self, abandon: bool) -> None:  # noqa: B027
        """This is called at the end of every later close, and may raise."""

    @abc.abstractmethod
    async def _release(self, op: Operation, abandon: bool, failure: BaseException | None) -> None:
        """Release what is held, now that every operation is complete. Then raise `failure`."""


async def close_file(
    op: Operation, file: File, users: Collection[Operation], failure: BaseException | None = None
) -> None:
    """Close a file whose users are complete. If one is stuck, the file is closed when that ends."""
    await join_stuck(op, users, failure)
    await op.wait_for(file.close(), shield=True)
