"""Writes the header of a safetensors file, a few tensors at a time. `safetensors` reads it.

The text is what `json.dumps` would give without spaces. That function would hold the GIL for as
long as it ran, and would need a dict for each tensor.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from json.encoder import encode_basestring
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime.gil import paced, paced_slices
from gpuio.formats._errors import quoted
from gpuio.formats._tensor_layout import DATA_ALIGNMENT, MAX_DIMENSIONS
from gpuio.formats.safetensors import DTYPES, MAX_JSON_BYTES, METADATA_KEY, PACKED_BITS

CODES = {dtype_name: code for code, dtype_name in DTYPES.items()}
_CHARACTERS_PER_SLICE = 1 << 16


class SavedKind(NamedTuple):
    """What a header says of a tensor besides its name and place. Many tensors are of each kind."""

    shape: tuple[int, ...]
    dtype_name: str
    itemsize: int
    packed: str | None = None
    """This and `packed_shape` are as in `TensorLayout`."""
    packed_shape: tuple[int, ...] | None = None


def describe(tensor: SavedKind, name: Callable[[], str]) -> str:
    """Return a tensor's dtype and shape as a header has them. Its name is only for an error."""
    shape, code = tensor.shape, tensor.packed or CODES.get(tensor.dtype_name)
    if tensor.dtype_name == "complex128":  # See the module of that name.
        shape, code = (*shape, 2), "F64"
    if not code or len(shape) > MAX_DIMENSIONS or (tensor.packed and not shape):
        raise ValueError(
            f"safetensors cannot hold {quoted(name())}, of the dtype {tensor.dtype_name}"
        )
    if tensor.packed:
        length, spare_bits = divmod(shape[-1] * 8, PACKED_BITS[code])
        if spare_bits:
            raise ValueError(f"the rows of {quoted(name())} end within an element of {code}")
        shape = tensor.packed_shape or (*shape[:-1], length)
    return f'"dtype":"{code}","shape":[{",".join(map(str, shape))}]'


def check_text(names: Sequence[str], metadata: Mapping[str, str]) -> None:
    """Raise ValueError if a header cannot hold these names of tensors, or this metadata."""
    try:
        for part in paced_slices(len(names)):
            if METADATA_KEY in (some := names[part]):
                raise ValueError(f"safetensors keeps the name {METADATA_KEY} for itself")
            '","'.join(some).encode()
        for key, value in paced(metadata.items()):
            key.encode()
            value.encode()
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise ValueError(f"names and metadata must be Unicode, and {near!r} is not") from None


def header_for(
    names: Iterator[str],
    descriptions: Iterator[str],
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    metadata: Mapping[str, Iterable[str]],
) -> bytearray:
    """Return a whole header. Its names and metadata must have passed `check_text`.

    The first four arguments have an item for each tensor. `starts` and `ends` count from the
    header's end. Each value of `metadata` is given in parts, which may be of any length.
    """
    header = bytearray(8) + b"{"
    if metadata:
        header += f'"{METADATA_KEY}":{{'.encode()
        add_metadata(header, metadata)
        header[-1:] = b"},"
    for part in paced_slices(starts.size):
        entries = [
            f"{encode_basestring(next(names))}:"
            f'{{{next(descriptions)},"data_offsets":[{start},{end}]}},'
            for start, end in zip(starts[part].tolist(), ends[part].tolist(), strict=True)
        ]
        header += "".join(entries).encode()
    if header.endswith(b","):
        header.pop()
    header += b"}"
    header += b" " * (-len(header) % DATA_ALIGNMENT)
    if (length := len(header) - 8) > MAX_JSON_BYTES:
        raise ValueError(f"its header would have {length} bytes: the limit is {MAX_JSON_BYTES}")
    header[:8] = length.to_bytes(8, "little")
    return header


def add_metadata(text: bytearray, metadata: Mapping[str, Iterable[str]]) -> None:
    """Add members to a JSON object, each with a comma after it. Each value is given in parts."""
    for key, parts in metadata.items():
        text += f'{encode_basestring(key)}:"'.encode()
        for each in parts:
            for part in paced_slices(len(each), _CHARACTERS_PER_SLICE):
                text += encode_basestring(each[part])[1:-1].encode()
        text += b'",'
