"""What a context's arrays share: a cache on each device, and word of the context's writes."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from gpuio._core import ANY_NAME, Core, Operation, OperationInfo
from gpuio.arrays._cache import Cache, NoCache
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._range_allocator import Extents
from gpuio.device._gpu import KEY_BITS
from gpuio.device._vendors import has_kernels
from gpuio.transports import Transfer

TICKS = 1 << 32


class OpenView(Protocol):
    op: Operation

    def end(self) -> None: ...
    def update_stats(self) -> None: ...
    def has_written_to(self, key: Hashable) -> bool: ...


class CacheManager:
    """It is the dispatcher's `Listener`, and is used under its lock."""

    def __init__(self, core: Core) -> None:
        self.now = 0
        """A tick passes with each fetch."""
        self.renamings = self.changes = 0
        """How many operations have ended that may have changed a name; or anything."""
        self.prefetches: set[Operation] = set()
        self.views: dict[OpenView, None] = {}
        self._core = core
        self._caches: dict[int, Cache] = {}
        self._keys = Extents(0, 1 << KEY_BITS)
        self._versions: dict[Hashable, list[FileSnapshot]] = {}
        self._written: dict[OperationInfo, list[FileSnapshot]] = {}  # by writes that are under way

    @classmethod
    def of(cls, core: Core) -> "CacheManager":
        with core.lock:
            if not isinstance(core.cache_observer, cls):
                core.cache_observer = cls(core)
            return core.cache_observer

    def tick(self) -> int:
        self.now = (self.now + 1) % TICKS
        return self.now

    def cache(self, device: int) -> Cache:
        if device not in self._caches:
            nbytes, core = self._core.options.cache_bytes, self._core
            self._caches[device] = (
                Cache(device, nbytes, core) if has_kernels(device) else NoCache(device, core)
            )
        return self._caches[device]

    def add(self, version: FileSnapshot) -> None:
        if version.is_cacheable:
            version.base = self._keys.take(version.lines)
        self._versions.setdefault(version.key, []).append(version)

    def remove(self, version: FileSnapshot) -> None:
        self._versions[version.key].remove(version)
        if not self._versions[version.key]:
            del self._versions[version.key]
        if version.base is not None:
            version.forget()
            self._keys.give(version.base, version.lines)
        version.base = None
        version.flights.clear()

    def versions_of(self, key: Hashable) -> Sequence[FileSnapshot]:
        return self._versions.get(key, ())

    def before_write(self, operation: OperationInfo) -> None:
        for version in self.versions_of(operation.invalidates):
            if not version.is_closed:
                self._written.setdefault(operation, []).append(version)
                version.monitor.begin_own_write()

    def on_change(self, operation: OperationInfo) -> None:
        for version in self._written.pop(operation, ()):
            if not version.is_closed:
                version.monitor.end_own_write()
        self.changes += 1
        self.renamings += operation.invalidates is ANY_NAME
        if operation.nbytes:
            self.forget(operation.invalidates, operation.transfers)

    def forget(self, key: Hashable, written: Sequence[Transfer] = ()) -> None:
        for version in self.versions_of(key):
            version.forget(written)

    def on_new_name(self) -> None:
        self.changes += 1
        self.renamings += 1

    def on_closing(self) -> None:
        for prefetch in self.prefetches:
            self._core.cancel(prefetch)
        for view in self.views:
            view.end()

    def on_closed(self) -> None:
        caches, self._caches = self._caches, {}
        for cache in caches.values():
            cache.close()

    def update_stats(self) -> None:
        for view in self.views:
            view.update_stats()

    def memory_bytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches.values() if cache.is_open)
