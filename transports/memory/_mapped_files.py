"""Finds out whether an exposed array maps a file, as an `np.memmap` or a loaded tensor may.

Another process can truncate such a file, and touching the lost pages then raises SIGBUS. A server
must survive that, so the kernel makes the copies of such an array, and reports an error instead.
"""

import errno

from gpuio._runtime.gil import paced
from gpuio.transports.engine import _engine

MAPS = "/proc/self/maps"


def maps_a_file(address: int, nbytes: int) -> bool:
    """Return whether any of this memory maps a file, or may do so. This blocks."""
    try:
        with open(MAPS, "rb") as maps:
            for line in paced(maps):
                extent, _, _, _, inode, *path = line.split(maxsplit=5)
                start, end = (int(each, 16) for each in extent.split(b"-"))
                if start >= address + nbytes:
                    break
                if end > address and inode != b"0" and not _is_device(b"".join(path)):
                    return True
    except OSError:
        return True
    return False


def copy(to: int, origin: int, nbytes: int) -> None:
    """Copy host memory, of which either side may map a file. This blocks."""
    try:
        _engine.copy_by_kernel(to, origin, nbytes)
    except OSError as error:
        raise explain(error) from None


def explain(error: OSError) -> OSError:
    """Return the error to raise for a copy that the kernel could not make."""
    if error.errno != errno.EFAULT:
        return error
    return OSError(
        errno.ESTALE,
        "The exposed array or the buffer maps a file that has been truncated, or is unreadable",
    )


def _is_device(path: bytes) -> bool:
    """Nobody can truncate a device. Anonymous shared memory is listed as /dev/zero."""
    return path.startswith(b"/dev/") and not path.startswith((b"/dev/shm/", b"/dev/hugepages/"))
