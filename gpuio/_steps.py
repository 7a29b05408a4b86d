"""What each kind of request does, step by step. `_operation` says how these coroutines run."""

from collections.abc import Callable
from typing import TypeVar

from gpuio import _express, _syncs
from gpuio._dispatcher import Move
from gpuio._errors import ShortReadError, UnavailableError
from gpuio._gate import Gate, Kind, Ticket
from gpuio._operation import NAMES, PAUSE, Operation, key_of
from gpuio._scheduler import SMALL_COST, cost_of
from gpuio.device._gpus import Fence
from gpuio.device._streams import LEGACY_STREAM
from gpuio.device._vendors import AMD
from gpuio.transports import SOCKET, Capability, File, Mode, Soon, Source, Transfer, Transport

T = TypeVar("T")

_NEEDED = {verb: Capability[verb.upper()] for verb in ("list", "rename", "remove", "map")}


async def transfer_by_name(
    op: Operation, transport: Transport, source: Source, mode: Mode, partial: bool, durable: bool
) -> int:
    if mode is not Mode.READ:
        require(transport, mode, durable)
    fence = _fence(op, transport) if op.markers else None
    op.target = target = await op.outcome(transport.locate(source))
    if fence:
        await _pass(op, fence)
    is_small = sum(map(cost_of, op.transfers)) <= SMALL_COST
    gate = await enter(op, target, "small" if is_small else "large")
    try:
        op.checkpoint()
        size = op.nbytes if mode is Mode.REPLACE else 0
        if mode is Mode.PATCH and transport.fixed_size:
            size = max((part.reach() for part in op.transfers), default=0)
        file = await op.outcome(transport.open(target, source, mode, size))
        try:
            count = await transfer(op, transport, file, source, partial, durable)
            if mode is Mode.REPLACE:
                await commit(op, file, durable)
            return count
        finally:
            await op.outcome(file.close(), needed=True)
    finally:
        gate.leave(op.dispatcher.clock())


async def transfer(
    op: Operation, transport: Transport, file: File, source: Source, partial: bool, durable: bool
) -> int:
    op.target = file.target.name
    if op.markers and (fence := _fence(op, transport)):
        await _pass(op, fence)
    if op.target in op.dispatcher.stalled:
        raise op.dispatcher.stalled_error(op)
    op.checkpoint()
    if durable and Capability.DURABLE not in transport.capabilities:
        raise Capability.DURABLE.refusal()

    if op.verb == "write":
        _announce_write(op, file)
    parts = op.transfers
    if len(parts) > 1:  # the furthest first, so that a write that is too long changes nothing
        parts = sorted(parts, key=Transfer.reach, reverse=True)
    for part in parts:
        if part.device >= 0:
            if Capability.GPU not in transport.capabilities:
                raise Capability.GPU.refusal()
        elif part.device != SOCKET and (quick := file.move_at_once(part)):
            op.route, op.started = quick, op.began
            op.moved += part.nbytes
            if not part.write:
                op.dispatcher.stats.hits += 1
                op.dispatcher.stats.hit_bytes += part.nbytes
            continue
        route = await op.outcome(file.prepare(part))
        op.checkpoint()
        op.route = part.route = route
        if source.options and route.reason and not source.flag("fallback", True):
            raise UnavailableError(f"{source.text}: {route.reason}")

        move = _enqueue(op, file, part, partial)
        while move.todo or move.grants:  # nothing leaves this loop while a slice is in flight
            await PAUSE
            if op.reason or op.priority is not move.priority:
                _steer(op, move)
        op.move, op.route = None, part.route
        op.checkpoint()
        if move.end < part.nbytes:
            if not partial:
                raise _short_read(op, part, move.end, (await op.outcome(file.stat())).size)
            return move.end
    if durable:
        op.checkpoint()
        await _syncs.sync(op, file)
    return op.nbytes


async def lend(op: Operation, transport: Transport, file: File, use: Callable[[], Soon[T]]) -> T:
    """A transfer that someone else carries out, on the object's own memory."""
    op.target = file.target.name
    if op.markers and (fence := _fence(op, transport)):
        await _pass(op, fence)
    op.checkpoint()
    op.started = op.dispatcher.clock()
    if op.verb == "write":
        _announce_write(op, file)
    outcome = await op.outcome(use(), needed=True)
    op.moved = op.nbytes
    return outcome


