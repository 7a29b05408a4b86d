"""The `File` that reads one version of an object.

A handle, or a large read by name, first *probes* the object for its version. A smaller read by name
saves that round trip, and takes the version from the first response to its own ranges. Either way
the engine compares every response with the version before it uses a byte.

Each slice is a coroutine on the client's thread. It gives the engine a job, and after a failure it
gives it another, for just the bytes that are missing.
"""

import asyncio
import ctypes
import errno
import hashlib
import math
import time
from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from gpuio._base.priority import Priority
from gpuio.transports import File, Route, Slice, Soon, Source, Stat, Target, Transfer
from gpuio.transports.objects import _errors, _http
from gpuio.transports.objects._attempts import SIGNATURE_REUSE_S, Attempts
from gpuio.transports.objects._call import StoreCall, start_call
from gpuio.transports.objects._client import HttpClient
from gpuio.transports.objects._lanes import JobReport, OriginLane, Traffic
from gpuio.transports.objects._messages import HttpRequest, HttpResponse, parse_response
from gpuio.transports.objects._store import ObjectStore
from gpuio.transports.objects._tuner import MAX_RANGE_BYTES, MIN_RANGE_BYTES
from gpuio.transports.objects._versions import ObjectVersion, inflated_from

SLICE_BYTES, MAX_SLICE_BYTES = 64 << 20, 256 << 20
SLICES_AT_ONCE = 16
"""A long transfer has longer slices, since starting a window of short ones holds up the loop."""
SMALL_WINDOW_BYTES, BULK_WINDOW_BYTES = 256 << 20, 4 << 30
"""A window holds a range for every connection. It takes no memory."""
SLICES_PER_LANE = 256
READ_AHEAD_BYTES = 2 << 30
ONE_SLICE = 1 << 62
MIN_AVERAGE_PIECE_BYTES = 64 << 10
MAX_PIECES_FROM_PREFIX = 64
SORT_AT_ONCE_PIECES = 2048
"""A longer table is sorted on a thread."""
CHANGED = (404, 410, 412, 416)
"""Any of these statuses, for a range of a known version, says that the version is gone."""
UNPINNED = "the driver refuses to pin staging memory"
NO_RANGES = "the server ignores Range, so each read receives the object from its start"


def target_named(name: str) -> Target:
    """Return the `Target` of every file of a store whose `locate` returns this name."""
    windows = SMALL_WINDOW_BYTES, BULK_WINDOW_BYTES
    return Target(name, *windows, SLICES_PER_LANE, READ_AHEAD_BYTES, isolates_urgent=True)


def open_object(client: HttpClient, store: ObjectStore, target: str, source: Source) -> Soon[File]:
    """Open an object for reading, for the host's current caller."""
    transfers = client.host.caller.transfers
    file = ObjectFile(client, store, target, source, is_for_one_read=len(transfers) == 1)
    if file.is_for_one_read and transfers[0].nbytes <= SLICE_BYTES:
        return file

    async def probe(call: StoreCall) -> File:
        await file.probe(call)
        return file

    return start_call(client, store, source, probe)


