"""Recognizes zarr and HDF5, without importing what reads them."""

from gpuio.formats._registry import FORMATS, format_by_suffix

ZARR_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
"""A folder that has a file of one of these names is a zarr array or group."""
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_SUFFIXES = (".h5", ".hdf5", ".he5", ".nc4")
_USUAL_USER_BLOCKS = (0, 512, 1024, 2048)


def has_zarr_suffix(path: str) -> bool:
    return path.rstrip("/").lower().endswith(".zarr")


def is_within_zarr(path: str) -> bool:
    """Return whether a path or a folder above it ends with .zarr, and no other suffix disagrees."""
    return ".zarr/" in f"{path.lower()}/" and not format_by_suffix(path)


def is_hdf5(path: str, prefix: bytes) -> bool:
    """Return whether a file is HDF5. After a long user block, only its suffix can say so."""
    has_signature = any(prefix.startswith(HDF5_SIGNATURE, at) for at in _USUAL_USER_BLOCKS)
    if not has_signature and not path.lower().endswith(_HDF5_SUFFIXES):
        return False
    return not format_by_suffix(path) and not any(each.matches(prefix) for each in FORMATS)
