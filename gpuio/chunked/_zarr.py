"""Finds the arrays of a zarr folder, and reads their chunks."""

import collections
import functools
import operator
import posixpath
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

from gpuio._base.errors import FormatError
from gpuio._base.source import file_in
from gpuio._core import Operation, OperationGroup, io_ops
from gpuio.chunked._files import FileVersion, StoreFile, StoreFiles
from gpuio.chunked._store import ChunkStore, EncodedChunk, MetadataFile, run_child
from gpuio.formats import naming, quoted, zarr
from gpuio.formats.chunk_layout import ChunkIndex
from gpuio.transports import CachedFile, Capability, Source

MAX_QUICK_BYTES = 256 << 10
"""A larger index is decoded on a thread."""
KEPT_SOURCES = 256
MAX_INFLIGHT_NODES = 16
MAX_GROUP_DEPTH = 32


class ZarrStore(ChunkStore):
    def __init__(self, folder: Source, array: zarr.ZarrArray, metadata: MetadataFile) -> None:
        super().__init__(array.layout, metadata)
        self._array = array
        self._source = functools.lru_cache(KEPT_SOURCES)(
            lambda file_index: file_in(folder, array.file_name(file_index))
        )

    def files_of(self, indices: Sequence[ChunkIndex]) -> list[tuple[Source, list[int]]]:
        by_file: dict[ChunkIndex, list[int]] = collections.defaultdict(list)
        for number, file_index in enumerate(map(self._file_index, indices)):
            by_file[file_index].append(number)
        return [(self._source(file_index), some) for file_index, some in by_file.items()]

    async def read_chunks(
        self, op: Operation, files: StoreFiles, file: StoreFile, indices: Sequence[ChunkIndex]
    ) -> list[EncodedChunk | None]:
        table = None
        if sharding := self._array.sharding:
            table = files.known.get((self, file.version))
            if table is None:
                table = await self._read_shard_index(op, files, file, sharding)
        chunks = self._locate(table, None, file.size, indices)
        buffer, starts = await file.read_packed([each[1:3] for each in chunks if each])
        take_start = iter(starts).__next__
        return [each and (buffer, take_start(), *each[2:]) for each in chunks]

    def try_locate(
        self,
        files: StoreFiles,
        version: FileVersion,
        file: CachedFile,
        indices: Sequence[ChunkIndex],
    ) -> list[EncodedChunk | None] | None:
        table = None
        if self._array.sharding and (table := files.known.get((self, version))) is None:
            return None
        return self._locate(table, file.reader, file.revision.size, indices)

    def _locate(
        self, table: Any, place: object, file_bytes: int, indices: Sequence[ChunkIndex]
    ) -> list[EncodedChunk | None]:
        """Find chunks in their file. `table` is a shard's index."""
        codecs, sharding = self._array.codecs, self._array.sharding
        chunks: list[EncodedChunk | None] = []
        for index in indices:
            offset, nbytes = 0, file_bytes
            if sharding:
                offset, nbytes = table[tuple(map(operator.mod, index, sharding.counts))].tolist()
            if (offset, nbytes) == zarr.NO_CHUNK:
                chunks.append(None)
            else:
                self._check_range(file_bytes, index, offset, nbytes, codecs)
                chunks.append((place, offset, nbytes, codecs, codecs.native_decoder))
        return chunks

    def damaged(self, index: ChunkIndex, how: str) -> FormatError:
        source = self._source(self._file_index(index))
        return FormatError(f"{source.text}: the chunk {index} is damaged: {how}")

    def _file_index(self, index: ChunkIndex) -> ChunkIndex:
        if not (sharding := self._array.sharding):
            return index
        return tuple(map(operator.floordiv, index, sharding.counts))

    async def _read_shard_index(
        self, op: Operation, files: StoreFiles, file: StoreFile, sharding: zarr.Sharding
    ) -> Any:
        nbytes = sharding.index_codecs.max_stored_bytes
        with naming(f"{file.source.text}: the shard's index is damaged"):
            if file.size < nbytes:
                raise FormatError(f"it takes {nbytes} bytes, but the file has {file.size}")
            (data,) = await file.read(
                [(0 if sharding.is_index_first else file.size - nbytes, nbytes)]
            )
            decode = functools.partial(sharding.decode_index, data)
            table = decode() if nbytes <= MAX_QUICK_BYTES else await op.run_in_thread(decode)
        if file.version:
            files.known.put((self, file.version), table, nbytes)
        return table


class ZarrNode(NamedTuple):
    """An array or a group."""

    folder: Source
    document: zarr.Document
    metadata: MetadataFile

    @property
    def is_array(self) -> bool:
        return zarr.is_array(self.document)


