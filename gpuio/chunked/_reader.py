"""A fetch reads the chunks that its key touches, and takes what it can from the cache.

## Missing and damaged chunks

A chunk that was never written has the array's fill value. Only "no such file" and HTTP's 404 mean
that. Any other failure raises its `OSError`, and so does a broken symlink, as in a git-annex folder
whose files have not been fetched. S3 answers 403 for a missing key unless you may list the bucket,
so a sparse array there needs that permission.

A damaged chunk, or a damaged index of a shard, raises a `FormatError` with the file and the chunk's
index. Every checksum that the file has is verified, including those within gzip and zstd. But
zarr's default codec, zstd, stores none unless its writer asks, and no reader can then notice every
kind of damage.

## Changes to the files

A fetch sees every change that had ended before it began. It checks the metadata's file, and the
file of each chunk, by [identity and timestamps][array-changes]. If the shape or the dtype has
changed, it raises `FormatError`. If the array is gone, it raises `OSError` with `ESTALE`, and does
not give fill values. No file stays open between two fetches.

- zarr writes its chunks one by one, so a fetch during a write may get some old ones and some new.
- A load reads one version of an HDF5 file, and raises `ESTALE` if the file is replaced meanwhile.
- On an object store each check is a request. So a cached chunk is checked there at most every 10
  seconds, unless its own context has written something. On the Hub, an array stays on the commit
  that it opened.
- Regions have no timestamps, so each fetch reads their metadata again, and nothing is cached.
- `check_changes=False` saves the checks. Others' writes then show after `invalidate()`.
"""

import errno
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import Operation, OperationGroup
from gpuio.chunked._assembly import ReadTarget, TileJob
from gpuio.chunked._files import FileChangedError, FileVersion, StoreFiles
from gpuio.chunked._native import HostBuffer
from gpuio.chunked._opening import find_array, with_version
from gpuio.chunked._resources import ChunkResources
from gpuio.chunked._runs import RunGrid
from gpuio.chunked._store import ChunkContent, ChunkStore, EncodedChunk, run_child
from gpuio.chunked._tiles import MAX_TILE_BYTES, MAX_TILE_CHUNKS, BoxPlanner, ChunkBox, Tile
from gpuio.formats.chunk_layout import ChunkIndex
from gpuio.transports import CachedFile, Source, Transfer, Transport

MAX_ATTEMPTS = 8
"""A fetch starts this often, if the files keep changing while it reads them."""
MIN_TILE_BYTES = 8 << 20
"""A selection is not cut into smaller tiles than this, since several threads can share one."""
MAX_TILES_IN_FLIGHT = 64
FILES_PER_TURN, TILES_PER_TURN, CHUNKS_PER_TURN = 4, 4, 32
"""Starting this much takes under a millisecond of the event loop's time."""
MIN_PLAIN_RUN_BYTES = 512
"""Shorter runs of a contiguous data set are read in blocks, through the cache."""
PLAIN_PIECES = 1 << 13

Wanted = Sequence[tuple[RunGrid, int]]
"""Selections, each with the address of its result."""
NoteFile = Callable[[Operation, Transport, Source, Hashable, Hashable], None]
"""It is told of each file whose values an operation is about to use, with the file's key and its
`sure_stamp`."""


