"""The native engine's C extension. `csrc/engine.h` explains its model.

A status is 0, an errno, or a CUresult negated. A call holds the GIL unless it says that it blocks.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, final

import numpy as np
from numpy.typing import NDArray

from gpuio.device import Staging
from gpuio.transports import Slice, Source, _fault_server

T = TypeVar("T")

# A finished job's flags, which say how its bytes really went.
READ_IN_PLACE: int
RING_REFUSED: int
DIRECT_REFUSED: int
PINNING_REFUSED: int

# The access modes of `open_memory`. `AccessMode` in csrc/engine.h explains each.
BY_CPU: int
BY_STAGING: int
BY_COPY_ENGINE: int
BY_GPU: int

# The modes of `open_set`. `SetMode` in csrc/file_set.h explains each.
SET_READ: int
SET_PATCH: int
SET_CREATE: int

TLS_FAILED: int
"""The errno by which a `TlsStream` or a job says that TLS itself has failed, for good."""

def load_openssl(path: bytes, /) -> str:
    """Load OpenSSL from a library or from what that links, unless it is loaded. Return its version.

    Raise OSError if the library does not suit. This blocks, and only one thread may be in it.
    """

@final
class TlsStream:
    """One end of a TLS 1.3 connection, by a pre-shared key of 32 bytes: see csrc/tls.h.

    The methods take a non-blocking socket, and raise BlockingIOError where they would wait. They
    raise ConnectionResetError at the end of the stream, and EBUSY while a job is using it.
    """

    def __new__(cls, key: bytes, is_server: bool, records_per_key: int, /) -> TlsStream: ...
    def handshake(self, fd: int, /) -> None:
        """Go on with the handshake, and return once the peer has proved the key."""
    def send(self, fd: int, parts: list[bytes | memoryview], /) -> int:
        """Send what the last call has left, and then some of the parts. Return how many bytes."""
    def receive_into(self, fd: int, buffer: memoryview, /) -> int:
        """Receive at least one byte that has been authenticated, and return how many."""
    def has_unsent(self) -> bool:
        """Return whether bytes that were taken are still waiting for another `send`."""
    def has_unread(self) -> bool:
        """Return whether `receive_into` has work to do even if the socket has no bytes."""

@final
class ConnectionPool:
    """A client's TCP data connections to one server. A worker takes one for each RPC."""

    def add(self, fd: int, number: int, tls: TlsStream | None, /) -> None:
        """Take over a socket that has been authenticated, and its TLS if it has any.

        The server knows it by `number`.
        """
    def fail(self, status: int, /) -> None:
        """End every RPC with this errno, now and from now on."""
    def count(self) -> int:
        """Return how many are open. One that breaks, or whose RPC is abandoned, is closed."""
    def refuse(self) -> None:
        """If there is no connection, end the jobs that wait for one with ECONNREFUSED."""
    def waiting(self) -> list[tuple[int, int]]:
        """Return the number and the bytes moved of each connection that waits for the server."""

@final
class NativeFile:
    """An open regular file, set of files, striped file, drive, remote file or range of memory.

    It must not be closed while a job uses it. But for `local`, the attributes and methods are
    meant for a regular file.
    """

    fd: int
    device: int
    """Its `st_dev`."""
    inode: int
    local: bool
    """Whether its file system answers without asking a daemon or a server."""
    cache_kind: int
    """How its file system's cached pages are found. `open_cached` takes this."""
    write_alignment: int
    """The larger of the page and the file system's block, for a file from `open`.

    A direct write and a buffered one must not share such a unit.
    """
    mapped_bytes: int
    """The size of the mapping that a large gather has made, or 0. Only `close` unmaps it."""
    direct_errno: int
    """Why the page cache cannot be bypassed, if that was asked for. Otherwise this is 0."""

    def read_cached(self, address: int, nbytes: int, offset: int, /) -> bool:
        """Read the range into host memory if that cannot block, and return whether it was read."""
    def is_cached(self, offset: int, nbytes: int, /) -> bool:
        """Return whether a range is in the page cache. This may block."""
    def stat(self) -> tuple[int, int, int]:
        """Return the size, and the mtime's seconds and nanoseconds. The file must be `local`."""
    def end_after_read(self) -> int:
        """Return the offset from which bytes that were just read may be a truncation's zeros."""
    def take_mapping(self, other: NativeFile, /) -> bool:
        """Take another's mapping if that is of the same file, unchanged. Return whether it was."""
    def reserve(self, nbytes: int, /) -> None:
        """Allocate the file's blocks where that is supported, or raise if there is no room.

        This may block.
        """
    def link(self, path: bytes, /) -> None:
        """Make a hard link to the file, or raise FileExistsError. This may block."""
    def finished_members(self) -> bytes:
        """Return a byte for each member of a set that no job uses, which is 1 if it is finished."""
    def member_inodes(self) -> bytes:
        """Return `st_dev` and `st_ino`, as uint64, for each member of a set that no job uses.

        Both are 0 for a member that is new, or that has not been opened.
        """
    def close(self) -> None:
        """Close the descriptors and unmap the mapping. This may block."""
    def close_if_quick(self) -> bool:
        """Close the descriptors if that cannot block, and return whether they were closed.

        The file must be a set, or else be `local` and read-only. Its mapping stays.
        """

