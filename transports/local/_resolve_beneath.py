"""The way to a file that must not lead out of a server's root. Everything here may block.

The kernel is given one name at a time, in a folder that we hold open, and follows no link. So what
was checked is what is used, whatever is renamed meanwhile. Nothing is opened for IO until it is
known to be a regular file.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from typing import Self

from gpuio._base.linux import O_PATH
from gpuio.device import status_error
from gpuio.transports import Source
from gpuio.transports.engine import _engine
from gpuio.transports.local._mount_lookup import MAX_LINKS

_ONLY_FIND = O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC


class Way:
    """Its paths are good until it is closed."""

    def __init__(self, source: Source, follow_last: bool = True) -> None:
        assert source.root
        self._root = source.root
        self._folder = os.open(self._root.path or "/", _ONLY_FIND | os.O_DIRECTORY)
        self._above: list[os.stat_result] = []  # the folders between the root and that one
        self._found: int | None = None
        self._last = "."
        try:
            path = source.path[len(self._root.path) :]
            self._walk(path if follow_last else path.rstrip("/"), follow_last)
            if not follow_last and path.endswith("/"):
                self._last += "/"
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        """The last name in its folder, for calls that follow no link."""
        return f"/proc/self/fd/{self._folder}/{self._last}"

    def target(self) -> str:
        """The very object that was found."""
        if self._found is None:
            raise status_error(errno.ENOENT)
        return f"/proc/self/fd/{self._found}"

    def close(self) -> None:
        self._forget()
        os.close(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _walk(self, path: str, follow_last: bool) -> None:
        ahead, links = _names(path), 0
        while ahead:
            self._last = ahead.pop()
            if self._last == "..":
                self._go_up()
                ahead = ahead or ["."]
                continue
            try:
                self._found = os.open(self._last, _ONLY_FIND, dir_fd=self._folder)
            except FileNotFoundError:
                if ahead:
                    raise
                return
            if stat.S_ISLNK(os.fstat(self._found).st_mode) and (ahead or follow_last):
                if (links := links + 1) > MAX_LINKS:
                    raise status_error(errno.ELOOP)
                ahead += _names(self._follow(os.readlink("", dir_fd=self._found)))
                self._forget()
            elif ahead:
                if self._last != ".":
                    self._above.append(os.fstat(self._folder))
                folder, self._found = self._found, None
                self._enter(folder)

    def _follow(self, link: str) -> str:
        if not link.startswith("/"):
            return link
        start = "" if self._root.lets_links_out else self._root.path
        if not f"{link}/".startswith(f"{start}/"):
            raise _outside()
        self._enter(os.open(start or "/", _ONLY_FIND | os.O_DIRECTORY))
        self._above.clear()
        return link[len(start) :]

    def _go_up(self) -> None:
        self._enter(os.open("..", _ONLY_FIND, dir_fd=self._folder))
        came_back = self._above and os.path.samestat(self._above.pop(), os.fstat(self._folder))
        if not came_back and not self._root.lets_links_out:
            raise _outside()

    def _enter(self, folder: int) -> None:
        os.close(self._folder)
        self._folder = folder

    def _forget(self) -> None:
        if self._found is not None:
            os.close(self._found)
        self._found = None


def require_regular(mode: int) -> None:
    """Raises as `_engine.open` would."""
    if not stat.S_ISREG(mode):
        raise status_error(errno.EISDIR if stat.S_ISDIR(mode) else errno.ESPIPE)


def open_file(source: Source, flags: int, direct: bool) -> _engine.File:
    if flags & os.O_CREAT and source.path.endswith("/"):
        Way(source, follow_last=False).close()  # an error on the way there comes first
        raise status_error(errno.EISDIR)
    while True:
        with Way(source) as way:
            if flags & os.O_CREAT and not os.path.lexists(way.name):
                with contextlib.suppress(FileExistsError):  # another was quicker
                    return _engine.open(os.fsencode(way.name), flags | os.O_EXCL, 0o666, direct)
                continue
            try:
                mode = os.stat(way.target()).st_mode
            except FileNotFoundError:
                if flags & os.O_CREAT:
                    continue
                raise
            require_regular(mode)
            return _engine.open(os.fsencode(way.target()), flags & ~os.O_CREAT, 0, direct)


def on_names(call: Callable[..., None], *sources: Source) -> None:
    with contextlib.ExitStack() as ways:
        call(*(ways.enter_context(Way(each, follow_last=False)).name for each in sources))


def _outside() -> OSError:
    return OSError(errno.EACCES, "The path leads out of the exported folder")


def _names(path: str) -> list[str]:
    """The last first. A path that ends in a slash ends in ".", which only a folder has."""
    return [name or "." for name in reversed(path.lstrip("/").split("/"))]
