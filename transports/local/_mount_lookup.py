"""Which mount a path leads to, once its symlinks are followed.

A request must wait for its own mount's gate and threads, or one mount that hangs would use up
another's. The answer serves only for that: the path that is opened is always the one given.
"""

import os
import stat

from gpuio.transports.posix.mounts import Mounts

MAX_LINKS = 40  # as many as the kernel follows


def mount_behind(path: str, mounts: Mounts) -> str:
    """This may block, but it looks up nothing on a mount that needs a daemon or a server."""
    reached, links = "", 0  # what is reached holds no link
    ahead = path.split("/")[::-1]
    while ahead and links <= MAX_LINKS:
        name = ahead.pop()
        if name == "..":
            reached = reached.rpartition("/")[0]
        elif name not in ("", "."):
            step = f"{reached}/{name}"
            if not mounts.is_local(mounts.point_of(step)):
                return mounts.point_of("/".join([step, *reversed(ahead)]))
            try:
                if not stat.S_ISLNK(os.lstat(step).st_mode):
                    reached = step
                    continue
                target = os.readlink(step)
            except OSError:
                break
            reached = "" if target.startswith("/") else reached
            ahead += target.split("/")[::-1]
            links += 1
    return mounts.point_of(reached)
