"""NumPy's .npy, versions 1 to 3.

The header is a magic string, a version, a length, and a Python literal with the dtype (`descr`),
the order and the shape. The array's bytes follow it.
"""

import math
import re
import warnings
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio.formats import _literals
from gpuio.formats._errors import damaged, quoted, truncated, wrong_format
from gpuio.formats._format import ONLY_ARRAY, FileFormat, Header, Scan, read_start
from gpuio.formats._tensor_layout import DATA_ALIGNMENT, TensorLayout, checked_shape

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 20
MAX_ITEMS = 300_000
"""The limit on the work of parsing a header. An *item* is a comma or an opening bracket.

A plain field of a record has three items, in at least 14 bytes."""
USUAL_FIELDS = 16
"""Each array gets a copy of its dtype, so each field beyond these is an item in every array."""
USUAL_LEVELS = 4
"""How deep records and subarrays usually nest. When NumPy copies an array it visits a field once
for each level, so a deeper field counts as one more item for each further level."""
MAX_PARTS_PER_BYTE = 256
"""Without this limit on a dtype, subarrays of empty records make a copy of two bytes take years."""
NUMPY_ALIGNMENT = 64
NUMPY_MAX_CHARACTERS = 10_000
"""`numpy.load` refuses a longer header by default. The padding counts."""

_VERSIONS = {1: (2, "latin1"), 2: (4, "latin1"), 3: (4, "utf8")}
"""For each version, how many bytes the header's length takes, and the encoding of its text."""
_PLAIN_TYPE = re.compile(r"[<>|=]?[A-Za-z?]\w*(\[\w+(/\d+)?\])?")  # Such as "<f4" or "<M8[ns]".
_USUAL_START = "{'descr': "
_USUAL_END = re.compile(
    r"(True|False), 'shape': \((|\d{1,19},|\d{1,19}(?:, \d{1,19}){1,63})\)(?:, )?\} *\n", re.ASCII
)


def matches(prefix: bytes) -> bool:
    return prefix.startswith(MAGIC)


def scan(prefix: bytes, size: int, wanted: Container[str] | None) -> Scan[Header]:
    header = yield from read_start(prefix, header_bytes(prefix, size))
    return Header({ONLY_ARRAY: parse(header, size)})


FORMAT = FileFormat(".npy", ".npy", matches, scan, is_single_array=True)


def header_bytes(prefix: bytes, size: int) -> int:
    """Return the length of the header of a file with this prefix and this size."""
    if not matches(prefix):
        raise wrong_format(prefix, "a .npy file", "it does not start as one")
    if len(prefix) < 12:
        raise truncated(12, len(prefix))
    if prefix[6] not in _VERSIONS:
        raise FormatError(f"it is of .npy version {prefix[6]}, and gpuio knows 1 to 3")
    start = 8 + _VERSIONS[prefix[6]][0]
    end = start + int.from_bytes(prefix[8:start], "little")
    if end > MAX_HEADER_BYTES:
        raise damaged(f"it claims {end} bytes, and the limit is {MAX_HEADER_BYTES}")
    if end > size:
        raise truncated(end, size)
    return end


def parse(header: bytes, size: int) -> TensorLayout:
    """Parse the whole header of a file of this size."""
    return BudgetedParser(MAX_ITEMS).parse(header, size)


class _ParsedDtype(NamedTuple):
    dtype: np.dtype[Any]
    items: int
    """How many items each array of this dtype counts for, besides those of its header."""

    @classmethod
    def of(cls, descr: Any) -> "_ParsedDtype":
        return cls(_dtype(descr), max(_count_fields(descr, 1) - USUAL_FIELDS, 0))


