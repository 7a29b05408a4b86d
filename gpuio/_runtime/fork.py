"""Resets gpuio's state in a forked child, such as a DataLoader's worker.

The child has none of its parent's threads, and shares their descriptors. So it must neither use nor
free what it inherits. Whatever holds a lock, a thread or a descriptor registers with `after_fork`.
"""

import contextlib
import ctypes
import os
import types
import weakref
from collections.abc import Callable

from gpuio._runtime import lazy_import

_before: list[Callable[[], object]] = []
_functions: list[Callable[[], object]] = []
_methods = weakref.WeakKeyDictionary[object, Callable[..., object]]()


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child.

    Methods are called first, and then functions, each in the order in which they were registered.
    So when a function drops what the child has inherited, finalizers find their contexts marked as
    the parent's. An object may register one method, which does not keep the object alive.
    """
    if isinstance(reset, types.MethodType):
        _methods[reset.__self__] = reset.__func__
    else:
        _functions.append(reset)


def before_fork(prepare: Callable[[], object]) -> None:
    """Call `prepare` in the parent before every fork, once no lazy import is under way."""
    _before.append(prepare)


def leak(inherited: object) -> None:
    """Keep an object from being freed, even at exit, where it would join threads that are gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _prepare_all() -> None:
    for prepare in _before:
        prepare()


def _reset_all() -> None:
    resets = [types.MethodType(method, owner) for owner, method in _methods.items()] + _functions
    with contextlib.ExitStack() as stack:  # Each runs even if an earlier one raises.
        for reset in reversed(resets):
            stack.callback(reset)


os.register_at_fork(before=_prepare_all, after_in_child=_reset_all)
# Python calls the later `before` first. An import may need a lock that `_prepare_all` takes.
os.register_at_fork(
    before=lazy_import.before_fork,
    after_in_parent=lazy_import.in_parent,
    after_in_child=lazy_import.in_child,
)
