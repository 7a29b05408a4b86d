"""The work on a tile whose chunks have been read: decoding them, and filling the result."""

import threading
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio.chunked._native import Assembler, BufferPool, HostBuffer
from gpuio.chunked._staging import TileStaging
from gpuio.chunked._store import ChunkContent, ChunkStore, EncodedChunk
from gpuio.chunked._tiles import Tile
from gpuio.device import HOST
from gpuio.formats.chunk_layout import ChunkIndex


class TileJob:
    """One tile. Any number of threads call `work`, and then the last of them calls `finish`."""

    def __init__(
        self,
        store: ChunkStore,
        tile: Tile,
        indices: list[ChunkIndex],
        contents: list[ChunkContent],
        kept: list[HostBuffer | None],
        device: int | None,
        result: object,
    ) -> None:
        """Describe the work. The three lists have an item for each of the tile's chunks.

        `kept` has the buffers that are to get decoded chunks, and `result` keeps the result's
        memory alive. `device` is None if there is no result.
        """
        self._store, self._tile, self._indices, self._contents = store, tile, indices, contents
        self.device, self._result = device, result
        self.staging: TileStaging | None = None
        """For a GPU, this must be set before any thread works."""
        self.error: BaseException | None = None
        self.is_stopped = self.is_done = False
        self.on_done: Callable[[], None] | None = None
        self.thread_count = 0
        """How many threads are working on it. The threads' queue keeps this count."""

        # `_origin` is where position 0 of every dimension lies, from the start of the target.
        dimensions, self._origin, self.nbytes = tile.layout_in_target(device == HOST)
        self.encoded_count, self._needs_scratch = 0, False
        for content, buffer in zip(contents, kept, strict=True):
            if type(content) is tuple:
                self.encoded_count += 1
                self._needs_scratch |= buffer is None
        self._assembler = Assembler(
            dimensions, contents, kept, store.fill_bytes, store.swap_bytes, store.chunk_bytes
        )
        self.unclaimed = self._assembler.unclaimed
        self._target = tile.box.address if device == HOST else 0
        self._staging_lock = threading.Lock()

    @property
    def work_bytes(self) -> int:
        """The bytes that are to be decoded or copied."""
        return self.encoded_count * self._store.chunk_bytes + self.nbytes

    def work(self, buffers: BufferPool) -> None:
        """Decode and place chunks until each is claimed. Keep a failure in `error`."""
        try:
            if self.staging:
                with self._staging_lock:
                    self._target = self.staging.reserve(self.nbytes) + self._origin
            scratch = buffers.take(self._store.chunk_bytes) if self._needs_scratch else None
            work, target = self._assembler.work, self._target
            address = scratch.address if scratch else 0
            claimed = work(target, address)
            while claimed:
                claimed = work(target, address, claimed[0], self._decode(*claimed))
        except Exception as error:
            # The frames have arrays over the scratch memory, which is about to be freed.
            traceback.clear_frames(error.__traceback__)
            error.__context__, claimed = None, None
            self.error = self.error or error
            self.stop()

    def stop(self) -> None:
        """Leave out the chunks that no thread has begun."""
        self.is_stopped = True
        self._assembler.stop()

    def finish(self) -> None:
        """Copy the tile to its GPU, if it has one. Keep a failure in `error`."""
        try:
            if self.staging and not self.is_stopped:
                self.staging.upload(self._tile, len(self._store.fill_bytes))
        except Exception as error:
            self.error = error

    def _decode(self, number: int, out: memoryview) -> Any:
        chunk: EncodedChunk = self._contents[number]  # type: ignore[assignment]
        buffer, start, nbytes, codecs, _ = chunk
        try:
            data = np.frombuffer(memoryview(buffer), np.uint8, nbytes, start)
            return codecs.decode(data, np.frombuffer(out, np.uint8))
        except FormatError as error:
            raise self._store.damaged(self._indices[number], str(error)) from None
