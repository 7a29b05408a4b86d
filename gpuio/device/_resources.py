"""What one context holds on the GPUs that it uses."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

from gpuio._base.errors import UnavailableError
from gpuio._base.options import Options
from gpuio.device import _gpu, _numa
from gpuio.device._driver import status_error
from gpuio.device._pool import MemoryPool
from gpuio.device._snapshot_pool import Segments
from gpuio.device._streams import SyncPoint
from gpuio.device._vendors import AMD

_gpu.set_kernel(Path(__file__).with_name("copy_kernel.ptx").read_bytes())


class Fence:
    """Stands for the application's GPU work that must end before a transfer begins."""

    __slots__ = ("error", "on_passed", "pending")

    def __init__(self) -> None:
        self.pending = 0
        self.error: OSError | None = None
        self.on_passed: Callable[[], None] | None = None


class DeviceResources:
    """Each GPU's staging, made on first use; host memory; and the thread that watches fences."""

    def __init__(self, options: Options, watch: Callable[[int, Callable[[], None]], None]):
        self.pool = MemoryPool()
        self.segments = Segments(options.capture_bytes)
        self._options = options
        self._watch = watch
        self._stagings: dict[int, _gpu.Staging] = {}
        self._watcher: _gpu.Watcher | None = None
        self._fences: dict[int, Fence] = {}
        self._numbers = itertools.count()

    def staging(self, device: int) -> _gpu.Staging:
        if device not in self._stagings:
            node, cores = _numa.home_of(device, self._options.threads)
            flags = bytes(core in cores for core in range(max(cores, default=-1) + 1))
            self._stagings[device] = _gpu.Staging(device, self._options.staging_bytes, node, flags)
        return self._stagings[device]

    def fence(self, markers: Iterable[SyncPoint]) -> Fence | None:
        """Mark what these streams and events stand for now. None if it is all done already."""
        fence = None
        for device, handle, is_event in markers:
            watcher, number = self._watcher or self._start_watching(), next(self._numbers)
            try:
                status = watcher.add(device, handle, is_event, number)
            except ImportError as error:
                raise _no_driver(device, error) from None
            if status == _gpu.NOT_READY:
                fence = self._fences[number] = fence or Fence()
                fence.pending += 1
            elif status:
                raise status_error(status)
        return fence

    def are_done(self, markers: Iterable[SyncPoint]) -> bool:
        watcher = self._watcher or self._start_watching()
        for device, handle, is_event in markers:
            try:
                if watcher.add(device, handle, is_event, -1):
                    return False
            except ImportError as error:
                raise _no_driver(device, error) from None
        return True

    def has_fences(self) -> bool:
        return bool(self._fences)

    def usage(self) -> dict[str, int]:
        usages = [staging.usage() for staging in list(self._stagings.values())]
        return {
            "staging_bytes": sum(slots for slots, _ in usages),
            "pinned_page_cache_bytes": sum(in_place for _, in_place in usages),
            **self.pool.usage(),
            **self.segments.usage(),
        }

    def close(self) -> None:
        """Blocks until the GPUs' running kernels have ended."""
        self.pool.close()
        self.segments.close()
        if self._watcher:
            self._watcher.close()
        for staging in self._stagings.values():
            staging.close()

    def _start_watching(self) -> _gpu.Watcher:
        watcher = _gpu.Watcher()
        self._watch(watcher.fileno(), lambda: self._collect(watcher))
        self._watcher = watcher
        return watcher

    def _collect(self, watcher: _gpu.Watcher) -> None:
        for number, status in watcher.drain():
            fence = self._fences.pop(number)
            fence.pending -= 1
            if status:
                fence.error = status_error(status)
            if not fence.pending and fence.on_passed:
                fence.on_passed()


def _no_driver(device: int, error: ImportError) -> UnavailableError:
    return UnavailableError(str(error) if device >= AMD else f"{error}: install the NVIDIA driver")
