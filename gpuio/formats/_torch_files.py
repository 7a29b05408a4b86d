"""Finds the pickle and the storages in a file of `torch.save`. `pytorch` describes the format."""

import collections
import contextlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import clear_paced, paced, paced_slices
from gpuio.formats import _scanner, _zip
from gpuio.formats._errors import damaged, naming, quoted, truncated, wrong_format
from gpuio.formats._format import Header, Scan, StorageView, ZipMember
from gpuio.formats._json import check_depth
from gpuio.formats._pickle import MAX_PICKLE_BYTES, IncompletePickle, PickleParser
from gpuio.formats._signatures import TORCH_SAVE
from gpuio.formats._tensor_layout import TensorLayout
from gpuio.formats._torch_state import ALLOWED_GLOBALS, PickledState
from gpuio.formats._torch_tensors import PickledStorage
from gpuio.formats._zip import ZipDirectory, ZipEntry
from gpuio.formats.pytorch import (
    BYTE_ORDER_NAME,
    METADATA_NAME,
    METADATA_VERSION,
    OLD_START,
    PADDING_TAG,
    PICKLE_NAME,
    SIZE_MARK,
    SIZE_MARK_OFFSET,
    SIZE_OFFSET,
    STORAGE_ALIGNMENT,
    STORAGE_FOLDER,
    descriptor_bytes,
)

MAX_PICKLE_RATIO = 100
"""A compressed pickle may inflate to this many times the file's size, or to 1 MiB."""
MAX_HEADERS_PER_READ = 4096

_MAX_EXTRA_BYTES = 28 + _zip.EXTRA_FIELD.size + STORAGE_ALIGNMENT
"""In a local header of PyTorch's, a zip64 field and the padding are shorter than this."""
_OLD_VERSION, _OLD_COUNT_BYTES, _OLD_MIN_READ_BYTES = 1001, 8, 256 << 10


def scan(prefix: bytes, size: int) -> Scan[Header]:
    if prefix.startswith(_zip.LOCAL_MAGIC):
        directory = yield from _directory_of(prefix, size)
        return (yield from _ArchiveScanner(prefix, size, directory).scan())
    if OLD_START.match(prefix):
        return (yield from _OldFileScanner(prefix, size).scan())
    raise wrong_format(prefix, TORCH_SAVE.description, "it does not start as a zip archive")


def _directory_of(prefix: bytes, size: int) -> Scan[ZipDirectory]:
    """An archive is found from its end, which in a region need not be the end of the source."""
    if prefix.startswith(SIZE_MARK, SIZE_MARK_OFFSET) and len(prefix) >= STORAGE_ALIGNMENT:
        stated = int.from_bytes(prefix[SIZE_OFFSET:STORAGE_ALIGNMENT], "little")
        if stated < size:
            with contextlib.suppress(FormatError):  # A zip tool may have added members.
                return (yield from _zip.read_directory(prefix[:stated], stated))
    return (yield from _zip.read_directory(prefix, size))


