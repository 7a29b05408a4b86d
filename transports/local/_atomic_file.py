"""A file that takes its name only when it is whole. Everything here may block.

A file system may write a rename to disk before the renamed file's bytes, and a crash then leaves
an empty file in place of the old one. So a file is synced before it takes the name of another.
"""

import contextlib
import ctypes
import errno
import os
import stat
from collections.abc import Iterator

from gpuio._base.linux import O_PATH, O_TMPFILE
from gpuio.device import status_error
from gpuio.transports.engine import _engine
from gpuio.transports.local import _metadata
from gpuio.transports.local._mount_lookup import MAX_SYMLINKS
from gpuio.transports.local._resolve_beneath import ResolvedPath
from gpuio.transports.local._temporaries import Temporaries, unlock

# A kernel or a file system that lacks O_TMPFILE says so in any of these ways.
_NO_TMPFILE_ERRORS = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL, errno.ENOSYS)
AT_FDCWD, RENAME_NOREPLACE = -100, 1


class AtomicFile:
    """A new file that replaces whatever is at a path on `commit`, and vanishes otherwise.

    Where the file system has O_TMPFILE, it has no name while it is written, so that not even a
    crash leaves it behind. Elsewhere it has a temporary name.
    """

    def __init__(
        self,
        path: str,
        direct: bool,
        temporaries: Temporaries,
        resolved: ResolvedPath | None = None,
    ) -> None:
        """A server passes `resolved`, which is then used in place of `path`, and closed by `close`.

        No further symlink is followed in that case.
        """
        self._resolved = resolved
        self._temporaries = temporaries
        self._path = resolved.entry_path if resolved else _follow_symlinks(path)
        self._old_at_open = old = self._read_old_metadata()
        if old and not os.access(self._path, os.W_OK, effective_ids=True):
            raise status_error(errno.EACCES)
        self._folder = folder = os.path.dirname(self._path)
        status = os.stat(folder)
        self.name_parts = status.st_dev, status.st_ino, os.path.basename(self._path).casefold()
        """The input to `File.name_identity`. It ignores case, as some file systems do. If two names
        share an identity by accident, the only effect is that they are saved one at a time."""
        # This comes before the new file, since leftovers may be what fills the disk.
        temporaries.remove_leftovers(folder, status)

        self._temporary_path: str | None = None
        mode = _metadata.PRIVATE_MODE if old else 0o666
        try:
            self.native = _engine.open(os.fsencode(folder), O_TMPFILE | os.O_RDWR, mode, direct)
        except OSError as error:
            if error.errno not in _NO_TMPFILE_ERRORS:
                raise
            self.native, self._temporary_path = temporaries.create(folder, mode, direct)

    def commit(self, durable: bool) -> None:
        """Give the file its name. With `durable`, the caller has already synced the bytes."""
        self._raise_failed_write()
        if self._old_at_open or not (
            self._rename_if_free() if self._temporary_path else self._link_if_free(durable)
        ):
            self._replace_old_file()
        if durable:
            sync_folder_of(self._path)

    def commit_new(self, durable: bool) -> None:
        """Do as `commit` does, but raise FileExistsError if another file has the name."""
        self._raise_failed_write()
        if self._old_at_open or not self._link_if_free(durable):
            raise status_error(errno.EEXIST)
        if durable:
            sync_folder_of(self._path)

    def close(self) -> None:
        """Remove the temporary name, if there still is one. The caller closes `native`."""
        with self._resolved or contextlib.nullcontext(), contextlib.suppress(FileNotFoundError):
            if self._temporary_path:
                os.unlink(self._temporary_path)

    def _raise_failed_write(self) -> None:
        # A network file system reports a failed write only when a descriptor is closed.
        os.close(os.dup(self.native.fd))

    def _link_if_free(self, durable: bool) -> bool:
        """Take the name, or return False if another file has it. A link does that in one step."""
        try:
            self.native.link(os.fsencode(self._path))
        except FileExistsError:
            return False
        except OSError:
            if not self._temporary_path:
                raise
            return self._rename_exclusively()  # The file system may have no hard links.
        if self._temporary_path:  # `close` removes that name.
            unlock(self.native)
        if durable:
            os.fsync(self.native.fd)  # The link has changed the inode's link count.
        return True

    def _rename_exclusively(self) -> bool:
        """Do as `_link_if_free` does, by a rename that refuses to replace, where there is one."""
        assert self._temporary_path
        renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
        old, new = os.fsencode(self._temporary_path), os.fsencode(self._path)
        if not renameat2 or renameat2(AT_FDCWD, old, AT_FDCWD, new, RENAME_NOREPLACE):
            is_taken = renameat2 and ctypes.get_errno() == errno.EEXIST
            return not is_taken and self._rename_if_free()
        self._temporary_path = None
        unlock(self.native)
        return True

    def _rename_if_free(self) -> bool:
        """Do as `_link_if_free` does, but replace any file that appears after the check."""
        if os.path.lexists(self._path):
            return False
        self._rename_into_place()
        return True

    def _replace_old_file(self) -> None:
        fd = self.native.fd
        if old := self._read_old_metadata() or self._old_at_open:
            if not self._old_at_open:  # Then the new file was not created private.
                with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                    os.fchmod(fd, _metadata.PRIVATE_MODE)
            _metadata.copy(old, fd)
        _sync_if_supported(fd)
        if not self._temporary_path:  # Only a rename can replace a file, and it needs a name.
            temporary_path = self._temporaries.path_for(self.native, self._folder)
            self.native.link(os.fsencode(temporary_path))
            self._temporary_path = temporary_path
            _sync_if_supported(fd)  # The link has changed the inode's link count.
        self._rename_into_place()

    def _rename_into_place(self) -> None:
        assert self._temporary_path
        os.rename(self._temporary_path, self._path)
        self._temporary_path = None
        unlock(self.native)

    def _read_old_metadata(self) -> _metadata.FileMetadata | None:
        return _metadata.read(self._path, follow_symlinks=not self._resolved)


def rename(path: str, new_path: str) -> None:
    """Rename a file so that a crash leaves either the old file or all of this one at `new_path`."""
    if os.path.lexists(new_path):
        _sync_by_name(path)
    os.rename(path, new_path)


def sync_folder_of(path: str) -> None:
    """Make a file's name survive a power cut."""
    with _open_folder(os.path.dirname(path)) as folder:
        _sync_if_supported(folder)


def _sync_by_name(path: str) -> None:
    """Sync the path if it is a regular file. A symlink or a FIFO is not opened for IO."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, path_fd := os.open(path, O_PATH | os.O_NOFOLLOW))
        if not stat.S_ISREG(os.fstat(path_fd).st_mode):
            return
        # A rename needs no permission on the file itself, so it goes ahead if neither is granted.
        for access in (os.O_RDONLY, os.O_WRONLY):
            try:
                fd = os.open(f"/proc/self/fd/{path_fd}", access)
            except PermissionError:
                continue
            stack.callback(os.close, fd)
            _sync_if_supported(fd)
            return


def _sync_if_supported(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # These mean that there is no fsync.
            raise


def _follow_symlinks(path: str) -> str:
    """Follow the symlinks in the last component of a path.

    `os.path.realpath` would accept "missing/../x" and "file/", which the kernel should refuse.
    """
    if not path:
        raise status_error(errno.ENOENT)
    for _ in range(MAX_SYMLINKS + 1):
        if not os.path.islink(path):
            return path
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    raise status_error(errno.ELOOP)


@contextlib.contextmanager
def _open_folder(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
    try:
        yield fd
    finally:
        os.close(fd)
