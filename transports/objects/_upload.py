"""One object on its way to a store: its parts are filled, sent, and then committed or aborted.

A part is sent as soon as it is full, and its bytes cannot be written again. The exception is the
first part of an object whose size is not known. That stays until the commit, so that a header can
be written last, and so that a small object takes one request.

Everything here runs on the client's thread, unless it says otherwise.
"""

import asyncio
import collections
import contextlib
import errno
import functools
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuio._base.priority import Priority
from gpuio._runtime.callbacks import log
from gpuio.device import Staging
from gpuio.transports import Errands, Source
from gpuio.transports.objects._client import HttpClient
from gpuio.transports.objects._messages import HttpRequest
from gpuio.transports.objects._part_layout import PartLayout
from gpuio.transports.objects._parts import Part, PartBudget, PartCopier
from gpuio.transports.objects._store import ObjectStore
from gpuio.transports.objects._upload_call import UploadCall, stopped_error
from gpuio.transports.objects._upload_protocols import UploadProtocol

T = TypeVar("T")

SENDING_BYTES = 512 << 20
"""So much is sent at once to one target, in one class. It is a part for each of 64 connections."""
MIN_SENDING_PARTS, MAX_SENDING_BYTES = 16, 4 << 30
"""Larger parts raise that limit, since a store limits the speed of each connection."""
UNFILLED_BYTES, MIN_UNFILLED_PARTS = 1 << 30, 4
"""An upload keeps so many parts that are not full. Writes in order span up to half of that."""
QUICK_BYTES = 32 << 10
"""The checksum of so few bytes is not worth a thread."""
ANSWER_GRACE_S = 0.5
"""A request that is stopped when all of it has been sent waits this long for its answer."""
CLEANUP_S = 1.0
"""The most that a stop or a close waits for an abort, and again to learn a commit's outcome."""
OUTCOME_S = 5.0
"""A commit that has failed without being stopped waits this long for each."""
JOINED_BYTES_PER_S, MAX_JOINING_S = 100e6, 600.0
"""S3 and Google may take several minutes to join the parts. They get time for this rate."""

UNKNOWN_OUTCOME = (
    "The store did not confirm the upload, but may have carried it out. "
    "The object is either the old one or the whole new one."
)


class UploadResources:
    """What a store's uploads share."""

    def __init__(self, threads: int) -> None:
        self.checksum_threads = Errands(threads)
        self.budgets = collections.defaultdict[tuple[str, Priority], PartBudget](PartBudget)
        """Each target and class has its own, so that none waits for another."""
        self._threads = threads
        self._copier: PartCopier | None = None

    @property
    def copier(self) -> PartCopier:
        self._copier = self._copier or PartCopier(self._threads)
        return self._copier

    def close(self) -> None:
        """Call this from any thread, once the client has been closed."""
        self.checksum_threads.close()
        if self._copier:
            self._copier.close()


