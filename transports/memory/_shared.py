"""Regions that processes share: files in a folder of the user's own, in /dev/shm.

Touching a page that tmpfs cannot supply is SIGBUS. So a region gets all its pages when it is made,
and its name only after that.
"""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterator

from gpuio import _cgroup
from gpuio._linux import O_TMPFILE
from gpuio.device import Pages, _cuda, _numa
from gpuio.transports import Stat
from gpuio.transports.memory._region import Region

ROOT = "/dev/shm"
MAX_BYTES = 1 << 56
LARGE_BYTES = 16 << 20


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


def create(name: str, nbytes: int, node: int | None, vet: Callable[[Region], object]) -> Region:
    """Raises FileExistsError if another process was quicker."""
    with _in_folder() as where, contextlib.ExitStack() as stack:
        if node is not None or nbytes >= LARGE_BYTES:
            # One at a time, or two could each find room that only one can have.
            fcntl.flock(where, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, where, fcntl.LOCK_UN)  # a forked child may share `where`
        fd = os.open(".", os.O_RDWR | O_TMPFILE, 0o600, dir_fd=where)
        try:
            os.fchmod(fd, 0o600)  # whatever the umask
            _check_room(fd, nbytes, node)
            os.ftruncate(fd, nbytes)
            region = _region(fd, Pages(nbytes, fd))
            if node is not None and (code := _cuda.bind_to_node(region.address, nbytes, node)):
                region.reason = f"it cannot be bound to node {node} (mbind: {os.strerror(code)})"
            _fill(fd, nbytes)
            vet(region)
            os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=where, follow_symlinks=True)
            return region
        finally:
            os.close(fd)


def remove(name: str, inode: int | None = None) -> None:
    """Given an inode, only if the name is still that file's."""
    with _in_folder() as where:
        if inode in (None, os.stat(name, dir_fd=where, follow_symlinks=False).st_ino):
            os.unlink(name, dir_fd=where)


@contextlib.contextmanager
def _in_folder() -> Iterator[int]:
    """Anyone may make a name in /dev/shm, so one that is there must prove to be ours alone."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder(), 0o700)
        os.chmod(folder(), 0o700)
    fd = os.open(folder(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        found = os.fstat(fd)
        if found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise OSError(errno.EACCES, f"{folder()} is another user's, or open to others")
        yield fd
    finally:
        os.close(fd)


def _region(fd: int, pages: Pages) -> Region:
    region = Region.of(pages)
    region.inode = os.fstat(fd).st_ino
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
        "this container's memory limit": _cgroup.available_bytes(),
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
