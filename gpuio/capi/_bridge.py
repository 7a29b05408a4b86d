"""The module that libgpuio imports. LOADER in csrc/call.c names it and its `connect`."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from gpuio._api import at_exit
from gpuio._runtime import threads
from gpuio.capi import LIBRARY, _calls, _objects
from gpuio.capi._errors import CResult, call_for_c

BRIDGE_VERSION = 3
"""The version of the private calls between the library and this package. LOADER has it too."""

_Uint64 = ctypes.c_uint64
_RunCallback = ctypes.CFUNCTYPE(None, _Uint64, _Uint64, ctypes.c_int64, ctypes.c_char_p, _Uint64)


def connect(
    version: int, run_callback: int, on_python_exit: int, set_main_thread: int, is_embedded: bool
) -> Callable[[str, tuple[Any, ...]], CResult]:
    """Return the function through which the library calls those of `_calls` by name.

    `run_callback`, `on_python_exit` and `set_main_thread` are the addresses of the library's
    functions of those names. `is_embedded` says that the library started this interpreter.
    """
    if version != BRIDGE_VERSION:
        raise ImportError(f"this libgpuio.so is of another version than {LIBRARY}")
    if is_embedded:
        threads.leave_signals_to_the_program()
    else:
        ctypes.CFUNCTYPE(None, _Uint64)(set_main_thread)(threading.main_thread().ident)
    _objects.CRequest.run_callback = _RunCallback(run_callback)
    at_exit.after_closing.append(
        functools.partial(_at_exit, ctypes.CFUNCTYPE(None)(on_python_exit))
    )
    return lambda name, arguments: call_for_c(getattr(_calls, name), *arguments)


def _at_exit(on_python_exit: Callable[[], None]) -> None:
    """Close C's contexts as a joined interpreter exits.

    The C program may go on running, so every callback that it waits for must be called now.
    """
    for handle in _objects.handles_of(_objects.CContext):
        call_for_c(_calls.finalize, handle)
    on_python_exit()
