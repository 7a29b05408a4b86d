"""Makes and lists folders, within a server's root if the source has one. All of this may block."""

import contextlib
import errno
import operator
import os
import stat
from collections.abc import Iterator
from pathlib import PurePosixPath

from gpuio._base.linux import O_PATH
from gpuio._runtime.gil import paced, share_gil, sort_paced, untracked
from gpuio.transports import DirEntry, Source
from gpuio.transports.engine import _engine
from gpuio.transports.local._atomic_file import sync_folder_of
from gpuio.transports.local._file import as_stat
from gpuio.transports.local._resolve_beneath import ResolvedPath, call_on_object
from gpuio.transports.registry import mangled_scheme

_BROKEN_LINK_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def make_folder(source: Source, path: str, parents: bool, exist_ok: bool) -> None:
    """Make a folder, by the rules of `pathlib.Path.mkdir`."""
    path = path and str(PurePosixPath(path))  # This drops a final "/" or "/.".
    source = source._replace(path=path)
    try:
        if source.root:
            make_parent = _make_parent if parents else None
            with ResolvedPath(source, follow_last=False, make_parent=make_parent) as resolved:
                _make_durably(resolved.entry_path)
        else:
            if parents and _is_missing(path):
                _make_parents(path)
            _make_durably(path)
    except FileExistsError:
        if not (exist_ok and _is_folder(source, path)):
            raise


def list_folder(source: Source, path: str) -> list[str]:
    """Return the names in a folder, sorted."""
    names = []
    with _open_folder(source, path) as fd:
        while batch := _engine.next_names(fd):
            names += batch
            share_gil()
    sort_paced(names)
    return names


def scan_folder(source: Source, path: str) -> list[DirEntry]:
    """Return a folder's entries, sorted by name."""
    entries = []
    # Entries are looked up from a descriptor, because their whole paths may be too long.
    with _open_folder(source, path) as fd:
        while batch := _engine.next_entries(fd):
            for name, mode, size, seconds, nanoseconds in paced(batch):
                entry = DirEntry(name, size, seconds * 10**9 + nanoseconds, stat.S_ISDIR(mode))
                if stat.S_ISLNK(mode):
                    entry = _follow_link(entry, source, fd)
                entries.append(untracked(entry))
    sort_paced(entries, operator.attrgetter("name"))
    return entries


@contextlib.contextmanager
def _open_folder(source: Source, path: str) -> Iterator[int]:
    fd = call_on_object(lambda found: os.open(found, os.O_RDONLY | os.O_DIRECTORY), source, path)
    try:
        yield fd
    finally:
        os.close(fd)


def _follow_link(link: DirEntry, folder: Source, folder_fd: int) -> DirEntry:
    """Return a symlink's entry with the status of what it leads to."""
    try:
        if not folder.root:
            return DirEntry(link.name, *as_stat(os.stat(link.name, dir_fd=folder_fd)))
        source = folder._replace(path=f"{folder.path}/{link.name}")
        return DirEntry(link.name, *as_stat(call_on_object(os.stat, source, source.path)))
    except OSError as error:
        # A link that leads out of the root gives EACCES. A failure such as EIO must not be hidden.
        if error.errno not in (*_BROKEN_LINK_ERRORS, errno.EACCES):
            raise
    # Its own size is the length of its text, which a server must not reveal.
    return link._replace(size=0)


def _is_folder(source: Source, path: str) -> bool:
    try:
        return as_stat(call_on_object(os.stat, source, path)).is_dir
    except OSError as error:
        if error.errno not in _BROKEN_LINK_ERRORS:
            raise
        return False


def _make_parents(path: str) -> None:
    """Make the missing folders above an absolute path.

    Each is looked up from the one before, since whole paths would take the square of the depth.
    One that is named like a scheme, as "s3:" is, is never made.
    """
    fd = os.open("/", O_PATH)
    try:
        for name in PurePosixPath(path).parts[1:-1]:
            if _is_missing(entry_path := f"/proc/self/fd/{fd}/{name}"):
                # Otherwise a checkpoint that was meant for a bucket would go to the local disk.
                if mangled_scheme(f"{name}/"):
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
                _make_parent(entry_path)
            parent_fd, fd = fd, os.open(name, O_PATH | os.O_DIRECTORY, dir_fd=fd)
            os.close(parent_fd)
    finally:
        os.close(fd)


def _is_missing(path: str) -> bool:
    """Return whether a path could be made and is not there. One that is too long raises."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return bool(path)
    return False


def _make_parent(path: str) -> None:
    with contextlib.suppress(FileExistsError):  # Another request or process was quicker.
        _make_durably(path)


def _make_durably(path: str) -> None:
    """Make one folder, and sync its name. Otherwise a power cut could lose a durable file in it."""
    os.mkdir(path)
    with contextlib.suppress(PermissionError):  # A folder that we may not read cannot be synced.
        sync_folder_of(path)
