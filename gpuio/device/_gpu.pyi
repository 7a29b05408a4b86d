"""The device layer's C extension, which calls the CUDA or the HIP driver.

A *status* is 0, an errno, or a driver's result negated. A device's number selects its driver:
libcuda, or from FIRST_AMD on, HIP. A call that needs a driver raises ImportError if that cannot be
loaded.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

NOT_READY: int
"""`FenceWatcher.add` returns this if the work is not done yet."""
FIRST_AMD: int
CAPTURING: int
"""The status for a stream that is being captured into a graph."""

@final
class RelaxedCapture:
    """A block in which this thread's allocations and waits do not invalidate a graph capture.

    Put it around calls of a framework. It does nothing for the device -1, or if no driver is
    loaded.
    """

    def __new__(cls, device: int, /) -> RelaxedCapture: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *raised: object) -> None: ...

def is_capturing(device: int, streams: tuple[int, ...], /) -> bool:
    """Return whether a capture forbids the use of any of these streams."""

def is_stream_idle(device: int, stream: int, /) -> bool:
    """Return whether a stream has no work left, and is not being captured."""

def is_due_to_capture(status: int, /) -> bool:
    """Return whether a status is one of the errors of graph capture."""

def is_fatal(status: int, /) -> bool:
    """Return whether a status means that the context has failed, so that no work runs any more."""

@final
class Staging:
    """One GPU's streams and pinned slots. Nothing is allocated until a worker needs it."""

    def __new__(cls, device: int, budget_bytes: int, node: int, cpus: bytes, /) -> Staging:
        """`node` is the GPU's NUMA node, or -1. `cpus` has a flag for each core of its workers."""
    def usage(self) -> tuple[int, int]:
        """Return the bytes of pinned slots, and of the page cache that is pinned in place."""
    def close(self) -> None:
        """Free everything, unless a slot is in use. This waits for the GPU's running kernels."""

@final
class FenceWatcher:
    """Reports when the work that was queued on a stream, or before an event, is done."""

    def add(self, device: int, handle: int, is_event: bool, number: int, /) -> int:
        """Watch a stream or an event, and return 0, NOT_READY or an error's status.

        0 means that the work is done, and NOT_READY that `drain` will report `number`.
        """
    def are_done(self, sync_points: Sequence[tuple[int, int, bool]], /) -> bool:
        """Return whether the work of all is known to be done. This watches nothing."""
    def drain(self) -> list[tuple[int, int]]:
        """Return the number and the status of each fence that has passed."""
    def fileno(self) -> int:
        """Return a descriptor that is readable when there is something to drain."""
    def close(self) -> None: ...

def locate(address: int, /) -> tuple[int, int]:
    """Return an address's `device` and `stream_device`, which `Memory` explains.

    This neither loads nor initialises a driver.
    """

def inspect(exporter: object, /) -> tuple[int, bool]:
    """Return a Python buffer's address, and whether it is in bounds.

    That is true if it lies within the memory that it is a view of, and false if that is in doubt.
    """

def extent(exporter: object, /) -> tuple[int, int]:
    """Return the address of a Python buffer's lowest byte, and the address after its highest."""

def allocation_of(address: int, /) -> tuple[int, int] | None:
    """Return the extent of the cuMemAlloc allocation that holds an address, if one does."""

def permute_on_host(task: bytes, /) -> None:
    """Carry out a `PermuteTask` of csrc/permutation.h, all of whose memory is the host's."""

CRC32_TABLE_BYTES: int

def crc32_on_host(pieces: bytes, /) -> bytes:
    """Return a 32-bit term for each `Crc32Piece` of csrc/crc32.h. This releases the GIL."""

def crc32_on_gpu(device: int, handles: tuple[int, int, int, int], pieces: bytes, /) -> bytes:
    """Do as `crc32_on_host` does for a GPU's memory, and wait for the kernels.

    `handles` has the kernel, its stream, and the address of `CRC32_TABLE_BYTES` of pinned memory,
    for the host and for the GPU. Nothing else may use that memory during the call.
    """

def enter(device: int, /) -> int:
    """Make the device's primary context current on this thread, and return a status.

    The thread also stays in the relaxed capture mode, so it should be one of gpuio's own. This is
    for libraries that go on to call CUDA, so for an AMD GPU it returns ENOTSUP.
    """

def has_context() -> bool:
    """Return whether a CUDA context is current on this thread."""

def clear_context() -> None:
    """Leave this thread with no current CUDA context."""

def bind_thread(staging: Staging | None, /) -> None:
    """Bind this thread to the cores for that GPU's workers. None restores its affinity."""

def await_default_stream() -> None:
    """Block until the current context's default stream can be used and has done its work."""

def allocate(nbytes: int, /) -> int:
    """Allocate GPU memory in the current context. Return its address, or 0 on failure."""

def lost_to_fork() -> bool:
    """Return whether CUDA is unusable, because a parent process initialised it before a fork."""

