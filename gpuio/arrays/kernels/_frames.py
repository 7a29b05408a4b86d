"""A view's memory, as `gpuio/detail/view.h` lays it out. Every call that touches it blocks."""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio.arrays import _coalesce
from gpuio.arrays._cache import prime_up_to
from gpuio.arrays._coalesce import Runs
from gpuio.device import HOST, Pages, Pinned, copy_in, copy_out

VERSION = 1
PAGE_BYTES, WAYS, BOXES = 4096, 8, 1024
MASK_BYTES = PAGE_BYTES // 8
DIRTY, PAGE_SHIFT = 1 << 23, 24
MAX_ARRAY_BYTES = ((1 << 64 - PAGE_SHIFT) - 1) * PAGE_BYTES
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
STATE = np.dtype(
    [
        ("failure", "u8"),
        ("range", "i8", 3),
        ("progress", "u8"),
        ("timeout_ns", "u8"),
        ("mail", "u8"),
        ("turns", "u8", BOXES),
    ]
)

FRAMES_PER_LOOK = 1 << 14
WORDS_PER_WRITE = 1 << 15
"""Of masks, at which runs begin or end. Each word has 32 runs at most."""


class Failure(enum.IntEnum):
    NONE = 0
    REFUSED = 1
    TIMED_OUT = 2
    OUT_OF_RANGE = 3
    READ_ONLY = 4
    WRONG_VERSION = 5


class Mail:
    """The boxes, in pinned memory."""

    _WORDS_BYTES = 2 * BOXES * 8

    def __init__(self, gpu: int) -> None:
        self.pages = Pages(self._WORDS_BYTES + BOXES * (MASK_BYTES + PAGE_BYTES))
        try:
            self.on_gpu = Pinned(self.pages, gpu)
        except OSError as error:
            why = f"A kernel view's memory cannot be pinned. {error.strerror}"
            raise OSError(error.errno, why) from None

    def empty(self) -> None:
        copy_in(HOST, self.pages.address, bytes(self._WORDS_BYTES))


class Plan(NamedTuple):
    frame_count: int
    writable: bool

    @classmethod
    def within(cls, budget_bytes: int, array_bytes: int, writable: bool) -> "Plan":
        """It has one set even if the budget is too small for that."""
        set_bytes = WAYS * (PAGE_BYTES + 8 + MASK_BYTES * writable) + 8
        affordable = (budget_bytes // PAGE_BYTES * PAGE_BYTES - STATE.itemsize) // set_bytes
        affordable = min(affordable, MAX_FRAMES // WAYS)
        needed = -(-array_bytes // (WAYS * PAGE_BYTES))
        # A prime, so that no stride keeps to a few of them.
        sets = needed if needed <= affordable else prime_up_to(max(affordable, 1))
        return cls(max(sets, 1) * WAYS, writable)

    @property
    def table_bytes(self) -> int:
        """The state, the tags and the sets' words."""
        return STATE.itemsize + 8 * (self.frame_count + self.frame_count // WAYS)

    @property
    def nbytes(self) -> int:
        total = self.frame_count * (PAGE_BYTES + MASK_BYTES * self.writable) + self.table_bytes
        return -(-total // PAGE_BYTES) * PAGE_BYTES


class Frames:
    def __init__(self, gpu: int, address: int, plan: Plan) -> None:
        self._gpu, self._address, self._plan = gpu, address, plan
        self._state = address + plan.frame_count * PAGE_BYTES

    def empty(self, mail: Mail, timeout_s: float) -> None:
        table = np.zeros(self._plan.table_bytes, np.uint8)
        state = table[: STATE.itemsize].view(STATE)
        state["timeout_ns"], state["mail"] = math.ceil(timeout_s * 1e9), mail.on_gpu.address
        copy_in(self._gpu, self._state, table)

    def argument(self, array_bytes: int) -> tuple[int, ...]:
        count, writable = self._plan
        return self._state, VERSION, writable, count, array_bytes, (2**64 - 1) // (count // WAYS)

    def failure(self) -> tuple[Failure, list[int]]:
        """With the first index, count and size of what was out of range."""
        state = self._read(self._state, STATE, 1)[0]
        return Failure(int(state["failure"])), state["range"].tolist()

    def stored(self) -> Iterator[Runs]:
        """What kernels have stored, and has not been written back."""
        tags = self._read(self._state + STATE.itemsize, np.dtype(np.uint64), self._plan.frame_count)
        for first in range(0, tags.size, FRAMES_PER_LOOK):
            frames = np.flatnonzero(tags[first : first + FRAMES_PER_LOOK] & DIRTY) + first
            if not frames.size:
                continue
            low, high = int(frames[0]), int(frames[-1]) + 1
            pages = (tags[frames] >> PAGE_SHIFT).astype(np.int64) - 1
            frames, pages = frames[order := pages.argsort()], pages[order]
            at = self._state + self._plan.table_bytes + low * MASK_BYTES
            masks = self._read(at, np.dtype((np.uint64, MASK_BYTES // 8)), high - low)
            for rows, starts, ends in runs_of(masks[frames - low]):
                offsets = pages[rows] * PAGE_BYTES + starts
                addresses = self._address + frames[rows] * PAGE_BYTES + starts
                yield _coalesce.joined(np.stack((offsets, addresses, ends - starts)))

    def _read(self, address: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        return np.frombuffer(copy_out(self._gpu, address, count * dtype.itemsize), dtype)


def runs_of(masks: NDArray[np.uint64]) -> Iterator[tuple[NDArray[np.int64], ...]]:
    """The row, start and end of each run of set bits, some rows at a time."""
    edges = np.pad(masks, ((0, 0), (0, 1)))
    edges ^= edges << np.uint64(1) | np.pad(masks >> np.uint64(63), ((0, 0), (1, 0)))
    batches = np.count_nonzero(edges, axis=1).cumsum() // WORDS_PER_WRITE
    for rows in np.split(np.arange(len(masks)), np.flatnonzero(np.diff(batches)) + 1):
        row, word = edges[rows].nonzero()
        words = edges[rows[row], word].view(np.uint8)
        which, bit = np.unpackbits(words, bitorder="little").reshape(-1, 64).nonzero()
        places = word[which] * 64 + bit
        if places.size:
            yield rows[row[which[::2]]], places[::2], places[1::2]
