"""The native engine's C core. A status is 0, an errno, or a CUresult negated."""

from typing import Any, Generic, TypeVar, final

from gpuio.device._gpu import Staging
from gpuio.transports import FaultServer

T = TypeVar("T")

# Notes on the way that a job's bytes really took.
WENT_IN_PLACE: int
RING_REFUSED: int
DIRECT_REFUSED: int
PINNING_REFUSED: int

# How memory is reached; engine.h says more.
BY_CPU: int
BY_STAGING: int
BY_ENGINE: int
BY_GPU: int

@final
class Lanes:
    """A client's data connections to one server."""

    def add(self, fd: int, number: int, /) -> None:
        """Take over a socket that has been authenticated."""
    def fail(self, status: int, /) -> None:
        """End every exchange with this errno, now and from now on."""
    def count(self) -> int:
        """One that breaks, or whose exchange is abandoned, is dropped."""
    def refuse(self) -> None:
        """If there is no lane, end the jobs that wait for one with ECONNREFUSED."""
    def waiting(self) -> list[tuple[int, int]]:
        """Of each lane that waits for the server: its number, and the bytes that it has moved."""

@final
class File:
    """An open regular file, a remote one, or memory. It must not be closed while a job uses it."""

    fd: int
    device: int
    inode: int
    local: bool
    """Its file system answers without asking a daemon or a server."""
    cache_kind: int
    """How its file system's cached pages are found. `open_cached` takes it."""
    write_alignment: int
    """The larger of the page and the file system's block, for a file from `open`. A direct write
    and a buffered one must not share such a unit."""
    mapped_bytes: int
    """Not 0 once a gather has mapped it. Only `close` unmaps it."""
    direct_errno: int
    """Why the page cache cannot be bypassed, if that was asked for."""

    def read_cached(self, address: int, nbytes: int, offset: int, /) -> bool:
        """Read it all into host memory, if that cannot block."""
    def has_cached(self, offset: int, nbytes: int, /) -> bool:
        """`is_cached` for a small range, without blocking; False where asking might."""
    def is_cached(self, offset: int, nbytes: int, /) -> bool: ...
    def stat(self) -> tuple[int, int, int]:
        """Its size, and its mtime's seconds and nanoseconds. It keeps the GIL: for `local` ones."""
    def end_after_read(self) -> int:
        """The offset from which bytes that have just been read may be a truncation's zeros. It
        never blocks."""
    def take_mapping(self, other: File, /) -> bool:
        """Take another's mapping, if that is of the same file, unchanged."""
    def reserve(self, nbytes: int, /) -> None:
        """Allocate the file's blocks where that is supported. Raises if there is no room."""
    def close(self) -> None: ...
    def close_if_quick(self) -> bool:
        """Close the descriptors of a read-only file of a local disk, if that cannot block."""

@final
class Mailbox(Generic[T]):
    """Where pools report."""

    def drain(self) -> list[tuple[T, int, int, int, int]]:
        """Each finished job's token, bytes moved, end of file (or -1), status and notes."""
    def fileno(self) -> int:
        """Readable when there is something to drain."""
    def close(self) -> None: ...

@final
class Job:
    def stop(self) -> None:
        """Begin no further chunk. The job is reported as usual."""
    def abandon(self) -> None:
        """`stop`, and hang up on a server that takes its time over a chunk."""
    def moved(self) -> int: ...

@final
class Pool(Generic[T]):
    """A target's workers: up to `threads` for both lanes, and one more for the urgent lane."""

    def __new__(cls, mailbox: Mailbox[T], threads: int, /) -> Pool[T]: ...
    def submit(
        self,
        token: T,
        file: File,
        staging: Staging | None,
        write: bool,
        urgent: bool,
        in_place: bool,
        start: int,
        end: int,
        offset: int,
        address: int,
        table: int,
        count: int,
        socket: int,
        priority: int,
        deadline_ns: int,
        /,
    ) -> Job | None:
        """Queue the bytes from `start` to `end` of `count` pieces. None if they are done already.

        `table` is the address of a `Transfer.table`, or 0 for one piece at `offset` and `address`.
        `token` is held until it is drained, and must keep the buffers and the table alive.

        A non-blocking `socket` takes the buffer's place, for one piece. The job ends, as at the end
        of a file, once that keeps it waiting. `priority` and `deadline_ns` are for a server.
        """
    def serve_faults(self, server: FaultServer, file: File, /) -> None:
        """Drive the server on this thread, until it is closed and every job has finished."""
    def close(self) -> bool:
        """End the threads. False if one is stuck, and so may still post to the mailbox."""

@final
class Desk:
    """Answers the asks of running kernels for an array's pages. One thread works at it, by `serve`
    or by `next`, and neither holds the GIL while it waits."""

    def __new__(cls, mail: int, offset: int, nbytes: int, writable: bool, /) -> Desk:
        """The address of a `gpuio_mail` without asks, and where the array lies in its file."""
    def serve(self, pool: Pool[Any], file: File, /) -> None:
        """By the pool's urgent lane, until the desk is closed and every job is back."""
    def next(self) -> tuple[int, bool, tuple[bytes, bytes, bytes]] | None:
        """An errand's number, whether it writes, and the rows of its `Transfer.table`. None once
        the desk is closed and every errand is settled."""
    def next_batch(self) -> tuple[int, bool, tuple[bytes, bytes, bytes]] | None: ...
    def complete(self, number: int, succeeded: bool, /) -> None: ...
    def settle(self, number: int, succeeded: bool, /) -> None: ...
    def refuse(self) -> None:
        """Every ask from now on, as after a failure."""
    def close(self) -> None: ...
    def report(self) -> tuple[int, int, int, int, int]:
        """The first failure's errno, which is ERANGE if the file ended too soon; the pages and
        bytes that were read; and those that were written, or may have been."""

def open(path: bytes, flags: int, mode: int, direct: bool, /) -> File:
    """Raises EISDIR for a directory, and ESPIPE for anything else that is not a regular file."""

def open_cached(
    path: bytes, direct: bool, plain: bool, devices: bytes, cache_kinds: bytes, /
) -> File | None:
    """Open for reading if that cannot block, and with `plain`, only if no symlink is on the way.

    `devices` packs the safe `st_dev`s as uint64, and `cache_kinds` has the `cache_kind` of each.
    """

def open_remote(lanes: Lanes, handle: int, name: bytes, /) -> File:
    """For jobs alone. The name, which may be empty, follows the pieces in each request."""

def open_memory(address: int, nbytes: int, reach: int, /) -> File:
    """A file for jobs alone. It does not keep the memory alive."""

def open_drive(
    driver: object,
    fd: int,
    nsid: int,
    nbytes: int,
    sector_bytes: int,
    command_bytes: int,
    identity: int,
    local: bool,
    /,
) -> File:
    """For jobs alone. The descriptor stays the caller's; csrc/drive.h explains the rest."""

def move(to: int, source: int, nbytes: int, /) -> None:
    """memmove, without letting go of the GIL."""

def inode_of(path: bytes, /) -> int:
    """Or 0. It keeps the GIL, so the path must be on a file system that never blocks."""

def is_plain(path: bytes, /) -> bool:
    """Whether it is known, without blocking, that the path holds no symlink and no dots."""

def local_file_systems() -> frozenset[str]:
    """The mount table's names for the file systems whose files are `local`."""

def ring_errno(for_commands: bool = False, /) -> int:
    """Why io_uring is refused, or 0."""
