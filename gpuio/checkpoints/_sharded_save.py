"""The steps of a save to a folder, as shards and an index.

The shards have names of their own, so the old checkpoint stays whole while they are written. One
atomic step then makes them the folder's checkpoint. That is the replacement of the index, or, where
the folder had a single file, which readers prefer to an index, the removal of that file afterwards.

The old shards are removed last. What a killed save has left is removed by the next one.

Nothing tells those leftovers from the shards of another process's save that is under way. So a save
checks that its shards are there, both before and after it replaces the index. If they have gone in
between, it puts the old index back.
"""

import contextlib
import errno
import functools
import logging
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import DeadlineError, Error, FormatError, StalledError
from gpuio._base.options import parse_size
from gpuio._base.source import file_in, folder_of
from gpuio._core import Operation, OperationGroup, io_ops, join_all
from gpuio._runtime.gil import paced
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._requests import SaveOp
from gpuio.checkpoints._safetensors_draft import SafetensorsState
from gpuio.checkpoints._save import MIN_UNCACHED_SAVE_BYTES, CheckpointWriter
from gpuio.checkpoints._save_order import SaveOrderEntry
from gpuio.checkpoints._shard_writer import ShardWriter, commit_and_close
from gpuio.checkpoints._sharded_draft import ShardPlan
from gpuio.device import HOST
from gpuio.formats import PREFIX_BYTES, format_by_suffix, index_writer, quoted, sharded
from gpuio.transports import Capability, Mode, Soon, Source, Transfer, Transport

MAX_INFLIGHT_REMOVALS = 16


class FolderNames(NamedTuple):
    """What a sharded checkpoint's files are called."""

    index_file: Source
    """The other files are beside this one."""
    stem: str
    """Each shard's name starts with this."""
    single_file: str | None
    """A reader would prefer a file of this name to the index."""

    @classmethod
    def of(cls, target: Source, transport: Transport) -> "FolderNames":
        """Regions have no folders. There the index takes the name, and the shards go beside it."""
        name = posixpath.basename(target.path)
        if name and format_by_suffix(name):
            raise ValueError(
                "with max_shard_bytes, the target is a folder. If this is one, end it with a slash"
            )
        if name and transport.fixed_size and Capability.FOLDERS not in transport.capabilities:
            return cls(target, name, None)
        return cls(file_in(target, "model.safetensors.index.json"), "model", "model.safetensors")