class _ArchiveScanner:
    """Parses a file of PyTorch 1.6 or later."""

    def __init__(self, prefix: bytes, size: int, directory: ZipDirectory) -> None:
        self._prefix, self._size, self._directory = prefix, size, directory
        folder = "".join(directory.entries[0].name.partition("/")[:2]) if directory.entries else ""
        self._entries = {
            entry.name[len(folder) :]: entry
            for entry in paced(directory.entries)
            if entry.name.startswith(folder)
        }
        """The members, by their names within the folder."""
        self._known_starts = _starts_as_pytorch_writes(prefix, directory)

    def scan(self) -> Scan[Header]:
        if PICKLE_NAME not in self._entries:
            raise FormatError(
                f"it is a zip archive, but has no {PICKLE_NAME} in its folder as those of "
                "torch.save do: unpack it first"
            )
        if "constants.pkl" in self._entries:
            raise FormatError(
                "it is a TorchScript program, and nothing in a file is ever run: read it with "
                "torch.jit.load, and save its state_dict()"
            )
        records = yield from self._records([PICKLE_NAME, BYTE_ORDER_NAME, METADATA_NAME])
        if (order := records.get(BYTE_ORDER_NAME, b"little")) not in (b"little", b"big"):
            raise damaged(f"its byte order is {quoted(order)}")
        pickled = records.pop(PICKLE_NAME)
        try:
            state = PickledState(PickleParser(ALLOWED_GLOBALS).parse(pickled), len(pickled))
        except IncompletePickle:
            raise FormatError("its pickle is damaged: it has no end") from None

        entries = {key: self._entry_of(each) for key, each in paced(state.storages.items())}
        starts = dict(paced(zip(entries, (yield from self._starts(entries)), strict=True)))
        # A deflated member's tensors have their offsets in its inflated bytes.
        offsets = {key: 0 if entries[key].method else at for key, at in paced(starts.items())}
        header = _header_of(state, offsets, order == b"big")
        if METADATA_NAME in records:
            header = header._replace(metadata=_metadata_in(records[METADATA_NAME]))
        members = {}
        if any(entry.method for entry in paced(entries.values())):
            for name, tensor in paced(header.tensors.items()):
                entry = entries[key := state.tensors[name].storage.key]
                members[name] = _member_of(entry, starts[key], tensor)
        state.free()
        for each in (entries, starts, offsets, self._entries, self._known_starts or {}):
            clear_paced(each)
        self._directory.free()
        return header._replace(members=members)

    def _entry_of(self, storage: PickledStorage) -> ZipEntry:
        entry = self._entries.get(STORAGE_FOLDER + storage.key)
        if not entry:
            raise FormatError(f"it lacks the storage {quoted(storage.key)}, which its pickle uses")
        if entry.nbytes != storage.nbytes:
            raise damaged(
                f"its storage {quoted(storage.key)} has {entry.nbytes} bytes, "
                f"and its pickle speaks of {storage.nbytes}"
            )
        return entry

    def _records(self, names: list[str]) -> Scan[dict[str, bytes]]:
        """Return the content of each of these small members that the archive has."""
        entries = {name: self._entries[name] for name in names if name in self._entries}
        limit = min(max(MAX_PICKLE_RATIO * self._size, 1 << 20), MAX_PICKLE_BYTES)
        for name, entry in entries.items():
            if (nbytes := max(entry.nbytes, entry.stored_bytes)) > limit:
                raise FormatError(f"its {name} has {nbytes} bytes, and the limit is {limit}")
        starts = yield from self._starts(entries)
        sizes = [entry.stored_bytes for entry in entries.values()]
        parts = yield from self._read(list(zip(starts, sizes, strict=True)))
        records = {}
        for (name, entry), data in zip(entries.items(), parts, strict=True):
            with naming(f"its {name}"):
                records[name] = _content_of(entry, data)
        return records

    def _starts(self, by_name: Mapping[str, ZipEntry]) -> Scan[list[int]]:
        """Return where the bytes of each of these members start."""
        entries, starts = list(by_name.values()), []
        if self._known_starts:
            return [self._known_starts[entry.header_offset] for entry in paced(entries)]
        for part in paced_slices(len(entries), MAX_HEADERS_PER_READ):
            some = entries[part]
            # A character of a name has at most 4 bytes.
            lengths = [_zip.LOCAL_HEADER.size + 4 * len(entry.name) for entry in paced(some)]
            ranges = list(paced(map(self._directory.range_of, some, lengths)))
            for entry, data in paced(zip(some, (yield from self._read(ranges)), strict=True)):
                with naming(f"its member {quoted(entry.name)}"):
                    entry.check_readable()
                    try:
                        length = self._directory.check_local_header(entry, data)
                    except _zip.NeedMoreOfMember:
                        raise damaged("it has a longer name there than in the directory") from None
                starts.append(entry.header_offset + length)
        return starts

    def _read(self, ranges: list[tuple[int, int]]) -> Scan[list[bytes]]:
        """Return the bytes of each range. Those within the prefix are not read again."""
        prefix = self._prefix
        beyond = [(offset, n) for offset, n in paced(ranges) if offset + n > len(prefix)]
        parts = iter((yield beyond) if beyond else ())
        return [
            next(parts) if offset + nbytes > len(prefix) else prefix[offset : offset + nbytes]
            for offset, nbytes in paced(ranges)
        ]


def _starts_as_pytorch_writes(prefix: bytes, directory: ZipDirectory) -> dict[int, int] | None:
    """Return where each member's bytes start, by its header's offset, if no read is needed.

    Only a local header has its own length, and reading them all takes a request for each storage.
    But PyTorch leaves no gap after a member, so its bytes can be found from its end. That is
    relied on only if every member of the archive then has the padding and alignment of PyTorch's.
    """
    if not prefix.startswith(PADDING_TAG, _zip.LOCAL_HEADER.size + len(_zip.first_name(prefix))):
        return None
    starts = {}
    for name, offset, stored_bytes, nbytes, _, flags, method in paced(directory.entries):
        start = directory.ends[offset] - descriptor_bytes(offset, nbytes) - nbytes
        extra_bytes = start - offset - _zip.LOCAL_HEADER.size - len(name.encode())
        if (
            start % STORAGE_ALIGNMENT
            or not _zip.EXTRA_FIELD.size <= extra_bytes < _MAX_EXTRA_BYTES
            or (method, stored_bytes) != (_zip.STORED, nbytes)
            or flags & ~_zip.UTF_8 != (_zip.HAS_DESCRIPTOR if nbytes else 0)
        ):
            return None
        starts[offset] = start
    return starts


def _member_of(entry: ZipEntry, start: int, tensor: TensorLayout) -> ZipMember:
    stored_bytes = entry.stored_bytes if entry.method else entry.nbytes
    return ZipMember(tensor, bool(entry.method), start, stored_bytes, entry.nbytes, entry.crc)


