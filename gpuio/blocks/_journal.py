"""The files of a local folder's tier, and the locks by which processes share them.

| File | Holds |
|---|---|
| `blocks.0` to `blocks.7` | The slots. These files grow as the slots are first used |
| `table` | The record of each slot, at that slot's place. A restart reads only this |
| `journal` | A header, and from byte 64 on a ring of the table's latest records |

The slots lie side by side in one range of bytes, which is cut into stripes of 1 MiB. Stripe `n` is
in the file `n % 8`, at `n // 8` MiB. So eight threads can write at once, where one file would take
their writes one after another.

The header has the magic `gpuiobks`, the version and the number of slots in 32 bits each, and the
length of the ring and the seed's first word in 64 bits each. The journal's *end* follows, which is
how many records have been written to it, and then that number's complement.

Each process has its own index in memory, and keeps that current by reading the journal. One that
has fallen behind by most of the ring reads the table again. Nothing is mapped, so a file that is
truncated cannot kill a process. Nothing is synced either: a record that is torn fails its check,
and a block that is torn fails its checksum. The first process to open the folder starts a new
journal.

The locks are on bytes of `journal`, and the kernel releases those of a process that dies:

- Byte 0 is held while records are written.
- Each open store holds byte 2^48 plus its id. A claim whose owner lacks that lock is void.
- Each get holds a byte from 2^50 on, whose distance from there is 65,536 times the journal's end
  as the get knew it, plus a small number. So whoever has evicted a block can wait for the gets
  that may not know of that.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import stat
import struct
import threading

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime.fork import after_fork
from gpuio.blocks import _stripes, _tables
from gpuio.blocks._format import PAGE_BYTES, RECORD, VERSION, BlockFormat, Integers

TABLE_FILE, JOURNAL_FILE = "table", "journal"
MAGIC = b"gpuiobks"
HEADER = struct.Struct("=8sIIQQ")
"""The magic, the version, the number of slots, the records in the ring, and the seed's first word.
The journal's end follows at END_OFFSET, and the ring at RING_OFFSET."""
MIN_RING_RECORDS, MAX_RING_RECORDS = 64, 1 << 16

OWNERS, OWNER_BITS = 1 << 48, 48
READERS, READER_BITS = 1 << 50, 16
_FLOCK = struct.Struct("hhqqi4x")


