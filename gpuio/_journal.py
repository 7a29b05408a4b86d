"""What a context tells the logger "gpuio".

A handler may block, or use gpuio itself, so messages wait here until the context's lock is free.
Names are logged as `repr` gives them, so that none can pass for a line of its own.
"""

import collections
import contextlib
import logging
from collections.abc import Iterable

from gpuio._foreign import log
from gpuio._operation import LEAVE, Operation
from gpuio.transports import Route

FAILED_UNSEEN = "A request for %r failed, and nobody asked: %r"


class Journal:
    def __init__(self) -> None:
        self.notices: collections.deque[tuple[int, str, tuple[object, ...]]] = collections.deque()

    def fell_back(self, source: str, route: Route) -> None:
        self._note(logging.INFO, "%r takes the path %s: %r", source, route.path, route.reason)

    def stalled(self, target: str, source: str) -> None:
        text = "%r does not answer: its requests fail until the one for %r has ended"
        self._note(logging.WARNING, text, target, source)

    def recovered(self, target: str | None) -> None:
        self._note(logging.WARNING, "%r answers again", target)

    def failed_unseen(self, source: str, error: BaseException) -> None:
        self._note(logging.ERROR, FAILED_UNSEEN, source, error)

    def cache_shrinks(self, nbytes: int) -> None:
        self._note(logging.WARNING, "No memory for a cache of %d bytes: trying half", nbytes)

    def write(self, concluded: Iterable[Operation]) -> None:
        while self.notices:
            with contextlib.suppress(IndexError):  # another thread took the last
                level, text, arguments = self.notices.popleft()
                log.log(level, text, *arguments)
        if log.logger.isEnabledFor(logging.DEBUG):
            for op in concluded:
                if op.verb != LEAVE:
                    end = repr(op.error) if op.error else op.state
                    text = "Request %d, %s of %r (%s): %d of %d bytes, %s"
                    kind = op.priority.name.lower()
                    log.debug(text, op.id, op.verb, op.source, kind, op.moved, op.nbytes, end)

    def _note(self, level: int, text: str, *arguments: object) -> None:
        self.notices.append((level, text, arguments))
