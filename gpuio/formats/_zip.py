"""The structure of a zip archive, which both a .npz file and a file of `torch.save` have.

Each member starts with a *local header*, and a *directory* at the end lists all members. Python's
`zipfile` is not used, because it does its own IO, and holds the GIL through a long directory.
"""

import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuio._base.errors import FormatError
from gpuio._runtime import lazy_import
from gpuio._runtime.gil import clear_paced, paced, share_gil, sort_paced, untracked
from gpuio.formats._errors import damaged, quoted, truncated
from gpuio.formats._format import Scan, ZipMember
from gpuio.formats._tensor_layout import check_no_overlap
from gpuio.formats._tensor_table import column_of

MAX_DIRECTORY_BYTES = 100_000_000
MAX_DEFLATE_RATIO = 1032  # Deflate cannot compress better than this.
INFLATE_STEP_BYTES = 256 << 10
FIRST_TAIL_BYTES = 1024
"""The whole directory of an archive of a few members is within so many of its last bytes."""

LOCAL_MAGIC, ENTRY_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"
DESCRIPTOR_MAGIC, END64_MAGIC, LOCATOR_MAGIC = b"PK\x07\x08", b"PK\x06\x06", b"PK\x06\x07"
MAGICS = (LOCAL_MAGIC, END_MAGIC)
"""An archive starts with a local header, or if it is empty, with the end of its directory."""

LOCAL_HEADER = struct.Struct("<4sHHHIIIIHH")
"""The magic, the version needed, flags, the method, the time, the CRC, the stored size, the size,
and the lengths of the name and of the extra fields, which follow."""
ENTRY = struct.Struct("<4sHHHHIIIIHHHHHII")
"""The magic, the writer's version, the fields of a local header, the length of a comment, the disk,
two kinds of attributes, and the local header's offset."""
END = struct.Struct("<4sHHHHIIH")
"""The magic, two disks, two counts of entries, the directory's size and offset, and the length of
a comment."""
END64 = struct.Struct("<4sQHHIIQQQQ")
"""The magic, the length of the rest, two versions, and most fields of `END` with more bits."""
LOCATOR = struct.Struct("<4sIQI")
"""The magic, a disk, the offset of `END64`, and the count of disks."""
EXTRA_FIELD = struct.Struct("<HH")
"""An extra field's tag, and the length of its data."""

ZIP64_TAG, ZIP64_MARK = 1, 0xFFFFFFFF
"""A size or an offset that is this mark has its real value in the extra field with this tag."""
ENCRYPTED, HAS_DESCRIPTOR, UTF_8 = 0x1, 0x8, 0x800
"""Flags. A *descriptor* follows a member's bytes, and has the CRC and the sizes."""
STORED, DEFLATED = 0, 8

_MAX_TAIL_BYTES = END64.size + LOCATOR.size + END.size + 0xFFFF


class ZipEntry(NamedTuple):
    """A member, as the directory lists it."""

    name: str
    header_offset: int
    stored_bytes: int
    nbytes: int
    crc: int
    flags: int
    method: int

    def check_readable(self) -> None:
        """Raise FormatError unless gpuio can get at the member's bytes."""
        if self.flags & ENCRYPTED:
            raise FormatError("it is encrypted")
        if self.method not in (STORED, DEFLATED):
            raise FormatError("it is compressed by another method than deflate: unpack it first")
        if self.nbytes > self.stored_bytes * (MAX_DEFLATE_RATIO if self.method else 1):
            raise damaged(f"{self.stored_bytes} bytes cannot hold the {self.nbytes} that it claims")


class NeedMoreOfMember(Exception):
    """More of a member's bytes are needed to parse its headers."""


