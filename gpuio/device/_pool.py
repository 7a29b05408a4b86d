"""The memory behind `Context.empty`.

Host memory is dear to fault in and dearer to pin, so its blocks are kept for reuse. GPU memory is
only borrowed from the framework's allocator, which is its cache: a second one would hold memory
that the framework could not get back when it ran short. Those allocators hand a block out again
only behind the work on its own stream, so we hold it back for other streams alone.
"""

import collections
import functools
import os
import threading
from typing import Any, NamedTuple

from gpuio.device._allocations import Pages, Pinned
from gpuio.device._arrays import ArraySpec, array_at, cupy_on, load
from gpuio.device._buffers import HOST
from gpuio.device._framework_vendor import index_in
from gpuio.device._gpu import RelaxedCapture
from gpuio.device._release import WhenFree
from gpuio.device._streams import LEGACY_STREAM
from gpuio.device._vendors import index_of, vendor_of

ALIGNMENT = 4096
"""What direct IO and GDS want."""
MAX_IDLE_BYTES = 1 << 30
MAX_BYTES = 1 << 56
CLASS_BITS = 3  # eight sizes to each power of two


class _Block(NamedTuple):
    pages: Pages
    pinned: Pinned | None
    vendor: int
    """For whose GPUs it is pinned, or HOST."""


class MemoryPool:
    def __init__(self) -> None:
        self._pid = os.getpid()
        # A finaliser may take it at any moment, so what it guards is changed by single steps.
        self._lock = threading.RLock()
        self._idle: dict[tuple[int, int], dict[_Block, None]] = collections.defaultdict(dict)
        self._by_age: collections.OrderedDict[_Block, None] = collections.OrderedDict()
        self._idle_bytes = self._used_bytes = 0
        self._most_idle = MAX_IDLE_BYTES

    def on_host(self, form: ArraySpec, pin_for: int = HOST) -> Any:
        """Raises OSError if it cannot be pinned for that GPU."""
        nbytes = _size_class(_size_of(form))
        vendor = vendor_of(pin_for) if pin_for >= 0 else HOST
        with self._lock:
            idle = self._idle[nbytes, vendor]
            block = self._take(next(reversed(idle))) if idle else None
        if not block:
            try:
                pages = Pages(nbytes)
            except OSError:
                raise MemoryError(f"the host has no {nbytes} bytes to spare") from None
            block = _Block(pages, Pinned(pages, pin_for) if pin_for >= 0 else None, vendor)
        self._count(nbytes)
        release = functools.partial(self._put_back, block)
        return array_at(block.pages.address, form, False, pin_for, release)

    def on_gpu(self, form: ArraySpec, gpu: int, when_free: WhenFree | None = None) -> Any:
        nbytes = _size_of(form) + ALIGNMENT
        if form.framework == "torch":
            torch, index = load("torch"), index_in("torch", gpu)
            with RelaxedCapture(gpu):
                held = [torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{index}")]
            start, stream = held[0].data_ptr(), torch.cuda.current_stream(index).cuda_stream
        else:
            with cupy_on(gpu) as cupy:
                held = [cupy.cuda.alloc(nbytes)]
                start, stream = held[0].ptr, cupy.cuda.get_current_stream(index_of(gpu)).ptr

        def release() -> None:
            held.clear()
            self._count(-nbytes)

        self._count(nbytes)
        start, stream = start + -start % ALIGNMENT, stream or LEGACY_STREAM
        return array_at(start, form, True, gpu, release, ordered_on=stream, when_free=when_free)

    def usage(self) -> dict[str, int]:
        return {"pool_bytes": self._used_bytes, "pool_idle_bytes": self._idle_bytes}

    def close(self) -> None:
        """Arrays stay valid, and their memory is freed when they die."""
        self._most_idle = 0
        self._trim()

    def _count(self, nbytes: int) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._used_bytes += nbytes

    def _put_back(self, block: _Block) -> None:
        nbytes = block.pages.nbytes
        self._count(-nbytes)
        if os.getpid() == self._pid and nbytes <= self._most_idle:
            with self._lock:
                self._idle[nbytes, block.vendor][block] = self._by_age[block] = None
                self._idle_bytes += nbytes
            self._trim()

    def _take(self, block: _Block) -> _Block | None:
        """None if a finaliser has just let it go."""
        if self._by_age.pop(block, False) is False:
            return None
        del self._idle[block.pages.nbytes, block.vendor][block]
        self._idle_bytes -= block.pages.nbytes
        return block

    def _trim(self) -> None:
        with self._lock:
            while self._idle_bytes > self._most_idle and self._by_age:
                self._take(next(iter(self._by_age)))


def _size_of(form: ArraySpec) -> int:
    if form.nbytes is None:
        raise TypeError("a shape is an integer or a sequence of them, not None")
    if form.nbytes > MAX_BYTES:
        raise MemoryError(f"an array of the shape {form.shape} would take {form.nbytes} bytes")
    return form.nbytes


def _size_class(nbytes: int) -> int:
    step = max(1 << max(nbytes.bit_length() - 1 - CLASS_BITS, 0), ALIGNMENT)
    return max(nbytes + -nbytes % step, ALIGNMENT)
