"""Closes a context. It is apart from `Context`, so that it can close one that was dropped."""

import contextlib
import threading
from collections.abc import Callable

from gpuio import _exit, _waits
from gpuio._dispatcher import Dispatcher
from gpuio._handle import Open
from gpuio._interrupts import HeldBack
from gpuio._opened import Outcome
from gpuio._operation import LEAVE, Operation
from gpuio._registry import Registry


class Closer:
    def __init__(self, dispatcher: Dispatcher, registry: Registry) -> None:
        self.handles: dict[Open, None] = {}
        """Those that are open."""
        self._dispatcher = dispatcher
        self._registry = registry
        self._first: Operation | None = None
        self._cancel_at_end: Callable[[], object] = lambda: None

    def begin(self, cancel: bool, wait: bool = True) -> Outcome:
        """The outcome of closing, or None if there is nothing to wait for."""
        dispatcher = self._dispatcher
        with HeldBack(), dispatcher.lock:
            if dispatcher.reactor.loop is None or (self._first and self._first.concluded):
                if not dispatcher.closing:  # it has made no request, so this cannot block
                    self._release()
                dispatcher.closing = True
                return None
        op = Operation(dispatcher, LEAVE, "gpuio.Context", {"wait": wait})
        return dispatcher.launch(op, self._close, cancel, cleanup=True)

    def close_blocking(self, cancel: bool = False) -> None:
        thread = self._dispatcher.thread
        if self._dispatcher.inherited:
            return
        self.begin(cancel)
        if thread and thread is not threading.current_thread() and not self._is_stuck():
            thread.join()

    def close_at_the_end(self) -> None:
        """Of the program, or of a worker of multiprocessing."""
        self._cancel_at_end = _exit.close_at_the_end(self.close_blocking)

    def close_in_background(self) -> None:
        """Safe in a finaliser, which may run on any thread, even under one of our locks."""
        loop = self._dispatcher.reactor.loop
        if loop and not self._dispatcher.closing:
            loop.call_soon_threadsafe(self.begin, False, False)

    def _is_stuck(self) -> bool:
        return bool(self._first and self._first.steps)

    async def _close(self, op: Operation, cancel: bool) -> None:
        dispatcher = self._dispatcher
        dispatcher.closing = True
        if dispatcher.listener:
            dispatcher.listener.on_closing()
        others = [other for other in dispatcher.live if other is not op]
        self._first = self._first or op
        await _waits.outlast(op, others, cancel)
        if self._first is not op:
            return
        await _waits.outlast(op, [handle._abandon() for handle in list(self.handles)])

        self._cancel_at_end()
        try:
            await _waits.on_a_thread(op, self._release)
            # Answer now. But a hung target may yet answer too, and its files must then be closed.
            if stuck := [other for other in dispatcher.stuck if other is not op]:
                if not op.concluded:
                    dispatcher.conclude(op, None, None)
                for other in stuck:
                    while other.steps:
                        await _waits.pause_for(op, other)
                await _waits.on_a_thread(op, dispatcher.gpus.close)
        finally:
            dispatcher.reactor.close()

    def _release(self) -> None:
        with contextlib.ExitStack() as closing:  # Last to first, and each even if another raises.
            closing.callback(self._dispatcher.gpus.close)
            if self._dispatcher.listener:
                closing.callback(self._dispatcher.listener.on_closed)
            closing.callback(self._registry.close)
