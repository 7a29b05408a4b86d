"""Protects an operation from every cancel that was not meant for it.

A save is protected once it has captured its tensors, because a program that fails needs its last
checkpoint most. An exception that leaves its context, the cancel of a task that awaits it, a first
Ctrl-C and the end of the program all wait for it. Its own `cancel()`, its own deadline, a second
Ctrl-C and a target that stalls still stop it.
"""

import asyncio
import contextlib
import functools
import sys
import threading
import traceback

from gpuio._core.interface import Core
from gpuio._core.operation import Operation
from gpuio._runtime.fork import after_fork

_unfinished: dict[Operation, asyncio.Event | None] = {}
"""The protected operations of all contexts. This keeps alive a context that was dropped."""

after_fork(_unfinished.clear)


def protect(op: Operation) -> None:
    """Call this under the lock, and call `release` once the operation is complete."""
    assert op.protection
    if op.protection.is_active:
        return
    op.protection.is_active = True
    _unfinished[op] = None
    if not op.core.is_blocking:
        op.core.defer(lambda: _start_waiting_task(op))


def release(op: Operation) -> None:
    if ended := _unfinished.pop(op, None):
        with contextlib.suppress(RuntimeError):  # The task's loop has been closed.
            ended.set()


def unfinished(core: Core) -> list[Operation]:
    """Return a context's protected operations."""
    return [op for op in list(_unfinished) if op.core is core]


def cancel_all(core: Core) -> None:
    """Cancel a context's protected operations, as a second Ctrl-C does."""
    for op in unfinished(core):
        core.call_from_application(functools.partial(core.cancel, op))


def cancel_all_if_pressed_twice(core: Core) -> None:
    """Cancel a context's protected operations if this thread is handling a second Ctrl-C."""
    if _ctrl_c_count() > 1:
        cancel_all(core)


def cancel_unless_protected(op: Operation) -> None:
    """Handle the interruption of whoever waits for an operation.

    An operation that is protected is stopped only if its target makes no progress.
    """

    def cancel() -> None:
        if op.is_protected:
            op.core.stop_if_idle([op])
        else:
            op.core.cancel(op)

    op.core.call_from_application(cancel)


def _ctrl_c_count() -> int:
    """Return how many presses of Ctrl-C this thread is handling, or the program is ending with."""
    errors = [sys.exception()]
    if not threading.main_thread().is_alive():
        errors.append(getattr(sys, "last_value", None))
    found: dict[int, BaseException] = {}
    while errors:
        if (error := errors.pop()) is not None and id(error) not in found:
            found[id(error)] = error
            errors.append(error.__context__)
    return sum(map(_presses_behind, found.values()))


def _presses_behind(error: BaseException) -> int:
    """`asyncio.run` cancels its main task at the first press. Its handler raises at the second."""
    if not isinstance(error, KeyboardInterrupt):
        return 0
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return 2 if any(frame.f_code.co_qualname == "Runner._on_sigint" for frame in frames) else 1


def _start_waiting_task(op: Operation) -> None:
    """Start a task that survives a cancel. `asyncio.run` waits for the tasks that are left."""
    if not op.is_complete and (loop := asyncio._get_running_loop()):
        _unfinished[op] = ended = asyncio.Event()
        task = loop.create_task(_wait(op, ended), name=f"gpuio finishes request {op.id}")
        # If its loop is never run again, the operation is finished at exit, on another loop.
        task._log_destroy_pending = False  # type: ignore[attr-defined]


async def _wait(op: Operation, ended: asyncio.Event) -> None:
    while not ended.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await ended.wait()
            return
        cancel_unless_protected(op)
        cancel_all_if_pressed_twice(op.core)
