"""A file that takes its name only when it is whole. Everything here may block."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from gpuio._linux import O_TMPFILE
from gpuio.device import status_error
from gpuio.transports.local._confined import Way, require_regular
from gpuio.transports.local._links import MAX_LINKS
from gpuio.transports.native import _engine

_NO_NAMELESS_FILES = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL, errno.ENOSYS)


class Replacement:
    """It has no name at all where the file system allows, so that not even a crash leaves it."""

    def __init__(self, path: str, direct: bool, way: Way | None = None) -> None:
        """With a way, which it closes in the end, it goes there and follows no link."""
        self._way = way
        self.path = way.name if way else _follow_links(path)
        old = self._old()
        if old and not os.access(self.path, os.W_OK, effective_ids=True):
            raise status_error(errno.EACCES)
        folder = os.path.dirname(self.path)
        self._temporary = os.path.join(folder, f".gpuio-{os.urandom(8).hex()}")
        self._is_named = False
        found = os.stat(folder)
        # The case is ignored because some file systems ignore it. Two names that share an identity
        # by accident are only saved one after the other.
        self.name_parts = found.st_dev, found.st_ino, os.path.basename(self.path).casefold()

        mode = 0o600 if old else 0o666
        try:
            self.raw = _engine.open(os.fsencode(folder), O_TMPFILE | os.O_RDWR, mode, direct)
        except OSError as error:
            if error.errno not in _NO_NAMELESS_FILES:
                raise
            flags = os.O_CREAT | os.O_EXCL | os.O_RDWR
            self.raw = _engine.open(os.fsencode(self._temporary), flags, mode, direct)
            self._is_named = True
        self._old_at_open = old

    def commit(self, durable: bool) -> None:
        fd = self.raw.fd
        if old := self._old() or self._old_at_open:
            _inherit(fd, old)
            if durable:
                os.fsync(fd)
        os.close(os.dup(fd))  # a network file system reports a failed write only now
        if not self._is_named:
            with _opened_folder("/proc/self/fd") as descriptors:
                os.link(str(fd), self._temporary, src_dir_fd=descriptors, follow_symlinks=True)
            self._is_named = True
            if durable:
                os.fsync(fd)  # for its count of links
        os.rename(self._temporary, self.path)
        self._is_named = False
        if durable:
            sync_folder_of(self.path)

    def close(self) -> None:
        with self._way or contextlib.nullcontext(), contextlib.suppress(FileNotFoundError):
            if self._is_named:
                os.unlink(self._temporary)

    def _old(self) -> os.stat_result | None:
        try:
            old = os.stat(self.path, follow_symlinks=not self._way)
        except FileNotFoundError:
            return None
        require_regular(old.st_mode)
        return old


def sync_folder_of(path: str) -> None:
    with _opened_folder(os.path.dirname(path)) as folder:
        try:
            os.fsync(folder)
        except OSError as error:
            if error.errno != errno.EINVAL:  # this file system has nothing to do for a folder
                raise


def _follow_links(path: str) -> str:
    """Unlike realpath, this leaves it to the kernel to refuse "missing/../x" and "file/"."""
    if not path:
        raise status_error(errno.ENOENT)
    for _ in range(MAX_LINKS + 1):
        if not os.path.islink(path):
            return path
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    raise status_error(errno.ELOOP)


def _inherit(fd: int, old: os.stat_result) -> None:
    # Some file systems have no owners or modes, and only root may give a file away.
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(fd, owner, group)
    if os.fstat(fd).st_mode != old.st_mode:
        os.fchmod(fd, stat.S_IMODE(old.st_mode))


@contextlib.contextmanager
def _opened_folder(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
    try:
        yield fd
    finally:
        os.close(fd)
