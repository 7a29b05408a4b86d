"""Files on the native engine: their routes, and when their page cache is pinned in place."""

import os

from gpuio._base.caching import cached_property
from gpuio.device import AMD
from gpuio.transports import Host, Route, Source, Transfer
from gpuio.transports.engine import WorkerPools, _engine, why_no_ring

# With few cores, copying a large read out of the page cache is slower than pinning its pages in
# place, from where the GPU fetches them by DMA.
IN_PLACE_MAX_CORES = 6
IN_PLACE_MIN_BYTES = 64 << 20

PAGE_CACHE_ROUTE = Route("file", "native", "page-cache")


class NativeEngine(WorkerPools):
    """The native engine's pools for all the mounts of one context."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._has_few_cores = host.options.cores <= IN_PLACE_MAX_CORES

    def route(self, source: Source, native: _engine.NativeFile) -> Route:
        """Return the route that the file's transfers take if this engine moves them."""
        if source.scheme == "file":
            return PAGE_CACHE_ROUTE
        if native.direct_errno:
            why = f"O_DIRECT is refused ({os.strerror(native.direct_errno)})"
            return Route("nvme", "native", "page-cache", why)
        if reason := self._why_no_ring:
            return Route("nvme", "native", "direct-threads", reason)
        return Route("nvme", "native", "io_uring")

    def is_faster_in_place(
        self, native: _engine.NativeFile, source: Source, transfer: Transfer
    ) -> bool:
        """Return whether the engine should pin the page cache in place for this transfer."""
        return (
            transfer.nbytes >= IN_PLACE_MIN_BYTES
            and self._has_few_cores
            and 0 <= transfer.device < AMD  # HIP cannot pin pages that are read-only.
            and not transfer.write
            and transfer.table is None
            and native.local
            and source.scheme == "file"
        )

    @cached_property
    def _why_no_ring(self) -> str | None:
        return why_no_ring()
