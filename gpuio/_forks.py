"""What becomes of contexts in a forked child, such as a DataLoader's worker.

The child has none of their threads, and shares their descriptors with its parent. So it never uses
or frees what it inherits: each context starts afresh when the child first calls it.
"""

import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from gpuio import _late
from gpuio._dispatcher import Dispatcher
from gpuio.device import _cuda


class Heir(Protocol):
    def _disown(self) -> None: ...


dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
contexts: weakref.WeakSet[Heir] = weakref.WeakSet()


def never_free(inherited: object) -> None:
    """Not even at exit, since that would join threads that are not there."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _in_child() -> None:
    _cuda.after_fork()
    for context in list(contexts):
        context._disown()
    for dispatcher in list(dispatchers):
        never_free(dispatcher)
        dispatcher.lock = threading.RLock()
        dispatcher.inherited = dispatcher.closing = True
    dispatchers.clear()


os.register_at_fork(before=_cuda.before_fork, after_in_child=_in_child)
os.register_at_fork(  # the later is called first: an import may need what the other holds
    before=_late.before_fork, after_in_parent=_late.in_parent, after_in_child=_late.in_child
)


def at_a_worker_s_end(action: Callable[[], object], early: bool = False) -> Callable[[], object]:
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