async def errand(
    op: Operation, transport: Transport, source: Source, ask: Callable[[str], Soon[T]]
) -> T:
    """Anything that moves no data."""
    if (needed := _NEEDED.get(op.verb)) and needed not in transport.capabilities:
        raise needed.refusal()
    return await errand_on(op, await op.outcome(transport.locate(source)), ask)


async def errand_on(op: Operation, target: str, ask: Callable[[str], Soon[T]]) -> T:
    op.target = target
    gate = await enter(op, target, "small")
    try:
        op.checkpoint()
        op.started = op.dispatcher.clock()
        if op.verb in ("rename", "remove"):
            op.changes = NAMES
        return await op.outcome(ask(target))
    finally:
        gate.leave(op.dispatcher.clock())


async def commit(op: Operation, file: File, durable: bool) -> None:
    op.checkpoint()
    _syncs.check(file)
    op.changes = NAMES
    await op.outcome(file.commit(durable))


async def follow_streams(op: Operation) -> None:
    """For an operation that has others move its bytes. It must come before any other wait."""
    markers, op.markers = op.markers, ()
    if markers and (fence := op.dispatcher.gpus.fence(markers)):
        await _pass(op, fence)


def require(transport: Transport, mode: Mode, durable: bool) -> None:
    """Refuse a write that the transport could not see through, before it changes anything."""
    needed = Capability.REPLACE if mode is Mode.REPLACE else Capability.PATCH
    for capability in (needed, Capability.DURABLE) if durable else (needed,):
        if capability not in transport.capabilities:
            raise capability.refusal()


def _announce_write(op: Operation, file: File) -> None:
    """Arrays on the file must tell this write from one that another process made before it."""
    op.changes = key_of(file)
    if listener := op.dispatcher.listener:
        listener.before_write(op)


def _fence(op: Operation, transport: Transport) -> Fence | None:
    """This must come before any wait, to mark the streams as they stand at the call."""
    markers, op.markers = op.markers, ()
    if transport.follows_default_stream() and len(op.transfers) == 1:
        default = (op.transfers[0].device, LEGACY_STREAM, False)
        markers = [marker for marker in markers if marker != default or marker[0] >= AMD]
    return op.dispatcher.gpus.fence(markers)


async def _pass(op: Operation, fence: Fence) -> None:
    fence.on_passed, op.fenced = op.wake, True
    while fence.pending:
        op.checkpoint()
        await PAUSE
    op.fenced = False
    if fence.error:
        raise fence.error


async def enter(op: Operation, target: str, kind: Kind) -> Gate:
    """Wait for a place at a gate. The caller must leave it."""
    dispatcher = op.dispatcher
    if target in dispatcher.stalled:
        raise dispatcher.stalled_error(op)
    while True:
        op.checkpoint()
        priority = op.priority
        gate = dispatcher.gate(target, priority, kind)
        if gate.free:
            gate.free -= 1
            return gate
        ticket = Ticket((op.deadline, op.id), op.began, op.wake)
        gate.push(ticket)
        while ticket.entry and not op.reason and op.priority is priority:
            await PAUSE
        if not ticket.entry:
            return gate
        gate.remove(ticket)


def _enqueue(op: Operation, file: File, part: Transfer, partial: bool) -> Move:
    dispatcher = op.dispatcher
    op.move = move = Move(part, op.priority, op.deadline, op.id, op.began)
    move.operation = op
    move.file = file
    move.queue = dispatcher.queues[file.target]
    move.partial = partial
    move.end = part.nbytes
    if move.queue.passing:
        _express.make_way(move.queue, move)
    now = dispatcher.clock()
    if grant := move.queue.add_and_take(move, now):
        dispatcher.start(grant, now)
    else:
        dispatcher.changed[move.queue] = None
    return move


def _steer(op: Operation, move: Move) -> None:
    """Pass an interruption or a promotion on to the queue."""
    if op.reason:
        move.queue.cut(move, 0)
        for grant in move.grants:
            op.dispatcher.stop(move.file, grant, abandon=True)
    else:
        move.queue.promote(move, op.priority, op.dispatcher.clock())
        _express.make_way(move.queue, move)
    op.dispatcher.changed[move.queue] = None


def _short_read(op: Operation, part: Transfer, count: int, size: int) -> ShortReadError:
    if size >= part.reach():  # by now it has grown again
        return ShortReadError(f"{op.source} ended after {count} of the {part.nbytes} bytes to read")
    return ShortReadError(
        f"{op.source} is {size} bytes long, but the read goes on to byte {part.reach()}"
    )
