"""The memory that the host and a view's kernels share. Every call that touches it blocks.

This file mirrors gpuio/include/gpuio/detail/view.h, which explains each field. On the GPU, a view's
memory holds the frames, the state, a tag for each frame, and a word for each set of frames. A
writable view then has a mask for each frame, with a bit for each byte that a kernel has stored.
"""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio.arrays import _coalesce
from gpuio.arrays._cache import prime_up_to
from gpuio.arrays._coalesce import Runs
from gpuio.device import HOST, Pages, PinnedPages, copy_in, copy_out

VIEW_VERSION = 1
FRAME_BYTES, FRAMES_PER_SET, FAULT_SLOTS = 4096, 8, 1024
MASK_BYTES = FRAME_BYTES // 8
TAG_DIRTY, TAG_PAGE_SHIFT = 1 << 23, 24
MAX_ARRAY_BYTES = ((1 << 64 - TAG_PAGE_SHIFT) - 1) * FRAME_BYTES
MAX_FRAMES = 1 << 31

ARGUMENT = np.dtype(
    [
        ("state", "u8"),
        ("version", "u2"),
        ("writable", "u2"),
        ("frame_count", "u4"),
        ("nbytes", "u8"),
        ("reciprocal", "u8"),
    ]
)
"""`struct gpuio_view`, which a kernel takes by value."""
VIEW_STATE = np.dtype(
    [
        ("failure", "u8"),
        ("range", "i8", 3),
        ("progress", "u8"),
        ("timeout_ns", "u8"),
        ("queue", "u8"),
        ("sequences", "u8", FAULT_SLOTS),
    ]
)
"""`struct gpuio_state`."""

FRAMES_PER_SCAN = 1 << 14
"""The masks of this many frames are copied to the host at a time."""
EDGE_WORDS_PER_WRITE = 1 << 15
"""One write covers this many mask words in which a run begins or ends. Each has at most 32 runs."""


class KernelFailure(enum.IntEnum):
    """The values of the state's `failure`."""

    NONE = 0
    REFUSED = 1
    TIMED_OUT = 2
    OUT_OF_RANGE = 3
    READ_ONLY = 4
    WRONG_VERSION = 5


class FaultQueue:
    """A `struct gpuio_fault_queue`, in pinned memory."""

    _FAULTS_AND_ANSWERS_BYTES = 2 * FAULT_SLOTS * 8

    def __init__(self, gpu: int) -> None:
        self.pages = Pages(
            self._FAULTS_AND_ANSWERS_BYTES + FAULT_SLOTS * (MASK_BYTES + FRAME_BYTES)
        )
        try:
            self.on_gpu = PinnedPages(self.pages, gpu)
        except OSError as error:
            why = f"A kernel view's memory cannot be pinned. {error.strerror}"
            raise OSError(error.errno, why) from None

    def clear(self) -> None:
        copy_in(HOST, self.pages.address, bytes(self._FAULTS_AND_ANSWERS_BYTES))


