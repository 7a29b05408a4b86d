"""Runs exit hooks in the workers of multiprocessing, which skip atexit."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any


def at_worker_exit(action: Callable[[], object], early: bool = False) -> Callable[[], object]:
    """Call `action` when this process ends, if it is a worker. Return a function that cancels this.

    Actions that are `early` come before all that are not.
    """
    multiprocessing: Any = sys.modules.get("multiprocessing")
    if not hasattr(multiprocessing, "util"):
        return lambda: None

    def after_its_threads() -> None:
        # This joins the application's threads, which the worker would do only after its hooks.
        threading._shutdown()  # type: ignore[attr-defined]
        action()

    def register(undo: contextlib.ExitStack) -> None:
        priority = -999 if early else -1000
        finalizer = multiprocessing.util.Finalize(None, after_its_threads, exitpriority=priority)
        undo.callback(finalizer.cancel)

    undo = contextlib.ExitStack()
    if hasattr(multiprocessing.current_process(), "_inheriting"):
        # The worker is still importing the main module, and will then forget its finalizers.
        multiprocessing.util.register_after_fork(undo, register)
    elif multiprocessing.parent_process():
        register(undo)
    return undo.close
