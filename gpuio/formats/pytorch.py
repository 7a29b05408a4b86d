"""A file of `torch.save` has a pickle of the state, and apart from it the bytes of each storage.

Since PyTorch 1.6 such a file is a zip archive. Its members are in one folder of any name:
"data.pkl" is the pickle, and "data/KEY" is a storage. Before that version it was five pickles in a
row, of which the fourth is the state and the fifth lists the keys. The storages follow in the order
of that list, each after 8 bytes that count its elements.

gpuio reads both, with the pickle protocols 2 to 5, and needs no PyTorch for that. The first bytes
decide, so a safetensors file that is named `.pt` loads too. Storages go straight to their device,
unless a zip tool has compressed them.

**Nothing in a file is ever run.** gpuio parses the pickle itself, and makes only these values:

- Dicts, `OrderedDict`, `Counter`, lists, tuples, sets, text, bytes, numbers and `None`, and the
  `_metadata` of a state dict.
- Views with any offset and strides. Those of one storage still share it, and it is read once. JAX
  gets copies.
- `Parameter`, `requires_grad`, attributes of tensors, lazy `conj()` views and bare storages. Other
  frameworks get plain arrays.
- Sparse, quantized, nested and meta tensors, dtypes, devices, layouts and `torch.Size`. These need
  PyTorch, or raise `UnavailableError`. Their parts are tensors with names such as `w.values`.
- `complex32`, packed fp4 and the `bits` dtypes. Other frameworks get unsigned integers.
- NumPy's scalars, dtypes and arrays of numbers or text, `frozenset` and `BytesIO`, though
  `weights_only=True` refuses them. Such an array is a plain value, and stays on the host.

Any other global, such as a model's class or `argparse.Namespace`, is a `FormatError` that names it.
So are TorchScript, and the tar archives of PyTorch 0.1. The indices of sparse tensors, and the
bounds of every view, are checked.

A tensor's name is its path in the state, joined with dots, and a file of just one calls it `arr_0`.
`device` acts as `map_location` does. Without it, tensors go to the context's device, but if the
file has tensors of both the host and a GPU, those of the host stay there. With `names`, only the
parts of a storage that those tensors need are read. A slice, or an array of `into`, gets a copy of
just its elements. `Context.array` opens a tensor that is in C's or Fortran's order, for reading.
"""

import re
from collections.abc import Container

from gpuio._runtime import lazy_import
from gpuio.formats import _zip
from gpuio.formats._format import FileFormat, Header, Scan

SHARED_SUFFIXES = (".ckpt", ".bin")
"""Other libraries use these too."""
SUFFIXES = (".pt", ".pth", *SHARED_SUFFIXES)
PICKLE_NAME, BYTE_ORDER_NAME, STORAGE_FOLDER = "data.pkl", "byteorder", "data/"
METADATA_NAME, METADATA_VERSION = ".gpuio/metadata.json", 1
"""gpuio keeps a save's `metadata` in this member, which PyTorch ignores."""
STORAGE_ALIGNMENT = 64
PADDING_TAG = b"FB"
"""PyTorch aligns a member's bytes with an extra field that has this tag."""
SIZE_MARK, SIZE_MARK_OFFSET, SIZE_OFFSET = b"gpuio1", 50, 56
"""gpuio puts this mark, and then the archive's size in 8 bytes, in the first member's padding."""

_MEMBER_NAME = re.compile(rb"[^/]*/(data\.pkl|data/\w*|version|byteorder|\.data/.*|\.\w+)")
OLD_START = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8", re.S)
"""A pickle of the number with which the format before PyTorch 1.6 starts."""


def matches(prefix: bytes) -> bool:
    name = _zip.first_name(prefix)
    # An archive that a zip tool has packed again may start with the entry of its folder.
    is_folder = name.endswith(b"/") and b".npy" not in prefix
    return bool(is_folder or _MEMBER_NAME.fullmatch(name) or OLD_START.match(prefix))


def scan(prefix: bytes, size: int, wanted: Container[str] | None) -> Scan[Header]:
    """The parser is large, so it is imported only for the first such file."""
    header: Header = yield from lazy_import.module("gpuio.formats._torch_files").scan(prefix, size)
    return header


FORMAT = FileFormat("PyTorch", SUFFIXES, matches, scan, suffix_decides=False)


def descriptor_bytes(header_offset: int, nbytes: int) -> int:
    """Return the size of the descriptor that PyTorch writes after a member's bytes."""
    return 0 if not nbytes else 24 if max(header_offset, nbytes) >= _zip.ZIP64_MARK else 16
