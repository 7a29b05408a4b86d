"""Grows the process's table of descriptors before any request needs the room.

Linux doubles that table each time it fills. If the process has threads, the call that
causes this sleeps for an RCU grace period, of 10 ms or so. In a burst of reads by name, that call
would be on the event loop's thread.
"""

import contextlib
import functools
import os
import resource

from gpuio._runtime.fork import after_fork
from gpuio._runtime.thread_pool import run_in_thread

DESCRIPTORS = 4096
NEVER_OPEN = 2**31 - 1


@functools.cache
def grow() -> None:
    """Grow the table on another thread. Only a call that needs the new room waits for that."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    run_in_thread(_grow_to, min(limit, DESCRIPTORS) - 1)


def _grow_to(fd: int) -> None:
    with contextlib.suppress(OSError):
        os.dup2(NEVER_OPEN, fd)  # This grows the table and then fails, so `fd` is left alone.


after_fork(grow.cache_clear)  # A forked child gets a small table again.