class BudgetedParser:
    """Parses headers, and bounds the work that they take together.

    A compressed archive can hold many long headers in few bytes. A dtype that comes again is
    parsed only once, and so counts for less.
    """

    def __init__(self, max_items: int) -> None:
        self._max_items, self._items = max_items, 0
        self._dtypes: dict[str, _ParsedDtype] = {}
        """The dtypes so far, by the text of the `descr` that each was made from."""

    def parse(self, header: bytes, size: int) -> TensorLayout:
        length_bytes, encoding = _VERSIONS[header[6]]
        try:
            text = header[8 + length_bytes :].decode(encoding)
        except UnicodeDecodeError:
            raise damaged("it is not in UTF-8") from None
        (dtype, items), order, shape = self._usual_fields(text) or self._any_fields(text)
        self._count(items)
        tensor = TensorLayout(checked_shape(shape), dtype, len(header), order)
        if tensor.offset + tensor.nbytes > size:
            raise truncated(tensor.offset + tensor.nbytes, size)
        return tensor

    def _usual_fields(self, text: str) -> tuple[_ParsedDtype, bool, object] | None:
        """Parse a header quickly if it is laid out as NumPy writes it, and else return None."""
        start, _, end = text.rpartition(", 'fortran_order': ")
        usual = _USUAL_END.fullmatch(end)
        if not usual or not start.startswith(_USUAL_START):
            return None
        descr = start.removeprefix(_USUAL_START)
        if descr not in self._dtypes:
            self._dtypes[descr] = _ParsedDtype.of(self._literal(descr))
        shape = [int(length) for length in usual[2].replace(",", " ").split()]
        return self._dtypes[descr], usual[1] == "True", shape

    def _any_fields(self, text: str) -> tuple[_ParsedDtype, bool, object]:
        fields = self._literal(text)
        if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
            raise damaged("it should hold descr, fortran_order and shape")
        if not isinstance(order := fields["fortran_order"], bool):
            raise damaged(f"fortran_order is {quoted(order)}")
        return _ParsedDtype.of(fields["descr"]), order, fields["shape"]

    def _literal(self, text: str) -> object:
        self._count(sum(map(text.count, ",([{")))
        try:
            return _literals.parse(text)
        except ValueError:
            raise damaged("it is no Python literal") from None

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > self._max_items:
            raise FormatError(
                "the dtypes in this file have too many fields, or nest them too deeply, for a file "
                "of its size. If it holds several arrays, load fewer at a time, with names="
            )


def header_for(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Return the header to write for an array. `numpy.load` accepts it if it accepts its own."""
    descr = np.lib.format.dtype_to_descr(dtype)
    text = repr({"descr": descr, "fortran_order": False, "shape": tuple(map(int, shape))})
    is_latin1 = max(text) <= "\xff"
    version = 1 if is_latin1 and len(text) < (1 << 16) - DATA_ALIGNMENT else 3
    length_bytes, encoding = _VERSIONS[version]
    data = text.encode(encoding)
    data += b" " * _padding(8 + length_bytes + len(data) + 1, len(text) + 1) + b"\n"
    header = MAGIC + bytes([version, 0]) + len(data).to_bytes(length_bytes, "little") + data
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the dtype has so many fields that the header of a .npy file would have "
            f"{len(header)} bytes, and the limit is {MAX_HEADER_BYTES}: use a raw file"
        )
    try:
        round_trips = parse(header, len(header) + math.prod(shape) * dtype.itemsize).dtype == dtype
    except FormatError:
        round_trips = False
    if not round_trips:
        raise ValueError(
            f"a .npy file cannot hold the dtype {dtype}: use safetensors or a raw file"
        )
    return header


def _padding(nbytes: int, characters: int) -> int:
    """Return how many spaces align the data: to a sector, unless NumPy would refuse so many."""
    for alignment in (DATA_ALIGNMENT, 512, NUMPY_ALIGNMENT):
        if characters + -nbytes % alignment <= NUMPY_MAX_CHARACTERS:
            return -nbytes % alignment
    return -nbytes % DATA_ALIGNMENT


def _dtype(descr: Any) -> np.dtype[Any]:
    try:
        parts = _count_parts(descr)
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of old names of types.
            dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(descr)
    except Exception:  # NumPy raises many kinds of error here.
        raise damaged(f"{quoted(descr)} is no dtype that NumPy writes") from None
    if dtype.hasobject:
        raise FormatError("it holds Python objects as a pickle, which gpuio never loads")
    if not dtype.itemsize or dtype.subdtype:
        raise FormatError(f"the elements of its dtype {quoted(descr)} have no fixed size")
    if parts > MAX_PARTS_PER_BYTE * (dtype.itemsize + 1):
        raise damaged(f"its dtype {quoted(descr)} has far more parts than bytes")
    return dtype


def _count_parts(descr: Any) -> int:
    """Count the fields and subarray elements that a copy of one element visits, even empty ones.

    Raise ValueError or TypeError unless `descr` has the form that NumPy writes.
    """
    match descr:
        case str() if _PLAIN_TYPE.fullmatch(descr):
            return 1
        case tuple((base, shape)):
            return _count_parts(base) * math.prod(
                checked_shape([shape] if type(shape) is int else shape)
            )
        case list():
            return 1 + sum(
                max(_count_parts(field[1] if len(field) == 2 else tuple(field[1:])), 1)
                for field in descr
            )
    raise ValueError("it is neither a type, a list of fields, nor a subarray")


def _count_fields(descr: Any, level: int) -> int:
    """Count the fields of a valid `descr`, each once more for each level past `USUAL_LEVELS`."""
    if isinstance(descr, tuple):
        return _count_fields(descr[0], level + 1)
    if not isinstance(descr, list):
        return 0
    nested = (field for field in descr if not isinstance(field[1], str))
    # A field of three items is a subarray, which is a level of its own.
    below = sum(_count_fields(field[1], level + len(field) - 1) for field in nested)
    return (1 + max(level - USUAL_LEVELS, 0)) * len(descr) + below
