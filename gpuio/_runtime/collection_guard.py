"""Keeps gpuio's threads from freeing garbage while h5py may be waiting for them.

h5py holds a lock of the whole process while it reads a file object, and takes the same lock to free
any of its objects. If the garbage collector freed one on a thread that the read waits for, both
would wait for ever. So a collection on such a thread is made to free nothing. That garbage moves
to an older generation, and one of the application's threads frees it later.
"""

import gc
import operator
import sys
import threading
import weakref

_files: weakref.WeakSet[object] = weakref.WeakSet()
_kept: dict[str, list[list[object]]] = {}
"""During such a collection, it has every object that might be freed, under the key "stop"."""


def protect(file: object) -> None:
    """Begin to guard, if h5py is in use, until the file is freed or given to `release`."""
    if "h5py" in sys.modules and file not in _files:
        if _callback not in gc.callbacks:
            # `pop` lets go at the phase "stop", before any Python code runs. Otherwise another
            # thread might get a turn, and leave ours the last reference to an object of h5py's.
            gc.callbacks.insert(0, _kept.pop)
            gc.callbacks.append(_callback)
        _files.add(file)


def release(file: object) -> None:
    _files.discard(file)


def _keep_garbage(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and _files:
        # No other thread gets a turn after the objects are listed, since no call follows.
        _kept["stop"] = [*map(gc.get_objects, range(info["generation"] + 1))]


class CollectionCallback(threading.local):
    """On an application's thread it runs no Python code, in which a Ctrl-C would be lost."""

    def __init__(self) -> None:
        is_ours = threading.current_thread().name.startswith("gpuio")
        self.function = _keep_garbage if is_ours else operator.is_

    __call__ = property(operator.attrgetter("function"))


_callback = CollectionCallback()
