"""What becomes of a context's requests when the program ends without closing it.

A blocking context's are finished. An async one's are cancelled, but for its captured saves, and
waited for. Else their workers would still be inside KvikIO or the driver as those are torn down,
and a replacement could leave its temporary file behind.

One hook does both. It is registered at import, so that the application's later ones run before it
and find their contexts open; and after those of `_daemons` and `_reclaimer`, which run after it.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import os
import weakref
from collections.abc import Callable

from gpuio._api import run
from gpuio._core import join_all, protection
from gpuio._core.dispatcher import Dispatcher, all_dispatchers
from gpuio._core.operation import Operation
from gpuio._core.operation_info import SHUTDOWN
from gpuio._runtime.worker_exit import at_worker_exit
from gpuio.device import _reclaimer  # noqa: F401 (for the order of the hooks)

after_closing: list[Callable[[], object]] = []
"""Called at exit, once the blocking contexts are closed."""
_closes: dict[Callable[[], object], None] = {}


def close_at_the_end(close: Callable[[], object]) -> Callable[[], object]:
    """Gives a way to cancel."""
    _closes[close] = None
    cancel_in_a_worker = at_worker_exit(close, early=True)

    def cancel() -> None:
        _closes.pop(close, None)
        cancel_in_a_worker()

    return cancel


def register_worker_exit() -> None:
    """End async contexts' requests in a worker of multiprocessing too, which skips atexit."""
    _register_once(os.getpid())


@functools.cache
def _register_once(pid: int) -> None:
    at_worker_exit(_cancel_what_is_left, early=True)


async def _cancel_all(dispatcher: Dispatcher) -> None:
    dispatcher.move_to(asyncio.get_running_loop())
    if protection.ctrl_c_count() > 1:
        protection.cancel_all(dispatcher)
    op = Operation(dispatcher, SHUTDOWN, "gpuio.Context")
    cancel_and_wait = functools.partial(join_all, cancel=True)
    await dispatcher.launch(op, cancel_and_wait, list(dispatcher.live), cleanup=True)


def _cancel_what_is_left() -> None:
    for dispatcher in list(all_dispatchers):
        loop = dispatcher.loop
        if dispatcher.is_blocking or not loop or not dispatcher.live:
            continue
        if loop.is_running():  # on a daemon thread
            cancelling = asyncio.run_coroutine_threadsafe(_cancel_all(dispatcher), loop)
            _wait_for_another_thread(dispatcher, cancelling)
        else:  # on a loop of our own, so that none of the application's tasks runs again
            run.run(_cancel_all(dispatcher))


def _wait_for_another_thread(
    dispatcher: Dispatcher, cancelling: concurrent.futures.Future[None]
) -> None:
    """That thread's loop may be blocked, so this waits only while captured saves make progress."""
    patience_s, moved = min(2 * dispatcher.options.stall_timeout, 3600), 0
    while not concurrent.futures.wait([cancelling], patience_s).done:
        before, moved = moved, sum(op.moved for op in protection.unfinished(dispatcher))
        if moved == before:
            raise TimeoutError("a context's event loop does not answer, so its requests go on")


def _at_exit() -> None:
    with contextlib.ExitStack() as stack:  # last to first, and each even if another raises
        for action in (_cancel_what_is_left, *after_closing, *_closes):
            stack.callback(action)


# The first finaliser registers the hook of them all, which removes regions and temporary folders.
weakref.finalize(_at_exit, int).detach()
atexit.register(_at_exit)
