"""A transport subclasses `Transport` and `File`, and may call its `Host`.

It opens a source, moves a slice, and stops one at its next chunk. The context decides the order,
the shares and the deadlines. One read makes these calls:

1. `Transport.locate` names the target, such as a disk or a server.
2. `Transport.open` returns a `File`.
3. `File.prepare` chooses the `Route`.
4. `File.start` queues a slice, and is called for each slice.
5. `File.stop` comes if a slice is preempted, and `File.abandon` on a cancel, a deadline or a
   failure.
6. The transport calls `Host.finished`, once for each slice.
7. `File.close` releases the object.

These rules hold for every method, unless its docstring says otherwise.

- Calls come one at a time, under the context's lock. In an async context they are on the event
  loop's thread. In a blocking context they are on any of the application's threads, or on the
  context's own.
- A method must not block. One that has to wait returns a future, such as `Errands.run_for` gives.
- An exception, raised or set on the future, fails the request. Use an OSError with the errno that a
  file system would give. It needs no `filename`, because the context adds the source.

A list of sources needs nothing of a transport, since the context opens each by itself. It creates a
missing one by `Mode.REPLACE` if the transport has that, after `stat` has raised FileNotFoundError.
"""

import abc
import builtins
import enum
import errno
from collections.abc import Callable, Collection, Container, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

from gpuio._base.options import Options
from gpuio._base.priority import Priority
from gpuio._base.source import Source
from gpuio.device import DeviceResources, Memory, Pages, PinnedPages
from gpuio.transports._fault_server import FaultServer
from gpuio.transports._observer import Observer, Revision
from gpuio.transports._transfer import Route, Slice, Transfer

T = TypeVar("T")
Soon: TypeAlias = T | Future[T]
"""A value if it is known at once, or else a `concurrent.futures.Future` of that value.

If the request is stopped meanwhile, the context tries to cancel the future. Where the future
refuses, as one does whose call has begun, the context waits for it.
"""


class Stat(NamedTuple):
    """The status of an object, as `Context.stat` returns it."""

    size: int
    """The length in bytes."""
    mtime_ns: int
    """The time of the last change, in nanoseconds since the epoch."""
    is_dir: bool
    """Whether the object is a folder."""


class DirEntry(NamedTuple):
    """One entry of a folder, with its `Stat`'s fields, as `Context.scandir` returns it."""

    name: str
    """The name, without the folder's own path."""
    size: int
    """The length in bytes."""
    mtime_ns: int
    """The time of the last change, in nanoseconds since the epoch."""
    is_dir: bool
    """Whether the entry is a folder."""


class Target(NamedTuple):
    """A disk, a mount or a peer. Each has a queue of its own, so a slow one holds up no other.

    A lane's window is how many bytes of slices the scheduler keeps in flight in it. It should be
    enough to keep the target busy while the application holds the GIL. The scheduler adds a fixed
    cost for each slice and each piece, so a window holds fewer small slices than their sizes say.
    """

    name: str
    """What `Transport.locate` returns for it. Statistics and errors show this name."""
    urgent_window_bytes: int
    """The window of the small lane."""
    bulk_window_bytes: int
    """The window of the large lane."""
    depth: int = 1 << 30
    """The most slices that each lane takes at once, however small they are."""
    read_ahead_bytes: int = 0
    """How much a load must have in flight to hide the target's latency, if that is unusual."""
    isolates_urgent: bool = False
    """Whether small transfers of the urgent class have resources of their own, and so cannot starve
    large ones. If so, the scheduler never holds them back until a large slice has finished."""


class Caller(Protocol):
    """The operation that a transport is working for. Its times are those of `Context.time`."""

    verb: str
    """What it does, such as "read" or "open". A load reads each header by a "read" that has no
    `transfers` yet when it opens the file."""
    priority: Priority
    """Its class. A promotion changes this."""
    deadline: float
    """When it will be stopped. This is infinite if it has no deadline."""
    submitted_at: float
    """When the application made its request."""
    transfers: Sequence[Transfer]
    """All that it will move. Opening a handle moves nothing, and neither does a metadata call."""

    @property
    def is_complete(self) -> bool:
        """Whether it has ended. Ask this under the context's lock."""


