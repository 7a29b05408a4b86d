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
  So may `gpuio.batches`, which does not read again what it has read ahead.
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
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import Operation, OperationGroup
from gpuio.chunked._assembly import TileJob
from gpuio.chunked._files import FileChangedError, FileVersion, StoreFiles
from gpuio.chunked._native import HostBuffer
from gpuio.chunked._opening import find_array, with_version
from gpuio.chunked._resources import ChunkResources
from gpuio.chunked._runs import RunGrid
from gpuio.chunked._store import ChunkContent, ChunkStore, run_child
from gpuio.chunked._tiles import MAX_TILE_BYTES, MAX_TILE_CHUNKS, BoxPlanner, ChunkBox, Tile
from gpuio.formats.chunk_layout import ChunkIndex
from gpuio.transports import Source, Transfer, Transport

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


class _ReadTarget(NamedTuple):
    """Where a read's results go."""

    device: int | None
    """It is None for a prefetch."""
    keep: object
    """This keeps their memory alive."""
    use_cache: bool
    """Whether the decoded chunks may be kept. Those that are cached are used in any case."""


class _TileChunks(NamedTuple):
    """What has been found of a tile's chunks, each by its position in the tile."""

    indices: list[ChunkIndex]
    contents: list[ChunkContent]
    versions: dict[int, FileVersion]
    """For each chunk that has been read and is to be cached, the version of its file."""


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
        self, op: Operation, wanted: Wanted, device: int | None, keep: object, use_cache: bool
    ) -> None:
        """Fill the results. When this ends, however it does, nothing touches them any more."""
        moved, target = op.moved, _ReadTarget(device, keep, use_cache)
        for attempts_left in reversed(range(MAX_ATTEMPTS if self._follows_changes else 1)):
            tick = next(self.resources.ticks)
            try:
                if self._follows_changes:
                    await self._follow_changes(op, tick)
                return await _Fetch(op, self, tick, target).run(self._planner, wanted)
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
        source, _, known = old.metadata

        if known and known is (
            files.current_version(source, tick) or await run_child(op, source, self._check, source)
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
        self, op: Operation, reader: ChunkedReader, tick: int, target: _ReadTarget
    ) -> None:
        self._op, self._tick, self._target = op, tick, target
        self._resources, self._files, self._store = reader.resources, reader.files, reader.store
        self._chunk_bytes = reader.store.chunk_bytes
        self._keeps_chunks = self._has_missed_a_file = False

    async def run(self, planner: BoxPlanner, wanted: Wanted) -> None:
        op, cache = self._op, self._resources.cache
        # A selection of more than half the cache would only flush it.
        nbytes = max(sum([selection.nbytes for selection, _ in wanted]), self._chunk_bytes)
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
        share = -(-box.chunk_count // self._resources.thread_count)
        share = max(share, MIN_TILE_BYTES // self._chunk_bytes)
        chunks = max(min(share, MAX_TILE_BYTES // self._chunk_bytes, MAX_TILE_CHUNKS), 1)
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
        resources, store, target = self._resources, self._store, self._target
        indices, decoding = tile.indices(), resources.decoding
        keys = [(store, index) for index in indices] if self._keeps_chunks else []
        budget = await resources.reserve(op, nbytes := len(indices) * self._chunk_bytes)
        try:
            # A tile claims its chunks only after every wait for another, so none waits in a circle.
            while others := [*filter(None, map(decoding.get, keys))]:
                await OperationGroup(op).watch(others)
                for key in keys:  # A tile that has stalled is complete, but has not ended.
                    if key in decoding and decoding[key].is_complete:
                        del decoding[key]
            decoding.update(dict.fromkeys(keys, op))
            found = _TileChunks(indices, [None] * len(indices), {})
            await self._gather(op, found)
            kept: list[HostBuffer | None] = [None] * len(indices)
            for number, key in enumerate(keys):
                if number in found.versions:
                    kept[number] = resources.buffers.take(self._chunk_bytes)
                elif decoding.get(key) is op:
                    del decoding[key]
            job = TileJob(store, tile, indices, found.contents, kept, target.device, target.keep)
            await resources.run(op, job)
            for number, version in found.versions.items():
                resources.cache.put(keys[number], (version, kept[number]), self._chunk_bytes)
        except OSError as error:
            _name_failed_file(op, error)
            raise
        finally:
            budget.give_back(nbytes)
            for key in keys:
                if decoding.get(key) is op:
                    del decoding[key]
        if target.device is not None:
            self._op.moved += job.nbytes

    async def _gather(self, op: Operation, found: _TileChunks) -> None:
        """Take each of a tile's chunks from the cache, or else read it."""
        store, files, indices = self._store, self._files, found.indices
        cached = self._resources.cache.entries
        async with OperationGroup(op) as group:
            for source, numbers in store.files_of(indices):
                # A file that must be opened anyway is not opened just to check its version.
                is_cached = all((store, indices[number]) in cached for number in numbers)
                if is_cached or files.was_missing(source):
                    version = files.current_version(source, self._tick)
                    if version and version.stamp is None and source != store.metadata.source:
                        continue
                    if not (numbers := self._take_cached(found, numbers, version)):
                        continue
                group.start("read", (), self._read_file, source, found, numbers, source=source.text)
                if len(group.children) % FILES_PER_TURN == 0:
                    await op.next_turn()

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

    async def _read_file(
        self, op: Operation, source: Source, found: _TileChunks, numbers: Sequence[int]
    ) -> None:
        """Bring those chunks of a tile that lie in one file."""
        async with self._files.opened(op, source) as file:
            self._store.check_file(file)
            if not file:
                self._has_missed_a_file = True
                return
            if not (numbers := self._take_cached(found, numbers, file.version)):
                return
            indices = [found.indices[number] for number in numbers]
            chunks = await self._store.read_chunks(op, self._files, file, indices)
        for number, chunk in zip(numbers, chunks, strict=True):
            found.contents[number] = chunk
            if chunk and self._keeps_chunks and file.version:
                found.versions[number] = file.version
        stats, count = op.core.stats, len(chunks) - chunks.count(None)
        if self._target.device is None:
            stats.prefetched_bytes += count * self._chunk_bytes
        else:
            stats.misses += count
            stats.miss_bytes += count * self._chunk_bytes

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
