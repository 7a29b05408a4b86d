"""What each kind of request does, step by step. `_operation` says how these coroutines run."""

from collections.abc import Callable, Collection
from typing import TypeVar

from gpuio._dispatcher import Move
from gpuio._errors import ShortReadError, StalledError, UnavailableError
from gpuio._gate import Gate, Ticket
from gpuio._operation import Operation, pause
from gpuio._scheduler import SMALL_COST, cost_of
from gpuio.transports import File, Mode, Route, Soon, Source, Transfer, Transport

T = TypeVar("T")

WATCHES_PER_STALL_TIMEOUT = 4


async def transfer_by_name(
    op: Operation, transport: Transport, source: Source, mode: Mode, partial: bool, durable: bool
) -> int:
    op.target = transport.locate(source)
    if op.markers:
        await follow_streams(op)
    gate = await _enter(op, op.target, small=sum(map(cost_of, op.transfers)) <= SMALL_COST)
    try:
        op.checkpoint()
        file = await op.outcome(transport.open(source, mode, op.nbytes))
        try:
            count = await transfer(op, file, source, partial, durable)
            if mode is Mode.REPLACE:
                op.checkpoint()
                await op.outcome(file.commit(durable))
            return count
        finally:
            await op.outcome(file.close(), needed=True)
    finally:
        gate.leave(op.dispatcher.clock())


async def transfer(op: Operation, file: File, source: Source, partial: bool, durable: bool) -> int:
    op.target, op.on_target = file.target.name, True
    if op.markers:
        await follow_streams(op)
    if op.target in op.dispatcher.stalled:
        raise op.dispatcher.stalled_error(op)
    op.checkpoint()

    count = 0
    for part in op.transfers:
        if quick := file.move_at_once(part):
            op.route = quick
            op.moved += part.nbytes
            count += part.nbytes
            continue
        route = file.prepare(part)
        if type(route) is not Route:
            route = await op.outcome(route)
            op.checkpoint()
        op.route = part.route = route
        if source.options and route.reason and not source.flag("fallback", True):
            raise UnavailableError(f"{source.text}: {route.reason}")
        reached = await _move(op, file, part, partial)
        if reached < part.nbytes and not partial:
            raise _short_read(op, part, (await op.outcome(file.stat())).size)
        count += reached
    if durable:
        op.checkpoint()
        await op.outcome(file.sync())
    return count


async def errand(
    op: Operation, transport: Transport, source: Source, ask: Callable[[], Soon[T]]
) -> T:
    """Anything that moves no data."""
    op.target = transport.locate(source)
    gate = await _enter(op, op.target, small=True)
    try:
        op.checkpoint()
        op.started = True
        return await op.outcome(ask())
    finally:
        gate.leave(op.dispatcher.clock())


async def follow_streams(op: Operation) -> None:
    """Wait for the GPU work that the buffer may be part of. This must be the first wait of all,
    since it marks the streams as they stand at the call, on the caller's thread."""
    fence = op.dispatcher.gpus.fence(op.markers)
    op.markers = ()
    if fence:
        fence.on_passed = op.wake
        while fence.pending:
            op.checkpoint()
            await pause()
        if fence.error:
            raise fence.error


async def outlast(op: Operation, others: Collection[Operation]) -> None:
    """Wait until the others are concluded.

    They are cancelled if this operation is interrupted, and stopped if their target does nothing
    for `stall_timeout`.
    """
    dispatcher = op.dispatcher
    timeout_s = dispatcher.options.stall_timeout
    remaining = list(others)
    last_change: dict[str | None, tuple[int, float]] = {}
    alarm = 0

    def watch() -> None:
        nonlocal alarm
        now, activity = dispatcher.clock(), dispatcher.stats.activity(dispatcher.live)
        for other in remaining:
            if (
                other.target not in last_change
                or last_change[other.target][0] != activity[other.target]
            ):
                last_change[other.target] = activity[other.target], now
            elif other.target and now - last_change[other.target][1] >= timeout_s:
                error = StalledError(f"{other.source}: no progress for {timeout_s:g} s")
                dispatcher.interrupt(other, error)
        alarm = dispatcher.alarms.set(now + timeout_s / WATCHES_PER_STALL_TIMEOUT, watch)

    if remaining:
        watch()
    passed_on = False
    while remaining:
        if op.reason and not passed_on:
            passed_on = True
            for other in remaining:
                dispatcher.withdraw(other)
        if remaining[-1].concluded:
            remaining.pop()
        else:
            await pause_for(op, remaining[-1])
    dispatcher.alarms.cancel(alarm)


async def pause_for(op: Operation, other: Operation) -> None:
    if op not in other.watchers:
        other.watchers += (op,)
    await pause()


async def _enter(op: Operation, target: str, small: bool) -> Gate:
    dispatcher = op.dispatcher
    if target in dispatcher.stalled:
        raise dispatcher.stalled_error(op)
    while True:
        op.checkpoint()
        priority = op.priority
        gate = dispatcher.gate(target, priority, small)
        if gate.free:
            gate.free -= 1
            return gate
        ticket = Ticket((op.deadline, op.id), op.began, op.wake)
        gate.push(ticket)
        while ticket.entry and not op.reason and op.priority is priority:
            await pause()
        if not ticket.entry:
            return gate
        gate.remove(ticket)


async def _move(op: Operation, file: File, part: Transfer, partial: bool) -> int:
    """Returns, or raises, only when no slice is in flight."""
    dispatcher = op.dispatcher
    queue = dispatcher.queue(file.target)
    op.move = move = Move(part, op.priority, op.deadline, op.id, op.began)
    move.operation, move.file, move.queue = op, file, queue
    move.partial, move.end = partial, part.nbytes
    queue.add(move, dispatcher.clock())
    dispatcher.changed.add(queue)

    stopped = False
    while move.todo or move.grants:
        await pause()
        if op.reason and not stopped:
            stopped = True
            queue.cut(move, 0)
            for grant in move.grants:
                file.stop(grant)
            dispatcher.changed.add(queue)
        elif op.priority is not move.priority:
            queue.promote(move, op.priority, dispatcher.clock())
            dispatcher.changed.add(queue)
    op.move, op.route = None, part.route
    op.checkpoint()
    return move.end


def _short_read(op: Operation, part: Transfer, size: int) -> ShortReadError:
    return ShortReadError(
        f"{op.source} is {size} bytes long, but the read goes on to byte {part.reach()}"
    )
