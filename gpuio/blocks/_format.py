"""The stored format of blocks, and what a store is bound to.

This is version 1. Numbers are in the host's byte order.

A tier has *slots* of one size, and a *record* of what each holds. A block is stored as its row of
each layer, end to end, with the bytes of a row in the order that they have in memory. With several
layers a *trailer* follows: the CRC-32 of each row, and then zeros up to the slot's size. So a get
can verify one layer by itself. The slots of blocks of 32 KiB or more are multiples of 4 KiB.

A store's *binding* is the SHA-256 of a JSON list: the version, the byte order, the namespace, and
for each layer its bytes in a row, its dtype, its rows' shape and the order of their axes. A store
without layers has its block size in their place. The first 16 bytes of the binding are the *seed*.
The other 16 end the name of the store's subfolder, `blocks-v1-<namespace>-<hash>`.

A key's *digest* is its 128-bit SipHash-2-4 under the seed, which is changed by the key's kind, so
that bytes, text and integers differ. A block's *checksum* is the low 32 bits of the SipHash of its
rows' CRC-32s under its digest. A record has 48 bytes.

| Bytes | Field |
|---|---|
| 16 | The digest |
| 8 | A stamp, which orders the blocks by their last use. A claim has its owner's id here |
| 4 | The slot's number |
| 4 | The checksum |
| 4 | The block's stored size, with its trailer |
| 4 | The state: 0 is free, 1 claimed for a write, 2 on probation, and 3 protected |
| 8 | The low half of the SipHash of the other fields under the seed |

In a bucket or on a server, each block is one file, and its name stands for its record. The name is
`<digest>-<checksum>-<size>`, with the first two in hexadecimal.
"""

import hashlib
import itertools
import json
import re
import struct
import sys
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._base.options import parse_size
from gpuio._core import Checksums
from gpuio.blocks import _tables
from gpuio.device import dtype_of, strided_memory_of

VERSION = 1
MAX_KEYS = 1 << 16
MAX_BLOCK_BYTES = 1 << 31
PAGE_BYTES = 4096
MIN_PAGE_ALIGNED_BYTES = 32 << 10
"""Slots of smaller blocks are not aligned to pages, because that would waste too much."""

DIGEST = np.dtype("V16")
RECORD = np.dtype(
    [
        ("digest", DIGEST),
        ("stamp", np.uint64),  # It orders the blocks by their last use. A claim has its owner's id.
        ("slot", np.int32),
        ("checksum", np.uint32),
        ("nbytes", np.uint32),  # This includes the trailer.
        ("state", np.uint32),
        ("check", np.uint64),  # On disk, this is a hash of the other fields.
    ]
)
FREE, CLAIMED, PROBATION, PROTECTED = range(4)
"""The states of a slot. A claimed one is being written. In the last two it holds a block."""

Digests = NDArray[np.void]
Records = NDArray[np.void]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


class BlockFormat:
    """The size and the parts of one store's blocks, and the seed of its digests."""

    def __init__(self, namespace: str, layers: Sequence[Any] | int | str) -> None:
        """With a size in place of layers, a block is one buffer of up to that size."""
        if isinstance(layers, int | str):
            described: list[Any] = [sizes := [parse_size(layers)]]
        else:
            described = [_describe(number, layer) for number, layer in enumerate(layers)]
            sizes = [each[0] for each in described]
        self.block_bytes = sum(sizes)
        if not 0 < self.block_bytes <= MAX_BLOCK_BYTES:
            raise ValueError(f"a block has from 1 byte to 2 GiB, not {self.block_bytes} bytes")
        self.layer_count = len(sizes)
        self.row_bytes: Integers = np.array(sizes, np.int64)
        self.row_starts: Integers = self.row_bytes.cumsum() - self.row_bytes

        has_trailer = self.layer_count > 1
        alignment = PAGE_BYTES if self.block_bytes >= MIN_PAGE_ALIGNED_BYTES else 1
        unpadded = self.block_bytes + has_trailer * 4 * self.layer_count
        self.slot_bytes = -(-unpadded // alignment) * alignment
        self.trailer_bytes = self.slot_bytes - self.block_bytes if has_trailer else 0

        binding = json.dumps([VERSION, sys.byteorder, namespace, described]).encode()
        binding_hash = hashlib.sha256(binding).digest()
        self.seed: tuple[int, int] = struct.unpack_from("<QQ", binding_hash)
        label = re.sub(r"[^A-Za-z0-9]+", "-", namespace)[:48].strip("-")
        parts = f"blocks-v{VERSION}", label, binding_hash[16:].hex()
        self.folder_name = "-".join(filter(None, parts))
        """Stores have the same name only if each can use the other's blocks."""

    def digests_of(self, keys: Iterable[Any]) -> bytes:
        if isinstance(keys, str | bytes | bytearray | memoryview) or not isinstance(keys, Iterable):
            raise TypeError(f"keys is a list of keys, not one {type(keys).__name__}")
        given = keys if isinstance(keys, Sized) else tuple(itertools.islice(keys, MAX_KEYS + 1))
        if len(given) > MAX_KEYS:
            raise ValueError(f"a call takes at most {MAX_KEYS} keys")
        if isinstance(given, np.ndarray) and given.dtype.kind in "iu":
            given = given.tolist()
        return _tables.digests_of(self.seed, tuple(given))


def as_records(table: bytes) -> Records:
    return np.frombuffer(table, RECORD)


def slots_of(records: Records) -> bytes:
    return records["slot"].tobytes()


def are_all(flags: Flags) -> bool:
    """Do as `flags.all()` does. On cold caches, NumPy's reductions take much longer."""
    return 0 not in flags.tobytes()


def is_any(flags: Flags) -> bool:
    """Do as `flags.any()` does, for the same reason."""
    return 1 in flags.tobytes()


def checksums_of(digests: Digests, crcs: Checksums) -> Checksums:
    """Return the checksums of blocks. `crcs` has a row for each, and a column for each layer."""
    return np.frombuffer(_tables.block_checksums(digests.tobytes(), crcs.tobytes()), np.uint32)


def _describe(number: int, layer: Any) -> list[Any]:
    """Return a layer's bytes in a row, its dtype, its rows' shape, and the order of their axes."""
    (_, nbytes, *_), shape, strides = strided_memory_of(layer, False)
    if not shape or not nbytes:
        raise ValueError(f"layer {number} has the shape {shape}, so it has no rows with any bytes")
    axes = [axis for axis in range(1, len(shape)) if shape[axis] > 1]
    order = sorted(axes, key=lambda axis: -strides[axis]) if strides else axes
    # NumPy lacks some of PyTorch's dtypes, so a layer's own name for its dtype comes first.
    dtype = getattr(layer, "dtype", None)
    if dtype is None and (dtype := dtype_of(layer)) is None:
        dtype = np.asarray(memoryview(layer)).dtype
    return [nbytes // shape[0], str(dtype).removeprefix("torch."), shape[1:], order]