def _content_of(entry: ZipEntry, stored: bytes) -> bytes:
    """Inflate a member, and verify its CRC. That is 0 if PyTorch was told not to compute it."""
    data = stored[: entry.nbytes]
    if entry.method:
        data = _zip.inflate(zlib.decompressobj(-zlib.MAX_WBITS), stored, entry.nbytes + 1)
    if len(data) != entry.nbytes or entry.crc not in (0, zlib.crc32(data)):
        raise FormatError("its bytes are damaged: they fail their CRC-32 checksum")
    return data


def _metadata_in(record: bytes) -> dict[str, str]:
    try:
        check_depth(record)
        stored = json.loads(record)
    except (ValueError, RecursionError):
        stored = None
    match stored:
        case {"version": int(version)} if version != METADATA_VERSION:
            raise FormatError(
                f"its metadata has the version {version}, and this gpuio knows "
                f"{METADATA_VERSION}: upgrade it"
            )
        case {"version": 1, "metadata": dict(found)} if set(map(type, found.values())) <= {str}:
            return found
    raise damaged(f"its {METADATA_NAME} does not map text to text")


class _OldFileScanner:
    """Parses a file of before PyTorch 1.6. Its pickles have no length, so `data` grows in steps."""

    def __init__(self, prefix: bytes, size: int) -> None:
        self._data, self._size, self._at = prefix, size, 0

    def scan(self) -> Scan[Header]:
        yield from self._next_pickle()  # This is the magic number.
        if (version := (yield from self._next_pickle())) != _OLD_VERSION:
            raise damaged(f"its version is {quoted(version)}, and not {_OLD_VERSION}")
        yield from self._next_pickle()  # This describes the host, which does not matter.
        state = PickledState((yield from self._next_pickle()), self._at)
        keys = yield from self._next_pickle()
        if type(keys) is not list or any(type(key) is not str for key in paced(keys)):
            raise damaged("it has no list of its storages")

        starts, end = {}, self._at
        for key in paced(keys):
            if key in starts or key not in state.storages:
                raise damaged(f"it lists the storage {quoted(key)} twice, or does not use it")
            starts[key] = end + _OLD_COUNT_BYTES
            end = starts[key] + state.storages[key].nbytes
        for key in paced(state.storages):
            if key not in starts:
                raise FormatError(f"it lacks the storage {quoted(key)}, which its pickle uses")
        if end > self._size:
            raise truncated(end, self._size)
        if end < self._size and starts:
            yield from self._check_counts(starts, state.storages)
        header = _header_of(state, starts, is_big_endian=False)
        state.free()
        return header

    def _next_pickle(self) -> Scan[Any]:
        parser = PickleParser(ALLOWED_GLOBALS, self._at)
        while True:
            try:
                value, self._at = parser.parse(self._data), parser.position
                return value
            except IncompletePickle:
                have = len(self._data)
            if have == self._size:
                raise FormatError("it ends within a pickle: was its download cut short?")
            if have == MAX_PICKLE_BYTES:
                raise FormatError(f"its pickle is longer than the limit of {have} bytes")
            end = min(max(4 * have, _OLD_MIN_READ_BYTES), self._size, MAX_PICKLE_BYTES)
            (more,) = yield [(have, end - have)]
            self._data = _scanner.join(self._data, more)

    def _check_counts(
        self, starts: dict[str, int], storages: Mapping[str, PickledStorage]
    ) -> Scan[None]:
        """Check that the storages are in their places, since the file's size does not show it."""
        parts = yield [(at - _OLD_COUNT_BYTES, _OLD_COUNT_BYTES) for at in paced(starts.values())]
        for key, count in paced(zip(starts, parts, strict=True)):
            if int.from_bytes(count, "little") != storages[key].length:
                raise damaged(f"its storage {quoted(key)} has another size than its pickle says")


def _header_of(state: PickledState, starts: Mapping[str, int], is_big_endian: bool) -> Header:
    """`starts` has the offset of each storage."""
    tensors, views = {}, {}
    number_of = {key: number for number, key in enumerate(paced(starts))}
    users = collections.Counter(tensor.storage.key for tensor in paced(state.tensors.values()))
    for name, tensor in paced(state.tensors.items()):
        storage, layout, torch_dtype, requires_grad, is_parameter = tensor
        start = starts[storage.key]
        if is_big_endian:
            layout = layout._replace(dtype=layout.dtype.newbyteorder(">"))
        tensors[name] = layout._replace(offset=start + layout.offset)
        is_plain = layout.is_c_order and not (layout.is_lazy or layout.packed)
        is_all_of_storage = users[storage.key] == 1 and layout.nbytes == storage.nbytes
        if requires_grad or is_parameter or not (is_plain and is_all_of_storage):
            where = number_of[storage.key], start, storage.nbytes
            views[name] = StorageView(*where, id(tensor), torch_dtype, requires_grad, is_parameter)
    return Header(tensors, tree=state.tree, views=views)
