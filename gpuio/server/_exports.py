"""Maps a name from a client to a source, or refuses it."""

import errno
import os
import stat
from collections.abc import Iterable
from urllib.parse import quote

from gpuio._base.source import Root, Source, parse
from gpuio._core import Core
from gpuio.device import status_error

StrPath = str | os.PathLike[str]


class Exports:
    """A client can reach the server's folder and the regions that were named, and nothing else.

    - A path cannot hold `..`, and starts from the folder even if it begins with two slashes.
    - A symlink that leads out is `EACCES`, unless the server follows symlinks. An absolute one
      counts as inside only if it starts with the folder's real path. No renaming during a lookup
      gets past this. Hard links and mounts inside the folder are part of it.
    - A device, FIFO or socket is never opened, and gives `ESPIPE`.

    A link opens further ports, which authenticate nobody. They open only for a client that has
    authenticated, on the devices of its connection, and close with its session. Meanwhile whoever
    can reach them can connect, which on loopback is every user of the machine.

    - UCX trusts its peer with the process's memory, and a faulty peer can crash the server. So a
      client makes such a link only if its user has asked for one, by `?via=ucx`, `?use_gdr=true` or
      a trusted network. On loopback, **ask only if you trust every user of the machine.** A server
      with `--no-ucx` refuses, whatever its clients ask.
    - Over libfabric, a message lands only under a tag that holds its session's secret, and only the
      bytes of a granted request are ever registered. But a peer can exhaust or crash a provider,
      and on verbs a stranger who guesses a key can read bytes in flight. `--no-libfabric` keeps
      those ports shut.
    """

    def __init__(
        self,
        core: Core,
        root: StrPath | None,
        regions: Iterable[str],
        writable: bool,
        follow_symlinks: bool,
    ) -> None:
        if isinstance(regions, str):
            raise TypeError(f"regions is a list of names, as in regions=[{regions!r}]")
        self.regions = dict(_parse_region(core, each) for each in regions)
        self._root = None if root is None else Root(_real_folder(root), follow_symlinks)
        self._writable = writable
        if not self._root and not self.regions:
            raise ValueError("there is nothing to serve: give a root, regions or both")

    def source(self, name: str, is_region: bool, to_change: bool) -> Source:
        """Return the source for a name. A path's source is confined to the root."""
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


def _parse_region(core: Core, given: str) -> tuple[str, Source]:
    """Return a region's name and source, given its name or a mem:// URI with options."""
    is_uri = given.startswith("mem://")
    source = parse(given if is_uri else f"mem://localhost/{quote(os.fsencode(given))}")
    core.resolve(source)  # The transport raises ValueError if the source is malformed.
    if not (name := source.path.removeprefix("/")):
        raise ValueError("a region's name cannot be empty")
    return name, source