class FrameLayout(NamedTuple):
    """The size of a view's memory on the GPU."""

    frame_count: int
    writable: bool

    @classmethod
    def within(cls, budget_bytes: int, array_bytes: int, writable: bool) -> "FrameLayout":
        """Return a layout that holds as much of an array as the budget allows.

        It has one set of frames even if the budget is too small for that.
        """
        set_bytes = FRAMES_PER_SET * (FRAME_BYTES + 8 + MASK_BYTES * writable) + 8
        affordable = (budget_bytes // FRAME_BYTES * FRAME_BYTES - VIEW_STATE.itemsize) // set_bytes
        affordable = min(affordable, MAX_FRAMES // FRAMES_PER_SET)
        needed = -(-array_bytes // (FRAMES_PER_SET * FRAME_BYTES))
        # If pages must share sets, their number is a prime, so that no stride uses only a few.
        sets = needed if needed <= affordable else prime_up_to(max(affordable, 1))
        return cls(max(sets, 1) * FRAMES_PER_SET, writable)

    @property
    def table_bytes(self) -> int:
        """The size of the state, the tags and the sets' words."""
        return VIEW_STATE.itemsize + 8 * (self.frame_count + self.frame_count // FRAMES_PER_SET)

    @property
    def nbytes(self) -> int:
        total = self.frame_count * (FRAME_BYTES + MASK_BYTES * self.writable) + self.table_bytes
        return -(-total // FRAME_BYTES) * FRAME_BYTES


class Frames:
    """A view's memory on the GPU."""

    def __init__(self, gpu: int, address: int, layout: FrameLayout) -> None:
        self._gpu, self._address, self._layout = gpu, address, layout
        self._state_address = address + layout.frame_count * FRAME_BYTES

    def clear(self, queue: FaultQueue, timeout_s: float) -> None:
        """Write a state with no failure, and a page table with no page."""
        table = np.zeros(self._layout.table_bytes, np.uint8)
        state = table[: VIEW_STATE.itemsize].view(VIEW_STATE)
        state["timeout_ns"], state["queue"] = math.ceil(timeout_s * 1e9), queue.on_gpu.address
        copy_in(self._gpu, self._state_address, table)

    def kernel_argument(self, array_bytes: int) -> tuple[int, ...]:
        """Return the fields of `ARGUMENT`."""
        count, writable = self._layout
        reciprocal = (2**64 - 1) // (count // FRAMES_PER_SET)
        return self._state_address, VIEW_VERSION, writable, count, array_bytes, reciprocal

    def read_failure(self) -> tuple[KernelFailure, list[int]]:
        """Return the first failure, and a bad range's start, its count and the array's size."""
        state = self._read(self._state_address, VIEW_STATE, 1)[0]
        return KernelFailure(int(state["failure"])), state["range"].tolist()

    def dirty_runs(self) -> Iterator[Runs]:
        """Yield tables of the bytes that kernels have stored, and that are not yet written back."""
        tags_address = self._state_address + VIEW_STATE.itemsize
        masks_address = self._state_address + self._layout.table_bytes
        mask_dtype = np.dtype((np.uint64, MASK_BYTES // 8))
        tags = self._read(tags_address, np.dtype(np.uint64), self._layout.frame_count)
        for first in range(0, tags.size, FRAMES_PER_SCAN):
            frames = np.flatnonzero(tags[first : first + FRAMES_PER_SCAN] & TAG_DIRTY) + first
            if not frames.size:
                continue
            low, high = int(frames[0]), int(frames[-1]) + 1
            pages = (tags[frames] >> TAG_PAGE_SHIFT).astype(np.int64) - 1
            frames, pages = frames[order := pages.argsort()], pages[order]
            masks = self._read(masks_address + low * MASK_BYTES, mask_dtype, high - low)
            for rows, starts, ends in runs_of_set_bits(masks[frames - low]):
                offsets = pages[rows] * FRAME_BYTES + starts
                addresses = self._address + frames[rows] * FRAME_BYTES + starts
                yield _coalesce.join_adjacent(np.stack((offsets, addresses, ends - starts)))

    def _read(self, address: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        return np.frombuffer(copy_out(self._gpu, address, count * dtype.itemsize), dtype)


def runs_of_set_bits(masks: NDArray[np.uint64]) -> Iterator[tuple[NDArray[np.int64], ...]]:
    """Yield the row, start and end of each run of set bits in some masks, some rows at a time."""
    # An edge is a bit that differs from the one before it. So starts and ends alternate.
    edges = np.pad(masks, ((0, 0), (0, 1)))
    edges ^= edges << np.uint64(1) | np.pad(masks >> np.uint64(63), ((0, 0), (1, 0)))
    batches = np.count_nonzero(edges, axis=1).cumsum() // EDGE_WORDS_PER_WRITE
    for rows in np.split(np.arange(len(masks)), np.flatnonzero(np.diff(batches)) + 1):
        row, word = edges[rows].nonzero()
        words = edges[rows[row], word].view(np.uint8)
        which, bit = np.unpackbits(words, bitorder="little").reshape(-1, 64).nonzero()
        positions = word[which] * 64 + bit
        if positions.size:
            yield rows[row[which[::2]]], positions[::2], positions[1::2]