def expect_hip() -> None:
    """From now on, have `locate` ask HIP too, once the process has initialised HIP."""

def has_hip() -> bool:
    """Return whether the process has loaded HIP."""

def hip_error() -> str:
    """Return why HIP could not be used, or an empty string."""

def before_fork() -> None: ...
def after_fork() -> None: ...
def error_name(result: int, /) -> str:
    """Return the driver's name for a result, which is a status negated."""

def set_copy_kernel(ptx: bytes, /) -> None:
    """Provide the copy kernel's PTX. Each GPU loads it when it first needs it."""

# csrc/array_readers.c, csrc/py_buffers.c and csrc/py_streams.c. `_buffers` explains the results.

_Memory: TypeAlias = tuple[int, int, int, int, int | None, object]
_Axes: TypeAlias = tuple[int, ...]
_Incrementer: TypeAlias = Callable[[Sequence[Any]], None]

def set_describer(
    describe: Callable[[Any, bool], tuple[_Memory, _Axes, _Axes | None, int, _Incrementer | None]],
    /,
) -> None:
    """Provide the function that reads any array which C does not."""

def set_state_finder(find_state: Callable[[int, int], object], /) -> None:
    """Provide the function that says where PyTorch keeps the state of a tensor."""

def add_cupy_class(kind: type, /) -> None:
    """From now on, read the arrays of this class in C."""

def add_tensor_class(kind: type, increment_versions: _Incrementer, dlpack_api: object, /) -> None:
    """From now on, read the tensors of this class in C, with DLPack's functions if it has them."""

def memory_of(array: Any, writable: bool, /) -> _Memory:
    """Return the memory of a C-contiguous array."""

def strided_memory_of(array: Any, writable: bool, /) -> tuple[_Memory, _Axes, _Axes | None]:
    """Return the memory, the shape and the strides of any array.

    The memory has the address of the first element, and the total size of all the elements. The
    strides are None if the array is C-contiguous.
    """

def memories_of(arrays: tuple[Any, ...], writable: bool, /) -> tuple[bytearray, list[object]]: ...
def array_table(
    arrays: list[Any],
    start: int,
    stop: int,
    classes: set[type],
    number_of_kind: Callable[[Any, int], int],
    keep: list[object],
    /,
) -> bytes: ...
def set_framework_finder(imported_for: Callable[[str, int], Any], /) -> None:
    """Provide the function that finds a framework for a GPU, once an AMD GPU is expected."""

def current_sync_points(device: int, declared: int | None, /) -> list[tuple[int, int, bool]]:
    """Return this thread's current streams on a GPU, and the stream that a buffer has `declared`.

    Memory passes freely between CuPy and PyTorch, so both are asked, whichever made the buffer.
    """

# csrc/py_dlpack.c

def make_capsule(owner: object, description: bytes, address: int, /) -> object:
    """Return a DLPack capsule of a C-contiguous array, which keeps `owner` alive.

    `description` is of int64: DLPack's device type, device id, type code and bits, then the shape.
    """

# csrc/py_driver.c. These leave the caller's current device unchanged, and raise DriverError.

class DriverError(Exception):
    """A call of the driver has failed. The one argument is a status."""

def device_count(vendor: int, /) -> int:
    """Return how many GPUs a vendor has. This initialises the driver, but creates no context."""

def current_device(vendor: int, /) -> int:
    """Return this thread's GPU, or else the first on which the process has a context, or else 0."""

def pci_bus_id(device: int, /) -> str:
    """Return the GPU's PCI address."""

def driver_version(vendor: int = 0, /) -> int:
    """Return the newest CUDA that the driver supports, such as 12040 for 12.4.

    For AMD, return HIP's version, such as 60342134 for 6.3.
    """

def describe_gpu(device: int, /) -> tuple[str, int]:
    """Return the GPU's name, and the size of its memory in bytes."""

def can_reach_peer(device: int, other: int, /) -> bool:
    """Return whether the hardware lets one GPU access the other's memory."""

def copy(device: int, address: int, host: int, nbytes: int, to_gpu: bool, /) -> None:
    """Copy between the GPU and the host on a new stream, and wait for the copy."""

def copy_pieces(device: int, table: bytes, host: int, to_gpu: bool, /) -> None:
    """Do as `copy` does, for pieces that lie end to end on the host.

    `table` holds int64: each piece's address on the GPU, and then each one's end on the host.
    """

def load_kernel(device: int, ptx: bytes, name: str, /) -> int:
    """Load a kernel, and return its handle. It is never unloaded."""

def run_kernel(device: int, kernel: int, blocks: int, threads: int, argument: bytes, /) -> None:
    """Launch a kernel of one argument on a new stream, and wait for it."""

def queue_kernel(
    device: int,
    stream: int,
    upload: tuple[int, int, int],
    kernel: int,
    blocks: int,
    threads: int,
    argument: bytes,
    /,
) -> None:
    """Queue a copy and then a kernel of one argument, and wait for neither.

    `upload` is the address on the GPU, the address in pinned memory, and a size that may be 0.
    """

