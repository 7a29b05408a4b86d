"""The work on a tile whose chunks have been found: decoding them, and filling the result."""

import threading
import traceback
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import Operation
from gpuio.chunked._native import Assembler, BufferPool, HostBuffer
from gpuio.chunked._staging import MIN_PINNED_BYTES, StagingPool, TileStaging
from gpuio.chunked._store import ChunkContent, ChunkStore, EncodedChunk
from gpuio.chunked._tiles import Tile
from gpuio.device import HOST
from gpuio.formats.chunk_layout import ChunkIndex


class ReadTarget(NamedTuple):
    """Where a read's results go."""

    device: int | None
    """It is None for a prefetch."""
    keep: object
    """This keeps their memory alive."""
    use_cache: bool
    """Whether the decoded chunks may be kept. Those that are cached are used in any case."""


class TileJob(Assembler):
    """One tile. Any number of threads work on its chunks, and then one of them calls `finish`."""

    error: BaseException | None = None
    is_done = False
    _staging: TileStaging | None = None
    _small_tile: HostBuffer | None = None
    """A small tile for a GPU is put together here, and needs no staging until it is copied."""

    def __init__(
        self,
        op: Operation,
        store: ChunkStore,
        tile: Tile,
        indices: list[ChunkIndex],
        contents: list[ChunkContent],
        kept: list[HostBuffer | None],
        target: ReadTarget,
        buffers: BufferPool,
        stagings: StagingPool,
    ) -> None:
        """Describe the work. The three lists have an item for each of the tile's chunks.

        `kept` has the buffers that are to get decoded chunks.
        """
        self.op, self._store, self._tile = op, store, tile
        self._device, self._keep = target.device, target.keep
        self._indices, self._contents, self.kept = indices, contents, kept
        self._stagings = stagings
        # `_origin` is where position 0 of every dimension lies, from the start of the memory.
        dimensions, self._origin, self.nbytes = tile.layout_in_target(target.device == HOST)
        address: int | None
        if target.device is None:
            address = 0
        elif target.device == HOST:
            address = tile.box.address
        elif self.nbytes < MIN_PINNED_BYTES:
            self._small_tile = buffers.take(self.nbytes)
            address = self._small_tile.address + self._origin
        else:
            address, self._staging_lock = None, threading.Lock()
        element = store.fill_bytes, store.swap_bytes
        super().__init__(dimensions, contents, kept, *element, store.chunk_bytes, address)

    @property
    def is_for_gpu(self) -> bool:
        return self._device not in (None, HOST)

    @property
    def work_bytes(self) -> int:
        """The bytes that are to be decoded or copied."""
        return self.encoded_count * self._store.chunk_bytes + self.nbytes

    def reserve(self) -> int:
        """On each thread that works on a large tile for a GPU: return the target's address."""
        assert self._device is not None
        with self._staging_lock:
            self._staging = self._staging or self._stagings.take(self._device)
            return self._staging.reserve(self.nbytes) + self._origin

    def decode(self, number: int, stored: memoryview, out: memoryview) -> Any:
        """On a thread: return the bytes of a chunk that has no native decoder, or fails in it."""
        chunk: EncodedChunk = self._contents[number]  # type: ignore[assignment]
        try:
            return chunk[3].decode(np.frombuffer(stored, np.uint8), np.frombuffer(out, np.uint8))
        except FormatError as error:
            failure: Exception = self._store.damaged(self._indices[number], str(error))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            error.__context__, failure = None, error
        del chunk, stored, out  # No frame may keep a view of the thread's memory, which is reused.
        raise failure

    def finish(self) -> None:
        """Copy the tile to its GPU, if it has one, and let go of the result.

        A failure is kept in `error`.
        """
        if self.is_for_gpu:
            try:
                self._upload()
            except Exception as error:
                self.error = error
        # The thread may hold this tile for longer than the application waits to resize its buffer.
        self._keep = self._staging = None

    def _upload(self) -> None:
        assert self._device is not None
        staging = self._staging or self._stagings.take(self._device)
        if not self.is_stopped:
            staging.upload(self._tile, self._small_tile)
        if not self.error:
            self._stagings.give_back(staging)