def ring_records_for(slot_count: int) -> int:
    return min(max(slot_count // 2, MIN_RING_RECORDS), MAX_RING_RECORDS)


def slots_within(capacity: int, slot_bytes: int) -> int:
    """Return how many slots fit, if each file is rounded up to whole pages."""

    def fits(count: int) -> bool:
        journal_bytes = _tables.RING_OFFSET + ring_records_for(count) * RECORD.itemsize
        sizes = count * slot_bytes, count * RECORD.itemsize, journal_bytes
        return sum(-(-size // PAGE_BYTES) for size in sizes) * PAGE_BYTES <= capacity

    low, high = 0, capacity // slot_bytes
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


class Journal:
    """One store's descriptors of those files. Every method may block, unless it says not."""

    slot_count: int
    """A store that has the folder open already decides this."""
    ring_records: int

    def __init__(self, folder: str, format_: BlockFormat) -> None:
        self.folder, self._format = folder, format_
        self.owner = int.from_bytes(os.urandom(OWNER_BITS // 8)) | 1
        self._fds: dict[str, int] = {}
        self._append_lock = threading.Lock()  # Threads share a descriptor, and so its file locks.
        after_fork(self.close)  # A child would otherwise keep the locks of a parent that has died.

    def open(self, slot_count: int, is_private: bool) -> None:
        os.makedirs(os.path.dirname(self.folder), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.folder, 0o700 if is_private else 0o777)
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if is_private:
                _make_private(folder, 0o700)
            for name in (*_stripes.FILE_NAMES, TABLE_FILE, JOURNAL_FILE):
                flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                self._fds[name] = os.open(
                    name, flags, 0o600 if is_private else 0o666, dir_fd=folder
                )
                if is_private:
                    _make_private(self._fds[name], 0o600)
        finally:
            os.close(folder)

        _tables.lock_journal(self._fds[JOURNAL_FILE], True)
        try:
            if not self._is_locked(OWNERS, 1 << OWNER_BITS):
                self._start(slot_count)
            self._read_header()
            self._set_lock(fcntl.F_WRLCK, OWNERS + self.owner)
        finally:
            _tables.lock_journal(self._fds[JOURNAL_FILE], False)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])

    def read(self, first: int, count: int) -> tuple[int, bytes | None]:
        """See `_tables.read_journal`."""
        return _tables.read_journal(self._files, first, count)

    def append(self, known_end: int, proposals: bytes) -> bytes:
        """See `_tables.append`."""
        with self._append_lock:
            return _tables.append(self._files, known_end, proposals)

    def read_table(self, first: int, count: int) -> bytes:
        return _tables.read_table(self._files, first, min(count, self.slot_count - first))

    def table_length(self) -> int:
        """Return how many slots have ever had a record."""
        return min(os.fstat(self._fds[TABLE_FILE]).st_size // RECORD.itemsize, self.slot_count)

    def first_without_room(self, slots: list[int]) -> int:
        """Take disk space for sorted slots. Return the first that gets none, or the very first."""
        for slot in slots:
            try:
                self._allocate_run(slot, 1)
            except OSError:
                return slot
        return slots[0]

    def allocate(self, slots: Integers) -> None:
        """Take disk space for sorted slots, which makes writing them quicker.

        If that fails, the write will find the cause.
        """
        gaps = (np.flatnonzero(slots[1:] - slots[:-1] > 1) + 1).tolist()
        with contextlib.suppress(OSError):
            for start, end in itertools.pairwise([0, *gaps, len(slots)] if len(slots) else ()):
                self._allocate_run(slots.item(start), end - start)

    def is_alive(self, owner: int) -> bool:
        return owner == self.owner or self._is_locked(OWNERS + owner % (1 << OWNER_BITS), 1)

    def set_reader(self, known_end: int, number: int, is_reading: bool, is_local: bool) -> None:
        """Lock or unlock the byte of this process's get of that number.

        This does not block if the file system is local.
        """
        byte = READERS + (known_end << READER_BITS) + number % (1 << READER_BITS)
        _tables.share_byte(self._fds[JOURNAL_FILE], byte, is_reading, is_local)

    def has_reader(self, start: int, stop: int) -> bool:
        """Return whether another store has a get that began with the journal's end in a range."""
        first, length = READERS + (start << READER_BITS), (stop - start) << READER_BITS
        return length > 0 and self._is_locked(first, length)

    @property
    def _files(self) -> tuple[int, int, tuple[int, int], int]:
        return self._fds[JOURNAL_FILE], self._fds[TABLE_FILE], self._format.seed, self.ring_records

    def _allocate_run(self, first_slot: int, count: int) -> None:
        start, nbytes = first_slot * self._format.slot_bytes, count * self._format.slot_bytes
        for name, offset, length in _stripes.file_ranges(start, start + nbytes):
            os.posix_fallocate(self._fds[name], offset, length)

    def _start(self, slot_count: int) -> None:
        """Start a new journal, and cut off the slots that a greater capacity had."""
        sizes = _stripes.file_sizes(slot_count * self._format.slot_bytes)
        limits = dict(zip(_stripes.FILE_NAMES, sizes, strict=True))
        limits[TABLE_FILE] = slot_count * RECORD.itemsize
        for name, limit in limits.items():
            if os.fstat(self._fds[name]).st_size > limit:
                os.ftruncate(self._fds[name], limit)
        ring_records, fd = ring_records_for(slot_count), self._fds[JOURNAL_FILE]
        nbytes = _tables.RING_OFFSET + ring_records * RECORD.itemsize
        os.ftruncate(fd, nbytes)
        os.posix_fallocate(fd, 0, nbytes)  # Evictions must go on when the disk is full.
        header = HEADER.pack(MAGIC, VERSION, slot_count, ring_records, self._format.seed[0])
        os.pwrite(fd, header.ljust(_tables.END_OFFSET, b"\0") + struct.pack("=qq", 0, ~0), 0)

    def _read_header(self) -> None:
        header = os.pread(self._fds[JOURNAL_FILE], HEADER.size, 0).ljust(HEADER.size, b"\0")
        magic, version, self.slot_count, self.ring_records, seed = HEADER.unpack(header)
        if (
            (magic, version, seed) != (MAGIC, VERSION, self._format.seed[0])
            or not 0 < self.slot_count <= _tables.MAX_SLOTS
            or self.ring_records != ring_records_for(self.slot_count)
        ):
            raise FormatError(
                f"{self.folder}: the journal is damaged. Close the other stores on this folder, "
                "and the next one to open it will start a new journal"
            )

    def _set_lock(self, kind: int, byte: int) -> None:
        request = _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)
        fcntl.fcntl(self._fds[JOURNAL_FILE], fcntl.F_OFD_SETLK, request)

    def _is_locked(self, start: int, length: int) -> bool:
        """Return whether another store has a lock on any of these bytes."""
        request = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        answer = fcntl.fcntl(self._fds[JOURNAL_FILE], fcntl.F_OFD_GETLK, request)
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _make_private(fd: int, mode: int) -> None:
    status = os.fstat(fd)
    if status.st_uid != os.geteuid():
        raise OSError(errno.EACCES, "The store's files are another user's: pass private=False")
    if stat.S_IMODE(status.st_mode) != mode:
        os.fchmod(fd, mode)
