"""A file that takes its name only when it is whole. Everything here may block.

A file system may write a rename to disk before the renamed file's bytes, and a crash then leaves
an empty file in place of the old one. So a file is synced before it takes the name of another.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from gpuio._base.linux import O_PATH, O_TMPFILE
from gpuio.device import status_error
from gpuio.transports.engine import _engine
from gpuio.transports.local import _metadata
from gpuio.transports.local._mount_lookup import MAX_LINKS
from gpuio.transports.local._resolve_beneath import Way
from gpuio.transports.local._temporaries import Temporaries, unlock

_NO_NAMELESS_FILES = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL, errno.ENOSYS)


class Replacement:
    """It has no name at all where the file system allows, so that not even a crash leaves it."""

    def __init__(
        self, path: str, direct: bool, temporaries: Temporaries, way: Way | None = None
    ) -> None:
        """With a way, which it closes in the end, it goes there and follows no link."""
        self._way = way
        self._temporaries = temporaries
        self.path = way.name if way else _follow_links(path)
        self._old_at_open = old = self._old()
        if old and not os.access(self.path, os.W_OK, effective_ids=True):
            raise status_error(errno.EACCES)
        self._folder = folder = os.path.dirname(self.path)
        found = os.stat(folder)
        # The case is ignored because some file systems ignore it. Two names that share an identity
        # by accident are only saved one after the other.
        self.name_parts = found.st_dev, found.st_ino, os.path.basename(self.path).casefold()
        temporaries.remove_leftovers(folder, found)  # first, since they may be what fills the disk

        self._temporary: str | None = None
        """The path that the file has for now, if it has one."""
        mode = _metadata.PRIVATE if old else 0o666
        try:
            self.raw = _engine.open(os.fsencode(folder), O_TMPFILE | os.O_RDWR, mode, direct)
        except OSError as error:
            if error.errno not in _NO_NAMELESS_FILES:
                raise
            self.raw, self._temporary = temporaries.create(folder, mode, direct)

    def commit(self, durable: bool) -> None:
        """With `durable`, the caller has synced the bytes."""
        os.close(os.dup(self.raw.fd))  # a network file system reports a failed write only now
        if self._old_at_open or not self._take_free_name(durable):
            self._replace()
        if durable:
            sync_folder_of(self.path)

    def close(self) -> None:
        with self._way or contextlib.nullcontext(), contextlib.suppress(FileNotFoundError):
            if self._temporary:
                os.unlink(self._temporary)

    def _take_free_name(self, durable: bool) -> bool:
        """False if another file has taken the name since this one was opened."""
        if self._temporary:
            if os.path.lexists(self.path):
                return False
            self._rename()
            return True
        try:
            self._link(self.path)  # which, unlike a rename, never replaces a file
        except FileExistsError:
            return False
        if durable:
            os.fsync(self.raw.fd)  # for its count of links
        return True

    def _replace(self) -> None:
        fd = self.raw.fd
        if old := self._old() or self._old_at_open:
            if not self._old_at_open:
                with contextlib.suppress(PermissionError):  # some file systems have no modes
                    os.fchmod(fd, _metadata.PRIVATE)
            _metadata.copy(old, fd)
        _sync_if_supported(fd)
        if not self._temporary:
            temporary = self._temporaries.path_for(self.raw, self._folder)
            self._link(temporary)
            self._temporary = temporary
            _sync_if_supported(fd)  # for its count of links
        self._rename()

    def _link(self, path: str) -> None:
        with _opened_folder("/proc/self/fd") as descriptors:
            os.link(str(self.raw.fd), path, src_dir_fd=descriptors, follow_symlinks=True)

    def _rename(self) -> None:
        assert self._temporary
        os.rename(self._temporary, self.path)
        self._temporary = None
        unlock(self.raw)

    def _old(self) -> _metadata.Metadata | None:
        return _metadata.read(self.path, follow_symlinks=not self._way)


def rename(path: str, new_path: str) -> None:
    """As `os.rename`, but a crash leaves the file that had the new name, or all of this one."""
    if os.path.lexists(new_path):
        _sync_by_name(path)
    os.rename(path, new_path)


def _sync_by_name(path: str) -> None:
    """Only a regular file is opened, and no last link is followed."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, found := os.open(path, O_PATH | os.O_NOFOLLOW))
        if not stat.S_ISREG(os.fstat(found).st_mode):
            return
        # A rename needs no permission on the file itself, so it goes ahead if neither is granted.
        for access in (os.O_RDONLY, os.O_WRONLY):
            try:
                fd = os.open(f"/proc/self/fd/{found}", access)
            except PermissionError:
                continue
            stack.callback(os.close, fd)
            _sync_if_supported(fd)
            return


def _sync_if_supported(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # this file system has no such call
            raise


def sync_folder_of(path: str) -> None:
    with _opened_folder(os.path.dirname(path)) as folder:
        _sync_if_supported(folder)


def _follow_links(path: str) -> str:
    """Unlike realpath, this leaves it to the kernel to refuse "missing/../x" and "file/"."""
    if not path:
        raise status_error(errno.ENOENT)
    for _ in range(MAX_LINKS + 1):
        if not os.path.islink(path):
            return path
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    raise status_error(errno.ELOOP)


@contextlib.contextmanager
def _opened_folder(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
    try:
        yield fd
    finally:
        os.close(fd)
