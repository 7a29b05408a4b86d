"""Arrays whose bytes are fetched as they are indexed, through a cache beside their results.

    _array      what the application holds           _values     the keys and values that it gives
    _indexing   a NumPy key becomes runs of bytes    _readahead  which runs come next
    _fetch      they come from the cache, or a read  _store      and go back by a write
    _cache      a device's lines, and room for reads _flights    the reads under way
    _backing    an array's file, while it is open    _shelf      what a context's arrays share
    _monitor    notices changes to that file         _tasks      the cache's work, by priority
    _consistency  repeats a fetch until it holds one version of the file

A fetch or a store is one request, whose reads and writes are requests of their own.
The package `kernels` lets running kernels use an array.
"""

from gpuio.arrays._access import ArrayAccess, access_to
from gpuio.arrays._array import Array
from gpuio.arrays._array_file import Generation
from gpuio.arrays.kernels import KernelView, get_include

__all__ = ["Array", "ArrayAccess", "Generation", "KernelView", "access_to", "get_include"]

Array.__module__ = get_include.__module__ = "gpuio"
