"""The protocol between a context and its transports: `Transport`, `File` and what they exchange."""

import abc
import enum
import errno
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuio._base.options import Options
from gpuio._base.priority import Priority
from gpuio._base.source import Source
from gpuio.device import DeviceResources, Memory, Pages
from gpuio.transports._observer import Observer

T = TypeVar("T")
Soon: TypeAlias = T | Future[T]

SOCKET = -2
"""The device of a transfer whose `address` is a socket's descriptor: see `File.can_send`."""
SLICE_BYTES = 32 << 20
INLINE_BYTES = 64 << 10
"""Copying this much within memory is quicker than waking a thread."""


class Route(NamedTuple):
    """The way that a request's bytes take."""

    transport: str
    engine: str
    path: str
    reason: str | None = None
    """Why not a faster path."""


class Stat(NamedTuple):
    size: int
    mtime_ns: int
    is_dir: bool


class Target(NamedTuple):
    """A disk, a mount or a peer. Each has a queue of its own, so a slow one holds up no other."""

    name: str
    urgent_window_bytes: int
    """How much work each lane should hold to stay busy while Python is busy elsewhere."""
    bulk_window_bytes: int
    depth: int = 1 << 30
    """The most slices that each lane takes at once, however small."""


class Caller(Protocol):
    """A request. Its times are `Context.time`'s."""

    priority: Priority
    deadline: float
    """Infinite if it has none."""
    submitted_at: float
    transfers: "Sequence[Transfer]"
    """All that it will move. The opening of a handle has none."""


class Capability(enum.StrEnum):
    """What a transport can do besides `read` and `stat`. Anything else is refused for it."""

    GPU = "GPU buffers"
    PATCH = "writing in place"
    REPLACE = "replacement"
    DURABLE = "durable writes"
    LIST = "listing"
    RENAME = "renaming"
    REMOVE = "removal"
    MAP = "mapping"

    def refusal(self) -> OSError:
        return OSError(errno.ENOTSUP, f"This transport does not support {self}")


class MappedRegion(NamedTuple):
    """An object's own bytes."""

    address: int
    """On the host, or 0 if the host cannot touch them."""
    gpu_address: int
    """Or 0, if a view of them is not to be a GPU's array."""
    nbytes: int
    gpu: int
    writable: bool
    route: Route
    keep: object
    """They stay valid while this is referenced, also once the transport is closed."""


class Mode(enum.Enum):
    READ = enum.auto()
    UPDATE = enum.auto()
    """Read and write an object that exists."""
    PATCH = enum.auto()
    """Write in place. Creates, and never truncates."""
    REPLACE = enum.auto()
    """Build a new object, which takes the name on `commit` and vanishes otherwise."""
    REWRITE = enum.auto()
    """Write the first `size` bytes of an object of fixed size beside the old ones. They take effect
    on `commit`, and vanish otherwise. Only for a transport that declares `builds_beside`."""


