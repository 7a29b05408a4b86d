"""Writes each range of a sharded save's layout to the shards that it overlaps.

A shard is opened by its first write, and committed after its last. So a save has few files open,
however many shards it has.
"""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from gpuio._base.source import file_in
from gpuio._core import Operation, OperationGroup, io_ops, syncs
from gpuio.checkpoints._checksums import pieces_of
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles, make_transfer
from gpuio.checkpoints._sharded_draft import ShardRange
from gpuio.transports import Capability, Mode, Source, Transfer

MAX_INFLIGHT_COMMITS = 16


@dataclasses.dataclass(slots=True)
class _ShardProgress:
    """A shard whose writing has begun."""

    bytes_left: int
    opener: Operation | None = None
    opened: CheckpointFile | None = None


class ShardWriter:
    """Takes transfers as one file would. `files` must have its permit already."""

    def __init__(
        self,
        parent: CompositeOp,
        files: CheckpointFiles,
        folder: Source,
        shards: Sequence[ShardRange],
        commits: OperationGroup,
    ) -> None:
        """Each shard's commit becomes a child in `commits`, for which the caller must wait."""
        self._parent, self._files, self._folder = parent, files, folder
        self._shards, self._commits = shards, commits
        self._begun: dict[ShardRange, _ShardProgress] = {}
        self.committed: list[str] = []
        """The names that this save may have given to files."""

    async def transfer(self, op: Operation, transfers: Sequence[Transfer]) -> None:
        """Write some bytes of the layout as the child `op`."""
        padding = sum(each.nbytes for each in transfers)
        for shard, its_transfers in self._cut(transfers):
            nbytes = sum(each.nbytes for each in its_transfers)
            progress = self._begun.setdefault(shard, _ShardProgress(shard.end - shard.start))
            opened = await self._open(op, shard, progress)
            await opened.transfer(op, its_transfers)
            padding -= nbytes
            progress.bytes_left -= nbytes
            if not progress.bytes_left:
                del self._begun[shard]
                await self._wait_for_room(op)
                self.committed.append(shard.name)
                args = self._files, opened
                self._commits.start("sync", (), commit_and_close, *args, source=opened.source.text)
        for each in transfers:
            each.keep = None
        self._parent.moved -= padding  # The caller counts its whole range.

    def _cut(self, transfers: Sequence[Transfer]) -> Iterator[tuple[ShardRange, list[Transfer]]]:
        """Yield each shard that the transfers overlap, with their bytes at its own offsets."""
        tables = list(map(pieces_of, transfers))
        first = min(table[0].min() for table in tables)
        end = max(each.end_offset() for each in transfers)
        number = bisect.bisect_right(self._shards, first, key=lambda shard: shard.end)
        while number < len(self._shards) and (shard := self._shards[number]).start < end:
            parts = []
            for transfer, (offsets, addresses, sizes) in zip(transfers, tables, strict=True):
                starts = np.maximum(offsets, shard.start)
                within = np.minimum(offsets + sizes, shard.end) - starts
                table = np.stack((starts - shard.start, addresses + (starts - offsets), within))
                if (table := table[:, within > 0]).size:
                    parts.append(make_transfer(True, transfer.device, table, [transfer.keep]))
            yield shard, parts
            number += 1

    async def _open(
        self, op: Operation, shard: ShardRange, progress: _ShardProgress
    ) -> CheckpointFile:
        """Open a shard, or wait for the child that is doing so."""
        op.source = (source := file_in(self._folder, shard.name)).text
        while not progress.opened:
            if progress.opener and not progress.opener.is_complete:
                await OperationGroup(op).watch([progress.opener], lambda _: bool(progress.opened))
                continue
            progress.opener = op
            nbytes = shard.end - shard.start
            progress.opened = await self._files.open(op, source, Mode.REPLACE, nbytes)
            op.wake_watchers()
        return progress.opened

    async def _wait_for_room(self, op: Operation) -> None:
        """Wait until another commit may start. Raise the failure of an earlier one."""
        children = self._commits.children
        while children and (children[0].is_complete or len(children) >= MAX_INFLIGHT_COMMITS):
            await OperationGroup(op).watch([oldest := children[0]])
            if oldest.error:
                raise oldest.error
            if children and children[0] is oldest:
                children.popleft()


async def commit_and_close(
    op: Operation, files: CheckpointFiles, opened: CheckpointFile, durable: bool = True
) -> None:
    """Give a written file its name. It is `durable` only if the transport can make it so.

    This is a child's coroutine.
    """
    file, is_durable = opened.file, durable and Capability.DURABLE in files.transport.capabilities
    opened.users[op] = None
    op.target, op.started_at = file.target.name, op.core.clock()
    if is_durable:
        await syncs.sync(op, file)
    await io_ops.commit(op, file, is_durable)
    await files.close(op, opened)
