"""A save to `.pt` writes an archive that `torch.load` reads, with `weights_only` or `mmap` too.

The archive is laid out as PyTorch does it. Each member's bytes are aligned, so that `torch.load`
can map them, and its CRC-32 comes only after them: in a descriptor, and in the directory.

| The state has | The file has |
|---|---|
| What `weights_only=True` reads | The same, and each tensor's device |
| Attributes | Only the `_metadata` of a state dict |
| A tensor within another of its dtype, as a tied weight is | A view of that one's storage |
| A PyTorch tensor with no gaps, such as a transposed one | Its strides |
| Any other view | Just its elements, in C's order |
| Another framework's array | A tensor |
| A NumPy scalar | A Python number |
| A subclass of a tensor, dict, list, tuple, text or number | Its base class |
| A named tuple, or anything else | Nothing: the call raises `TypeError` |

`metadata` goes in the member `.gpuio/metadata.json`, as `{"version": 1, "metadata": {...}}`. Bytes
50 to 63 of the file, which are padding to other readers, hold `gpuio1` and the archive's size, in 8
little-endian bytes. So the archive also loads from a region that is longer than it.
"""

import json
import struct
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from gpuio._runtime.gil import paced
from gpuio.formats import _zip, pytorch
from gpuio.formats._pickle import MAX_PICKLE_BYTES
from gpuio.formats._tensor_table import Column, column_of

FOLDER = "archive/"
"""With a name of this length, the first member's padding starts at `SIZE_MARK_OFFSET`."""
ARCHIVE_VERSION = b"3\n"
"""Every PyTorch since 1.6 reads this version."""

_ZIP_VERSION, _ZIP64_VERSION = 20, 45
_TIME = 0x21 << 16  # This is the earliest, in 1980, so that equal states give equal files.
_CRC_IN_DESCRIPTOR, _CRC_IN_ENTRY = 4, 16
_DESCRIPTORS = {16: struct.Struct("<4sIII"), 24: struct.Struct("<4sIQQ")}


