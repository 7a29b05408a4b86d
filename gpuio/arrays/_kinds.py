"""Chooses the kind of storage that a source needs."""

import errno

from gpuio._base.source import Sources
from gpuio._core import Core
from gpuio.arrays._file_storage import FileStorage
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import Storage
from gpuio.arrays.chunked import ChunkedStorage, has_zarr_suffix, may_be_chunked


def first_storage(core: Core, source: Sources, args: OpenArgs) -> Storage:
    """Return the storage that the source's name and the arguments imply. It is not open yet."""
    if isinstance(source, list | tuple):
        raise TypeError(f"a source is a path or a URI, not {type(source).__name__}")
    parsed, transport = core.resolve(source)
    if _allows_chunks(args) and has_zarr_suffix(parsed):
        # A web server may answer for a folder with a page, which would pass for raw bytes.
        why = "No zarr array or group is there, and raw bytes need an offset"
        return ChunkedStorage(core, transport, parsed, args, FileNotFoundError(errno.ENOENT, why))
    return FileStorage(core, transport, parsed, args)


def next_storage(failed: Storage, error: Exception) -> Storage | None:
    """Return the storage to try after an opening that found another kind of source, or None."""
    if not isinstance(failed, FileStorage) or not _allows_chunks(failed.args):
        return None
    source, transport = failed.core.resolve(failed.source)
    if not may_be_chunked(transport, error):
        return None
    return ChunkedStorage(failed.core, transport, source, failed.args, error)


def _allows_chunks(args: OpenArgs) -> bool:
    return args.offset is None and args.mode != "w+"
