"""A call of the context's, on its way to a server."""

import asyncio
import errno
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuio.transports import Caller
from gpuio.transports.remote import wire
from gpuio.transports.remote.loops import LoopThread
from gpuio.transports.remote.wire import Frame, Kind

T = TypeVar("T")

LONGEST_S = 1e9


class Petition:
    """The context may withdraw it, until it insists."""

    def __init__(self, caller: Caller) -> None:
        self.priority, self.deadline, self.submitted_at = (
            caller.priority,
            caller.deadline,
            caller.submitted_at,
        )
        self._future: Future[Any] = Future()

    def frame(self, kind: Kind, **fields: Any) -> Frame:
        left_s = self.deadline - time.monotonic()
        timeout_us = math.ceil(max(left_s * 1e6, 1)) if left_s < LONGEST_S else 0
        return Frame(kind, priority=self.priority, timeout_us=timeout_us, **fields)

    def insist(self) -> None:
        """Call this before anything that the context must know the outcome of."""
        if not self._claim():
            raise asyncio.CancelledError

    def run(self, thread: LoopThread, work: Callable[["Petition"], Awaitable[T]]) -> Future[T]:
        future = self._future

        async def carry_out() -> None:
            try:
                result = await work(self)
            except Exception as error:
                if self._claim():
                    future.set_exception(error)
            except asyncio.CancelledError:
                if self._claim():  # it was not withdrawn, so the context is closing
                    future.set_exception(wire.decode_error(errno.ESHUTDOWN))
            else:
                if self._claim():
                    future.set_result(result)

        def begin() -> None:
            task = thread.spawn(carry_out())
            future.add_done_callback(
                lambda done: thread.call(task.cancel) if done.cancelled() else None
            )

        thread.call(begin)
        return future

    def _claim(self) -> bool:
        future = self._future
        return future.running() or (not future.done() and future.set_running_or_notify_cancel())
