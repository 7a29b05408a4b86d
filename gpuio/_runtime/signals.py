"""Defers Ctrl-C and other signals while gpuio is in a critical section.

A Python handler can run between any two steps of the main thread. If it raises, it could leave a
queue half changed or a future's lock held, or tear a request from a buffer that is still in use. If
it makes a blocking call, that could wait for a lock that its own thread holds.

So a `HandlerOverride` takes the place of the application's handlers for a while, and calls them
only at safe moments. For a blocking call those are its wait and its end: see `DeferSignals`.
"""

import contextlib
import ctypes
import functools
import importlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from signal import (
    SIGALRM,
    SIGHUP,
    SIGINT,
    SIGTERM,
    SIGUSR1,
    SIGUSR2,
    default_int_handler,
    pthread_kill,
)
from types import FrameType
from typing import Any, ClassVar, Self, TypeVar, cast

from gpuio._runtime import threads

Method = TypeVar("Method", bound=Callable[..., Any])

# The module `signal` wraps these calls at five times their cost.
_signal = importlib.import_module("_signal")
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # This has room for any `struct sigaction`.

OTHER_SIGNALS = (SIGTERM, SIGALRM, SIGHUP, SIGUSR1, SIGUSR2)
RESEND_S = 0.001
MAX_RESENDS = 1000

_CRITICAL_MODULES = (
    "gpuio._",
    "gpuio.device.",
    "gpuio.arrays.",
    "gpuio.pipelines.",
    "gpuio.checkpoints.",
    "gpuio.transports",
)


def in_critical_section(frame: FrameType | None) -> bool:
    """Whether gpuio is at work in this frame or one that called it, within the loop's turn."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == "gpuio._api.run":
            break
        if module.startswith(_CRITICAL_MODULES):
            return True
        frame = frame.f_back
    return False


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class HandlerOverride:
    """Within it, `_on_signal` stands in for the Python handlers that `_signals` have."""

    _signals: tuple[int, ...] = (SIGINT, *OTHER_SIGNALS)

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if _is_main_thread():
            self._override()
        return self

    def _override(self) -> None:
        try:
            # Most signals have no Python handler, and this finds that with no loop in Python.
            has_handler = map(callable, map(_signal.getsignal, self._signals))
            for number in itertools.compress(self._signals, has_handler):
                self._handlers[number] = handler = _signal.getsignal(number)
                _swap(number, handler, self._on_signal)
        except BaseException:  # A handler that was not yet overridden has raised.
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._restore()

    def _is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def _restore(self) -> None:
        try:
            self._put_back()
        except BaseException:  # A handler that is back already has raised.
            self._put_back()
            raise

    def _put_back(self) -> None:
        ours = self._on_signal
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == ours:  # Otherwise the application has set another.
                _swap(number, ours, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        raise NotImplementedError


class DeferSignals(HandlerOverride):
    """Enter this around a blocking call. A handler then runs only in its wait, or at its end.

    Entering a DeferSignals within another returns the outer one, and so costs little.
    """

    delivering = False
    """Whether this class is calling the application's handler, which may raise."""
    current: ClassVar["DeferSignals | None"] = None
    """The one that the main thread is in. It is None while the application's code runs."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: dict[int, FrameType | None] = {}
        self._is_open = self._has_exited = False

    def __enter__(self) -> "DeferSignals":
        if not _is_main_thread():
            return self
        if (outer := DeferSignals.current) and outer._pid == self._pid:
            return outer
        self._override()
        DeferSignals.current = self
        return self

    def __exit__(self, *_: object) -> None:
        self._has_exited = True
        if DeferSignals.current is self:
            DeferSignals.current = None
        if not self._handlers:
            return
        try:
            self._restore()
        finally:
            # It stays open, since the application may have kept our handler to set it again later.
            self._is_open = True
            self._let_through()

    @staticmethod
    @contextlib.contextmanager
    def hidden() -> Iterator[None]:
        """Enter this around a callback, so that a blocking call within it lets no signal through.

        The handler's exception would be taken for the callback's own, and only be logged.
        """
        if not _is_main_thread():
            yield
            return
        before, DeferSignals.current = DeferSignals.current, None
        try:
            yield
        finally:
            DeferSignals.current = before

    @staticmethod
    @contextlib.contextmanager
    def letting_through() -> Iterator[None]:
        """Let signals through while the application's code runs, if our caller gets its errors."""
        outer = DeferSignals.current
        if not outer or not _is_main_thread():
            yield
            return
        try:
            DeferSignals.current, outer._is_open = None, True
            outer._let_through()
            yield
        finally:
            # If a handler raises within contextlib's own code, this runs only once the traceback
            # is freed. An `outer` that was current after its end would defer nothing ever again.
            if not outer._has_exited:
                DeferSignals.current, outer._is_open = outer, False

    def acquire(self, lock: threading.Lock, timeout: float | None = None) -> None:
        """Wait for the lock, and let signals through meanwhile."""
        try:
            self._is_open = True
            self._let_through()
            lock.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self._is_open = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_inherited():  # Another thread has forked, so the call will never end here.
            return self._handlers[number](number, frame)  # type: ignore[no-any-return]
        self._pending[number] = frame
        if self._is_open:
            self._let_through()

    def _let_through(self) -> None:
        if self._pending:
            number, frame = self._pending.popitem()
            before = DeferSignals.delivering, DeferSignals.current
            try:
                DeferSignals.delivering, DeferSignals.current = True, None
                self._handlers[number](number, frame)
            finally:
                DeferSignals.delivering, DeferSignals.current = before
                self._let_through()


