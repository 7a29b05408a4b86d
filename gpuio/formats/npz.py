"""NumPy's .npz: a zip archive of .npy files, each stored or deflated."""

import collections
import zlib
from collections.abc import Container

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced
from gpuio.formats import _zip, npy
from gpuio.formats._errors import damaged, naming, quoted, truncated, wrong_format
from gpuio.formats._format import FileFormat, Header, Scan, ZipMember
from gpuio.formats._signatures import TORCH_SAVE
from gpuio.formats._zip import NeedMoreOfMember, ZipEntry

FIRST_READ_BYTES = 512
"""With a member's name, this is enough for both of its headers as NumPy writes them."""
MAX_MEMBERS_PER_READ = 4096
MAX_BYTES_PER_READ = 16 << 20
MAX_TRAILING_BYTES = 4096
"""The limit on what follows a deflated member's array, which must be inflated for the CRC."""


def matches(prefix: bytes) -> bool:
    # A safetensors file begins with its header's length, which can spell a zip's magic.
    return prefix.startswith(_zip.MAGICS) and prefix[4:9] != b"\0\0\0\0{"


def scan(prefix: bytes, size: int, wanted: Container[str] | None) -> Scan[Header]:
    """Read the archive's directory, and then the headers of the wanted members."""
    if not prefix.startswith(_zip.MAGICS):
        raise wrong_format(prefix, "a .npz file", "it does not start as a zip archive")
    directory = yield from _zip.read_directory(prefix, size)
    listed = directory.entries
    arrays = {e.name[:-4]: e for e in paced(listed) if e.name.lower().endswith(".npy")}
    if any(each.name.endswith("data.pkl") for each in paced(listed)):
        raise FormatError(f"it is {TORCH_SAVE}")
    if listed and not arrays:
        raise FormatError("it is a zip archive with no .npy file in it")

    headers = _MemberHeaders(size)
    names = {e: name for name, e in paced(arrays.items()) if wanted is None or name in wanted}
    # A whole load checks the names of the other entries too: one may be an array's, damaged.
    entries = listed if wanted is None else names
    unread = collections.deque((e, FIRST_READ_BYTES + len(e.name)) for e in paced(entries))
    members: dict[ZipEntry, ZipMember] = {}
    while unread:
        group = _next_group(unread)
        parts = yield [directory.range_of(entry, length) for entry, length in paced(group)]
        for (entry, length), data in paced(zip(group, parts, strict=True)):
            with naming(f"its member {quoted(names.get(entry, entry.name))}"):
                try:
                    start = directory.check_local_header(entry, data)
                    if entry in names:
                        members[entry] = headers.member(entry, start, data)
                except NeedMoreOfMember:
                    if length > 2 * npy.MAX_HEADER_BYTES or len(data) < length:
                        raise damaged("it has no end") from None
                    unread.appendleft((entry, 4 * length))
    found = {name: members[entry] for entry, name in paced(names.items())}
    return Header(
        {name: member.tensor for name, member in paced(found.items())},
        skipped=dict.fromkeys(name for name in paced(arrays) if name not in found),
        members=found,
    )


FORMAT = FileFormat(".npz", ".npz", matches, scan, is_plain=False)


def _next_group(unread: collections.deque[tuple[ZipEntry, int]]) -> list[tuple[ZipEntry, int]]:
    """Take the entries for one read, each with how many of its bytes to read."""
    group: list[tuple[ZipEntry, int]] = []
    total = 0
    while unread and total < MAX_BYTES_PER_READ and len(group) < MAX_MEMBERS_PER_READ:
        group.append(unread.popleft())
        total += group[-1][1]
    return group


class _MemberHeaders:
    """Parses the .npy header at the start of each member.

    The headers that are too long for NumPy's defaults have one limit together, so that the work
    stays in proportion to the archive's size.
    """

    def __init__(self, size: int) -> None:
        self._parser = npy.BudgetedParser(npy.MAX_ITEMS + size // 16)
        self._max_long_bytes, self._long_bytes = npy.MAX_HEADER_BYTES + size // 4, 0

    def member(self, entry: ZipEntry, start: int, data: bytes) -> ZipMember:
        """Parse the header of the member whose .npy file begins at `start` in `data`."""
        entry.check_readable()
        stored_bytes, nbytes = entry.stored_bytes, entry.nbytes
        is_deflated = entry.method == _zip.DEFLATED
        stored = data[start : start + stored_bytes]

        def first(count: int) -> bytes:
            stream = zlib.decompressobj(-zlib.MAX_WBITS)
            found = _zip.inflate(stream, stored, count) if is_deflated else stored[:count]
            if len(found) < count and len(stored) < stored_bytes:
                raise NeedMoreOfMember
            return found

        length = npy.header_bytes(first(64), nbytes)
        if len(header := first(length)) < length:
            raise truncated(length, len(header))
        self._count_header(length)
        tensor, offset = self._parser.parse(header, nbytes), entry.header_offset + start
        if not is_deflated:
            tensor = tensor._replace(offset=offset + tensor.offset)
            return ZipMember(tensor, False, offset, nbytes, nbytes, entry.crc)
        if (trailing := nbytes - tensor.offset - tensor.nbytes) > MAX_TRAILING_BYTES:
            raise damaged(f"{trailing} bytes follow the array that it describes")
        return ZipMember(tensor, True, offset, stored_bytes, nbytes, entry.crc)

    def _count_header(self, nbytes: int) -> None:
        if nbytes > npy.NUMPY_MAX_CHARACTERS + npy.NUMPY_ALIGNMENT:
            self._long_bytes += nbytes
        if self._long_bytes > self._max_long_bytes:
            raise FormatError(
                f"its header and the long ones before it have {self._long_bytes} bytes, and the "
                f"limit in a file of this size is {self._max_long_bytes}. Load fewer, with names="
            )
