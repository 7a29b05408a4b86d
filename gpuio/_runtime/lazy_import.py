"""Imports that are put off until their first use, which may be on any thread.

Two threads that enter a package by different modules can each meet the other's half, so they take
turns. And a forked child that inherited half an import would wait for the other half for ever, so a
fork takes every turn.
"""

import contextlib
import importlib
import pkgutil
import sys
import threading
import time
from typing import Any

from gpuio._runtime.signals import raise_later

FORK_WAITS_S = 10.0
"""Not for ever, since an import may need what the forking thread holds. PyTorch's takes seconds."""
LOOK_AGAIN_S = 0.005

_listing = threading.RLock()
_turns: dict[str, "threading.RLock"] = {}
"""By top-level package, so that a slow library holds up no other."""
_forking = threading.local()


def module(name: str) -> Any:
    if name in sys.modules:
        return importlib.import_module(name)
    with importing(name):
        return importlib.import_module(name)


def attribute(path: str) -> Any:
    """Of the form "module:name", as an entry point is."""
    with importing(path.partition(":")[0]):
        return pkgutil.resolve_name(path)


def importing(name: str) -> "threading.RLock":
    """To hold around an import of that module or package, if it is not at the top of a file."""
    with _listing:
        return _turns.setdefault(name.partition(".")[0], threading.RLock())


def before_fork() -> None:
    """Wait for the imports that are under way, even if a signal's handler raises meanwhile.

    Python ignores what a fork's hook raises, and forks anyway. So the wait goes on, for the child's
    sake, and the parent gets the exception after the fork.
    """
    _forking.held, _forking.interrupt = contextlib.ExitStack(), None
    deadline = time.monotonic() + FORK_WAITS_S
    while True:
        try:
            return _take_every_lock(_forking.held, deadline)
        except BaseException as error:
            if _forking.interrupt:  # After a second one, the user will wait no longer.
                return
            _forking.interrupt = error


def _take_every_lock(held: contextlib.ExitStack, deadline: float) -> None:
    """If one is busy, release all and retry, because a nested import would deadlock."""

    def take(lock: "threading.RLock") -> bool:
        return lock.acquire(blocking=False) and bool(held.callback(lock.release))

    while not (take(_listing) and all(map(take, _turns.values()))) and time.monotonic() < deadline:
        held.close()
        time.sleep(LOOK_AGAIN_S)


def in_parent() -> None:
    _forking.held.close()
    error, _forking.interrupt = _forking.interrupt, None
    if error:
        raise_later(error, sys._getframe().f_back)


def in_child() -> None:
    """If the wait was given up, some turns are of threads that are not here."""
    global _listing
    _listing = threading.RLock()
    _turns.clear()