def pin(device: int, address: int, nbytes: int, /) -> int:
    """Pin host memory for all GPUs of this vendor. Return the address at which they see it."""

def pinned_at(device: int, address: int, /) -> int:
    """Return the address at which the GPUs see host memory that is already pinned."""

def unpin(device: int, address: int, /) -> None:
    """Unpin host memory. This waits for the GPU's running kernels."""

def allocate_on(device: int, nbytes: int, /) -> int:
    """Allocate memory on a GPU, and return its address."""

def allocate_managed(device: int, nbytes: int, /) -> int:
    """Allocate managed memory. Return 0 if the host could not use it while that GPU does."""

def free(device: int, address: int, /) -> None: ...
def advise_access(device: int, address: int, nbytes: int, /) -> None:
    """Keep managed memory mapped for this GPU, wherever its pages are."""

def prefetch(device: int, address: int, nbytes: int, to: int, /) -> None:
    """Move managed memory to a GPU, or with -1 to the host, and wait."""

def enable_peer(device: int, other: int, /) -> bool:
    """Let one GPU access another's memory. Return whether it now can."""

def peer_can_access(device: int, address: int, nbytes: int, /) -> bool:
    """Return whether, after `enable_peer`, this GPU's kernels may touch a range of the other's.

    It is always true on AMD's GPUs, where gpuio has no kernels and HIP's copies find their own
    path.
    """

def create_stream(device: int, is_urgent: bool = False, /) -> int:
    """Return a new stream that does not synchronise with the default one. It is never destroyed."""

def record_event(device: int, stream: int, /) -> int:
    """Return a new event behind the stream's work so far, or 0 if that work is done."""

def record_context_event(device: int, /) -> int:
    """Return a new event behind the work of all streams, or 0 if the driver is too old."""

def wait_for(device: int, handle: int, is_event: bool, /) -> None:
    """Wait for an event, or for a stream's work so far. A signal handler may raise from it."""

def synchronize(device: int, /) -> None:
    """Wait for the work so far on all streams. This invalidates any graph capture."""

def poll_event(device: int, event: int, /) -> bool:
    """Return whether an event has passed or its context has failed. If so, destroy the event."""

def bind_to_node(address: int, nbytes: int, node: int, /) -> int:
    """Make a range's untouched pages come only from one NUMA node. Return an errno."""

# csrc/py_line_cache.c. csrc/line_cache.h explains the cache, and its tables of pieces and runs.

LINE_BYTES: int
MAX_PIECE_BYTES: int
"""One piece has at most this many bytes."""
MAX_TABLE_PIECES: int
"""One table has at most this many pieces or runs."""
WAYS: int
KEY_BITS: int
FRAME_COST: int
"""The memory that one frame takes: a line's bytes, and its share of the index."""
SCRATCH_BYTES: int
"""A cache on a GPU needs this much memory there for its tables."""

_Table: TypeAlias = NDArray[np.int64]

def split_isolated(pieces: _Table, gap_bytes: int, out: _Table, /) -> int:
    """Separate the pieces that have no neighbour, as csrc/isolated_pieces.h explains.

    `out` must be as large as `pieces`.
    """

@final
class LineCache:
    """A cache of lines, in memory that the caller owns.

    Its methods block, and the caller must not call two at once. `base` is the key of an array's
    first line, and `tick` is the time. A use within `recent` ticks of a line's last use does not
    make it hot.
    """

    def __new__(
        cls, device: int, address: int, sets: int, scratch: int, ptx: bytes, /
    ) -> LineCache:
        """On the host, the memory must be zeroed, and `scratch` and `ptx` are not used."""
    def fetch(self, base: int, pieces: _Table, tick: int, recent: int, /) -> bytes:
        """Copy out the pieces that are cached. Return a flag for each piece that is missing."""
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
        """Copy rows to `out`. Return whether every id was in range and its row was cached.

        The ids are on the cache's device. `check` is called while the GPU's kernel runs, and must
        return True as well.
        """
    def deliver(self, runs: _Table, pieces: _Table, /) -> None:
        """Copy each piece out of the run that holds it. The runs must be in ascending order."""
    def admit(self, base: int, runs: _Table, tick: int, recent: int, were_read: bool, /) -> None:
        """Copy the lines of the runs into the cache. `were_read` is false for read-ahead."""
    def forget(self, base: int, runs: _Table, /) -> None:
        """Drop the lines of the runs from the cache."""
    def sweep(self, first_key: int, count: int, /) -> None:
        """Drop a range of keys. Unlike `forget`, this visits each frame, whatever the range."""
    def lend(self, ways: int, /) -> None:
        """Keep no lines in the ways that have a bit in `ways`. Each way is a contiguous range."""
    def swap(self, address: int, count: int, width: int, /) -> None:
        """Reverse the byte order of `count` numbers of `width` bytes."""
