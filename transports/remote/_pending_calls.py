"""A request on a session's own connection, and its answers as they come."""

import asyncio
import copy
import errno
import itertools

from gpuio.transports.remote import wire
from gpuio.transports.remote.connection import Connection
from gpuio.transports.remote.wire import Flag, Frame, Kind

RETRIES_S = (0.005, 0.02, 0.05, *[0.1] * 100)
"""The pauses before asking a server again that was too busy."""


class Exchanges(dict[int, "Exchange"]):
    """One session's that are under way, by their numbers."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.numbers = itertools.count(1)


class Exchange:
    def __init__(self, exchanges: Exchanges, request: Frame) -> None:
        self.is_over = False
        self.answers: asyncio.Queue[Frame | OSError] = asyncio.Queue()
        self._exchanges, self._request = exchanges, request
        self._pauses_s = iter(RETRIES_S)
        self._is_cancelled = False
        self._send()

    async def next(self, *expected: Kind) -> Frame:
        """An answer that is DONE, or of another expected kind."""
        while True:
            answer = await self.answers.get()
            if isinstance(answer, OSError):
                raise copy.copy(answer)
            self.is_over = answer.kind in (Kind.DONE, Kind.ERROR)
            if answer.kind in (Kind.DONE, *expected):
                return answer
            if answer.kind is not Kind.ERROR:
                raise wire.breach(f"The server's {answer.kind.name} is out of turn")
            if not answer.flags & Flag.BUSY or not (pause_s := next(self._pauses_s, 0)):
                raise wire.decode_error(answer.count, answer.body)
            await asyncio.sleep(pause_s)
            if self._is_cancelled:
                raise wire.decode_error(errno.ECANCELED)
            del self._exchanges[self.id]
            self._send()

    def cancel(self) -> None:
        self._is_cancelled = True
        self._exchanges.connection.post(Frame(Kind.CANCEL, id=self.id))

    def end(self) -> None:
        del self._exchanges[self.id]
        if not self.is_over:
            self.cancel()

    def _send(self) -> None:
        self.id, self.is_over = next(self._exchanges.numbers), False
        self._exchanges[self.id] = self
        self._exchanges.connection.post(self._request._replace(id=self.id))
