"""The coroutines of a training run's requests: to save, find, load and remove its steps."""

import contextlib
import errno
import functools
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

from gpuio._base.errors import Error, FormatError
from gpuio._base.source import Source
from gpuio._core import Operation, OperationGroup, io_ops
from gpuio.checkpoints._catalog import Catalog, read_catalog
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._load import run_load
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._requests import LoadOp, SaveOp
from gpuio.checkpoints._run_activity import RunActivity
from gpuio.checkpoints._run_folder import NOT_A_STEP, RunFolder, StepSearch, StepState
from gpuio.checkpoints._save import write_file
from gpuio.checkpoints._save_target import SaveTarget
from gpuio.transports import Capability, Mode, Soon, Transport


async def save_step(
    op: SaveOp,
    transport: Transport,
    source: Source,
    layout: CheckpointLayout,
    folder: RunFolder,
    step: int,
    keep: int | None,
) -> int:
    """Write a step, and once that is durable, remove the steps that are no longer to be kept."""
    activity = RunActivity.of(op.core, folder)
    earlier = activity.removers.of(step) + activity.changes_above(step)
    with op.running(), activity.changing(op, step):
        with activity.saving(op, step), contextlib.closing(layout):
            for capability in (Capability.LIST, Capability.REMOVE):
                if capability not in transport.capabilities:
                    raise capability.refusal()
            target = functools.partial(_StepTarget, folder, step, activity, earlier)
            await write_file(op, transport, source, layout, target, has_checksums=True)
        route = op.route
        if keep:
            with _only_logging(op, logging.WARNING, "older steps could not be removed"):
                async with CheckpointFiles(op, folder.transport) as files:
                    await _remove_old_steps(op, StepSearch(op, files, folder), activity, keep)
        # An identity that may write a run often lacks the permission to list uploads.
        with _only_logging(op, logging.INFO, "unfinished uploads could not be removed"):
            await _discard_unfinished(op, folder)
        op.route = route
    return layout.nbytes


async def latest_step(op: CompositeOp, folder: RunFolder) -> int | None:
    with op.running():
        async with CheckpointFiles(op, folder.transport) as files:
            return await StepSearch(op, files, folder).latest()


async def list_steps(op: CompositeOp, folder: RunFolder) -> list[int]:
    with op.running():
        async with CheckpointFiles(op, folder.transport) as files:
            search = StepSearch(op, files, folder)
            return (await search.whole_steps(await search.named_steps()))[::-1]


async def load_step(
    op: LoadOp,
    transport: Transport,
    source: Source,
    args: LoadArgs,
    folder: RunFolder,
    step: int | None,
) -> Any:
    """Load a step, or the latest. This context does not remove the step meanwhile."""
    activity = RunActivity.of(op.core, folder)

    async def read_step(files: CheckpointFiles, file: Source) -> Catalog:
        catalog = await read_catalog(op, files, file, args.wanted)
        head = catalog.head
        if op.verifies and not (head and head.checksums and head.source.path == file.path):
            raise FormatError(f"{file.text}: {NOT_A_STEP}. To load it anyway, pass verify=False")
        return catalog

    async def read_chosen(files: CheckpointFiles, chosen: int) -> Catalog:
        in_use.enter_context(activity.loaders.including(op, chosen))
        op.source = (file := folder.file_of(chosen)).text
        return await read_step(files, file)

    async def read_latest(files: CheckpointFiles) -> Catalog:
        search, vanished = StepSearch(op, files, folder), None
        # The highest name is nearly always a whole step's, and then its header is read only once.
        if op.verifies and (named := await search.named_steps()):
            with contextlib.suppress(FileNotFoundError, FormatError):
                return await read_chosen(files, named[0])
        while (latest := await search.latest()) is not None and latest != vanished:
            with contextlib.suppress(FileNotFoundError):  # A newer step has just displaced it.
                return await read_chosen(files, latest)
            vanished = latest
        raise FileNotFoundError(errno.ENOENT, "The run has no whole step", source.text)

    with contextlib.ExitStack() as in_use:
        if step is None:
            return await run_load(op, transport, source, args, read_latest)
        in_use.enter_context(activity.loaders.including(op, step))
        return await run_load(op, transport, source, args, lambda files: read_step(files, source))


async def remove_step(op: CompositeOp, folder: RunFolder, step: int) -> None:
    """Remove a step, after the saves and the loads of it that were called earlier."""
    activity = RunActivity.of(op.core, folder)
    earlier = activity.writers.of(step) + activity.loaders.of(step)
    with op.running(), activity.changing(op, step), activity.removers.including(op, step):
        await OperationGroup(op).watch(earlier)
        async with CheckpointFiles(op, folder.transport) as files:
            state = await StepSearch(op, files, folder).state_of(op, step)
        if state is not StepState.MISSING and not state.is_ours:
            raise FormatError(f"{op.source}: {NOT_A_STEP}, and it is not removed")
        await op.run_child("remove", folder.file_of(step), _remove, folder, step)


