"""gpuio's threads, and the event loops on them, which must not be woken once Python has gone.

uvloop would then ask for the GIL of no interpreter, and crash: a timer is enough, if the process is
slow to exit, as it is with CUDA. So whichever are left are put to sleep for good.
"""

import asyncio
import atexit
import contextlib
import signal
import sys
import threading
import weakref
from collections.abc import Callable

PATIENCE_S = 1.0
FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")

_loops: weakref.WeakKeyDictionary[threading.Thread, asyncio.AbstractEventLoop]
_loops = weakref.WeakKeyDictionary()
_blocked: set[int] = set()


def leave_signals_to_the_program() -> None:
    """Not for a Python program, whose callbacks may start children that inherit the mask."""
    _blocked.update(signal.valid_signals() - {signal.Signals[name] for name in FAULTS})


def spawn(name: str, run: Callable[[], object]) -> threading.Thread:
    if sys.is_finalizing():  # where Python 3.11 would wait for ever for it to start
        raise RuntimeError("no thread can start while the interpreter exits")
    thread = threading.Thread(target=run, name=name, daemon=True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _blocked)
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread


def start(loop: asyncio.AbstractEventLoop, name: str, run: Callable[[], None]) -> threading.Thread:
    thread = spawn(name, run)
    _loops[thread] = loop
    return thread


@atexit.register  # before those that close contexts, so it runs after them
def _put_to_sleep() -> None:
    asleep = threading.Semaphore(0)

    def sleep() -> None:
        asleep.release()
        threading.Event().wait()

    for thread, loop in list(_loops.items()):
        if thread.is_alive():
            with contextlib.suppress(RuntimeError):  # it has just been closed
                loop.call_soon_threadsafe(sleep)
                asleep.acquire(timeout=PATIENCE_S)
