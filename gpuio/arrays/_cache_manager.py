"""A context has one cache on each device, which all its arrays share.

The cache takes the context's `cache_bytes` at the first fetch, and on a GPU about 3 MiB more. If
that memory is not there, the cache is halved until it fits, with a warning.
[`ctx.stats()`][gpuio.Context.stats] counts its hits and misses.

- It holds *lines* of 512 bytes, so that is the least that a miss reads. Lines that lie near each
  other share a read, and so do fetches that miss the same line at once. A fetch reads for itself
  where it would otherwise wait for a long read of a lower priority.
- A line that is used twice is protected, so a scan does not flush the rows that are in use.
- Misses are read into a *fill buffer*, which is a quarter of the cache, up to 256 MiB. Those that
  find no room there go straight to the result, and are not kept. Nor is a selection of more than
  half the cache kept, unless its runs of bytes are shorter than a line.
- Copies into and out of the cache go by priority.
- A store goes straight to the source, and the cache drops the lines that it touches.
- A kernel view borrows a part of the cache, whose lines are dropped.

An array reads ahead after two adjacent accesses, or after three that are evenly spaced, forward or
backward. It follows several such patterns at once, and reads further ahead the longer one lasts.
Random access and arrays of indices cause no read-ahead. These reads have background priority until
a fetch or a sync waits for them. If one fails, the fetch that needs its bytes reads them again.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Protocol

from gpuio._core import ANY_NAME, Core, Operation, OperationInfo
from gpuio.arrays._cache import Cache, NoCache
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._range_allocator import RangeAllocator
from gpuio.device import KEY_BITS, has_kernels

TICK_MODULUS = 1 << 32


class OpenView(Protocol):
    """A kernel view that has been entered. `kernels.ViewLifetime` implements this."""

    op: Operation
    """It runs until the view has ended."""

    def end(self) -> None:
        """Ask the view to end."""

    def update_stats(self) -> None:
        """Add its faults so far to the context's `stats`."""

    def has_written_to(self, file_key: Hashable) -> bool:
        """Return whether any of its kernels' stores may have reached this file."""


class CacheManager:
    """Owns a context's caches, and knows every snapshot that its arrays have open.

    It is the core's `CacheObserver`, and is used under the context's lock.
    """

    def __init__(self, core: Core) -> None:
        self.tick = 0
        """The caches' logical clock, by which they age their lines. Each fetch advances it."""
        self.name_changes = self.changes = 0
        """How many operations have ended that may have changed a name, and how many that may have
        changed anything."""
        self.prefetches: set[Operation] = set()
        self.views: dict[OpenView, None] = {}
        self.listeners: dict[object, Callable[[Hashable], None]] = {}
        """For each array of many files, a function that is told what each change `invalidates`."""
        self._core = core
        self._caches: dict[int, Cache] = {}
        self._cache_keys = RangeAllocator(0, 1 << KEY_BITS)
        self._snapshots: dict[Hashable, list[FileSnapshot]] = {}
        # This has each write in flight, with the snapshots whose monitors have been told of it.
        self._writes: dict[OperationInfo, list[FileSnapshot]] = {}

    @classmethod
    def of(cls, core: Core) -> "CacheManager":
        """Return the context's manager, and make it if there is none yet."""
        with core.lock:
            if not isinstance(core.cache_observer, cls):
                core.cache_observer = cls(core)
            return core.cache_observer

    def next_tick(self) -> int:
        self.tick = (self.tick + 1) % TICK_MODULUS
        return self.tick

    def cache(self, device: int) -> Cache:
        """Return a device's cache. It has no memory until it is opened."""
        if device not in self._caches:
            nbytes, core = self._core.options.cache_bytes, self._core
            self._caches[device] = (
                Cache(device, nbytes, core) if has_kernels(device) else NoCache(device, core)
            )
        return self._caches[device]

    def add(self, snapshot: FileSnapshot) -> None:
        """Give a new snapshot its cache keys. If too few are left, it is never cached."""
        if snapshot.is_cacheable:
            snapshot.base_key = self._cache_keys.allocate(snapshot.line_count)
        self._snapshots.setdefault(snapshot.file_key, []).append(snapshot)

    def remove(self, snapshot: FileSnapshot) -> None:
        """Drop a closed snapshot's lines, so that another snapshot can have its keys."""
        self._snapshots[snapshot.file_key].remove(snapshot)
        if not self._snapshots[snapshot.file_key]:
            del self._snapshots[snapshot.file_key]
        if snapshot.base_key is not None:
            snapshot.forget()
            self._cache_keys.free(snapshot.base_key, snapshot.line_count)
        snapshot.base_key = None
        snapshot.inflight_reads.clear()

    def snapshots_of(self, file_key: Hashable) -> Sequence[FileSnapshot]:
        """Return the snapshots of one file, of all the context's arrays."""
        return self._snapshots.get(file_key, ())

    # `CacheObserver` documents the rest.

    def before_write(self, op: OperationInfo) -> None:
        for snapshot in self.snapshots_of(op.invalidates):
            if not snapshot.is_closed:
                self._writes.setdefault(op, []).append(snapshot)
                snapshot.monitor.begin_own_write()

    def on_change(self, op: OperationInfo) -> None:
        for snapshot in self._writes.pop(op, ()):
            if not snapshot.is_closed:
                snapshot.monitor.end_own_write()
        self.changes += 1
        self.name_changes += op.invalidates is ANY_NAME
        for listener in self.listeners.values():
            listener(op.invalidates)
        if op.nbytes:
            for snapshot in self.snapshots_of(op.invalidates):
                snapshot.forget(op.transfers)

    def on_patched(self, keys: Container[int]) -> None:
        for key in [key for key in self._snapshots if key in keys]:
            for snapshot in self._snapshots[key]:
                snapshot.invalidate()

    def on_new_name(self) -> None:
        self.changes += 1
        self.name_changes += 1
        for listener in self.listeners.values():
            listener(ANY_NAME)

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
