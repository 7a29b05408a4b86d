"""Chooses the kind of storage that a source needs."""

import errno

from gpuio._base.errors import FormatError
from gpuio._base.source import Sources
from gpuio._core import Core
from gpuio._runtime import lazy_import
from gpuio.arrays._chunked_storage import ChunkedStorage
from gpuio.arrays._file_storage import FileStorage
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import Storage
from gpuio.formats import has_zarr_suffix, is_within_zarr


def first_storage(core: Core, source: Sources, args: OpenArgs) -> Storage:
    """Return the storage that the source's name and the arguments imply. It is not open yet."""
    if isinstance(source, list | tuple):
        shards: Storage = lazy_import.module("gpuio.arrays.shards").Shards(core, source, args)
        return shards
    parsed, transport = core.resolve(source)
    if _allows_chunks(args) and has_zarr_suffix(parsed.path):
        # A web server may answer for a folder with a page, which would pass for raw bytes.
        why = "No zarr array or group is there, and raw bytes need an offset"
        return ChunkedStorage(core, transport, parsed, args, FileNotFoundError(errno.ENOENT, why))
    return FileStorage(core, transport, parsed, args)


def next_storage(failed: Storage, error: Exception) -> Storage | None:
    """Return the storage to try after an opening that found another kind of source, or None."""
    if not isinstance(failed, FileStorage) or not _allows_chunks(failed.args):
        return None
    source, transport = failed.core.resolve(failed.source)
    # A web server cannot say that a name is a folder's, so there the name itself must say it.
    is_like_folder = source.path.endswith("/") or is_within_zarr(source.path)
    is_missing = isinstance(error, FileNotFoundError | PermissionError)
    is_not_plain = isinstance(error, FormatError | IsADirectoryError)
    if not is_not_plain and not (is_missing and is_like_folder):
        return None
    return ChunkedStorage(failed.core, transport, source, failed.args, error)


def _allows_chunks(args: OpenArgs) -> bool:
    return args.offset is None and args.mode != "w+"
