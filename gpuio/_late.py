"""Imports that are put off until their first use, which may be on any thread.

Two threads that enter a package by different modules can each meet the other's half, so they take
turns. And a forked child that inherited half an import would wait for the other half for ever, so a
fork waits for them all.
"""

import contextlib
import importlib
import pkgutil
import sys
import threading
from collections.abc import Iterator
from typing import Any

_turns = threading.Condition()
_importers: dict[str, int] = {}
"""The thread whose turn it is, by top-level package: a slow library holds up no other."""


def module(name: str) -> Any:
    if name in sys.modules:
        return importlib.import_module(name)
    with importing(name):
        return importlib.import_module(name)


def attribute(path: str) -> Any:
    """Of the form "module:name", as an entry point is."""
    with importing(path.partition(":")[0]):
        return pkgutil.resolve_name(path)


@contextlib.contextmanager
def importing(name: str) -> Iterator[None]:
    """Around an import of that module or package, which is not at the top of a file."""
    package, me = name.partition(".")[0], threading.get_ident()
    if _importers.get(package) == me:
        yield
        return
    try:
        with _turns:
            _turns.wait_for(lambda: _importers.setdefault(package, me) == me)
        yield
    finally:
        with _turns:
            if _importers.get(package) == me:
                del _importers[package]
                _turns.notify_all()


def before_fork() -> None:
    me = threading.get_ident()
    _turns.acquire()
    _turns.wait_for(lambda: set(_importers.values()) <= {me})


after_fork = _turns.release
