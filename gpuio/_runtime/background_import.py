"""Imports a large part of gpuio on a thread, so that the call which first needs it can return.

An import holds the GIL, so no first call may make a large one. `import gpuio` imports whatever must
answer at once: the local and memory transports, arrays and pipelines. A larger part, such as the
remote client, keeps the checks of its arguments in a few small modules, and its first request waits
while a thread imports the rest. A part that takes about a millisecond is imported at its first use.
"""

from concurrent.futures import Future, wait
from typing import TypeVar

from gpuio._runtime import gil, lazy_import
from gpuio._runtime.fork import after_fork
from gpuio._runtime.thread_pool import run_in_thread

T = TypeVar("T")


class BackgroundImport:
    """Some modules that are imported together, once for the process.

    The thread gives up the GIL and the import's lock only between two of the names. So each module
    must be named after those that it imports. tests/api/test_import.py checks that.
    """

    def __init__(self, *names: str) -> None:
        self.names = names
        self.is_done = False
        self._running: Future[None] | None = None
        after_fork(self._forget_thread)

    def then(self, value: T) -> Future[T]:
        """Start the import, and return a future that gets this value once that has succeeded.

        A cancel of the future does not stop the import. After a failure, the next call tries again.
        """
        running, future = self._running, Future[T]()
        # If two threads both start one here, the second import merely finds its work done.
        if not running or (running.done() and not self.is_done):
            self._running = running = run_in_thread(self._import_all)

        def resolve(done: Future[None]) -> None:
            if not future.set_running_or_notify_cancel():
                return
            if error := done.exception():
                future.set_exception(error)
            else:
                future.set_result(value)

        running.add_done_callback(resolve)
        return future

    def join(self) -> None:
        """Wait for an import that is under way. The interpreter should not exit during one."""
        if running := self._running:
            wait([running])

    def _import_all(self) -> None:
        for name in gil.paced(self.names):
            lazy_import.module(name)
        self.is_done = True

    def _forget_thread(self) -> None:
        self._running = None
