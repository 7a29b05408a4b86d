"""A save to a folder, as shards and an index: `Context.save` with `max_shard_bytes`.

The limit counts the bytes of tensors, in the state's order, and a larger tensor gets a shard to
itself. The state may be nested. transformers loads the folder of a `model.state_dict()`, once
`model.config.save_pretrained(folder)` has added the configuration.

A reader gets one whole save, whenever the writer is killed. The new shards have names of their own,
so the old checkpoint stays whole while they are written, and the folder needs room for both. One
atomic step then makes them the folder's checkpoint. That is the replacement of the index, or, where
the folder had a `model.safetensors`, which readers prefer to an index, the removal of that file.

- The old index's shards, and any other `model-N-of-M.safetensors`, are removed last. A load that
  has yet to open one of them fails, or starts again if it is still reading headers.
- What a killed save has left is removed first. A save that fails or is cancelled removes its own.
- Any other file, such as `config.json` or a variant, is left alone.

A context's saves to a folder go one at a time, in the order of their calls. If another process
begins to save there meanwhile, the earlier save fails with `ESTALE`, unless it is already replacing
the index. Either way the folder holds one whole checkpoint. For this a save has two small files
there while it runs, named `model-save-TAG.writing` and `.publishing`, which no reader looks at. A
save that is killed just before it replaces the index cannot be told from a slow one. So its shards
stay until a save at least an hour later, and until then the folder needs room for those too.

The transport must be able to list and remove, so a raw drive gives `ENOTSUP`. `mem://` has no
folders, so there `mem://localhost/name` becomes the index, with its shards beside it.
"""