class ObjectFile(File):
    """An object that is open for reading. Only the client's thread changes it."""

    def __init__(
        self,
        client: HttpClient,
        store: ObjectStore,
        target: str,
        source: Source,
        is_for_one_read: bool,
    ) -> None:
        self.target = target_named(target)
        self.client, self.store, self.source = client, store, source
        self.is_for_one_read = is_for_one_read
        self.version: ObjectVersion | None = None
        self.request: HttpRequest | None = None
        """The unsigned request, with the version's conditions once that is known."""
        self.location: str | None = None
        """Where that request's redirects have led."""
        self.signed: tuple[HttpRequest, float] | None = None
        """The request as it was last sent there, and when it was signed."""
        self.ignores_ranges = False
        self.has_given_bytes = False
        self._prefix = b""
        """The object's first bytes, if its probe was for a header."""
        self.finding_version = asyncio.Lock()
        """Only one slice at a time may run without a version, or two might find different ones."""

    @property
    def is_sequential(self) -> bool:
        """Whether a read must take as few responses as it can."""
        return self.ignores_ranges or bool(self.version and not self.version.has_validator)

    def prepare(self, transfer: Transfer) -> Soon[Route]:
        count = max(transfer.nbytes // (SLICES_AT_ONCE * SLICE_BYTES), 1)
        transfer.slice_bytes = min(count * SLICE_BYTES, MAX_SLICE_BYTES)
        if self.is_sequential or not self.version:
            transfer.slice_bytes = ONE_SLICE
        if transfer.count > SORT_AT_ONCE_PIECES:
            return self.client.errands.run_for(self.client.host.caller, self._sort, transfer)
        return self._sort(transfer)

    def try_transfer(self, transfer: Transfer) -> Route | None:
        if not self._prefix or transfer.count > MAX_PIECES_FROM_PREFIX:
            return None
        if transfer.end_offset() > len(self._prefix):
            return None
        for offset, address, nbytes in transfer.pieces(0, transfer.nbytes):
            ctypes.memmove(address, self._prefix[offset : offset + nbytes], nbytes)
        return self._route()

    def start(self, slice_: Slice) -> None:
        host = self.client.host
        read = slice_.state = _SliceRead(self, slice_)

        def report(done: Future[None]) -> None:
            error = done.exception()
            assert error is None or isinstance(error, Exception)
            slice_.state = None
            if self.is_sequential:  # The slice may only just have found that out.
                slice_.transfer.route = self._route()
            if read.is_unpinned:
                slice_.transfer.route = slice_.transfer.route._replace(reason=UNPINNED)
            host.finished(slice_, *read.outcome(), None if read.is_abandoned else error)

        running = read.call.start(read.run)
        running.add_done_callback(lambda done: host.post(lambda: report(done)))

    def stop(self, slice_: Slice) -> None:
        if isinstance(slice_.state, _SliceRead):
            slice_.state.stop()

    def abandon(self, slice_: Slice) -> None:
        if isinstance(slice_.state, _SliceRead):
            slice_.state.abandon()

    def moved(self, slice_: Slice) -> int:
        return slice_.state.moved() if isinstance(slice_.state, _SliceRead) else 0

    def stat(self) -> Soon[Stat]:
        if self.version:
            return self.version.stat()
        return start_call(self.client, self.store, self.source, self._probe_for_stat)

    def identity(self) -> int:
        if not self.version or not self.request:
            return 0
        # Each version is another object, as a file is that has replaced one.
        parts = self.request.url, self.version.size, self.version.fingerprint
        return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())

    def close(self) -> None:
        pass

    # On the client's thread

    async def probe(self, call: StoreCall) -> ObjectVersion:
        """Learn the object's version, and where its bytes are."""
        request = await self.store.read_request(call)
        response = await self.store.probe(call, request)
        version = self.store.version_of(response)
        if not version.has_validator and version.mtime_ns and not self.is_for_one_read:
            await asyncio.sleep(1)  # The object has only just changed.
            response = await self.store.probe(call, request)
            version = self.store.version_of(response)
        if not version.has_validator and version.size and not self.is_for_one_read:
            raise _no_validator_error()

        # The store may have learnt of another address meanwhile, as of a bucket's region.
        request = await self.store.read_request(call)
        if encoding := response.request.headers.get("Accept-Encoding"):
            request = request.with_headers({"Accept-Encoding": encoding})
        self.set_version(request, version)
        self.location = response.url if response.redirects else None
        self.ignores_ranges = response.status == 200 and version.size > 1
        if call.is_for_header:
            self._prefix = _prefix_in(response, version)
        return version

    async def _probe_for_stat(self, call: StoreCall) -> Stat:
        async with self.finding_version:
            return (self.version or await self.probe(call)).stat()

    def set_version(self, request: HttpRequest, version: ObjectVersion) -> HttpRequest:
        """Stay on this version from now on. Return the request with its conditions."""
        self.request, self.signed = request.with_headers(version.conditions), None
        self.version = version
        return self.request

    def _sort(self, transfer: Transfer) -> Route:
        """Put the pieces in the object's order, so that those that are near can share a range."""
        transfer.state = None if transfer.table is None else by_offset(transfer.table)
        return self._route()

    def _route(self) -> Route:
        path = "sequential" if self.is_sequential else "ranges"
        return Route(
            self.source.scheme, "libcurl", path, NO_RANGES if self.ignores_ranges else None
        )


