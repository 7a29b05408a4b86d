"""Regions that processes share. They are files in a folder of the user's own, in /dev/shm.

Touching a page that tmpfs cannot supply raises SIGBUS. So a region gets all its pages when it is
created, and its name only after that.
"""

import contextlib
import errno
import fcntl
import functools
import os
import stat
from collections.abc import Iterator

from gpuio._base.linux import O_TMPFILE
from gpuio._runtime.finalizers import on_drop
from gpuio.device import _gpu
from gpuio.transports import Stat
from gpuio.transports.memory import _lineage
from gpuio.transports.memory._capacity import check_memory, format_mib
from gpuio.transports.memory._lineage import Lineage
from gpuio.transports.memory._region import Region

SHM_ROOT = "/dev/shm"
LARGE_REGION_BYTES = 16 << 20
_NAME_BEFORE_RENAME = "new"
"""Only a rename can replace a file, so a new file briefly has this name in the lineage folder."""


def folder() -> str:
    return _folder_of(SHM_ROOT, os.geteuid())


def path_of(name: str) -> bytes:
    return _encoded_path(SHM_ROOT, os.geteuid(), name)


@functools.lru_cache(256)  # Every request by name checks its region's path.
def _encoded_path(root: str, user: int, name: str) -> bytes:
    return os.fsencode(f"{_folder_of(root, user)}/{name}")


def _folder_of(root: str, user: int) -> str:
    return f"{root}/gpuio-{user}"


def names() -> list[str]:
    with _open_folder() as folder_fd:
        return os.listdir(folder_fd)


def stat_of(name: str) -> Stat:
    with _open_folder() as folder_fd:
        status = os.stat(name, dir_fd=folder_fd, follow_symlinks=False)
    return Stat(status.st_size, status.st_mtime_ns, False)


def attach(name: str) -> Region:
    """Map a region that exists."""
    with _open_folder() as folder_fd:
        fd = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder_fd)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.ESPIPE, "Not a region")
        # A file that another program has created may have holes.
        if (missing_bytes := status.st_size - status.st_blocks * 512) > 0:
            _check_space(fd, missing_bytes, None)
            _allocate_pages(fd, status.st_size)
        return Region.from_file(fd, status.st_size)
    finally:
        os.close(fd)


class ShmFile:
    """A new region that has all its pages, and no name yet.

    Without a name it vanishes once it is closed and unmapped, even if the process is killed.
    """

    def __init__(self, nbytes: int, node: int | None) -> None:
        self._node = node
        self._cleanup = contextlib.ExitStack()
        on_drop(self, self._cleanup.close)
        with _open_folder() as folder_fd, contextlib.ExitStack() as stack:
            if node is not None or nbytes >= LARGE_REGION_BYTES:
                # These are created one at a time, or two could each find space that only one gets.
                stack.enter_context(_flock(folder_fd))
            self._fd = fd = os.open(".", os.O_RDWR | O_TMPFILE, 0o600, dir_fd=folder_fd)
            self._cleanup.callback(os.close, fd)
            try:
                os.fchmod(fd, 0o600)  # The umask may have taken some of these bits away.
                _check_space(fd, nbytes, node)
                os.ftruncate(fd, nbytes)
                self.region = region = Region.from_file(fd, nbytes)
                if node is not None and (code := _gpu.bind_to_node(region.address, nbytes, node)):
                    why = os.strerror(code)
                    region.reason = f"it cannot be bound to node {node} (mbind: {why})"
                _allocate_pages(fd, nbytes)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        """Close the descriptor, unless that has been done. The region stays mapped."""
        self._cleanup.close()

    def take_free_name(self, name: str) -> None:
        """Take the name, or raise FileExistsError if another file has it."""
        with _open_folder() as folder_fd, contextlib.ExitStack() as stack:
            if self._node is not None:
                lineage_fd = stack.enter_context(_lock_lineage_folder())
                stack.enter_context(self._record_lineage(lineage_fd, self.region.inode))
            self._link_as(name, folder_fd)

    def replace(self, name: str, inherits: bool) -> bool:
        """Take the name, atomically, from any file that has it.

        With `inherits`, this file gets the old file's owner. Return whether that has happened.
        """
        with _open_folder() as folder_fd, _lock_lineage_folder() as lineage_fd:
            old_inode, origin = _inode_or_zero(name, folder_fd), self.region.inode
            if old_inode and inherits:
                origin = _lineage.read(lineage_fd, old_inode).origin
            with contextlib.suppress(FileNotFoundError):  # A killed process may have left it.
                os.unlink(_NAME_BEFORE_RENAME, dir_fd=lineage_fd)
            with self._record_lineage(lineage_fd, origin):
                self._link_as(_NAME_BEFORE_RENAME, lineage_fd)
                try:
                    os.rename(
                        _NAME_BEFORE_RENAME, name, src_dir_fd=lineage_fd, dst_dir_fd=folder_fd
                    )
                except OSError:
                    os.unlink(_NAME_BEFORE_RENAME, dir_fd=lineage_fd)
                    raise
            _lineage.remove(lineage_fd, old_inode)
        return origin != self.region.inode

    @contextlib.contextmanager
    def _record_lineage(self, lineage_fd: int, origin: int) -> Iterator[None]:
        """Write the record before the block names the file, so that no named file ever lacks it."""
        _lineage.write(lineage_fd, self.region.inode, Lineage(origin, self._node))
        try:
            yield
        except OSError:
            _lineage.remove(lineage_fd, self.region.inode)
            raise

    def _link_as(self, name: str, folder_fd: int) -> None:
        os.link(f"/proc/self/fd/{self._fd}", name, dst_dir_fd=folder_fd, follow_symlinks=True)


