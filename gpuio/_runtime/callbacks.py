"""Calls code that is not gpuio's: the application's callbacks, and logging's filters and handlers.

One thread often finishes many requests in a row. If such code raised there, the requests after it
would never be finished, and `sys.exit` would end a blocking context's thread. So whatever it
raises is reported, and the thread goes on.
"""

import asyncio
import contextlib
import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any

FAILED = "%s failed"


class GuardedLogger(logging.LoggerAdapter[logging.Logger]):
    """A logger that does not let a filter's or a handler's exception reach its caller."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        try:
            self.logger.log(level, msg, *args, stacklevel=2, **kwargs)
        except BaseException as error:
            if not _exit_through_the_loop(error):
                # Logging prints its own errors in the same way.
                with contextlib.suppress(OSError, ValueError):  # stderr may be closed.
                    traceback.print_exception(error)


log = GuardedLogger(logging.getLogger("gpuio"))


def call(what: str, function: Callable[..., object], *arguments: object) -> bool:
    """Call the function, and report it if it raises. Return whether it ended normally."""
    try:
        function(*arguments)
    except BaseException as error:
        report(what, error)
        return False
    return True


def report(what: str, error: BaseException) -> None:
    """Log an exception of the application's code. The caller must not hold a context's lock."""
    if not _exit_through_the_loop(error):
        log.error(FAILED, what, exc_info=error)


def _exit_through_the_loop(error: BaseException) -> bool:
    """Have the main thread's loop raise a Ctrl-C or an exit on its next turn, if there is one."""
    loop = asyncio._get_running_loop()
    if not loop or threading.current_thread() is not threading.main_thread():
        return False
    if not isinstance(error, KeyboardInterrupt | SystemExit):
        return False

    def raise_it() -> None:
        raise error

    loop.call_soon(raise_it)
    return True