class Upload:
    """Its first failure ends it: every later write fails too, and so does the commit."""

    def __init__(
        self,
        client: HttpClient,
        store: ObjectStore,
        protocol: UploadProtocol,
        resources: UploadResources,
        target: str,
        source: Source,
        size: int,
    ) -> None:
        """Call this under the context's lock. `size` is as for `Transport.open`."""
        self.layout = PartLayout(protocol.limits, size)
        self.token = protocol.token
        self.size = size
        """The object's size, if it were committed now."""
        self.failure: Exception | None = None
        self.is_committed = self.is_unpinned = False
        self.writing = asyncio.Lock()
        """A slice holds this while it calls `write`, so that writes in order leave no gaps."""
        self._client, self._store, self._protocol = client, store, protocol
        self._resources, self._target, self._source = resources, target, source
        caller = client.host.caller
        self._priority = caller.priority
        self._deadline = caller.deadline if size else math.inf  # A handle outlives its open.
        self._unsent: dict[int, Part] = {}
        self._unfilled = 0
        self._sent: dict[int, str] = {}
        """For each part that is being sent or has been, what names it. That is "" until then."""
        self._sending: dict[asyncio.Task[None], UploadCall] = {}
        self._creating: asyncio.Task[None] | None = None
        self._creation, self._last_request = self._new_call(), self._new_call()
        self._is_aborting = self._cannot_complete = False
        self._has_stray_part = False
        """Whether a part that has got no answer may yet arrive."""

    # Writing

    def sending_limit(self, part_bytes: int) -> int:
        """Return how many bytes may be on their way, in parts of this size."""
        return max(SENDING_BYTES, min(MIN_SENDING_PARTS * part_bytes, MAX_SENDING_BYTES))

    async def write(
        self,
        index: int,
        table: NDArray[np.int64],
        staging: Staging | None,
        is_small: bool,
        priority: Priority,
    ) -> tuple[Part, asyncio.Future[None]]:
        """Wait for memory, and begin to copy a sorted `Transfer.table` into the part of this index.

        Its offsets count from the part's start. Return the part, and a future that ends with the
        copy. If this raises, nothing has been begun.
        """
        (start, end), nbytes = self.layout.extent(index), int(table[2, -1])
        budget = self._resources.budgets[self._target, priority]
        self.raise_if_failed()
        await budget.acquire(nbytes, self.sending_limit(end - start), is_small)
        copied = asyncio.get_running_loop().create_future()

        def on_copied(error: OSError | None, is_unpinned: bool) -> None:
            part.copies -= 1
            self.is_unpinned |= is_unpinned
            if error:
                self._fail(error)
            elif part.is_full and not part.copies and not self.failure:
                self._start_sending(part, part.nbytes, priority)
            budget.release(nbytes)
            copied.set_result(None)

        try:
            self.raise_if_failed()
            part = self._part_to_write(index, table)
            part.copies += 1
            self._resources.copier.start(part, table, staging, is_small, priority, on_copied)
        except Exception as error:
            self._fail(error)
            budget.release(nbytes)
            raise
        return part, copied

    def raise_if_failed(self) -> None:
        """Any thread may call this. Each request gets an error of its own to add its source to."""
        if isinstance(failure := self.failure, OSError):
            error = OSError(failure.errno, failure.strerror)
            error.__notes__ = list(getattr(failure, "__notes__", ()))
            raise error
        if failure:
            raise failure

    def _part_to_write(self, index: int, table: NDArray[np.int64]) -> Part:
        """Return the part, having noted which of its bytes the table will write."""
        start, end = self.layout.extent(index)
        part = self._unsent.get(index)
        if index in self._sent or (part and part.is_full):
            raise OSError(
                errno.ENOTSUP,
                f"Byte {start + table[0, 0]} has been written and uploaded, and a store cannot "
                f"change it. Only the first {self.layout.extent(0)[1]} bytes can be overwritten",
            )
        is_kept = index == 0 and (not self.layout.size or self.layout.size == end)
        if not part:
            part = self._unsent[index] = Part(index, start, end)
            self._unfilled += not is_kept
        ends = (
            table[0] + np.diff(table[2], prepend=0) if table.shape[1] > 1 else table[0] + table[2]
        )
        self.size = max(self.size, start + int(ends[-1]))
        if not is_kept:
            part.mark_written(table[0], ends)
            self._unfilled -= part.is_full
        if self._unfilled > max(UNFILLED_BYTES // part.nbytes, MIN_UNFILLED_PARTS):
            raise OSError(
                errno.ENOTSUP,
                f"The writes are too scattered for a store, which takes only whole parts: "
                f"{self._unfilled} parts of {part.nbytes} bytes are partly written, and would have "
                "to stay in memory. Write the object more nearly in order, and fill its gaps",
            )
        return part

    def _fail(self, error: Exception) -> None:
        if not self.failure:
            if isinstance(error, OSError):  # Its frames would keep parts alive.
                error.__traceback__ = error.__context__ = None
            self.failure, self._unsent = error, {}
            self._creation.may_retry = False
            for task, call in self._sending.items():
                task.get_loop().call_later(self._delay_before_stop(call), task.cancel)

    # Sending parts

    def _start_sending(self, part: Part, nbytes: int, priority: Priority) -> None:
        self._unsent.pop(part.index, None)
        self._sent[part.index] = ""
        # A task of its own creates the upload, and is never cancelled. Otherwise the store's answer
        # could be missed, and with it the ID that an abort needs.
        self._creating = self._creating or self._client.spawn(self._create())
        call, budget = self._new_call(priority), self._resources.budgets[self._target, priority]
        call.is_part, part.sent_bytes = True, call.sent_bytes
        part.sending = task = self._client.spawn(
            self._send(call, part.index, part.take_data(nbytes))
        )
        budget.take(nbytes)
        self._sending[task] = call
        task.add_done_callback(self._sending.pop)
        task.add_done_callback(lambda _: budget.release(nbytes))

    async def _create(self) -> None:
        try:
            await self._protocol.create(self._creation, await self._base(self._creation))
        except Exception as error:
            self._fail(error)

    async def _send(self, call: UploadCall, index: int, data: memoryview) -> None:
        assert self._creating
        try:
            checksum = await self._checksum(call, await self._base(call), data)
            await asyncio.wait([self._creating])
            self.raise_if_failed()
            base = await self._base(call)  # The creation may have found the bucket's region.
            self._sent[index] = await self._protocol.send_part(call, base, index, data, checksum)
            self._report_progress()
        except asyncio.CancelledError:  # The task would keep this error, and its frames the part.
            self._fail(stopped_error())
        except Exception as error:
            self._fail(error)
        self._has_stray_part |= call.lost_an_answer

    async def _checksum(
        self, call: UploadCall, base: HttpRequest, data: memoryview
    ) -> Mapping[str, str]:
        if data.nbytes <= QUICK_BYTES:
            return self._protocol.checksum(base, data)
        threads = self._resources.checksum_threads
        return await asyncio.wrap_future(threads.run_for(call, self._protocol.checksum, base, data))

    # Committing

    async def commit(self, priority: Priority, must_be_new: bool) -> None:
        """Replace the object. To stop this, cancel its task after `delay_before_stop`.

        With `must_be_new`, raise FileExistsError if the store finds that the name is taken.
        """
        self.raise_if_failed()
        call = self._last_request
        call.priority, self._protocol.must_be_new = priority, must_be_new
        if self.layout.count(self.size) > 1:
            await self._send_the_rest(priority)
            base, parts = await self._base(call), [self._sent[n] for n in range(len(self._sent))]
            request = await call.blocking(self._protocol.completion, base, parts)
            call.allow_silence(min(self.size / JOINED_BYTES_PER_S, MAX_JOINING_S))
            await self._finish(request)
            return
        data = (self._unsent.pop(0, None) or Part(0, 0, 0)).take_data(self.size)
        budget = self._resources.budgets[self._target, priority]
        budget.take(data.nbytes)
        try:
            base = await self._base(call)
            request = self._protocol.whole_request(base, await self._checksum(call, base, data))
            await self._finish(request.replace(body=data))
        finally:
            budget.release(data.nbytes)

    def delay_before_stop(self) -> float:
        """Let the commit begin no further attempt, and return how long to wait for its answer."""
        return self._delay_before_stop(self._last_request)

    async def _send_the_rest(self, priority: Priority) -> None:
        """Send the parts that are not full. What has not been written is a hole, of zeros."""
        budget = self._resources.budgets[self._target, priority]
        for index in range(self.layout.count(self.size)):
            if index not in self._sent:
                start, end = self.layout.extent(index)
                await budget.acquire(0, self.sending_limit(end - start), is_small=False)
                self.raise_if_failed()
                part = self._unsent.get(index) or Part(index, start, end)
                self._start_sending(part, min(end, self.size) - start, priority)
        if self._sending:
            await asyncio.wait(self._sending)
        self.raise_if_failed()

    async def _finish(self, request: HttpRequest) -> None:
        """Send the request that replaces the object. If that seems to fail, find out if it has."""
        call = self._last_request
        try:
            self._protocol.check_success(await call.send(request))
        except (OSError, asyncio.CancelledError) as raised:
            error = raised if isinstance(raised, OSError) else stopped_error()
            # These two errors may answer libcurl's own repeat of a request that has succeeded.
            if not call.may_have_acted and error.errno not in (errno.ESTALE, errno.EEXIST):
                raise error from None
            has_name = await self._learn_outcome()
            if not has_name:
                if has_name is None or (call.lost_an_answer and not self._cannot_complete):
                    error.add_note(UNKNOWN_OUTCOME)
                raise error from None
        self.is_committed = True

    async def _learn_outcome(self) -> bool | None:
        """Return whether the object is this upload's, or None if the store does not say."""
        seconds = self._at_most(OUTCOME_S if self._last_request.may_retry else CLEANUP_S)

        async def ask() -> bool | None:
            await self._abort_within(seconds)  # After this, the answer cannot change any more.
            call = self._new_call()
            with contextlib.suppress(OSError):  # TimeoutError is one.
                async with asyncio.timeout(seconds):
                    return await self._protocol.has_name(call, await self._base(call))
            return None

        return await _uninterrupted(ask)

    # Aborting

    async def close(self) -> None:
        """Abort the upload. If the store is slow to answer, that goes on in the background."""
        self._fail(stopped_error())
        await self._abort_within(self._at_most(CLEANUP_S))

    async def _abort_within(self, seconds: float) -> None:
        if self._creating and not self._is_aborting:
            self._is_aborting = True
            await asyncio.wait([self._client.spawn(self._abort())], timeout=seconds)

    async def _abort(self) -> None:
        """Abort once no part is on its way, because S3 may keep one that arrives afterwards."""
        assert self._creating
        call = self._new_call()
        call.deadline = math.inf
        try:
            await asyncio.wait([self._creating, *self._sending])
            base = await self._base(call)
            self._cannot_complete = await self._protocol.abort(call, base)
        except (Exception, asyncio.CancelledError) as error:
            if not self.is_committed:
                name, why = self._source.text, str(error) or "the context was closed"
                log.warning("%s: an upload was not aborted, and its parts remain: %s", name, why)
        else:
            if self._cannot_complete and self._has_stray_part:
                self._client.spawn(self._abort_again(call, base))

    async def _abort_again(self, call: UploadCall, base: HttpRequest) -> None:
        await asyncio.sleep(self._at_most(CLEANUP_S))
        with contextlib.suppress(OSError):
            await self._protocol.abort(call, base)

    # Helpers

    def _new_call(self, priority: Priority | None = None) -> UploadCall:
        priority = self._priority if priority is None else priority
        # The call must not refer to the upload, or a cycle would keep both.
        progress = functools.partial(_report_progress, self._client, self._target)
        call = UploadCall(self._client, self._protocol, self._source, priority, progress)
        call.deadline = self._deadline
        return call

    async def _base(self, call: UploadCall) -> HttpRequest:
        return await self._store.read_request(call)

    def _report_progress(self) -> None:
        _report_progress(self._client, self._target)

    def _delay_before_stop(self, call: UploadCall) -> float:
        call.may_retry = False
        return self._at_most(ANSWER_GRACE_S) if call.is_awaiting_answer else 0

    def _at_most(self, seconds: float) -> float:
        """A request that was stopped must end before the context takes its target for stalled."""
        return min(seconds, self._client.host.options.stall_timeout / 5)


def _report_progress(client: HttpClient, target: str) -> None:
    client.host.post(functools.partial(client.host.note_progress, target))


async def _uninterrupted(work: Callable[[], Awaitable[T]]) -> T:
    """Do some work that takes a limited time, even if this task is cancelled meanwhile."""
    task = asyncio.ensure_future(work())
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()
