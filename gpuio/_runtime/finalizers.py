"""Finalizers in which Ctrl-C is not lost.

A signal's handler can run at the start of any Python function, and Python ignores what is raised in
a `__del__` or a weak reference's callback. So each finalizer here is a generator that is already
waiting inside a `try` block, which leaves no moment at which the exception is ignored.
"""

import itertools
import weakref
from collections.abc import Callable, Generator
from sys import _getframe, is_finalizing

from gpuio._runtime.signals import raise_later

_references: dict[int, weakref.ref[object]] = {}
_numbers = itertools.count()


def on_drop(owner: object, callback: Callable[[], object]) -> Callable[[], object]:
    """Call back when the owner is freed, but not at exit. Return a function that cancels this.

    If the callback refers to the owner, even indirectly, the owner is never freed: see `DropGuard`.
    """
    number = next(_numbers)
    next(finalizer := _finalize(number, callback))
    _references[number] = weakref.ref(owner, finalizer.send)
    return lambda: _references.pop(number, None)


def _finalize(number: int, callback: Callable[[], object]) -> Generator[None, object, None]:
    try:
        try:
            yield
        except (KeyboardInterrupt, SystemExit) as error:
            raise_later(error, _getframe().f_back)
        _references.pop(number, None)
        if not is_finalizing():
            callback()
    except (KeyboardInterrupt, SystemExit) as error:
        raise_later(error, _getframe().f_back)
    yield  # If the generator ended, `send` would raise StopIteration.


class DropGuard:
    """Calls back when it is freed, even at exit. Its owner holds the only reference to it.

    The callback may refer to the owner, because the garbage collector can free that cycle. If
    Ctrl-C strikes in the callback, that is called once more.
    """

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callbacks = [callback]
        self._finalizer = _call_when_closed(self._callbacks)  # Python closes it as it frees it.
        next(self._finalizer)

    def cancel(self) -> None:
        self._callbacks.clear()


def _call_when_closed(callbacks: list[Callable[[], object]]) -> Generator[None, None, None]:
    try:
        yield
    except GeneratorExit:
        for callback in callbacks * 2:
            try:
                callback()
                return
            except (KeyboardInterrupt, SystemExit) as error:
                raise_later(error, _getframe().f_back)
