"""`gpuio.run`: `asyncio.run` on uvloop, with signals that never interrupt gpuio's own work.

It has its own handler of Ctrl-C, because asyncio's cancels the task in the midst of whatever runs.
`in_critical_section` knows this module by name. It takes the frames above these for the loop's.
"""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from types import FrameType
from typing import Any, TypeVar

from gpuio._core import protection
from gpuio._core.dispatcher import Dispatcher, all_dispatchers
from gpuio._runtime import std_fds
from gpuio._runtime.signals import OTHER_SIGNALS, DeferSignals, HandlerOverride, in_critical_section

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T], *, debug: bool | None = None) -> T:
    """Run a coroutine on a new uvloop event loop, as `asyncio.run` would on asyncio's.

    The first Ctrl-C cancels the coroutine, and so its requests, but captured saves are finished.
    A second Ctrl-C stops those too, and does not wait for a target that hangs. It raises
    KeyboardInterrupt at once, unless gpuio's own code is running: then it is raised just after.
    A `sys.exit` in a signal's handler is deferred likewise, if that was set before this call.

    Args:
        main: The coroutine.
        debug: Whether the loop runs in asyncio's debug mode. None leaves that to the environment.

    Returns:
        What the coroutine returns.

    Raises:
        KeyboardInterrupt: Ctrl-C has cancelled the coroutine.
        RuntimeError: A loop is running on this thread already.
        ValueError: `main` is no coroutine.

    Example:
        ```python
        async def main():
            async with gpuio.Context() as ctx:
                return await ctx.stat("data.bin")

        assert gpuio.run(main()).size == 1 << 20
        ```
    """
    if asyncio._get_running_loop():
        raise RuntimeError(
            "gpuio.run cannot be called where a loop is running: await the coroutine instead"
        )
    if not asyncio.iscoroutine(main):
        raise ValueError(f"a coroutine was expected, got {main!r}")
    with (
        DeferredExit() as exits,
        asyncio.Runner(debug=debug, loop_factory=std_fds.new_loop) as runner,
    ):
        return exits.run(runner.get_loop().create_task(main))


class DeferredExit(HandlerOverride):
    """Handles the signals of one run, and defers KeyboardInterrupt and SystemExit to a safe moment.

    It defers them by raising them again from a callback of the loop. No other exception can be
    deferred so, because a loop logs and swallows every other one that a callback raises.
    """

    _signals = OTHER_SIGNALS
    _task: asyncio.Task[Any] | None = None
    _sigint_handler: Any = None
    """The handler that `_on_ctrl_c` has replaced."""
    _presses = 0
    """How often Ctrl-C has been pressed. The first press raises nothing that could be counted."""
    _deferred: BaseException | None = None

    def run(self, task: asyncio.Task[T]) -> T:
        """Run the task's loop until the task is done, and return its result."""
        self._task, loop = task, task.get_loop()
        self._sigint_handler = handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and _is_default(handler):
            signal.signal(signal.SIGINT, self._on_ctrl_c)
        try:
            try:
                return loop.run_until_complete(task)
            finally:  # If it were raised later, it would interrupt the cleanup of the other tasks.
                self._raise_deferred()
        except asyncio.CancelledError:
            if self._presses:
                raise KeyboardInterrupt from None
            raise
        except KeyboardInterrupt:
            self._cancel_saves_if_pressed_twice(loop)
            for dispatcher in _dispatchers_on(loop):
                dispatcher.give_up_on_stopping()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            super().__exit__()
            self._raise_deferred()  # The loop may have had no further turn in which to raise it.
        finally:
            if signal.getsignal(signal.SIGINT) == self._on_ctrl_c:
                signal.signal(signal.SIGINT, self._sigint_handler)

    def _on_ctrl_c(self, _: int, frame: FrameType | None) -> None:
        assert self._task
        self._presses += 1
        loop = self._task.get_loop()
        if self._presses == 1 and not self._task.done() and self._can_defer():
            loop.call_soon_threadsafe(self._task.cancel)
            return
        if not loop.is_closed() and not self._is_inherited():
            # KeyboardInterrupt may be raised in a task, and so not reach `run` at once. That task
            # would wait for its captured saves as it leaves their context.
            loop.call_soon_threadsafe(self._cancel_saves_if_pressed_twice, loop)
        self._raise_when_safe(KeyboardInterrupt(), frame)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except (SystemExit, KeyboardInterrupt) as error:
            self._raise_when_safe(error, frame)

    def _cancel_saves_if_pressed_twice(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._presses > 1:
            for dispatcher in _dispatchers_on(loop):
                protection.cancel_all(dispatcher)

    def _can_defer(self) -> bool:
        """The loop gets no turn during a blocking call, and never in a forked child."""
        return not DeferSignals.delivering and not self._is_inherited()

    def _raise_when_safe(self, error: BaseException, frame: FrameType | None) -> None:
        loop = self._task.get_loop() if self._task else None
        if not (loop and loop.is_running() and self._can_defer()):
            raise error
        # A loop that runs but is not the running loop is starting or stopping. If uvloop is
        # interrupted then, it counts as running for ever, and cannot be closed.
        if asyncio._get_running_loop() and not in_critical_section(frame):
            raise error
        self._deferred = error
        loop.call_soon_threadsafe(self._raise_deferred)

    def _raise_deferred(self) -> None:
        error, self._deferred = self._deferred, None
        if error:
            raise error


def _dispatchers_on(loop: asyncio.AbstractEventLoop) -> list[Dispatcher]:
    return [each for each in list(all_dispatchers) if each.loop is loop]


def _is_default(handler: object) -> bool:
    """In a forked child, the handler of the parent's run acts as Python's default one does."""
    owner = getattr(handler, "__self__", None)
    return handler is signal.default_int_handler or isinstance(owner, DeferredExit)
