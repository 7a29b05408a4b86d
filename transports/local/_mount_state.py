"""What one context keeps for each mount."""

from gpuio.transports import Host
from gpuio.transports.local._gds import GdsSupport, MountGdsStatus
from gpuio.transports.local._kvikio import CuFileTable
from gpuio.transports.local._kvikio_pool import KvikioPool
from gpuio.transports.local._mmap_cache import MmapCache
from gpuio.transports.local._native import NativeEngine
from gpuio.transports.posix import DiskWorkers

MAX_CALLS_PER_MOUNT = 32


class MountState(DiskWorkers):
    """A mount's threads and caches. `engine` and `gds_support` are shared with the other mounts."""

    def __init__(
        self, point: str, host: Host, engine: NativeEngine, gds_support: GdsSupport
    ) -> None:
        super().__init__(point, host, engine, MAX_CALLS_PER_MOUNT)
        self.engine = engine
        self.mmap_cache = MmapCache(self._call_threads)
        self.kvikio_pool = KvikioPool(host)
        self.cufiles = CuFileTable()
        self.gds_support = gds_support
        self.gds_status = MountGdsStatus()

    def close(self) -> None:
        self.mmap_cache.close()
        super().close()
        self.kvikio_pool.close()
