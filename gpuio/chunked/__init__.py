"""Reads arrays that are stored in encoded chunks: zarr, HDF5 and NetCDF-4.

Arrays and loads both use it. It may import the core's `__init__`, the transport protocol, `device`,
`formats`, which has the parsers and the codecs, `_runtime` and `_base`.

A *store* knows which bytes of which file hold a chunk. A fetch cuts what it wants into *tiles*,
which are boxes of neighbouring chunks. Each tile is a child operation: it reads its chunks, and one
thread decodes them and copies them into the result. Many tiles are under way at once, so reading,
decoding and copying overlap.

    _late          the entry points, which import the rest when it is first needed
    _runs          what a read asks for
    _loading       what a load sees: the arrays of a source, as if they lay in one plain file
    _opening       finds the arrays in a source
    _reader        the coroutines of a fetch
    _tiles         cuts what is wanted into tiles, with no IO
    _assembly      the work of a tile's thread
    _resources     a context's threads, memory budget and cache of decoded chunks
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
