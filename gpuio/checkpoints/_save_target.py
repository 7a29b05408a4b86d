"""A checkpoint is built beside the old one wherever the transport can do that, and then committed.

That is impossible on a raw drive, on a DAX device, and in a region when memory is short. A save
there is written *in place*. It is refused if the target holds a checkpoint: with `FileExistsError`,
or for a region with the `ENOSPC` or `ENOMEM` of the limit. To have a checkpoint at all times, save
to two targets in turn. `overwrite=True` writes over the old one, which is lost even if the save
fails.

The first 8 bytes of a save in place are its *commit marker*, and are zeros until the rest is
durable. So no load accepts the remains of a failed save, and saving over those needs no keyword.
Wait for a save in place to finish before you load its target.
"""

import errno
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import DeadlineError
from gpuio._core import Operation, io_ops, syncs
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._save_order import SaveOrderEntry
from gpuio.device import HOST
from gpuio.formats import PREFIX_BYTES, starts_like_tensors
from gpuio.transports import Capability, Mode, Source, Transfer


class SaveTarget:
    """The file, region or drive that one save writes to.

    The save calls `open`, writes the checkpoint, and calls `commit`. The private methods that take
    an `op` are the coroutines of the save's children.
    """

    _opened: CheckpointFile

    def __init__(
        self,
        parent: CompositeOp,
        entry: SaveOrderEntry,
        files: CheckpointFiles,
        source: Source,
        layout: CheckpointLayout,
        overwrite: bool,
    ) -> None:
        """`overwrite` allows a save in place to write over a checkpoint."""
        self._parent, self._entry, self._files, self._source = parent, entry, files, source
        self._nbytes, self._overwrite = layout.nbytes, overwrite
        # The header may be captured before it is known whether the save will be in place.
        self._marker = layout.take_commit_marker() if files.transport.fixed_size else None
        self._is_in_place = self._is_committed = False
        self._commit_notes: list[str] = []
        self._no_room: OSError | None = None
        """Why no checkpoint could be built beside the old one, if that was a lack of memory."""

    async def open(self) -> CheckpointFile | None:
        """Return the file to write to, or None if a later save has made the writing needless."""
        parent, source = self._parent, self._source
        # Saves to a region go one at a time, so that it never needs more than twice its memory.
        await self._entry.wait_to_open(alone=self._files.transport.fixed_size)
        opened: CheckpointFile = await parent.run_child("open", source, self._open)
        self._opened = opened
        self._entry.mark_opened(self._name_identity())
        if self._is_in_place:
            await self._entry.acquire()
            if not self._overwrite and await parent.run_child("read", source, self._is_occupied):
                raise self._occupied_error()
            if await self._is_overtaken():
                return None
            await parent.run_child("write", source, self._write_marker, np.zeros_like(self._marker))
        return opened

    async def commit(self) -> None:
        """Make what was written the target's checkpoint.

        A save that was overtaken succeeds, as if it had had the name just before the later one.
        """
        parent, source, identity = self._parent, self._source, self._opened.file.identity()
        if self._is_in_place:
            await parent.run_child("sync", source, self._sync)
            with self._entry.committing(identity):
                await parent.run_child("write", source, self._write_marker, self._marker)
            return
        if self._marker is not None:
            await parent.run_child("write", source, self._write_marker, self._marker)
        await self._entry.acquire()
        if not await self._is_overtaken():
            with self._entry.committing(identity):
                await self._run_commit()

    async def _run_commit(self) -> None:
        """A deadline that passes during the commit does not hide how that has ended."""
        try:
            await self._parent.run_child("sync", self._source, self._sync_and_commit)
        except DeadlineError as error:
            if not self._is_committed:
                if self._commit_notes:
                    error.__notes__ = self._commit_notes
                raise

    def _name_identity(self) -> Hashable:
        """Return what the target is, however it is spelled, or None if its transport cannot say."""
        file = self._opened.file
        if name := file.name_identity():
            return name
        if self._is_in_place and file.identity():
            return self._files.transport, file.identity()
        return None

    async def _open(self, op: Operation) -> CheckpointFile:
        files, source, nbytes = self._files, self._source, self._nbytes
        if not files.transport.fixed_size:
            return await files.open(op, source, Mode.REPLACE, nbytes)
        if files.transport.builds_beside:
            try:
                return await files.open(op, source, Mode.REWRITE, nbytes)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.ENOMEM):
                    self._no_room = OSError(error.errno, error.strerror)  # This has no traceback.
                elif error.errno != errno.ENOTSUP:
                    raise
        self._is_in_place = True
        return await files.open(op, source, Mode.PATCH, nbytes)

    async def _is_overtaken(self) -> bool:
        """Return whether the target now holds the file of a later save."""
        if not (later_files := self._entry.overtaken_by()):
            return False
        # Two names may share an identity by accident, so look at the file that has this name.
        current = await self._parent.run_child("open", self._source, self._current_identity)
        return current in later_files

    async def _current_identity(self, op: Operation) -> int | None:
        try:
            return (await self._files.open(op, self._source)).file.identity()
        except FileNotFoundError:
            return None

    async def _is_occupied(self, op: Operation) -> bool:
        """Return whether the target starts like a checkpoint.

        Its header is not parsed, because one that this version cannot load is still worth keeping.
        """
        opened = await self._files.open(op, self._source)
        (prefix,) = await opened.read(op, [(0, min(opened.stat.size, PREFIX_BYTES))])
        return starts_like_tensors(prefix.tobytes(), opened.stat.size)

    def _occupied_error(self) -> OSError:
        last_resort = (
            "overwrite=True gives up the old checkpoint, which is then lost even if the save fails"
        )
        if self._no_room:
            return OSError(
                self._no_room.errno,
                "It holds a checkpoint, and there is no room to build the new one beside that. "
                f"{self._no_room.strerror}. To keep a checkpoint at all times, raise that limit "
                f"or save to another target. {last_resort}",
            )
        return OSError(
            errno.EEXIST,
            "It holds a checkpoint, and a new one cannot be built beside that here. To keep a "
            f"checkpoint at all times, save to another target. {last_resort}",
        )

    async def _write_marker(self, op: Operation, marker: NDArray[np.uint8]) -> None:
        transfer = Transfer(True, HOST, marker, marker.size, 0, marker.ctypes.data)
        await self._opened.transfer(op, [transfer])
        await self._sync(op)

    async def _sync(self, op: Operation) -> None:
        file = self._opened.file
        self._opened.users[op] = None
        op.target, op.started_at = file.target.name, op.core.clock()
        if self._is_durable():
            await syncs.sync(op, file)

    async def _sync_and_commit(self, op: Operation) -> None:
        await self._sync(op)
        try:
            await io_ops.commit(op, self._opened.file, self._is_durable())
        except BaseException as error:
            self._commit_notes = list(getattr(error, "__notes__", ()))
            raise
        self._is_committed = True

    def _is_durable(self) -> bool:
        return Capability.DURABLE in self._files.transport.capabilities