class ZarrFinder:
    """Reads the metadata of one folder and of those within it."""

    def __init__(self, files: StoreFiles, root: Source) -> None:
        self._files, self._root = files, root

    async def node(self, op: Operation, path: str = "") -> ZarrNode | None:
        """Return what is at a path within the root, or None if that is no array and no group."""
        parts = [part for part in path.split("/") if part]
        if ".." in parts or "." in parts or "\0" in path:
            return None
        folder = file_in(self._root, "/".join(parts)) if parts else self._root
        refusal = None
        for name in (zarr.V3_NODE, zarr.V2_ARRAY, zarr.V2_GROUP):
            try:
                if found := await self._document(op, file_in(folder, name)):
                    return ZarrNode(folder, *found)
            except (PermissionError, FileNotFoundError) as error:
                # A bucket that may not be listed, or the Hub when offline, cannot say "missing".
                refusal = refusal or error
        if refusal:
            raise refusal
        return None

    async def store(self, op: Operation, node: ZarrNode) -> ZarrStore:
        found = None
        if node.document.get("zarr_format") == 2:
            found = await self._document(op, file_in(node.folder, zarr.V2_ATTRS))
        parse = functools.partial(zarr.parse_array, node.document, found[0] if found else {})
        with naming(node.folder.text):
            return ZarrStore(node.folder, await op.run_in_thread(parse), node.metadata)

    async def stores(self, op: Operation, paths: Collection[str]) -> dict[str, ZarrStore]:
        """Return the arrays that are at these paths. Leave out a path that has none."""
        found: dict[str, ZarrStore] = {}

        async def find(child: Operation, path: str) -> None:
            if (node := await self.node(child, path)) and node.is_array:
                found[path] = await self.store(child, node)

        async with OperationGroup(op) as group:
            for path in paths:
                group.start("read", (), find, path)
                await group.wait(MAX_INFLIGHT_NODES)
        return {path: found[path] for path in paths if path in found}

    async def array_paths(self, op: Operation, root: ZarrNode) -> list[str] | None:
        """Return the paths of a group's arrays, or None if they cannot be known.

        Consolidated metadata may be out of date, so it is used only if folders cannot be listed.
        """
        if Capability.LIST in self._files.transport.capabilities:
            paths: list[str] = []
            try:
                await self._search(op, "", root.folder, paths)
            except PermissionError:
                pass
            else:
                return sorted(paths)
        document = root.document
        if document.get("zarr_format") == 2:
            found = await self._document(op, file_in(root.folder, zarr.V2_CONSOLIDATED))
            document = found[0] if found else {}
        with naming(root.folder.text):
            return zarr.consolidated_arrays(document)

    async def _search(self, op: Operation, path: str, folder: Source, paths: list[str]) -> None:
        if path.count("/") >= MAX_GROUP_DEPTH:
            raise FormatError(f"{self._root.text}: its group {quoted(path)} is nested too deeply")
        transport, groups = self._files.transport, dict[str, Source]()

        async def look_at(child: Operation, member: str) -> None:
            if (node := await self.node(child, member)) and node.is_array:
                paths.append(member)
            elif node:
                groups[member] = node.folder

        listing = transport, folder, lambda target: transport.list(target, folder)
        names = cast(list[str], await run_child(op, folder, io_ops.metadata_op, *listing))
        async with OperationGroup(op) as group:
            for name in names:
                if name != zarr.V3_NODE and not name.startswith(".z"):
                    group.start("read", (), look_at, posixpath.join(path, name))
                    await group.wait(MAX_INFLIGHT_NODES)
        for member, inner in groups.items():
            await self._search(op, member, inner, paths)

    async def _document(
        self, op: Operation, source: Source
    ) -> tuple[zarr.Document, MetadataFile] | None:
        async def read(child: Operation) -> tuple[bytes, MetadataFile] | None:
            async with self._files.opened(child, source) as file:
                if not file:
                    return None
                if file.size > zarr.MAX_DOCUMENT_BYTES:
                    raise FormatError("it is larger than 64 MiB, which is too much for metadata")
                (data,) = await file.read([(0, file.size)])
            return data.tobytes(), MetadataFile(source, file.stamp, file.key, file.version)

        with naming(source.text):
            try:
                found = cast(tuple[bytes, MetadataFile] | None, await run_child(op, source, read))
            except (NotADirectoryError, IsADirectoryError):
                return None
            if not found:
                return None
            parse = functools.partial(zarr.parse_document, found[0])
            is_quick = len(found[0]) <= MAX_QUICK_BYTES // 4
            return parse() if is_quick else await op.run_in_thread(parse), found[1]
