"""Computes CRC-32, as zlib and zip have it, where the bytes are.

A kernel does that on a GPU that gpuio has kernels for. The bytes of any other GPU are copied to the
host. csrc/crc32.h explains *terms*, which let a message be checksummed in pieces, in any order.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime.thread_pool import Errands
from gpuio.device import _gpu
from gpuio.device._allocations import Pages, PinnedPages
from gpuio.device._errors import driver_errors
from gpuio.device._kernels import has_kernels, read_ptx
from gpuio.device._vendors import HOST

Crc32Pieces = NDArray[np.int64]
"""A row for each piece: its address, its size, and how many bytes follow it in its message."""

HOST_PART_BYTES = 16 << 20
KERNEL_PART_BYTES = 1 << 30
"""A part of either size takes about a millisecond."""
MIN_HOST_PARTS, MIN_HOST_PART_BYTES = 4, 2 << 20
"""Fewer bytes are cut into smaller parts, so that several threads share them."""
MAX_PART_PIECES = 8192
KERNEL_THREADS = 2
"""While one of these threads waits for its kernel, the other can prepare the next."""


def uses_crc32_kernel(device: int) -> bool:
    return device != HOST and has_kernels(device)


def crc32_parts(device: int, pieces: Crc32Pieces) -> Iterator[tuple[int, Crc32Pieces]]:
    """Cut pieces into parts for `Crc32Pool.terms`. Yield each with the row of its first piece.

    A piece may be shared among several parts. Its term is then the XOR of its terms in those.
    """
    if uses_crc32_kernel(device):
        return _parts(pieces, KERNEL_PART_BYTES)
    share = max(-(-int(pieces[:, 1].sum()) // MIN_HOST_PARTS), MIN_HOST_PART_BYTES)
    return _parts(pieces, min(share, HOST_PART_BYTES))


def _parts(pieces: Crc32Pieces, max_bytes: int) -> Iterator[tuple[int, Crc32Pieces]]:
    for first_row in range(0, len(pieces), MAX_PART_PIECES):
        some = pieces[first_row : first_row + MAX_PART_PIECES]
        ends = some[:, 1].cumsum()
        if (nbytes := ends.item(-1)) <= max_bytes:
            yield first_row, some
            continue
        for start in range(0, nbytes, max_bytes):
            end = min(start + max_bytes, nbytes)
            first, last = ends.searchsorted((start + 1, end)).tolist()
            part = some[first : last + 1].copy()
            before, after = start - (ends.item(first) - part.item(0, 1)), ends.item(last) - end
            part[0] += before, -before, 0
            part[-1] += 0, -after, after
            yield first_row + first, part


class _Launcher:
    """What one thread needs to run the kernel on one GPU."""

    def __init__(self, gpu: int) -> None:
        self._table = Pages(_gpu.CRC32_TABLE_BYTES)
        self._table.exclude_from_forks()
        self.pinned = PinnedPages(self._table, gpu)
        self.handles = *_load_kernel(gpu), self._table.address, self.pinned.address


class Crc32Pool:
    """One context's threads for checksums, and the pinned memory of their kernels."""

    def __init__(self, threads: int) -> None:
        self._host_threads, self._kernel_threads = Errands(threads), Errands(KERNEL_THREADS)
        self._idle: dict[int, list[_Launcher]] = {}

    def threads_for(self, device: int) -> Errands:
        """Return the pool in which to call `terms`."""
        return self._kernel_threads if uses_crc32_kernel(device) else self._host_threads

    def terms(self, device: int, part: Crc32Pieces) -> NDArray[np.uint32]:
        """Return the term of each piece of a part. This blocks, and any thread may call it."""
        with driver_errors():
            if device == HOST:
                return np.frombuffer(_gpu.crc32_on_host(part.tobytes()), np.uint32)
            if not has_kernels(device) or not (launcher := self._take_launcher(device)):
                return _terms_through_host(device, part)
            terms = _gpu.crc32_on_gpu(device, launcher.handles, part.tobytes())
        self._idle.setdefault(device, []).append(launcher)
        return np.frombuffer(terms, np.uint32)

    def close(self) -> None:
        """End the threads and unpin the memory. This waits for the GPUs' running kernels."""
        self._host_threads.close()
        self._kernel_threads.close()
        idle, self._idle = self._idle, {}
        for launchers in list(idle.values()):
            for launcher in launchers:
                launcher.pinned.unpin()

    def _take_launcher(self, gpu: int) -> _Launcher | None:
        """Return None if the driver refuses to pin memory, or to compile the kernel."""
        with contextlib.suppress(LookupError):
            return self._idle[gpu].pop()
        with contextlib.suppress(OSError):
            return _Launcher(gpu)
        return None


@functools.cache
def _load_kernel(gpu: int) -> tuple[int, int]:
    """Return the kernel and its stream, whose priority lets it pass the application's kernels."""
    with driver_errors():
        kernel = _gpu.load_kernel(gpu, read_ptx("crc32_kernel"), "gpuio_crc32")
        return kernel, _gpu.create_stream(gpu, True)


def _terms_through_host(gpu: int, pieces: Crc32Pieces) -> NDArray[np.uint32]:
    terms = np.zeros(len(pieces), np.uint32)
    for first, part in _parts(pieces, HOST_PART_BYTES):
        rows = np.flatnonzero(part[:, 1])  # An empty piece may have no address.
        if rows.size:
            part = part[rows]
            ends = part[:, 1].cumsum()
            copy = np.empty(ends.item(-1), np.uint8)
            _gpu.copy_pieces(gpu, np.stack((part[:, 0], ends)).tobytes(), copy.ctypes.data, False)
            part[:, 0] = copy.ctypes.data + ends - part[:, 1]
            terms[first + rows] ^= np.frombuffer(_gpu.crc32_on_host(part.tobytes()), np.uint32)
    return terms
