"""Ties a context to an event loop: the application's, or one on a thread of its own."""

import asyncio
import collections
import functools
import math
import os
import threading
from collections.abc import Callable

import uvloop

from gpuio._runtime import std_fds, threads
from gpuio._runtime.finalizers import on_drop

Callback = Callable[[], None]


class Reactor:
    """Passes the callback of every event to `run`, on the loop's thread.

    Nothing is left in the loop's own queue, so that a context can outlive one `asyncio.run` and
    go on in the next.
    """

    def __init__(
        self, run: Callable[[Callback], None], on_failure: Callable[[BaseException], None]
    ) -> None:
        """`on_failure` is called within `run`, with what a posted callback has raised."""
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None
        self._run = run
        self._on_failure = on_failure
        self._readers: dict[int, Callback] = {}
        self._fds: list[int] = []  # They are closed with this object, if it is dropped unclosed.
        on_drop(self, functools.partial(_close_all, self._fds))
        self._timer: asyncio.TimerHandle | None = None
        self._posted: collections.deque[Callback] = collections.deque()
        self._wakeup_lock = threading.Lock()
        self._wakeup_fd: int | None = None

    def bind(self, loop: asyncio.AbstractEventLoop) -> None:
        """Take events from this loop, in place of any earlier one."""
        if self.loop is None:
            self._wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._readers[self._wakeup_fd] = self._run_posted
            self._fds.append(self._wakeup_fd)
        self.loop, self._timer = loop, None
        for fd, callback in self._readers.items():
            loop.add_reader(fd, self._run, callback)

    def start_thread(self) -> None:
        loop = std_fds.new_loop()
        self.bind(loop)
        self.thread = threads.start(loop, "gpuio-loop", lambda: _serve(loop))

    def watch(self, fd: int, callback: Callback) -> None:
        """Call back whenever the descriptor is readable."""
        ours = os.dup(fd)  # Its owner may then close `fd` without telling the loop.
        self._readers[ours] = callback
        self._fds.append(ours)
        self._on_loop(lambda loop: loop.add_reader(ours, self._run, callback))

    def post(self, callback: Callback) -> None:
        """From any thread: call back soon."""
        with self._wakeup_lock:
            if self._wakeup_fd is not None:
                self._posted.append(callback)
                os.eventfd_write(self._wakeup_fd, 1)

    def flush(self) -> None:
        """Run what was posted, without the loop, which must not be running on another thread."""
        while self._posted and self._wakeup_fd is not None:
            self._run(self._run_posted)

    def set_timer(self, delay_s: float, callback: Callback) -> None:
        """Replace the one timer. It may fire early, as uvloop's timers do."""

        def replace(loop: asyncio.AbstractEventLoop) -> None:
            if self._timer:
                self._timer.cancel()
            seconds = min(delay_s, 3600)
            if isinstance(loop, uvloop.Loop):  # uvloop would round a short wait down to none.
                seconds = max(math.ceil(seconds * 1000), 1) / 1000
            self._timer = loop.call_later(seconds, self._run, callback)

        self._on_loop(replace)

    def close(self) -> None:
        with self._wakeup_lock:
            self._wakeup_fd = None
        self._on_loop(self._detach)

    def _detach(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._timer:
            self._timer.cancel()
        while self._readers:
            fd, _ = self._readers.popitem()
            loop.remove_reader(fd)
        _close_all(self._fds)
        if self.thread:
            loop.stop()

    def _run_posted(self) -> None:
        with self._wakeup_lock:
            if self._wakeup_fd is None or not self._posted:
                return
            os.eventfd_read(self._wakeup_fd)
            callbacks, self._posted = self._posted, collections.deque()
        for callback in callbacks:
            try:
                callback()
            except BaseException as error:
                self._on_failure(error)

    def _on_loop(self, action: Callable[[asyncio.AbstractEventLoop], None]) -> None:
        if self.loop is None or self.loop.is_closed():
            return
        if self.thread:
            self.loop.call_soon_threadsafe(action, self.loop)
        else:
            action(self.loop)


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
    finally:
        loop.close()
