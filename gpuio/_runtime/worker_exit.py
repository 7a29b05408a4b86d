"""Runs exit hooks in the workers of multiprocessing, which skip atexit."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any


def at_worker_exit(action: Callable[[], object], early: bool = False) -> Callable[[], object]:
    """Stands in for atexit, which multiprocessing's forked children skip. Gives a way to cancel.

    Those that are `early` come before all that are not.
    """
    multiprocessing: Any = sys.modules.get("multiprocessing")
    if not hasattr(multiprocessing, "util"):
        return lambda: None

    def after_its_threads() -> None:
        threading._shutdown()  # type: ignore[attr-defined]  # which the worker would call next
        action()

    def register(undo: contextlib.ExitStack) -> None:
        priority = -999 if early else -1000
        finalizer = multiprocessing.util.Finalize(None, after_its_threads, exitpriority=priority)
        undo.callback(finalizer.cancel)

    undo = contextlib.ExitStack()
    if hasattr(multiprocessing.current_process(), "_inheriting"):
        # It is still importing the main module, and will then forget its finalisers.
        multiprocessing.util.register_after_fork(undo, register)
    elif multiprocessing.parent_process():
        register(undo)
    return undo.close
