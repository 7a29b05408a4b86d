"""Gives the revisions of a local file, by which an array notices changes to it."""

import contextlib
import os
from concurrent.futures import Future

from gpuio.transports import Revision
from gpuio.transports.local._mount_state import MountState

TIMESTAMP_TICK_S = 0.02
"""Linux takes timestamps from a clock that advances every 10 ms or less. This leaves a margin."""


class LocalObserver:
    """Calls `stat` on the calling thread if the file system is local.

    Any other file system may hang, so there the calls run on the mount's threads.
    """

    tick_s = TIMESTAMP_TICK_S

    def __init__(self, path: str, fd: int, mount: MountState, is_local: bool) -> None:
        self.shares_our_clock = self._is_local = is_local
        self._path, self._fd, self._mount = os.fsencode(path), fd, mount

    def of_file(self) -> Revision | Future[Revision]:
        if self._is_local:
            return _revision(self._fd)
        return self._mount.run(_revision, self._fd)

    def of_name(self) -> Revision | Future[Revision]:
        if self._is_local:
            return _revision(self._path)
        return self._mount.run(self._revision_by_opening)

    def wait_for_writes(self) -> Future[None]:
        return self._mount.run(self._take_inode_lock)

    def _revision_by_opening(self) -> Revision:
        """NFS answers `stat` from its attribute cache, and goes to the server only at an `open`."""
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
    status = os.stat(path_or_fd)
    identity = status.st_dev, status.st_ino
    return Revision(
        identity, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink
    )
