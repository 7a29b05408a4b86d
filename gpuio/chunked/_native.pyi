"""The work for each chunk, in C: see csrc/module.c."""

from collections.abc import Sequence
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

@final
class Assembler:
    """Decodes a tile's chunks, and copies their elements to their places in a target."""

    def __new__(
        cls,
        dimensions: list[_Dimension],
        chunks: Sequence[tuple[HostBuffer, int, int, Any, int] | HostBuffer | None],
        kept: list[HostBuffer | None],
        fill_value: bytes,
        swap_bytes: int,
        chunk_bytes: int,
        /,
    ) -> Self:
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
        """

    def work(
        self, target: int, scratch: int, number: int = ..., decoded: Any = ..., /
    ) -> tuple[int, memoryview] | None:
        """Claim and finish chunks without the GIL, and return None once all are claimed.

        Several threads may call this at once, each with the address of its own `scratch` memory for
        one chunk. `target` is the address of position 0 in every dimension, or 0 to copy nothing.

        For a chunk that has no native decoder, or that fails in it, this returns its number and the
        memory to decode it into. The next call must then give that number and the decoded bytes.
        """

    def unclaimed(self) -> int:
        """Return the number of chunks that no thread has claimed."""

    def stop(self) -> None:
        """Let no thread claim another chunk."""
