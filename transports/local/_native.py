"""The native engine's Python side: it hands slices to the C workers, and reads their reports."""

import errno
import functools
import os
import resource

from gpuio._errors import UnavailableError
from gpuio.device import status_error
from gpuio.transports import Host, Route, Slice, Source
from gpuio.transports.local import _engine

# With few cores, copying out of the page cache is slower than pinning it where it lies.
IN_PLACE_MAX_CORES = 6
IN_PLACE_MIN_BYTES = 64 << 20
USUAL_MEMLOCK_BYTES = 8 << 20

PAGE_CACHE = Route("file", "native", "page-cache")


class NativeEngine:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._mailbox: _engine.Mailbox | None = None
        self._pools: list[_engine.Pool] = []
        self._lingers = False  # it was closed with jobs stuck
        self._few_cores = host.options.cores <= IN_PLACE_MAX_CORES

    def new_pool(self) -> _engine.Pool:
        if self._mailbox is None:
            mailbox = _engine.Mailbox()
            self._host.watch(mailbox.fileno(), functools.partial(self._collect, mailbox))
            self._mailbox = mailbox
        self._pools.append(_engine.Pool(self._mailbox, self._host.options.threads))
        return self._pools[-1]

    def route(self, source: Source, raw: _engine.File) -> Route:
        if source.scheme == "file":
            return PAGE_CACHE
        if raw.direct_errno:
            return Route("nvme", "native", "page-cache", _refused("O_DIRECT", raw.direct_errno))
        if self._ring_errno:
            reason = _refused("io_uring", self._ring_errno)
            if self._ring_errno == errno.ENOMEM:
                reason += _memlock_hint()
            return Route("nvme", "native", "direct-threads", reason)
        return Route("nvme", "native", "io_uring")

    def start(self, pool: _engine.Pool, raw: _engine.File, source: Source, piece: Slice) -> None:
        transfer = piece.transfer
        table = transfer.table
        on_gpu = transfer.device >= 0
        in_place = (
            self._few_cores
            and on_gpu
            and transfer.nbytes >= IN_PLACE_MIN_BYTES
            and not transfer.write
            and table is None
            and raw.local
            and source.scheme == "file"
        )
        piece.state = pool.submit(
            (piece, source),
            raw,
            self._host.gpus.staging(transfer.device) if on_gpu else None,
            transfer.write,
            piece.urgent,
            in_place,
            piece.start,
            piece.end,
            transfer.offset,
            transfer.address,
            0 if table is None else table.ctypes.data,
            transfer.count,
        )

    def close(self) -> None:
        all_idle = all([pool.close() for pool in self._pools])  # noqa: C419 (each must close)
        self._lingers = not all_idle
        if self._mailbox and all_idle:
            self._mailbox.close()

    @functools.cached_property
    def _ring_errno(self) -> int:
        return _engine.ring_errno()

    def _collect(self, mailbox: _engine.Mailbox) -> None:
        finished = self._host.finished
        for (piece, source), moved, end, status, notes in mailbox.drain():
            error: Exception | None = status_error(status) if status else None
            if (
                notes
                and (reason := _amend_route(piece, notes))
                and not source.flag("fallback", True)
            ):
                error = error or UnavailableError(f"{source.text}: {reason}")
            finished(piece, moved if end < 0 else end - piece.start, end >= 0, error)
        if self._lingers:
            self.close()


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
    if notes & _engine.RING_REFUSED and route.path == "io_uring":
        reason = f"io_uring is refused{_memlock_hint()}"
        route = with_reason(route._replace(path="direct-threads"), reason)
    if notes & _engine.DIRECT_REFUSED:
        route = with_reason(route._replace(path="page-cache"), reason := "direct IO is refused")
    if notes & _engine.PINNING_REFUSED:
        reason = f"the driver refuses to pin staging memory{_memlock_hint()}"
        route = with_reason(route, reason)
    piece.transfer.route = route
    return reason


def _refused(what: str, code: int) -> str:
    return f"{what} is refused ({os.strerror(code)})"


def _memlock_hint() -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    is_tiny = 0 <= limit < USUAL_MEMLOCK_BYTES
    return f", and the memlock limit is just {limit >> 10} KiB: see ulimit -l" if is_tiny else ""
