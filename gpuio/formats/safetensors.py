"""safetensors: the length of a JSON object in 8 bytes, that object, and the tensors' bytes."""

import functools
import json
import math
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime import lazy_import
from gpuio._runtime.gil import paced, paced_slices
from gpuio.formats import complex128
from gpuio.formats._errors import damaged, quoted, truncated, wrong_format
from gpuio.formats._format import FileFormat, Header, Scan, read_start
from gpuio.formats._json import JsonObject
from gpuio.formats._tensor_layout import (
    MAX_LENGTH,
    TensorLayout,
    check_no_overlap,
    checked_shape,
)
from gpuio.formats._tensor_table import (
    Column,
    TensorTable,
    distinct_rows,
    first_repeat,
    rows_by_name,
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
        entries = JsonObject(header, 8, range_key="data_offsets", decoder=_DECODER)
        names = entries.keys()
        rows, metadata = np.arange(len(names)), {}
        if (row := _index_of_metadata(names)) is not None:
            del names[row]
            rows, metadata = np.delete(rows, row), _metadata(entries, row)
        tensors = _tensors(entries, rows, names, len(header), size)
        return Header(complex128.restore(tensors, metadata), metadata)
    except FormatError:
        raise
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not JSON in UTF-8 ({error})") from None


def _without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise damaged(f"it names {quoted(name)} twice")
        found[name] = value
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)


def _index_of_metadata(names: list[str]) -> int | None:
    parts = (part for part in paced_slices(len(names), 1024) if METADATA_KEY in names[part])
    indices = [
        index
        for part in parts
        for index in range(part.start, part.stop)
        if names[index] == METADATA_KEY
    ]
    if len(indices) > 1:
        raise damaged(f"it names {quoted(METADATA_KEY)} twice")
    return indices[0] if indices else None


def _metadata(entries: JsonObject, row: int) -> dict[str, str]:
    if members := entries.object_at(row):
        metadata = _without_duplicates(paced(zip(members.keys(), members.values(), strict=True)))
    else:
        metadata = entries.value(row) or {}
    if not isinstance(metadata, dict) or any(type(v) is not str for v in paced(metadata.values())):
        raise damaged("its metadata is not all text")
    return metadata


def _tensors(
    entries: JsonObject, rows: Column, names: list[str], data_offset: int, size: int
) -> TensorTable:
    """Check these rows of the header, which have these names."""
    if len(row_of := rows_by_name(names)) < len(names):
        raise damaged(f"it names {quoted(names[first_repeat(names)[1]])} twice")

    # Only the first entry of each kind is parsed. The others differ from it in their range at most.
    alike, starts = entries.first_alike[rows], entries.range_starts[rows]
    has_range, lengths = starts >= 0, entries.range_ends[rows] - starts
    firsts, kind_numbers = distinct_rows(alike)
    if (lengths != lengths[firsts][kind_numbers]).any():
        # Unless the dtype is unknown, some range does not fit its shape, and parsing will say so.
        firsts, kind_numbers = distinct_rows(alike, lengths)
    kinds: list[TensorLayout] = []
    kind_offsets, kind_sizes = np.empty((2, firsts.size), np.uint64)
    for number, index in enumerate(paced(firsts)):
        tensor = _tensor(names[index], entries.value(rows[index]), data_offset)
        kind_offsets[number], kind_sizes[number] = tensor.offset, tensor.nbytes
        kinds.append(tensor._replace(offset=0))

    sizes = kind_sizes[kind_numbers]
    offsets = np.where(
        has_range, (starts + data_offset).view(np.uint64), kind_offsets[kind_numbers]
    )
    check_no_overlap("tensors", names, offsets, sizes)
    if (end := int((offsets + sizes).max(initial=0, where=sizes > 0))) > size:
        raise truncated(end, size)
    # An empty tensor may claim any offset.
    offsets = np.minimum(offsets, size).view(np.int64)
    return TensorTable(names, row_of, offsets, kind_numbers, kinds)


def _tensor(name: str, entry: Any, data_offset: int) -> TensorLayout:
    match entry:
        case {"dtype": str(code), "shape": lengths, "data_offsets": [int(start), int(end)]}:
            shape = checked_shape(lengths)
        case _:
            raise damaged(f"{quoted(name)} lacks a dtype, a shape or its two data_offsets")
    if (dtype := _dtype_of(code)) is None:
        if not 0 <= start <= end <= MAX_LENGTH:
            raise damaged(f"the data_offsets of {quoted(name)} are no range of bytes")
        as_bytes = TensorLayout((end - start,), np.dtype(np.uint8), data_offset + start)
        return as_bytes._replace(packed_shape=shape, unknown_dtype=code or repr(code))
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


def _dtype_of(code: str) -> np.dtype[Any] | None:
    """Return the dtype that holds such elements, or None if gpuio or ml_dtypes has none."""
    try:
        return _dtype("uint8" if code in PACKED_BITS else DTYPES[code])
    except (KeyError, TypeError):
        return None


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        lazy_import.module("ml_dtypes")  # Importing it registers those names with NumPy.
    return np.dtype(name)
