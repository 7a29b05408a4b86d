"""The engine's lanes and jobs, as coroutines on the client's thread use them."""

import asyncio
import enum
import resource
from collections.abc import Callable
from typing import NamedTuple

from gpuio.transports.objects import _http
from gpuio.transports.objects._tuner import MIN_RANGE_BYTES, LaneTotals, LinkTuner

TUNING_INTERVAL_S = 0.005


class _Limits(NamedTuple):
    connections: int
    """The most to one origin."""
    descriptors_per_connection: int
    """There are fewer if the process may not open this many descriptors for each."""
    threads: int | None
    """The most, if that is less than the context's option."""


class Traffic(enum.Enum):
    """A kind of work. Each has threads and connections of its own, so none waits for another."""

    URGENT = _Limits(64, 16, 4)
    """Small reads and plain requests of the urgent class."""
    PLAIN = _Limits(64, 16, 2)
    """Plain requests of the other classes."""
    SMALL = _Limits(128, 8, None)
    """Small reads of the other classes."""
    BULK = _Limits(256, 4, None)
    """Large reads."""
    UPLOAD = _Limits(64, 16, None)
    """Requests with large bodies."""

    @property
    def max_connections(self) -> int:
        most, descriptors, _ = self.value
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return most if limit < 0 else max(min(most, limit // descriptors), 1)


class JobReport(NamedTuple):
    """How a job ended. For a read, the response is that of the first range that failed, if any."""

    status: int
    """A failure of this machine or its GPU, for `status_error`."""
    curl_code: int
    os_errno: int
    tunnel_status: int
    """The status by which a proxy answered CONNECT, or 0."""
    message: bytes
    refusal: int
    """Why a range's response was not used, such as `_http.OTHER_VERSION`."""
    head: bytes
    body: bytes
    is_truncated: bool
    spans: list[tuple[int, int]]
    """The positions that a read has not moved, in no order."""
    end_of_object: int
    """The least position that was found to lie past the object's end, or -1."""
    first_head: bytes
    """The head that set the version, if the read was given none."""
    responses: int
    """How many responses a read took bytes from."""
    is_unpinned: bool
    """Whether the driver refused to pin the staging memory that it used."""


class JobFuture(asyncio.Future[JobReport]):
    """A job's report. A task that is cancelled while it awaits this abandons the job, and gets its
    CancelledError only once the job has been reported, when nothing touches its memory."""

    job: _http.HttpJob
    lane: "OriginLane"
    keep: object

    def cancel(self, msg: object = None) -> bool:
        self.job.abandon()
        return False


class OriginLane:
    """The engine's lane for one kind of traffic to one origin, and its tuner."""

    def __init__(self, pool: "_http.HttpPool[JobFuture]", traffic: Traffic) -> None:
        self.native = _http.HttpLane(pool)
        self.tuner = LinkTuner(traffic.max_connections, self._totals())
        self.jobs = 0
        self.read_bytes = 0
        """The total size of the slices that have a job here."""
        self._is_tuned = traffic in (Traffic.SMALL, Traffic.BULK)
        self._timer: asyncio.TimerHandle | None = None
        if not self._is_tuned:
            self.tuner.connections = self.tuner.max_connections
        self._configure()

    def start(self, submit: Callable[[JobFuture], _http.HttpJob], keep: object) -> JobFuture:
        """Submit a job, whose token must be the future. `keep` lives until the job is reported."""
        future = JobFuture()
        future.lane, future.keep = self, keep
        if self._is_tuned and not self._timer:
            self.tuner.resume(self._totals())
            self._configure()
            self._timer = future.get_loop().call_later(TUNING_INTERVAL_S, self._tune)
        future.job = submit(future)
        self.jobs += 1
        return future

    def range_bytes_for(self, further_bytes: int) -> int:
        """Return the longest range that gives every connection a share of the work in sight."""
        share = (self.read_bytes + further_bytes) // self.tuner.connections
        return max(1 << max(share - 1, 0).bit_length(), MIN_RANGE_BYTES)

    def throttle(self) -> None:
        if self._is_tuned:
            self.tuner.throttle(self._totals())
            self._configure()

    def _tune(self) -> None:
        self._timer = None
        if self.jobs:
            self.tuner.observe(self._totals())
            self._configure()
            self._timer = asyncio.get_running_loop().call_later(TUNING_INTERVAL_S, self._tune)

    def _totals(self) -> LaneTotals:
        return LaneTotals(*self.native.totals())

    def _configure(self) -> None:
        tuner = self.tuner
        self.native.configure(
            tuner.connections, tuner.range_bytes, tuner.last_range_bytes, tuner.gap_bytes
        )
