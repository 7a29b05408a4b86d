"""One context's HTTP client: the thread on which calls run, and the lanes of each origin.

The thread starts with the transport, because Python 3.12 starts none at exit, when a save may still
need it. The client speaks HTTP/1.1, because stores limit the speed of each connection.
"""

import asyncio
import collections
import contextlib
import errno
import re
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from gpuio._base.caching import cached_property
from gpuio._runtime import gil
from gpuio._runtime.reserved_thread import ReservedThread
from gpuio.transports import Errands, Host
from gpuio.transports.objects import _http
from gpuio.transports.objects._environment import NetworkSettings
from gpuio.transports.objects._lanes import JobFuture, JobReport, OriginLane, Traffic
from gpuio.transports.objects._libcurl import load_libcurl
from gpuio.transports.objects._messages import HttpRequest
from gpuio.transports.objects._urls import as_sent, origin_of

CLOSE_WAITS_S = 2.0
BLOCKING_CALLS = 8
MAX_IDLE_LANES = 256
MAX_ERROR_BYTES = 64 << 10
"""This much is kept of the body of an error that answers a range."""

_HEADER = re.compile(r"[!#-'*+.^-z|~0-9A-Z-]+[:;][\t\x20-\x7e\x80-\xff]*")


class HttpClient:
    """Runs the coroutines of stores on a thread of its own, and gives their jobs to the engine."""

    def __init__(self, host: Host, thread: ReservedThread) -> None:
        self.host = host
        self.errands = Errands(BLOCKING_CALLS)
        self._pools: dict[Traffic, _http.HttpPool[JobFuture]] = {}
        self._lanes: dict[tuple[str, Traffic], OriginLane] = {}
        self._direct_origins: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._backlog: collections.deque[Callable[[], object]] = collections.deque()
        self._backlog_lock = threading.Lock()
        self._closing = asyncio.Event()
        self._thread, self._loop = thread, thread.loop
        self._reports: _http.HttpReports[JobFuture] = _http.HttpReports()
        thread.run(self._run)

    # From any thread

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """Call back on the client's thread. Return False if that has ended."""
        try:
            self._loop.call_soon_threadsafe(callback)
        except RuntimeError:
            return False
        return True

    def call_in_turn(self, callback: Callable[[], object]) -> bool:
        """As `call_soon`, but one for each turn of the loop, so that a burst holds up nothing."""
        with self._backlog_lock:
            self._backlog.append(callback)
            is_first = len(self._backlog) == 1
        return self.call_soon(self._take_turn) if is_first else not self._loop.is_closed()

    def close(self) -> None:
        """Cancel what is left, and end the threads. This does not wait long for a stalled GPU."""
        self.call_soon(self._closing.set)
        self._thread.join(2 * CLOSE_WAITS_S)
        self.errands.close()

    # On the client's thread

    @cached_property
    def settings(self) -> NetworkSettings:
        return NetworkSettings.read(has_openssl=" OpenSSL/" in load_libcurl())

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task. A close gives it a little time, and then cancels it."""
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def lane(self, url: str, traffic: Traffic) -> OriginLane:
        key = origin_of(url), traffic
        if key not in self._lanes:
            if len(self._lanes) >= MAX_IDLE_LANES:
                self._lanes = {key: lane for key, lane in self._lanes.items() if lane.jobs}
            self._lanes[key] = OriginLane(self._pool(traffic), traffic)
        return self._lanes[key]

    def is_direct(self, url: str) -> bool:
        """Return whether the last read of this URL's origin got its bytes without a redirect."""
        return origin_of(url) in self._direct_origins

    def note_direct(self, url: str, is_direct: bool) -> None:
        if len(self._direct_origins) >= MAX_IDLE_LANES:
            self._direct_origins.clear()
        (self._direct_origins.add if is_direct else self._direct_origins.discard)(origin_of(url))

    def encode(
        self, request: HttpRequest, is_read: bool = False
    ) -> tuple[bytes, bytes, bytes, bytes, bytes, bytes, bytes, float, int]:
        """Return a request as the engine takes it."""
        # To libcurl, "Name;" is a header with an empty value, and "Name:" is no header at all.
        lines = [f"{k}: {v}" if v else f"{k};" for k, v in request.headers.items()]
        names = {name.lower() for name in request.headers}
        defaults = {"expect": "Expect:", "user-agent": "User-Agent: gpuio"}
        lines += [line for name, line in defaults.items() if name not in names]
        for line in lines:
            if not _HEADER.fullmatch(line):
                name = line.partition(":")[0]
                raise OSError(errno.EINVAL, f"The header {name!r} holds a forbidden character")

        # A read is retried twice before the context takes its target for stalled. A body may lie
        # in the kernel's buffers for long, and a store may take long to join an upload's parts.
        patience_s = self.host.options.stall_timeout * (1 / 3 if request.body is None else 2)
        return (
            request.method.encode(),
            as_sent(request.url).encode(errors="surrogateescape"),
            "".join(f"{line}\n" for line in lines).encode("latin-1"),
            *self.settings.of(request),
            request.patience_s or patience_s,
            MAX_ERROR_BYTES if is_read else request.max_response_bytes,
        )

    def _pool(self, traffic: Traffic) -> "_http.HttpPool[JobFuture]":
        if traffic not in self._pools:
            load_libcurl()
            is_bulk = traffic in (Traffic.BULK, Traffic.UPLOAD)
            is_urgent = traffic is Traffic.URGENT
            count = self.host.options.threads
            count = min(count, traffic.value.threads or count)
            idle_connections = -(-traffic.max_connections // count) + 4
            self._pools[traffic] = _http.HttpPool(
                self._reports, count, 1 if is_bulk else 2, idle_connections, is_bulk, is_urgent
            )
        return self._pools[traffic]

    def _take_turn(self) -> None:
        with self._backlog_lock:
            callback, has_more = self._backlog.popleft(), bool(self._backlog)
        callback()
        if has_more:
            self._loop.call_soon(self._take_turn)
            gil.share_gil()

    def _collect(self) -> None:
        for future, fields in self._reports.drain():
            future.lane.jobs -= 1
            future.keep = None
            future.set_result(JobReport(*fields))

    def _run(self) -> None:
        with contextlib.closing(self._loop), gil.taking_turns():
            self._loop.run_until_complete(self._serve())
        for pool in self._pools.values():
            pool.close()
        self._reports.close()

    async def _serve(self) -> None:
        self._loop.add_reader(self._reports.fileno(), self._collect)
        await self._closing.wait()
        while self._backlog:
            await asyncio.sleep(0)
        while self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSE_WAITS_S)
            for task in self._tasks:
                task.cancel()
        self._loop.remove_reader(self._reports.fileno())
