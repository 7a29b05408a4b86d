"""One context serves all of a machine's GPUs, and holds memory, streams and threads for each.

A buffer's own device decides which GPU a request uses. The caller's current device is left alone,
and a GPU that no buffer or array is on gets no CUDA context.

On a machine with several NUMA nodes, a GPU's staging memory is on its node. The workers of both
engines move to that node's cores while they work for it, unless the process may use fewer of those
than half of `threads`. KvikIO's own bounce buffers serve all GPUs, and are not bound to a node.
"""

from collections.abc import Callable, Iterable, Sequence

from gpuio._base.errors import UnavailableError
from gpuio._base.options import Options
from gpuio.device import _gpu, numa
from gpuio.device._crc32 import Crc32Pool
from gpuio.device._errors import status_error
from gpuio.device._kernels import read_ptx
from gpuio.device._pool import MemoryPool
from gpuio.device._scratch_pool import ScratchPool
from gpuio.device._snapshot_pool import SnapshotPool
from gpuio.device._streams import SyncPoint
from gpuio.device._vendors import AMD

_gpu.set_copy_kernel(read_ptx("copy_kernel"))


class Fence:
    """Stands for the application's GPU work that must end before a transfer may begin."""

    __slots__ = ("error", "on_passed", "pending")

    def __init__(self) -> None:
        self.pending = 0
        """How many of its sync points have not passed yet."""
        self.error: OSError | None = None
        self.on_passed: Callable[[], None] | None = None
        """This is called when the last of them has passed, or has failed with `error`."""


class DeviceResources:
    """A context's memory pools, its staging for each GPU, and its fences.

    `add_reader(fd, callback)` must arrange for the callback to be called whenever the descriptor is
    readable. That is how fences are reported.
    """

    def __init__(self, options: Options, add_reader: Callable[[int, Callable[[], None]], None]):
        self.pool = MemoryPool()
        self.snapshot_pool = SnapshotPool(options.capture_bytes)
        self.scratch_pool = ScratchPool(options.threads)
        self.crc32_pool = Crc32Pool(options.threads)
        self._options = options
        self._add_reader = add_reader
        self._stagings: dict[int, _gpu.Staging] = {}
        self._watcher: _gpu.FenceWatcher | None = None
        self._fences: dict[int, Fence] = {}
        self._next_number = 0
        self.are_done: Callable[[Sequence[SyncPoint]], bool] = self._start_and_ask
        """Return whether the sync points' work so far is done. This is quicker than `fence`."""

    def staging(self, device: int) -> _gpu.Staging:
        """Return a GPU's staging, which is created on first use."""
        if device not in self._stagings:
            node, cores = numa.affinity_of(device, self._options.threads)
            flags = bytes(core in cores for core in range(max(cores, default=-1) + 1))
            self._stagings[device] = _gpu.Staging(device, self._options.staging_bytes, node, flags)
        return self._stagings[device]

    def fence(self, sync_points: Iterable[SyncPoint]) -> Fence | None:
        """Return a fence behind the sync points' work so far, or None if that is done."""
        fence = None
        for device, handle, is_event in sync_points:
            watcher = self._watcher or self._start_watcher()
            try:
                status = watcher.add(device, handle, is_event, self._next_number)
            except ImportError as error:
                raise _no_driver(device, error) from None
            if status == _gpu.NOT_READY:
                fence = self._fences[self._next_number] = fence or Fence()
                fence.pending += 1
                self._next_number += 1
            elif status:
                raise status_error(status)
        return fence

    def has_fences(self) -> bool:
        """Return whether any fence has yet to pass."""
        return bool(self._fences)

    def usage(self) -> dict[str, int]:
        """Return this object's part of `stats()["memory"]`."""
        usages = [staging.usage() for staging in list(self._stagings.values())]
        return {
            "staging_bytes": sum(slots for slots, _ in usages),
            "pinned_page_cache_bytes": sum(in_place for _, in_place in usages),
            **self.pool.usage(),
            **self.scratch_pool.usage(),
            **self.snapshot_pool.usage(),
        }

    def close(self) -> None:
        """Free everything. This blocks until the GPUs' running kernels have ended."""
        self.pool.close()
        self.scratch_pool.close()
        self.crc32_pool.close()
        self.snapshot_pool.close()
        if self._watcher:
            self._watcher.close()
        for staging in self._stagings.values():
            staging.close()

    def _start_and_ask(self, sync_points: Sequence[SyncPoint]) -> bool:
        return (self._watcher or self._start_watcher()).are_done(sync_points)

    def _start_watcher(self) -> _gpu.FenceWatcher:
        watcher = _gpu.FenceWatcher()
        self._add_reader(watcher.fileno(), lambda: self._on_fences_passed(watcher))
        self._watcher, self.are_done = watcher, watcher.are_done
        return watcher

    def _on_fences_passed(self, watcher: _gpu.FenceWatcher) -> None:
        for number, status in watcher.drain():
            fence = self._fences.pop(number)
            fence.pending -= 1
            if status:
                fence.error = status_error(status)
            if not fence.pending and fence.on_passed:
                fence.on_passed()


def _no_driver(device: int, error: ImportError) -> UnavailableError:
    return UnavailableError(str(error) if device >= AMD else f"{error}: install the NVIDIA driver")
