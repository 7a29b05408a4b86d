"""What a fetch asks of zarr and of HDF5."""

import abc
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from gpuio._base.errors import FormatError
from gpuio._core import CoroutineFunction, Operation, OperationGroup
from gpuio.chunked._files import FileVersion, StoreFile, StoreFiles
from gpuio.chunked._native import HostBuffer
from gpuio.formats.chunk_codecs import CodecChain
from gpuio.formats.chunk_layout import ChunkIndex, ChunkLayout
from gpuio.transports import CachedFile, Source

EncodedChunk: TypeAlias = tuple[object, int, int, CodecChain, bytes]
"""A chunk as it is stored: its place, its start and size in that, its codecs, and their
`native_decoder`. The place is a `HostBuffer`, or the `reader` of a `CachedFile`. This is a plain
tuple, because one is made for each chunk."""
ChunkContent: TypeAlias = EncodedChunk | HostBuffer | None
"""A chunk as it is stored, or its decoded bytes, or None if it was never written."""


class MetadataFile(NamedTuple):
    """The file that describes an array, as it was when it was read."""

    source: Source
    stamp: Hashable
    key: Hashable
    version: FileVersion | None


class ChunkStore(abc.ABC):
    """One array, as one version of its metadata describes it."""

    is_chunked = True
    """It is false for a contiguous data set, whose `layout` has chunks of gpuio's choice."""
    plain_offset: int | None = None
    """Where the array begins in the metadata's file, if it lies there just as a result does."""

    def __init__(self, layout: ChunkLayout, metadata: MetadataFile) -> None:
        self.layout, self.metadata = layout, metadata
        self.chunk_bytes, dtype = layout.chunk_bytes, layout.dtype
        self.fill_bytes = layout.fill_value.tobytes()
        self.swap_bytes = 0
        """If the byte order is not the host's, the size of each number within an element."""
        if dtype != layout.result_dtype:
            self.swap_bytes = {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)

    @abc.abstractmethod
    def files_of(self, indices: Sequence[ChunkIndex]) -> Sequence[tuple[Source, Sequence[int]]]:
        """Return the files that hold these chunks, each with the positions of its own."""

    @abc.abstractmethod
    async def read_chunks(
        self, op: Operation, files: StoreFiles, file: StoreFile, indices: Sequence[ChunkIndex]
    ) -> Sequence[EncodedChunk | None]:
        """Read chunks of one file. An unwritten one is None."""

    @abc.abstractmethod
    def try_locate(
        self,
        files: StoreFiles,
        version: FileVersion,
        file: CachedFile,
        indices: Sequence[ChunkIndex],
    ) -> Sequence[EncodedChunk | None] | None:
        """As `read_chunks`, but leave the chunks in the file. Return None if it must be opened."""

    @abc.abstractmethod
    def damaged(self, index: ChunkIndex, how: str) -> FormatError:
        """Return an error that names a chunk."""

    def check_file(self, file: StoreFile | None) -> None:  # noqa: B027
        """Raise FileChangedError if the metadata does not describe this version of a file."""

    def _check_range(
        self, file_bytes: int, index: ChunkIndex, offset: int, nbytes: int, codecs: CodecChain
    ) -> None:
        if nbytes > codecs.max_stored_bytes:
            raise self.damaged(index, f"its {nbytes} bytes are more than such a chunk can take")
        if not 0 <= offset <= file_bytes - nbytes:
            why = f"it goes on to byte {offset + nbytes}, but the file ends at {file_bytes}"
            raise self.damaged(index, why)


async def run_child(
    op: Operation, source: Source, function: CoroutineFunction, *args: object
) -> object:
    """Run `function(child, *args)`. If its target hangs, only the child is stuck."""
    async with OperationGroup(op) as group:
        child = group.start("read", (), function, *args, source=source.text)
    return child.result
