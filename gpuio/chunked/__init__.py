"""Reads arrays that are stored in encoded chunks: zarr, HDF5 and NetCDF-4.

Arrays and loads both use it. It may import the core's `__init__`, the transport protocol, `device`,
`formats`, which has the parsers and the codecs, `_runtime` and `_base`.

A read asks for bytes of the array as it would lie decoded, in C order. So keys, views and the plans
of a load all arrive in one form, which is turned back into steps and points on the array's axes.
Those are cut into *tiles*, which are boxes of neighbouring chunks.

Each of several tiles is a child operation. A tile takes room in its class's memory budget, and
waits for any other tile that is decoding one of its chunks. It then asks the array's *store* where
its chunks lie. Threads read them from the page cache, decode them and copy them into the result. If
a file is not local, or a thread finds that it is not cached, a child operation reads that file's
ranges in one transfer first. Many tiles are under way at once, so reading, decoding and copying
overlap. A chunk is cached together with its file's version, which each fetch checks.

Sixteen cores decode a chunk of 1 MiB about every 120 us, so Python must do much less than that for
each chunk. That is why tiles are large, and why the threads take them and work on them in C.

    _late          the entry points, which import the rest when it is first needed
    _runs          what a read asks for
    _loading       what a load sees: the arrays of a source, as if they lay in one plain file
    _opening       finds the arrays in a source
    _reader        the coroutines of a fetch
    _tiles         cuts what is wanted into tiles, with no IO
    _resources     a context's memory budget and cache of decoded chunks
    _decoders      the threads that decode tiles
    _assembly      the work of those threads on one tile
    _native        the C code for that work, the threads' queue, and a pool of host memory
    _staging       takes a finished tile to a GPU
    _store         what the two kinds of store have in common
    _zarr, _hdf5   the two kinds
    _files         opens files, and notices their changes
    _pausing_file  lets h5py, which blocks, read through a coroutine
"""

from typing import TYPE_CHECKING

from gpuio.chunked._late import find_for_load, open_reader
from gpuio.chunked._runs import RunGrid

if TYPE_CHECKING:
    from gpuio.chunked._reader import ChunkedReader as ChunkedReader

__all__ = ["RunGrid", "find_for_load", "open_reader"]
