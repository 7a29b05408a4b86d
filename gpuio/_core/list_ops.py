"""The coroutine of a `read_many` or a `write_many` that has a list of sources.

It has two stages. First, the plain paths on each target are moved as one file set, with no Python
for each file. Then every source that is left gets a child operation, which any transport can serve.

A set reports no errors. It leaves a file unfinished if anything about it is unusual, so every error
is raised in the second stage, just as a request for that one source would raise it.
"""

import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from gpuio._core import file_sets, io_ops
from gpuio._core.dispatcher import Dispatcher
from gpuio._core.operation import Operation
from gpuio._core.source_list import Flags, Integers, SourceList
from gpuio._core.task_group import OperationGroup
from gpuio.transports import Capability, File, Mode, PathList, Source, Transfer, Transport

MAX_CHILDREN = 16
"""A list has at most this many children. All may be woken at once, and stepping more than this
would hold the loop too long."""
CHILDREN_PER_TURN = 4
FOLDERS_PER_TURN = 32
"""The event loop gets a turn after this many children have started, or folders been located."""


class ListOperation(Operation):
    """An operation on a list of sources. Statistics count its children's bytes as theirs."""

    group: OperationGroup | None = None
    moved_by_children = 0
    """The bytes of the children that have left the group."""

    @property
    def transferred(self) -> int:
        children = self.group.children if self.group else ()
        running = sum(child.transferred for child in children if child.coroutine)
        return super().transferred + self.moved_by_children + running


async def transfer(op: ListOperation, sources: SourceList, durable: bool) -> int:
    """Move the operation's bytes, and return their count."""
    await io_ops.follow_streams(op)
    if not sources.is_short:  # The call has checked a short list.
        for _ in sources.parse():
            await op.next_turn()
            op.raise_if_stopped()
        if sources.is_quick_to_index:
            for step in (sources.finish_tables, sources.index):
                await op.next_turn()
                step()
            await op.next_turn()
        else:
            await op.run_in_thread(sources.index)
    op.raise_if_stopped()
    op.group = group = OperationGroup(op)
    try:
        async with group:
            # A sync would keep a set's workers from other requests. And each device has a
            # transfer of its own, for all of which a set would have to hold its files open.
            if sources.folders and not durable and len(op.transfers) == 1:
                await _move_sets(op, group, sources)
            await _move_each(op, group, sources, durable)
    except Exception as error:
        # The core puts this operation's source in the error, which must name the file that failed.
        op.source = next((each.source for each in group.children if each.error is error), op.source)
        raise
    finally:
        op.group = None
    return op.nbytes


# The first stage


async def _move_sets(op: ListOperation, group: OperationGroup, sources: SourceList) -> None:
    folder, transport = op.core.resolve(sources.folders[0])
    if not transport.opens_sets:
        return
    for target, is_on_target in (await _locate(op, transport, sources.folders)).items():
        columns = sources.columns_in(is_on_target)
        if columns.size == sources.count:  # Then statistics and traces show just one operation.
            paths = sources.set_of(columns)[0]
            if not sources.is_short:
                await op.next_turn()
            await _move_set(op, transport, folder, target, sources, paths)
            return
        cut = functools.partial(sources.set_of, columns)
        paths, part = cut() if sources.is_short else await op.run_in_thread(cut)
        if part:
            arguments = transport, folder, target, sources, paths
            _start_child(op, group, op.source, [part], _move_set, *arguments)
    await group.wait()


async def _locate(op: Operation, transport: Transport, folders: list[str]) -> dict[str, Flags]:
    """Return the folders' targets, each with a flag for every folder that is set if it is there."""
    targets: dict[str, Flags] = defaultdict(lambda: np.zeros(len(folders), np.bool_))
    for start in range(0, len(folders), FOLDERS_PER_TURN):
        if start:
            await op.next_turn()
        op.raise_if_stopped()
        some = folders[start : start + FOLDERS_PER_TURN]
        lookups = [transport.locate(op.core.resolve(folder)[0]) for folder in some]
        for number, lookup in enumerate(lookups, start):
            targets[await op.wait_for(lookup)][number] = True
    return targets


