"""The device layer's C core. A status is 0, an errno, or a driver's result negated.

A device's number chooses its driver: libcuda, or from FIRST_AMD on, HIP. Whatever needs one raises
ImportError if it cannot be loaded.
"""

from collections.abc import Callable
from typing import TypeAlias, final

import numpy as np
from numpy.typing import NDArray

NOT_READY: int
FIRST_AMD: int
CAPTURING: int
"""The status for a stream that is being captured into a graph."""

@final
class RelaxedCapture:
    """Within it, this thread's allocations and waits do not invalidate the capture of a graph.

    Put it around calls of a framework. With -1 for the device, or with no driver, it does nothing.
    """

    def __new__(cls, device: int, /) -> RelaxedCapture: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *raised: object) -> None: ...

def is_capturing(device: int, streams: tuple[int, ...], /) -> bool:
    """Whether a capture forbids the use of any of these streams."""

def is_due_to_capture(status: int, /) -> bool: ...
def is_fatal(status: int, /) -> bool:
    """Whether the GPU's context has failed, so that none of its work runs any more."""

@final
class Staging:
    """One GPU's streams and pinned slots. Nothing is allocated until a worker needs it."""

    def __new__(cls, device: int, budget_bytes: int, node: int, cpus: bytes, /) -> Staging:
        """`node` is the GPU's NUMA node or -1, and `cpus` flags the cores for its workers."""
    def usage(self) -> tuple[int, int]:
        """The bytes of pinned slots, and of page cache pinned in place."""
    def close(self) -> None:
        """Free it all. Waits for the GPU's running kernels."""

@final
class Watcher:
    """Reports when the work that was queued on a stream, or before an event, is done."""

    def add(self, device: int, handle: int, is_event: bool, number: int, /) -> int:
        """0 if it is done now, NOT_READY if `drain` will report `number`, or another status.

        A negative number only asks, and is not reported.
        """
    def drain(self) -> list[tuple[int, int]]:
        """The number and status of each fence that has passed."""
    def fileno(self) -> int:
        """Readable when there is something to drain."""
    def close(self) -> None: ...

def locate(address: int, /) -> tuple[int, int]:
    """The GPU that owns an address, and the GPU whose streams may be using it; -1 for none.

    Pinned memory has only the second. Neither loads nor initialises a driver.
    """

def inspect(exporter: object, /) -> tuple[int, int, bool, bool, int, bool]:
    """A Python buffer's address, size, C-contiguity, read-only flag and `locate`'s second GPU.

    The last is true if it lies within the memory that it is a view of, and false if in doubt.
    """

def extent(exporter: object, /) -> tuple[int, int]:
    """The address of a Python buffer's lowest byte, and the address after its highest."""

def allocation_of(address: int, /) -> tuple[int, int] | None:
    """The same for the cuMemAlloc allocation that holds an address, if one does."""

def enter(device: int, /) -> int:
    """Make the device's primary context current on this thread, and return a status.

    The thread also stays in the relaxed capture mode, so it should be one of gpuio's own.
    It is for libraries that go on to call CUDA, so an AMD GPU gives ENOTSUP.
    """

def has_entered() -> bool:
    """Whether a CUDA context is current on this thread."""

def leave() -> None:
    """Make no CUDA context current on this thread."""

def settle(near: Staging | None, /) -> None:
    """Move this thread to the cores for that GPU's workers, or else back to those that it had."""

def await_default_stream() -> None:
    """Block until the current context's default stream can be used and has done its work."""

def allocate(nbytes: int, /) -> int:
    """The address of GPU memory in the current context, or 0."""

def is_lost() -> bool:
    """Whether this is a forked child of a process that had initialised CUDA, and cannot use it."""

def expect_hip() -> None:
    """From now on `locate` asks HIP too, once the process has initialised that."""

def has_hip() -> bool:
    """Whether the process has loaded HIP."""

def hip_refusal() -> str:
    """Why HIP could not be used, or nothing."""

def before_fork() -> None: ...
def after_fork() -> None: ...
def error_name(result: int, /) -> str: ...
def set_kernel(ptx: bytes, /) -> None: ...

# calls.c. These leave the caller's current device alone, and raise DriverError.

class DriverError(Exception):
    """Its argument is a status."""

def device_count(vendor: int, /) -> int:
    """Initialises the driver, but makes no context."""

def current_device(vendor: int, /) -> int:
    """Of this thread's context; else the first that the process uses; else 0."""

def bus_id(device: int, /) -> str: ...
def driver_version(vendor: int = 0, /) -> int:
    """The newest CUDA that it supports, such as 12040 for 12.4; or HIP's, as 60342134 for 6.3."""

def describe(device: int, /) -> tuple[str, int]:
    """Its name, and its memory in bytes."""

