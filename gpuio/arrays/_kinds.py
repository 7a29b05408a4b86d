"""Chooses the kind of storage that a source needs."""

from gpuio._base.source import Sources
from gpuio._core import Core
from gpuio.arrays._file_storage import FileStorage
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import Storage


def first_storage(core: Core, source: Sources, args: OpenArgs) -> Storage:
    """Return the storage that the source's name and the arguments imply. It is not open yet."""
    if isinstance(source, list | tuple):
        raise TypeError(f"a source is a path or a URI, not {type(source).__name__}")
    parsed, transport = core.resolve(source)
    return FileStorage(core, transport, parsed, args)


def next_storage(failed: Storage, error: Exception) -> Storage | None:
    """Return the storage to try after an opening that found another kind of source, or None."""
    return None