def defers_signals(method: Method) -> Method:
    """Decorate a method of a context, so that signals are deferred during all of a blocking call.

    A call takes locks before it makes its request, such as those of a transport's tables.
    """

    @functools.wraps(method)
    def deferring(self: Any, *arguments: object, **keywords: object) -> object:
        if not self._dispatcher.is_blocking:
            return method(self, *arguments, **keywords)
        with DeferSignals():
            return method(self, *arguments, **keywords)

    return cast(Method, deferring)


def raise_later(error: BaseException, caller: FrameType | None) -> None:
    """Raise a signal handler's exception again, from a place where Python would ignore it.

    Such places are finalizers and the hooks of a fork, and `caller` is the frame whose current
    instruction led there. SIGINT's handler is replaced for one time, and another thread sends that
    signal until it arrives after the instruction has ended.
    """
    main_id, handler = threading.get_ident(), _signal.getsignal(SIGINT)
    if not _is_main_thread() or handler is None:
        raise error
    instruction, tries = caller and caller.f_lasti, itertools.count()
    was_too_early: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def raise_once(_: int, frame: FrameType | None) -> None:
        while frame and frame.f_back is not caller:
            frame = frame.f_back
        is_early = bool(frame and caller and caller.f_lasti == instruction)
        if is_early and next(tries) < MAX_RESENDS:
            was_too_early.put(True)
            return
        _signal.signal(SIGINT, handler)
        was_too_early.put(False)
        raise error

    def send() -> None:
        while True:
            time.sleep(RESEND_S)
            pthread_kill(main_id, SIGINT)
            if not was_too_early.get():
                return

    _signal.signal(SIGINT, raise_once)
    threads.spawn("gpuio-signal", send)


def _swap(number: int, old: object, new: object) -> None:
    """Change the handler that Python calls, and leave the kernel's action as it is.

    `signal` alone would undo `siginterrupt`, which asyncio's `add_signal_handler` uses, and would
    displace a C handler that was set on top of Python's.
    """
    if old is default_int_handler or new is default_int_handler:  # This usual case is kept cheap.
        _signal.signal(number, new)
        return
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, new)
    finally:
        _sigaction(number, action, None)
