"""Files on the native engine: their routes, and the handing of their slices to its workers."""

import functools
import os

from gpuio.device._vendors import AMD
from gpuio.transports import Host, Route, Slice, Source
from gpuio.transports.engine import WorkerPool, WorkerPools, _engine, why_no_ring

# With few cores, copying out of the page cache is slower than pinning it where it lies.
IN_PLACE_MAX_CORES = 6
IN_PLACE_MIN_BYTES = 64 << 20

PAGE_CACHE = Route("file", "native", "page-cache")


class NativeEngine(WorkerPools):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._few_cores = host.options.cores <= IN_PLACE_MAX_CORES

    def route(self, source: Source, raw: _engine.File) -> Route:
        if source.scheme == "file":
            return PAGE_CACHE
        if raw.direct_errno:
            why = f"O_DIRECT is refused ({os.strerror(raw.direct_errno)})"
            return Route("nvme", "native", "page-cache", why)
        if reason := self._why_no_ring:
            return Route("nvme", "native", "direct-threads", reason)
        return Route("nvme", "native", "io_uring")

    def start(self, pool: WorkerPool, raw: _engine.File, source: Source, piece: Slice) -> None:
        transfer = piece.transfer
        in_place = (
            self._few_cores
            and 0 <= transfer.device < AMD  # HIP cannot pin pages for reading alone
            and transfer.nbytes >= IN_PLACE_MIN_BYTES
            and not transfer.write
            and transfer.table is None
            and raw.local
            and source.scheme == "file"
        )
        self.submit(pool, raw, source, piece, transfer.device, in_place)

    @functools.cached_property
    def _why_no_ring(self) -> str | None:
        return why_no_ring()
