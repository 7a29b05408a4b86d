"""`asyncio.run`, on uvloop."""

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
    """Run a coroutine on a new uvloop loop, and give its result.

    Ctrl-C cancels it, and so its requests. A further one raises KeyboardInterrupt where it strikes,
    unless that is in the midst of gpuio's own work. Nor does a `sys.exit` strike there, from a
    signal's handler that was set before this call.
    """
    if asyncio._get_running_loop():
        raise RuntimeError(
            "gpuio.run cannot be called where a loop is running: await the coroutine instead"
        )
    if not asyncio.iscoroutine(main):
        raise ValueError(f"a coroutine was expected, got {main!r}")
    exits, before = _Exits(), signal.getsignal(signal.SIGINT)
    ours = threading.current_thread() is threading.main_thread() and _is_default(before)
    try:
        with exits, asyncio.Runner(debug=debug, loop_factory=std_fds.new_loop) as runner:
            loop = runner.get_loop()
            task = loop.create_task(main)
            exits.task = task
            if ours:
                signal.signal(signal.SIGINT, exits.on_ctrl_c)
            try:
                return exits.run_until_complete(task)
            except asyncio.CancelledError:
                if exits.presses:
                    raise KeyboardInterrupt from None
                raise
            except KeyboardInterrupt:
                for dispatcher in _dispatchers_on(loop):
                    if exits.presses > 1:
                        protection.cancel_all(dispatcher)
                    dispatcher.give_up_on_stopping()
                raise
    finally:
        if signal.getsignal(signal.SIGINT) == exits.on_ctrl_c:
            signal.signal(signal.SIGINT, before)


def _dispatchers_on(loop: asyncio.AbstractEventLoop) -> list[Dispatcher]:
    return [each for each in list(all_dispatchers) if each.reactor.loop is loop]


def _cancel_protected(loop: asyncio.AbstractEventLoop) -> None:
    for dispatcher in _dispatchers_on(loop):
        protection.cancel_all(dispatcher)


def _is_default(handler: object) -> bool:
    """Or acts as that does: in a forked child, the handler of the run that its parent was in."""
    owner = getattr(handler, "__self__", None)
    return handler is signal.default_int_handler or isinstance(owner, _Exits)


class _Exits(HandlerOverride):
    """Puts off the two exceptions that a loop lets out of a callback. It would swallow others."""

    _signals = OTHER_SIGNALS
    task: asyncio.Task[Any] | None = None
    presses = 0
    """How many times Ctrl-C has been pressed."""
    _put_off: BaseException | None = None

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._raise_what_was_put_off()  # if the loop had no further turn

    def run_until_complete(self, task: asyncio.Task[T]) -> T:
        try:
            return task.get_loop().run_until_complete(task)
        finally:  # or it would strike as the tasks that are left clean up
            self._raise_what_was_put_off()

    def on_ctrl_c(self, _: int, frame: FrameType | None) -> None:
        self.presses += 1
        loop = self.task.get_loop() if self.task else None
        if self.presses > 1 and loop and not loop.is_closed() and not self._is_inherited():
            # KeyboardInterrupt may be raised in a task, which would then wait for its captured
            # saves as it leaves their context.
            loop.call_soon_threadsafe(_cancel_protected, loop)
        if self.presses == 1 and self.task and not self.task.done() and self._may_put_off():
            self.task.get_loop().call_soon_threadsafe(self.task.cancel)
        else:
            self._raise_when_safe(KeyboardInterrupt(), frame)

    def _may_put_off(self) -> bool:
        """The loop gets no turn during a blocking call, nor ever in a forked child."""
        return not DeferSignals.delivering and not self._is_inherited()

    def _raise_when_safe(self, error: BaseException, frame: FrameType | None) -> None:
        loop = self.task.get_loop() if self.task else None
        if not (self._may_put_off() and loop and loop.is_running()):
            raise error
        # Struck as it starts or stops, uvloop counts as running for ever, and cannot be closed.
        if asyncio._get_running_loop() and not in_critical_section(frame):
            raise error
        self._put_off = error
        loop.call_soon_threadsafe(self._raise_what_was_put_off)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except (SystemExit, KeyboardInterrupt) as error:
            self._raise_when_safe(error, frame)

    def _raise_what_was_put_off(self) -> None:
        error, self._put_off = self._put_off, None
        if error:
            raise error