class ZipDirectory:
    """The members of an archive. No two share their bytes, so work on them follows its size."""

    def __init__(self, entries: list[ZipEntry], offset: int, size: int) -> None:
        """`offset` is that of the directory itself, and `size` is the archive's."""
        self.entries, self._size = entries, size
        starts = [each.header_offset for each in paced(entries)]
        sizes = [LOCAL_HEADER.size + each.stored_bytes for each in paced(entries)]
        names = [each.name for each in paced(entries)]
        check_no_overlap("members", names, column_of(starts), column_of(sizes))
        sort_paced(starts)
        self.ends = dict(paced(itertools.pairwise([*starts, offset])))
        """By the offset of each member, the offset of what follows it."""

    def free(self) -> None:
        """Drop the entries, a few at a time."""
        clear_paced(self.entries)
        clear_paced(self.ends)

    def range_of(self, entry: ZipEntry, length: int) -> tuple[int, int]:
        """Return the range of the member's first `length` bytes, or of all if it has fewer."""
        offset = entry.header_offset
        return offset, max(min(length, self.ends[offset] - offset), 0)

    def check_local_header(self, entry: ZipEntry, data: bytes) -> int:
        """Check the local header that `data` starts with, and return that header's length."""
        if len(data) < LOCAL_HEADER.size or not data.startswith(LOCAL_MAGIC):
            raise damaged("it is not where the directory has it")
        _, _, flags, *_, name_bytes, extra_bytes = LOCAL_HEADER.unpack_from(data)
        start: int = LOCAL_HEADER.size + name_bytes + extra_bytes
        if (end := entry.header_offset + start + entry.stored_bytes) > self._size:
            raise truncated(end, self._size)
        if end > self.ends[entry.header_offset]:
            raise damaged("it overlaps the next member")
        if len(name := data[LOCAL_HEADER.size : LOCAL_HEADER.size + name_bytes]) < name_bytes:
            raise NeedMoreOfMember
        if _name_of(name, flags) != entry.name:
            raise damaged(f"its name there is {quoted(name)}, and another in the directory")
        return start


def first_name(prefix: bytes) -> bytes:
    """Return the name of the member with which a file starts, or no bytes if it is no archive."""
    if len(prefix) < LOCAL_HEADER.size or not prefix.startswith(LOCAL_MAGIC):
        return b""
    return prefix[LOCAL_HEADER.size :][: LOCAL_HEADER.unpack_from(prefix)[-2]]


def read_directory(prefix: bytes, size: int) -> Scan[ZipDirectory]:
    """Within a parser, `yield from` this to get the directory of the file."""
    tail = prefix
    if len(prefix) < size:
        (tail,) = yield [(max(size - FIRST_TAIL_BYTES, 0), min(FIRST_TAIL_BYTES, size))]
    found = _find_directory(tail, size)
    if not found and len(tail) < size:  # A long comment may follow the directory.
        (tail,) = yield [(max(size - _MAX_TAIL_BYTES, 0), min(_MAX_TAIL_BYTES, size))]
        found = _find_directory(tail, size)
    if not found:
        raise _missing_directory()
    offset, nbytes, shift = found
    if nbytes > MAX_DIRECTORY_BYTES:
        raise damaged(f"its directory has {nbytes} bytes, and the limit is {MAX_DIRECTORY_BYTES}")
    if (within := offset - (size - len(tail))) >= 0:
        data = tail[within : within + nbytes]
    else:
        (data,) = yield [(offset, nbytes)]
    try:
        return ZipDirectory(list(_entries(data, shift, size)), offset, size)
    except struct.error:
        raise _missing_directory() from None


def _find_directory(tail: bytes, size: int) -> tuple[int, int, int] | None:
    """Return the directory's offset and size, and how many bytes come before the archive."""
    at = tail.rfind(END_MAGIC, 0, max(len(tail) - END.size + len(END_MAGIC), 0))
    if at < 0 or (at < LOCATOR.size + END64.size and len(tail) < min(size, _MAX_TAIL_BYTES)):
        return None
    nbytes, stated_offset = END.unpack_from(tail, at)[5:7]
    at64 = at - LOCATOR.size - END64.size
    has_locator = at64 >= 0 and tail.startswith(LOCATOR_MAGIC, at - LOCATOR.size)
    if has_locator and tail.startswith(END64_MAGIC, at64):
        at, (nbytes, stated_offset) = at64, END64.unpack_from(tail, at64)[-2:]
    offset = size - len(tail) + at - nbytes
    return (offset, nbytes, offset - stated_offset) if offset >= stated_offset else None


