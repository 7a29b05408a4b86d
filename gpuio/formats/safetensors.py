"""safetensors: the length of a JSON object in 8 bytes, that object, and the tensors' bytes."""

import functools
import json
import math
from collections.abc import Container
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime import lazy_import
from gpuio.formats._errors import damaged, quoted, truncated, wrong_format
from gpuio.formats._format import FileFormat, Header, Scan, read_start
from gpuio.formats._json import check_depth
from gpuio.formats._tensor_layout import (
    DATA_ALIGNMENT,
    MAX_LENGTH,
    TensorLayout,
    check_no_overlap,
    checked_shape,
)

MAX_JSON_BYTES = 100_000_000
"""The format's own library has the same limit."""
METADATA_KEY = "__metadata__"

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
"""The size of each packed dtype. gpuio gives such a tensor as bytes, so its last axis shrinks."""


def matches(prefix: bytes) -> bool:
    return len(prefix) >= 10 and prefix[8:].lstrip()[:1] == b"{"


def scan(prefix: bytes, size: int, wanted: Container[str] | None) -> Scan[Header]:
    header = yield from read_start(prefix, header_bytes(prefix, size))
    return parse(header, size)


FORMAT = FileFormat("safetensors", ".safetensors", matches, scan)


def json_bytes(prefix: bytes) -> int:
    """Return the length that a file claims for its JSON object."""
    return int.from_bytes(prefix[:8], "little")


def header_bytes(prefix: bytes, size: int) -> int:
    """Return the length of the header of a file with this prefix and this size."""
    length = json_bytes(prefix)
    if not matches(prefix):
        raise wrong_format(prefix, "a safetensors file", "it has no JSON header")
    if length > MAX_JSON_BYTES:
        why = f"its header would have {length} bytes, and the limit is {MAX_JSON_BYTES}"
        raise wrong_format(prefix, "a safetensors file", why)
    if 8 + length > size:
        raise truncated(8 + length, size)
    return 8 + length


def parse(header: bytes, size: int) -> Header:
    """Parse the whole header of a file of this size."""
    try:
        entries = json.loads(
            check_depth(header[8:].decode()), object_pairs_hook=_without_duplicates
        )
    except FormatError:
        raise
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not JSON in UTF-8 ({error})") from None
    metadata = entries.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or any(type(text) is not str for text in metadata.values()):
        raise damaged("its metadata is not all text")

    tensors = {name: _tensor(name, entry, len(header)) for name, entry in entries.items()}
    spans = [(t.offset, nbytes, name) for name, t in tensors.items() if (nbytes := t.nbytes)]
    check_no_overlap("tensors", spans)
    if (end := max((offset + nbytes for offset, nbytes, _ in spans), default=0)) > size:
        raise truncated(end, size)
    return Header(tensors, metadata)


def header_for(tensors: dict[str, TensorLayout], metadata: dict[str, str]) -> bytes:
    """Return the header to write for these tensors, whose offsets count from the header's end."""
    entries: dict[str, object] = {METADATA_KEY: metadata} if metadata else {}
    for name, tensor in tensors.items():
        if name == METADATA_KEY:
            raise ValueError(f"safetensors keeps the name {METADATA_KEY} for itself")
        shape, code = tensor.shape, tensor.packed or _code_of(tensor.dtype)
        if not code or (tensor.packed and not shape):
            raise ValueError(f"safetensors cannot hold {quoted(name)}, of the dtype {tensor.dtype}")
        if tensor.packed:
            length, spare_bits = divmod(shape[-1] * 8, PACKED_BITS[code])
            if spare_bits:
                raise ValueError(f"the rows of {quoted(name)} end within an element of {code}")
            shape = tensor.packed_shape or (*shape[:-1], length)
        ends = tensor.offset, tensor.offset + tensor.nbytes
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": ends}
    try:
        text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise ValueError(f"names and metadata must be Unicode, and {near!r} is not") from None
    text += b" " * (-(8 + len(text)) % DATA_ALIGNMENT)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"its header would have {len(text)} bytes: the limit is {MAX_JSON_BYTES}")
    return len(text).to_bytes(8, "little") + text


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise damaged(f"it names {quoted(name)} twice")
        found[name] = value
    return found


def _tensor(name: str, entry: Any, data_offset: int) -> TensorLayout:
    match entry:
        case {"dtype": str(code), "shape": lengths, "data_offsets": [int(start), int(end)]}:
            shape = checked_shape(lengths)
        case _:
            raise damaged(f"{quoted(name)} lacks a dtype, a shape or its two data_offsets")
    if code not in DTYPES and code not in PACKED_BITS:
        raise FormatError(f"{quoted(name)} has the dtype {quoted(code)}, which gpuio does not know")
    dtype = _dtype(DTYPES.get(code, "uint8"))
    bits = PACKED_BITS.get(code, 8 * dtype.itemsize)
    if not 0 <= start <= MAX_LENGTH or math.prod(shape) * bits != 8 * (end - start):
        raise damaged(f"the data_offsets of {quoted(name)} do not fit its shape {shape} of {code}")
    offset = data_offset + start
    if code not in PACKED_BITS:
        return TensorLayout(shape, dtype, offset)
    row_bytes, spare_bits = divmod(shape[-1] * bits, 8)
    if spare_bits:
        return TensorLayout((end - start,), dtype, offset, packed=code, packed_shape=shape)
    return TensorLayout((*shape[:-1], row_bytes), dtype, offset, packed=code)


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        lazy_import.module("ml_dtypes")  # Importing it registers those names with NumPy.
    return np.dtype(name)


@functools.lru_cache(64)
def _code_of(dtype: np.dtype[Any]) -> str | None:
    return next((code for code, name in DTYPES.items() if name == dtype.name), None)
