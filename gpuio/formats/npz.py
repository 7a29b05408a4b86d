"""NumPy's .npz: a zip archive of .npy files, each stored or deflated."""

import io
import struct
import zlib
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuio import _late
from gpuio._errors import FormatError
from gpuio.formats import npy
from gpuio.formats._refusals import damaged, mistaken, naming, quoted, truncated
from gpuio.formats._signatures import TORCH_SAVE
from gpuio.formats._tensor import Scan, Tensor, check_apart

if TYPE_CHECKING:
    from zipfile import ZipInfo

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # a member; the end of an empty archive
MAX_DIRECTORY_BYTES = 100_000_000
MAX_RATIO = 1032  # that deflate can reach
GLIMPSE_BYTES = 512
"""Of a member, besides its name: enough for both of its headers as NumPy writes them."""
MEMBERS_AT_ONCE = 4096
BYTES_AT_ONCE = 16 << 20
INFLATED_AT_ONCE = 256 << 10

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_STORED, _DEFLATED = 0, 8


class Deflated(NamedTuple):
    offset: int
    nbytes: int
    inflated_bytes: int
    crc: int


class Member(NamedTuple):
    """A .npy file within the archive."""

    tensor: Tensor
    """Its offset is in the archive if the member is stored, and else in the inflated bytes."""
    is_deflated: bool
    offset: int
    stored_bytes: int
    """How many bytes the member takes in the archive, from `offset` on."""
    nbytes: int
    """The size of the .npy file."""
    crc: int

    @property
    def deflated(self) -> Deflated | None:
        return Deflated(*self[2:]) if self.is_deflated else None


def scan(
    prefix: bytes, size: int, wanted: Container[str] | None
) -> Scan[tuple[dict[str, Member], set[str]]]:
    """The wanted members, and the names of the others."""
    if not prefix.startswith(MAGICS):
        raise mistaken(prefix, "a .npz file", "it does not start as a zip archive")
    listed = yield from _directory(size)
    arrays = {each.filename[:-4]: each for each in listed if each.filename.lower().endswith(".npy")}
    if any(each.filename.endswith("data.pkl") for each in listed):
        raise FormatError(f"it is {TORCH_SAVE}")
    if listed and not arrays:
        raise FormatError("it is a zip archive with no .npy file in it")

    names = [name for name in arrays if wanted is None or name in wanted]
    members: dict[str, Member] = {}
    for first in range(0, len(names), MEMBERS_AT_ONCE):
        lengths = {name: GLIMPSE_BYTES + len(name) for name in names[first:][:MEMBERS_AT_ONCE]}
        while lengths:
            asked, total = {}, 0
            for name, length in lengths.items():
                if total < BYTES_AT_ONCE:
                    asked[name] = _within(arrays[name].header_offset, length, size)
                    total += length
            for name, data in zip(asked, (yield list(asked.values())), strict=True):
                with naming(f"its member {quoted(name)}"):
                    member = _member(arrays[name], data, size)
                    if not member and lengths[name] > 2 * npy.MAX_HEADER_BYTES:
                        raise damaged("it has no end")
                if member:
                    members[name] = member
                    del lengths[name]
                else:
                    lengths[name] *= 4
    check_apart("members", ((at.offset, at.stored_bytes, name) for name, at in members.items()))
    return {name: members[name] for name in names}, arrays.keys() - members.keys()


