"""The memory behind `Context.empty`.

Host memory is slow to fault in and slower to pin, so its blocks are kept for reuse.

GPU memory comes from the framework's allocator, and goes straight back there. A second cache would
hold memory that the framework could not recover when it ran short. Those allocators reuse a block
only in the order of the stream that it was allocated on, so gpuio waits only for other streams
before it returns one.
"""

import collections
import functools
import os
import threading
from typing import Any, NamedTuple

from gpuio.device._allocations import Pages, PinnedPages
from gpuio.device._array_spec import ArraySpec
from gpuio.device._arrays import array_at
from gpuio.device._frameworks import cupy_on, framework_index, import_framework
from gpuio.device._gpu import RelaxedCapture
from gpuio.device._release import DeferRelease
from gpuio.device._streams import LEGACY_STREAM
from gpuio.device._vendors import HOST, vendor_index, vendor_of

ALIGNMENT = 4096
"""Direct IO and GDS need this alignment."""
MAX_IDLE_BYTES = 1 << 30
MAX_ALLOCATION_BYTES = 1 << 56
SIZE_CLASS_BITS = 3
"""Host blocks come in eight sizes for each power of two."""


class _HostBlock(NamedTuple):
    pages: Pages
    pinned: PinnedPages | None
    vendor: int
    """The vendor for whose GPUs the block is pinned, or HOST."""


class MemoryPool:
    """Makes aligned arrays, and takes their memory back when they are dropped."""

    def __init__(self) -> None:
        self._pid = os.getpid()  # A forked child must not take the lock, which may be held.
        # A finalizer can run between any two steps of a thread that holds this lock, and take it
        # again. So the state that it guards must be usable after every step.
        self._lock = threading.RLock()
        # The idle blocks of each size and vendor, and then all of them, oldest first.
        self._idle: dict[tuple[int, int], dict[_HostBlock, None]] = collections.defaultdict(dict)
        self._by_age: collections.OrderedDict[_HostBlock, None] = collections.OrderedDict()
        self._idle_bytes = self._used_bytes = 0
        self._max_idle_bytes = MAX_IDLE_BYTES

    def on_host(self, spec: ArraySpec, pin_for: int = HOST) -> Any:
        """Return a host array, pinned for the GPU `pin_for`. Raise OSError if pinning fails."""
        nbytes = _size_class(_size_of(spec))
        vendor = vendor_of(pin_for) if pin_for >= 0 else HOST
        with self._lock:
            idle = self._idle[nbytes, vendor]
            block = self._remove_idle(next(reversed(idle))) if idle else None
        if not block:
            try:
                pages = Pages(nbytes)
            except OSError:
                raise MemoryError(f"the host has no {nbytes} bytes to spare") from None
            block = _HostBlock(pages, PinnedPages(pages, pin_for) if pin_for >= 0 else None, vendor)
        self._add_used(nbytes)
        release = functools.partial(self._recycle, block)
        return array_at(block.pages.address, spec, False, pin_for, release)

    def on_gpu(self, spec: ArraySpec, gpu: int, defer_release: DeferRelease | None = None) -> Any:
        """Return an array on a GPU. `array_at` explains `defer_release`."""
        nbytes = _size_of(spec) + ALIGNMENT
        if spec.framework == "torch":
            torch, index = import_framework("torch"), framework_index("torch", gpu)
            with RelaxedCapture(gpu):
                held = [torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{index}")]
            start, stream = held[0].data_ptr(), torch.cuda.current_stream(index).cuda_stream
        else:
            with cupy_on(gpu) as cupy:
                held = [cupy.cuda.alloc(nbytes)]
                start, stream = held[0].ptr, cupy.cuda.get_current_stream(vendor_index(gpu)).ptr

        def release() -> None:
            held.clear()
            self._add_used(-nbytes)

        self._add_used(nbytes)
        start, stream = start + -start % ALIGNMENT, stream or LEGACY_STREAM
        return array_at(
            start, spec, True, gpu, release, ordered_on=stream, defer_release=defer_release
        )

    def usage(self) -> dict[str, int]:
        return {"pool_bytes": self._used_bytes, "pool_idle_bytes": self._idle_bytes}

    def close(self) -> None:
        """Free the idle blocks. Live arrays stay valid, and are freed when they are dropped."""
        self._max_idle_bytes = 0
        self._trim()

    def _add_used(self, nbytes: int) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._used_bytes += nbytes

    def _recycle(self, block: _HostBlock) -> None:
        nbytes = block.pages.nbytes
        self._add_used(-nbytes)
        if os.getpid() == self._pid and nbytes <= self._max_idle_bytes:
            with self._lock:
                self._idle[nbytes, block.vendor][block] = self._by_age[block] = None
                self._idle_bytes += nbytes
            self._trim()

    def _remove_idle(self, block: _HostBlock) -> _HostBlock | None:
        """Take a block out of the idle ones. Return None if a finalizer has just freed it."""
        if self._by_age.pop(block, False) is False:
            return None
        del self._idle[block.pages.nbytes, block.vendor][block]
        self._idle_bytes -= block.pages.nbytes
        return block

    def _trim(self) -> None:
        """Free the oldest idle blocks, until the rest are within the limit."""
        with self._lock:
            while self._idle_bytes > self._max_idle_bytes and self._by_age:
                self._remove_idle(next(iter(self._by_age)))


def _size_of(spec: ArraySpec) -> int:
    if spec.nbytes is None:
        raise TypeError("a shape is an integer or a sequence of them, not None")
    if spec.nbytes > MAX_ALLOCATION_BYTES:
        raise MemoryError(f"an array of the shape {spec.shape} would take {spec.nbytes} bytes")
    return spec.nbytes


def _size_class(nbytes: int) -> int:
    step = max(1 << max(nbytes.bit_length() - 1 - SIZE_CLASS_BITS, 0), ALIGNMENT)
    return max(nbytes + -nbytes % step, ALIGNMENT)