class ShardedState(NamedTuple):
    """What the application's call has noted of a sharded save."""

    names: FolderNames
    plan: ShardPlan
    layout: CheckpointLayout

    @classmethod
    def of(
        cls,
        op: SaveOp,
        target: Source,
        transport: Transport,
        state: Any,
        metadata: Mapping[str, str] | None,
        max_shard_bytes: int | str,
    ) -> "ShardedState":
        """Raise TypeError or ValueError for a wrong argument."""
        try:
            if isinstance(max_shard_bytes, bool) or not (limit := parse_size(max_shard_bytes)):
                raise ValueError(f"must be at least 1, not {max_shard_bytes!r}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"max_shard_bytes: {error}") from None
        if not isinstance(state, Mapping | list | tuple):
            raise ValueError(f"shards take a dict or a list, not {type(state).__name__}")
        names = FolderNames.of(target, transport)
        plan = ShardPlan(names.stem, op.core.runtime.random_bytes(index_writer.TAG_BYTES), limit)
        layout = CheckpointLayout(plan.draft(SafetensorsState(state, metadata or {})))
        return cls(names, plan, layout)


async def run_sharded_save(op: SaveOp, transport: Transport, state: ShardedState) -> int:
    """The coroutine of a sharded save."""
    names, plan, layout = state
    with op.running(), SaveOrderEntry(op, names.index_file) as entry, contextlib.closing(layout):
        if not transport.builds_beside:
            io_ops.check_can_write(transport, Mode.REPLACE, durable=False)
        for capability in (Capability.LIST, Capability.REMOVE):
            if capability not in transport.capabilities:
                raise capability.refusal()
        op.nbytes = layout.nbytes
        await io_ops.follow_streams(op)
        if not layout.is_arranged:
            await op.offload(op, functools.partial(layout.arrange, op.source))
        op.start_progress(plan.nbytes)
        if layout.nbytes >= MIN_UNCACHED_SAVE_BYTES:
            index, transport = op.core.resolve(transport.uncached(names.index_file))
            names = names._replace(index_file=index)
        async with CheckpointFiles(op, transport) as files:
            await _FolderTarget(op, entry, files, names, plan).save(layout)
    return op.nbytes


class _FolderTarget:
    """The folder of one save. The private methods that take an `op` are children's coroutines."""

    _index: CheckpointFile

    def __init__(
        self,
        parent: SaveOp,
        entry: SaveOrderEntry,
        files: CheckpointFiles,
        names: FolderNames,
        plan: ShardPlan,
    ) -> None:
        self._parent, self._entry, self._files = parent, entry, files
        self._names, self._plan, self._folder = names, plan, folder_of(names.index_file)
        self._commits = OperationGroup(parent)
        self._shards = ShardWriter(parent, files, self._folder, plan.shards, self._commits)
        self._old_shards: list[str] = []
        self._old_index: Any = None
        self._may_be_visible = self._is_visible = False

    async def save(self, layout: CheckpointLayout) -> None:
        """Write the checkpoint. If that fails before a reader could find it, remove its shards."""
        try:
            async with self._commits:
                await CheckpointWriter(self._parent, layout).run(self)
        except (GeneratorExit, StalledError):
            raise
        except BaseException:
            if self._shards.committed and not self._may_be_visible:
                await self._remove_own_shards()
            raise

    async def open(self) -> ShardWriter | None:
        """Return what to write to, or None if a later save has made the writing needless."""
        parent, entry, index = self._parent, self._entry, self._names.index_file
        # Saves to a folder go one at a time, since each would take another's shards for leftovers.
        await entry.wait_to_open(alone=True)
        self._index = await parent.run_child("open", index, self._open_index, len(self._plan.index))
        entry.mark_opened(self._index.file.name_identity() or None)
        await entry.acquire()
        # In this order, the shards of a save that ends in between do not look like leftovers.
        listed = await parent.run_child("list", self._folder, self._list)
        identity, self._old_index = await parent.run_child("read", index, self._read_index)
        if identity in entry.overtaken_by():
            return None

        sort = functools.partial(_old_files, self._names.stem, listed, self._old_index)
        leftovers, self._old_shards = await parent.offload(parent, sort)
        await self._clear(leftovers)  # This comes first, since they may be what fills the disk.
        await parent.run_child("discard", self._folder, self._discard_unfinished)
        return self._shards

    async def commit(self) -> None:
        parent, names = self._parent, self._names
        await self._commits.wait()
        self._check_own_shards(listed := await parent.run_child("list", self._folder, self._list))
        single_file = names.single_file if names.single_file in listed else None
        self._may_be_visible, route = True, parent.route
        try:
            with self._entry.committing(self._index.file.identity()):
                await parent.run_child("write", names.index_file, self._publish, single_file)
            parent.moved += len(self._plan.index)
            await self._clear(self._old_shards)
        except DeadlineError:
            if not self._is_visible:
                raise
        parent.route = route

    def _check_own_shards(self, listed: set[str]) -> None:
        for name in (name for name in self._shards.committed if name not in listed):
            raise OSError(
                errno.ESTALE,
                f"Its new shard {quoted(name)} has been removed: is another process saving here?",
            )

    async def _open_index(self, op: Operation, nbytes: int) -> CheckpointFile:
        files, index = self._files, self._names.index_file
        if Capability.FOLDERS in files.transport.capabilities:
            transport, folder = files.transport, self._folder
            mkdir = functools.partial(transport.mkdir, source=folder, parents=True, exist_ok=True)
            await io_ops.metadata_op(op, transport, folder, mkdir)
        return await files.open(op, index, Mode.REPLACE, nbytes)

    async def _read_index(self, op: Operation) -> tuple[int | None, Any]:
        """Return the index's identity and its bytes, which are empty if the file is no index.

        Both are None if there is no such file.
        """
        try:
            opened = await self._files.open(op, self._names.index_file)
        except FileNotFoundError:
            return None, None
        identity, size, data = opened.file.identity(), opened.stat.size, np.empty(0, np.uint8)
        (prefix,) = await opened.read(op, [(0, min(size, PREFIX_BYTES))])
        if size <= sharded.MAX_INDEX_BYTES and sharded.matches(prefix.tobytes()):
            (data,) = await opened.read(op, [(0, size)])
        await self._files.close(op, opened)
        return identity, data

    async def _discard_unfinished(self, op: Operation) -> None:
        """Discard the shards that killed saves were writing, where those outlive the process."""
        transport, folder, stem = self._files.transport, self._folder, self._names.stem

        def discard(target: str) -> Soon[None]:
            return transport.discard_unfinished(
                target, folder, lambda name: index_writer.stem_of_tagged(name) == stem
            )

        # An identity that may write a folder often lacks the permission to list uploads.
        with _only_logging(op, logging.INFO):
            await io_ops.metadata_op(op, transport, folder, discard)

    async def _publish(self, op: Operation, single_file: str | None) -> None:
        index = self._plan.index
        await self._write_index(op, self._index, index)
        self._is_visible = not single_file
        listed = await self._list(op)
        try:
            self._check_own_shards(listed)
        except OSError:
            self._is_visible = False
            await self._restore_old_index(op)
            raise
        if single_file:
            await self._remove(op, file_in(self._folder, single_file))
            if Capability.DURABLE in self._files.transport.capabilities:
                # A removal is durable only once its folder is synced, which a commit does.
                await self._write_index(op, await self._open_index(op, len(index)), index)
        self._is_visible = True

    async def _restore_old_index(self, op: Operation) -> None:
        """Take this save's index back, unless another save has replaced it already."""
        _, current = await self._read_index(op)
        if current is None or current.tobytes() != self._plan.index:
            return
        if (old := self._old_index) is not None and len(old):
            await self._write_index(op, await self._open_index(op, len(old)), old)
        else:
            await self._remove(op, self._names.index_file)
        self._may_be_visible = False

    async def _write_index(self, op: Operation, opened: CheckpointFile, content: Any) -> None:
        data = np.frombuffer(content, np.uint8)
        await opened.transfer(op, [Transfer(True, HOST, data, data.size, 0, data.ctypes.data)])
        await commit_and_close(op, self._files, opened)

    async def _list(self, op: Operation) -> set[str]:
        parent, transport, folder = self._parent, self._files.transport, self._folder
        call = functools.partial(transport.list, source=folder)
        names = await io_ops.metadata_op(op, transport, folder, call)
        return await parent.compute(op, lambda: set(paced(names)), len(names) // 16)

    async def _clear(self, names: Iterable[str]) -> None:
        """Remove files that no reader needs. A failure only leaves them for the next save."""

        async def clear(op: Operation, source: Source) -> None:
            with _only_logging(op, logging.WARNING):
                await self._remove(op, source)

        async with OperationGroup(self._parent) as group:
            for source in (file_in(self._folder, name) for name in names):
                group.start("remove", (), clear, source, source=source.text)
                await group.wait(MAX_INFLIGHT_REMOVALS - 1)

    async def _remove(self, op: Operation, source: Source) -> None:
        call = functools.partial(self._files.transport.remove, source=source)
        with contextlib.suppress(FileNotFoundError):
            await io_ops.metadata_op(op, self._files.transport, source, call)

    async def _remove_own_shards(self) -> None:
        """The save may have been stopped, and then can have no children. So this is no child."""

        async def remove_all(op: Operation) -> None:
            with contextlib.suppress(OSError, Error):
                for name in self._shards.committed:
                    await self._remove(op, file_in(self._folder, name))

        parent = self._parent
        remover = Operation(parent.core, "remove", self._folder.text, parent.priority)
        parent.core.start(remover, remove_all(remover))
        await join_all(parent, [remover], shield=True)


@contextlib.contextmanager
def _only_logging(op: Operation, level: int) -> Iterator[None]:
    try:
        yield
    except (OSError, Error) as error:
        op.raise_if_stopped()
        op.core.log.add(level, "%r could not be cleared: %s", op.source, repr(error))


def _files_named_by(index: Any) -> set[str] | None:
    """Return None if the index cannot be parsed."""
    if index is None:
        return set()
    try:
        return set(paced(sharded.parse_index(index.tobytes())[0].values()))
    except FormatError:
        return None


def _old_files(stem: str, listed: set[str], index: Any) -> tuple[list[str], ...]:
    """Return the files that killed saves have left, and the shards of the old checkpoint."""
    leftovers, shards, in_index = [], [], _files_named_by(index)
    for name in paced(listed):
        if in_index is not None and name in in_index:
            shards += [name] if name.endswith(".safetensors") else []
        elif in_index is not None and index_writer.stem_of_tagged(name) == stem:
            leftovers.append(name)
        elif index_writer.is_shard_of(stem, name):
            shards.append(name)
    return sorted(leftovers), sorted(shards)
