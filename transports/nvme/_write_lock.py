"""Exclusive write access to a drive.

The lock belongs to the process, and all its writers share it, because the native engine keeps them
off each other's sectors. It could not do that for another process's writers. So a write is refused
while another process has the lock, or while a file system, swap, RAID or LVM uses the drive.
"""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from gpuio._runtime.fork import after_fork
from gpuio.transports.posix import MountTable, device_number

BLKROGET = 0x125E  # This ioctl says whether a block device is read-only.
LOCK_ATTEMPTS = 10
LOCK_RETRY_S = 0.01


class _WriteLock:
    """One drive's lock. It is held for as long as `fd` is open."""

    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.writers = 0
        self.fd = -1
        self.was_refused = False


_write_locks: dict[Hashable, _WriteLock] = {}


@contextlib.contextmanager
def hold_write_lock(key: Hashable, acquire: Callable[[], int]) -> Iterator[int]:
    """Hold the process's lock on the drive that `key` stands for, and yield its descriptor.

    The first writer calls `acquire`. That must return a descriptor that shuts other processes out
    for as long as it is open, or raise EBUSY.
    """
    lock = _write_locks.setdefault(key, _WriteLock())
    with lock.mutex:
        if not lock.writers:
            # After a refusal, later writers do not retry. A queue of them, each retrying in turn,
            # would hold up the drive's other requests.
            may_retry, lock.was_refused = not lock.was_refused, True
            lock.fd = _acquire_with_retries(acquire) if may_retry else acquire()
            lock.was_refused = False
        lock.writers += 1
    try:
        yield lock.fd
    finally:
        with lock.mutex:
            lock.writers -= 1
            if not lock.writers and lock.fd >= 0:
                fd, lock.fd = lock.fd, -1
                os.close(fd)


@contextlib.contextmanager
def lock_block_device(path: str, key: Hashable = None) -> Iterator[None]:
    """Hold the write lock of a block device, which also covers its partitions.

    A writer that gives the drive another identity than its device number must pass a `key`. The
    engine cannot keep it apart from the other writers, so it must not share their lock.
    """
    number = os.stat(path).st_rdev

    def acquire() -> int:
        try:
            return os.open(path, os.O_RDONLY | os.O_EXCL)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        raise OSError(errno.EBUSY, f"It is not written while it is in use: {_why_busy(number)}")

    with hold_write_lock(key or number, acquire) as fd:
        if any(fcntl.ioctl(fd, BLKROGET, bytes(4))):
            raise OSError(errno.EROFS, "The device is read-only")
        yield


def _acquire_with_retries(acquire: Callable[[], int]) -> int:
    """Retry briefly, since a new child process holds our previous descriptor until its exec."""
    for _ in range(LOCK_ATTEMPTS - 1):
        try:
            return acquire()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        time.sleep(LOCK_RETRY_S)
    return acquire()


def _why_busy(number: int) -> str:
    """Say who is using the block device that has this number, as far as that can be found out."""
    folder = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if mounts := MountTable().on_device(folder.name):
        return f"{mounts[0].source} is mounted on {mounts[0].point}"
    for holder in (*folder.glob("holders/*"), *folder.glob(f"{folder.name}*/holders/*")):
        return f"{holder.name} is built on it"
    # This process may be writing to the disk of which this is a partition, or to a partition of it.
    for related in (*folder.parent.glob("dev"), *folder.glob("*/dev")):
        lock = _write_locks.get(device_number(related.parent))
        if lock and lock.writers:
            return f"this process has /dev/{related.parent.name} open for writing"
    return "it is swap, another program has it, or it is mounted elsewhere"


def _reset_after_fork() -> None:
    """Close the child's copies of the descriptors, which would keep the parent's locks held."""
    for lock in _write_locks.values():
        if lock.fd >= 0:
            os.close(lock.fd)
        lock.fd, lock.mutex = -1, threading.Lock()
    _write_locks.clear()


after_fork(_reset_after_fork)
