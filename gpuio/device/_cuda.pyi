"""The device layer's C core. A status is 0, an errno, or a CUresult negated.

Whatever needs the driver raises ImportError if libcuda cannot be loaded.
"""

from typing import final

NOT_READY: int

@final
class Staging:
    """One GPU's streams and pinned slots. Nothing is allocated until a worker needs it."""

    def __new__(cls, device: int, budget_bytes: int, /) -> Staging: ...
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

    Pinned memory has only the second. Neither loads nor initialises CUDA.
    """

def inspect(exporter: object, /) -> tuple[int, int, int, int, int]:
    """A Python buffer's address, size, C-contiguity, read-only flag and `locate`'s second GPU."""

def enter(device: int, /) -> int:
    """Make the device's primary context current on this thread, and return a status."""

def await_default_stream() -> None:
    """Block until the current context's legacy default stream has done its work."""

def allocate(nbytes: int, /) -> int:
    """The address of GPU memory in the current context that is never freed, or 0."""

def is_lost() -> bool:
    """Whether this is a forked child of a process that had initialised CUDA, and cannot use it."""

def before_fork() -> None: ...
def after_fork() -> None: ...
def copy(device: int, address: int, host: int, nbytes: int, to_gpu: bool, /) -> int:
    """Copy on a stream of its own, and wait. Gives a status."""

def error_name(result: int, /) -> str: ...
def set_kernel(ptx: bytes, /) -> None: ...