class Capability(enum.StrEnum):
    """What a transport can do besides reading into host memory and `stat`.

    The context refuses a request that needs a capability which the transport has not declared,
    before anything is changed. Each value is the name that the error uses.
    """

    GPU = "GPU buffers"
    """`Transfer.device` may be a GPU."""
    PATCH = "writing in place"
    """`Transport.open` takes `Mode.PATCH` and `Mode.UPDATE`."""
    REPLACE = "replacement"
    """`Transport.open` takes `Mode.REPLACE`, and its file implements `commit`."""
    DURABLE = "durable writes"
    """Files implement `sync`, and `commit` takes `durable=True`."""
    LIST = "listing"
    """The transport implements `list`."""
    SCAN = "listing with sizes"
    """The transport implements `scandir`."""
    FOLDERS = "making or removing folders"
    """The transport implements `mkdir` and `rmdir`."""
    RENAME = "renaming"
    """The transport implements `rename`."""
    REMOVE = "removal"
    """The transport implements `remove`."""
    MAP = "mapping"
    """The transport implements `map`."""

    def refusal(self) -> OSError:
        """Return the error to raise where this capability is needed and missing."""
        return OSError(errno.ENOTSUP, f"This transport does not support {self}")


class Mode(enum.Enum):
    """What an object is opened for."""

    READ = enum.auto()
    """Read an object that exists."""
    UPDATE = enum.auto()
    """Read and write an object that exists."""
    PATCH = enum.auto()
    """Write in place. Create the object if it is missing, and never truncate it."""
    REPLACE = enum.auto()
    """Build a new object. It takes the name at `commit`, and vanishes if it is closed before."""
    REWRITE = enum.auto()
    """Write new bytes for the first `size` of an object of fixed size, beside the old ones.

    They take effect at `commit`, and vanish if the file is closed before. Only a transport that
    declares `builds_beside` is given this mode.
    """


class MappedRegion(NamedTuple):
    """The memory that holds an object's own bytes, as opposed to a copy of them."""

    address: int
    """Where the bytes are for the host, or 0 if the host cannot touch them."""
    gpu_address: int
    """Where the bytes are for the GPU, or 0 if a view of them should be a host array."""
    nbytes: int
    """The size of the object."""
    gpu: int
    """The GPU that `gpu_address` is for."""
    writable: bool
    """Whether the bytes may be changed."""
    route: Route
    """The route that the request reports."""
    keep: object
    """The bytes stay valid while this is referenced, even after the transport is closed."""


def check_fit(nbytes: int, end_offset: int, writable: bool = True) -> None:
    """Raise OSError unless a region of `nbytes` can take a write that ends at `end_offset`.

    Call this before moving any of the write, so that a refused write changes nothing.
    """
    if not writable:
        raise OSError(errno.EACCES, "The region is a read-only array")
    if end_offset > nbytes:
        raise OSError(
            errno.EFBIG,
            f"The region is {nbytes} bytes long and never grows, "
            f"but the write goes on to byte {end_offset}",
        )


