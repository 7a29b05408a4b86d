"""Arrays that are stored in encoded chunks: zarr, HDF5 and NetCDF-4.

A *store* knows which bytes of which file hold a chunk. A fetch cuts its selection into *tiles*,
which are boxes of neighbouring chunks. Each tile is a child operation: it reads its chunks, and one
thread decodes them and copies them into the result. Many tiles are under way at once, so reading,
decoding and copying overlap. `gpuio.formats` has the parsers and the codecs.
This package may import what `gpuio.arrays` may, and the modules of that.

    _detection     which sources may be chunked
    _late          imports what follows `_storage` when it is first needed
    _storage       what an `Array` sees
    _loading       what a load sees: the arrays of a source, as if they lay in one plain file
    _opening       finds the arrays in a source
    _reader        the coroutines of a fetch
    _tiles         cuts a selection into tiles, with no IO
    _assembly      the work of a tile's thread
    _resources     a context's threads, memory budget and cache of decoded chunks
    _store         what the two kinds of store have in common
    _zarr, _hdf5   the two kinds
    _files         opens files, and notices their changes
    _pausing_file  lets h5py, which blocks, read through a coroutine
"""

from gpuio.arrays.chunked._detection import has_zarr_suffix, may_be_chunked
from gpuio.arrays.chunked._late import find_for_load
from gpuio.arrays.chunked._storage import ChunkedStorage

__all__ = ["ChunkedStorage", "find_for_load", "has_zarr_suffix", "may_be_chunked"]
