"""Regions that processes share: files in a folder of the user's own, in /dev/shm.

Touching a page that tmpfs cannot supply is SIGBUS. So a region gets all its pages when it is made,
and its name only after that.
"""

import contextlib
import errno
import fcntl
import os
import stat
import weakref
from collections.abc import Iterator

from gpuio._base import cgroup
from gpuio._base.linux import O_TMPFILE
from gpuio.device import Pages, _gpu, _numa
from gpuio.transports import Stat
from gpuio.transports.memory import _lineage
from gpuio.transports.memory._lineage import Lineage
from gpuio.transports.memory._region import Region

ROOT = "/dev/shm"
MAX_BYTES = 1 << 56
LARGE_BYTES = 16 << 20
_TEMPORARY = "new"
"""In the folder of lineages: a file's name on its way to a name that is taken."""


def folder() -> str:
    return f"{ROOT}/gpuio-{os.geteuid()}"


def path_of(name: str) -> bytes:
    return os.fsencode(f"{folder()}/{name}")


def names() -> list[str]:
    with _in_folder() as where:
        return os.listdir(where)


def stat_of(name: str) -> Stat:
    with _in_folder() as where:
        found = os.stat(name, dir_fd=where, follow_symlinks=False)
    return Stat(found.st_size, found.st_mtime_ns, False)


def attach(name: str) -> Region:
    with _in_folder() as where:
        fd = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=where)
    try:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.ESPIPE, "Not a region")
        if (missing := found.st_size - found.st_blocks * 512) > 0:  # another program made it
            _check_room(fd, missing, None)
            _fill(fd, found.st_size)
        return _region(fd, Pages(found.st_size, fd))
    finally:
        os.close(fd)


class NewFile:
    """A region that has all its pages, and no name yet. Without one it vanishes once it is closed
    and unmapped, also if the process is killed."""

    def __init__(self, nbytes: int, node: int | None) -> None:
        self._node = node
        with _in_folder() as where, contextlib.ExitStack() as stack:
            if node is not None or nbytes >= LARGE_BYTES:
                # One at a time, or two could each find room that only one can have.
                stack.enter_context(_locked(where))
            self._fd = fd = os.open(".", os.O_RDWR | O_TMPFILE, 0o600, dir_fd=where)
            self.close = weakref.finalize(self, os.close, fd)
            self.close.atexit = False  # a save may still be finished while the program ends
            try:
                os.fchmod(fd, 0o600)  # whatever the umask
                _check_room(fd, nbytes, node)
                os.ftruncate(fd, nbytes)
                self.region = region = _region(fd, Pages(nbytes, fd))
                if node is not None and (code := _gpu.bind_to_node(region.address, nbytes, node)):
                    why = os.strerror(code)
                    region.reason = f"it cannot be bound to node {node} (mbind: {why})"
                _fill(fd, nbytes)
            except BaseException:
                self.close()
                raise

    def take_free_name(self, name: str) -> None:
        """Raises FileExistsError if another process was quicker."""
        with _in_folder() as where, contextlib.ExitStack() as stack:
            if self._node is not None:
                lineages = stack.enter_context(_in_lineages())
                stack.enter_context(self._recorded(lineages, self.region.inode))
            self._link(name, where)

    def replace(self, name: str, inherits: bool) -> bool:
        """Take the name, atomically, from any file that has it. If this `inherits`, it becomes the
        region of whoever made that one. Return whether it did."""
        with _in_folder() as where, _in_lineages() as lineages:
            old = _inode_of(name, where)
            origin = _lineage.read(lineages, old).origin if old and inherits else self.region.inode
            with contextlib.suppress(FileNotFoundError):  # a process was killed just here
                os.unlink(_TEMPORARY, dir_fd=lineages)
            with self._recorded(lineages, origin):
                self._link(_TEMPORARY, lineages)
                try:
                    os.rename(_TEMPORARY, name, src_dir_fd=lineages, dst_dir_fd=where)
                except OSError:
                    os.unlink(_TEMPORARY, dir_fd=lineages)
                    raise
            _lineage.forget(lineages, old)
        return origin != self.region.inode

    @contextlib.contextmanager
    def _recorded(self, lineages: int, origin: int) -> Iterator[None]:
        """The record comes before the name, so that no named file ever lacks it."""
        _lineage.write(lineages, self.region.inode, Lineage(origin, self._node))
        try:
            yield
        except OSError:
            _lineage.forget(lineages, self.region.inode)
            raise

    def _link(self, name: str, where: int) -> None:
        os.link(f"/proc/self/fd/{self._fd}", name, dst_dir_fd=where, follow_symlinks=True)


