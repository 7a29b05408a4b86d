"""The files that a job has open. Only its members touch them, so it can outlast one that hangs."""

import errno
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from gpuio._core import OpenKind, OpenSemaphore, Operation, close_file, io_ops
from gpuio.checkpoints._strides import Table
from gpuio.device import HOST
from gpuio.transports import File, Mode, Source, Stat, Transfer, Transport


def transfer_of(write: bool, device: int, table: Table, keep: Iterable[object]) -> Transfer:
    """As `read_many` or `write_many` would make it. It takes the table for its own."""
    kept = [(each,) for each in keep]
    if table.shape[1] == 1:
        offset, address, nbytes = table[:, 0].tolist()
        return Transfer(write, device, kept, nbytes, offset, address)
    table = np.ascontiguousarray(table)
    np.add.accumulate(table[2], out=table[2])
    return Transfer(write, device, kept, int(table[2, -1]), table=table)


class CheckpointFile:
    stat: Stat

    def __init__(self, transport: Transport, source: Source, file: File) -> None:
        self.transport, self.source, self.file = transport, source, file
        self.users: dict[Operation, None] = {}
        """Forgotten at its close: they refer back to it, a cycle that would hold the tensors."""

    async def move(self, op: Operation, transfers: Sequence[Transfer]) -> None:
        """An operation may call this many times, and its `nbytes` adds up."""
        self.users[op] = None
        op.transfers = transfers
        op.nbytes += sum(part.nbytes for part in transfers)
        await io_ops.transfer(op, self.transport, self.file, self.source, False, False)
        for part in transfers:
            part.keep = None

    async def read(self, op: Operation, ranges: Sequence[tuple[int, int]]) -> list[NDArray[Any]]:
        """The bytes at each offset, of each size."""
        offsets, sizes = np.array(ranges, np.int64).T
        data = np.empty(int((ends := sizes.cumsum())[-1]), np.uint8)
        if data.size:
            table = np.stack((offsets, data.ctypes.data + ends - sizes, sizes))[:, sizes > 0]
            await self.move(op, [transfer_of(False, HOST, table, [data])])
        return np.split(data, ends[:-1])


class CheckpointFiles:
    """Its `async with` closes those that are still open, once the job's members are concluded.

    From its first open until then it holds one place at a gate, however many files it has: a job
    that waited for a second place could wait for ever. That open must have no other beside it.
    """

    def __init__(self, job: Operation, transport: Transport) -> None:
        self.transport = transport
        self._job = job
        self._open: dict[CheckpointFile, None] = {}
        self._is_left = False
        self._gate: OpenSemaphore | None = None

    def __len__(self) -> int:
        return len(self._open)

    async def open(
        self,
        op: Operation,
        source: Source,
        mode: Mode = Mode.READ,
        size: int = 0,
        transport: Transport | None = None,
    ) -> CheckpointFile:
        """`transport` is for a file of a list, whose transport need not be the job's."""
        transport = transport or self.transport
        op.target = target = await op.wait_for(transport.locate(source))
        if not self._gate:
            self._gate = await io_ops.acquire_permit(op, target, cast(OpenKind, self._job.verb))
        file = await io_ops.metadata_op_on(
            op, target, lambda on: transport.open(on, source, mode, size)
        )
        if self._is_left:  # it hung, and the job has given it up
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
        """For the last member that uses it."""
        if opened in self._open:
            del self._open[opened]
            opened.users.clear()
            await op.wait_for(opened.file.close(), shield=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, failure: BaseException | None, _: object) -> None:
        if kind is GeneratorExit:  # the context was dropped, and nothing will be stepped again
            return
        self._is_left, left, self._open = True, list(self._open), {}
        try:
            for opened in sorted(left, key=lambda each: any(user.coroutine for user in each.users)):
                users, opened.users = list(opened.users), {}
                try:
                    await close_file(self._job, opened.file, users, failure)
                except OSError as error:
                    failure = failure or error
        finally:
            if self._gate:
                self._gate.release(self._job.core.clock())
        if failure and not kind:
            raise failure
