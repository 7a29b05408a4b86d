"""What a fetch asks of zarr and of HDF5."""

import abc
import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gpuio._base.errors import FormatError
from gpuio._core import CoroutineFunction, Operation, OperationGroup
from gpuio.chunked._files import FileVersion, StoreFile, StoreFiles
from gpuio.formats.chunk_codecs import Bytes, CodecChain
from gpuio.formats.chunk_layout import ChunkIndex, ChunkLayout
from gpuio.transports import Source


class EncodedChunk(NamedTuple):
    data: Bytes
    codecs: CodecChain


class MetadataFile(NamedTuple):
    """The file that describes an array, as it was when it was read."""

    source: Source
    stamp: Hashable
    version: FileVersion | None


class ChunkStore(abc.ABC):
    """One array, as one version of its metadata describes it."""

    is_chunked = True
    """It is false for a contiguous data set, whose `layout` has chunks of gpuio's choice."""
    plain_offset: int | None = None
    """Where the array begins in the metadata's file, if it lies there just as a result does."""

    def __init__(self, layout: ChunkLayout, metadata: MetadataFile) -> None:
        self.layout, self.metadata = layout, metadata

    @abc.abstractmethod
    def files_of(
        self, indices: Sequence[ChunkIndex]
    ) -> Sequence[tuple[Source, Sequence[ChunkIndex]]]:
        """Return the files that hold these chunks, each with its own."""

    @abc.abstractmethod
    async def read_chunks(
        self,
        op: Operation,
        files: StoreFiles,
        file: StoreFile | None,
        indices: Sequence[ChunkIndex],
    ) -> Sequence[EncodedChunk | None]:
        """Read chunks of one file, which is None if it is missing. An unwritten one is None."""

    @abc.abstractmethod
    def damaged(self, index: ChunkIndex, how: str) -> FormatError:
        """Return an error that names a chunk."""

    def check_file(self, file: StoreFile | None) -> None:  # noqa: B027
        """Raise FileChangedError if the metadata does not describe this version of a file."""

    def _check_range(
        self, file: StoreFile, index: ChunkIndex, offset: int, nbytes: int, codecs: CodecChain
    ) -> None:
        if nbytes > codecs.max_stored_bytes:
            raise self.damaged(index, f"its {nbytes} bytes are more than such a chunk can take")
        if not 0 <= offset <= file.size - nbytes:
            why = f"it goes on to byte {offset + nbytes}, but the file ends at {file.size}"
            raise self.damaged(index, why)


@contextlib.contextmanager
def naming_failed_file(op: Operation) -> Iterator[None]:
    """The core puts an operation's source in its OSError, which must still name a child's file."""
    try:
        yield
    except OSError as error:
        op.source = error.filename or op.source
        raise


async def run_child(
    op: Operation, source: Source, function: CoroutineFunction, *args: object
) -> object:
    """Run `function(child, *args)`. If its target hangs, only the child is stuck."""
    async with OperationGroup(op) as group:
        child = group.start("read", (), function, *args, source=source.text)
    return child.result
