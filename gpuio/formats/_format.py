"""What a file format provides, and how its parser is run.

A parser does no IO. It is a generator that yields the ranges of the file that it needs, is sent
their bytes, and returns a `Header`. So one parser serves every transport, on any thread.
"""

from collections.abc import Callable, Collection, Container, Generator, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gpuio._runtime.gil import paced
from gpuio.formats import _scanner
from gpuio.formats._errors import truncated
from gpuio.formats._tensor_layout import TensorLayout
from gpuio.formats._tensor_table import TensorTable
from gpuio.formats.trees import Tree

T = TypeVar("T")
Scan: TypeAlias = Generator[list[tuple[int, int]], list[bytes], T]
"""A parser. It yields a list of offsets and sizes, and is sent a list of the bytes at each."""

PREFIX_BYTES = 4096
"""A file's *prefix* is its first so many bytes, or all of them if it is shorter."""
MAX_QUICK_PARSE_BYTES = 64 << 10
"""Parsing more than this at once would hold up the event loop."""
ONLY_ARRAY = "arr_0"
"""The name of the array in a file that holds just one. `numpy.savez` would call it so."""


class ZipMember(NamedTuple):
    """A file within a zip archive, which holds one tensor."""

    tensor: TensorLayout
    """Its offset is in the inflated bytes if the member is deflated, and else in the archive."""
    is_deflated: bool
    offset: int
    stored_bytes: int
    """How many bytes the member takes in the archive, from `offset` on."""
    nbytes: int
    """The member's size once it is inflated."""
    crc: int


class StorageView(NamedTuple):
    """What makes a tensor of PyTorch's more than an array with memory of its own."""

    storage_number: int
    """The tensors of a file that share their memory have the same number."""
    storage_offset: int
    """Where that memory starts. It counts from the same place as the tensor's offset."""
    storage_bytes: int
    tensor_number: int
    """Names that have the same number stand for one object."""
    torch_dtype: str
    requires_grad: bool
    is_parameter: bool


class Header(NamedTuple):
    """What a parser has found in a file. Most formats fill in only the first two fields.

    Its dicts belong to the caller, which may empty them when it is done.
    """

    tensors: Mapping[str, TensorLayout]
    """Where each tensor lies, by name. The parser has checked that each is within the file.

    A dict will do. A parser that can fill the columns of a `TensorTable` saves a step."""
    metadata: Mapping[str, Any] = MappingProxyType({})
    """The values are text, except in GGUF. There, looking one up can take long."""
    skipped: Collection[str] = ()
    """The names that are missing from `tensors` because the caller did not want them."""
    members: Mapping[str, ZipMember] = MappingProxyType({})
    """For a zip archive, the member of every tensor. A load inflates it and verifies its CRC."""
    shard_index: Mapping[str, str] | None = None
    """For an index of shards, the relative path of the file that holds each tensor."""
    tree: Tree | None = None
    """The nested state, for a format that does not keep it in the metadata."""
    views: Mapping[str, StorageView] = MappingProxyType({})
    """The tensors that a load makes as views of a storage, unless it has `into` or a slice."""
    split: tuple[int, int] | None = None
    """For one of the files of a split GGUF model, its number from 0, and how many there are."""


class FileFormat(NamedTuple):
    """One row of the table of formats."""

    name: str
    suffix: str | tuple[str, ...]
    """A file whose name ends with one has the format. Each is in lower case, and has its dot."""
    matches: Callable[[bytes], bool]
    """Return whether a file with this prefix has the format, though its name does not say so."""
    scan: Callable[[bytes, int, Container[str] | None], Scan[Header]]
    """Parse a file, given its prefix, its size and the wanted names, or None for all of them.

    It may ignore those names. It raises FormatError for any file that it cannot parse, even one of
    another format, and bounds its time and memory by the file's size."""
    is_single_array: bool = False
    """Whether a file holds one array, named `ONLY_ARRAY`. A load then returns that bare."""
    is_plain: bool = True
    """Whether the file itself holds its tensors' bytes, with no compression and no checksum.

    Only such a file can be opened as an on-demand array."""
    suffix_decides: bool = True
    """If False, a file with the suffix has any other format that its first bytes match."""


def read_start(prefix: bytes, nbytes: int) -> Scan[bytes]:
    """Within a parser, `yield from` this to get the first `nbytes` of the file."""
    if nbytes <= len(prefix):
        return prefix[:nbytes]
    (rest,) = yield [(len(prefix), nbytes - len(prefix))]
    return _scanner.join(prefix, rest)


class HeaderParser:
    """Runs a format's parser on one file, for a caller that does the reads:

        parser = HeaderParser(file_format, prefix, size)
        while parser.ranges:
            parser.feed([read(offset, nbytes) for offset, nbytes in parser.ranges])
        header = parser.header

    The constructor and `feed` raise FormatError for a bad file.
    """

    ranges: list[tuple[int, int]]
    """The offsets and sizes to read next. The list is empty once `header` is set."""
    header: Header
    tensors: TensorTable
    """The header's tensors as a table. It is set together with `header`."""

    def __init__(
        self,
        file_format: FileFormat,
        prefix: bytes,
        size: int,
        wanted: Container[str] | None = None,
        *,
        room: int = 0,
    ) -> None:
        """Tensors may reach as far as `room`, for a file that is known to have been cut short."""
        self._format, self._size = file_format, size
        self._scan = file_format.scan(prefix, max(size, room), wanted)
        self._advance(None)

    @property
    def is_quick(self) -> bool:
        """Whether the next `feed` may run on the event loop. Otherwise it belongs on a thread."""
        # A few compressed bytes can hold a long header.
        return self._format.is_plain and sum(n for _, n in self.ranges) <= MAX_QUICK_PARSE_BYTES

    def feed(self, parts: Iterable[Any]) -> None:
        """Give the parser one buffer for each of `ranges`, and run it until it needs more."""
        self._advance([_scanner.join(part, b"") for part in paced(parts)])

    def _advance(self, parts: list[bytes] | None) -> None:
        try:
            self.ranges = next(self._scan) if parts is None else self._scan.send(parts)
        except StopIteration as end:
            self.ranges, self.header = [], end.value
            self.tensors = TensorTable.of(self.header.tensors)
        for offset, nbytes in paced(self.ranges):
            if offset + nbytes > self._size:
                raise truncated(offset + nbytes, self._size)