def node_of(region: Region) -> int | None:
    """Return the NUMA node that was named when the region was created, if one was."""
    with _lock_lineage_folder_if_any() as lineage_fd:
        return _lineage.read(lineage_fd, region.inode).node


def remove(name: str, origin: int | None = None) -> None:
    """Remove a name. Given an `origin`, do so only if the file's lineage starts with that inode."""
    with _open_folder() as folder_fd, _lock_lineage_folder_if_any() as lineage_fd:
        inode = os.stat(name, dir_fd=folder_fd, follow_symlinks=False).st_ino
        if origin is None or origin == _lineage.read(lineage_fd, inode).origin:
            os.unlink(name, dir_fd=folder_fd)
            _lineage.remove(lineage_fd, inode)


def _inode_or_zero(name: str, folder_fd: int) -> int:
    try:
        return os.stat(name, dir_fd=folder_fd, follow_symlinks=False).st_ino
    except FileNotFoundError:
        return 0


@contextlib.contextmanager
def _open_folder(suffix: str = "", create: bool = True) -> Iterator[int]:
    """Open the user's folder. Anyone may create a name in /dev/shm, so check that it is ours."""
    path = folder() + suffix
    if create:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.chmod(path, 0o700)  # The umask may have taken some of these bits away.
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise OSError(errno.EACCES, f"{path} is another user's, or open to others")
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _lock_lineage_folder(create: bool = True) -> Iterator[int]:
    """Open and lock the lineage folder. The lock lets a name and its record change together."""
    with _open_folder(".lineage", create) as lineage_fd, _flock(lineage_fd):
        yield lineage_fd


@contextlib.contextmanager
def _lock_lineage_folder_if_any() -> Iterator[int | None]:
    """Yield None if the folder is missing or is not ours, since it then holds no record of ours."""
    with contextlib.ExitStack() as stack:
        lineage_fd = None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            lineage_fd = stack.enter_context(_lock_lineage_folder(create=False))
        yield lineage_fd


@contextlib.contextmanager
def _flock(fd: int) -> Iterator[None]:
    fcntl.flock(fd, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A close would not unlock, if a forked child has a copy.


def _check_space(fd: int, nbytes: int, node: int | None) -> None:
    """Raise unless both the tmpfs and the memory behind it have room for this many more bytes."""
    tmpfs = os.fstatvfs(fd)
    if tmpfs.f_blocks and nbytes > tmpfs.f_bavail * tmpfs.f_frsize:
        raise _no_space_error(fd, nbytes)
    check_memory(nbytes, node)


def _allocate_pages(fd: int, nbytes: int) -> None:
    try:
        if nbytes:
            os.posix_fallocate(fd, 0, nbytes)
    except OSError as error:
        raise _no_space_error(fd, nbytes) if error.errno == errno.ENOSPC else error from None


def _no_space_error(fd: int, nbytes: int) -> OSError:
    tmpfs = os.fstatvfs(fd)
    free, limit = (format_mib(count * tmpfs.f_frsize) for count in (tmpfs.f_bavail, tmpfs.f_blocks))
    return OSError(
        errno.ENOSPC,
        f"It needs {format_mib(nbytes)}, but {SHM_ROOT} is limited to {limit} and has {free} free "
        "(in Docker, raise --shm-size)",
    )
