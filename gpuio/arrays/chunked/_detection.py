"""Tells which sources may be chunked."""

from gpuio._base.errors import FormatError
from gpuio.transports import Capability, Source, Transport


def has_zarr_suffix(source: Source) -> bool:
    return source.path.rstrip("/").lower().endswith(".zarr")


def may_be_chunked(transport: Transport, error: BaseException) -> bool:
    """Return whether a source may be zarr or HDF5, given how reading it as a plain file failed."""
    if isinstance(error, FormatError | IsADirectoryError):
        return True
    # A transport that has no real folders takes the name of one for that of a missing file.
    has_folders = Capability.FOLDERS in transport.capabilities or transport.fixed_size
    is_object = transport.version_check_s is not None
    return isinstance(error, FileNotFoundError | PermissionError) and (is_object or not has_folders)