class Host(Protocol):
    """What a context offers to its transports. A transport has it as `self.host`."""

    options: Options
    """The context's options, such as `threads`."""
    gpus: DeviceResources
    """The context's streams and staging memory. A transport that uses `copy_in` needs none."""

    @property
    def caller(self) -> Caller:
        """The operation that the current call is for, to pass to a server or `Errands.run_for`.

        This is valid only within `File.start` and the methods that return a `Soon`. Read it there,
        and not later on another thread.
        """

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        """Call back, under the context's lock, whenever the descriptor is readable."""

    def post(self, callback: Callable[[], None]) -> None:
        """Call back soon, under the context's lock.

        A transport's own threads may call only this, `post_for` and `resolve`.
        """

    def post_for(self, caller: Caller, callback: Callable[[], None]) -> None:
        """As `post`, but `caller` is valid within the callback, and is this earlier one."""

    @property
    def resolve(self) -> Callable[[str], tuple[Source, "Transport"]]:
        """A function that gives a source and its transport, as for a local copy of an object."""

    def finished(self, slice_: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        """Report that a slice is over, and that nothing will touch its memory again.

        Call this once for each slice that was started. The call must be under the context's lock:
        make it from a callback of `post` or `watch`, or from within `File.start`.

        The slice's first `moved` bytes are done. `at_end` says that a read met the end of the
        object there, and an `error` fails the request. With neither, the scheduler offers the rest
        of the bytes again in a new slice, unless the request has been stopped.
        """

    def is_pacing(self) -> bool:
        """Return whether the loop's turns should be short, because urgent requests are being made.

        If so, a callback that has many slices to report should leave most for later turns.
        """

    def note_progress(self, target: str) -> None:
        """Report that a target has moved bytes which no slice counts, as during a long commit.

        This keeps it from being taken for stalled. The call must be under the context's lock.
        """


class File(abc.ABC):
    """An open object, as `Transport.open` returns it. Many requests may use it at once.

    A subclass sets `target`, and implements `prepare`, `start`, `stop`, `stat` and `close`. The
    other methods are optional.
    """

    target: Target
    """The target that the object is on. Its slices wait in that target's queue."""
    context_state: object = None
    """What the context remembers about this file. A transport leaves it alone."""

    # Required

    @abc.abstractmethod
    def prepare(self, transfer: Transfer) -> Soon[Route]:
        """Choose the route for a transfer. The context calls this before it starts any slice.

        Raise here to refuse the transfer before any of its bytes are moved.
        """

    @abc.abstractmethod
    def start(self, slice_: Slice) -> None:
        """Queue a slice in the lane that `slice_.urgent` names, and return without waiting.

        If this returns, `Host.finished` must follow exactly once, however the slice ends. If this
        raises, the request fails, and the slice must be neither moved nor reported.
        """

    @abc.abstractmethod
    def stop(self, slice_: Slice) -> None:
        """Begin no further chunk of a slice that is in flight, and return without waiting.

        The scheduler calls this to preempt a slice, and may call it more than once. The slice must
        still be reported, once the chunks that have begun are over.
        """

    @abc.abstractmethod
    def stat(self) -> Soon[Stat]:
        """Return the status of the object that is open, whatever its name leads to by now."""

    @abc.abstractmethod
    def close(self) -> Soon[None]:
        """Release the object, and discard a replacement that has not been committed.

        The context calls this once, with no slice in flight, and does not cancel its future.
        """

    # For writes

    def sync(self) -> Soon[None]:
        """Make what was written survive a power cut, and the name too if the object is new.

        The context runs one sync of a file at a time. Once one has failed, the context fails every
        later sync and commit of that file without calling the transport.
        """
        raise Capability.DURABLE.refusal()

    def commit(self, durable: bool) -> Soon[None]:
        """Give a replacement its name, atomically. With `durable`, that must survive a power cut.

        If another object has the name, a crash must leave the old one or the whole new one. So in
        that case the new bytes must be synced first, even if `durable` is false.

        A future that has refused a cancel may stop all the same, and fail with ECANCELED. The
        request then ends with the reason for its stop, and with that error's notes.
        """
        raise Capability.REPLACE.refusal()

    def commit_new(self, durable: bool) -> Soon[None]:
        """Do as `commit` does, for an object that was missing a moment ago.

        Override this to raise FileExistsError if another has taken the name since, where that can
        be checked atomically. The context then patches that object.
        """
        return self.commit(durable)

    # For slices in flight

    def abandon(self, slice_: Slice) -> None:
        """Stop a slice whose request is over, as by a cancel or a deadline.

        Unlike with `stop`, a chunk that has begun need not be finished. The slice must still be
        reported, and only once nothing touches its memory.
        """
        self.stop(slice_)

    def moved(self, slice_: Slice) -> int:
        """Return how many bytes of a slice in flight are done, or 0 if that is not known.

        The context uses this to report progress, and to tell a slow target from a stalled one.
        """
        return 0

    # Shortcuts for small transfers

    def try_transfer(self, transfer: Transfer) -> Route | None:
        """Do a whole transfer on host memory within this call, if that beats waking a worker.

        The context tries this before `prepare`. Return the route if every byte has been moved.
        Return None to have the whole transfer prepared and scheduled as usual.
        """
        return None

    # For telling objects apart

    def identity(self) -> int:
        """Return a number below 2**64 that identifies the object, or 0 if there is none.

        It must be the same by any of the object's names, and differ from that of every other open
        object. For a file use `identity_of`, since an inode number alone is not enough. Without an
        identity, any write on a target makes all of that target's arrays read the range again.
        """
        return 0

    def name_identity(self) -> bytes:
        """Return up to 64 bytes that stand for the name that `commit` will give this file.

        They must be the same however the source is spelled: see `name_identity_of`. Saves that
        share them are ordered. Without them, saves are ordered only if they spell the path alike.
        """
        return b""

    # For objects in memory, for the server, and for kernel views

    def backing_gpus(self) -> tuple[int, ...]:
        """Return what `Transport.backing_gpus` would for this object. The same rules apply."""
        return ()

    def memory(self) -> MappedRegion | None:
        """Return the object's own bytes if they are in memory, for a server to send in place."""
        return None

    def mark_modified(self) -> None:  # noqa: B027
        """Note that a server is about to write to `memory`, which no transfer will show."""

    def can_send(self) -> bool:
        """Tell a server whether a read's device may be `SOCKET`, and `stat` needs no future.

        Such a read writes to a non-blocking socket. When the socket keeps it waiting, the read is
        reported with `at_end`, as if the object had ended there.
        """
        return False

    def fault_server(self) -> Callable[[FaultServer], None] | None:
        """Return a function that drives a `FaultServer` on this file without the GIL, or None.

        A kernel view calls the function on a thread of its own, and it returns when the server is
        closed. Only the native engine can provide one. Without one, a running kernel's faults
        arrive as ordinary transfers of the urgent class, on pinned host memory.
        """
        return None


class PathList(NamedTuple):
    """The plain paths of a `FileSet`. File `i` has the offsets from `i << window_bits` on."""

    packed: bytes
    """Each absolute path, with a null byte after it."""
    names: Collection[object]
    """A collection that holds each path as a string, and may hold other things."""
    sizes: bytes
    """How many bytes of each file will be moved, as int64. Leave a file alone if that is 0."""
    window_bits: int
    """Each file has this many bits of offsets."""


class FileSet(File):
    """Many files as one, each of which is open only while its bytes move: see `open_set`.

    It serves one transfer, which goes through the files in order. It need not report an error, or
    handle anything unusual: it leaves that file unfinished, and the context then moves the file by
    itself. It may pass over such a file's bytes, or report `at_end` there.
    """

    @abc.abstractmethod
    def finished(self) -> bytes:
        """With no slice in flight: return a byte for each file, which is 1 if it is finished."""

    @abc.abstractmethod
    def identities(self) -> Container[int]:
        """With no slice in flight: return the `identity` of each file that was patched at all."""


class CachedFile(NamedTuple):
    """A file on a local disk, as `Transport.try_find` has found it. It is not open."""

    revision: Revision
    """Its revision, as its `Observer` would give it. The timestamps are by this machine's clock."""
    identity: int
    """Its `File.identity`."""
    target: str
    """The name of the target that it is on."""
    route: Route
    """The route of the reads that `reader` makes."""
    reader: object
    """A capsule with which C code reads what the page cache has of this revision, on any thread.
    The header `cached_file.h` defines it."""


class KnownFiles(abc.ABC):
    """A numbered list of files, each of which an array has opened once and found unchanging.

    The array can then read them without holding them open, and check afterwards that each name
    still has its known revision. Whatever does not work here, the array does in the ordinary way.
    """

    @abc.abstractmethod
    def add(self, index: int, source: Source, file: File, revision: Revision, offset: int) -> bool:
        """Remember an open file whose data begins at `offset`. Return whether it is suitable."""

    @abc.abstractmethod
    def forget(self, index: int) -> None:
        """Forget a file, if it is known."""

    @abc.abstractmethod
    def reader(self, starts: bytes) -> Callable[[int | bytes, Any], bool]:
        """Return `read(offsets, out)`, which fills a host buffer with equally long runs at once.

        The files' data is taken to lie end to end: `starts` has the offset of each, and then that
        of the end, as int64. `offsets` is one of those offsets, or several as int64. `read` returns
        False if a file is unknown or changed, or if the bytes are not in memory. Any thread may
        call it without the lock, even in a forked child.
        """

    @abc.abstractmethod
    def open_set(
        self, indices: Sequence[int], sizes: bytes, window_bits: int
    ) -> tuple[FileSet, Callable[[], Soon[bytes]]]:
        """Return a set to read from some files of one target. `PathList` explains the arguments.

        The function that comes with it gives a byte for each file, which is 1 if it is unchanged.
        """


class Transport(abc.ABC):
    """One context's access to the sources of a scheme, or of several.

    A subclass implements `locate`, `open` and `stat`. Everything else is optional. These parts
    help where the objects are behind a server:

    - `Host.caller` has the request's priority and deadline, to pass on.
    - `File.abandon` gives up a chunk that has begun.
    - `File.moved` and `Host.note_progress` keep a slow target from being taken for a stalled one.
    - `Target.read_ahead_bytes` has a load keep more in flight.
    - `version_check_s`, `has_branches` and `resolve_versions` keep a reader on one version.
    - `Host.resolve` and `Host.post_for` open a copy on the disk, whose `File` may be returned.
    - `Source.full_text` has a source's secrets. `Source.text` is masked, and is for messages.
    """

    capabilities: ClassVar[frozenset[Capability]] = frozenset()
    """What the transport can do besides reading into host memory and `stat`."""
    fixed_size: ClassVar[bool] = False
    """Whether its objects keep the size that they were made with, as drives and regions do.

    If so, a write with no offset is a patch at offset 0, and not a replacement.
    """
    builds_beside: ClassVar[bool] = False
    """Whether a transport with `fixed_size` can build new contents beside an object's old ones.

    If so, `open` takes `Mode.REWRITE`, and raises ENOTSUP for an object that can only be written
    in place. With `Capability.REMOVE` it also takes `Mode.REPLACE`, which builds a new object of
    exactly `size` bytes.
    """
    options: ClassVar[tuple[str, ...]] = ()
    """What a URI may set after its "?", besides `fallback`. Any other option is a ValueError."""
    opens_sets = False
    """Whether the context should try `open_set`. Only the transport of plain paths is asked."""
    has_branches = False
    """Whether a load should call `resolve_versions` first."""
    version_check_s: float | None = None
    """Set this if an object never changes in place, and its `File.identity` tells its versions
    apart. An array then stays on the version that it opened, and fails with ESTALE once that has
    been replaced. It looks for that at most this often, and never if this is infinite."""

    def __init__(self, host: Host) -> None:
        """Make the transport, when a context first meets a source for it.

        This runs within the application's call, on any thread. So it should be quick, and leave
        connections and threads until they are needed.
        """
        self.host = host

    # Calls about a source. These may come from any thread, with or without the context's lock,
    # and so several may run at once. They must not block.

    @classmethod
    def accepts(cls, source: Source) -> bool:
        """Return whether to take a source, where several built-in transports share its scheme.

        Only a transport in `registry.ALTERNATIVES` is asked.
        """
        return True

    def for_source(self, source: Source) -> "Transport":
        """Return the transport that handles this source. Any thread may call this.

        Override it if some sources need other capabilities or options than the rest, and return a
        second transport for those. This transport must close the second one.
        """
        return self

    def check(self, source: Source) -> None:  # noqa: B027
        """Raise ValueError if the source is malformed. Any thread may call this.

        The context remembers sources that have passed, so the answer must depend on nothing else.
        """

    def needs_current_gpu(self, source: Source, for_map: bool) -> bool:
        """Return whether `source.gpu` must be set to the application thread's current GPU.

        The context looks that GPU up within the application's call, because the request may go on
        on another thread. `for_map` says that the call is `map`. Any thread may call this.
        """
        return False

    def uncached(self, source: Source) -> Source:
        """Return a source for the same object whose writes bypass the page cache, if it has one.

        A large save writes to that source. Any thread may call this.
        """
        return source

    def local_path(self, source: Source) -> str | None:
        """Return the path by which this process's own system calls reach a source, if it has one.

        A block store needs that for file locks and permissions, and then uses `open_striped` too.
        Any thread may call this.
        """
        return None

    def backing_gpus(self, source: Source) -> tuple[int, ...]:
        """Return the GPUs whose kernels may be using the object's own memory.

        A transfer waits for the work that the application has queued on those GPUs. This is
        called on the application's thread, without the lock.
        """
        return ()

    def all_backing_gpus(self) -> tuple[int, ...] | None:
        """Return every GPU that `backing_gpus` might for any source, or None if that is unknown.

        A long list of sources then follows all those GPUs, and its call need not ask about each
        source. `needs_current_gpu` must then depend only on a source's options.
        """
        return None

    # Required

    @abc.abstractmethod
    def locate(self, source: Source) -> Soon[str]:
        """Return the name of the target that a source is on. A constant will do for one target.

        The context calls this first for each request by name, and passes the result as `target`
        to the next call. It limits the open files of each target, and refuses a stalled one.
        """

    @abc.abstractmethod
    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        """Open an object. The mode is `READ`, or one that the transport has declared.

        `size` is the offset at which the request's writes will end, or 0 if that is not known or
        not needed. A transport may use it to reserve room, or to refuse a write that cannot fit.
        """

    @abc.abstractmethod
    def stat(self, target: str, source: Source) -> Soon[Stat]:
        """Return the status of the object or the folder that a source names."""

    # Required by a capability

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        """Return the sorted names of a folder's entries, without the folder's own path."""
        raise Capability.LIST.refusal()

    def scandir(self, target: str, source: Source) -> Soon[builtins.list[DirEntry]]:
        """Return a folder's entries, sorted by name. Leave out any that vanish meanwhile."""
        raise Capability.SCAN.refusal()

    def mkdir(self, target: str, source: Source, parents: bool, exist_ok: bool) -> Soon[None]:
        """Make a folder durably. The flags and the errors are those of `pathlib.Path.mkdir`."""
        raise Capability.FOLDERS.refusal()

    def rmdir(self, target: str, source: Source) -> Soon[None]:
        """Remove an empty folder."""
        raise Capability.FOLDERS.refusal()

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        """Give an object a new name, atomically, in place of any object that has that name.

        `new` is a source of this transport. Raise EXDEV if the object cannot be moved there.
        """
        raise Capability.RENAME.refusal()

    def remove(self, target: str, source: Source) -> Soon[None]:
        """Remove an object."""
        raise Capability.REMOVE.refusal()

    def map(self, target: str, source: Source, size: int | None) -> Soon[MappedRegion]:
        """Return an object's own memory. Given a size, make the object if it is missing.

        A `gpu_address` is for `source.gpu`: see `needs_current_gpu`. If the source has
        `fallback=false`, raise UnavailableError rather than return a route that has a reason.
        """
        raise Capability.MAP.refusal()

    # Optional

    def resolve_versions(
        self, target: str, sources: Sequence[Source]
    ) -> Soon[builtins.list[Source]]:
        """Return the sources with their `version` set, as to the commit that a branch has now.

        A load calls this once with all of its sources on this transport, so that their files belong
        together. The files that it finds in a folder or an index inherit the version.
        """
        return builtins.list(sources)

    def resolve_branch(self, target: str, source: Source) -> Soon[str]:
        """Return the URI with a commit in place of its branch, for `Context.resolve_branch`."""
        return source.full_text

    def discard_unfinished(
        self, target: str, folder: Source, is_leftover: Callable[[str], bool]
    ) -> Soon[None]:
        """Discard the replacements that dead writers have left in a folder, such as uploads.

        Take only those for whose names `is_leftover` is true, and none that this context has open.
        A training run calls this after each save.
        """
        return None

    def try_open(self, source: Source) -> File | None:
        """Open an object for reading within this call, or return None if that might block.

        An array uses this, without `locate`, to see what its name leads to. Nobody waits for such a
        file's `close`.
        """
        return None

    def try_find(self, source: Source) -> CachedFile | None:
        """Look up a file within this call, or return None if that might block or finds none.

        An array of many files uses this to check whether one has changed. Its decoding threads
        then read that file's cached chunks through the result.
        """
        return None

    def open_set(
        self, target: str, paths: PathList, mode: Mode, transfer: Transfer
    ) -> FileSet | None:
        """Return a set of files whose folders are on the target, or None to have each opened.

        With `Mode.PATCH`, a missing file is created, and takes its name only when all its bytes are
        written. `Mode.REPLACE` does the same, but leaves a file that exists unfinished.
        """
        return None

    def open_striped(self, target: str, sources: Sequence[Source], stripe_bytes: int) -> Soon[File]:
        """Open files that exist and have a `local_path` as one, for reading and writing in place.

        Its bytes are cut into *stripes* of this size, which lie in those files in turn. Linux lets
        only one thread at a time write to a file through the page cache, and this lets several.
        """
        raise Capability.PATCH.refusal()

    def observe(self, source: Source, file: File) -> Observer | None:
        """Return an object that tells an array whether its open file or its name has changed.

        The array asks it at every fetch. Without one, the array opens the source again, at most
        ten times a second, and compares `File.identity` and `File.stat`.
        """
        return None

    def known_files(self, count: int) -> KnownFiles | None:
        """Return an empty list with room for so many files, if that makes arrays quicker."""
        return None

    def follows_default_stream(self) -> bool:
        """Return whether copies on an NVIDIA GPU wait for the legacy default stream by themselves.

        If so, the context does not wait for that stream before a transfer. It asks each time.
        """
        return False

    def open_pages(self, source: Source, pages: Pages, pinned: PinnedPages | None) -> File:
        """Open host memory as a file that has no name and need not be closed.

        A save captures its tensors by writing them to such a file. Only the transport of
        `registry.HOST_MEMORY` is asked. `pinned` is given if GPUs can reach the pages.
        """
        raise Capability.MAP.refusal()

    def expose(self, source: Source, memory: Memory, writable: bool) -> None:
        """Give the application's array this name, for `Context.expose`.

        This is called on the application's thread, without the lock.
        """
        raise ValueError("an array can be exposed only under a mem:// name")

    def close(self) -> None:  # noqa: B027
        """End the transport's threads and connections, as the context closes.

        This is called once, on a thread of its own, without the lock. It may block, but must not
        wait for a target that is stalled. A slice that is stuck on such a target must still be
        reported when it ends, and the context then closes its file.
        """