async def roll_back(op: CompositeOp, folder: RunFolder, step: int) -> None:
    """Remove the steps above a whole one, after this context's earlier requests that use them.

    The highest step goes last. So a rollback that is cut short leaves the latest step as it was.
    """
    activity = RunActivity.of(op.core, folder)
    earlier = activity.changes_above(-1) + activity.loaders.above(step)
    # As a loader, it keeps the earlier saves from removing the step for its age.
    with op.running(), activity.changing(op, math.inf), activity.loaders.including(op, step):
        await OperationGroup(op).watch(earlier)
        async with CheckpointFiles(op, folder.transport) as files:
            if not await (search := StepSearch(op, files, folder)).whole_steps([step]):
                raise OSError(errno.ENOENT, "The run has no such whole step, so nothing is removed")
            for each in reversed(await search.named_steps()):
                if each > step and (await search.state_of(op, each)).is_ours:
                    with contextlib.suppress(FileNotFoundError):
                        await op.run_child("remove", folder.file_of(each), _remove, folder, each)


@contextlib.contextmanager
def _only_logging(op: SaveOp, level: int, problem: str) -> Iterator[None]:
    """Keep a removal's failure, or the deadline, from hiding that the step is durable."""
    try:
        yield
    except (OSError, Error) as error:
        op.core.log.add(level, "%r is saved, but %s: %s", op.source, problem, repr(error))


async def _discard_unfinished(op: SaveOp, folder: RunFolder) -> None:
    """Discard what killed saves have left, where the transport does not do that by itself."""
    source, transport, _ = folder

    def discard(target: str) -> Soon[None]:
        return transport.discard_unfinished(target, source, lambda n: folder.step_of(n) is not None)

    await op.run_child("discard", source, io_ops.metadata_op, transport, source, discard)


async def _remove_old_steps(
    op: SaveOp, search: StepSearch, activity: RunActivity, keep: int
) -> None:
    """Remove the run's own files below the highest `keep` steps that are whole and durable."""
    folder, steps = search.folder, await search.named_steps()
    if len(steps) <= keep:
        return

    async def remove(child: Operation, step: int) -> None:
        # This is asked only now, since a load or a save of the step may have begun meanwhile.
        if activity.may_remove(step):
            with activity.removers.including(child, step), contextlib.suppress(FileNotFoundError):
                await _remove(child, folder, step)

    kept = await search.whole_steps(list(filter(activity.is_durable, steps)), keep)
    for step in reversed(steps):
        if len(kept) < keep or step >= kept[-1] or not all(map(activity.is_durable, kept)):
            return
        if activity.may_remove(step) and (await search.state_of(op, step)).is_ours:
            await op.run_child("remove", folder.file_of(step), remove, step)


async def _remove(op: Operation, folder: RunFolder, step: int) -> None:
    source, transport = folder.file_of(step), folder.transport
    await io_ops.metadata_op(op, transport, source, lambda target: transport.remove(target, source))


class _StepTarget(SaveTarget):
    """A step's file. It is always built beside any old one, and its folder is made if need be."""

    def __init__(
        self,
        folder: RunFolder,
        step: int,
        activity: RunActivity,
        earlier: list[Operation],
        *args: Any,
    ) -> None:
        """`earlier` were removing this step, or changing higher ones, when the save was called."""
        super().__init__(*args)
        self._folder, self._step, self._activity, self._earlier = folder, step, activity, earlier

    async def open(self) -> CheckpointFile | None:
        await OperationGroup(self._parent).watch(self._earlier)
        await self._activity.wait_for_earlier_checks(self._parent)
        # The check may take a permit, so it must come after the waits for other saves.
        await self._entry.wait_to_open(alone=self._files.transport.fixed_size)
        await self._check_no_higher_step()
        self._activity.mark_checked(self._parent)
        return await super().open()

    async def _check_no_higher_step(self) -> None:
        """Refuse a step from which the run would never resume.

        The higher steps cannot simply be removed. A job that has failed to resume looks the same as
        one that has rolled back, and would erase its run.
        """
        search = StepSearch(self._parent, self._files, self._folder)
        higher = itertools.takewhile(lambda step: step > self._step, await search.named_steps())
        if found := await search.whole_steps(list(higher), 1):
            raise OSError(
                errno.EEXIST,
                f"The run has the higher step {found[0]}, and would resume from that. To go on "
                "from an earlier step, first call roll_back with it. For a new run, use another "
                "folder",
            )

    async def _open(self, op: Operation) -> CheckpointFile:
        files, folder = self._files, self._folder
        if (
            await StepSearch(self._parent, files, folder).state_of(op, self._step)
            is StepState.FOREIGN
        ):
            raise OSError(errno.EEXIST, "A file that no run has written has this step's name")
        try:
            return await files.open(op, self._source, Mode.REPLACE, self._nbytes)
        except FileNotFoundError:
            if Capability.FOLDERS not in folder.transport.capabilities:
                raise
        source, transport = folder.source, folder.transport
        mkdir = functools.partial(transport.mkdir, source=source, parents=True, exist_ok=True)
        await io_ops.metadata_op(op, transport, source, mkdir)
        return await files.open(op, self._source, Mode.REPLACE, self._nbytes)
