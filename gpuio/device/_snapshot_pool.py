"""Host memory for the copies that let tensors change while their checkpoint is being written."""

import functools
import os

from gpuio._base.cgroup import available_bytes
from gpuio.device._allocations import Pages

MAX_SEGMENT_BYTES = 64 << 20
PAGE_BYTES = 4096
DEFAULT_SHARE = 4  # a quarter


class Segments:
    """Blocks of one size, under a context's limit. They are used under its lock.

    Faulting pages in takes longer than filling them, so idle ones are kept, but are the kernel's to
    take back.
    """

    def __init__(self, limit_bytes: int | None) -> None:
        self._given_limit = limit_bytes
        self._idle: list[Pages] = []
        self._taken: set[Pages] = set()
        self._is_closed = False

    @functools.cached_property
    def limit_bytes(self) -> int:
        if self._given_limit is not None:
            return self._given_limit
        in_all = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(in_all, available_bytes()) // DEFAULT_SHARE

    @functools.cached_property
    def segment_bytes(self) -> int:
        """So that little of the limit is lost to rounding."""
        pages = min(self.limit_bytes // 16, MAX_SEGMENT_BYTES) // PAGE_BYTES
        return max(pages, 1) * PAGE_BYTES

    def take(self) -> Pages | None:
        if (len(self._taken) + 1) * self.segment_bytes > self.limit_bytes:
            return None
        try:
            pages = self._idle.pop() if self._idle else Pages(self.segment_bytes)
        except OSError:
            return None
        self._taken.add(pages)
        return pages

    def give_back(self, pages: Pages, is_in_use: bool = False) -> None:
        """One that a stuck request still uses is left to that."""
        self._taken.remove(pages)
        if not is_in_use and not self._is_closed:
            pages.offer()
            self._idle.append(pages)

    def usage(self) -> dict[str, int]:
        return {
            "capture_bytes": sum(pages.nbytes for pages in self._taken),
            "capture_idle_bytes": sum(pages.nbytes for pages in self._idle),
        }

    def close(self) -> None:
        self._is_closed, self._idle = True, []
