"""Gives the revisions of a local file, by which an array notices changes to it."""

import contextlib
import os
from concurrent.futures import Future

from gpuio.transports._observer import Revision
from gpuio.transports.local._mount_state import MountState

TICK_S = 0.02
"""Linux takes timestamps from a clock that advances every 10 ms or less. This leaves a margin."""


class LocalObserver:
    """A file system that answers without a daemon or a server is asked on the calling thread.

    Any other may hang, so it is asked on its mount's threads.
    """

    tick_s = TICK_S

    def __init__(self, path: str, fd: int, disk: MountState, is_local: bool) -> None:
        self.shares_our_clock = self._is_local = is_local
        self._path, self._fd, self._disk = os.fsencode(path), fd, disk

    def of_file(self) -> Revision | Future[Revision]:
        if self._is_local:
            return _revision(self._fd)
        return self._disk.run(_revision, self._fd)

    def of_name(self) -> Revision | Future[Revision]:
        if self._is_local:
            return _revision(self._path)
        return self._disk.run(self._revision_on_opening)

    def wait_for_writes(self) -> Future[None]:
        return self._disk.run(self._take_inode_lock)

    def _revision_on_opening(self) -> Revision:
        """NFS answers `stat` from its attribute cache, and asks the server only at an `open`."""
        fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return _revision(fd)
        finally:
            os.close(fd)

    def _take_inode_lock(self) -> None:
        """A buffered write holds the inode's lock from setting the timestamps to its last byte.

        On ext4, btrfs and tmpfs a read does not wait for that lock, but a search for data does.
        The search starts beyond the end, so it fails as soon as it has the lock.
        """
        with contextlib.suppress(OSError):
            os.lseek(self._fd, 1 << 62, os.SEEK_DATA)


def _revision(path_or_fd: bytes | int) -> Revision:
    found = os.stat(path_or_fd)
    identity = found.st_dev, found.st_ino
    return Revision(identity, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_nlink)
