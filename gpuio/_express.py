"""The short way for a small read of bytes that are in memory already.

Such a read asks nothing of its target, and its steps would cost as much again as the read. So if
the queue lets it pass, it has neither a job nor a coroutine. This serves async contexts, which have
one thread and need no lock.
"""

import asyncio
from collections.abc import Awaitable, Callable

from gpuio._gate import Gate
from gpuio._operation import Operation
from gpuio._request import AsyncRequest, Request
from gpuio._scheduler import Job, Queue
from gpuio.transports import AT_ONCE_BYTES, File, Slice, Source, Transport

LongWay = Callable[[Operation, File], Awaitable[int]]
"""The steps of the same read from that open file, by the queue."""


class Express(Slice):
    """A whole transfer that was started without a grant. It stands in for its operation's steps."""

    __slots__ = ("file", "gate", "long_way", "operation", "queue")

    operation: Operation
    long_way: LongWay
    file: File
    queue: Queue
    gate: Gate | None
    """If the file was opened for this read alone, it holds a place there."""

    def send(self, _: None, /) -> None:
        """The operation was woken, so it has been either interrupted or promoted."""
        op = self.operation
        op.dispatcher.stop(self.file, self, abandon=op.reason is not None)

    def finish(self, moved: int, error: Exception | None) -> None:
        op = self.operation
        if op.started is None:  # within the call, which it can be only if all went well
            op.started, op.moved = op.began, moved
            return
        self.queue.passing.pop(self, None)
        if not (failure := op.reason or error):
            if moved < self.end:  # it was stopped for another, or the file has changed meanwhile
                op.steps = self._go_the_long_way()
                op.wake()
                return
            stats = op.dispatcher.stats
            stats.hits += 1
            stats.hit_bytes += moved
        if self.gate is not None:
            self._close(self.gate)
        op.moved, op.route = moved, self.transfer.route
        op.dispatcher.end(op, moved, failure)

    async def _go_the_long_way(self) -> int:
        """With the file that it has, whose name may be another's by now."""
        try:
            return await self.long_way(self.operation, self.file)
        finally:
            if self.gate is not None:
                self._close(self.gate)

    def _close(self, gate: Gate) -> None:
        _close(self.operation, self.file)
        gate.leave(self.operation.dispatcher.clock())


def _close(op: Operation, file: File) -> None:
    """The file was only read, so a failure to close it is no failure of the request."""
    try:
        file.close()
    except Exception as error:
        op.dispatcher.report_later("A transport's close", error)


def make_way(queue: Queue, job: Job) -> None:
    for piece in queue.overtaken_by(job):
        assert isinstance(piece, Express)
        piece.operation.dispatcher.stop(piece.file, piece)


def suits(op: Operation) -> bool:
    dispatcher = op.dispatcher
    if dispatcher.thread or dispatcher.closing or dispatcher.stalled:
        return False
    loop = dispatcher.reactor.loop
    if loop is None or loop is not asyncio._get_running_loop():
        return False
    return 0 < op.nbytes <= AT_ONCE_BYTES and op.deadline > op.began


def read_by_name(
    op: Operation, transport: Transport, source: Source, long_way: LongWay
) -> Request[int] | None:
    if not (file := transport.at_hand(source)):
        return None
    gate, request = op.dispatcher.gate(file.target.name, op.priority, "small"), None
    try:
        if gate.free:
            request = read(op, file, long_way, gate)
    finally:
        if request and not op.concluded:
            gate.free -= 1
        else:
            _close(op, file)
    return request


def read(
    op: Operation, file: File, long_way: LongWay, gate: Gate | None = None
) -> Request[int] | None:
    """The request, if a read of one piece that `suits` could go this way."""
    dispatcher, transfer = op.dispatcher, op.transfers[0]
    try:
        for gpu in file.gpus_behind():
            op.follow(gpu)
        if op.markers and not dispatcher.gpus.are_done(op.markers):
            return None
        if transfer.device < 0:
            if not (route := file.move_at_once(transfer)):
                return None
            op.started, op.moved = op.began, op.nbytes
        else:
            piece = Express()
            piece.transfer = transfer
            piece.start = 0
            piece.end = transfer.nbytes
            piece.urgent = True
            piece.operation = op
            piece.long_way = long_way
            piece.file = file
            piece.queue = queue = dispatcher.queues[file.target]
            piece.gate = gate
            if not (
                queue.lets_pass(rank := (op.priority, op.deadline)) and file.start_at_once(piece)
            ):
                return None
            route = transfer.route
    except Exception:  # the long way will meet it too, and make it the request's failure
        return None

    request: AsyncRequest[int] = AsyncRequest(loop=dispatcher.reactor.loop)
    request._operation = op
    op.request = request
    op.markers = ()
    op.route = route
    op.target = file.target.name
    if op.started is None:
        op.started, op.steps = op.began, piece
        queue.passing[piece] = rank
        dispatcher.enlist(op)
        if op.alarm:
            dispatcher.keep_timer()
    else:
        op.result, transfer.keep = op.moved, None
        dispatcher.stats.hits += 1
        dispatcher.stats.hit_bytes += op.nbytes
        dispatcher.conclude_at_once(op)
    return request
