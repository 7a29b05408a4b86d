"""Finds the data sets of an HDF5 file, and reads their chunks."""

import functools
from collections.abc import Collection, Sequence

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import Operation
from gpuio.chunked._files import FileChangedError, FileVersion, StoreFile, StoreFiles
from gpuio.chunked._pausing_file import call_with_file
from gpuio.chunked._store import ChunkStore, EncodedChunk, MetadataFile
from gpuio.formats import HDF5_SIGNATURE, hdf5, naming, quoted
from gpuio.formats.chunk_layout import ChunkIndex
from gpuio.transports import CachedFile, Source

METADATA_BLOCK_BYTES, OBJECT_METADATA_BLOCK_BYTES = 64 << 10, 1 << 20
"""Metadata is read in blocks of this size. A request to an object store is worth a larger one."""


class Hdf5Store(ChunkStore):
    def __init__(self, name: str, dataset: hdf5.Dataset, metadata: MetadataFile) -> None:
        super().__init__(layout := dataset.layout, metadata)
        self._name, self._dataset, self.is_chunked = name, dataset, dataset.is_chunked
        if layout.dtype == layout.result_dtype and not dataset.conversions:
            self.plain_offset = dataset.offset

    def files_of(self, indices: Sequence[ChunkIndex]) -> list[tuple[Source, range]]:
        return [(self.metadata.source, range(len(indices)))]

    def check_file(self, file: StoreFile | None) -> None:
        if not file or file.stamp != self.metadata.stamp:
            raise FileChangedError(self.metadata.source)

    async def read_chunks(
        self, op: Operation, files: StoreFiles, file: StoreFile, indices: Sequence[ChunkIndex]
    ) -> list[EncodedChunk | None]:
        dataset = self._dataset
        if dataset.values is not None:
            buffer = files.buffers.take(dataset.values.nbytes)
            memoryview(buffer)[:] = dataset.values.reshape(-1).view(np.uint8).data
            return [(buffer, 0, buffer.nbytes, dataset.codecs(0), b"")]
        found = self._find(file.size, indices)
        # Only the last block of a contiguous data set is short, and its padding is never used.
        sizes = [each.codecs.nbytes if each.is_padded else each.nbytes for each in found.values()]
        ranges = [(chunk.offset, chunk.nbytes) for chunk in found.values()]
        buffer, starts = await file.read_packed(ranges, sum(sizes) - sum(n for _, n in ranges))
        read = {
            index: (buffer, start, nbytes, chunk.codecs, chunk.codecs.native_decoder)
            for (index, chunk), start, nbytes in zip(found.items(), starts, sizes, strict=True)
        }
        return [read.get(index) for index in indices]

    def try_locate(
        self,
        files: StoreFiles,
        version: FileVersion,
        file: CachedFile,
        indices: Sequence[ChunkIndex],
    ) -> list[EncodedChunk | None] | None:
        if version.stamp != self.metadata.stamp or self._dataset.values is not None:
            return None
        located: dict[ChunkIndex, EncodedChunk] = {}
        for index, (offset, nbytes, codecs, is_padded) in self._find(
            file.revision.size, indices
        ).items():
            if is_padded and nbytes != codecs.nbytes:
                return None
            located[index] = file.reader, offset, nbytes, codecs, codecs.native_decoder
        return [located.get(index) for index in indices]

    def _find(
        self, file_bytes: int, indices: Sequence[ChunkIndex]
    ) -> dict[ChunkIndex, hdf5.StoredChunk]:
        found = {index: chunk for index in indices if (chunk := self._dataset.find(index))}
        for index, chunk in found.items():
            self._check_range(file_bytes, index, chunk.offset, chunk.nbytes, chunk.codecs)
        return found

    def damaged(self, index: ChunkIndex, how: str) -> FormatError:
        what = f"the chunk {index} of {quoted(self._name)}"
        return FormatError(f"{self.metadata.source.text}: {what} is damaged: {how}")


async def find_datasets(
    op: Operation, files: StoreFiles, source: Source, wanted: Collection[str] | None, search: bool
) -> tuple[dict[str, Hdf5Store], list[str]] | None:
    """Do as `hdf5.read_datasets`, as the child `op`. Return None if there is no HDF5 file."""
    async with files.opened(op, source) as file:
        if not file:
            return None
        ranges = [(offset, len(HDF5_SIGNATURE)) for offset in hdf5.signature_offsets(file.size)]
        for some in (ranges[:1], ranges[1:]):
            if HDF5_SIGNATURE in map(bytes, await file.read(some)):
                break
        else:
            return None
        is_object = files.transport.version_check_s is not None
        block_bytes = OBJECT_METADATA_BLOCK_BYTES if is_object else METADATA_BLOCK_BYTES
        read = functools.partial(hdf5.read_datasets, wanted=wanted, search=search)
        with naming(source.text):
            described, names = await call_with_file(op, file, read, block_bytes)
    metadata = MetadataFile(source, file.stamp, file.key, file.version)
    return {name: Hdf5Store(name, each, metadata) for name, each in described.items()}, names
