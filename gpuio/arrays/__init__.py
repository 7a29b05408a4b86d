"""Arrays whose bytes are fetched as they are indexed, through a cache on the results' device.

This package may import the core's `__init__`, the transport protocol, `device`, `formats`,
`_runtime` and `_base`. A pipeline may use what this file exports.

A fetch or a store is one operation, and its reads and writes are its children. A key first becomes
a *selection* of bytes, and that is cut into tables of *pieces*. Pieces that lie near each other are
joined into *runs*, which is what a transport moves. The cache holds *lines* of 512 bytes. A *fill*
is a read whose lines the cache will keep. Each child is what `read_many` would make, and has the
fetch's class and deadline.

An `Array` is an `ArrayState` and perhaps a `View`. The state's `Storage` has the values. A view
only turns a key into bytes of the storage, so it works on every kind of storage.

The manual's reference shows the docstrings of `_cache_manager`, `_consistency` and
`shards/_storage`, which are therefore written for users.

    What the application holds
    _array            `Array`: the public methods and their documentation
    _array_state      its inside, which turns a call into an operation
    _inline_fetch     indexes warm local files on the caller's own thread, with no operation
    _convert          checks and converts the application's keys, values and buffers
    kernels/          lets running kernels index an array

    Where the values come from
    _storage          `Storage`: what an array asks of any kind of source
    _kinds            chooses the kind
    _file_storage     the kind for one plain file
    _multi_file       the base of the next two kinds, which notices the context's own changes
    _chunked_storage  the kind for zarr and HDF5
    shards/           the kind for a list of sources

    Arithmetic, with no IO
    _indexing         turns a NumPy key into a selection, and that into pieces
    _views            where the rows of a reshaped array, a range or windows lie
    _intervals        finds the shard or the segment of many rows at once
    _coalesce         joins pieces into runs
    _readahead        predicts the next selections
    _range_allocator  hands out parts of a range

    The coroutines
    _fetch            fetches and prefetches
    _gather           brings one selection from the cache, or from the file
    _consistency      repeats a fetch until it holds one version of the file
    _store            stores

    The file
    _array_file       keeps it open, and follows its name to a new file
    _file_snapshot    one file that the name has led to
    _opening          creates the file, or finds the array in it
    _monitor          notices other writers

    The cache
    _cache_manager    a context's caches, which it tells of the context's writes
    _cache            one device's cache
    _task_queue       runs that cache's tasks, one at a time and by priority
    _inflight_reads   the fills in flight, so that fetches can share them
"""

from gpuio.arrays._array import Array, access_to, chunk_rows_of
from gpuio.arrays._storage import ChunkRows, Generation
from gpuio.arrays.kernels import get_include

__all__ = ["Array", "ChunkRows", "Generation", "access_to", "chunk_rows_of", "get_include"]