class TorchArchive:
    """An archive whose storages have these sizes, and the keys "0", "1" and so on."""

    framing: bytearray
    """All the bytes of the archive but the storages', in order. The storages' CRCs are 0."""
    offsets: Column
    """The offset of each storage."""
    crc_positions: Column
    """For each storage, the two positions in `framing` where its CRC-32 belongs."""
    nbytes: int

    def __init__(
        self, pickled: bytes, sizes: Sequence[int], metadata: Mapping[str, str] | None = None
    ) -> None:
        """Raise ValueError if the archive would pass a limit of the reader's."""
        self.framing, self.nbytes = bytearray(), 0
        self._directory, self._count = bytearray(), 0
        self._add_record(pytorch.PICKLE_NAME, pickled)
        self._add_record(pytorch.BYTE_ORDER_NAME, b"little")
        if metadata:
            stored = {"version": pytorch.METADATA_VERSION, "metadata": dict(metadata)}
            self._add_record(pytorch.METADATA_NAME, json.dumps(stored).encode())
        places = column_of(
            place
            for key, nbytes in enumerate(paced(sizes))
            for place in self._add_member(f"{pytorch.STORAGE_FOLDER}{key}", nbytes)
        ).reshape(-1, 3)
        self._add_record("version", ARCHIVE_VERSION)
        self.offsets, self.crc_positions = places[:, 0], places[:, 1:]
        self.crc_positions[:, 1] += len(self.framing)
        # An empty member has no descriptor.
        is_empty = np.flatnonzero(self.crc_positions[:, 0] < 0)
        self.crc_positions[is_empty, 0] = self.crc_positions[is_empty, 1]
        self._end()
        size = pytorch.SIZE_MARK + self.nbytes.to_bytes(8, "little")
        self.framing[pytorch.SIZE_MARK_OFFSET : pytorch.STORAGE_ALIGNMENT] = size

    def _add_record(self, name: str, content: bytes) -> None:
        if len(content) > MAX_PICKLE_BYTES:
            raise ValueError(
                f"its {name} would have {len(content)} bytes, and the limit is "
                f"{MAX_PICKLE_BYTES}: keep large values as tensors"
            )
        self._add_member(name, len(content), content)

    def _add_member(self, name: str, nbytes: int, content: bytes = b"") -> tuple[int, int, int]:
        """Add a member. Without `content`, its bytes are left out of the framing.

        Return their offset, and where its CRC is in the framing, or -1, and in the directory.
        """
        path, offset, crc = (FOLDER + name).encode(), self.nbytes, zlib.crc32(content)
        is_wide = max(offset, nbytes) >= _zip.ZIP64_MARK
        flags = _zip.UTF_8 | (_zip.HAS_DESCRIPTOR if nbytes else 0)
        common = _ZIP64_VERSION if is_wide else _ZIP_VERSION, flags, _zip.STORED, _TIME

        # A zip64 field in the local header says that the descriptor has sizes of 64 bits.
        extra, size = (_zip64_field(0, 0), _zip.ZIP64_MARK) if is_wide else (b"", 0)
        unpadded = offset + _zip.LOCAL_HEADER.size + len(path) + len(extra) + _zip.EXTRA_FIELD.size
        padding = -unpadded % pytorch.STORAGE_ALIGNMENT
        extra += pytorch.PADDING_TAG + padding.to_bytes(2, "little") + bytes(padding)
        fields = _zip.LOCAL_MAGIC, *common, 0, size, size, len(path), len(extra)
        self._append(_zip.LOCAL_HEADER.pack(*fields) + path + extra)
        start, in_framing = self.nbytes, -1
        self.framing += content
        self.nbytes += nbytes
        if descriptor := _DESCRIPTORS.get(pytorch.descriptor_bytes(offset, nbytes)):
            in_framing = len(self.framing) + _CRC_IN_DESCRIPTOR
            self._append(descriptor.pack(_zip.DESCRIPTOR_MAGIC, crc, nbytes, nbytes))

        extra = _zip64_field(nbytes, nbytes, offset) if is_wide else b""
        size, offset = (_zip.ZIP64_MARK, _zip.ZIP64_MARK) if is_wide else (nbytes, offset)
        entry = _zip.ENTRY_MAGIC, _ZIP64_VERSION, *common, crc, size, size, len(path), len(extra)
        in_directory = len(self._directory) + _CRC_IN_ENTRY
        self._directory += _zip.ENTRY.pack(*entry, 0, 0, 0, 0, offset) + path + extra
        self._count += 1
        return start, in_framing, in_directory

    def _end(self) -> None:
        offset, nbytes, count = self.nbytes, len(self._directory), self._count
        if nbytes > _zip.MAX_DIRECTORY_BYTES:
            raise ValueError(
                f"its directory would have {nbytes} bytes, and the limit is "
                f"{_zip.MAX_DIRECTORY_BYTES}: save fewer tensors in each file"
            )
        self._append(self._directory)
        self._directory = bytearray()
        versions = _ZIP64_VERSION, _ZIP64_VERSION
        fields = _zip.END64.size - 12, *versions, 0, 0, count, count, nbytes, offset
        self._append(_zip.END64.pack(_zip.END64_MAGIC, *fields))
        self._append(_zip.LOCATOR.pack(_zip.LOCATOR_MAGIC, 0, offset + nbytes, 1))
        count, offset = min(count, 0xFFFF), min(offset, _zip.ZIP64_MARK)
        self._append(_zip.END.pack(_zip.END_MAGIC, 0, 0, count, count, nbytes, offset, 0))

    def _append(self, data: bytes | bytearray) -> None:
        self.framing += data
        self.nbytes += len(data)


def _zip64_field(*values: int) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", _zip.ZIP64_TAG, 8 * len(values), *values)
