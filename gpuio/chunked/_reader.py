"""The coroutines that read from one chunked array."""

import errno
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import Operation, OperationGroup
from gpuio.chunked._assembly import MAX_TILE_BYTES, ChunkContent, TileJob
from gpuio.chunked._files import FileChangedError, FileVersion, StoreFiles
from gpuio.chunked._opening import find_array, with_version
from gpuio.chunked._resources import ChunkResources
from gpuio.chunked._runs import RunGrid
from gpuio.chunked._store import ChunkStore, naming_failed_file, run_child
from gpuio.chunked._tiles import MAX_TILE_CHUNKS, BoxPlanner, ChunkBox, Tile
from gpuio.formats.chunk_layout import ChunkIndex
from gpuio.transports import Source, Transfer, Transport

MAX_ATTEMPTS = 8
"""A fetch starts this often, if the files keep changing while it reads them."""
MIN_TILE_BYTES = 256 << 10
"""Less than this is not worth a thread of its own."""
MAX_TILES_IN_FLIGHT = 64
FILES_PER_TURN, TILES_PER_TURN, CHUNKS_PER_TURN = 4, 4, 8
"""Starting this much takes under a millisecond of the event loop's time."""
MIN_PLAIN_RUN_BYTES = 512
"""Shorter runs of a contiguous data set are read in blocks, through the cache."""
PLAIN_PIECES = 1 << 13

Wanted = Sequence[tuple[RunGrid, int]]
"""Selections, each with the address of its result."""


class _ReadTarget(NamedTuple):
    """Where a read's results go."""

    device: int | None
    """It is None for a prefetch."""
    keep: object
    """This keeps their memory alive."""
    use_cache: bool
    """Whether the decoded chunks may be kept. Those that are cached are used in any case."""


class ChunkedReader:
    """Reads one array. With `follows_changes`, it uses whichever metadata is current."""

    def __init__(
        self,
        resources: ChunkResources,
        files: StoreFiles,
        source: Source,
        name: str | None,
        store: ChunkStore,
        follows_changes: bool = True,
    ) -> None:
        self.resources, self.files, self.store = resources, files, store
        self.nbytes = math.prod(store.layout.shape) * store.layout.dtype.itemsize
        self._source, self._name, self._follows_changes = source, name, follows_changes
        self._planner = BoxPlanner(store.layout)

    @classmethod
    async def open(
        cls,
        op: Operation,
        transport: Transport,
        source: Source,
        name: str | None,
        check_changes: bool,
        count_own_changes: Callable[[], int],
    ) -> "ChunkedReader | None":
        resources, store = ChunkResources.acquire(op.core), None
        try:
            shared = resources.files, resources.ticks
            files = StoreFiles(op, transport, *shared, check_changes, count_own_changes)
            source = await with_version(op, transport, source)
            store = await find_array(op, files, source, name)
        finally:
            if not store:
                resources.release()
        return cls(resources, files, source, name, store) if store else None

    def close(self) -> None:
        """Close a reader that `open` has returned, once its reads are complete."""
        self.resources.release()

    async def read(
        self, op: Operation, wanted: Wanted, device: int | None, keep: object, use_cache: bool
    ) -> None:
        """Fill the results. When this ends, however it does, nothing touches them any more."""
        moved, target = op.moved, _ReadTarget(device, keep, use_cache)
        for attempts_left in reversed(range(MAX_ATTEMPTS if self._follows_changes else 1)):
            tick = next(self.resources.ticks)
            try:
                if self._follows_changes:
                    await self._follow_changes(op, tick)
                with naming_failed_file(op):
                    return await _Fetch(op, self, tick, target).run(self._planner, wanted)
            except FileChangedError as error:
                if not attempts_left:
                    raise OSError(error.errno, error.strerror, error.filename) from None
            op.moved = moved

    async def _follow_changes(self, op: Operation, tick: int) -> None:
        """Read the metadata again if its file may have changed."""
        files, old = self.files, self.store
        source, _, known = old.metadata

        async def check(child: Operation) -> FileVersion | None:
            async with files.opened(child, source) as file:
                return file.version if file else None

        if known and known is (
            files.current_version(source, tick) or await run_child(op, source, check)
        ):
            return
        try:
            new = await find_array(op, files, self._source, self._name)
        except KeyError:
            new = None
        if not new:
            raise _removed_error()
        shape, dtype = new.layout.shape, new.layout.result_dtype
        if (shape, dtype) != (old.layout.shape, old.layout.result_dtype):
            raise FormatError(
                f"{self._source.text} has been replaced, and now holds the shape {shape} of "
                f"{dtype}: open it again"
            )
        self.store, self._planner = new, BoxPlanner(new.layout)


