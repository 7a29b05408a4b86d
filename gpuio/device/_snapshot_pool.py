"""A save copies its tensors to segments of host memory, which are kept for the next save.

Faulting pages in takes longer than filling them. A GPU fills a pinned segment at the speed of the
bus, and any other through staging. But pinning blocks the application's CUDA calls, and the kernel
cannot reclaim pinned pages. So no save ever pins, and a background thread does that between saves.

- At first, and for tensors on the host, idle memory is not pinned, and the kernel may take it back.
- Once two saves have filled a segment from a GPU, it is pinned, if memory is plentiful. The
  application's CUDA calls may wait briefly for each segment.
- If no save has come for twice the longest gap so far, and for at least a minute, the segments are
  unpinned while the default stream is idle. If another stream is busy, CUDA calls wait for it.
- If free memory is less than 1 GiB plus what is pinned, they are unpinned at once, and CUDA calls
  wait for the running kernels. That is checked five times a second, so a program that takes all the
  free memory faster should leave room for `capture_bytes`.

`ctx.stats()["memory"]` has the amounts. A forked child does not inherit this memory.
"""

import collections
import contextlib
import math
import os
import threading
import time

from gpuio._base import cgroup
from gpuio._base.caching import cached_property
from gpuio.device import _gpu
from gpuio.device._allocations import Pages, PinnedPages
from gpuio.device._reclaimer import running_reclaimer
from gpuio.device._streams import LEGACY_STREAM
from gpuio.device._vendors import HOST

# Only the reclaimer's thread pins a segment, unpins it or makes it reclaimable, so those never
# overlap. A save may take a segment in the midst of the first two, and then uses it as one that is
# not pinned.

MAX_SEGMENT_BYTES = 32 << 20
"""Pinning this much takes about a millisecond, for which the application's CUDA calls wait."""
PAGE_BYTES = 4096
DEFAULT_LIMIT_DIVISOR = 4
"""By default, snapshots may use a quarter of the available memory."""
PINNING_PAUSE_FACTOR = 4
"""After each pinning, the driver is left to the application for this many times as long."""
UNPINNING_PAUSE_FACTOR = 100
"""Unpinning takes long if it has waited for a stream that gpuio cannot see, and then is rare."""
MIN_KEEP_PINNED_S = 60.0
MEMORY_CHECK_S = 0.2
MIN_FREE_BYTES = 1 << 30
"""Segments stay pinned only while this much memory is free, and as much again as they take."""


class Segment:
    """A part of the snapshots' memory, which one save has at a time."""

    def __init__(self) -> None:
        self.pages: Pages | None = None
        """Its memory, once `SnapshotPool.map` has been called."""
        self.pinned: PinnedPages | None = None
        """This is never removed while a save has the segment."""
        self.filled_by = HOST
        """The GPU whose tensors the last save filled it with, until it is made reclaimable.

        So every page has been written if this is a GPU. Only then may it be pinned, since the
        kernel could discard a page that is still reclaimable, and the GPU would not know."""
        self.filled_at = math.inf
        """When a save last gave it back full of a GPU's tensors."""
        self.longest_gap_s = -math.inf
        """The longest time between two such saves. It is negative until there have been two."""

    @property
    def keep_pinned_until(self) -> float:
        """The next save is expected before this time, which has passed if saves do not repeat."""
        if self.longest_gap_s < 0:
            return -math.inf
        return self.filled_at + max(2 * self.longest_gap_s, MIN_KEEP_PINNED_S)