async def _move_set(
    op: Operation,
    transport: Transport,
    folder: Source,
    target: str,
    sources: SourceList,
    paths: PathList,
) -> None:
    """Move a set, and note in `sources.is_left` which of its files need no second stage."""
    mode = Mode.PATCH if op.verb == "write" else Mode.READ
    semaphore = await file_sets.acquire_permit(op, target)
    try:
        flags, end = await file_sets.transfer(op, transport, folder, target, paths, mode)
    finally:
        semaphore.release(op.core.clock())
    if flags:
        sizes: Integers = np.frombuffer(paths.sizes, np.int64)
        is_finished = np.frombuffer(flags, np.bool_)
        if mode is Mode.READ and end < op.nbytes:  # Later bytes may not have reached their rows.
            is_finished = is_finished & (sizes.cumsum() <= end)
        sources.is_left &= ~is_finished
        op.moved = int(sizes[is_finished].sum())


# The second stage


async def _move_each(
    op: ListOperation, group: OperationGroup, sources: SourceList, durable: bool
) -> None:
    for number, column in enumerate(map(int, np.flatnonzero(sources.is_left)), 1):
        await group.wait(leave=MAX_CHILDREN - 1)
        source, transport = sources.resolve(column)
        parts = sources.transfers_of(column)
        _start_child(op, group, source.text, parts, _move_source, transport, source, durable)
        if number % CHILDREN_PER_TURN == 0:
            await op.next_turn()


async def _move_source(op: Operation, transport: Transport, source: Source, durable: bool) -> None:
    mode = Mode.READ
    if op.verb == "write":
        mode = Mode.PATCH
        can_create = Capability.REPLACE in transport.capabilities and not transport.fixed_size
        if can_create and await _try_create(op, transport, source, durable):
            return
        op.moved = 0
    await io_ops.transfer_by_name(op, transport, source, mode, False, durable)


async def _try_create(op: Operation, transport: Transport, source: Source, durable: bool) -> bool:
    """Write a missing file so that it appears whole. Return False if it exists, now or by then."""
    io_ops.check_can_write(transport, Mode.REPLACE, durable)
    target = await op.wait_for(transport.locate(source))
    semaphore = await file_sets.acquire_permit(op, target)
    try:
        if await _exists(op, transport, target, source):
            return False
        # A transport may reserve room for the size that it is told, and holes must take none.
        end = max((part.end_offset() for part in op.transfers), default=0)
        size = end if end == op.nbytes else 0
        file = await op.wait_for(transport.open(target, source, Mode.REPLACE, size))
        try:
            await io_ops.transfer(op, transport, file, source, False, durable)
            return await _commit_if_missing(op, transport, target, source, file, durable)
        finally:
            await op.wait_for(file.close(), shield=True)
    finally:
        semaphore.release(op.core.clock())


async def _commit_if_missing(
    op: Operation, transport: Transport, target: str, source: Source, file: File, durable: bool
) -> bool:
    """Give a new file its name, unless that would discard what another request has written there.

    A transport may be unable to check and commit in one step, so a context's requests do that one
    at a time.
    """
    dispatcher: Dispatcher = op.core  # type: ignore[assignment]
    key = target, file.name_identity() or source.path
    while other := dispatcher.creating.get(key):
        op.raise_if_stopped()
        await op.watch(other)
    dispatcher.creating[key] = op
    try:
        if await _exists(op, transport, target, source):
            return False
        await io_ops.commit(op, file, durable, only_if_new=True)
    except FileExistsError:
        return False
    finally:
        del dispatcher.creating[key]
        op.wake_watchers()
    return True


async def _exists(op: Operation, transport: Transport, target: str, source: Source) -> bool:
    op.raise_if_stopped()
    try:
        await op.wait_for(transport.stat(target, source))
    except FileNotFoundError:
        op.raise_if_stopped()
        return False
    return True


# Both stages


def _start_child(
    op: ListOperation,
    group: OperationGroup,
    name: str,
    transfers: list[Transfer],
    function: Callable[..., object],
    *args: object,
) -> None:
    async def run_and_count(child: Operation) -> None:
        try:
            await function(child, *args)  # type: ignore[misc]
        finally:
            op.moved_by_children += child.moved

    if op.started_at is None:
        op.started_at = op.core.clock()
    group.start(op.verb, transfers, run_and_count, source=name)
