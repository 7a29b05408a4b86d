"""Holds Ctrl-C back while a blocking call is in the dispatcher.

KeyboardInterrupt can strike between any two steps of the main thread, and would leave a queue half
changed, or tear a request from a buffer that is still in use.
"""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from signal import SIGINT
from types import FrameType

_signal = importlib.import_module("_signal")  # `signal` wraps these calls at five times their cost


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    handler = _signal.getsignal(SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    frames: list[FrameType | None] = []
    _signal.signal(SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        _signal.signal(SIGINT, handler)
        if frames:
            handler(SIGINT, frames.pop())
