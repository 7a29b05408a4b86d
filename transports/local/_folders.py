"""Makes and scans folders, within a server's root if the source has one. All of this may block."""

import contextlib
import errno
import operator
import os
import stat
from pathlib import PurePosixPath

from gpuio.transports import DirEntry, Source
from gpuio.transports.local._atomic_file import sync_folder_of
from gpuio.transports.local._file import as_stat
from gpuio.transports.local._resolve_beneath import ResolvedPath, call_on_object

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
            for parent in _missing_parents(path) if parents else ():
                _make_parent(parent)
            _make_durably(path)
    except FileExistsError:
        if not (exist_ok and _is_folder(source, path)):
            raise


def scan_folder(source: Source, path: str) -> list[DirEntry]:
    """Return a folder's entries, sorted by name."""

    def scan(folder: str) -> list[DirEntry]:
        entries = []
        with contextlib.ExitStack() as stack:
            # Entries are looked up from a descriptor, because their whole paths may be too long.
            stack.callback(os.close, fd := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            for each in stack.enter_context(os.scandir(fd)):
                with contextlib.suppress(FileNotFoundError):  # It has just been removed.
                    entries.append(_entry_of(each, source))
        return sorted(entries, key=operator.attrgetter("name"))

    return call_on_object(scan, source, path)


def _entry_of(found: os.DirEntry[str], folder: Source) -> DirEntry:
    own = found.stat(follow_symlinks=False)
    if not stat.S_ISLNK(own.st_mode):
        return DirEntry(found.name, *as_stat(own))
    try:
        if not folder.root:
            return DirEntry(found.name, *as_stat(found.stat()))
        link = folder._replace(path=f"{folder.path}/{found.name}")
        return DirEntry(found.name, *as_stat(call_on_object(os.stat, link, link.path)))
    except OSError as error:
        # A link that leads out of the root gives EACCES. A failure such as EIO must not be hidden.
        if error.errno not in (*_BROKEN_LINK_ERRORS, errno.EACCES):
            raise
    # Its own size is the length of its text, which a server must not reveal.
    return DirEntry(found.name, 0, own.st_mtime_ns, False)


def _is_folder(source: Source, path: str) -> bool:
    try:
        return as_stat(call_on_object(os.stat, source, path)).is_dir
    except OSError as error:
        if error.errno not in _BROKEN_LINK_ERRORS:
            raise
        return False


def _missing_parents(path: str) -> list[str]:
    """Return the folders above a path that do not exist, from the top down."""
    missing = []
    while _is_missing(path):
        missing.append(path)
        path = os.path.dirname(path)
    parents = missing[1:]  # The first is the path itself.
    return parents[::-1]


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
