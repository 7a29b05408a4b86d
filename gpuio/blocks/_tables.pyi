"""The C extension of the block store. csrc/module.c lists its source files.

Its tables are bytes: digests of 16 bytes, slots as 32-bit integers, and each record as a `RECORD`
of _format.py.
"""

from typing import TypeAlias

_Seed: TypeAlias = tuple[int, int]
_Files: TypeAlias = tuple[int, int, _Seed, int]
"""The descriptors of the journal and the table, the seed, and how many records the ring holds."""

_Grid: TypeAlias = tuple[bytes, bytes, bytes, bytes, bytes]
"""A `BlockMemory`'s addresses, strides, starts, sizes and rows, as 64-bit integers."""

MAX_SLOTS: int
END_OFFSET: int
RING_OFFSET: int

def digests_of(seed: _Seed, keys: tuple[object, ...], /) -> bytes:
    """Return each key's digest. Raise TypeError unless each is bytes, text or an integer."""

def block_checksums(digests: bytes, crcs: bytes, /) -> bytes:
    """Return each block's 32-bit checksum, given its digest and the CRC-32 of each layer."""

def transfer_table(grid: _Grid, offsets: bytes, /) -> tuple[bytes, int]:
    """Return a `Transfer.table` and its end offset, given where each block begins in the file."""

def crc32_pieces(grid: _Grid, /) -> bytes:
    """Return `Crc32Pieces`, each of which is a whole message."""

def piece_sizes(table: bytes, /) -> tuple[bytes, int]:
    """Return the size of each piece of a `Transfer.table`, and the greatest of those."""

def is_summed_once(ends: bytes, summed: bytes, /) -> bool:
    """Return whether the last rows of a transfer's `table` and `crc_terms` give the same sizes."""

class Index:
    """What each slot of a tier holds. csrc/index.c explains the order of eviction.

    Only one thread may use it at a time.
    """

    slot_count: int
    limit: int
    """Free slots from this one on are not used."""
    block_count: int
    block_bytes: int
    changed_count: int
    """How many slots `take_changes` has yet to return."""
    clock: int
    """The greatest stamp that a block has had."""

    def __init__(self, slot_count: int, /) -> None: ...
    def find(self, digests: bytes, /) -> bytes:
        """Return each digest's slot, or -1."""

    def find_wanted(
        self, digests: bytes, skipped: bytes | None = None, sizes: bytes | None = None, /
    ) -> tuple[bytes, bytes]:
        """Return the places, as 64-bit integers, and the slots of the digests that are present.

        Leave out each whose byte of `skipped` is not 0, or whose stored size differs from `sizes`.
        """

    def touch(self, digests: bytes, is_hit: bool, /) -> bytes:
        """Make these blocks the newest, and the first of them newest of all. A hit protects them.

        Return a byte for each digest, which is 1 if it was found.
        """

    def records(self, slots: bytes, /) -> bytes: ...
    def reserve(self, count: int, /) -> bytes:
        """Claim and pin up to so many slots, evicting if need be. Return their old records."""

    def pin(self, slots: bytes, /) -> None:
        """Keep the slots from being reserved. Pins are counted."""

    def unpin(self, slots: bytes, /) -> None:
        """Undo `pin`. A slot that was reserved, and has had no record since, becomes free."""

    def free(self, slots: bytes, /) -> None: ...
    def apply(self, records: bytes, /) -> None:
        """Give each record to its slot, in order. This does not count as a change."""

    def take_changes(self, count: int, /) -> bytes:
        """Return the records of up to so many slots that were touched or freed. Unmark those."""

    def mark_changed(self, slots: bytes, /) -> None: ...
    def set_limit(self, limit: int, /) -> None: ...
    def load(self, records: bytes, /) -> None:
        """Fill a new index, without the GIL. Only `load` and `finish_loading` may follow."""

    def finish_loading(self) -> None:
        """Order the loaded blocks by their stamps, without the GIL."""

    def inherit(self, old: Index, /) -> None:
        """Take over the pins and the limit of the index that this one replaces."""

def read_journal(files: _Files, first: int, count: int, /) -> tuple[int, bytes | None]:
    """Return the journal's end, and up to `count` records from `first` on, or None if lost."""

def append(files: _Files, known_end: int, proposals: bytes, /) -> bytes:
    """Lock the journal, and write records to it and to the table. Return which were written.

    A record is left out if the journal has one for its slot from `known_end` on, or may have lost
    one. With -1, none is left out. There may be as many as fill a quarter of the ring.
    """

def read_table(files: _Files, first: int, count: int, /) -> bytes:
    """Return the records of these slots. One that is damaged or missing is that of a free slot."""

def lock_journal(fd: int, is_locked: bool, /) -> None:
    """Take or release the journal's lock. After ten seconds of waiting, this raises EBUSY."""

def share_byte(fd: int, byte: int, is_locked: bool, is_local: bool, /) -> None:
    """Take or release a shared lock on a byte. On a local file system this keeps the GIL."""
