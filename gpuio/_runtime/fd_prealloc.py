"""Room for descriptors, made before any request needs it.

Linux doubles a process's table of them as it fills. If the process has threads, the call that
causes this sleeps for an RCU grace period, of 10 ms or so. In a burst of reads by name, that call
is the loop's.
"""

import contextlib
import functools
import os
import resource

from gpuio._runtime.thread_pool import run_in_thread

DESCRIPTORS = 4096
NEVER_OPEN = 2**31 - 1


def grow() -> None:
    """In the background, since only a call that needs the new room waits for it."""
    _grow_once(os.getpid())  # a forked child gets a small table again


@functools.cache
def _grow_once(pid: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    run_in_thread(_reach, min(limit, DESCRIPTORS) - 1)


def _reach(fd: int) -> None:
    with contextlib.suppress(OSError):
        os.dup2(NEVER_OPEN, fd)  # it grows the table, and then fails, so `fd` is left alone
