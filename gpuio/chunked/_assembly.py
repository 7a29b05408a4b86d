"""The work of a tile's thread: it decodes the chunks, and copies their parts into the result.

For a GPU, the tile is put together in pinned memory, and crosses the bus in one copy. If it is not
contiguous in the result, a kernel then moves its runs to their places.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced_slices
from gpuio.chunked._runs import Integers
from gpuio.chunked._store import ChunkStore, EncodedChunk
from gpuio.chunked._tiles import ChunkPart, Points, Tile
from gpuio.device import (
    HOST,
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
from gpuio.formats.chunk_layout import ChunkIndex

MAX_TILE_BYTES = 8 << 20
"""A tile is larger only if a single chunk is."""
MIN_PINNED_BYTES = 256 << 10
RUNS_PER_COPY = 1 << 15
_IN_ORDER = np.array([1 << 62, 0], np.int64).tobytes()
"""This is the permutation of a contiguous row, as gpuio/device/csrc/permutation.h defines it."""

ChunkContent = EncodedChunk | Bytes | None
"""A chunk as it was read, or its decoded bytes, or None if it was never written."""


class Workspace:
    """The memory that one thread uses for a tile. It is kept, so that its pages stay mapped."""

    def __init__(self, device: int, allocate: Callable[[ScratchSize], Scratch]) -> None:
        self._device, self._allocate = device, allocate
        self._chunk = self._tile = np.empty(0, np.uint8)
        self._pinned: PinnedPages | None = None
        self._scratch: Scratch | None = None

    @property
    def is_oversized(self) -> bool:
        return max(self._chunk.size, self._tile.size) > 2 * MAX_TILE_BYTES

    def for_chunk(self, nbytes: int) -> Bytes:
        if self._chunk.size < nbytes:
            self._chunk = np.empty(nbytes, np.uint8)
        return self._chunk[:nbytes]

    def for_tile(self, nbytes: int) -> Bytes:
        if self._tile.size < nbytes:
            pages = Pages(_rounded(nbytes))
            self._tile = wrap_address(pages.address, (pages.nbytes,), False, keep=pages)
            self._pinned = None
            pages.exclude_from_forks()
            if nbytes >= MIN_PINNED_BYTES:
                with contextlib.suppress(OSError):  # Pageable memory is only slower.
                    self._pinned = PinnedPages(pages, self._device)
        return self._tile[:nbytes]

    def scatter(self, data: Bytes, addresses: Integers) -> None:
        """Copy equal runs, which lie end to end in `data`, to these addresses on the GPU."""
        if addresses.size == 1:
            return copy_in(self._device, addresses.item(0), data)
        table = np.zeros((3, addresses.size), np.int64)
        table[0], table[1] = addresses, np.arange(1, addresses.size + 1)
        table[1] *= data.size // addresses.size
        pieces = PermutedPieces(self._device, table, bytearray(_IN_ORDER), 0)
        device, data_bytes, table_bytes = pieces.scratch_size
        has = self._scratch.size if self._scratch else ScratchSize(device, 0, 0)
        if not self._scratch or has.data_bytes < data_bytes or has.table_bytes < table_bytes:
            data_bytes = _rounded(max(data_bytes, has.data_bytes))
            table_bytes = table_bytes and _rounded(max(table_bytes, has.table_bytes))
            self._scratch = self._allocate(ScratchSize(device, data_bytes, table_bytes))
        copy_in(device, self._scratch.address, data)
        if permutes_by_kernel(self._device):
            wait_for_sync_points([start_permuting(pieces, self._scratch, True)])
        else:
            permute(pieces, self._scratch, True)


def _rounded(nbytes: int) -> int:
    """Round a small size up to a power of two, so that memory is seldom made anew."""
    return nbytes if nbytes > MAX_TILE_BYTES else 1 << max(nbytes - 1, 1).bit_length()


class TileJob(NamedTuple):
    """One tile, whose chunks have been read."""

    store: ChunkStore
    tile: Tile
    parts: dict[ChunkIndex, list[tuple[ChunkPart, ...]]]
    contents: dict[ChunkIndex, ChunkContent]
    device: int | None
    """It is None if there is no result, and the chunks are only to be decoded."""
    keeps_chunks: bool
    result: object
    """This keeps the result's memory alive."""

    def run(self, workspace: Workspace) -> dict[ChunkIndex, Bytes]:
        """Fill the tile's place in the result. With `keeps_chunks`, return what was decoded."""
        box, layout = self.tile.box, self.store.layout
        # NumPy would copy a record field by field, and leave out its padding.
        as_bytes = np.dtype(f"V{layout.dtype.itemsize}") if layout.dtype.names else None
        stored_dtype, dtype = as_bytes or layout.dtype, as_bytes or layout.result_dtype
        stored_shape = (1, *(layout.chunk_shape[axis] for axis in layout.axis_order))
        stored_order = [0, *(axis + 1 for axis in layout.axis_order)]
        to_box_order = [stored_order.index(axis) for axis in box.axis_order]
        long_axes = [axis for axis in to_box_order if stored_shape[axis] > 1]
        is_stored_as_needed = stored_dtype == dtype and long_axes == sorted(long_axes)
        chunk_bytes, kept = layout.chunk_bytes, {}

        with self._target(workspace, dtype) as (target, place_of):
            for index, content in self.contents.items():
                uses = self.parts[index] if self.device is not None else []
                if isinstance(content, EncodedChunk):
                    out = None
                    if self.keeps_chunks:
                        out = kept[index] = np.empty(chunk_bytes, np.uint8)
                    elif is_stored_as_needed and len(uses) == 1 and _goes_forward(uses[0]):
                        place = target[place_of(uses[0])]
                        if place.nbytes == chunk_bytes and place.flags.c_contiguous:
                            out, uses = place.reshape(-1).view(np.uint8), []
                    if out is None:
                        content = self._decode(index, content, workspace.for_chunk(chunk_bytes))
                    elif (content := self._decode(index, content, out)) is not out:
                        out[:] = content
                for parts in uses:
                    if content is None:
                        target[place_of(parts)] = layout.fill_value.view(stored_dtype)
                    else:
                        chunk = content.view(stored_dtype).reshape(stored_shape)
                        inside = tuple([key for part in parts for key in part.inside])
                        target[place_of(parts)] = chunk.transpose(to_box_order)[inside]
        return kept

    def _decode(self, index: ChunkIndex, chunk: EncodedChunk, out: Bytes) -> Bytes:
        try:
            return chunk.codecs.decode(chunk.data, out)
        except FormatError as error:
            raise self.store.damaged(index, str(error)) from None

    @contextlib.contextmanager
    def _target(
        self, workspace: Workspace, dtype: np.dtype[Any]
    ) -> Iterator[tuple[NDArray[Any], Callable[[tuple[ChunkPart, ...]], tuple[Any, ...]]]]:
        """Give the array to copy into, and a function for the key of some parts' place in that."""
        tile, box = self.tile, self.tile.box
        if self.device is None:
            yield np.empty(0), tuple
        elif self.device == HOST:
            orders = [each.order if isinstance(each, Points) else None for each in box.dimensions]

            def place_in_result(parts: tuple[ChunkPart, ...]) -> tuple[Any, ...]:
                return tuple(
                    slice(part.start, part.stop) if order is None else order[part.start : part.stop]
                    for part, order in zip(parts, orders, strict=True)
                )

            data = wrap_address(box.address, (math.prod(box.shape) * dtype.itemsize,), False)
            yield data.view(dtype).reshape(box.shape), place_in_result
        else:
            firsts = [some[0].start for some in tile.parts]

            def place_in_tile(parts: tuple[ChunkPart, ...]) -> tuple[Any, ...]:
                pairs = zip(parts, firsts, strict=True)
                return tuple(
                    [slice(part.start - first, part.stop - first) for part, first in pairs]
                )

            data = workspace.for_tile(math.prod(tile.shape) * dtype.itemsize)
            yield data.view(dtype).reshape(tile.shape), place_in_tile
            addresses = _run_addresses(tile, dtype.itemsize)
            run_bytes = data.size // addresses.size
            for some in paced_slices(addresses.size, RUNS_PER_COPY):
                runs = data[some.start * run_bytes : some.stop * run_bytes]
                workspace.scatter(runs, addresses[some])


def _goes_forward(parts: tuple[ChunkPart, ...]) -> bool:
    return all(type(key := part.inside[0]) is slice and key.step == 1 for part in parts)


def _run_addresses(tile: Tile, item_bytes: int) -> Integers:
    """Return where each of a tile's contiguous runs begins in the result, in the tile's C order."""
    addresses, stride, is_in_run = np.array([tile.box.address], np.int64), item_bytes, True
    for dimension, parts in zip(reversed(tile.box.dimensions), reversed(tile.parts), strict=True):
        start, stop = parts[0].start, parts[-1].stop
        if isinstance(dimension, Points):
            addresses = (dimension.order[start:stop, None] * stride + addresses).reshape(-1)
            is_in_run = False
        elif is_in_run:
            addresses += start * stride
            is_in_run = stop - start == dimension.length
        else:
            addresses = (np.arange(start, stop)[:, None] * stride + addresses).reshape(-1)
        stride *= dimension.length
    return addresses
