"""How arrays and pipelines refer to their context, and the default context of the process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from gpuio._core import Core
from gpuio._runtime.fork import after_fork
from gpuio._runtime.signals import DeferSignals

_lock = threading.Lock()
_default: Any = None


class ContextReference:
    """The `ContextRef` of a `Context`, whose module imports this one."""

    def __init__(self, context: Any) -> None:
        self.context = context

    @property
    def core(self) -> Core:
        core: Core = self.context._dispatcher
        return core

    def default(self) -> "ContextReference":
        return default_reference(type(self.context))

    @contextlib.contextmanager
    def new_blocking(self, **options: Any) -> Iterator["ContextReference"]:
        with type(self.context)(blocking=True, **options) as context:
            yield ContextReference(context)

    def __reduce__(self) -> tuple[Any, ...]:
        return default_reference, (type(self.context),)


def default_reference(context_class: type) -> ContextReference:
    """Return the process's default context, and make it if there is none yet."""
    global _default
    with DeferSignals(), _lock:
        _default = _default or context_class(blocking=True)
    return ContextReference(_default)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


after_fork(_after_fork)