import contextlib
import errno
import functools
import logging
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from gpuio._base.errors import DeadlineError, Error, FormatError, StalledError
from gpuio._base.options import parse_size
from gpuio._base.source import file_in, folder_of
from gpuio._core import CoroutineFunction, Operation, OperationGroup, io_ops, join_all
from gpuio._runtime.gil import paced
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._requests import SaveOp
from gpuio.checkpoints._safetensors_draft import SafetensorsState
from gpuio.checkpoints._save import MIN_UNCACHED_SAVE_BYTES, CheckpointWriter
from gpuio.checkpoints._save_markers import MARKER_CONTENT, SaveMarkers
from gpuio.checkpoints._save_order import SaveOrderEntry
from gpuio.checkpoints._shard_writer import ShardWriter, commit_and_close
from gpuio.checkpoints._sharded_draft import ShardPlan
from gpuio.device import HOST
from gpuio.formats import PREFIX_BYTES, format_by_suffix, index_writer, quoted, sharded
from gpuio.formats.index_writer import MARKER_SUFFIXES, PUBLISHING_SUFFIX, WRITING_SUFFIX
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
        self._markers = SaveMarkers(files.transport, self._folder)
        self._own_markers = [plan.save_name + suffix for suffix in MARKER_SUFFIXES]
        self._old_shards: list[str] = []
        self._has_begun = self._may_be_visible = self._is_visible = False

    async def save(self, layout: CheckpointLayout) -> None:
        """Write the checkpoint. If that fails before a reader could find it, remove its shards."""
        try:
            async with self._commits:
                await CheckpointWriter(self._parent, layout).run(self)
        except (GeneratorExit, StalledError):
            raise
        except BaseException:
            if self._has_begun:
                shards = [] if self._may_be_visible else self._shards.committed
                await self._remove_own_files([*self._own_markers, *shards])
            raise

    async def open(self) -> ShardWriter | None:
        """Return what to write to, or None if a later save has made the writing needless."""
        parent, entry, index = self._parent, self._entry, self._names.index_file
        # A context's saves to a folder go one at a time, since each would make the last one fail.
        await entry.wait_to_open(alone=True)
        self._index = await parent.run_child("open", index, self._open_index, len(self._plan.index))
        entry.mark_opened(self._index.file.name_identity() or None)
        await entry.acquire()
        if (overtaken_by := entry.overtaken_by()) and await self._identity() in overtaken_by:
            return None

        # This save has no marker yet, so two saves that begin together cannot both be made to fail.
        listed, saves = await self._list_saves()
        await self._clear(save + WRITING_SUFFIX for save in saves)
        ended = await self._filter_saves(saves, self._markers.has_ended)
        # The leftovers go first, since they may be what fills the disk.
        self._old_shards = await self._clear_leftovers(listed, ended)
        await parent.run_child("discard", self._folder, self._discard_unfinished)

        self._has_begun = True
        await parent.run_child("write", self._folder, self._write_marker, WRITING_SUFFIX)
        is_stale = functools.partial(self._markers.is_stale, new_save=self._plan.save_name)
        if stale := await self._filter_saves(saves - ended, is_stale):
            await self._clear_leftovers(listed, stale)
        return self._shards

    async def commit(self) -> None:
        parent, names = self._parent, self._names
        await self._commits.wait()
        route = parent.route
        await parent.run_child("write", self._folder, self._write_marker, PUBLISHING_SUFFIX)
        listed, _ = await self._list_saves()
        self._check_own_files(listed)
        single_file = names.single_file if names.single_file in listed else None
        self._may_be_visible = True
        try:
            with self._entry.committing(self._index.file.identity()):
                await parent.run_child("write", names.index_file, self._publish, single_file)
            parent.moved += len(self._plan.index)
            await self._clear([*self._own_markers, *self._old_shards])
            with _only_logging(parent, logging.WARNING):
                await self._clear_replaced_saves()
        except DeadlineError:
            if not self._is_visible:
                raise
        parent.route = route

    def _check_own_files(self, listed: set[str]) -> None:
        own = self._plan.save_name + WRITING_SUFFIX, *self._shards.committed
        for name in (name for name in own if name not in listed):
            raise OSError(
                errno.ESTALE,
                f"Its new file {quoted(name)} has been removed: is another process saving here?",
            )

    async def _identity(self) -> int | None:
        """Return the identity of the file that has the index's name now, if there is one."""
        found = await self._parent.run_child("read", self._names.index_file, self._read_index)
        return cast(int | None, found[0])

    async def _list_saves(self) -> tuple[set[str], set[str]]:
        """Return the names in the folder, and the saves that have files among those."""
        parent, transport, folder = self._parent, self._files.transport, self._folder
        call = functools.partial(transport.list, source=folder)
        names = await parent.run_child("list", folder, io_ops.metadata_op, transport, folder, call)

        def parse() -> tuple[set[str], set[str]]:
            saves = (index_writer.save_of(self._names.stem, name) for name in paced(names))
            return set(paced(names)), set(filter(None, saves))

        return await parent.compute(parent, parse, len(names))

    async def _filter_saves(self, saves: set[str], test: CoroutineFunction) -> set[str]:
        run = functools.partial(self._parent.run_child, "stat", self._folder, test)
        return {save for save in sorted(saves) if await run(save)}

    async def _clear_leftovers(self, listed: set[str], ended: set[str]) -> list[str]:
        """Remove what these saves have left, and return the shards of the folder's checkpoint.

        The index is read only now that the saves have ended, since one may just have published.
        """
        parent = self._parent
        _, index = await parent.run_child("read", self._names.index_file, self._read_index)
        sort = functools.partial(_old_files, self._names.stem, listed, ended, index)
        leftovers, shards = await parent.offload(parent, sort)
        await self._clear(leftovers)
        return shards

    async def _clear_replaced_saves(self) -> None:
        """If another process has published at the same time, remove the shards that have lost."""
        listed, saves = await self._list_saves()
        if saves - {self._plan.save_name}:
            ended = await self._filter_saves(saves, self._markers.has_ended)
            await self._clear_leftovers(listed, ended)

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
                target, folder, lambda name: bool(index_writer.save_of(stem, name))
            )

        # An identity that may write a folder often lacks the permission to list uploads.
        with _only_logging(op, logging.INFO):
            await io_ops.metadata_op(op, transport, folder, discard)

    async def _publish(self, op: Operation, single_file: str | None) -> None:
        await self._write(op, self._index, self._plan.index, durable=True)
        if single_file:
            await self._remove(op, file_in(self._folder, single_file))
            if Capability.DURABLE in self._files.transport.capabilities:
                # A removal is durable only once its folder is synced, which a commit does.
                await self._write_marker(op, PUBLISHING_SUFFIX, durable=True)
        self._is_visible = True

    async def _write_marker(self, op: Operation, suffix: str, durable: bool = False) -> None:
        source = file_in(self._folder, self._plan.save_name + suffix)
        opened = await self._files.open(op, source, Mode.REPLACE, len(MARKER_CONTENT))
        await self._write(op, opened, MARKER_CONTENT, durable)

    async def _write(
        self, op: Operation, opened: CheckpointFile, content: bytes | bytearray, durable: bool
    ) -> None:
        data = np.frombuffer(content, np.uint8)
        await opened.transfer(op, [Transfer(True, HOST, data, data.size, 0, data.ctypes.data)])
        await commit_and_close(op, self._files, opened, durable)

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

    async def _remove_own_files(self, names: list[str]) -> None:
        """The save may have been stopped, and then can have no children. So this is no child."""

        async def remove_all(op: Operation) -> None:
            with contextlib.suppress(OSError, Error):
                for name in names:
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


def _old_files(
    stem: str, listed: set[str], ended: set[str], index: Any
) -> tuple[list[str], list[str]]:
    """Return the files that nobody needs, and the shards of the checkpoint that the index names.

    If the index cannot be parsed, no shard is known to be needless until that is replaced.
    """
    leftovers, shards, in_index = [], [], _files_named_by(index)
    published = {index_writer.save_of(stem, name) for name in paced(in_index or ())}
    for name in paced(listed):
        save = index_writer.save_of(stem, name)
        if save and name.endswith(MARKER_SUFFIXES):
            leftovers += [name] if save in ended or save in published else []
        elif name in (in_index or ()) or index_writer.is_untagged_shard(stem, name):
            shards += [name] if name.endswith(".safetensors") else []
        elif in_index is not None and save in ended:
            leftovers.append(name)
    return sorted(leftovers), sorted(shards)
