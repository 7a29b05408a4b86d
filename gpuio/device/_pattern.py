"""Memory that holds a known pattern, and tells where it does not. It needs no framework."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuio.device import _gpu
from gpuio.device._allocations import OnGpu, Pages
from gpuio.device._buffers import HOST, span
from gpuio.device._copies import copy_in, copy_out
from gpuio.device._driver import driver_errors
from gpuio.device._vendors import has_kernels

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
ALL_BITS = (1 << 64) - 1
STRETCH_BYTES = 1 << 18
BLOCKS, THREADS = 1024, 256
TALLY = struct.Struct("2Q")


class Mismatch(NamedTuple):
    offset: int
    """Of the first wrong byte."""
    nbytes: int


class Patterned:
    """csrc/pattern.h defines the pattern. Each has a key of its own, so stale bytes do not pass.

    For a GPU that gpuio has no kernels for, the host makes it and compares it.
    """

    def __init__(self, nbytes: int, device: int) -> None:
        self.nbytes, self.device = nbytes, device
        self._key = int.from_bytes(os.urandom(8)) >> 1
        self._memory = Pages(nbytes) if device == HOST else OnGpu(nbytes, device)
        self._by_kernel = device != HOST and has_kernels(device)
        if self._by_kernel:
            self._tally = OnGpu(TALLY.size, device)
            ptx = Path(__file__).with_name("pattern_kernel.ptx").read_bytes()
            with driver_errors():
                self._kernel = _gpu.load_kernel(device, ptx, "gpuio_pattern")

    def buffer(self, nbytes: int | None = None) -> Any:
        """The start of the memory, by default all of it, for a transfer."""
        length = self.nbytes if nbytes is None else min(nbytes, self.nbytes)
        return span(self._memory.address, (length,), self.device != HOST, keep=self._memory)

    def fill(self, inverted: bool = False) -> None:
        """Inverted, every byte is wrong."""
        for _ in self.fill_in_steps(inverted):
            pass

    def fill_in_steps(self, inverted: bool = False) -> Iterator[None]:
        flip = ALL_BITS if inverted else 0
        if self._by_kernel:
            return self._launch(flip, 0)
        for start, nbytes in self._stretches():
            copy_in(self.device, self._memory.address + start, self.expected(start, nbytes, flip))
            yield

    def mismatch(self) -> Mismatch | None:
        first, count = ALL_BITS, 0
        if not self._by_kernel:
            for start, nbytes in self._stretches():
                found = np.frombuffer(self.found(start, nbytes), np.uint8)
                expected = np.frombuffer(self.expected(start, nbytes), np.uint8)
                if (wrong := found != expected).any():
                    first, count = min(first, start + int(wrong.argmax())), count + int(wrong.sum())
        else:
            copy_in(self.device, self._tally.address, TALLY.pack(first, count))
            self._launch(0, self._tally.address)
            first, count = TALLY.unpack(copy_out(self.device, self._tally.address, TALLY.size))
        return Mismatch(first, count) if count else None

    def found(self, offset: int, nbytes: int) -> bytes:
        return copy_out(self.device, self._memory.address + offset, nbytes)

    def expected(self, offset: int, nbytes: int, flip: int = 0) -> bytes:
        words = np.arange(offset // 8, (offset + nbytes + 7) // 8, dtype=np.uint64)
        words = (words + np.uint64(self._key)) * MULTIPLIER
        words ^= words >> np.uint64(32) ^ np.uint64(flip)
        return words.view(np.uint8)[offset % 8 :][:nbytes].tobytes()

    def _launch(self, flip: int, tally: int) -> None:
        task = struct.pack("5Q", self._memory.address, self.nbytes, self._key, flip, tally)
        with driver_errors():
            _gpu.run_kernel(self.device, self._kernel, BLOCKS, THREADS, task)

    def _stretches(self) -> Iterator[tuple[int, int]]:
        for start in range(0, self.nbytes, STRETCH_BYTES):
            yield start, min(STRETCH_BYTES, self.nbytes - start)