class _TileChunks:
    """What has been found of a tile's chunks, each by its position in the tile."""

    def __init__(self, indices: list[ChunkIndex]) -> None:
        self.indices = indices
        self.contents: list[ChunkContent] = [None] * len(indices)
        self.versions: dict[int, FileVersion] = {}
        """For each chunk that is to be decoded and cached, the version of its file."""
        self.in_page_cache: list[tuple[Source, Sequence[int], CachedFile]] = []
        """The files that the decoding threads are to read, each with its chunks' positions."""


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
            files = resources.files_of(op, transport, check_changes, count_own_changes)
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
        self,
        op: Operation,
        wanted: Wanted,
        device: int | None,
        keep: object,
        use_cache: bool,
        note_file: NoteFile = lambda *_: None,
    ) -> None:
        """Fill the results. When this ends, however it does, nothing touches them any more."""
        moved, target = op.moved, ReadTarget(device, keep, use_cache)
        for attempts_left in reversed(range(MAX_ATTEMPTS if self._follows_changes else 1)):
            tick = next(self.resources.ticks)
            try:
                if self._follows_changes:
                    await self._follow_changes(op, tick)
                    metadata, _, key, version = self.store.metadata
                    stamp = version and version.sure_stamp
                    note_file(op, self.files.transport, metadata, key, stamp)
                return await _Fetch(op, self, tick, target, note_file).run(self._planner, wanted)
            except FileChangedError as error:
                if not attempts_left:
                    _name_failed_file(op, error)
                    raise OSError(error.errno, error.strerror, error.filename) from None
            except OSError as error:
                _name_failed_file(op, error)
                raise
            op.moved = moved

    async def _follow_changes(self, op: Operation, tick: int) -> None:
        """Read the metadata again if its file may have changed."""
        files, old = self.files, self.store
        source, known = old.metadata.source, old.metadata.version
        if known:
            version = files.current_version(source, tick)
            if not version and (found := files.try_find(source)):
                version = found[0]
            if known is (version or await run_child(op, source, self._check, source)):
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

    async def _check(self, op: Operation, source: Source) -> FileVersion | None:
        async with self.files.opened(op, source) as file:
            return file.version if file else None


def _name_failed_file(op: Operation, error: OSError) -> None:
    """The core puts an operation's source in its OSError, which must still name a child's file."""
    op.source = error.filename or op.source


def _removed_error() -> OSError:
    return OSError(errno.ESTALE, "The array has been removed")