def _removed_error() -> OSError:
    return OSError(errno.ESTALE, "The array has been removed")


class _Fetch:
    """One attempt at a read. The cache has each chunk by its store and index, with its version."""

    def __init__(
        self, op: Operation, reader: ChunkedReader, tick: int, target: _ReadTarget
    ) -> None:
        self._op, self._tick, self._target = op, tick, target
        self._resources, self._files, self._store = reader.resources, reader.files, reader.store
        self._chunk_bytes = reader.store.layout.chunk_bytes
        self._keeps_chunks = self._has_missed_a_file = False

    async def run(self, planner: BoxPlanner, wanted: Wanted) -> None:
        op, cache = self._op, self._resources.cache
        # A selection of more than half the cache would only flush it.
        nbytes = max(sum(selection.nbytes for selection, _ in wanted), self._chunk_bytes)
        self._keeps_chunks = self._target.use_cache and nbytes <= cache.capacity // 2
        is_plain = self._store.plain_offset is not None and self._target.device is not None
        async with OperationGroup(op) as group:
            for number, (selection, address) in enumerate(wanted):
                if number:
                    await op.next_turn()
                if is_plain and selection.run_bytes >= MIN_PLAIN_RUN_BYTES:
                    group.start("read", (), self._read_plain, selection, address)
                    await group.wait(MAX_TILES_IN_FLIGHT)
                elif box := planner.quick_box(selection, address):
                    await self._start_tiles(group, box)
                else:
                    take = functools.partial(next, planner.boxes(selection, address), None)
                    while box := await op.run_in_thread(take, self._resources.threads):
                        await self._start_tiles(group, box)
        # If the whole array has gone, or its mount has, every chunk seems to be unwritten.
        source = self._store.metadata.source
        if self._has_missed_a_file and not await run_child(op, source, self._exists, source):
            self._files.forget()
            raise _removed_error()

    async def _exists(self, op: Operation, source: Source) -> bool:
        async with self._files.opened(op, source) as file:
            return file is not None

    async def _start_tiles(self, group: OperationGroup, box: ChunkBox) -> None:
        # Even a small box is spread over the threads, which each get two tiles.
        share = -(-box.chunk_count // (2 * self._resources.thread_count))
        share = max(share, MIN_TILE_BYTES // self._chunk_bytes)
        chunks = max(min(share, MAX_TILE_BYTES // self._chunk_bytes, MAX_TILE_CHUNKS), 1)
        fitting = self._resources.budget_bytes // (chunks * self._chunk_bytes)
        tiles_per_turn = max(min(CHUNKS_PER_TURN // chunks, TILES_PER_TURN), 1)
        for number, tile in enumerate(box.tiles(chunks)):
            await group.wait(min(fitting, MAX_TILES_IN_FLIGHT))
            if number and number % tiles_per_turn == 0:
                await self._op.next_turn()
            group.start("fetch", (), self._read_tile, tile)

    async def _read_tile(self, op: Operation, tile: Tile) -> None:
        resources, store, target = self._resources, self._store, self._target
        parts = tile.parts_by_chunk()
        keys = [(store, index) for index in parts] if self._keeps_chunks else []
        async with resources.reserving(op, len(parts) * self._chunk_bytes):
            # A tile claims its chunks only after every wait for another, so none waits in a circle.
            while others := [*filter(None, map(resources.decoding.get, keys))]:
                await OperationGroup(op).watch(others)
                for key in keys:  # A tile that has stalled is complete, but has not ended.
                    if key in resources.decoding and resources.decoding[key].is_complete:
                        del resources.decoding[key]
            resources.decoding.update(dict.fromkeys(keys, op))
            try:
                with naming_failed_file(op):
                    contents, versions = await self._gather(op, list(parts))
                for key in keys:
                    if key[1] not in versions and resources.decoding.get(key) is op:
                        del resources.decoding[key]
                keeps = self._keeps_chunks and bool(versions)
                job = TileJob(store, tile, parts, contents, target.device, keeps, target.keep)
                for index, data in (await resources.run(op, job)).items():
                    if version := versions.get(index):
                        resources.cache.put((store, index), (version, data), data.size)
            finally:
                for key in keys:
                    if resources.decoding.get(key) is op:
                        del resources.decoding[key]
        if target.device is not None:
            self._op.moved += math.prod(tile.shape) * store.layout.dtype.itemsize

    async def _gather(
        self, op: Operation, indices: list[ChunkIndex]
    ) -> tuple[dict[ChunkIndex, ChunkContent], dict[ChunkIndex, FileVersion]]:
        """Return the chunks, and for each that was read and may be kept, its file's version."""
        store, files, stats = self._store, self._files, op.core.stats
        contents: dict[ChunkIndex, ChunkContent] = {}
        versions: dict[ChunkIndex, FileVersion] = {}

        def take_cached(
            version: FileVersion | None, some: Sequence[ChunkIndex]
        ) -> list[ChunkIndex]:
            """Return those of the chunks that the cache lacks."""
            for index in some if version else ():
                entry = self._resources.cache.get((store, index))
                if entry and entry[0] is version:
                    contents[index] = entry[1]
                    stats.hits += 1
                    stats.hit_bytes += self._chunk_bytes
            return [index for index in some if index not in contents]

        async def read(child: Operation, source: Source, some: Sequence[ChunkIndex]) -> None:
            async with files.opened(child, source) as file:
                store.check_file(file)
                self._has_missed_a_file |= file is None
                if not (some := take_cached(file.version if file else None, some)):
                    return
                chunks = await store.read_chunks(child, files, file, some)
            for index, chunk in zip(some, chunks, strict=True):
                contents[index] = chunk
                if chunk and self._target.device is None:
                    stats.prefetched_bytes += self._chunk_bytes
                elif chunk:
                    stats.misses += 1
                    stats.miss_bytes += self._chunk_bytes
                if chunk and file and file.version:
                    versions[index] = file.version

        async with OperationGroup(op) as group:
            for source, some in store.files_of(indices):
                version = files.current_version(source, self._tick)
                if version and version.stamp is None and source != store.metadata.source:
                    contents.update(dict.fromkeys(some))
                elif lacking := take_cached(version, some):
                    group.start("read", (), read, source, lacking, source=source.text)
                    if len(group.children) % FILES_PER_TURN == 0:
                        await op.next_turn()
        return contents, versions

    async def _read_plain(self, op: Operation, wanted: RunGrid, address: int) -> None:
        """Read runs of a contiguous data set straight into the result."""
        store, (device, keep, _) = self._store, self._target
        assert store.plain_offset is not None and device is not None
        async with self._files.opened(op, store.metadata.source) as file:
            store.check_file(file)
            assert file
            for number, offsets in enumerate(wanted.offsets(PLAIN_PIECES)):
                if number:
                    await op.next_turn()
                ends = np.arange(1, offsets.size + 1) * wanted.run_bytes
                starts = address + ends - wanted.run_bytes
                table = np.stack((offsets + store.plain_offset, starts, ends))
                address += ends.item(-1)
                await file.transfer(Transfer(False, device, keep, table.item(2, -1), table=table))
        self._op.moved += wanted.nbytes
