"""The pinned memory in which a tile is put together for a GPU, and its way to the result.

A tile crosses the bus in one copy. If it is not contiguous in the result, a kernel then moves its
runs to their places.
"""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuio._runtime.gil import paced_slices
from gpuio.chunked._native import HostBuffer
from gpuio.chunked._runs import Integers
from gpuio.chunked._tiles import MAX_TILE_BYTES, Points, Tile
from gpuio.device import (
    Pages,
    PermutedPieces,
    PinnedPages,
    Scratch,
    ScratchSize,
    copy_in,
    permute,
    permutes_by_kernel,
    start_permuting,
    wait_for_sync_points,
    wrap_address,
)
from gpuio.formats.chunk_codecs import Bytes

MIN_PINNED_BYTES = 256 << 10
"""A smaller tile is copied from pageable memory."""
RUNS_PER_COPY = 1 << 15
_IN_ORDER = np.array([1 << 62, 0], np.int64).tobytes()
"""This is the permutation of a contiguous row, as gpuio/device/csrc/permutation.h defines it."""


class TileStaging:
    """Memory for one tile at a time. It is kept for the next, because pinning is slow."""

    def __init__(self, device: int, allocate: Callable[[ScratchSize], Scratch]) -> None:
        self.device, self._allocate = device, allocate
        self._data, self._address = np.empty(0, np.uint8), 0
        self._pinned: PinnedPages | None = None
        self._scratch: Scratch | None = None

    @property
    def is_oversized(self) -> bool:
        return self._data.size > MAX_TILE_BYTES

    def reserve(self, nbytes: int) -> int:
        """Return the address of room for a tile. This may block."""
        if self._data.size < nbytes:
            pages = Pages(_rounded(nbytes))
            self._data = wrap_address(pages.address, (pages.nbytes,), False, keep=pages)
            self._address, self._pinned = pages.address, None
            pages.exclude_from_forks()
            with contextlib.suppress(OSError):  # Pageable memory is only slower.
                self._pinned = PinnedPages(pages, self.device)
        return self._address

    def upload(self, tile: Tile, elsewhere: HostBuffer | None) -> None:
        """Copy a tile to its place in the result. It lies in C order, here or else `elsewhere`.

        This blocks.
        """
        data = np.frombuffer(memoryview(elsewhere), np.uint8) if elsewhere else self._data
        addresses, run_bytes = _runs_of(tile)
        if isinstance(addresses, int):
            return copy_in(self.device, addresses, data[:run_bytes])
        for some in paced_slices(addresses.size, RUNS_PER_COPY):
            self._scatter(data[some.start * run_bytes : some.stop * run_bytes], addresses[some])

    def _scatter(self, data: Bytes, addresses: Integers) -> None:
        """Copy equal runs, which lie end to end in `data`, to these addresses on the GPU."""
        if addresses.size == 1:
            return copy_in(self.device, addresses.item(0), data)
        table = np.zeros((3, addresses.size), np.int64)
        table[0], table[1] = addresses, np.arange(1, addresses.size + 1)
        table[1] *= data.size // addresses.size
        pieces = PermutedPieces(self.device, table, bytearray(_IN_ORDER), 0)
        device, data_bytes, table_bytes = pieces.scratch_size
        has = self._scratch.size if self._scratch else ScratchSize(device, 0, 0)
        if not self._scratch or has.data_bytes < data_bytes or has.table_bytes < table_bytes:
            data_bytes = _rounded(max(data_bytes, has.data_bytes))
            table_bytes = table_bytes and _rounded(max(table_bytes, has.table_bytes))
            self._scratch = self._allocate(ScratchSize(device, data_bytes, table_bytes))
        copy_in(device, self._scratch.address, data)
        if permutes_by_kernel(self.device):
            wait_for_sync_points([start_permuting(pieces, self._scratch, True)])
        else:
            permute(pieces, self._scratch, True)


class StagingPool:
    """The idle stagings of each GPU. Any thread may use it."""

    def __init__(self, allocate: Callable[[ScratchSize], Scratch]) -> None:
        self._allocate = allocate
        self._idle = collections.defaultdict[int, list[TileStaging]](list)

    def take(self, device: int) -> TileStaging:
        try:
            return self._idle[device].pop()
        except IndexError:
            return TileStaging(device, self._allocate)

    def give_back(self, staging: TileStaging) -> None:
        if not staging.is_oversized:
            self._idle[staging.device].append(staging)

    def clear(self) -> None:
        self._idle.clear()


def _rounded(nbytes: int) -> int:
    """Round a small size up to a power of two, so that memory is seldom made anew."""
    return nbytes if nbytes > MAX_TILE_BYTES else 1 << max(nbytes - 1, 1).bit_length()


def _runs_of(tile: Tile) -> tuple[int | Integers, int]:
    """Return where a tile's contiguous runs begin in the result, in its C order, and their size."""
    addresses: Any = tile.box.address
    stride = run_bytes = tile.box.item_bytes
    is_in_run = True
    for dimension, parts in zip(reversed(tile.box.dimensions), reversed(tile.parts), strict=True):
        (_, start, _, _), (_, _, stop, _) = parts[0], parts[-1]
        if isinstance(dimension, Points):
            addresses = (dimension.order[start:stop, None] * stride + addresses).reshape(-1)
            is_in_run = False
        elif is_in_run:
            addresses += start * stride
            run_bytes *= stop - start
            is_in_run = stop - start == dimension.length
        else:
            addresses = (np.arange(start, stop)[:, None] * stride + addresses).reshape(-1)
        stride *= dimension.length
    return addresses, run_bytes
