"""The headers of the files that hold arrays. Nothing here does IO, and nothing is unpickled.

Each format has `header_bytes`, which takes the file's first `PREFIX_BYTES`, and `parse`, which
takes the whole header. Both raise FormatError, and leave it to the caller to name the file.
"""

from gpuio.formats import npy, safetensors
from gpuio.formats._tensor import PREFIX_BYTES, Tensor

__all__ = ["PREFIX_BYTES", "Tensor", "npy", "safetensors"]
