"""The temporary names of replacements, and the removal of those whose writer has died.

A writer holds a lock on its file for as long as the file has a temporary name. The kernel releases
that lock however the writer ends, so a file that can be locked is a leftover. That reasoning holds
only for a process that would see the writer's lock, and some network file systems keep locks within
one host. So each name ends in a checksum of its random part and of the *scope* in which its lock is
visible. A file is removed only by a process in that same scope. The checksum also keeps a user's
file from being taken for ours.

Everything here may block.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import itertools
import os
import re
import struct
import time
from collections.abc import Iterator

from gpuio.transports import Errands
from gpuio.transports.engine import _engine
from gpuio.transports.posix.mounts import Mount, Mounts

# A folder is listed again only after a pause that grows with its size. Listing so takes a fixed,
# small share of the time, however large the folder is and however often it is written to.
PAUSE_PER_ENTRY_S = 0.002
MIN_PAUSE_S = 0.05
PAUSE_WHILE_LISTING_S = 60.0
ENTRIES_AT_ONCE = 512
"""A write waits for this many entries to be checked. The rest are checked on another thread."""
MAX_FOLDERS = 4096
CLOSE_PATIENCE_S = 1.0
CREATE_ATTEMPTS = 3

_NAME = re.compile(r"\.gpuio-([0-9a-f]{16})[0-9a-f]{16}")
_LOCAL_DISK = "local disk"
"""The scope of a disk that one kernel mounts at a time. It lasts over a reboot."""
_LOCKED_OFFSET = 1 << 62  # far beyond the data, because SMB refuses IO on a locked range

# When each folder, by its device and inode, may be listed again. It is shared by all contexts, so
# that making a context for each write does not list the folder for each write.
_next_listing: dict[tuple[int, int], float] = {}


class Temporaries:
    """One transport's way to make temporary names, and to remove leftovers."""

    def __init__(self, mounts: Mounts) -> None:
        self._mounts = mounts
        self._listings = Errands(4)

    def create(self, folder: str, mode: int, direct: bool) -> tuple[_engine.File, str]:
        """Make a file under a temporary name. Gives the file and its path."""
        flags, scope = os.O_CREAT | os.O_EXCL | os.O_RDWR, self._scopes(folder)[0]
        for _ in range(CREATE_ATTEMPTS):
            path = _new_path(folder, scope)
            raw = _engine.open(os.fsencode(path), flags, mode, direct)
            try:
                # Until it is locked, another process may take it for a leftover.
                if _lock(raw.fd, fcntl.F_WRLCK) and os.path.lexists(path):
                    return raw, path
            except OSError:  # this file system has no locks
                _discard(raw, path)
                break
            _discard(raw, path)
        path = _new_path(folder, scope=None)
        return _engine.open(os.fsencode(path), flags, mode, direct), path

    def path_for(self, raw: _engine.File, folder: str) -> str:
        """Lock a file that has no name yet, and give a temporary path to link it to."""
        with contextlib.suppress(OSError):  # this file system has no locks
            if _lock(raw.fd, fcntl.F_WRLCK):
                return _new_path(folder, _LOCAL_DISK if raw.local else self._scopes(folder)[0])
        return _new_path(folder, scope=None)

    def remove_leftovers(self, folder: str, found: os.stat_result) -> None:
        """Unless this folder, whose status is `found`, has been listed lately. Never raises."""
        key, now = (found.st_dev, found.st_ino), time.monotonic()
        if now < _next_listing.get(key, 0):
            return
        if len(_next_listing) >= MAX_FOLDERS:
            _next_listing.clear()
        _next_listing[key] = now + PAUSE_WHILE_LISTING_S
        steps = self._check_entries(folder, key)
        if _take(steps, ENTRIES_AT_ONCE) == ENTRIES_AT_ONCE:
            self._listings.run(_take, steps, None)

    def close(self) -> None:
        self._listings.close()
        self._listings.join(CLOSE_PATIENCE_S)

    def _check_entries(self, folder: str, key: tuple[int, int]) -> Iterator[None]:
        """Yields after each entry."""
        count = 0
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            # The path that was given may stop leading to the folder while the listing goes on.
            stack.callback(os.close, fd := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            folder = f"/proc/self/fd/{fd}"
            scopes = functools.cache(lambda: self._scopes(folder))
            for entry in stack.enter_context(os.scandir(folder)):
                if _NAME.fullmatch(entry.name):
                    with contextlib.suppress(OSError):  # it is another user's, or has just gone
                        _remove_if_left_over(entry, scopes())
                count += 1
                yield
        _next_listing[key] = time.monotonic() + max(count * PAUSE_PER_ENTRY_S, MIN_PAUSE_S)

    def _scopes(self, folder: str) -> list[str]:
        """The scopes that this process's locks in a folder belong to, the widest first."""
        device = os.stat(folder).st_dev
        scopes = [f"device {device} of kernel {_boot_id()}"]
        mount = self._mounts.holding(os.path.realpath(folder))
        # The table may be out of date, or name a mount that another one covers.
        if mount and mount.number == f"{os.major(device)}:{os.minor(device)}":
            if self._mounts.is_local(mount.point):
                scopes.insert(0, _LOCAL_DISK)
            elif protocol := lock_protocol(mount):
                scopes.insert(0, protocol)
        return scopes


def lock_protocol(mount: Mount) -> str | None:
    """The protocol by which a server keeps this mount's locks, if one is known to."""
    options = set(mount.options)
    if mount.kind in ("nfs", "nfs4") and options & {"local_lock=none", "local_lock=flock"}:
        return "nfs"
    if mount.kind in ("cifs", "smb3") and "nobrl" not in options:
        return "smb"
    if mount.kind == "ceph" or (mount.kind == "lustre" and "flock" in options):
        return mount.kind
    return None


def unlock(raw: _engine.File) -> None:
    """For a file that has its final name. A forked child's descriptor would keep the lock."""
    with contextlib.suppress(OSError):
        _lock(raw.fd, fcntl.F_UNLCK)


def _remove_if_left_over(entry: os.DirEntry[str], scopes: list[str]) -> None:
    if not entry.is_file(follow_symlinks=False):
        return
    raw = _engine.open(os.fsencode(entry.path), os.O_RDONLY | os.O_NOFOLLOW, 0, False)
    with contextlib.closing(raw):
        if raw.local:  # which the mount table cannot tell of a btrfs subvolume
            scopes = [_LOCAL_DISK, *scopes]
        random_part = entry.name.removeprefix(".gpuio-")[:16]
        is_in_scope = any(entry.name == _name(random_part, scope) for scope in scopes)
        # The lock is held until the name is gone, so a writer that is only starting finds out.
        if is_in_scope and _lock(raw.fd, fcntl.F_RDLCK):
            os.unlink(entry.path)


def _new_path(folder: str, scope: str | None) -> str:
    """With no scope, the file is never taken for a leftover."""
    return os.path.join(folder, _name(os.urandom(8).hex(), scope or "unlocked"))


def _name(random_part: str, scope: str) -> str:
    checksum = hashlib.blake2b(f"gpuio 1 {random_part} {scope}".encode(), digest_size=8)
    return f".gpuio-{random_part}{checksum.hexdigest()}"


def _lock(fd: int, kind: int) -> bool:
    """False if another holds the lock. It belongs to the open file, and not to the process, so it
    also keeps out this process's other threads, and survives the closing of other descriptors."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, _LOCKED_OFFSET, 1, 0))
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


def _discard(raw: _engine.File, path: str) -> None:
    with contextlib.suppress(OSError):
        raw.close()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _take(steps: Iterator[None], most: int | None) -> int:
    """Take so many steps, or all. Gives how many there were."""
    return sum(1 for _ in itertools.islice(steps, most))


@functools.cache
def _boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read()
    except OSError:  # a sandbox hides it, so only this process is known to share our locks
        return os.urandom(16).hex()
