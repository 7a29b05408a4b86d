"""Host memory for the snapshots that let tensors change while their checkpoint is written."""

import functools
import os

from gpuio._base.cgroup import available_bytes
from gpuio.device._allocations import Pages

MAX_SEGMENT_BYTES = 64 << 20
PAGE_BYTES = 4096
DEFAULT_LIMIT_DIVISOR = 4
"""By default, snapshots may use a quarter of the available memory."""


class SnapshotPool:
    """Segments of one size, within a context's `capture_bytes`. Use it under the context's lock.

    Faulting pages in takes longer than filling them, so idle segments are kept. The kernel may
    reclaim their pages.
    """

    def __init__(self, limit_bytes: int | None) -> None:
        self._given_limit = limit_bytes
        self._idle: list[Pages] = []
        self._in_use: set[Pages] = set()
        self._is_closed = False

    @functools.cached_property
    def limit_bytes(self) -> int:
        if self._given_limit is not None:
            return self._given_limit
        physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(physical_bytes, available_bytes()) // DEFAULT_LIMIT_DIVISOR

    @functools.cached_property
    def segment_bytes(self) -> int:
        """The size of a segment, which is small enough that rounding wastes little of the limit."""
        pages = min(self.limit_bytes // 16, MAX_SEGMENT_BYTES) // PAGE_BYTES
        return max(pages, 1) * PAGE_BYTES

    def take(self) -> Pages | None:
        """Return a segment, or None if the limit has been reached or there is no memory."""
        if (len(self._in_use) + 1) * self.segment_bytes > self.limit_bytes:
            return None
        try:
            pages = self._idle.pop() if self._idle else Pages(self.segment_bytes)
        except OSError:
            return None
        self._in_use.add(pages)
        return pages

    def give_back(self, pages: Pages, is_in_use: bool = False) -> None:
        """Take a segment back. If a stalled operation may still touch it, it is not reused."""
        self._in_use.remove(pages)
        if not is_in_use and not self._is_closed:
            pages.mark_reclaimable()
            self._idle.append(pages)

    def usage(self) -> dict[str, int]:
        return {
            "capture_bytes": sum(pages.nbytes for pages in self._in_use),
            "capture_idle_bytes": sum(pages.nbytes for pages in self._idle),
        }

    def close(self) -> None:
        self._is_closed, self._idle = True, []
