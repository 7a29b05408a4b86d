"""Submits a transport's slices to the engine, and reports them to the host when they finish."""

import errno
import functools
import os
import resource
import sys
from collections.abc import Callable
from typing import TypeAlias

from gpuio._base.errors import UnavailableError
from gpuio.device import status_error
from gpuio.transports import Host, Route, Slice, Source
from gpuio.transports.engine import _engine

USUAL_MEMLOCK_BYTES = 8 << 20
"""The kernel's default limit on locked memory. A lower one is a likely cause of a refusal."""
PATHS_WITHOUT_RING = {"io_uring": "direct-threads", "passthrough": "passthrough-threads"}
"""What each route's path becomes where io_uring is refused."""
PACED_REPORTS = 16
"""Beside urgent requests, only this many jobs of other classes are reported in each of the loop's
turns. Each report resumes an operation, which may then close a file or commit one."""

FinishedCallback = Callable[[Slice, int, bool, Exception | None], None]
"""A function that takes what `Host.finished` does."""
WorkerPool: TypeAlias = "_engine.WorkerPool[tuple[Slice, Source]]"
_Completions: TypeAlias = "_engine.CompletionQueue[tuple[Slice, Source]]"


class WorkerPools(_engine.SliceJobs):
    """One transport's pools of workers, and the completion queue that they share.

    The base class has `submit`, which starts a slice on one of the pools.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._staging_of = functools.cache(host.gpus.staging)
        """The base class calls this for each slice. With the cache, that runs no Python code."""
        self._completions: _Completions | None = None
        self._pools: list[WorkerPool] = []
        self._is_close_pending = False

    def new_pool(self, threads: int | None = None) -> WorkerPool:
        """Make the pool for one target. By default its size is the context's `threads`."""
        if self._completions is None:
            completions: _Completions = _engine.CompletionQueue()
            self._host.watch(completions.fileno(), functools.partial(self._collect, completions))
            self._completions = completions
        self._pools.append(
            _engine.WorkerPool(self._completions, threads or self._host.options.threads)
        )
        return self._pools[-1]

    def close(self) -> None:
        """End the workers. If a job is stuck, the completion queue stays open until it is back."""
        # This is a list and not a generator, so that every pool is closed.
        all_idle = all([pool.close() for pool in self._pools])  # noqa: C419
        self._is_close_pending = not all_idle
        if self._completions and all_idle:
            self._completions.close()

    def _reporter(self) -> FinishedCallback:
        """Return the function that finished slices are reported to. A subclass may add a step."""
        return self._host.finished

    def _collect(self, completions: _Completions) -> None:
        is_paced = self._host.is_pacing() and not self._is_close_pending
        most = PACED_REPORTS if is_paced else sys.maxsize
        self._report_finished(completions, self._reporter(), most)
        # Another thread may have closed the queue meanwhile. It would then not wake the loop again.
        if is_paced and completions.fileno() < 0:
            self._report_finished(completions, self._reporter(), sys.maxsize)
        if self._is_close_pending:
            self.close()

    # The base class calls these two.

    def _report_inline(self, slice_: Slice) -> None:
        self._host.finished(slice_, slice_.end - slice_.start, False, None)

    def _report_unusual(
        self, finished: FinishedCallback, job: tuple[tuple[Slice, Source], int, int, int, int]
    ) -> None:
        """Report a job that has failed, has met the end of its file, or has taken another way."""
        (slice_, source), moved, end, status, flags = job
        error: Exception | None = status_error(status) if status else None
        if flags and (reason := _amend_route(slice_, flags)) and not source.flag("fallback", True):
            error = error or UnavailableError(f"{source.text}: {reason}")
        finished(slice_, moved if end < 0 else max(end - slice_.start, 0), end >= 0, error)


@functools.lru_cache(256)  # Every file that is opened asks for the same few routes.
def with_reason(route: Route, reason: str | None) -> Route:
    """Return the route with this reason added, unless it has that reason already."""
    if not reason or reason in (route.reason or ""):
        return route
    return route._replace(reason=f"{route.reason}; {reason}" if route.reason else reason)


def _amend_route(slice_: Slice, flags: int) -> str | None:
    """Record the way that the bytes really took, and return the reason if it was a slower one."""
    route, reason = slice_.transfer.route, None
    if flags & _engine.READ_IN_PLACE:
        route = route._replace(path="page-cache-in-place")
    if flags & _engine.RING_REFUSED and route.path in PATHS_WITHOUT_RING:
        reason = f"io_uring is refused{memlock_hint()}"
        route = with_reason(route._replace(path=PATHS_WITHOUT_RING[route.path]), reason)
    if flags & _engine.DIRECT_REFUSED:
        route = with_reason(route._replace(path="page-cache"), reason := "direct IO is refused")
    if flags & _engine.PINNING_REFUSED:
        reason = f"the driver refuses to pin staging memory{memlock_hint()}"
        route = with_reason(route, reason)
    slice_.transfer.route = route
    return reason


def memlock_hint() -> str:
    """Return a clause to append to a reason if the memlock limit is unusually low."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    is_tiny = 0 <= limit < USUAL_MEMLOCK_BYTES
    return f", and the memlock limit is just {limit >> 10} KiB: see ulimit -l" if is_tiny else ""


def why_no_ring(for_commands: bool = False) -> str | None:
    """Return why io_uring cannot be used, or None. `for_commands` asks about NVMe commands."""
    code = _engine.ring_errno(for_commands)
    if for_commands and code == errno.EINVAL:
        return "io_uring takes no NVMe commands before Linux 5.19"
    hint = memlock_hint() if code == errno.ENOMEM else ""
    return f"io_uring is refused ({os.strerror(code)}){hint}" if code else None
