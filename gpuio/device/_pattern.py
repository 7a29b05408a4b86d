"""A buffer that holds a test pattern, for `gpuio check` and `doctor`. It needs no framework."""

import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuio.device import _gpu
from gpuio.device._allocations import GpuMemory, Pages
from gpuio.device._arrays import wrap_address
from gpuio.device._copies import copy_in, copy_out
from gpuio.device._errors import driver_errors
from gpuio.device._kernels import has_kernels, read_ptx
from gpuio.device._vendors import HOST

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
ALL_BITS = (1 << 64) - 1
PATTERN_STEP_BYTES = 1 << 18
KERNEL_BLOCKS, KERNEL_THREADS = 1024, 256
KERNEL_RESULT = struct.Struct("2Q")


class Mismatch(NamedTuple):
    """The offset of the first wrong byte, and the number of wrong bytes."""

    offset: int
    nbytes: int


class PatternBuffer:
    """Memory on a device, which can be filled with the pattern of csrc/pattern.h and compared.

    Each buffer has its own random key, so bytes left from an earlier run are detected. A kernel
    does the work on a GPU that gpuio has kernels for. Otherwise the host does.
    """

    def __init__(self, nbytes: int, device: int) -> None:
        self.nbytes, self.device = nbytes, device
        self._key = int.from_bytes(os.urandom(8)) >> 1
        self._memory = Pages(nbytes) if device == HOST else GpuMemory(nbytes, device)
        self._by_kernel = device != HOST and has_kernels(device)
        if self._by_kernel:
            self._result = GpuMemory(KERNEL_RESULT.size, device)
            with driver_errors():
                self._kernel = _gpu.load_kernel(device, read_ptx("pattern_kernel"), "gpuio_pattern")

    def buffer(self, nbytes: int | None = None) -> Any:
        """Return the first `nbytes` of the memory, or all of it, as a buffer for a request."""
        length = self.nbytes if nbytes is None else min(nbytes, self.nbytes)
        return wrap_address(self._memory.address, (length,), self.device != HOST, keep=self._memory)

    def fill(self, inverted: bool = False) -> None:
        """Write the pattern, or if `inverted` its complement, in which every byte is wrong."""
        for _ in self.fill_in_steps(inverted):
            pass

    def fill_in_steps(self, inverted: bool = False) -> Iterator[None]:
        """Do what `fill` does, but yield after each step that the host makes."""
        flip = ALL_BITS if inverted else 0
        if self._by_kernel:
            return self._launch(flip, 0)
        for start, nbytes in self._host_steps():
            copy_in(self.device, self._memory.address + start, self.expected(start, nbytes, flip))
            yield

    def mismatch(self) -> Mismatch | None:
        """Compare the memory with the pattern. Return None if they are equal."""
        first, count = ALL_BITS, 0
        if not self._by_kernel:
            for start, nbytes in self._host_steps():
                found = np.frombuffer(self.found(start, nbytes), np.uint8)
                expected = np.frombuffer(self.expected(start, nbytes), np.uint8)
                if (wrong := found != expected).any():
                    first, count = min(first, start + int(wrong.argmax())), count + int(wrong.sum())
        else:
            copy_in(self.device, self._result.address, KERNEL_RESULT.pack(first, count))
            self._launch(0, self._result.address)
            first, count = KERNEL_RESULT.unpack(
                copy_out(self.device, self._result.address, KERNEL_RESULT.size)
            )
        return Mismatch(first, count) if count else None

    def found(self, offset: int, nbytes: int) -> bytes:
        """Return the bytes that a range of the memory holds."""
        return copy_out(self.device, self._memory.address + offset, nbytes)

    def expected(self, offset: int, nbytes: int, flip: int = 0) -> bytes:
        """Return the bytes that a range should hold. This mirrors `pattern_word` in C."""
        words = np.arange(offset // 8, (offset + nbytes + 7) // 8, dtype=np.uint64)
        words = (words + np.uint64(self._key)) * MULTIPLIER
        words ^= words >> np.uint64(32) ^ np.uint64(flip)
        return words.view(np.uint8)[offset % 8 :][:nbytes].tobytes()

    def _launch(self, flip: int, result_address: int) -> None:
        task = struct.pack("5Q", self._memory.address, self.nbytes, self._key, flip, result_address)
        with driver_errors():
            _gpu.run_kernel(self.device, self._kernel, KERNEL_BLOCKS, KERNEL_THREADS, task)

    def _host_steps(self) -> Iterator[tuple[int, int]]:
        for start in range(0, self.nbytes, PATTERN_STEP_BYTES):
            yield start, min(PATTERN_STEP_BYTES, self.nbytes - start)