@final
class CompletionQueue(Generic[T]):
    """Where pools post their finished jobs, for an event loop to collect."""

    def drain(self) -> list[tuple[T, int, int, int, int]]:
        """Take every finished job, and return five things for each.

        They are its token, the count of bytes moved, the position at which the file ended or else
        -1, its status, and its flags.
        """
    def fileno(self) -> int:
        """Return a descriptor that is readable when there is something to drain."""
    def close(self) -> None:
        """Close the descriptor. No pool may be able to post any more."""

@final
class Job:
    """A slice that a pool has taken."""

    def stop(self) -> None:
        """Begin no further chunk. The job is reported as usual."""
    def abandon(self) -> None:
        """Do as `stop` does, and disconnect from a server that is slow to end the current chunk."""
    def moved(self) -> int:
        """Return how many bytes are done so far."""

@final
class WorkerPool(Generic[T]):
    """A target's workers: up to `threads` for both lanes, and one more for the small lane."""

    def __new__(cls, completions: CompletionQueue[T], threads: int, /) -> WorkerPool[T]: ...
    def submit(
        self,
        token: T,
        file: NativeFile,
        staging: Staging | None,
        table: NDArray[np.int64] | None,
        tls: TlsStream | None,
        write: bool,
        urgent: bool,
        in_place: bool,
        start: int,
        end: int,
        offset: int,
        address: int,
        socket: int,
        priority: int,
        deadline_ns: int,
        /,
    ) -> Job | None:
        """Queue the positions from `start` to `end` of a transfer.

        Return None if the bytes were moved within this call. Nothing is then posted.

        `token` is held until it is drained, and must keep the buffers and the table alive.
        `staging` is that of the GPU that takes part, if one does. With `in_place`, the engine tries
        to copy straight out of the page cache. `table` is a `Transfer.table`, or None for
        one piece at `offset` and `address`.

        A non-blocking `socket` other than -1 takes the place of the buffer, for one piece. The job
        ends, as at the end of a file, once the socket keeps it waiting. `tls` is that socket's, if
        it is encrypted. `priority` is the request's class, from 0 to 2. It and `deadline_ns` are
        passed on to the server of a remote file.
        A lone small job may also pass queued ones of a lower class.
        """
    def serve_faults(self, server: _fault_server.FaultServer, file: NativeFile, /) -> None:
        """Drive a fault server on this thread, with the pool's small lane moving its batches.

        This blocks until the server is closed and every batch is complete. The pool must do nothing
        on a GPU, since that could wait for the kernel whose faults it serves.
        """
    def close(self) -> bool:
        """End the threads, and wait for them. This may block.

        If a job is unfinished, return False without waiting. That job may still be posted.
        """

class SliceJobs:
    """The base of `WorkerPools`, which has the other attributes that these methods use."""

    def submit(
        self,
        pool: WorkerPool[Any],
        file: NativeFile,
        source: Source,
        slice_: Slice,
        gpu: int,
        in_place: bool = False,
        priority: int = 0,
        deadline_ns: int = 0,
        /,
    ) -> None:
        """Start a slice, and put its `Job` in `slice_.state`, for the transport to stop it by.

        `gpu` is the GPU whose streams and staging it uses, or HOST or SOCKET. The arguments after
        that are as for `WorkerPool.submit`. A small slice may be moved and reported within this
        call. That report goes straight to the host, and not through `_reporter`.
        """
    def _report_finished(
        self, completions: CompletionQueue[Any], finished: Callable[..., None], most: int, /
    ) -> None:
        """Report the finished jobs of the urgent class, and the first `most` of the others."""

FaultServer: Callable[[int, int, int, bool], _fault_server.FaultServer]
"""The class that implements that protocol. `registry.new_fault_server` explains its arguments."""

