"""A call from the context, which runs as a coroutine on the transport's thread."""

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

NO_DEADLINE_S = 1e9
"""A deadline that is further away than this is sent as no deadline."""


class RpcCall:
    """One call to a server, with the priority and the deadline of the request that makes it.

    The context can cancel the call through its future, until `make_uncancellable`.
    """

    def __init__(self, caller: Caller) -> None:
        self.priority = caller.priority
        self.deadline = caller.deadline
        self.submitted_at = caller.submitted_at
        self._future: Future[Any] = Future()

    def frame(self, kind: Kind, **fields: Any) -> Frame:
        """Return a frame that carries the call's priority and the time that it has left."""
        left_s = self.deadline - time.monotonic()
        timeout_us = math.ceil(max(left_s * 1e6, 1)) if left_s < NO_DEADLINE_S else 0
        return Frame(kind, priority=self.priority, timeout_us=timeout_us, **fields)

    def make_uncancellable(self) -> None:
        """Call this before a step whose outcome the context must learn, such as a change.

        Raise CancelledError if the call has been cancelled already.
        """
        if not self._try_claim():
            raise asyncio.CancelledError

    def run(self, thread: LoopThread, work: Callable[["RpcCall"], Awaitable[T]]) -> Future[T]:
        """Run `work(self)` on the thread. Cancelling the returned future cancels that task."""
        future = self._future

        async def run_and_resolve() -> None:
            try:
                result = await work(self)
            except Exception as error:
                if self._try_claim():
                    future.set_exception(error)
            except asyncio.CancelledError:
                if self._try_claim():  # Nobody cancelled the future, so the transport is closing.
                    future.set_exception(wire.decode_error(errno.ESHUTDOWN))
            else:
                if self._try_claim():
                    future.set_result(result)

        def start() -> None:
            task = thread.spawn(run_and_resolve())
            future.add_done_callback(
                lambda done: thread.call(task.cancel) if done.cancelled() else None
            )

        thread.call(start)
        return future

    def _try_claim(self) -> bool:
        """Mark the future as running, which no cancel can undo. Return False if it is too late."""
        future = self._future
        return future.running() or (not future.done() and future.set_running_or_notify_cancel())
