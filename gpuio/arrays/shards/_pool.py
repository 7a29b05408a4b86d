"""Opens shards as they are needed, and closes those that were used longest ago."""

import collections
import contextlib
import math
from collections.abc import AsyncIterator

from gpuio._core import Core, Operation, OperationGroup, io_ops, join_all, max_open_files
from gpuio.arrays._file_storage import FileStorage
from gpuio.arrays._opening import OpenArgs, check_same_layout
from gpuio.formats import TensorLayout
from gpuio.transports import Revision, Source, Transport


class ArrayShard:
    """One of the sources, whether it is open or not."""

    def __init__(self, source: Source, transport: Transport, args: OpenArgs) -> None:
        self.source, self.transport, self.args = source, transport, args
        self.layout: TensorLayout | None = None
        """What its first opening found, which every later one must find too."""
        self.revision: Revision | None = None
        """What it had when it was last read."""
        self.file: ShardFile | None = None
        self.users = 0

    @property
    def holds_descriptor(self) -> bool:
        """An object in a bucket holds none, and must stay open to stay on its version."""
        return self.transport.version_check_s in (None, math.inf)


class ShardFile(FileStorage):
    """An open shard. Its pool closes it, and not the context."""

    def _register(self) -> None:
        pass

    def _update_known_file(self, is_wanted: bool = True) -> None:
        """`Shards` has the known files of all its shards."""


class ShardPool:
    """The open shards of one array. It is used under the context's lock.

    At most `max_idle` stay open unused. Each one in use holds a permit, as a file of a load does.
    """

    def __init__(self, core: Core) -> None:
        self.max_idle = max_open_files(core.runtime)
        self._core = core
        self._idle: collections.OrderedDict[ArrayShard, None] = collections.OrderedDict()
        self._open: dict[ArrayShard, ShardFile] = {}
        self._closes: collections.deque[Operation] = collections.deque()

    @contextlib.asynccontextmanager
    async def use(self, op: Operation, shard: ArrayShard) -> AsyncIterator[ShardFile]:
        """Hold a shard open for an operation."""
        if shard.file:
            target = shard.file.snapshot.file.target.name
        else:
            target = await op.wait_for(shard.transport.locate(shard.source))
        permit = await io_ops.acquire_permit(op, target, "load")
        shard.users += 1
        self._idle.pop(shard, None)
        try:
            if not shard.file:
                async with OperationGroup(op) as group:
                    group.start("open", (), self._open_shard, shard)
            file = shard.file
            assert file
            file.operations.add(op)  # A snapshot that is replaced stays open for its users.
            try:
                yield file
            finally:
                file.operations.discard(op)
        finally:
            shard.users -= 1
            if not shard.users and shard.file and shard.holds_descriptor:
                self._idle[shard] = None
                if len(self._idle) > self.max_idle:
                    self._close(self._idle.popitem(last=False)[0])
            permit.release(self._core.clock())

    def invalidate(self) -> None:
        for file in self._open.values():
            file.invalidate()

    async def close(self, op: Operation) -> None:
        for number, shard in enumerate(list(self._open), 1):
            self._close(shard)
            if not number % 32:
                await op.next_turn()
        await join_all(op, list(self._closes), shield=True)

    async def _open_shard(self, op: Operation, shard: ArrayShard) -> None:
        file = ShardFile(self._core, shard.transport, shard.source, shard.args)
        await file.open(op)
        assert file.layout
        try:
            check_same_layout(shard.source, shard.layout or file.layout, file.layout)
            if not shard.file:  # Another operation may have opened it meanwhile.
                shard.layout, shard.args = file.layout, shard.args.narrowed_to(file.layout)
                shard.file = self._open[shard] = file
        finally:
            if shard.file is not file:
                self._closes.append(file.close_detached())

    def _close(self, shard: ArrayShard) -> None:
        while self._closes and self._closes[0].is_complete:
            self._closes.popleft()
        if file := self._open.pop(shard, None):
            self._idle.pop(shard, None)
            shard.file = None
            self._closes.append(file.close_detached())