def _entries(data: bytes, shift: int, size: int) -> Iterator[ZipEntry]:
    at = 0
    while at < len(data):
        fields = ENTRY.unpack_from(data, at)
        flags, method, _, crc, stored, nbytes, name_bytes, extra_bytes, comment_bytes = fields[3:12]
        extra_at, offset = at + ENTRY.size + name_bytes, fields[-1]
        name = _name_of(data[at + ENTRY.size : extra_at], flags)
        if ZIP64_MARK in (nbytes, stored, offset):
            extra = data[extra_at : extra_at + extra_bytes]
            nbytes, stored, offset = _widened(extra, [nbytes, stored, offset])
        at = extra_at + extra_bytes + comment_bytes
        if fields[0] != ENTRY_MAGIC or at > len(data):
            raise _missing_directory()
        if (end := offset + shift + stored) > size:
            raise truncated(end, size)
        yield untracked(ZipEntry(name, offset + shift, stored, nbytes, crc, flags, method))
        share_gil()


def _widened(extra: bytes, values: list[int]) -> list[int]:
    """Replace each value that is `ZIP64_MARK` with the next number of the zip64 field."""
    at = 0
    while at + EXTRA_FIELD.size <= len(extra):
        tag, length = EXTRA_FIELD.unpack_from(extra, at)
        at += EXTRA_FIELD.size + length
        if tag == ZIP64_TAG:
            count = values.count(ZIP64_MARK)
            wide = iter(struct.unpack_from(f"<{count}Q", extra[at - length : at]))
            return [next(wide) if value == ZIP64_MARK else value for value in values]
    return values


def _name_of(name: bytes, flags: int) -> str:
    if flags & UTF_8 or name.isascii():
        return name.decode("utf-8", "replace")
    with lazy_import.importing("encodings.cp437"):
        return name.decode("cp437")


def _missing_directory() -> FormatError:
    return FormatError(
        "the directory at its end is missing or damaged: was its download cut short?"
    )


class MemberDecoder:
    """Turns a member's bytes in the archive into those of its file, and verifies them."""

    def __init__(self, member: ZipMember) -> None:
        self._member = member
        self._stored_left, self._left, self._crc = member.stored_bytes, member.nbytes, 0
        self._stream: Any = None

    def decode(self, stored: memoryview) -> Iterator[bytes | memoryview]:
        """Decode the member's next bytes. The last part is yielded only if the CRC is right."""
        self._stored_left -= len(stored)
        for data in self._inflated(stored) if self._member.is_deflated else [stored]:
            self._left -= len(data)
            self._crc = zlib.crc32(data, self._crc)
            if not self._left and self._crc != self._member.crc:
                raise FormatError("its bytes are damaged: they fail their CRC-32 checksum")
            yield data
        if not self._stored_left:
            self._stream = None  # It holds tens of kilobytes, and members can be many.
            if self._left:
                raise FormatError("its compressed bytes are damaged: they end too early")

    def _inflated(self, stored: memoryview) -> Iterator[bytes]:
        stream = self._stream = self._stream or zlib.decompressobj(-zlib.MAX_WBITS)
        # The input is cut up too, because zlib copies what it has not consumed at every call.
        for start in range(0, len(stored), INFLATE_STEP_BYTES):
            rest: bytes | memoryview = stored[start : start + INFLATE_STEP_BYTES]
            while self._left and not stream.eof:
                if not (data := inflate(stream, rest, min(self._left, INFLATE_STEP_BYTES))):
                    break
                yield data
                rest = stream.unconsumed_tail


def inflate(stream: Any, data: Any, max_bytes: int) -> bytes:
    try:
        return bytes(stream.decompress(data, max_bytes))
    except zlib.error as error:
        raise FormatError(f"its compressed bytes are damaged ({error})") from None
