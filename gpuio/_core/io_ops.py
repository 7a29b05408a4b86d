"""The coroutines of reads, writes and metadata calls. `operation` says how a coroutine runs."""

import contextlib
import errno
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuio._base.errors import ShortReadError, UnavailableError
from gpuio._core import permuted_rows, syncs
from gpuio._core._records import SMALL_COST, QueueEntry, cost_of
from gpuio._core.dispatcher import Dispatcher
from gpuio._core.open_limit import OpenKind, OpenSemaphore, PermitWaiter
from gpuio._core.operation import PAUSE, Operation
from gpuio._core.operation_info import ANY_NAME
from gpuio._core.stalls import target_stalled_error
from gpuio._core.states import WaitingFor
from gpuio.device import AMD, LEGACY_STREAM, Fence
from gpuio.transports import (
    SOCKET,
    Capability,
    File,
    Mode,
    Route,
    RowTransfer,
    Soon,
    Source,
    Transfer,
    Transport,
)

T = TypeVar("T")

# An enum's members are slow to look up.
_READ, _REPLACE, _GPU = Mode.READ, Mode.REPLACE, Capability.GPU

_CAPABILITY_OF = {
    "list": Capability.LIST,
    "scandir": Capability.SCAN,
    "mkdir": Capability.FOLDERS,
    "rmdir": Capability.FOLDERS,
    "rename": Capability.RENAME,
    "remove": Capability.REMOVE,
    "map": Capability.MAP,
}


async def transfer_by_name(
    op: Operation,
    transport: Transport,
    source: Source,
    mode: Mode,
    partial: bool,
    durable: bool,
    only_if_new: bool = False,
) -> int:
    """Open a source, move the operation's bytes, and close it. Return the count of bytes."""
    if mode is not _READ:
        check_can_write(transport, mode, durable)
    fence = _make_fence(op, transport) if op.sync_points else None
    # `wait_for` takes a plain value too, but awaiting it would slow every small read.
    found = transport.locate(source)
    target: str = found if type(found) is str else await op.wait_for(found)
    op.target = target
    if fence:
        await _wait_for_fence(op, fence)
    cost = 0
    for part in op.transfers:
        cost += cost_of(part)
    semaphore = await acquire_permit(op, target, "small" if cost <= SMALL_COST else "large")
    try:
        op.raise_if_stopped()
        if only_if_new:  # `File.commit_new` is for a name that was free a moment ago.
            with contextlib.suppress(FileNotFoundError):
                await op.wait_for(transport.stat(target, source))
                raise OSError(errno.EEXIST, "File exists")
        size = 0 if mode is _READ else _size_to_write(op, transport, mode)
        opened = transport.open(target, source, mode, size)
        file: File = await op.wait_for(opened) if isinstance(opened, Future) else opened
        try:
            count = await transfer(op, transport, file, source, partial, durable)
            if mode is _REPLACE:
                await commit(op, file, durable, only_if_new)
            return count
        finally:
            closing: Any = file.close()
            if closing:
                await op.wait_for(closing, shield=True)
    finally:
        semaphore.release(op.core.clock())


