"""A client's handle, and the context's requests on it."""

import errno
import itertools
from typing import Any, Self

import numpy as np

from gpuio._api.context import Context
from gpuio._base.errors import ShortReadError
from gpuio._base.priority import Priority
from gpuio._base.source import Source
from gpuio._core import Request, mark_retrieved
from gpuio.server._buffers import Buffer
from gpuio.server._handle import ServerHandle
from gpuio.server._requests import Options, outcome
from gpuio.transports import Mode, Stat
from gpuio.transports.remote.wire import Pieces

MOST_RUNS = 3  # pieces of one size, and a part of one at either end


class Opened:
    def __init__(self, handle: ServerHandle, mode: Mode) -> None:
        self.handle, self.mode = handle, mode
        self._first_stat: Stat | None = None
        self._has_changed = False

    @classmethod
    async def open(
        cls, ctx: Context, source: Source, mode: Mode, options: Any, size: int = 0
    ) -> Self:
        handle, opening = ServerHandle.begin(ctx._dispatcher, source, mode, options, size)
        self = cls(handle, mode)
        try:
            await outcome(opening)
        except BaseException:
            self.drop()
            raise
        return self

    def check(self, write: bool) -> None:
        if self.handle.closed:
            raise OSError(errno.ESHUTDOWN, "The server's context is closed")
        if self.mode is (Mode.READ if write else Mode.PATCH):
            raise OSError(
                errno.EBADF, f"The handle is not open for {'writing' if write else 'reading'}"
            )

    async def stat(self, options: Options) -> Stat:
        """The status to tell the client."""
        stat = self.handle.stat_now() or await outcome(self.handle.stat(**options))
        self._first_stat = self._first_stat or stat
        self._has_changed |= stat != self._first_stat
        return stat

    def can_send(self, end: int) -> bool:
        """Whether bytes up to this offset may go by `sendfile`, where a truncation can zero them.

        A client that finds the status changed reads them again, and counts on a copy from then on.
        """
        stat = None if self._has_changed else self.handle.stat_now()
        return stat is not None and stat == self._first_stat and end <= stat.size

    async def read(self, buffer: Buffer, pieces: Pieces, options: Options) -> int:
        """How many bytes there were. Of several pieces, that is all or none."""
        if len(pieces.table) == 1:
            offset = int(pieces.table[0, 0])
            return int(await outcome(self.handle.read(buffer, offset, partial=True, **options)))
        try:
            for buffers, offsets in _runs(buffer, pieces):
                await outcome(self.handle.read_many(buffers, offsets, **options))
        except ShortReadError:
            return 0
        return pieces.nbytes

    async def write(self, buffer: Buffer, pieces: Pieces, options: Options) -> None:
        if len(pieces.table) == 1:
            await outcome(self.handle.write(buffer, int(pieces.table[0, 0]), **options))
            return
        for buffers, offsets in _runs(buffer, pieces):
            await outcome(self.handle.write_many(buffers, offsets, **options))

    async def close(self, abandon: bool, durable: bool, priority: Priority) -> None:
        if closing := self.handle.finish(abandon, durable, priority):
            await outcome(closing)

    def drop(self) -> Request[None] | None:
        """Close it, and tell nobody how that went."""
        if closing := self.handle.finish(abandon=True):
            closing.add_done_callback(mark_retrieved)
        return closing


def _runs(buffer: Buffer, pieces: Pieces) -> list[tuple[Any, Any]]:
    """As rows where that can be, since a list of buffers costs microseconds for each."""
    offsets, sizes = pieces.table.T
    cuts = [0, *(np.flatnonzero(sizes[1:] != sizes[:-1]) + 1).tolist(), len(sizes)]
    if len(cuts) - 1 > MOST_RUNS:
        return [(np.split(buffer, np.cumsum(sizes[:-1])), offsets)]
    runs, at = [], 0
    for first, end in itertools.pairwise(cuts):
        rows = buffer[at : (at := at + (end - first) * int(sizes[first]))].reshape(end - first, -1)
        runs.append((rows, offsets[first:end]))
    return runs
