"""The fast path, for a small read of bytes that are in memory already.

Such a read asks nothing of its target, and a coroutine and a place in the queue would double its
cost. So it has neither, as long as it would overtake nothing in the queue. Into host memory it is
done within the call. Into a GPU it is one slice, which is started within the call.

Only async contexts take this path, because they have one thread and so need no lock. Whenever a
function here returns None, the caller makes the same read by the slow path, in `io_ops`.
"""

import asyncio

from gpuio._core import io_ops
from gpuio._core.dispatcher import Dispatcher
from gpuio._core.fair_queue import BypassingSlice, FairQueue
from gpuio._core.open_limit import OpenSemaphore
from gpuio._core.operation import Operation, report_later
from gpuio._core.request import AsyncRequest
from gpuio.transports import INLINE_BYTES, File, Source, Transport


class FastRead(BypassingSlice):
    """A read into a GPU that has bypassed the queue. It stands in for its operation's coroutine."""

    __slots__ = ("dispatcher", "operation", "partial", "queue", "semaphore", "source", "transport")

    dispatcher: Dispatcher
    operation: Operation
    transport: Transport
    source: Source
    partial: bool
    queue: FairQueue
    semaphore: OpenSemaphore | None
    """If the file was opened for this read alone, the read holds a permit of this semaphore."""

    def send(self, _: None, /) -> None:
        """Stop the slice. The operation was woken, so it has been either stopped or promoted."""
        abandon = self.operation.stop_reason is not None
        self.dispatcher.stop_slice(self.file, self, abandon)

    def finish(self, moved: int, error: Exception | None) -> None:
        """Take the transport's report."""
        op = self.operation
        if op.started_at is None:  # A transport reports within the call only if all went well.
            op.started_at, op.moved = op.submitted_at, moved
            return
        dispatcher = self.dispatcher
        self.queue.bypassing.pop(self, None)
        if not (failure := op.stop_reason or error):
            if moved < self.end:  # It was preempted, or the file has changed meanwhile.
                op.coroutine = self._take_slow_path()
                op.wake()
                return
            dispatcher.stats.hits += 1
            dispatcher.stats.hit_bytes += moved
        if self.semaphore is not None:
            self._close(self.semaphore)
        op.moved, op.route = moved, self.transfer.route
        dispatcher.end(op, moved, failure)

    async def _take_slow_path(self) -> int:
        """Read again from the file that is open, since its name may be another file's by now."""
        try:
            return await io_ops.transfer(
                self.operation, self.transport, self.file, self.source, self.partial
            )
        finally:
            if self.semaphore is not None:
                self._close(self.semaphore)

    def _close(self, semaphore: OpenSemaphore) -> None:
        _close(self.dispatcher, self.file)
        semaphore.release(self.dispatcher.clock())


def is_eligible(dispatcher: Dispatcher, op: Operation) -> bool:
    """Whether a read of one buffer may try the fast path."""
    if dispatcher.is_blocking or dispatcher.is_closing or dispatcher.stalled_targets:
        return False
    loop = dispatcher.reactor.loop
    if loop is None or loop is not asyncio._get_running_loop():
        return False
    return 0 < op.nbytes <= INLINE_BYTES and op.deadline > op.submitted_at


def read_by_name(
    dispatcher: Dispatcher, op: Operation, transport: Transport, source: Source, partial: bool
) -> AsyncRequest[int] | None:
    """As `read`, if the source can be opened without blocking."""
    if not (file := transport.try_open(source)):
        return None
    semaphore, request = dispatcher.open_limits[file.target.name, op.priority, "small"], None
    try:
        if semaphore.free:
            request = read(dispatcher, op, transport, file, source, partial, semaphore)
    finally:
        if request and op.coroutine:  # The slice is in flight, and will close the file.
            semaphore.free -= 1
        else:
            _close(dispatcher, file)
    return request


def read(
    dispatcher: Dispatcher,
    op: Operation,
    transport: Transport,
    file: File,
    source: Source,
    partial: bool = False,
    semaphore: OpenSemaphore | None = None,
) -> AsyncRequest[int] | None:
    """Do or start a read that `is_eligible`, and return its request."""
    transfer = op.transfers[0]
    try:
        for gpu in file.backing_gpus():
            op.follow_gpu(gpu)
        if op.sync_points and not dispatcher.gpus.are_done(op.sync_points):
            return None
        if transfer.device < 0:
            if not (route := file.try_transfer(transfer)):
                return None
            op.started_at, op.moved = op.submitted_at, op.nbytes
        else:
            queue, rank = dispatcher.queues[file.target], (op.priority, op.deadline)
            slice_ = FastRead()
            slice_.transfer = transfer
            slice_.start = 0
            slice_.end = transfer.nbytes
            slice_.urgent = True
            slice_.operation = op
            if not (queue.may_bypass(rank) and file.try_start(slice_)):
                return None
            route = transfer.route
    except Exception:  # The slow path will meet the same error, and make it the request's failure.
        return None

    request: AsyncRequest[int] = AsyncRequest(loop=dispatcher.reactor.loop)
    request._operation = op
    op.request = request
    op.sync_points = ()
    op.route = route
    op.target = target = file.target.name
    if op.started_at is None:  # The slice is in flight, so `finish` will need these.
        slice_.dispatcher = dispatcher
        slice_.transport = transport
        slice_.source = source
        slice_.partial = partial
        slice_.file = file
        slice_.queue = queue
        slice_.semaphore = semaphore
        op.started_at, op.coroutine = op.submitted_at, slice_
        queue.bypassing[slice_] = rank
        dispatcher.register(op)
        if op.timer:
            dispatcher.arm_timer()
    else:
        op.result, transfer.keep = op.moved, None
        dispatcher.stats.hits += 1
        dispatcher.stats.hit_bytes += op.nbytes
        dispatcher.complete_inline(op, target)
    return request


def _close(dispatcher: Dispatcher, file: File) -> None:
    """Close a file that was only read. A failure to do so is no failure of the request."""
    try:
        file.close()
    except Exception as error:
        report_later(dispatcher, "A transport's close", error)
