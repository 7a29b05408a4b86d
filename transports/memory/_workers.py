"""The target and the threads of one context's memory transport."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpuio.transports import Errands, Host, Slice, Source, Target
from gpuio.transports.engine import FinishedCallback, WorkerPool, WorkerPools
from gpuio.transports.memory import _mapped_files
from gpuio.transports.memory._cross_vendor_copy import CrossVendorCopy
from gpuio.transports.memory._region import AccessPath, Region

T = TypeVar("T")

MAX_MEMORY_CALLS = 16
MEMORY_TARGET = Target("mem://localhost", urgent_window_bytes=64 << 20, bulk_window_bytes=1 << 30)


class MemoryWorkers(WorkerPools):
    """All regions are one target, and share these threads. None starts until it is needed."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._call_threads = Errands(MAX_MEMORY_CALLS)
        self._transfer_pool: WorkerPool | None = None
        self._cross_vendor_lanes = {urgent: Errands(1) for urgent in (True, False)}

    def run(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Run a blocking call on a thread, by the class and deadline of the current request."""
        return self._call_threads.run_for(self._host.caller, function, *args)

    def start(self, slice_: Slice, source: Source, path: AccessPath) -> None:
        """Submit a slice to the native engine."""
        assert path.native
        pool = self._transfer_pool = self._transfer_pool or self.new_pool()
        self.submit(pool, path.native, source, slice_, path.gpu, False, self._host.caller.priority)

    def start_cross_vendor(self, slice_: Slice, region: Region) -> None:
        lane = self._cross_vendor_lanes[slice_.urgent]
        slice_.state = CrossVendorCopy(self._host, lane, region, slice_)

    def close(self) -> None:
        for threads in (self._call_threads, *self._cross_vendor_lanes.values()):
            threads.close()
        super().close()

    def _report_unusual(
        self, finished: FinishedCallback, job: tuple[tuple[Slice, Source], int, int, int, int]
    ) -> None:
        def explained(slice_: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
            if isinstance(error, OSError):
                error = _mapped_files.explain(error)
            finished(slice_, moved, at_end, error)

        super()._report_unusual(explained, job)
