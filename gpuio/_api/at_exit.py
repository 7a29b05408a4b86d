"""Ends the contexts that a program leaves open.

A blocking context's requests are finished. An async context's are cancelled, except for its
captured saves, and are waited for. Otherwise their workers would still be inside KvikIO or the
driver as those are torn down, and a replacement could leave its temporary file behind.

Python runs exit hooks from the last registered to the first. This module's hook is registered at
import, so the application's later hooks run before it, and find their contexts open. The hooks that
must run after it are registered first, by the imports and by the last lines of this file.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Sequence

import gpuio.device  # noqa: F401 (Its exit hook must be registered first.)
from gpuio._api.run import run
from gpuio._core import join_all, protection
from gpuio._core.dispatcher import Dispatcher, all_dispatchers
from gpuio._core.operation import Operation
from gpuio._core.operation_info import SHUTDOWN
from gpuio._runtime.worker_exit import at_worker_exit

MAX_LOOP_WAIT_S = 3600
"""This bounds a wait for another thread's loop, because `stall_timeout` may be infinite."""

after_closing: list[Callable[[], object]] = []
"""These are called at the program's exit, once the blocking contexts are closed."""
_blocking_closes: dict[Callable[[], object], None] = {}


def close_at_exit(close: Callable[[], object]) -> Callable[[], object]:
    """Have a blocking context closed at exit. Return a function that cancels this."""
    _blocking_closes[close] = None
    return lambda: _blocking_closes.pop(close, None)


def register_worker_exit() -> None:
    """Have the hook run in a worker of multiprocessing too, although such a worker skips atexit."""
    _register_once(os.getpid())


@functools.cache
def _register_once(pid: int) -> object:
    # The cache must keep the result. Without it, a worker that is still starting forgets the hook.
    return at_worker_exit(_end_contexts, early=True)


def _end_contexts(after_closing: Sequence[Callable[[], object]] = ()) -> None:
    with contextlib.ExitStack() as stack:  # They run last to first, even if one raises.
        for action in (_cancel_async_contexts, *after_closing, *_blocking_closes):
            stack.callback(action)


def _cancel_async_contexts() -> None:
    for dispatcher in list(all_dispatchers):
        loop = dispatcher.loop
        if dispatcher.is_blocking or not loop or not dispatcher.live:
            continue
        if loop.is_running():  # Only a daemon thread can still be running it.
            _cancel_on_another_thread(dispatcher, loop)
        else:  # A new loop is used, so that none of the application's tasks runs again.
            run(_cancel_and_wait(dispatcher))


def _cancel_on_another_thread(dispatcher: Dispatcher, loop: asyncio.AbstractEventLoop) -> None:
    """That thread's loop may be blocked, so wait only while captured saves make progress."""
    cancelling = asyncio.run_coroutine_threadsafe(_cancel_and_wait(dispatcher), loop)
    timeout_s, moved = min(2 * dispatcher.options.stall_timeout, MAX_LOOP_WAIT_S), 0
    while not concurrent.futures.wait([cancelling], timeout_s).done:
        before, moved = moved, sum(op.moved for op in protection.unfinished(dispatcher))
        if moved == before:
            raise TimeoutError("a context's event loop does not answer, so its requests go on")


async def _cancel_and_wait(dispatcher: Dispatcher) -> None:
    dispatcher.move_to(asyncio.get_running_loop())
    protection.cancel_all_if_pressed_twice(dispatcher)
    op = Operation(dispatcher, SHUTDOWN, "gpuio.Context")
    cancel_and_join = functools.partial(join_all, cancel=True)
    await dispatcher.launch(op, cancel_and_join, list(dispatcher.live), cleanup=True)


# The first `weakref.finalize` of a process registers the exit hook that runs all of them. They
# remove regions and temporary folders, which requests may still be using until our hook has run.
weakref.finalize(_end_contexts, int).detach()
atexit.register(_end_contexts, after_closing)
