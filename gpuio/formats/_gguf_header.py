"""Parses the header of a GGUF file.

The header has no length, so it is read in growing steps. Most of it is a tokenizer's lists of
strings. A load only skips those, and they are decoded when the metadata is looked at.
"""

import math
import struct
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced, paced_slices, share_gil
from gpuio.formats import _scanner
from gpuio.formats._errors import damaged, quoted, truncated, wrong_format
from gpuio.formats._format import Header, Scan
from gpuio.formats._tensor_layout import (
    MAX_DIMENSIONS,
    TensorLayout,
    check_no_overlap,
    checked_shape,
    dtype_named,
)
from gpuio.formats._tensor_table import column_of
from gpuio.formats.gguf import matches

VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
MAX_HEADER_BYTES = 100_000_000
MAX_ARRAY_DEPTH = 16
MAX_SPLIT_FILES = 0xFFFF
MIN_READ_BYTES = 256 << 10

PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
QUANTIZED_TYPES = {
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 40),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}
"""Each type's name, and how many elements and bytes a block of it has."""

_NUMBER_CODES = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
"""The types of the metadata that are numbers, each with its code for `struct`."""
_STRING, _ARRAY = 8, 9


def scan(prefix: bytes, size: int) -> Scan[Header]:
    if not matches(prefix):
        raise wrong_format(prefix, "a GGUF file", 'it does not start with "GGUF"')
    # A version is a small number, so its low bytes come last only in a big-endian file.
    reader = _HeaderReader(prefix, size, ">" if prefix[4:6] == b"\0\0" else "<")
    version, tensor_count, value_count = yield from reader.numbers("4xIQQ")
    if version not in VERSIONS:
        raise FormatError(f"it has the GGUF version {version}, and gpuio reads 2 and 3")
    reader.check_room(13 * value_count + 24 * tensor_count)  # None is shorter than that.

    places: dict[str, tuple[int, int]] = {}
    for _ in paced(range(value_count)):
        key = yield from reader.name(places)
        (kind,) = yield from reader.numbers("I")
        places[key] = kind, reader.at
        yield from reader.skip_values(kind, 1)
    entries: dict[str, tuple[list[int], int, int]] = {}
    for _ in paced(range(tensor_count)):
        name = yield from reader.name(entries)
        (axes,) = yield from reader.numbers("I")
        if axes > MAX_DIMENSIONS:
            raise damaged(f"{quoted(name)} has {axes} axes")
        *lengths, kind, offset = yield from reader.numbers(f"{axes}QIQ")
        entries[name] = lengths[::-1], kind, offset  # GGUF lists the innermost axis first.

    metadata = _GgufMetadata(reader.data, reader.order, places)
    alignment = metadata.integer("general.alignment", DEFAULT_ALIGNMENT)
    if alignment <= 0 or alignment.bit_count() != 1:
        raise damaged(f"its alignment is {alignment}, which is no power of two")
    tensors = _tensors(entries, reader.order, reader.at + -reader.at % alignment, size)
    return Header(tensors, metadata, split=_split_of(metadata))


class _HeaderReader:
    """Goes through a header, and asks for more of the file when it reaches the end of `data`."""

    def __init__(self, prefix: bytes, size: int, order: str) -> None:
        self.data, self.order, self.at = prefix, order, 0
        self._size = size

    def check_room(self, nbytes: int) -> None:
        """Raise FormatError unless the header can go on for so many more bytes."""
        if (end := self.at + nbytes) > self._size:
            raise truncated(end, self._size)
        if end > MAX_HEADER_BYTES:
            raise FormatError(f"its header is longer than the limit of {MAX_HEADER_BYTES} bytes")

    def numbers(self, codes: str) -> Scan[tuple[Any, ...]]:
        start, codes = self.at, self.order + codes
        yield from self._skip(struct.calcsize(codes))
        return struct.unpack_from(codes, self.data, start)

    def name(self, taken: Container[str]) -> Scan[str]:
        (length,) = yield from self.numbers("Q")
        yield from self._skip(length)
        if (name := _text(self.data[self.at - length : self.at])) in taken:
            raise damaged(f"it names {quoted(name)} twice")
        return name

    def skip_values(self, kind: int, count: int, depth: int = 0) -> Scan[None]:
        if kind in _NUMBER_CODES:
            yield from self._skip(count * struct.calcsize(self.order + _NUMBER_CODES[kind]))
        elif kind == _STRING:
            while count:
                yield from self._read_ahead(8 * count)
                self.at, count = _scanner.skip_strings(self.data, self.at, count, self.order == ">")
                if count:  # The next string reaches beyond the data.
                    yield from self._skip((yield from self.numbers("Q"))[0])
                    count -= 1
        elif kind != _ARRAY:
            raise damaged(f"its metadata has a value of the unknown type {kind}")
        elif depth == MAX_ARRAY_DEPTH:
            raise FormatError(f"its metadata has arrays more than {MAX_ARRAY_DEPTH} levels deep")
        else:
            self.check_room(12 * count)
            for _ in paced(range(count)):
                item_kind, length = yield from self.numbers("IQ")
                yield from self.skip_values(item_kind, length, depth + 1)

    def _skip(self, nbytes: int) -> Scan[None]:
        if self.at + nbytes > len(self.data):
            yield from self._read_ahead(nbytes)
        self.at += nbytes

    def _read_ahead(self, nbytes: int) -> Scan[None]:
        if (have := len(self.data)) < self.at + nbytes:
            self.check_room(nbytes)
            end = max(self.at + nbytes, MIN_READ_BYTES, 3 * have)
            (more,) = yield [(have, min(end, self._size, MAX_HEADER_BYTES) - have)]
            self.data = _scanner.join(self.data, more)