async def transfer(
    op: Operation,
    transport: Transport,
    file: File,
    source: Source,
    partial: bool = False,
    durable: bool = False,
) -> int:
    """Move the operation's bytes to or from an open file. Return the count of bytes."""
    dispatcher: Dispatcher = op.core  # type: ignore[assignment]
    op.target = target = file.target.name
    if op.sync_points and (fence := _make_fence(op, transport)):
        await _wait_for_fence(op, fence)
    if target in dispatcher.stalled_targets:
        raise target_stalled_error(op)
    if op.stop_reason:
        raise op.stop_reason
    if durable and Capability.DURABLE not in transport.capabilities:
        raise Capability.DURABLE.refusal()

    if op.verb == "write":
        _announce_write(op, file)
    parts = op.transfers
    if len(parts) > 1:  # The furthest goes first, so that a write that is too long changes nothing.
        parts = sorted(parts, key=Transfer.end_offset, reverse=True)
    for part in parts:
        is_permuted = type(part) is RowTransfer and await _finish_table(op, part)
        if part.device >= 0:
            if _GPU not in transport.capabilities:
                raise _GPU.refusal()
        elif not is_permuted and part.device != SOCKET and (inline := file.try_transfer(part)):
            op.route, op.started_at = inline, op.submitted_at
            op.moved += part.nbytes
            if not part.write:
                dispatcher.stats.hits += 1
                dispatcher.stats.hit_bytes += part.nbytes
            continue
        chosen = file.prepare(part)
        route: Route = chosen if type(chosen) is Route else await op.wait_for(chosen)
        if op.stop_reason:
            raise op.stop_reason
        op.route = part.route = route
        if source.options and route.reason and not source.flag("fallback", True):
            raise UnavailableError(f"{source.text}: {route.reason}")

        if is_permuted:
            end = await _move_permuted(op, file, part)  # type: ignore[arg-type]
        else:
            # This loop is the buffer guarantee. A cancel or a deadline stops the slices, but
            # nothing leaves the loop until the transport has reported every slice in flight.
            scheduled = dispatcher.enqueue(op, file, part, partial)
            while scheduled.todo or scheduled.slices:
                await PAUSE
                if op.stop_reason or op.priority is not scheduled.priority:
                    _steer(scheduled)
            op.scheduled, op.route, end = None, part.route, scheduled.end
        if op.stop_reason:
            raise op.stop_reason
        if end < part.nbytes:
            if not partial:
                size = (await op.wait_for(file.stat())).size
                raise _short_read_error(op, part, end, size)
            return end
    if durable:
        op.raise_if_stopped()
        await syncs.sync(op, file)
    return op.nbytes


async def external_transfer(
    op: Operation, transport: Transport, file: File, start: Callable[[], Soon[T]]
) -> T:
    """Account for a transfer that `start` carries out by itself, on the file's own memory."""
    op.target = file.target.name
    if op.sync_points and (fence := _make_fence(op, transport)):
        await _wait_for_fence(op, fence)
    op.raise_if_stopped()
    op.started_at = op.core.clock()
    if op.verb == "write":
        _announce_write(op, file)
    result = await op.wait_for(start(), shield=True)
    op.moved = op.nbytes
    return result


async def metadata_op(
    op: Operation, transport: Transport, source: Source, call: Callable[[str], Soon[T]]
) -> T:
    """Make a transport's call that moves no data. `call` is given the name of the target."""
    if (needed := _CAPABILITY_OF.get(op.verb)) and needed not in transport.capabilities:
        raise needed.refusal()
    return await metadata_op_on(op, await op.wait_for(transport.locate(source)), call)


async def metadata_op_on(op: Operation, target: str, call: Callable[[str], Soon[T]]) -> T:
    """As `metadata_op`, for a source whose target is known."""
    op.target = target
    semaphore = await acquire_permit(op, target, "small")
    try:
        op.raise_if_stopped()
        op.started_at = op.core.clock()
        if op.verb in ("rename", "remove"):
            op.invalidates = ANY_NAME
        return await op.wait_for(call(target))
    finally:
        semaphore.release(op.core.clock())


async def commit(op: Operation, file: File, durable: bool, only_if_new: bool = False) -> None:
    """Give a replacement its name. With `only_if_new`, raise FileExistsError if that is taken."""
    op.raise_if_stopped()
    syncs.raise_if_failed(file)
    op.invalidates = ANY_NAME
    try:
        await op.wait_for(file.commit_new(durable) if only_if_new else file.commit(durable))
    except OSError as error:
        if error.errno != errno.ECANCELED or not op.stop_reason or error is op.stop_reason:
            raise
        for note in getattr(error, "__notes__", ()):
            op.stop_reason.add_note(note)
        raise op.stop_reason from None


async def follow_streams(op: Operation) -> None:
    """Wait for the application's GPU work, in an operation whose children move its bytes.

    This must be the coroutine's first wait, so that the streams are marked within the call.
    """
    sync_points, op.sync_points = op.sync_points, ()
    if sync_points and (fence := op.core.gpus.fence(sync_points)):
        await _wait_for_fence(op, fence)