class Transfer:
    """The pieces of one request that lie on one device, laid end to end.

    A single piece is at `offset` in the object and `address` in memory. More are the columns of
    `table`, whose rows are offsets, addresses, and each piece's end position. None is empty.
    """

    __slots__ = (
        "_reach",
        "address",
        "count",
        "device",
        "keep",
        "nbytes",
        "offset",
        "route",
        "slice_bytes",
        "state",
        "table",
        "write",
    )

    route: Route
    """Set by `File.prepare`, and changed by the transport if the bytes take another way."""
    slice_bytes: int
    """`File.prepare` may raise this, for a route so fast that slices of the usual size slow it."""
    state: object
    """The transport's own."""

    def __init__(
        self,
        write: bool,
        device: int,
        keep: object,
        nbytes: int,
        offset: int = 0,
        address: int = 0,
        table: NDArray[np.int64] | None = None,
        reach: int | None = None,
    ) -> None:
        self._reach = reach
        self.write = write
        self.device = device
        self.keep = keep
        self.nbytes = nbytes
        self.offset = offset
        self.address = address
        self.table = table
        self.slice_bytes = SLICE_BYTES
        self.count: int = 1 if table is None else table.shape[1]

    def reach(self) -> int:
        """The offset at which the furthest piece ends."""
        if self.table is None:
            return self.offset + self.nbytes
        if self._reach is None:
            self._reach = int((self.table[0] + np.diff(self.table[2], prepend=0)).max())
        return self._reach

    def pieces(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The offset, address and size of each piece, or part of one, between two positions."""
        if self.table is None:
            yield self.offset + start, self.address + start, end - start
            return
        ends = self.table[2]
        index = int(np.searchsorted(ends, start, side="right"))
        began = int(ends[index - 1]) if index else 0
        while start < end:
            offset, address, reach = self.table[:, index].tolist()
            yield offset + start - began, address + start - began, min(reach, end) - start
            start = began = reach
            index += 1


class Slice:
    """The part of a transfer from position `start` to `end`. It keeps the buffers alive."""

    __slots__ = ("end", "start", "state", "transfer", "urgent")

    transfer: Transfer
    start: int
    end: int
    urgent: bool
    """Its lane. Each is first in, first out, and the urgent one goes first."""
    state: object
    """The transport's own."""


def check_fit(nbytes: int, reach: int, writable: bool = True) -> None:
    """Of a write to a region, before any of it is done."""
    if not writable:
        raise OSError(errno.EACCES, "The region is a read-only array")
    if reach > nbytes:
        raise OSError(
            errno.EFBIG,
            f"The region is {nbytes} bytes long and never grows, "
            f"but the write goes on to byte {reach}",
        )


def identity_of(device: int, inode: int) -> int:
    """The `File.identity` of a file with this `st_dev` and `st_ino`.

    An inode number is unique only on its own device. The two do not fit side by side in the 64
    bits that a server sends, so the device is hashed, by a large odd multiplier, into an offset
    for its inode numbers. Files on one device never share an identity, and those on two devices
    do so only by a chance of one in 2**64.
    """
    return (device * 0x9E3779B97F4A7C15 + inode) & 0xFFFF_FFFF_FFFF_FFFF


def name_identity_of(*parts: object) -> bytes:
    """A `File.name_identity` for a name that these numbers and strings describe on this machine.
    It is the same in every process here, so it also matches what a server on this machine sends."""
    return hashlib.blake2b(ascii((_boot_id(), *parts)).encode(), digest_size=16).digest()


@functools.cache
def _boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read()
    except OSError:  # some sandboxes hide it
        return os.uname().nodename


class Host(Protocol):
    """What a context offers to its transports."""

    options: Options
    gpus: DeviceResources

    @property
    def caller(self) -> Caller:
        """The request that a method is being called for, to pass on to a server or to
        `Errands.run_for`. It holds for any method that gives a `Soon`, and for `File.start`."""

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        """Call back, under the lock, whenever the descriptor is readable."""

    def post(self, callback: Callable[[], None]) -> None:
        """Call back soon, under the lock. This alone may be called from any thread."""

    def finished(self, piece: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        """Report, from such a callback or from `start`, that nothing touches a slice's memory now.

        Its first `moved` bytes are done. Unless the object ended there or there was an error, the
        rest will be offered again.
        """


class File(abc.ABC):
    """An open object."""

    target: Target
    context_state: object = None
    """What the context remembers about this file. A transport leaves it alone."""

    def backing_gpus(self) -> tuple[int, ...]:
        """As `Transport.backing_gpus`."""
        return ()

    @abc.abstractmethod
    def prepare(self, transfer: Transfer) -> Soon[Route]:
        """Choose a route for a transfer."""

    def try_transfer(self, transfer: Transfer) -> Route | None:
        """Do a whole transfer on host memory now, unprepared, if that beats waking a worker."""
        return None

    def try_start(self, piece: Slice) -> bool:
        """As `prepare` and `start`, for a whole read of one small piece to a GPU, if it asks
        nothing of the target and so need not be scheduled. It may be reported from within this
        call only if it is all done."""
        return False

    @abc.abstractmethod
    def start(self, piece: Slice) -> None:
        """Queue a slice in its lane. Unless this raises, `Host.finished` must follow, once."""

    @abc.abstractmethod
    def stop(self, piece: Slice) -> None:
        """Begin no further chunk of a slice. This may be called more than once."""

    def abandon(self, piece: Slice) -> None:
        """As `stop`, but the request is over, so a chunk that has begun need not be finished."""
        self.stop(piece)

    def moved(self, piece: Slice) -> int:
        """How much of a slice in flight is done."""
        return 0

    def can_send(self) -> bool:
        """For a server: whether a read may go to `SOCKET`, and `stat` answers at once.

        Such a read ends, as at the end of the object, when the socket keeps it waiting.
        """
        return False

    def memory(self) -> MappedRegion | None:
        """For a server: the object's own bytes, if they are in memory."""
        return None

    def fault_server(self) -> Callable[[Any], None] | None:
        """What serves a running kernel's faults without the GIL, as only the native engine can.
        Without one, they come as urgent transfers on pinned host memory."""
        return None

    def identity(self) -> int:
        """A number below 2**64 that is the same by any of the object's names, and that no other
        open object has, or 0. For a file, use `identity_of`: an inode number alone is not enough.
        Without one, any write on a target makes its arrays read that range again."""
        return 0

    def name_identity(self) -> bytes:
        """For a file that will be committed: up to 64 bytes that stand for the name that it will
        take, and are the same however the source is spelled. Saves that share them are ordered.
        Without them, saves are ordered only if their paths are spelled alike."""
        return b""

    @abc.abstractmethod
    def stat(self) -> Soon[Stat]: ...

    def sync(self) -> Soon[None]:
        """Make what was written survive a power cut, and the name of an object that was created.

        The context runs one sync of a file at a time. Once one has failed, it fails every later
        sync and commit of that file by itself.
        """
        raise Capability.DURABLE.refusal()

    def commit(self, durable: bool) -> Soon[None]:
        """Give a replacement its name, atomically.

        If another object has that name, a crash must leave the old one or the whole new one. So
        the new bytes are synced first, even if `durable` is false.
        """
        raise Capability.REPLACE.refusal()

    @abc.abstractmethod
    def close(self) -> Soon[None]:
        """Called once, with no slice in flight."""


class Transport(abc.ABC):
    """One context's way to the sources of one or more schemes."""

    capabilities: ClassVar[frozenset[Capability]] = frozenset()
    fixed_size: ClassVar[bool] = False
    """Its objects keep the size that they were made with, and a write with no offset is a patch."""
    builds_beside: ClassVar[bool] = False
    """With `fixed_size`: `open` takes `Mode.REWRITE`, and raises ENOTSUP for an object that can
    only be written in place. With `Capability.REMOVE` it also takes `Mode.REPLACE`, which builds a
    new object of exactly `size` bytes."""
    options: ClassVar[tuple[str, ...]] = ()
    """What a URI may set after its "?", besides `fallback`."""
    selecting_options: ClassVar[tuple[str, ...]] = ()
    """The options that `accepts` looks at. Any source of the scheme may have them."""

    def __init__(self, host: Host) -> None:
        self.host = host

    @classmethod
    def accepts(cls, source: Source) -> bool:
        """Where several transports share a scheme, the first that accepts a source gets it."""
        return True

    def for_source(self, source: Source) -> "Transport":
        """Another, for sources that differ in their capabilities. This one must close it."""
        return self

    def check(self, source: Source) -> None:  # noqa: B027
        """Raise ValueError if the source is malformed."""

    def needs_current_gpu(self, source: Source, for_map: bool) -> bool:
        """Whether `source.gpu` must be set to the GPU that is current on the caller's thread.

        `for_map` says that the source is for `map`. The context looks the GPU up within the call,
        because the request may go on on another thread.
        """
        return False

    def uncached(self, source: Source) -> Source:
        """Return a source for the same object whose writes bypass the page cache, if it has one.

        A large save writes to that source.
        """
        return source

    def follows_default_stream(self) -> bool:
        """Whether a transfer on an NVIDIA GPU may be left to wait for that stream by itself."""
        return False

    def backing_gpus(self, source: Source) -> tuple[int, ...]:
        """Those whose work on the object itself a transfer must follow. Like `check` and `expose`,
        this is called on the application's thread, without the lock."""
        return ()

    def try_open(self, source: Source) -> File | None:
        """The object, for a small read that is done or started at once, if it can be opened
        without blocking. Nobody waits for its `close`, or holds its route to `fallback=false`."""
        return None

    def observe(self, source: Source, file: File) -> Observer | None:
        """What tells an array, at every fetch, whether this file or its name has changed.

        Without one, the array opens the source again ten times a second at most, and compares
        `identity` and `stat`."""
        return None

    @abc.abstractmethod
    def locate(self, source: Source) -> Soon[str]:
        """The name of the target that a source is on. The calls below are given it."""

    @abc.abstractmethod
    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        """`size` is how far the request's writes reach, or 0 if that is not known or needed."""

    @abc.abstractmethod
    def stat(self, target: str, source: Source) -> Soon[Stat]: ...

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        raise Capability.LIST.refusal()

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        raise Capability.RENAME.refusal()

    def remove(self, target: str, source: Source) -> Soon[None]:
        raise Capability.REMOVE.refusal()

    def map(self, target: str, source: Source, size: int | None) -> Soon[MappedRegion]:
        """Given a size, make the object if it is missing. A GPU's view is for `source.gpu`.

        With `fallback=false`, raise UnavailableError in place of giving a route with a reason.
        """
        raise Capability.MAP.refusal()

    def open_pages(self, source: Source, pages: Pages) -> File:
        """Open host memory as a file that has no name and need not be closed.

        A save captures its tensors by writing them to such a file. Only the transport of
        `registry.HOST_MEMORY` is asked.
        """
        raise Capability.MAP.refusal()

    def expose(self, source: Source, memory: Memory, writable: bool) -> None:
        """Give the application's array this name."""
        raise ValueError("an array can be exposed only under a mem:// name")

    def close(self) -> None:  # noqa: B027
        """Called on a thread of its own. It may block, but not on a target that is stalled.

        Slices that are stuck there are still reported when they end, and their files then closed.
        """
