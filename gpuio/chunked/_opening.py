"""gpuio finds the chunked arrays of a source by reading its metadata, and nothing else.

## Names and values {#chunked-arrays}

`name` is the path of an array within a zarr group or an HDF5 file. A source of one array needs
none. A load or an inspection gives a dict by those paths, or for a zarr array, the array itself. A
zarr folder cannot be one of a list of sources.

To find a zarr group's arrays, gpuio lists its folders. A web server has no listings, so there the
group needs consolidated metadata, or else you give the names. Its URL must also have a folder whose
name ends with `.zarr`, or else end with a slash.

Values are as stored, in the host's byte order. NetCDF's `scale_factor`, `add_offset` and
`_FillValue` are not applied. They are in the array's `attrs`, which has what zarr or h5py would
give, without HDF5's references.

An array's `chunks` is the shape of what is decoded at once, which with sharding is an inner chunk.
Only the inner chunks that are needed are read. A contiguous data set has None there, and its runs
of 512 bytes or more are read straight into the result.

## What can be read

| | zarr 2 and 3 | HDF5 and NetCDF-4 |
|---|---|---|
| Layout | Groups, shards, C or F order, any byte order | Contiguous, compact or chunked |
| Names | Either key separator | Soft links |
| Elements | Numbers, bfloat16, float8, dates | Numbers, enums |
| Compression | zstd, Blosc, gzip, zlib, LZ4 | gzip, zstd, Blosc |
| Filters | transpose, shuffle, bitround | shuffle |
| Checksums | CRC32C, CRC32, Adler-32, Fletcher-32 | Fletcher-32 |

Both may hold records, and text of a fixed size. zarr 2 may also have the filters delta, quantize,
fixedscaleoffset and astype. An HDF5 file may have a user block, and each chunk's own filter mask is
obeyed. A chunk may have up to 4 GiB, and 32 codecs.

Anything else raises a `FormatError` that names it. In zarr, that includes text of any length,
shards within shards, and zip stores. In HDF5, it includes the filters LZF, SZIP, N-bit and
scale-offset, elements of any length, virtual and external data, and external links. NetCDF-3 is
refused too. A missing package raises an `UnavailableError` that says what to install.
"""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple, cast

from gpuio._base.errors import FormatError
from gpuio._core import Operation, io_ops
from gpuio.chunked._files import StoreFiles
from gpuio.chunked._hdf5 import find_datasets
from gpuio.chunked._store import ChunkStore, run_child
from gpuio.chunked._zarr import ZarrFinder
from gpuio.formats import ONLY_ARRAY, has_zarr_suffix, quoted
from gpuio.transports import Source, Transport

MAX_WAIT_S = 0.05
"""An opening waits up to this long for the timestamps of a file that has just changed."""


class FoundArrays(NamedTuple):
    stores: Mapping[str, ChunkStore]
    """Those of the wanted arrays that exist."""
    names: Collection[str] | None
    """The names of all the arrays, if they were searched for and can be known."""
    is_single_array: bool = False
    """Whether the source itself is a zarr array, which has the name `ONLY_ARRAY`."""


async def with_version(op: Operation, transport: Transport, source: Source) -> Source:
    """Return the source, with any branch that it names fixed to the commit that it has now."""
    if not transport.has_branches:
        return source
    resolve = functools.partial(transport.resolve_versions, sources=[source])
    fixed = await run_child(op, source, io_ops.metadata_op, transport, source, resolve)
    return cast(list[Source], fixed)[0]


async def find_arrays(
    op: Operation, files: StoreFiles, source: Source, wanted: Collection[str] | None, search: bool
) -> FoundArrays | None:
    """Return the wanted arrays, or all. Return None if the source is neither zarr nor HDF5.

    The names are searched for if `search` is true, or if a wanted array is not there.
    """
    found = await _find_once(op, files, source, wanted, search)
    # What is read just after a change cannot be kept, since a second change might not show.
    stores = found.stores.values() if found else ()
    times = [files.settles_at(s.metadata.source) for s in stores if not s.metadata.version]
    if times and max(times) - op.core.clock() <= MAX_WAIT_S:
        await op.sleep_until(max(times))
        return await _find_once(op, files, source, wanted, search)
    return found


async def _find_once(
    op: Operation, files: StoreFiles, source: Source, wanted: Collection[str] | None, search: bool
) -> FoundArrays | None:
    is_refused = False
    try:
        if not has_zarr_suffix(source.path):
            in_file = await run_child(op, source, find_datasets, files, source, wanted, search)
            if in_file:
                return FoundArrays(*cast(tuple[Mapping[str, ChunkStore], list[str]], in_file))
    except IsADirectoryError:
        pass
    except (PermissionError, FileNotFoundError):  # As in `ZarrFinder.node`, it may be a folder.
        is_refused = True
    if files.transport.fixed_size:  # Regions and raw drives are in no folders.
        return None
    finder = ZarrFinder(files, source)
    try:
        root = await finder.node(op)
    except PermissionError:
        if is_refused:
            return None
        raise
    if root and root.is_array:
        return FoundArrays({ONLY_ARRAY: await finder.store(op, root)}, [ONLY_ARRAY], True)
    if not root:
        return None
    stores = await finder.stores(op, wanted or ())
    if wanted is not None and len(stores) == len(wanted) and not search:
        return FoundArrays(stores, None)
    names = await finder.array_paths(op, root)
    if wanted is None:
        if names is None:
            raise FormatError(
                f"{source.text}: it is a zarr group that cannot be listed, and has no "
                "consolidated metadata: say which of its arrays, by name"
            )
        stores = await finder.stores(op, names)
    return FoundArrays(stores, names)


async def find_array(
    op: Operation, files: StoreFiles, source: Source, name: str | None
) -> ChunkStore | None:
    """Return the array of this name. A source of just one array needs no name."""
    found = await find_arrays(op, files, source, [] if name is None else [name], name is None)
    if not found:
        return None
    if found.is_single_array and name not in (None, ONLY_ARRAY):
        raise FormatError(f"{source.text}: it is a zarr array, and no group: leave out name=")
    if found.stores:
        return next(iter(found.stores.values()))
    if name is None and found.names and len(found.names) == 1:
        return await find_array(op, files, source, *found.names)
    has = "" if found.names is None else f" It has {len(found.names)}: {quoted(found.names)}"
    if name is None:
        raise ValueError(f"{source.text}: say which array, with name=.{has}")
    raise KeyError(f"{source.text} has no array {name!r}.{has}")
