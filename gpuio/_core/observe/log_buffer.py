"""Holds a context's log messages until its lock is free, since a handler may block or call gpuio.

Names are logged as `repr` gives them, so that no name can pass for a line of the log.
"""

import collections
import contextlib
import logging
from collections.abc import Iterable

from gpuio._core.operation_info import SHUTDOWN, OperationInfo
from gpuio._runtime.callbacks import log
from gpuio.transports import Route

FAILED_UNRETRIEVED = "A request for %r failed, and nobody asked: %r"


class DeferredLog:
    def __init__(self) -> None:
        self.messages: collections.deque[tuple[int, str, tuple[object, ...]]] = collections.deque()

    def add(self, level: int, text: str, *args: object) -> None:
        """Queue a message for the logger "gpuio", with the arguments of `Logger.log`."""
        self.messages.append((level, text, args))

    def fell_back(self, source: str, route: Route) -> None:
        self.add(logging.INFO, "%r takes the path %s: %r", source, route.path, route.reason)

    def stalled(self, target: str, source: str) -> None:
        text = "%r does not answer: its requests fail until the one for %r has ended"
        self.add(logging.WARNING, text, target, source)

    def recovered(self, target: str | None) -> None:
        self.add(logging.WARNING, "%r answers again", target)

    def failed_unretrieved(self, source: str, error: BaseException) -> None:
        self.add(logging.ERROR, FAILED_UNRETRIEVED, source, error)

    def flush(self, completed: Iterable[OperationInfo]) -> None:
        """Without the lock: log the queued messages, and a debug line for each operation."""
        while self.messages:
            with contextlib.suppress(IndexError):  # Another thread took the last message.
                level, text, args = self.messages.popleft()
                log.log(level, text, *args)
        if log.logger.isEnabledFor(logging.DEBUG):
            for op in completed:
                if op.verb != SHUTDOWN:
                    end = repr(op.error) if op.error else op.status
                    text = "Request %d, %s of %r (%s): %d of %d bytes, %s"
                    kind = op.priority.name.lower()
                    log.debug(text, op.id, op.verb, op.source, kind, op.moved, op.nbytes, end)
