"""Which mount a path leads to, once its symlinks are followed.

A request must wait for the permits and the threads of its own mount, or one mount that hangs would
use up those of another. The answer serves only to choose them: the path that is opened is always
the one that was given.
"""

import os
import stat

from gpuio.transports.posix import MountTable

MAX_SYMLINKS = 40  # The kernel follows this many in one lookup.


def resolve_mount_point(path: str, mounts: MountTable) -> str:
    """Follow symlinks as far as the first mount that could hang, and return the mount point.

    This may block on a local disk, but it never waits for a daemon or a server.
    """
    resolved, symlinks = "", 0  # The path in `resolved` holds no symlink.
    remaining = path.split("/")[::-1]
    while remaining and symlinks <= MAX_SYMLINKS:
        name = remaining.pop()
        if name == "..":
            resolved = resolved.rpartition("/")[0]
        elif name not in ("", "."):
            child = f"{resolved}/{name}"
            if not mounts.is_local(mounts.point_of(child)):
                return mounts.point_of("/".join([child, *reversed(remaining)]))
            try:
                if not stat.S_ISLNK(os.lstat(child).st_mode):
                    resolved = child
                    continue
                link = os.readlink(child)
            except OSError:
                break
            resolved = "" if link.startswith("/") else resolved
            remaining += link.split("/")[::-1]
            symlinks += 1
    return mounts.point_of(resolved)
