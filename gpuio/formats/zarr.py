"""The metadata of zarr 2 and 3, and the index of a shard.

A zarr array is a folder with a JSON document and a file for each chunk. With sharding, a file is a
*shard*, which holds several chunks and an index of their offsets and sizes. Here "chunk" always
means what is decoded at once, which zarr calls an inner chunk if there are shards.

This module reads the documents itself, because zarr-python's metadata classes cannot do the job.
In zarr-python 3.1, which is the last release for Python 3.11:

- They are in `zarr.core`, which the library declares private. Its public way in is to open an
  array on a store, whose IO would bypass gpuio's requests and their deadlines.
- They refuse valid arrays that gpuio reads: bfloat16 and float8, a transpose before the sharding
  codec, codecs that are given by name alone, and records whose fields have shapes.
- They accept what would give wrong values or no useful error, such as a storage transformer or a
  chunk of length 0. So the checks here would be needed in any case.
- They find codecs by name among all installed plug-ins, so a file would choose code to import.
"""

import base64
import contextlib
import json
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import FormatError
from gpuio.formats._chunked_names import ZARR_DOCUMENTS
from gpuio.formats._errors import quoted
from gpuio.formats.chunk_codecs import (
    Bytes,
    Codec,
    CodecChain,
    codec_named,
    filter_named,
    require,
    unknown_codec,
)
from gpuio.formats.chunk_layout import ChunkIndex, ChunkLayout, check_plain

V3_NODE, V2_ARRAY, V2_GROUP = ZARR_DOCUMENTS
V2_ATTRS, V2_CONSOLIDATED = ".zattrs", ".zmetadata"
MAX_DOCUMENT_BYTES = 64 << 20
MAX_INDEX_BYTES = 1 << 30
NO_CHUNK = ((1 << 64) - 1,) * 2
"""A shard's index has this as the offset and the size of a chunk that was never written."""

_V3_NUMBERS = {
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "storage_transformers", "dimension_names"),
}

Document = Mapping[str, Any]


class Sharding(NamedTuple):
    """How the chunks of a shard are found."""

    counts: tuple[int, ...]
    """The chunks of a shard along each of the array's axes."""
    axis_order: tuple[int, ...]
    """The array's axes in the order in which the index has them."""
    index_codecs: CodecChain
    index_dtype: np.dtype[Any]
    is_index_first: bool

    def decode_index(self, stored: Bytes) -> NDArray[np.uint64]:
        """Return the offset and the size of each chunk, by its place in the shard."""
        data = self.index_codecs.decode(stored, np.empty(self.index_codecs.nbytes, np.uint8))
        table = data.view(self.index_dtype).reshape(*(self.counts[a] for a in self.axis_order), 2)
        return table.transpose(*np.argsort(self.axis_order).tolist(), len(self.counts))


class ZarrArray(NamedTuple):
    layout: ChunkLayout
    codecs: CodecChain
    sharding: Sharding | None
    key_prefix: tuple[str, ...]
    key_separator: str

    def file_name(self, file_index: ChunkIndex) -> str:
        """Return the path within the array's folder of a chunk, or with sharding of a shard."""
        return self.key_separator.join([*self.key_prefix, *map(str, file_index)]) or "0"


def parse_document(text: bytes) -> Document:
    with _checking():
        document = json.loads(text)
        if not isinstance(document, dict):
            raise ValueError("it is no JSON object")
        return document


def is_array(document: Document) -> bool:
    return "shape" in document or document.get("node_type") == "array"


def parse_array(document: Document, v2_attrs: Document) -> ZarrArray:
    """Return what an array's document describes. This imports the codecs' libraries."""
    with _checking():
        if (version := document["zarr_format"]) not in (2, 3):
            raise FormatError(f"it is of zarr {quoted(version)}, and gpuio reads 2 and 3")
        return _parse_v3(document) if version == 3 else _parse_v2(document, v2_attrs)


def consolidated_arrays(document: Document) -> list[str] | None:
    """Return the paths of the arrays that a group's document lists, or None if it has no list."""
    with _checking():
        if "zarr_consolidated_format" in document:
            paths = map(posixpath.split, document["metadata"])
            return [folder for folder, name in paths if name == V2_ARRAY]
        if listed := document.get("consolidated_metadata"):
            return [path for path, each in listed["metadata"].items() if is_array(each)]
        return None


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except KeyError as error:
        raise FormatError(f"its zarr metadata is damaged: it lacks {error}") from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise FormatError(f"its zarr metadata is damaged: {error}") from None
    except (SyntaxError, ValueError) as error:  # NumPy raises the first for some dtypes' texts.
        raise FormatError(f"its zarr metadata is damaged: {error}") from None