def can_reach_peer(device: int, other: int, /) -> bool: ...
def copy(device: int, address: int, host: int, nbytes: int, to_gpu: bool, /) -> None:
    """Copy on a stream of its own, and wait."""

def load_kernel(device: int, ptx: bytes, name: str, /) -> int:
    """It stays loaded."""

def run_kernel(device: int, kernel: int, blocks: int, threads: int, argument: bytes, /) -> None:
    """Launch a kernel of one argument on a stream of its own, and wait."""

def pin(device: int, address: int, nbytes: int, /) -> int:
    """For every GPU of its vendor. Gives the address at which they see it."""

def pinned_at(device: int, address: int, /) -> int:
    """That address, for memory that is pinned already."""

def unpin(device: int, address: int, /) -> None:
    """Waits for the GPU's running kernels."""

def allocate_on(device: int, nbytes: int, /) -> int: ...
def allocate_managed(device: int, nbytes: int, /) -> int:
    """Its address, or 0 if the host could not use it while that GPU does."""

def free(device: int, address: int, /) -> None: ...
def advise_access(device: int, address: int, nbytes: int, /) -> None:
    """Keep managed memory mapped for this GPU, wherever it lies."""

def prefetch(device: int, address: int, nbytes: int, to: int, /) -> None:
    """Move managed memory to a GPU, or with -1 to the host, and wait."""

def enable_peer(device: int, other: int, /) -> bool:
    """Let one GPU reach another's memory, if it can."""

def peer_can_access(device: int, address: int, nbytes: int, /) -> bool:
    """After `enable_peer`: whether that GPU's kernels may touch this memory of the other's.

    It is true on AMD's GPUs, where gpuio has no kernels and HIP's copies choose their own way.
    """

def create_stream(device: int, /) -> int:
    """One that does not synchronise with the default stream. It is never destroyed."""

def mark(device: int, stream: int, /) -> int:
    """An event for the stream's work so far, or 0 if that is done."""

def mark_all(device: int, /) -> int:
    """An event for the work of all its streams so far, or 0 if the driver is too old for that."""

def wait_for(device: int, handle: int, is_event: bool, /) -> None:
    """For an event, or a stream's work so far. A signal handler may raise from it."""

def synchronize(device: int, /) -> None:
    """Wait for the work so far on all its streams. Like `mark_all`, it invalidates any capture."""

def has_passed(device: int, event: int, /) -> bool:
    """Or never will, as the context has failed. Then the event is destroyed."""

def bind_to_node(address: int, nbytes: int, node: int, /) -> int:
    """Have untouched pages come from a NUMA node alone. Gives an errno."""

# cache.c. csrc/lines.h explains the cache, and its tables of pieces and runs.

LINE_BYTES: int
PIECE_BYTES: int
"""The most that one piece has."""
MAX_PIECES: int
"""In one table."""
WAYS: int
KEY_BITS: int
FRAME_COST: int
"""A line's bytes, with its share of the index."""
SCRATCH_BYTES: int

_Table: TypeAlias = NDArray[np.int64]

def set_apart(pieces: _Table, gap_bytes: int, out: _Table, /) -> int:
    """See csrc/pieces.h. `out` is as large as `pieces`."""

@final
class Lines:
    """A cache, in memory that the caller keeps. Its methods block, and take turns by a lock of the
    caller's. `base` is the key of an array's first line, and `tick` the time."""

    def __new__(cls, device: int, address: int, sets: int, scratch: int, ptx: bytes, /) -> Lines:
        """On the host the memory must be zeros, and no scratch is needed."""
    def fetch(self, base: int, pieces: _Table, tick: int, recent: int, /) -> bytes:
        """Copy out the pieces that are there, and flag the others."""
    def fetch_rows(
        self,
        base: int,
        ids: int,
        id_bytes: int,
        count: int,
        rows: int,
        row_bytes: int,
        out: int,
        tick: int,
        check: Callable[[], bool] | None = None,
        /,
    ) -> bool:
        """Whether every id was in range and its row was there. The ids are on the same device.

        `check` is called while the GPU's kernel runs, and must give True as well.
        """
    def deliver(self, runs: _Table, pieces: _Table, /) -> None:
        """Copy each piece out of the run that holds it. The runs are in order."""
    def admit(
        self, base: int, runs: _Table, tick: int, recent: int, were_read: bool, /
    ) -> None: ...
    def forget(self, base: int, runs: _Table, /) -> None: ...
    def sweep(self, first_key: int, count: int, /) -> None:
        """As `forget`, but at the cost of a look at every frame."""
    def lend(self, ways: int, /) -> None:
        """Keep no line in the ways that have a bit here. Each is a stretch of the memory."""
    def swap(self, address: int, count: int, width: int, /) -> None:
        """Change the byte order of some numbers."""
