"""Makes sure that no truncation has zeroed the bytes of a read on their way here.

A server sends a large piece by `sendfile`, which gives the socket the cached pages themselves. A
truncation zeroes the rest of the page, or larger folio, that holds the file's new end, and it does
so in place. On loopback nothing copies those pages until the client receives them, so the server
cannot know whether that happened. The client therefore asks for the file's status once it has the
bytes, and reads them again if that has changed. A server copies the bytes of a file that it has
seen change, so the second read needs no check.
"""

import dataclasses
from concurrent.futures import Future

import numpy as np

from gpuio.transports import Host, Slice
from gpuio.transports.engine import Report
from gpuio.transports.remote import wire
from gpuio.transports.remote._peer import Opening
from gpuio.transports.remote._rpc import Petition
from gpuio.transports.remote.wire import Kind


class Rechecks:
    """Those of one open file. Its methods run under the context's lock."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._changed: Opening | None = None
        """The handle on which the server has reported a change."""
        self._checks: dict[Slice, _Check] = {}

    def reporter(self, piece: Slice, opening: Opening) -> Report:
        """What the lanes are to report a slice to, in the place of `Host.finished`."""
        if opening is self._changed or not _may_go_uncopied(piece, opening):
            return self._host.finished
        self._checks[piece] = _Check(opening, Petition(self._host.caller))
        return self._received

    def abandon(self, piece: Slice) -> None:
        """The request is over, so nobody needs to know whether its bytes are right."""
        if (check := self._checks.pop(piece, None)) and check.answer:
            check.answer.cancel()

    def moved(self, piece: Slice) -> int:
        check = self._checks.get(piece)
        return check.moved if check else 0

    def _received(self, piece: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        if error or not moved or piece not in self._checks:
            self._checks.pop(piece, None)
            return self._host.finished(piece, moved, at_end, error)
        check, piece.state = self._checks[piece], None
        check.moved, check.at_end = moved, at_end
        check.answer = check.petition.run(check.opening.session.thread, check.is_unchanged)
        check.answer.add_done_callback(lambda _: self._host.post(lambda: self._answered(piece)))

    def _answered(self, piece: Slice) -> None:
        if not (check := self._checks.pop(piece, None)):
            return self._host.finished(piece, 0, False, None)
        assert check.answer
        if isinstance(error := check.answer.exception(), Exception):
            self._host.finished(piece, 0, False, error)
        elif check.answer.result():
            self._host.finished(piece, check.moved, check.at_end, None)
        else:
            self._changed = check.opening
            self._host.finished(piece, 0, False, None)  # so all of it is offered again


@dataclasses.dataclass
class _Check:
    opening: Opening
    petition: Petition
    moved: int = 0
    at_end: bool = False
    answer: Future[bool] | None = None

    async def is_unchanged(self, petition: Petition) -> bool:
        frame = petition.frame(Kind.FSTAT, handle=self.opening.handle)
        answer = await self.opening.session.ask(frame)
        return wire.decode_stat(answer.body)[0] == self.opening.version[0]


def _may_go_uncopied(piece: Slice, opening: Opening) -> bool:
    """A server sends only large pieces so, and only within the size that it reported at first."""
    transfer = piece.transfer
    if (
        transfer.write
        or min(piece.end - piece.start, opening.version[0].size) < wire.SENDFILE_BYTES
    ):
        return False
    if transfer.table is None:
        return True
    ends = transfer.table[2]
    first, last = np.searchsorted(ends, [piece.start + 1, piece.end]).tolist()
    return bool(np.diff(ends[first : last + 1], prepend=piece.start).max() >= wire.SENDFILE_BYTES)