class _SliceRead:
    """One slice. Its positions are those of the transfer's sorted table."""

    def __init__(self, file: ObjectFile, slice_: Slice) -> None:
        host, transfer = file.client.host, slice_.transfer
        self.call = StoreCall(file.client, file.store, file.source, host.caller)
        self.is_abandoned = self.is_unpinned = False
        self._file, self._transfer = file, transfer
        self._start, self._end, self._is_small = slice_.start, slice_.end, slice_.urgent
        self._staging = host.gpus.staging(transfer.device) if transfer.device >= 0 else None
        self._traffic = Traffic.BULK
        if slice_.urgent:
            is_urgent = self.call.priority is Priority.URGENT
            self._traffic = Traffic.URGENT if is_urgent else Traffic.SMALL
        self._missing = [(slice_.start, slice_.end)]
        self._end_of_object = math.inf
        self._is_stopped = False
        self._job: _http.HttpJob | None = None

    # Under the context's lock

    def stop(self) -> None:
        """Begin no further range. A wait before a retry goes on, or a preemption would skip it."""
        self._is_stopped = True
        if job := self._job:
            job.stop()

    def abandon(self) -> None:
        self.is_abandoned = self._is_stopped = True
        if job := self._job:
            job.abandon()
        self.call.interrupt()

    def moved(self) -> int:
        size = self._end - self._start
        done, job = size - self._missing_bytes(), self._job
        return min(done + (job.moved() if job else 0), size)

    def _missing_bytes(self) -> int:
        return sum(end - start for start, end in self._missing)

    def outcome(self) -> tuple[int, bool]:
        """Return how many of the first bytes are done, and whether the object ends there."""
        reached = int(min(self._end, self._end_of_object, *(start for start, _ in self._missing)))
        return reached - self._start, reached == self._end_of_object

    # On the client's thread

    async def run(self, call: StoreCall) -> None:
        file = self._file
        if not file.version:
            async with file.finding_version:
                if not file.version:
                    file.request = file.request or await file.store.read_request(call)
                    if self._may_skip_probe(file.request):
                        return await self._read()
                    await file.probe(call)
        await self._read()

    async def _read(self) -> None:
        file, attempts = self._file, self._new_attempts()
        while self._missing and not self._is_stopped:
            sent, version = await attempts.next_request(), file.version
            lane = file.client.lane(sent.url, self._traffic)
            missing_before = self._missing_bytes()
            report = await self._run_job(lane, sent, version)
            if report.first_head:
                response = parse_response(report.first_head, b"", sent)
                if inflated_from(response):
                    await file.probe(self.call)
                    return await self._read()
                found = file.store.version_of(response)
                attempts.change_request(file.set_version(attempts.request, found))
            self._keep_bytes(report, version)
            if self._missing_bytes() < missing_before:
                attempts.note_progress()
            if report.responses:
                self._remember_location(attempts)
                file.client.note_direct(attempts.request.url, file.location is None)
                attempts.has_reached_server = True

            if report.status or report.curl_code:
                await attempts.after_failure(report, sent)
            elif report.refusal:
                response = parse_response(report.head, report.body, sent)
                if await self._after_refusal(report.refusal, response, version):
                    attempts = self._new_attempts()
                else:
                    await self._after_status(attempts, response, lane)
                    self._remember_location(attempts)  # The slice may be stopped before it goes on.

    def _may_skip_probe(self, request: HttpRequest) -> bool:
        """Many ranges go at once only to a server that is unlikely to redirect each of them."""
        is_one_range = self._transfer.count == 1 and self._transfer.nbytes <= MIN_RANGE_BYTES
        return is_one_range or self._file.client.is_direct(request.url)

    def _new_attempts(self) -> Attempts:
        file = self._file
        assert file.request
        attempts = self.call.attempts(file.request, file.location)
        attempts.has_reached_server = file.version is not None
        if file.signed and time.monotonic() - file.signed[1] < SIGNATURE_REUSE_S:
            attempts.signed, attempts.signed_at = file.signed
        return attempts

    def _remember_location(self, attempts: Attempts) -> None:
        """Let the file's next slice begin with the redirects and the signature of this one."""
        file = self._file
        file.request = attempts.request
        file.location = attempts.url if attempts.url != attempts.request.url else None
        file.signed = (attempts.signed, attempts.signed_at) if attempts.signed else None

    async def _run_job(
        self, lane: OriginLane, request: HttpRequest, version: ObjectVersion | None
    ) -> JobReport:
        file, transfer = self._file, self._transfer
        if file.ignores_ranges:  # Each span would take the object from its start.
            self._missing = [(self._missing[0][0], self._missing[-1][1])]
        table = transfer.state
        address = table.ctypes.data if isinstance(table, np.ndarray) else 0
        pieces = transfer.offset, transfer.address, transfer.nbytes, address, transfer.count
        expected = _lines(file.store.version_headers), b"", -1
        if version:
            fingerprint = version.fingerprint
            expected = _lines(fingerprint), _lines(fingerprint.values()), version.size
        range_bytes = lane.range_bytes_for(transfer.nbytes - self._start)
        if transfer.nbytes < MIN_AVERAGE_PIECE_BYTES * transfer.count:
            range_bytes = MAX_RANGE_BYTES  # Gaps may be most of its ranges.
        encoded = file.client.encode(request, is_read=True)
        arguments = encoded, pieces, self._staging, self._missing, expected, range_bytes

        running = lane.start(
            lambda token: lane.native.read(token, *arguments, self._is_small, file.is_sequential),
            transfer,
        )
        self._job = running.job
        if self._is_stopped:  # `stop` may have come before there was a job.
            running.job.stop()
        lane.read_bytes += self._end - self._start
        try:
            return await running
        finally:
            self._job = None
            lane.read_bytes -= self._end - self._start

    def _keep_bytes(self, report: JobReport, version: ObjectVersion | None) -> None:
        """Note what a job has moved, unless that must be read again."""
        file = self._file
        self.is_unpinned |= report.is_unpinned
        if report.status:
            return
        if file.version and not file.version.has_validator:
            if (report.responses > 1 and version) or (report.responses and file.has_given_bytes):
                raise _no_validator_error()
            if report.responses > 1 or any(self._is_in_object(start) for start, _ in report.spans):
                return
        self._missing = sorted(report.spans)
        file.has_given_bytes |= bool(report.responses)
        if report.end_of_object >= 0:
            self._end_of_object = min(self._end_of_object, report.end_of_object)

    def _is_in_object(self, position: int) -> bool:
        transfer, version = self._transfer, self._file.version
        return transfer.count > 1 or not version or transfer.offset + position < version.size

    async def _after_refusal(
        self, refusal: int, response: HttpResponse, version: ObjectVersion | None
    ) -> bool:
        """Return True to go on with what the file has learnt, or False for an ordinary failure."""
        file = self._file
        if refusal == _http.OTHER_VERSION:
            if version:
                raise _errors.changed_error()
            return True  # The job has compared more headers than the version may need.
        # Azurite answers a range that starts at the end by a 206 with no bytes, and not by a 416.
        is_empty = response.status == 206 and response.headers.get("content-length") == "0"
        if not version and (response.status in (200, 416) or is_empty):
            if not file.version:
                await file.probe(self.call)
            return True
        if refusal == _http.OTHER_RANGE:
            raise OSError(errno.EPROTO, "The server sent another range than it was asked for")
        if response.status == 200:  # The next job checks that this is still the same version.
            file.ignores_ranges = True
            return True
        return False

    async def _after_status(
        self, attempts: Attempts, response: HttpResponse, lane: OriginLane
    ) -> None:
        try:
            await attempts.after_response(response, lane)
        except OSError:
            if self._file.version and response.status in CHANGED:
                raise _errors.changed_error() from None
            raise


def _prefix_in(response: HttpResponse, version: ObjectVersion) -> bytes:
    """Return the body of a probe if that is what its head describes, or else nothing."""
    described = f"bytes 0-{len(response.body) - 1}/{version.size}"
    is_right = response.status == 200 or response.headers["content-range"] == described
    return response.body if is_right else b""


def by_offset(table: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a `Transfer.table` with its pieces in the order of their offsets."""
    if (table[0, 1:] >= table[0, :-1]).all():
        return table
    order = np.argsort(table[0], kind="stable")
    ordered = table.take(order, axis=1)
    np.cumsum(np.diff(table[2], prepend=0)[order], out=ordered[2])
    return ordered


def _lines(items: Iterable[str]) -> bytes:
    return "".join(f"{item}\n" for item in items).encode("latin-1")


def _no_validator_error() -> OSError:
    return OSError(
        errno.ENOTSUP,
        "The server gives neither a strong ETag nor a Last-Modified that would show a change, "
        "so the object can be read only by name, in one range",
    )