async def acquire_permit(op: Operation, target: str, kind: OpenKind) -> OpenSemaphore:
    """Wait until the operation may open a file. The caller must release the semaphore."""
    dispatcher: Dispatcher = op.core  # type: ignore[assignment]
    if target in dispatcher.stalled_targets:
        raise target_stalled_error(op)
    while True:  # A promotion moves the operation to the semaphore of its new class.
        op.raise_if_stopped()
        priority = op.priority
        semaphore = dispatcher.open_limits[target, priority, kind]
        if semaphore.free:
            semaphore.free -= 1
            return semaphore
        waiter = PermitWaiter((op.deadline, op.id), op.submitted_at, op.wake)
        semaphore.push(waiter)
        while waiter.entry and not op.stop_reason and op.priority is priority:
            await PAUSE
        if not waiter.entry:
            return semaphore
        semaphore.remove(waiter)


def check_can_write(transport: Transport, mode: Mode, durable: bool) -> None:
    """Refuse a write that the transport could not finish, before it changes anything."""
    needed = Capability.REPLACE if mode is Mode.REPLACE else Capability.PATCH
    for capability in (needed, Capability.DURABLE) if durable else (needed,):
        if capability not in transport.capabilities:
            raise capability.refusal()


def cache_key(file: File) -> Hashable:
    """Return a key that is the same for a file by any name. Different files may share one."""
    return file.identity() or file.target.name


def _size_to_write(op: Operation, transport: Transport, mode: Mode) -> int:
    """Return the `size` for `Transport.open`."""
    if mode is Mode.PATCH and transport.fixed_size:
        return max((part.end_offset() for part in op.transfers), default=0)
    return op.nbytes if mode is Mode.REPLACE else 0


def _announce_write(op: Operation, file: File) -> None:
    """Tell the arrays on this file, so that they do not take the write for another process's."""
    op.invalidates = cache_key(file)
    if observer := op.core.cache_observer:
        observer.before_write(op)


def _make_fence(op: Operation, transport: Transport) -> Fence | None:
    """Mark the application's streams, or return None if they are idle.

    This must come before any wait, so that the streams are marked as they stand at the call.
    """
    points, op.sync_points = op.sync_points, ()
    if op.core.gpus.are_done(points):
        return None
    # gpuio's own kernel touches permuted rows, and it follows no stream.
    if transport.follows_default_stream() and list(map(type, op.transfers)) == [Transfer]:
        default_stream = (op.transfers[0].device, LEGACY_STREAM, False)
        points = [point for point in points if point != default_stream or point[0] >= AMD]
    return op.core.gpus.fence(points)


async def _wait_for_fence(op: Operation, fence: Fence) -> None:
    fence.on_passed = op.wake
    with op.waiting(WaitingFor.GPU):
        while fence.pending:
            op.raise_if_stopped()
            await PAUSE
    if fence.error:
        raise fence.error


async def _finish_table(op: Operation, part: RowTransfer) -> bool:
    """Finish a transfer's table, and return whether its rows are permuted."""
    if not part.has_table:
        await op.run_in_thread(part.finish_table)
    return part.permutations is not None


async def _move_permuted(op: Operation, file: File, part: RowTransfer) -> int:
    semaphore = await acquire_permit(op, file.target.name, permuted_rows.permit_kind(part))
    try:
        return await permuted_rows.PermutedMove(op, file, part, _steer).run()
    finally:
        semaphore.release(op.core.clock())


def _steer(scheduled: QueueEntry) -> None:
    """Stop a queued transfer if its operation must stop, or else promote it if that has been."""
    op, queue = scheduled.operation, scheduled.queue
    if op.stop_reason:
        queue.truncate(scheduled, 0)
        for slice_ in scheduled.slices:
            op.core.stop_slice(scheduled.file, slice_, abandon=True)
    elif op.priority is not scheduled.priority:
        queue.promote(scheduled, op.priority, op.core.clock())
    op.core.changed_queues[queue] = None


def _short_read_error(op: Operation, part: Transfer, count: int, size: int) -> ShortReadError:
    if size >= part.end_offset():  # The file has grown again since the read reached its end.
        return ShortReadError(f"{op.source} ended after {count} of the {part.nbytes} bytes to read")
    return ShortReadError(
        f"{op.source} is {size} bytes long, but the read goes on to byte {part.end_offset()}"
    )
