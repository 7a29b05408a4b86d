"""The work for each chunk, in C: see csrc/module.c."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

_Table: TypeAlias = NDArray[np.int64] | None
_Dimension: TypeAlias = tuple[list[tuple[Any, int, int, int]], int, int, _Table, _Table]

@final
class HostBuffer:
    """Writable bytes with the buffer protocol. They go back to their pool when this is freed."""

    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class BufferPool:
    """Keeps up to `max_idle_bytes` of dropped buffers for reuse. Any thread may use it.

    Up to `max_mappings` large buffers are mapped one by one. Further ones come from malloc.
    """

    def __init__(self, max_idle_bytes: int, max_mappings: int, /) -> None: ...
    @property
    def mapping_count(self) -> int: ...
    @property
    def idle_bytes(self) -> int: ...
    def take(self, nbytes: int, /) -> HostBuffer:
        """Return a buffer that holds any old bytes. Only one of just this size is reused."""

    def close(self) -> None:
        """Free the idle buffers, and keep no more. This may take long, without the GIL."""

class Assembler:
    """Decodes a tile's chunks, and copies their elements to their places in a target.

    A subclass has the methods `reserve` and `decode`, which the threads call. If one of them
    raises, the tile is stopped, and its attribute `error` is set.
    """

    def __init__(
        self,
        dimensions: list[_Dimension],
        chunks: Sequence[tuple[object, int, int, Any, bytes] | HostBuffer | None],
        kept: list[HostBuffer | None],
        fill_value: bytes,
        swap_bytes: int,
        chunk_bytes: int,
        target: int | None,
        /,
    ) -> None:
        """Describe a tile. The arguments must not change afterwards.

        Args:
            dimensions: Each has its `ChunkPart`s, the bytes from one element to the next in a chunk
                and in the target, and two tables for a list of points. Those give each point's
                offset in its chunk, and its position in the target if that is not its own.
            chunks: A list with a `ChunkContent` for each combination of the parts, in C order.
            kept: For each encoded chunk, the buffer that is to get its decoded bytes, if any.
            fill_value: One element, as it would be stored.
            swap_bytes: The size of the groups of bytes whose order is reversed, or 0.
            chunk_bytes: The size of a decoded chunk.
            target: The address of position 0 in every dimension, or 0 to copy nothing, or None to
                have each thread call `reserve` for it.
        """

    @property
    def chunk_count(self) -> int: ...
    @property
    def encoded_count(self) -> int: ...
    @property
    def is_stopped(self) -> bool:
        """Whether chunks may have been left out."""

    @property
    def has_missed(self) -> bool:
        """Whether it has stopped because a chunk could not be read from the page cache."""

    def copy(self) -> None:
        """Do all the work within this call, for a tile with a target and no encoded chunk."""

    def stop(self) -> None:
        """Let no thread claim another chunk."""

@final
class TileQueue:
    """The tiles that wait for a thread, or that threads are working on. Any thread may use it."""

    def __new__(cls, max_threads: int, /) -> Self: ...
    def add(self, tile: Assembler, thread_count: int, /) -> int:
        """Queue a tile that is worth so many threads, and wake those that are idle.

        Return how many more threads the caller must have call `serve`.
        """

    def remove(self, tile: Assembler, /) -> bool:
        """Take a tile out of the queue. Return False if a thread has begun it."""

    def serve(self, linger_s: float, on_finished: Callable[[list[Any]], None], /) -> None:
        """Work on tiles without the GIL, until there has been none for `linger_s`.

        `on_finished` is called with tiles whose memory no thread touches any more.
        """

    def close(self) -> None:
        """Let `serve` return as soon as it has nothing to do."""
