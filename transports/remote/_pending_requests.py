"""The requests that await a reply on a session's control connection."""

import asyncio
import copy
import errno
import itertools

from gpuio.transports.remote import wire
from gpuio.transports.remote.connection import FrameConnection
from gpuio.transports.remote.wire import Flag, Frame, Kind

BUSY_RETRY_DELAYS_S = (0.005, 0.02, 0.05, *[0.1] * 100)
"""A request that finds the server busy is sent again after each of these delays."""


class PendingRequests(dict[int, "PendingRequest"]):
    """One session's pending requests, by their IDs."""

    def __init__(self, connection: FrameConnection) -> None:
        self.connection = connection
        self.ids = itertools.count(1)


class PendingRequest:
    """A request and its replies. Making one sends the request."""

    def __init__(self, pending: PendingRequests, frame: Frame) -> None:
        self.has_ended = False
        """Whether the server has sent its last reply, which is DONE or ERROR."""
        self.replies: asyncio.Queue[Frame | OSError] = asyncio.Queue()
        self._pending, self._frame = pending, frame
        self._delays_s = iter(BUSY_RETRY_DELAYS_S)
        self._is_cancelled = False
        self._send()

    async def next_reply(self, *expected: Kind) -> Frame:
        """Return the next reply, which must be DONE or of an expected kind. Raise an ERROR.

        If the server is busy, send the request again under a new `id`.
        """
        while True:
            reply = await self.replies.get()
            if isinstance(reply, OSError):
                raise copy.copy(reply)
            self.has_ended = reply.kind in (Kind.DONE, Kind.ERROR)
            if reply.kind in (Kind.DONE, *expected):
                return reply
            if reply.kind is not Kind.ERROR:
                raise wire.protocol_error(f"The server's {reply.kind.name} is out of turn")
            if not reply.flags & Flag.BUSY or not (delay_s := next(self._delays_s, 0)):
                raise wire.decode_error(reply.count, reply.body)
            await asyncio.sleep(delay_s)
            if self._is_cancelled:
                raise wire.decode_error(errno.ECANCELED)
            del self._pending[self.id]
            self._send()

    def cancel(self) -> None:
        """Ask the server to stop. It still sends a last reply."""
        self._is_cancelled = True
        self._pending.connection.post(Frame(Kind.CANCEL, id=self.id))

    def close(self) -> None:
        """Ignore any further reply, and cancel the request if it has not ended."""
        del self._pending[self.id]
        if not self.has_ended:
            self.cancel()

    def _send(self) -> None:
        self.id, self.has_ended = next(self._pending.ids), False
        self._pending[self.id] = self
        self._pending.connection.post(self._frame._replace(id=self.id))