def node_of(region: Region) -> int | None:
    """The NUMA node that it was made on, if one was asked for."""
    with _in_lineages_if_any() as lineages:
        return _lineage.read(lineages, region.inode).node


def remove(name: str, origin: int | None = None) -> None:
    """Given an inode, only if the name is still that file's, or that of one which inherited it."""
    with _in_folder() as where, _in_lineages_if_any() as lineages:
        inode = os.stat(name, dir_fd=where, follow_symlinks=False).st_ino
        if origin is None or origin == _lineage.read(lineages, inode).origin:
            os.unlink(name, dir_fd=where)
            _lineage.forget(lineages, inode)


def _inode_of(name: str, where: int) -> int:
    """Or 0 if there is no such file."""
    try:
        return os.stat(name, dir_fd=where, follow_symlinks=False).st_ino
    except FileNotFoundError:
        return 0


@contextlib.contextmanager
def _in_folder(suffix: str = "", make: bool = True) -> Iterator[int]:
    """Anyone may make a name in /dev/shm, so one that is there must prove to be ours alone."""
    path = folder() + suffix
    if make:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.chmod(path, 0o700)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        found = os.fstat(fd)
        if found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise OSError(errno.EACCES, f"{path} is another user's, or open to others")
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _in_lineages(make: bool = True) -> Iterator[int]:
    """The folder of lineages. Its lock lets a name and its record change as one."""
    with _in_folder(".lineage", make) as where, _locked(where):
        yield where


@contextlib.contextmanager
def _in_lineages_if_any() -> Iterator[int | None]:
    """A folder that is missing or not ours holds no record of ours."""
    with contextlib.ExitStack() as stack:
        where = None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            where = stack.enter_context(_in_lineages(make=False))
        yield where


@contextlib.contextmanager
def _locked(where: int) -> Iterator[None]:
    fcntl.flock(where, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(where, fcntl.LOCK_UN)  # closing would not do: a forked child may share it


def _region(fd: int, pages: Pages) -> Region:
    region, found = Region.of(pages), os.fstat(fd)
    region.file_device, region.inode = found.st_dev, found.st_ino
    return region


def _check_room(fd: int, nbytes: int, node: int | None) -> None:
    """Before any is taken: filling up and failing could starve others, or wake the OOM killer."""
    disk = os.fstatvfs(fd)
    if disk.f_blocks and nbytes > disk.f_bavail * disk.f_frsize:
        raise _no_room(fd, nbytes)
    check_memory(nbytes, node)


def check_memory(nbytes: int, node: int | None) -> None:
    free = list(map(_numa.available_bytes, _numa.nodes_with_memory() if node is None else [node]))
    rooms = {
        "this machine" if node is None else f"NUMA node {node}": (
            MAX_BYTES if None in free else sum(filter(None, free))
        ),
        "this container's memory limit": cgroup.available_bytes(),
    }
    for where, room in rooms.items():
        if nbytes > room:
            raise OSError(
                errno.ENOMEM, f"It needs {_mib(nbytes)}, but {where} has {_mib(room)} free"
            )


def _fill(fd: int, nbytes: int) -> None:
    try:
        if nbytes:
            os.posix_fallocate(fd, 0, nbytes)
    except OSError as error:
        raise _no_room(fd, nbytes) if error.errno == errno.ENOSPC else error from None


def _no_room(fd: int, nbytes: int) -> OSError:
    disk = os.fstatvfs(fd)
    free, limit = (_mib(blocks * disk.f_frsize) for blocks in (disk.f_bavail, disk.f_blocks))
    return OSError(
        errno.ENOSPC,
        f"It needs {_mib(nbytes)}, but {ROOT} is limited to {limit} and has {free} free "
        "(in Docker, raise --shm-size)",
    )


def _mib(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):,.1f} MiB".replace(".0 ", " ")
