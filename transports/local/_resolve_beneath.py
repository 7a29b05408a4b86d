"""Looks up a path that must not lead out of a server's root. Everything here may block.

This does in user space what `openat2` does with RESOLVE_BENEATH. The kernel is given one name at a
time, in a folder that we hold open, and follows no symlink by itself. So what was checked is what
is used, whatever is renamed meanwhile. Nothing is opened for IO until it is known to be a regular
file.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from typing import Self, TypeVar

from gpuio._base.linux import O_PATH
from gpuio.device import status_error
from gpuio.transports import Source
from gpuio.transports.engine import _engine
from gpuio.transports.local._mount_lookup import MAX_SYMLINKS

T = TypeVar("T")

_LOOKUP_FLAGS = O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC


class ResolvedPath:
    """The result of a lookup: an open folder, the last name, and the object of that name, if any.

    It offers them as paths in /proc/self/fd, which are valid until it is closed.
    """

    def __init__(
        self,
        source: Source,
        follow_last: bool = True,
        make_parent: Callable[[str], None] | None = None,
    ) -> None:
        """`follow_last` says whether to follow a symlink in the last component of the path.

        `make_parent` is called with the `entry_path` of each folder on the way that is missing.
        """
        assert source.root
        self._make_parent = make_parent
        self._root = source.root
        self._folder_fd = os.open(self._root.path or "/", _LOOKUP_FLAGS | os.O_DIRECTORY)
        self._ancestors: list[os.stat_result] = []
        """The folders from the root down to the parent of the open folder."""
        self._object_fd: int | None = None
        self._last_name = "."
        try:
            path = source.path[len(self._root.path) :]
            self._walk(path if follow_last else path.rstrip("/"), follow_last)
            if not follow_last and path.endswith("/"):
                self._last_name += "/"
        except BaseException:
            self.close()
            raise

    @property
    def entry_path(self) -> str:
        """The path of the last name in its folder. Use it only in calls that follow no symlink."""
        return f"/proc/self/fd/{self._folder_fd}/{self._last_name}"

    def object_path(self) -> str:
        """Return a path to the very object that was found, whatever has its name by now."""
        if self._object_fd is None:
            raise status_error(errno.ENOENT)
        return f"/proc/self/fd/{self._object_fd}"

    def close(self) -> None:
        self._close_object()
        os.close(self._folder_fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _walk(self, path: str, follow_last: bool) -> None:
        remaining, symlinks = _reversed_components(path), 0
        given_left = len(remaining)
        while remaining:
            self._last_name = remaining.pop()
            # A symlink's names are pushed on top of the given ones. None of those may be made.
            may_make, given_left = 0 < len(remaining) < given_left, min(given_left, len(remaining))
            if self._last_name == "..":
                self._enter_parent()
                remaining = remaining or ["."]
                continue
            try:
                self._object_fd = self._open_last_name(may_make)
            except FileNotFoundError:
                if remaining:
                    raise
                return  # Only the last name is missing, and the caller may want to create it.
            if stat.S_ISLNK(os.fstat(self._object_fd).st_mode) and (remaining or follow_last):
                if (symlinks := symlinks + 1) > MAX_SYMLINKS:
                    raise status_error(errno.ELOOP)
                link = os.readlink("", dir_fd=self._object_fd)
                remaining += _reversed_components(self._follow(link))
                self._close_object()
            elif remaining:
                if self._last_name != ".":
                    self._ancestors.append(os.fstat(self._folder_fd))
                folder_fd, self._object_fd = self._object_fd, None
                self._enter(folder_fd)

    def _open_last_name(self, may_make: bool) -> int:
        if may_make and self._make_parent and not os.path.lexists(self.entry_path):
            self._make_parent(self.entry_path)
        return os.open(self._last_name, _LOOKUP_FLAGS, dir_fd=self._folder_fd)

    def _follow(self, link: str) -> str:
        """Enter the folder that a symlink's text starts from, and return the path from there."""
        if not link.startswith("/"):
            return link
        start = "" if self._root.lets_links_out else self._root.path
        if not f"{link}/".startswith(f"{start}/"):
            raise _escape_error()
        self._enter(os.open(start or "/", _LOOKUP_FLAGS | os.O_DIRECTORY))
        self._ancestors.clear()
        return link[len(start) :]

    def _enter_parent(self) -> None:
        """Go up, and check that the walk came from there. A rename may have changed the parent."""
        self._enter(os.open("..", _LOOKUP_FLAGS, dir_fd=self._folder_fd))
        ancestors = self._ancestors
        is_expected = ancestors and os.path.samestat(ancestors.pop(), os.fstat(self._folder_fd))
        if not is_expected and not self._root.lets_links_out:
            raise _escape_error()

    def _enter(self, folder_fd: int) -> None:
        os.close(self._folder_fd)
        self._folder_fd = folder_fd

    def _close_object(self) -> None:
        if self._object_fd is not None:
            os.close(self._object_fd)
        self._object_fd = None


def require_regular(mode: int) -> None:
    """Raise what `_engine.open` would raise for anything but a regular file."""
    if not stat.S_ISREG(mode):
        raise status_error(errno.EISDIR if stat.S_ISDIR(mode) else errno.ESPIPE)


def open_file(source: Source, flags: int, direct: bool) -> _engine.NativeFile:
    """Open or create a regular file beneath the source's root."""
    if flags & os.O_CREAT and source.path.endswith("/"):
        # An error of the lookup goes before EISDIR.
        ResolvedPath(source, follow_last=False).close()
        raise status_error(errno.EISDIR)
    while True:  # The lookup is repeated if another process creates the file meanwhile.
        with ResolvedPath(source) as resolved:
            if flags & os.O_CREAT and not os.path.lexists(resolved.entry_path):
                with contextlib.suppress(FileExistsError):
                    path = os.fsencode(resolved.entry_path)
                    return _engine.open(path, flags | os.O_EXCL, 0o666, direct)
                continue
            try:
                mode = os.stat(resolved.object_path()).st_mode
            except FileNotFoundError:
                if flags & os.O_CREAT:
                    continue
                raise
            require_regular(mode)
            return _engine.open(os.fsencode(resolved.object_path()), flags & ~os.O_CREAT, 0, direct)


def call_on_object(function: Callable[[str], T], source: Source, path: str) -> T:
    """Call a function that follows symlinks, without letting it leave the source's root."""
    if not source.root:
        return function(path)
    with ResolvedPath(source) as resolved:
        return function(resolved.object_path())


def call_on_entries(function: Callable[..., None], *sources: Source) -> None:
    """Call a function that follows no symlink, such as `os.unlink`, with a path for each source."""
    with contextlib.ExitStack() as stack:
        paths = (ResolvedPath(source, follow_last=False) for source in sources)
        function(*(stack.enter_context(resolved).entry_path for resolved in paths))


def _escape_error() -> OSError:
    return OSError(errno.EACCES, "The path leads out of the exported folder")


def _reversed_components(path: str) -> list[str]:
    """Return a path's names, last first. A final slash becomes ".", which only a folder has."""
    return [name or "." for name in reversed(path.lstrip("/").split("/"))]
