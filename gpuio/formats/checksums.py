"""The checksums in the header of a safetensors file, as a training run's checkpoints have them.

They are the first item of the metadata, so other libraries still read the file. Its JSON begins:

```text
{"__metadata__":{"gpuio.checksums": "1:RECORDS"
```

The 1 is the version, and a later one is refused. There is a record for each *section*, in the order
of the file: the header, and then each tensor that is not empty. A record is 24 hexadecimal digits:
16 for the offset in the file at which the section ends, and 8 for its `zlib.crc32`. The header's
CRC covers its JSON and padding, with the 8 digits of that CRC taken as "00000000".

The checksums count only if the JSON begins with exactly those bytes. Other libraries write no such
space, so stale checksums are ignored if one of them rewrites the tensors and keeps the metadata.
"""

import binascii
import re
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced_slices
from gpuio.formats._errors import damaged
from gpuio.formats._tensor_table import Column

KEY = "gpuio.checksums"
VERSION = 1

_LENGTH_BYTES = 8
_START = b'{"__metadata__":{"%s": "' % KEY.encode()
_VERSION_AT = _LENGTH_BYTES + len(_START)
_VERSION_TEXT = b"%d:" % VERSION
_RECORDS_AT = _VERSION_AT + len(_VERSION_TEXT)
_RECORD = np.dtype([("end", ">i8"), ("crc", ">u4")])
_RECORD_DIGITS, _CRC_DIGITS = 2 * _RECORD.itemsize, 8
_HEADER_CRC = slice(_RECORDS_AT + _RECORD_DIGITS - _CRC_DIGITS, _RECORDS_AT + _RECORD_DIGITS)
_RECORDS_PER_SLICE = 4096


class SectionChecksums(NamedTuple):
    """Where each of a file's sections ends, and its CRC-32."""

    ends: Column
    crcs: NDArray[np.uint32]


def placeholder(tensor_count: int) -> str:
    """Return the value for `KEY` that leaves room for so many tensors that are not empty."""
    return "0" * (len(" ") + len(_VERSION_TEXT) + (1 + tensor_count) * _RECORD_DIGITS)


def fill_in(header: memoryview, sections: SectionChecksums) -> None:
    """Write the checksums over the header's placeholder. The first of `crcs` is ignored."""
    records = np.empty(sections.ends.size, _RECORD)
    records["end"], records["crc"] = sections
    header[_LENGTH_BYTES:_RECORDS_AT] = _START + _VERSION_TEXT
    for part in paced_slices(records.size, _RECORDS_PER_SLICE):
        header[_digits_of(part)] = binascii.hexlify(records[part].tobytes())
    header[_HEADER_CRC] = _header_crc(header)


def are_in(prefix: bytes) -> bool:
    """Return whether a file with this prefix has checksums, of any version."""
    return prefix.startswith(_START, _LENGTH_BYTES)


def check_version(prefix: bytes) -> None:
    """Raise FormatError if a file's checksums are of a version that is not known."""
    version = re.match(rb"([1-9][0-9]{0,8}):", prefix[_VERSION_AT : _VERSION_AT + 10])
    if version and int(version[1]) != VERSION:
        raise FormatError(
            f"its checksums are of version {int(version[1])}, and this gpuio knows only {VERSION}: "
            "upgrade gpuio, or pass verify=False"
        )


def parse(header: bytes) -> SectionChecksums:
    """Verify a whole header that has checksums, and return those."""
    check_version(header)
    view = memoryview(header)
    if view[_HEADER_CRC] != _header_crc(view):
        raise damaged("it does not match its checksum")
    count, spare_digits = divmod(header.find(b'"', _RECORDS_AT) - _RECORDS_AT, _RECORD_DIGITS)
    try:
        parts = paced_slices(count, _RECORDS_PER_SLICE)
        records = np.frombuffer(
            b"".join(binascii.unhexlify(view[_digits_of(p)]) for p in parts), _RECORD
        )
    except binascii.Error:
        records = np.empty(0, _RECORD)
    ends = records["end"].astype(np.int64)
    if spare_digits or ends[:1].tolist() != [len(header)] or (ends[1:] <= ends[:-1]).any():
        raise damaged("its checksums are malformed")
    return SectionChecksums(ends, records["crc"].astype(np.uint32))


def _digits_of(records: slice) -> slice:
    return slice(*(_RECORDS_AT + n * _RECORD_DIGITS for n in (records.start, records.stop)))


def _header_crc(header: memoryview) -> bytes:
    crc = zlib.crc32(header[_LENGTH_BYTES : _HEADER_CRC.start])
    return b"%08x" % zlib.crc32(header[_HEADER_CRC.stop :], zlib.crc32(b"0" * _CRC_DIGITS, crc))
