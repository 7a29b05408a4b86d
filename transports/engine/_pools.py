"""A transport's pools of workers, and the reading of their reports."""

import errno
import functools
import os
import resource
from collections.abc import Callable
from typing import TypeAlias

from gpuio._base.errors import UnavailableError
from gpuio.device import HOST, status_error
from gpuio.transports import SOCKET, Host, Route, Slice, Source
from gpuio.transports.engine import _engine

USUAL_MEMLOCK_BYTES = 8 << 20
WITHOUT_A_RING = {"io_uring": "direct-threads", "passthrough": "passthrough-threads"}

Report = Callable[[Slice, int, bool, Exception | None], None]
WorkerPool: TypeAlias = "_engine.Pool[tuple[Slice, Source]]"
Mailbox: TypeAlias = "_engine.Mailbox[tuple[Slice, Source]]"


class WorkerPools:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._mailbox: Mailbox | None = None
        self._pools: list[WorkerPool] = []
        self._lingers = False  # it was closed with jobs stuck

    def new_pool(self, threads: int | None = None) -> WorkerPool:
        if self._mailbox is None:
            mailbox: Mailbox = _engine.Mailbox()
            self._host.watch(mailbox.fileno(), functools.partial(self._collect, mailbox))
            self._mailbox = mailbox
        self._pools.append(_engine.Pool(self._mailbox, threads or self._host.options.threads))
        return self._pools[-1]

    def submit(
        self,
        pool: WorkerPool,
        file: _engine.File,
        source: Source,
        piece: Slice,
        gpu: int,
        in_place: bool = False,
        priority: int = 0,
        deadline_ns: int = 0,
    ) -> None:
        """Through that GPU's streams and staging, unless it is HOST or SOCKET."""
        transfer, table = piece.transfer, piece.transfer.table
        piece.state = pool.submit(
            (piece, source),
            file,
            None if gpu <= HOST else self._host.gpus.staging(gpu),
            transfer.write,
            piece.urgent,
            in_place,
            piece.start,
            piece.end,
            transfer.offset,
            transfer.address,
            0 if table is None else table.ctypes.data,
            transfer.count,
            transfer.address if gpu == SOCKET else -1,
            priority,
            deadline_ns,
        )
        if piece.state is None:
            self._host.finished(piece, piece.end - piece.start, False, None)

    def close(self) -> None:
        all_idle = all([pool.close() for pool in self._pools])  # noqa: C419 (each must close)
        self._lingers = not all_idle
        if self._mailbox and all_idle:
            self._mailbox.close()

    def _reporter(self) -> Report:
        return self._host.finished

    def _collect(self, mailbox: Mailbox) -> None:
        finished = self._reporter()
        for (piece, source), moved, end, status, notes in mailbox.drain():
            error: Exception | None = status_error(status) if status else None
            if (
                notes
                and (reason := _amend_route(piece, notes))
                and not source.flag("fallback", True)
            ):
                error = error or UnavailableError(f"{source.text}: {reason}")
            finished(piece, moved if end < 0 else max(end - piece.start, 0), end >= 0, error)
        if self._lingers:
            self.close()


@functools.lru_cache(256)  # each file that is opened asks for the same
def with_reason(route: Route, reason: str | None) -> Route:
    """The route, with one more reason for it."""
    if not reason or reason in (route.reason or ""):
        return route
    return route._replace(reason=f"{route.reason}; {reason}" if route.reason else reason)


def _amend_route(piece: Slice, notes: int) -> str | None:
    """Record the way that the bytes really took, and give the reason if it was a slower one."""
    route, reason = piece.transfer.route, None
    if notes & _engine.WENT_IN_PLACE:
        route = route._replace(path="page-cache-in-place")
    if notes & _engine.RING_REFUSED and route.path in WITHOUT_A_RING:
        reason = f"io_uring is refused{memlock_hint()}"
        route = with_reason(route._replace(path=WITHOUT_A_RING[route.path]), reason)
    if notes & _engine.DIRECT_REFUSED:
        route = with_reason(route._replace(path="page-cache"), reason := "direct IO is refused")
    if notes & _engine.PINNING_REFUSED:
        reason = f"the driver refuses to pin staging memory{memlock_hint()}"
        route = with_reason(route, reason)
    piece.transfer.route = route
    return reason


def memlock_hint() -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    is_tiny = 0 <= limit < USUAL_MEMLOCK_BYTES
    return f", and the memlock limit is just {limit >> 10} KiB: see ulimit -l" if is_tiny else ""


def why_no_ring(for_commands: bool = False) -> str | None:
    code = _engine.ring_errno(for_commands)
    if for_commands and code == errno.EINVAL:
        return "io_uring takes no NVMe commands before Linux 5.19"
    hint = memlock_hint() if code == errno.ENOMEM else ""
    return f"io_uring is refused ({os.strerror(code)}){hint}" if code else None