class SnapshotPool:
    """Segments of one size, within a context's `capture_bytes`."""

    def __init__(self, limit_bytes: int | None) -> None:
        self._limit_bytes = limit_bytes
        self._lock = threading.RLock()
        # These dicts serve as stacks, from the midst of which a segment can be removed.
        self._idle: dict[Segment, None] = {}
        self._idle_pinned: dict[Segment, None] = {}
        self._in_use: set[Segment] = set()
        self._returned = collections.deque[Segment]()
        """The segments that the reclaimer has yet to pin or to make reclaimable."""
        self._pinned: set[Segment] = set()
        self._unpin_after = -math.inf
        self._is_checking = self._was_refused = self._is_closed = False

    @cached_property
    def limit_bytes(self) -> int:
        if self._limit_bytes is None:
            physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            default = min(physical_bytes, cgroup.available_bytes()) // DEFAULT_LIMIT_DIVISOR
            with self._lock:  # Two threads must agree, since the segments' size follows from this.
                if self._limit_bytes is None:
                    self._limit_bytes = default
        return self._limit_bytes

    @cached_property
    def segment_bytes(self) -> int:
        """The size of a segment, which is small enough that rounding wastes little of the limit."""
        pages = min(self.limit_bytes // 16, MAX_SEGMENT_BYTES) // PAGE_BYTES
        return max(pages, 1) * PAGE_BYTES

    def take(self, count: int) -> list[Segment]:
        """Return up to `count` segments, as the limit allows. The pinned ones come first."""
        count = min(count, self.limit_bytes // self.segment_bytes - len(self._in_use))
        segments = []
        with self._lock:
            for _ in range(count):
                idle = self._idle_pinned or self._idle
                segments.append(idle.popitem()[0] if idle else Segment())
            self._in_use.update(segments)
        return segments

    def map(self, segment: Segment) -> None:
        """Give a segment its `pages`, unless it has them or there is no memory."""
        if not segment.pages:
            with contextlib.suppress(OSError):
                segment.pages = Pages(self.segment_bytes)
                segment.pages.exclude_from_forks()

    def give_back(self, segment: Segment, filled_by: int = HOST, is_in_use: bool = False) -> None:
        """Take a segment back. If a stalled operation may still touch it, it is not reused.

        `filled_by` is a GPU if every page has been written, and mostly with that GPU's tensors.
        """
        with self._lock:
            self._in_use.remove(segment)
            if is_in_use or self._is_closed or not segment.pages:
                self._pinned.discard(segment)
                return
            segment.filled_by = filled_by
            if filled_by != HOST:
                now = time.monotonic()
                segment.longest_gap_s = max(segment.longest_gap_s, now - segment.filled_at)
                segment.filled_at = now
            if segment.pinned:
                self._idle_pinned[segment] = None
                return
            self._idle[segment] = None
            self._returned.append(segment)
            if len(self._returned) == 1:
                running_reclaimer().defer(self._settle_oldest)

    def usage(self) -> dict[str, int]:
        counts = {
            "capture_bytes": len(self._in_use),
            "capture_idle_bytes": len(self._idle) + len(self._idle_pinned),
            "capture_pinned_bytes": len(self._pinned),
        }
        return {name: count and count * self.segment_bytes for name, count in counts.items()}

    def close(self) -> None:
        """Free the idle segments. If any is pinned, this waits for the GPU's running kernels."""
        with self._lock:
            pins = [segment.pinned for segment in self._idle_pinned if segment.pinned]
            self._is_closed, self._idle, self._idle_pinned, self._pinned = True, {}, {}, set()
        for pinned in pins:
            pinned.unpin()

    # On the reclaimer's thread

    def _settle_oldest(self) -> None:
        """Pin the segment that was returned first, or else make it reclaimable."""
        segment, pause_s = self._returned[0], 0.0
        if self._should_pin(segment):
            began = time.monotonic()
            self._pin(segment)
            pause_s = PINNING_PAUSE_FACTOR * (time.monotonic() - began)
        with self._lock:
            self._make_reclaimable(segment)
            self._returned.popleft()
            if self._returned:
                running_reclaimer().call_later(pause_s, self._settle_oldest)

    def _should_pin(self, segment: Segment) -> bool:
        if self._was_refused or segment not in self._idle or segment.filled_by == HOST:
            return False
        # It asks for twice what `_check` does, so that no segment is pinned and unpinned in turn.
        is_expected = time.monotonic() < segment.keep_pinned_until
        return is_expected and _free_bytes() >= 2 * (self._needed_free_bytes() + self.segment_bytes)

    def _needed_free_bytes(self) -> int:
        return MIN_FREE_BYTES + len(self._pinned) * self.segment_bytes

    def _pin(self, segment: Segment) -> None:
        pages, gpu = segment.pages, segment.filled_by
        if not pages or gpu == HOST:  # A save has taken it and given it back meanwhile.
            return
        try:
            pinned = PinnedPages(pages, gpu)
        except OSError:
            self._was_refused = True
            return
        with self._lock:
            if segment in self._idle:
                self._idle_pinned[segment] = self._idle.pop(segment)
            elif self._is_closed or segment not in self._in_use:  # The pool has let go of it.
                return
            segment.pinned = pinned
            self._pinned.add(segment)
        if not self._is_checking:
            self._check()

    def _check(self) -> None:
        """Unpin every idle segment if memory is short, and otherwise at most one."""
        if self._pinned and _free_bytes() < self._needed_free_bytes():
            for segment in list(self._idle_pinned):
                self._unpin_if_idle(segment)
        elif time.monotonic() >= self._unpin_after:
            self._unpin_one_that_has_expired()
        self._is_checking = bool(self._pinned)
        if self._is_checking:
            running_reclaimer().call_later(MEMORY_CHECK_S, self._check)

    def _unpin_one_that_has_expired(self) -> None:
        began = time.monotonic()
        for segment in list(self._idle_pinned):
            if began >= segment.keep_pinned_until and (pinned := segment.pinned):
                # Unpinning waits for the GPU's running kernels, and no thread can launch another
                # meanwhile. So while memory is plentiful, it is put off until the GPU is idle.
                if _gpu.is_stream_idle(pinned.gpu, LEGACY_STREAM):
                    self._unpin_if_idle(segment)
                    self._unpin_after = began + UNPINNING_PAUSE_FACTOR * (time.monotonic() - began)
                return

    def _unpin_if_idle(self, segment: Segment) -> None:
        with self._lock:
            if segment not in self._idle_pinned:
                return
            self._idle[segment] = self._idle_pinned.pop(segment)
            pinned, segment.pinned = segment.pinned, None
        assert pinned
        pinned.unpin()
        with self._lock:
            self._pinned.discard(segment)
            self._make_reclaimable(segment)

    def _make_reclaimable(self, segment: Segment) -> None:
        """Call this under the lock, so that no save takes the segment and fills it meanwhile."""
        if segment in self._idle and segment.pages:
            segment.filled_by = HOST
            segment.pages.mark_reclaimable()


def _free_bytes() -> int:
    """Return how much memory the process could take now, or 0 if that cannot be found out."""
    with contextlib.suppress(OSError, ValueError), open("/proc/meminfo", "rb") as file:
        words = file.read().split()
        return min(int(words[words.index(b"MemAvailable:") + 1]) << 10, cgroup.available_bytes())
    return 0
