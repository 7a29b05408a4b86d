"""An event loop on a thread of its own, and waits that a cancel cannot cut short."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from gpuio._runtime import std_fds, threads
from gpuio._runtime.thread_pool import run_in_thread

T = TypeVar("T")

GRACE_S = 1.0


class ShieldedFuture(asyncio.Future[T]):
    """A task that is cancelled while it awaits this learns of that only once it is done."""

    on_cancel: Callable[[], object] | None = None

    def cancel(self, msg: object = None) -> bool:
        if self.on_cancel:
            self.on_cancel()
        return False

    def fail(self, error: BaseException) -> None:
        self.set_exception(error)
        self.exception()  # its task may be cancelled, and never look


def wrap_future(
    source: concurrent.futures.Future[T], on_cancel: Callable[[], object] | None = None
) -> ShieldedFuture[T]:
    """Another thread's future, as one of the running loop."""
    future: ShieldedFuture[T] = ShieldedFuture()
    future.on_cancel = on_cancel

    def copy(done: concurrent.futures.Future[T]) -> None:
        future.on_cancel = None  # which may refer to the source
        if done.cancelled():
            asyncio.Future.cancel(future)
        elif error := done.exception():
            future.fail(error)
        else:
            future.set_result(done.result())

    # It keeps its callbacks, so one that named it would leave its result to the collector.
    source.add_done_callback(lambda done: _call_soon(future.get_loop(), lambda: copy(done)))
    return future


def to_thread(function: Callable[..., T], *arguments: object) -> ShieldedFuture[T]:
    """A call that blocks, on a thread of its own."""
    return wrap_future(run_in_thread(function, *arguments))


class LoopThread:
    """For work that must go on while the application's loop is busy, or must not hold it up."""

    def __init__(self, name: str) -> None:
        self._loop = std_fds.new_loop()
        self._stopping = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threads.start(self._loop, name, self._run)

    def call(self, callback: Callable[[], object]) -> None:
        _call_soon(self._loop, callback)

    def run(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """On the thread itself."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def stop(self) -> None:
        """End once its tasks have. Those that take their time are cancelled."""
        self.call(self._stopping.set)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())
        self.ended.set_result(None)

    async def _serve(self) -> None:
        await self._stopping.wait()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=GRACE_S)


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # it is closed
        loop.call_soon_threadsafe(callback)
