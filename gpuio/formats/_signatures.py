"""Recognizes well-known file formats, so that an error can say what a refused file is.

This only improves messages. The formats that gpuio can read are in `_registry.py`.
"""

import posixpath
import re
from typing import NamedTuple


class KnownFormat(NamedTuple):
    description: str
    """It completes "it is ...", as "a GGUF file" does."""
    advice: str
    """How to get at the data in such a file."""

    def __str__(self) -> str:
        return f"{self.description}: {self.advice}"


class _FileSignature(NamedTuple):
    pattern: bytes
    """A regular expression for the start of the file."""
    known: KnownFormat
    suffixes: tuple[str, ...] = ()
    """For a pattern that raw data could match by chance, the file needs one of these too."""


_UNPACK = "unpack it first"
_NO_PICKLES = "convert it to safetensors with the library that wrote it"

_NPZ = KnownFormat(
    "a .npz file, which is a zip archive of arrays",
    "load() reads it, under that suffix",
)
_HDF5 = KnownFormat(
    "an HDF5 file (as NetCDF-4 and MATLAB 7.3 files are)",
    "open() and load() read such a file, if it is whole",
)
_GGUF = KnownFormat("a GGUF file", "load() reads it, under the suffix .gguf")
_PARQUET = KnownFormat("a Parquet file", "read it with pyarrow")
_PICKLE = KnownFormat("a pickle that torch.save did not write", _NO_PICKLES)
TORCH_SAVE = KnownFormat("a file of torch.save", "load() reads it, under the suffix .pt")
_TORCH_TAR = KnownFormat(
    "a tar archive of PyTorch 0.1", "if you trust it, read it with torch.load and save it again"
)

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".ckpt", ".pdparams")
_ZIP_MEMBER = rb"PK\x03\x04.{26}"  # The member's name follows these 30 bytes.

_SIGNATURES = (
    # This is first because the length that it starts with can spell another format's signature.
    _FileSignature(
        rb'.{4}\0{4}\{\s*["}]', KnownFormat("a safetensors file", "give it the suffix .safetensors")
    ),
    _FileSignature(rb"\x93NUMPY", KnownFormat("a .npy file", "give it the suffix .npy")),
    _FileSignature(
        rb"version https://(git-lfs|hawser)",
        KnownFormat("a Git LFS pointer, not the data", 'run "git lfs pull"'),
    ),
    _FileSignature(_ZIP_MEMBER + rb"[^\0]*data\.pkl", TORCH_SAVE),
    _FileSignature(_ZIP_MEMBER + rb"[^\0]*\.npy", _NPZ),
    _FileSignature(rb"PK(\x03\x04|\x05\x06)", _NPZ, (".npz",)),
    _FileSignature(rb"PK\x03\x04", TORCH_SAVE, (".pt", ".pth")),
    _FileSignature(rb"PK(\x03\x04|\x05\x06)", KnownFormat("a zip archive", _UNPACK)),
    # PyTorch's format from before version 1.6 starts with a pickle of this number.
    _FileSignature(
        rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8", TORCH_SAVE
    ),
    # From protocol 4 on, a pickle starts with the 64-bit length of its first frame.
    _FileSignature(rb"\x80[\x04\x05]\x95.{4}\0{4}", _PICKLE),
    _FileSignature(rb"\x80[\x02\x03](c[\w.]+\n[\w.]+\n|[}\]]q\0)", _PICKLE),
    _FileSignature(rb"\x80[\x02-\x05]", _PICKLE, _PICKLE_SUFFIXES),
    # An HDF5 file may start with a user block of 512 bytes, or of that times a power of two.
    _FileSignature(rb"(|.{512}|.{1024}|.{2048})\x89HDF\r\n\x1a\n", _HDF5),
    _FileSignature(rb"\x0e\x03\x13\x01", KnownFormat("an HDF4 file", "read it with pyhdf")),
    _FileSignature(rb"CDF[\x01\x02\x05]", KnownFormat("a NetCDF-3 file", "read it with netCDF4")),
    _FileSignature(rb"MATLAB 5\.0 MAT-file", KnownFormat("a MATLAB file", "read it with SciPy")),
    _FileSignature(rb"GGUF", _GGUF),
    _FileSignature(rb"PAR[1E]", _PARQUET),
    _FileSignature(
        rb"ARROW1|FEA1", KnownFormat("an Arrow or Feather file", "read it with pyarrow")
    ),
    _FileSignature(
        rb"\xff{4}", KnownFormat("an Arrow stream", "read it with pyarrow"), (".arrow",)
    ),
    _FileSignature(rb"\x08", KnownFormat("an ONNX model", "read it with onnx"), (".onnx",)),
    _FileSignature(rb".{4}TFL3", KnownFormat("a TensorFlow Lite model", "read it with LiteRT")),
    _FileSignature(rb"SIMPLE  = {20}T", KnownFormat("a FITS file", "read it with Astropy")),
    _FileSignature(
        rb"II[*+]\0|MM\0[*+]",
        KnownFormat("a TIFF file", "read it with tifffile"),
        (".tif", ".tiff"),
    ),
    _FileSignature(rb"\x1f\x8b\x08[\0-\x1f]", KnownFormat("compressed with gzip", _UNPACK)),
    _FileSignature(rb"\x28\xb5\x2f\xfd", KnownFormat("compressed with Zstandard", _UNPACK)),
    _FileSignature(rb"\xfd7zXZ\0", KnownFormat("compressed with xz", _UNPACK)),
    _FileSignature(rb"BZh[1-9]1AY&SY", KnownFormat("compressed with bzip2", _UNPACK)),
    _FileSignature(rb"\x04\x22\x4d\x18", KnownFormat("compressed with LZ4", _UNPACK)),
    _FileSignature(rb"(\./\./@PaxHeader.{1010})?sys_info\0", _TORCH_TAR),
    _FileSignature(rb".{257}ustar(\x0000|  \0)", KnownFormat("a tar archive", _UNPACK)),
)

_BY_SUFFIX_ALONE = {
    ".npz": _NPZ,
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".pt": TORCH_SAVE,
    ".pth": TORCH_SAVE,
    ".gguf": _GGUF,
    ".parquet": _PARQUET,
}
"""Raw data never has these suffixes. Such a file is damaged, or has its signature further on."""


def known_format(prefix: bytes, name: str = "") -> KnownFormat | None:
    """Return the well-known format of a file with this prefix and this name, if it has one.

    Text and raw data give None: random bytes match a signature about once in 50 million files.
    """
    suffix = posixpath.splitext(name)[1].lower()
    for pattern, known, suffixes in _SIGNATURES:
        if (not suffixes or suffix in suffixes) and re.match(pattern, prefix, re.DOTALL):
            return known
    if named := _BY_SUFFIX_ALONE.get(suffix):
        return named._replace(description=f"named like {named.description}")
    return None


def likely_format(prefix: bytes) -> KnownFormat | None:
    """Guess the format of a file that a parser has refused. Weaker evidence is enough here."""
    if known := known_format(prefix):
        return known
    if re.match(rb"\x80[\x02-\x05]", prefix):
        return _PICKLE
    text = prefix.removeprefix(b"\xef\xbb\xbf").lstrip()
    if re.match(rb"<(?i:!doctype|html|head|body|\?xml|!--)", text):
        return KnownFormat("an HTML or XML page, probably a server's error", "download it again")
    if re.match(rb'\{\s*"', text):
        return KnownFormat("JSON", "is it an index, or a server's error?")
    return None