def _lengths(given: Any) -> tuple[int, ...]:
    if not isinstance(given, list) or not all(type(n) is int and n >= 0 for n in given):
        raise ValueError(f"{quoted(given)} is no shape")
    return tuple(given)


def _one_of(value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{quoted(value)} is none of {', '.join(choices)}")
    return str(value)


def _parse_v2(document: Document, attrs: Document) -> ZarrArray:
    shape, dtype = _lengths(document["shape"]), _v2_dtype(document["dtype"])
    check_plain(dtype)
    order = tuple(range(len(shape)))[:: 1 if _one_of(document["order"], "C", "F") == "C" else -1]
    fill_value = _fill_value(document.get("fill_value"), dtype)
    layout = ChunkLayout(shape, dtype, _lengths(document["chunks"]), order, fill_value, attrs)
    layout.check()
    steps = [*(document.get("filters") or ()), document["compressor"]]
    codecs = [filter_named(step["id"], step) for step in steps if step is not None]
    separator = _one_of(document.get("dimension_separator") or ".", ".", "/")
    return ZarrArray(layout, CodecChain(codecs, layout.chunk_bytes), None, (), separator)


def _v2_dtype(given: Any) -> np.dtype[Any]:
    if isinstance(given, str):
        return _extended_dtype(given) or np.dtype(given)
    return np.dtype([(name, _v2_dtype(kind), *map(tuple, shape)) for name, kind, *shape in given])


def _named(entry: Any) -> tuple[str, Document]:
    """Return the name and the settings of a codec, or of any other extension of zarr 3."""
    if isinstance(entry, str):
        return entry, {}
    return entry["name"], entry.get("configuration") or {}


def _parse_v3(document: Document) -> ZarrArray:
    for field, value in document.items():
        is_optional = isinstance(value, dict) and value.get("must_understand") is False
        if field not in _V3_FIELDS and value is not None and not is_optional:
            raise _unsupported("the field", field)
    for transformer in document.get("storage_transformers") or ():
        raise _unsupported("the storage transformer", _named(transformer)[0])
    grid_name, grid = _named(document["chunk_grid"])
    if grid_name != "regular":
        raise _unsupported("the chunk grid", grid_name)
    encoding, keys = _named(document["chunk_key_encoding"])
    if encoding not in ("default", "v2"):
        raise _unsupported("the key encoding", encoding)
    prefix, separator = (("c",), "/") if encoding == "default" else ((), ".")
    separator = _one_of(keys.get("separator", separator), ".", "/")

    shape, chunk_shape = _lengths(document["shape"]), _lengths(grid["chunk_shape"])
    dtype = _v3_dtype(document["data_type"])
    order, entries = _take_transposes(document["codecs"], tuple(range(len(shape))))
    sharding = None
    name, settings = _named(entries[0])
    if name == "sharding_indexed":
        for entry in entries[1:]:
            raise _unsupported("whole shards that are encoded with", _named(entry)[0])
        sharding, chunk_shape = _parse_sharding(settings, chunk_shape, order)
        order, entries = _take_transposes(settings["codecs"], order)
    fill_value = _fill_value(document["fill_value"], dtype)
    dtype, codecs = _parse_byte_codecs(entries, dtype)
    attrs = dict(document.get("attributes") or {})
    layout = ChunkLayout(shape, dtype, chunk_shape, order, fill_value.astype(dtype), attrs)
    layout.check()
    return ZarrArray(layout, CodecChain(codecs, layout.chunk_bytes), sharding, prefix, separator)


def _unsupported(what: str, name: object) -> FormatError:
    return FormatError(f"it has {what} {quoted(name)}, which gpuio cannot read")


def _take_transposes(
    entries: Sequence[Any], order: tuple[int, ...]
) -> tuple[tuple[int, ...], Sequence[Any]]:
    """Apply the codecs from arrays to arrays. Return the axes' order, and the other codecs."""
    for number, (name, settings) in enumerate(map(_named, entries)):
        if name == "transpose":
            if sorted(axes := _lengths(settings["order"])) != sorted(order):
                raise ValueError(f"{axes} is no order of its axes")
            order = tuple(order[axis] for axis in axes)
        elif name not in ("numcodecs.bitround", "bitround"):  # Decoding that changes nothing.
            return order, entries[number:]
    raise ValueError("no codec turns its elements into bytes")


def _parse_byte_codecs(
    entries: Sequence[Any], dtype: np.dtype[Any]
) -> tuple[np.dtype[Any], list[Codec]]:
    """Return the dtype in its stored byte order, and the codecs from bytes to bytes."""
    (name, settings), *others = map(_named, entries)
    if name == "sharding_indexed":
        raise _unsupported("shards within shards, by the codec", name)
    if name != "bytes":
        raise unknown_codec(name)
    if _one_of(settings.get("endian") or "little", "little", "big") == "big" and dtype.itemsize > 1:
        if dtype.kind == "V":
            raise _unsupported("big-endian elements of the type", str(dtype))
        dtype = dtype.newbyteorder(">")
    return dtype, [codec_named(name.removeprefix("numcodecs."), each) for name, each in others]


def _parse_sharding(
    settings: Document, shard_shape: tuple[int, ...], order: tuple[int, ...]
) -> tuple[Sharding, tuple[int, ...]]:
    """Return the sharding and a chunk's shape. The settings have the axes in `order`."""
    by_axis = dict(zip(order, _lengths(settings["chunk_shape"]), strict=True))
    chunk_shape = tuple(by_axis[axis] for axis in range(len(order)))
    pairs = list(zip(shard_shape, chunk_shape, strict=True))
    if any(not outer or not inner or outer % inner for outer, inner in pairs):
        raise ValueError(f"its chunks {chunk_shape} do not divide its shards {shard_shape}")
    counts = tuple(outer // inner for outer, inner in pairs)
    dtype, codecs = _parse_byte_codecs(settings["index_codecs"], np.dtype(np.uint64))
    chain = CodecChain(codecs, 2 * dtype.itemsize * math.prod(counts))
    if not chain.has_fixed_size or chain.nbytes > MAX_INDEX_BYTES:
        raise ValueError("the index of a shard is compressed, or larger than 1 GiB")
    is_first = _one_of(settings.get("index_location", "end"), "start", "end") == "start"
    return Sharding(counts, order, chain, dtype, is_first), chunk_shape


def _extended_dtype(name: str) -> np.dtype[Any] | None:
    if not name.startswith(("bfloat16", "float8_")):
        return None
    kind: type[np.generic] = getattr(require("ml_dtypes", "ml_dtypes", f"The dtype {name}"), name)
    return np.dtype(kind)


def _v3_dtype(given: Any) -> np.dtype[Any]:
    name, settings = _named(given)
    if name in _V3_NUMBERS:
        return np.dtype(name)
    match name:
        case "numpy.datetime64" | "numpy.timedelta64":
            unit = settings["unit"]
            step = "" if unit == "generic" else f"[{settings['scale_factor']}{unit}]"
            return np.dtype(name.removeprefix("numpy.") + step)
        case "fixed_length_utf32":
            return np.dtype(f"U{settings['length_bytes'] // 4}")
        case "null_terminated_bytes" | "raw_bytes":
            return np.dtype(f"{'V' if name == 'raw_bytes' else 'S'}{settings['length_bytes']}")
        case "structured":
            return np.dtype([(field, _v3_dtype(kind)) for field, kind in settings["fields"]])
    if dtype := _extended_dtype(name):
        return dtype
    raise _unsupported("the data type", name)


def _fill_value(given: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if given is None and dtype.kind in "Mm":
        given = "NaT"
    if given is None or (dtype.kind == "U" and given == 0):
        return np.zeros((), dtype)
    if dtype.kind == "S" or dtype.type is np.void:
        data = base64.b64decode(given) if isinstance(given, str) else bytes(min(given, 0))
        return np.frombuffer(data.ljust(dtype.itemsize, b"\0"), dtype).reshape(())
    if dtype.kind == "c" and isinstance(given, list):
        half = np.dtype(f"f{dtype.itemsize // 2}")
        parts = np.stack([_fill_value(part, half) for part in given])
        return parts.view(f"c{dtype.itemsize}").reshape(()).astype(dtype)
    if dtype.kind not in "UMm" and isinstance(given, str):
        if given.startswith("0x"):  # These are the bits of a floating-point number.
            bits = np.array(int(given, 16), f"u{dtype.itemsize}")
            return bits.view(dtype.newbyteorder("=")).astype(dtype)
        given = int(given) if dtype.kind in "iu" else float(given)
    if dtype.kind in "iu" and given != int(given):
        raise ValueError(f"its fill value {quoted(given)} is no integer")
    return np.array(given, dtype).reshape(())
