"""The files that a load or a save has open, and the transfers to and from them.

Only its children touch a file, so the parent can end even if a file hangs.
"""

import contextlib
import errno
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from gpuio._core import OpenKind, OpenSemaphore, Operation, close_file, io_ops
from gpuio._runtime.gil import paced
from gpuio.checkpoints._strides import PieceTable
from gpuio.device import HOST
from gpuio.formats import column_of
from gpuio.transports import File, Mode, Source, Stat, Target, Transfer, Transport

SizedPart = TypeVar("SizedPart", bound=tuple[Any, ...])
"""A tuple whose last item is a size in bytes."""


def make_transfer(write: bool, device: int, table: PieceTable, keep: Iterable[object]) -> Transfer:
    """Make a transfer as `read_many` or `write_many` would. This changes and keeps the table."""
    kept = list(keep)
    if table.shape[1] == 1:
        offset, address, nbytes = table[:, 0].tolist()
        return Transfer(write, device, kept, nbytes, offset, address)
    table = np.ascontiguousarray(table)
    end_offset = int((table[0] + table[2]).max()) if write else None  # It is quicker found now.
    np.add.accumulate(table[2], out=table[2])  # A transfer wants running totals of the sizes.
    return Transfer(write, device, kept, int(table[2, -1]), table=table, end_offset=end_offset)


def plan_host_ranges(
    ranges: Sequence[tuple[int, int]],
) -> tuple[list[Transfer], list[NDArray[Any]]]:
    """Plan to read ranges, each an offset and a size, to the host.

    Return the transfer, unless every range is empty, and the array that it fills for each range.
    """
    offsets, sizes = column_of(itertools.chain.from_iterable(ranges)).reshape(-1, 2).T
    ends = sizes.cumsum()
    data, starts = np.empty(int(ends[-1]), np.uint8), ends - sizes
    parts = [data[start:end] for start, end in paced(zip(starts, ends, strict=True))]
    table = np.stack((offsets, data.ctypes.data + starts, sizes))[:, sizes > 0]
    return [make_transfer(False, HOST, table, [data])] if data.size else [], parts


def group_into_reads(parts: Iterable[SizedPart], max_bytes: int) -> Iterator[list[SizedPart]]:
    """Yield runs of parts, so that small ones share a read. A larger part is a run by itself."""
    group: list[SizedPart] = []
    total = 0
    for part in parts:
        if group and total + part[-1] > max_bytes:
            yield group
            group, total = [], 0
        group.append(part)
        total += part[-1]
    if group:
        yield group


class TransferTarget(Protocol):
    """What a save's bytes are written to. The usual one is a `CheckpointFile`."""

    async def transfer(self, op: Operation, transfers: Sequence[Transfer]) -> None: ...


class CheckpointFile:
    """One open file."""

    stat: Stat
    """It is set only if the file was opened for reading."""

    def __init__(self, transport: Transport, source: Source, file: File) -> None:
        self.transport, self.source, self.file = transport, source, file
        self.users: dict[Operation, None] = {}
        """The children that have used it. A close clears this cycle, which holds the tensors."""

    @property
    def target(self) -> Target:
        return self.file.target

    async def transfer(self, op: Operation, transfers: Sequence[Transfer]) -> None:
        """Run transfers as `op`. It may do so many times, and its `nbytes` then adds up."""
        self.users[op] = None
        op.transfers = transfers
        op.nbytes += sum(each.nbytes for each in transfers)
        await io_ops.transfer(op, self.transport, self.file, self.source, False, False)
        for each in transfers:
            each.keep = None

    async def read(self, op: Operation, ranges: Sequence[tuple[int, int]]) -> list[NDArray[Any]]:
        """Read ranges, each an offset and a size, to the host. Return an array for each."""
        transfers, parts = plan_host_ranges(ranges)
        if transfers:
            await self.transfer(op, transfers)
        return parts


class CheckpointFiles:
    """The open files of one parent. Leaving its `async with` closes those that are still open.

    From its first open until then it holds one permit, however many files it has, because parents
    that each waited for a second permit could deadlock. So while `has_permit` is false, only one
    child may be opening a file.
    """

    def __init__(self, parent: Operation, transport: Transport) -> None:
        self.transport = transport
        self._cleanups = contextlib.ExitStack()
        self._parent = parent
        self._open: dict[CheckpointFile, None] = {}
        self._is_closed = False
        self._semaphore: OpenSemaphore | None = None

    def __len__(self) -> int:
        return len(self._open)

    @property
    def has_permit(self) -> bool:
        return self._semaphore is not None

    async def open(
        self,
        op: Operation,
        source: Source,
        mode: Mode = Mode.READ,
        size: int = 0,
        transport: Transport | None = None,
    ) -> CheckpointFile:
        """Open a file as the child `op`. A file of a list may have a `transport` of its own."""
        transport = transport or self.transport
        op.target = target = await op.wait_for(transport.locate(source))
        if not self._semaphore:
            verb = self._parent.verb
            kind = cast(OpenKind, verb if verb in ("load", "save") else "inspect")
            self._semaphore = await io_ops.acquire_permit(op, target, kind)
        file = await io_ops.metadata_op_on(
            op, target, lambda located: transport.open(located, source, mode, size)
        )
        if self._is_closed:  # The open hung, and the parent has ended without this child.
            await op.wait_for(file.close(), shield=True)
            op.raise_if_stopped()
        opened = CheckpointFile(transport, source, file)
        self._open[opened] = opened.users[op] = None
        if mode is Mode.READ:
            opened.stat = await op.wait_for(file.stat())
            if opened.stat.is_dir:
                raise IsADirectoryError(errno.EISDIR, "Is a directory")
        return opened

    async def close(self, op: Operation, opened: CheckpointFile) -> None:
        """Close a file early. `op` is the last child that uses it."""
        if opened in self._open:
            del self._open[opened]
            opened.users.clear()
            await op.wait_for(opened.file.close(), shield=True)

    def on_close(self, cleanup: Callable[[], None]) -> None:
        """Call back when the files are closed, or now if they have been."""
        self._cleanups.callback(cleanup)
        if self._is_closed:
            self._cleanups.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, failure: BaseException | None, _: object) -> None:
        if kind is GeneratorExit:  # The context was dropped, and nothing will be stepped again.
            return
        self._is_closed, remaining, self._open = True, list(self._open), {}
        # A file with a stuck user goes last, because its close waits for that user.
        remaining.sort(key=lambda opened: any(user.coroutine for user in opened.users))
        try:
            for opened in remaining:
                users, opened.users = list(opened.users), {}
                try:
                    await close_file(self._parent, opened.file, users, failure)
                except OSError as error:
                    failure = failure or error
        finally:
            self._cleanups.close()
            if self._semaphore:
                self._semaphore.release(self._parent.core.clock())
        if failure and not kind:
            raise failure