class _GgufMetadata(Mapping[str, Any]):
    """The metadata of a header that `_HeaderReader` has checked. A lookup decodes the value."""

    def __init__(self, data: bytes, order: str, places: dict[str, tuple[int, int]]) -> None:
        """`places` has the type and the offset of each key's value."""
        self._data, self._order, self._places = data, order, places

    def __getitem__(self, key: str) -> Any:
        return self._values(*self._places[key], 1)[0][0]

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def integer(self, key: str, default: int) -> int:
        if type(value := self.get(key, default)) is not int:
            raise damaged(f"its metadata {key} is no integer")
        return value

    def _values(self, kind: int, at: int, count: int) -> tuple[list[Any], int]:
        """Return so many values of one type from an offset on, and the offset after them."""
        data, values = self._data, list[Any]()
        if code := _NUMBER_CODES.get(kind):
            for part in paced_slices(count, 4096):
                codes = f"{self._order}{part.stop - part.start}{code}"
                values += struct.unpack_from(codes, data, at)
                at += struct.calcsize(codes)
        elif kind == _STRING:
            length_at = struct.Struct(f"{self._order}Q").unpack_from
            for part in paced_slices(count):
                for _ in range(part.start, part.stop):
                    start, at = at + 8, at + 8 + length_at(data, at)[0]
                    values.append(_text(data[start:at]))
        else:
            for _ in paced(range(count)):
                item_kind, length = struct.unpack_from(f"{self._order}IQ", data, at)
                items, at = self._values(item_kind, at + 12, length)
                values.append(items)
        return values, at


def _text(data: bytes) -> str:
    # Some tokenizers have tokens that are parts of characters. This keeps their bytes.
    return data.decode("utf-8", "surrogateescape")


def _tensors(
    entries: dict[str, tuple[list[int], int, int]], order: str, data_offset: int, size: int
) -> dict[str, TensorLayout]:
    tensors = {}
    for name, (lengths, kind, offset) in entries.items():
        tensor = _tensor(name, checked_shape(lengths), kind, order)
        if (end := data_offset + offset + tensor.nbytes) > size and tensor.nbytes:
            raise truncated(end, size)
        tensors[name] = tensor._replace(offset=min(data_offset + offset, size))
        share_gil()
    offsets = column_of(tensor.offset for tensor in tensors.values())
    sizes = column_of(tensor.nbytes for tensor in tensors.values())
    check_no_overlap("tensors", list(tensors), offsets, sizes)
    return tensors


def _tensor(name: str, shape: tuple[int, ...], kind: int, order: str) -> TensorLayout:
    """Return the layout of a tensor at the offset 0."""
    if kind in PLAIN_TYPES:
        dtype = dtype_named(PLAIN_TYPES[kind])
        return TensorLayout(shape, dtype.newbyteorder(">") if order == ">" else dtype, 0)
    as_bytes = TensorLayout((0,), np.dtype(np.uint8), 0, packed_shape=shape)
    if kind not in QUANTIZED_TYPES:  # Not even its size is known.
        return as_bytes._replace(unknown_dtype=f"GGML type {kind}")
    type_name, block_elements, block_bytes = QUANTIZED_TYPES[kind]
    blocks, spare = divmod(math.prod(shape[-1:]), block_elements)
    if spare:
        raise damaged(f"the rows of {quoted(name)} are no whole number of blocks of {type_name}")
    return as_bytes._replace(shape=(*shape[:-1], blocks * block_bytes), packed=type_name)


def _split_of(metadata: _GgufMetadata) -> tuple[int, int] | None:
    number, count = metadata.integer("split.no", 0), metadata.integer("split.count", 0)
    if count <= 1:  # A model whose files have been merged has the count 0.
        return None
    if not 0 <= number < count <= MAX_SPLIT_FILES:
        raise damaged(f"it claims to be file {number + 1} of a model of {count}")
    return number, count
