"""Where libgpuio's calls arrive."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from gpuio._api import at_exit
from gpuio._runtime import threads
from gpuio.capi import LIBRARY, _calls, _objects
from gpuio.capi._errors import Answer, answer_of

VERSION = 1
"""Of the private calls between the library and this package. LOADER in csrc/call.c has it too."""

_Word = ctypes.c_uint64
_Deliver = ctypes.CFUNCTYPE(None, _Word, _Word, ctypes.c_int64, ctypes.c_char_p, _Word)


def connect(
    version: int, deliver: int, shut_out: int, avoid_thread: int, is_embedded: bool
) -> Callable[[str, tuple[Any, ...]], Answer]:
    """Gives the function that takes the library's calls.

    `deliver`, `shut_out` and `avoid_thread` are the addresses of functions in the library.
    """
    if version != VERSION:
        raise ImportError(f"this libgpuio.so is of another version than {LIBRARY}")
    if is_embedded:
        threads.leave_signals_to_the_program()
    else:
        ctypes.CFUNCTYPE(None, _Word)(avoid_thread)(threading.main_thread().ident)
    _objects.Pending.deliver = _Deliver(deliver)
    at_exit.after_closing.append(functools.partial(_at_exit, ctypes.CFUNCTYPE(None)(shut_out)))
    return lambda name, arguments: answer_of(getattr(_calls, name), *arguments)


def _at_exit(shut_out: Callable[[], None]) -> None:
    """Of an interpreter that was joined. C may go on, and must find its callbacks called."""
    for number in _objects.numbers_of(_objects.Session):
        answer_of(_calls.finalize, number)
    shut_out()
