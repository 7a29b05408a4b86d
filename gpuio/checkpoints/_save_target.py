"""The target of a save: how it is opened, and how the new checkpoint takes the old one's place.

A checkpoint is built beside the old one wherever the transport can do that, and then committed.
Elsewhere it is written in place. Its first bytes, the *seal*, are then zeros until the rest is
durable, so that no load accepts a part of it.
"""

import errno
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Operation, io_ops, syncs
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._composite_op import Save
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._save_order import Turn
from gpuio.device import HOST
from gpuio.formats import npy, npz
from gpuio.transports import Capability, Mode, Source, Transfer

_NO_ROOM = (errno.ENOSPC, errno.ENOMEM)
_START_BYTES = 64
"""Enough of a target to tell whether it holds a checkpoint."""


class SaveTarget:
    _opened: CheckpointFile

    def __init__(
        self, job: Save, turn: Turn, files: CheckpointFiles, source: Source, image: CheckpointLayout
    ) -> None:
        self._job, self._turn, self._files, self._source = job, turn, files, source
        self._nbytes = image.nbytes
        # The header is captured before it is known whether the save will be in place.
        self._seal = image.take_seal() if files.transport.fixed_size else None
        self._is_in_place = False
        self._no_room: OSError | None = None
        """Why no checkpoint could be built beside the old one, if that was a lack of memory."""

    async def open(self) -> CheckpointFile | None:
        """Return the file to write the checkpoint to, or None if a later save has overtaken this
        one and nothing is to be written."""
        job, source, transport = self._job, self._source, self._files.transport
        # Saves to a region go one at a time, so that it never needs more than twice its memory.
        await self._turn.wait_to_open(alone=transport.fixed_size)
        opened: CheckpointFile = await job.delegate("open", source, self._open)
        self._opened = opened
        self._turn.opened(self._name())
        if self._is_in_place:
            await self._turn.take()
            if not job.overwrite and await job.delegate("read", source, self._holds_a_checkpoint):
                raise self._refusal()
            if await self._is_overtaken():
                return None
            await job.delegate("write", source, self._write_seal, np.zeros_like(self._seal))
        return opened

    async def finish(self) -> None:
        """Make what was written the target's checkpoint. A save that was overtaken counts as having
        had the name just before the later one."""
        job, source, identity = self._job, self._source, self._opened.file.identity()
        if self._is_in_place:
            await job.delegate("sync", source, self._sync)
            with self._turn.taking_the_name(identity):
                await job.delegate("write", source, self._write_seal, self._seal)
            return
        if self._seal is not None:
            await job.delegate("write", source, self._write_seal, self._seal)
        await self._turn.take()
        if not await self._is_overtaken():
            with self._turn.taking_the_name(identity):
                await job.delegate("sync", source, self._commit)

    def _name(self) -> Hashable:
        """What the target is, however it is spelled; or None if its transport cannot tell."""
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
                if error.errno in _NO_ROOM:
                    self._no_room = OSError(error.errno, error.strerror)
                elif error.errno != errno.ENOTSUP:
                    raise
        self._is_in_place = True
        return await files.open(op, source, Mode.PATCH, nbytes)

    async def _is_overtaken(self) -> bool:
        """Two names may share an identity by accident, so look at the file that has this one."""
        later = self._turn.overtaken_by()
        return bool(later) and await self._job.delegate("open", self._source, self._holder) in later

    async def _holder(self, op: Operation) -> int | None:
        try:
            return (await self._files.open(op, self._source)).file.identity()
        except FileNotFoundError:
            return None

    async def _holds_a_checkpoint(self, op: Operation) -> bool:
        """Its start is enough: one that this version cannot load is still worth keeping."""
        opened = await self._files.open(op, self._source)
        (array,) = await opened.read(op, [(0, min(opened.stat.size, _START_BYTES))])
        start = array.tobytes()
        header_bytes = int.from_bytes(start[:8], "little")
        is_safetensors = 0 < header_bytes < opened.stat.size and start[8:].lstrip()[:1] == b"{"
        return is_safetensors or start.startswith((npy.MAGIC, *npz.MAGICS))

    def _refusal(self) -> OSError:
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

    async def _write_seal(self, op: Operation, seal: NDArray[np.uint8]) -> None:
        await self._opened.move(op, [Transfer(True, HOST, seal, seal.size, 0, seal.ctypes.data)])
        await self._sync(op)

    async def _sync(self, op: Operation) -> None:
        file = self._opened.file
        self._opened.users[op], op.target, op.started_at = (
            None,
            file.target.name,
            op.core.clock(),
        )
        if self._is_durable():
            await syncs.sync(op, file)

    async def _commit(self, op: Operation) -> None:
        await self._sync(op)
        await io_ops.commit(op, self._opened.file, self._is_durable())

    def _is_durable(self) -> bool:
        return Capability.DURABLE in self._files.transport.capabilities
