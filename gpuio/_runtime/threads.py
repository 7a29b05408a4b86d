"""Starts gpuio's threads, and parks their event loops when the interpreter exits.

A uvloop loop that wakes after the interpreter has gone asks for the GIL, and crashes. One timer is
enough for that if the process is slow to exit, as it is with CUDA. So each loop that is left at
exit is given a callback that never returns.
"""

import asyncio
import atexit
import contextlib
import signal
import sys
import threading
import weakref
from collections.abc import Callable

PARK_TIMEOUT_S = 1.0
SYNCHRONOUS_SIGNALS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")

_loops: weakref.WeakKeyDictionary[threading.Thread, asyncio.AbstractEventLoop]
_loops = weakref.WeakKeyDictionary()
_blocked: set[int] = set()


def leave_signals_to_the_program() -> None:
    """Block signals on the threads that start from now on, for a C program that embeds gpuio.

    A Python program does not want this: its callbacks may start children, which inherit the mask.
    """
    _blocked.update(signal.valid_signals() - {signal.Signals[name] for name in SYNCHRONOUS_SIGNALS})


def spawn(name: str, run: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. Every thread of gpuio's Python code starts here."""
    if sys.is_finalizing():  # Python 3.11 would wait for ever for the thread to start.
        raise RuntimeError("no thread can start while the interpreter exits")
    thread = threading.Thread(target=run, name=name, daemon=True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _blocked)
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread


def start(loop: asyncio.AbstractEventLoop, name: str, run: Callable[[], None]) -> threading.Thread:
    """Start a thread whose `run` runs this loop, and park that loop at exit."""
    thread = spawn(name, run)
    _loops[thread] = loop
    return thread


# This is registered before the hook that closes contexts, so it runs after that.
@atexit.register
def _park_loops() -> None:
    parked = threading.Semaphore(0)

    def park() -> None:
        parked.release()
        threading.Event().wait()

    for thread, loop in list(_loops.items()):
        if thread.is_alive():
            with contextlib.suppress(RuntimeError):  # The loop has just been closed.
                loop.call_soon_threadsafe(park)
                parked.acquire(timeout=PARK_TIMEOUT_S)
