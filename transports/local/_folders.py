"""Makes and scans folders, within a server's root if the source has one. All of this may block."""

import contextlib
import operator
import os

from gpuio.transports import DirEntry, Source
from gpuio.transports.local._atomic_file import sync_folder_of
from gpuio.transports.local._file import as_stat
from gpuio.transports.local._resolve_beneath import ResolvedPath, call_on_object


def make_folder(source: Source, path: str, parents: bool, exist_ok: bool) -> None:
    """Make a folder, by the rules of `pathlib.Path.mkdir`."""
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
        with os.scandir(folder) as found:
            for each in found:
                with contextlib.suppress(FileNotFoundError):  # It has just been removed.
                    entries.append(_entry_of(each, source, path))
        return sorted(entries, key=operator.attrgetter("name"))

    return call_on_object(scan, source, path)


def _entry_of(found: os.DirEntry[str], folder: Source, folder_path: str) -> DirEntry:
    if not found.is_symlink():
        return DirEntry(found.name, *as_stat(found.stat(follow_symlinks=False)))
    path = f"{folder_path}/{found.name}"
    try:
        status = call_on_object(os.stat, folder._replace(path=path), path)
    except OSError:  # The link is broken, or leads out of the root.
        # Its own size is the length of its text, which a server must not reveal.
        return DirEntry(found.name, 0, found.stat(follow_symlinks=False).st_mtime_ns, False)
    return DirEntry(found.name, *as_stat(status))


def _is_folder(source: Source, path: str) -> bool:
    try:
        return as_stat(call_on_object(os.stat, source, path)).is_dir
    except FileNotFoundError:  # The name is that of a broken symlink.
        return False


def _missing_parents(path: str) -> list[str]:
    """Return the folders above a path that do not exist, from the top down."""
    missing, path = [], path.rstrip("/")
    while (path := os.path.dirname(path)).strip("/") and not os.path.lexists(path):
        missing.append(path)
    return missing[::-1]


def _make_parent(path: str) -> None:
    with contextlib.suppress(FileExistsError):  # Another request or process was quicker.
        _make_durably(path)


def _make_durably(path: str) -> None:
    """Make one folder, and sync its name. Otherwise a power cut could lose a durable file in it."""
    os.mkdir(path)
    with contextlib.suppress(PermissionError):  # A folder that we may not read cannot be synced.
        sync_folder_of(path.rstrip("/"))
