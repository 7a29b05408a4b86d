"""The target and the threads of one mount or drive."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpuio.transports import Errands, Host, Target
from gpuio.transports.engine import WorkerPools

T = TypeVar("T")

DISK_SMALL_WINDOW_BYTES_PER_THREAD = 4 << 20
DISK_LARGE_WINDOW_BYTES = 1 << 30  # The PCIe bus moves this much in twenty milliseconds.


class DiskWorkers:
    """Each mount or drive has threads of its own, so that one that hangs holds up no other.

    No thread starts until it is needed.

    Blocking calls have two pools, so that lookups never wait behind calls that fsync. In each,
    every class has its own limit, since a call that has begun cannot be preempted.
    """

    def __init__(self, name: str, host: Host, pools: WorkerPools, max_calls: int) -> None:
        """Each class may run `max_calls` calls at once by `run`, and as many by `run_sync`."""
        small_window_bytes = host.options.threads * DISK_SMALL_WINDOW_BYTES_PER_THREAD
        self.target = Target(name, small_window_bytes, DISK_LARGE_WINDOW_BYTES)
        self.host = host
        self.transfer_pool = pools.new_pool()
        """The native engine's workers that move slices."""
        self.fault_pool = pools.new_pool()
        """The workers that serve kernels' faults. Those of `transfer_pool` cannot, because they
        call CUDA, which may wait for the very kernels that have faulted."""
        self._call_threads = Errands(max_calls)
        self._sync_threads = Errands(max_calls)

    def run(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Run a blocking call on a thread, by the class and deadline of the current request."""
        return self._call_threads.run_for(self.host.caller, function, *args)

    def run_sync(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Run a call that may fsync or flush, in the same way.

        Such calls are slow. They have separate threads, so that no open or stat queues behind them.
        """
        return self._sync_threads.run_for(self.host.caller, function, *args)

    def close(self) -> None:
        """Let the threads for calls end. The transport closes the engine's pools."""
        self._call_threads.close()
        self._sync_threads.close()