class _Fetch:
    """One attempt at a read. The cache has each chunk by its store and index, with its version."""

    def __init__(
        self,
        op: Operation,
        reader: ChunkedReader,
        tick: int,
        target: ReadTarget,
        note_file: NoteFile,
    ) -> None:
        self._op, self._tick, self._target = op, tick, target
        self._resources, self._files, self._store = reader.resources, reader.files, reader.store
        self._chunk_bytes = reader.store.chunk_bytes
        self._is_plain = reader.store.plain_offset is not None and target.device is not None
        self._note_file = note_file
        self._keeps_chunks = self._has_missed_a_file = False
        self._expects_cached_files = True
        """Once a thread has missed the page cache, later tiles go straight to their targets."""

    async def run(self, planner: BoxPlanner, wanted: Wanted) -> None:
        op, cache = self._op, self._resources.cache
        # A selection of more than half the cache would only flush it.
        nbytes = max(sum([selection.nbytes for selection, _ in wanted]), self._chunk_bytes)
        self._keeps_chunks = self._target.use_cache and nbytes <= cache.capacity // 2
        # A lone tile needs no operation of its own.
        box = None if len(wanted) != 1 or self._is_plain else planner.quick_box(*wanted[0])
        if box and box.chunk_count <= self._chunks_per_tile(box):
            await self._read_tile(op, box.as_tile())
        else:
            async with OperationGroup(op) as group:
                if box:
                    await self._start_tiles(group, box)
                else:
                    await self._start_selections(group, planner, wanted)
        # If the whole array has gone, or its mount has, every chunk seems to be unwritten.
        source = self._store.metadata.source
        if self._has_missed_a_file and not await run_child(op, source, self._exists, source):
            self._files.forget()
            raise _removed_error()

    async def _start_selections(
        self, group: OperationGroup, planner: BoxPlanner, wanted: Wanted
    ) -> None:
        for number, (selection, address) in enumerate(wanted):
            if number:
                await self._op.next_turn()
            if self._is_plain and selection.run_bytes >= MIN_PLAIN_RUN_BYTES:
                group.start("read", (), self._read_plain, selection, address)
                await group.wait(MAX_TILES_IN_FLIGHT)
            elif box := planner.quick_box(selection, address):
                await self._start_tiles(group, box)
            else:
                take = functools.partial(next, planner.boxes(selection, address), None)
                while box := await self._op.run_in_thread(take, self._resources.threads):
                    await self._start_tiles(group, box)

    async def _exists(self, op: Operation, source: Source) -> bool:
        async with self._files.opened(op, source) as file:
            return file is not None

    def _chunks_per_tile(self, box: ChunkBox) -> int:
        share = -(-box.chunk_count // self._resources.thread_count)
        share = max(share, MIN_TILE_BYTES // self._chunk_bytes)
        return max(min(share, MAX_TILE_BYTES // self._chunk_bytes, MAX_TILE_CHUNKS), 1)

    async def _start_tiles(self, group: OperationGroup, box: ChunkBox) -> None:
        chunks = self._chunks_per_tile(box)
        fitting = self._resources.budget_bytes // (chunks * self._chunk_bytes)
        in_flight = min(fitting, MAX_TILES_IN_FLIGHT)
        tiles_per_turn = max(min(CHUNKS_PER_TURN // chunks, TILES_PER_TURN), 1)
        for number, tile in enumerate(box.tiles(chunks)):
            if len(group.children) > in_flight:
                await group.wait(in_flight)
            if number and number % tiles_per_turn == 0:
                await self._op.next_turn()
            group.start("fetch", (), self._read_tile, tile)

    async def _read_tile(self, op: Operation, tile: Tile) -> None:
        resources, found = self._resources, _TileChunks(tile.indices())
        decoding, nbytes = resources.decoding, len(found.indices) * self._chunk_bytes
        keys = [(self._store, index) for index in found.indices] if self._keeps_chunks else []
        budget = await resources.reserve(op, nbytes)
        try:
            # A tile claims its chunks only after every wait for another, so none waits in a circle.
            while others := [*filter(None, map(decoding.get, keys))]:
                await OperationGroup(op).watch(others, lambda o: o not in map(decoding.get, keys))
                for key in keys:  # A tile that has stalled is complete, but has not ended.
                    if key in decoding and decoding[key].is_complete:
                        del decoding[key]
            decoding.update(dict.fromkeys(keys, op))
            if unread := await self._gather(op, found):
                await self._read_files(op, found, unread)
            await resources.run(op, job := self._make_job(op, tile, found, keys))
            if job.has_missed:
                self._expects_cached_files = False
                unread, found.in_page_cache = [each[:2] for each in found.in_page_cache], []
                await self._read_files(op, found, unread)
                await resources.run(op, job := self._make_job(op, tile, found, keys))
            for number, version in found.versions.items():
                resources.cache.put(keys[number], (version, job.kept[number]), self._chunk_bytes)
        except OSError as error:
            _name_failed_file(op, error)
            raise
        finally:
            budget.give_back(nbytes)
            for key in keys:
                if decoding.get(key) is op:
                    del decoding[key]
            op.wake_watchers()
        self._count(op, found, job)

    def _make_job(
        self, op: Operation, tile: Tile, found: _TileChunks, keys: Sequence[Hashable]
    ) -> TileJob:
        """Describe the threads' work, and give up the claims on chunks that will not be cached."""
        resources, indices = self._resources, found.indices
        kept: list[HostBuffer | None] = [None] * len(indices)
        for number, key in enumerate(keys):
            if number in found.versions:
                kept[number] = resources.buffers.take(self._chunk_bytes)
            elif resources.decoding.get(key) is op:
                del resources.decoding[key]
        pools = resources.buffers, resources.stagings
        return TileJob(op, self._store, tile, indices, found.contents, kept, self._target, *pools)

    def _count(self, op: Operation, found: _TileChunks, job: TileJob) -> None:
        """Add a finished tile to the statistics."""
        stats, decoded_bytes = op.core.stats, job.encoded_count * self._chunk_bytes
        for _, numbers, file in found.in_page_cache:
            chunks: list[Any] = [found.contents[number] for number in numbers]
            stored_bytes = sum([chunk[2] for chunk in chunks if chunk])
            stats.record_unscheduled(file.target, 1, stored_bytes, op.priority)
            op.route = file.route
        if self._target.device is None:
            stats.prefetched_bytes += decoded_bytes
        else:
            stats.misses += job.encoded_count
            stats.miss_bytes += decoded_bytes
            self._op.moved += job.nbytes

    async def _gather(
        self, op: Operation, found: _TileChunks
    ) -> list[tuple[Source, Sequence[int]]]:
        """Find a tile's chunks in the cache or the page cache. Return the others, by file."""
        store, files, indices = self._store, self._files, found.indices
        cached, unread = self._resources.cache.entries, []
        for count, (source, numbers) in enumerate(store.files_of(indices)):
            if count and not count % CHUNKS_PER_TURN:
                await op.next_turn()
            version = files.current_version(source, self._tick)
            if version and version.stamp is None and source != store.metadata.source:
                self._note(source, version)
                continue
            # A file that must be read may have changed, and then its cached chunks are out of date.
            if version and all((store, indices[number]) in cached for number in numbers):
                self._note(source, version)
                numbers = self._take_cached(found, numbers, version)
            if numbers and self._expects_cached_files and (looked_up := files.try_find(source)):
                version, file = looked_up
                self._note(source, version)
                numbers = self._take_cached(found, numbers, version)
                chunks = store.try_locate(files, version, file, [indices[n] for n in numbers])
                if chunks:
                    self._take_stored(found, numbers, chunks, version)
                    found.in_page_cache.append((source, numbers, file))
                    continue
            if numbers:
                unread.append((source, numbers))
        return unread

    def _note(self, source: Source, version: FileVersion) -> None:
        # The version may have been checked at any time since the fetch began, not just by its tile.
        self._note_file(self._op, self._files.transport, source, version.key, version.sure_stamp)

    def _take_stored(
        self,
        found: _TileChunks,
        numbers: Sequence[int],
        chunks: Sequence[EncodedChunk | None],
        version: FileVersion | None,
    ) -> None:
        for number, chunk in zip(numbers, chunks, strict=True):
            found.contents[number] = chunk
            if chunk and version and self._keeps_chunks:
                found.versions[number] = version

    def _take_cached(
        self, found: _TileChunks, numbers: Sequence[int], version: FileVersion | None
    ) -> Sequence[int]:
        """Take those of these chunks that the cache has of this version, and return the others."""
        store, cache, stats = self._store, self._resources.cache, self._op.core.stats
        if not version or not cache.entries:
            return numbers
        lacking = []
        for number in numbers:
            entry = cache.get((store, found.indices[number]))
            if entry and entry[0] is version:
                found.contents[number] = entry[1]
                stats.hits += 1
                stats.hit_bytes += self._chunk_bytes
            else:
                lacking.append(number)
        return lacking

    async def _read_files(
        self, op: Operation, found: _TileChunks, unread: Sequence[tuple[Source, Sequence[int]]]
    ) -> None:
        async with OperationGroup(op) as group:
            for source, numbers in unread:
                for number in numbers:  # Forget where an earlier attempt has found them.
                    found.contents[number] = None
                    found.versions.pop(number, None)
                group.start("read", (), self._read_file, source, found, numbers, source=source.text)
                if len(group.children) % FILES_PER_TURN == 0:
                    await op.next_turn()

    async def _read_file(
        self, op: Operation, source: Source, found: _TileChunks, numbers: Sequence[int]
    ) -> None:
        """Bring those chunks of a tile that lie in one file."""
        async with self._files.opened(op, source) as file:
            self._store.check_file(file)
            stamp = file.version.sure_stamp if file and file.version else None
            self._note_file(op, self._files.transport, source, file and file.key, stamp)
            if not file:
                self._has_missed_a_file = True
                return
            if not (numbers := self._take_cached(found, numbers, file.version)):
                return
            indices = [found.indices[number] for number in numbers]
            chunks = await self._store.read_chunks(op, self._files, file, indices)
        self._take_stored(found, numbers, chunks, file.version)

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
