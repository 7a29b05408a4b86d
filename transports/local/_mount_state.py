"""A mount's workers. They are its own, so that when it hangs no other mount is held up."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpuio.transports import Errands, Host
from gpuio.transports.local import _gds, _kvikio
from gpuio.transports.local._kvikio_pool import KvikioPool
from gpuio.transports.local._mmap_cache import Mappings
from gpuio.transports.local._native import NativeEngine
from gpuio.transports.posix.targets import disk_target

T = TypeVar("T")

ERRAND_THREADS = 32


class MountState:
    """No thread starts until it is needed."""

    def __init__(
        self, point: str, host: Host, native: NativeEngine, system: _gds.GdsSupport
    ) -> None:
        self.target = disk_target(point, host)
        self.host = host
        self.errands = Errands(ERRAND_THREADS)
        # Calls that wait for write-back are slow, and have their own threads so that an open or a
        # stat does not queue behind them.
        self._sync_errands = Errands(ERRAND_THREADS)
        self.mappings = Mappings(self.errands)
        self.native = native
        self.native_pool = native.new_pool()
        self.fault_pool = native.new_pool()
        """For kernels' faults. The other's workers call CUDA, which can wait for those kernels."""
        self.kvikio_pool = KvikioPool(host)
        self.kvikio_handles = _kvikio.Handles()
        self.system = system
        self.gds = _gds.MountGdsStatus()

    def run(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Make a blocking call for the current request, by its class and deadline."""
        return self.errands.run_for(self.host.caller, function, *args)

    def run_sync(self, function: Callable[..., T], *args: object) -> Future[T]:
        """As `run`, for a call that may fsync."""
        return self._sync_errands.run_for(self.host.caller, function, *args)

    def close(self) -> None:
        self.mappings.close()
        self.errands.close()
        self._sync_errands.close()
        self.kvikio_pool.close()