class Decoder:
    """Turns a member's bytes in the archive into those of its .npy file, and verifies them."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._stored_left, self._left, self._crc = member.stored_bytes, member.nbytes, 0
        self._stream: Any = None

    def decode(self, stored: memoryview) -> Iterator[bytes | memoryview]:
        """Takes the next bytes of the member. The last part is given only if the checksum fits."""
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
        for start in range(0, len(stored), INFLATED_AT_ONCE):
            rest = stored[start : start + INFLATED_AT_ONCE]
            while self._left and not stream.eof:
                if not (data := _inflate(stream, rest, min(self._left, INFLATED_AT_ONCE))):
                    break
                yield data
                rest = stream.unconsumed_tail


class Inflater:
    """Fills a buffer with a member, piece by piece."""

    def __init__(self, deflated: Deflated, out: Any) -> None:
        self._deflated, self._rest = deflated, memoryview(out)
        self._stream, self._crc = zlib.decompressobj(-zlib.MAX_WBITS), 0

    def feed(self, data: Any) -> None:
        while self._rest and (
            part := _inflate(self._stream, data, min(len(self._rest), BYTES_AT_ONCE))
        ):
            self._rest[: len(part)] = part
            self._rest, self._crc = self._rest[len(part) :], zlib.crc32(part, self._crc)
            data = self._stream.unconsumed_tail

    def finish(self) -> None:
        if self._rest or self._crc != self._deflated.crc:
            raise FormatError("its compressed bytes are damaged: they fail their checksum")


class _Needed(Exception):
    """Its arguments are the offset and the size of bytes that have not been read yet."""


class _Known(io.RawIOBase):
    """As much of a file as has been read. `zipfile` is run again until it asks for no more."""

    def __init__(self, size: int) -> None:
        self.ranges: dict[int, bytes] = {}
        self._size, self._at = size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("a seek to before the start")
        self._at = at
        return at

    def read(self, nbytes: int = -1) -> bytes:
        at, nbytes = _within(self._at, self._size if nbytes < 0 else nbytes, self._size)
        for start, data in self.ranges.items():
            if not nbytes or start <= at <= start + len(data) - nbytes:
                self._at += nbytes
                return data[at - start : at - start + nbytes]
        raise _Needed(at, nbytes)


def _directory(size: int) -> Scan[list["ZipInfo"]]:
    with _late.importing("zipfile"):
        import encodings.cp437  # noqa: F401 (or zipfile would, at the first name)
        import zipfile

    known, at = _Known(size), max(size - (1 << 12), 0)
    nbytes = size - at
    while nbytes <= MAX_DIRECTORY_BYTES:
        (known.ranges[at],) = yield [(at, nbytes)]
        try:
            return zipfile.ZipFile(known).infolist()
        except _Needed as needed:
            at, nbytes = needed.args
            nbytes = max(nbytes, len(known.ranges.get(at, b"")))
        except Exception:  # it raises many kinds
            raise FormatError(
                "the directory at its end is missing or damaged: was its download cut short?"
            ) from None
    raise damaged(f"its directory has {nbytes} bytes, and the limit is {MAX_DIRECTORY_BYTES}")


def _member(listed: "ZipInfo", data: bytes, size: int) -> Member | None:
    """None if it takes more of the data to tell."""
    if len(data) < _LOCAL_HEADER.size or not data.startswith(MAGICS[0]):
        raise damaged("it is not where the directory has it")
    if listed.flag_bits & _ENCRYPTED:
        raise FormatError("it is encrypted")
    if listed.compress_type not in (_STORED, _DEFLATED):
        raise FormatError("it is compressed by another method than deflate: save it again")
    lead = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data)[1:])
    start = listed.header_offset + lead
    stored_bytes, nbytes = listed.compress_size, listed.file_size
    if start + stored_bytes > size:
        raise truncated(start + stored_bytes, size)
    is_deflated = listed.compress_type == _DEFLATED
    if nbytes > stored_bytes * (MAX_RATIO if is_deflated else 1):
        raise damaged(f"{stored_bytes} bytes cannot hold the {nbytes} that it claims")

    stored = data[lead : lead + stored_bytes]
    is_all = len(stored) == stored_bytes

    def first(count: int) -> bytes | None:
        stream = zlib.decompressobj(-zlib.MAX_WBITS)
        found = _inflate(stream, stored, count) if is_deflated else stored[:count]
        return found if len(found) == count or is_all else None

    if (prefix := first(64)) is None:
        return None
    if (header := first(length := npy.header_bytes(prefix, nbytes))) is None:
        return None
    if len(header) < length:
        raise truncated(length, len(header))
    tensor = npy.parse(header, nbytes)
    if is_deflated:
        return Member(tensor, True, start, stored_bytes, nbytes, listed.CRC)
    tensor = tensor._replace(offset=start + tensor.offset)
    return Member(tensor, False, start, nbytes, nbytes, listed.CRC)


def _inflate(stream: Any, data: Any, most_bytes: int) -> bytes:
    try:
        return bytes(stream.decompress(data, most_bytes))
    except zlib.error as error:
        raise FormatError(f"its compressed bytes are damaged ({error})") from None


def _within(offset: int, nbytes: int, size: int) -> tuple[int, int]:
    return (offset, min(nbytes, size - offset)) if 0 <= offset < size else (0, 0)