def open(path: bytes, flags: int, mode: int, direct: bool, /) -> NativeFile:
    """Open a regular file, and with `direct` try to bypass the page cache. This may block.

    Raise EISDIR for a directory, and ESPIPE for anything else that is not a regular file.
    """

def find_cached(
    path: bytes, devices: bytes, cache_kinds: bytes, /
) -> tuple[object, int, int, int, int, int, int, int, int] | None:
    """Look up a file that `open_cached` would open, or else return None.

    Return a `CachedFile.reader`, and the file's device, inode, size, mtime, ctime and count of
    links. Each of the two times is given as seconds and nanoseconds.
    """

def open_cached(
    path: bytes, direct: bool, plain: bool, devices: bytes, cache_kinds: bytes, /
) -> NativeFile | None:
    """Open a regular file for reading, or return None if that might block or fails.

    With `plain`, the path must hold no symlink. The file must be on one of `devices`, which packs
    the `st_dev`s of local file systems as uint64. `cache_kinds` has the `cache_kind` of each.
    """

def open_set(paths: bytes, sizes: bytes, window_bits: int, mode: int, local: bool, /) -> NativeFile:
    """Return a set of files for jobs to use, and open none of them yet: see csrc/file_set.h.

    `paths` has a null byte after each path. `sizes` packs as int64 how many bytes of each file the
    jobs will move, and a file that they use has an absolute path.
    """

def open_remote(connections: ConnectionPool, handle: int, name: bytes, /) -> NativeFile:
    """Return a file for jobs to use, which a server knows by `handle`, or if that is 0 by `name`.

    The name may be empty. It is sent after the pieces in each RPC.
    """

def open_striped(files: tuple[NativeFile, ...], stripe_bytes: int, /) -> NativeFile:
    """Return one file for jobs to use, whose stripes lie in these regular files in turn.

    There are at most 16, and either all or none bypass the page cache. A stripe is a multiple of
    4 KiB. Closing the result does not close them.
    """

def open_memory(address: int, nbytes: int, access: int, maps_a_file: bool = False, /) -> NativeFile:
    """Return a file for jobs to use, whose bytes are this memory. It does not keep that alive.

    With `maps_a_file`, a job fails with EFAULT where touching the memory would raise SIGBUS.
    """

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
) -> NativeFile:
    """Return a file for jobs to use, on a raw drive. The descriptor stays the caller's.

    `driver` is a capsule from another extension, or None. With None, the descriptor is an NVMe
    character device if there is an `nsid`, and otherwise a block device. csrc/drive.h explains the
    other arguments.
    """

def memmove(to: int, source: int, nbytes: int, /) -> None:
    """Copy host memory. Unlike `ctypes.memmove`, this does not release the GIL."""

def copy_by_kernel(to: int, source: int, nbytes: int, /) -> None:
    """Copy host memory without the GIL. Raise EFAULT where touching it would raise SIGBUS."""

def inode_of(path: bytes, /) -> int:
    """Return a path's inode number, or 0. The path must be on a file system that never blocks."""

def is_plain(path: bytes, /) -> bool:
    """Return whether it is known, without blocking, that the path holds no symlink and no dots."""

def local_file_systems() -> frozenset[str]:
    """Return the mount table's names for the file systems whose files are `local`."""

def ring_errno(for_commands: bool = False, /) -> int:
    """Return the errno with which io_uring is refused, or 0. `for_commands` asks about NVMe's."""

def next_names(folder_fd: int, /) -> list[str]:
    """Return the next few hundred names in an open folder, or none at its end. This blocks."""

def next_entries(folder_fd: int, /) -> list[tuple[str, int, int, int, int]]:
    """As `next_names`, with each one's own mode, size, and mtime in seconds and nanoseconds."""

@final
class KnownFile:
    """A path, and the revision that it had. It may keep a descriptor until it is freed."""

def know_file(
    path: bytes,
    real_path: bytes,
    device: int,
    inode: int,
    size: int,
    mtime_ns: int,
    ctime_ns: int,
    data_offset: int,
    cache_kind: int,
    is_local: bool,
    /,
) -> KnownFile:
    """Make a `KnownFile`. This does no IO."""

def read_known(
    files: list[KnownFile | None], starts: bytes, offsets: int | bytes, out: Any, /
) -> bool:
    """Do the read that `KnownFiles.reader` describes. Only local files are read."""

def are_unchanged(files: tuple[KnownFile | None, ...], /) -> bytes:
    """Return a byte for each file, which is 1 if its path still has its revision. This blocks."""
