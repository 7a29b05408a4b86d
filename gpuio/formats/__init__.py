"""The headers of the files that hold arrays. Nothing here does IO, and nothing is unpickled.

`npy` and `safetensors` have `header_bytes`, which takes the file's first `PREFIX_BYTES`, and
`parse`, which takes the whole header. `npz` has many headers, so it has a `Scan`, which asks for
the bytes that it needs. `sharded` finds a model's files, and `state` keeps nested state in one.
`known_format` recognizes these and other well-known formats, so that a refusal can name them.

All raise FormatError, and leave it to `naming` to name the file.
"""

from gpuio.formats import npy, safetensors
from gpuio.formats._errors import mistaken, naming, quoted
from gpuio.formats._signatures import KnownFormat, known_format
from gpuio.formats._tensor import PREFIX_BYTES, Scan, TensorLayout

__all__ = [
    "PREFIX_BYTES",
    "KnownFormat",
    "Scan",
    "TensorLayout",
    "known_format",
    "mistaken",
    "naming",
    "npy",
    "quoted",
    "safetensors",
]
