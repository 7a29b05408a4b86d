"""Which source a client's name stands for, if any."""

import errno
import os
import stat
from collections.abc import Iterable
from urllib.parse import quote

from gpuio._base.source import Root, Source, parse
from gpuio.device import status_error
from gpuio.transports.memory import MemoryTransport

StrPath = str | os.PathLike[str]


class Exports:
    def __init__(
        self, root: StrPath | None, regions: Iterable[str], writable: bool, follow_symlinks: bool
    ) -> None:
        if isinstance(regions, str):
            raise TypeError(f"regions is a list of names, as in regions=[{regions!r}]")
        self.regions = dict(map(_region, regions))
        self._root = None if root is None else Root(_real_folder(root), follow_symlinks)
        self._writable = writable
        if not self._root and not self.regions:
            raise ValueError("there is nothing to serve: give a root, regions or both")

    def source(self, name: str, is_region: bool, to_change: bool) -> Source:
        if to_change and not self._writable:
            raise OSError(errno.EROFS, "The server is read-only: start it with --writable")
        if is_region:
            if name not in self.regions:
                raise status_error(errno.ENOENT if name else errno.EISDIR)
            return self.regions[name]
        if not self._root:
            raise OSError(errno.ENOENT, "The server exports regions only")
        if ".." in name.split("/"):
            raise OSError(errno.EACCES, 'A path on a server cannot hold ".."')
        path = f"{self._root.path}/{name.lstrip('/')}"
        return Source(path, "file", "", path, {}, self._root)


def _real_folder(root: StrPath) -> str:
    if not stat.S_ISDIR(os.stat(root).st_mode):
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), os.fspath(root))
    return os.path.realpath(root).rstrip("/")


def _region(given: str) -> tuple[str, Source]:
    """From a name, or a URI that has options."""
    is_uri = given.startswith("mem://")
    source = parse(given if is_uri else f"mem://localhost/{quote(os.fsencode(given))}")
    MemoryTransport.check_spelling(source)
    if not (name := source.path.removeprefix("/")):
        raise ValueError("a region's name cannot be empty")
    return name, source
