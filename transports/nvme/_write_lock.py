"""The right to write to a drive. It is the process's, whose writers keep off each other's sectors.
Another process's could not, so that is refused, as is a file system, swap, RAID or LVM."""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from gpuio._runtime.fork import after_fork
from gpuio.transports.posix.devices import device_number
from gpuio.transports.posix.mounts import Mounts

BLKROGET = 0x125E
TRIES, PAUSE_S = 10, 0.01


class _Claim:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.fd = -1
        self.was_refused = False


_claims: dict[Hashable, _Claim] = {}


@contextlib.contextmanager
def shared_claim(key: Hashable, take: Callable[[], int]) -> Iterator[int]:
    """`take` gives a descriptor that shuts others out while it is open, or raises EBUSY."""
    claim = _claims.setdefault(key, _Claim())
    with claim.lock:
        if not claim.users:
            # No retries after a refusal, or a queue of them would hold up the drive's requests.
            is_patient, claim.was_refused = not claim.was_refused, True
            claim.fd = _patiently(take) if is_patient else take()
            claim.was_refused = False
        claim.users += 1
    try:
        yield claim.fd
    finally:
        with claim.lock:
            claim.users -= 1
            if not claim.users and claim.fd >= 0:
                fd, claim.fd = claim.fd, -1
                os.close(fd)


@contextlib.contextmanager
def claim_block_device(path: str, key: Hashable = None) -> Iterator[None]:
    """Writers that know it by another identity must give a `key`, and so share no claim."""
    number = os.stat(path).st_rdev

    def take() -> int:
        try:
            return os.open(path, os.O_RDONLY | os.O_EXCL)  # which covers its partitions
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        raise OSError(errno.EBUSY, f"It is not written while it is in use: {_use_of(number)}")

    with shared_claim(key or number, take) as fd:
        if any(fcntl.ioctl(fd, BLKROGET, bytes(4))):
            raise OSError(errno.EROFS, "The device is read-only")
        yield


def _patiently(take: Callable[[], int]) -> int:
    """A child that is being started holds our last claim until it runs its program."""
    for _ in range(TRIES - 1):
        try:
            return take()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        time.sleep(PAUSE_S)
    return take()


def _use_of(number: int) -> str:
    folder = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if mounts := Mounts().on_device(folder.name):
        return f"{mounts[0].source} is mounted on {mounts[0].point}"
    for holder in (*folder.glob("holders/*"), *folder.glob(f"{folder.name}*/holders/*")):
        return f"{holder.name} is built on it"
    for other in (*folder.parent.glob("dev"), *folder.glob("*/dev")):  # its disk, or its partitions
        claim = _claims.get(device_number(other.parent))
        if claim and claim.users:
            return f"this process has /dev/{other.parent.name} open for writing"
    return "it is swap, another program has it, or it is mounted elsewhere"


def _in_child() -> None:
    for claim in _claims.values():
        if claim.fd >= 0:
            os.close(claim.fd)
        claim.fd, claim.lock = -1, threading.Lock()
    _claims.clear()


after_fork(_in_child)
