"""What many tests share."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
LONG_S = 1000  # No test lasts this long.
ROOT = Path(__file__).parents[1]
# A shell makes its background jobs ignore Ctrl-C, and their children inherit that.
HEED_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy()


def blank(*shape):
    return np.full(shape, 0xEE, np.uint8)


def same(left, right):
    """Unlike ==, this keeps pytest from printing megabytes."""
    return bytes(left) == bytes(right)


def evict(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)
    time.sleep(0.05)  # This lets the other thread begin its wait.


def run_python(program, *arguments, seconds=100, **environment):
    """Run a program in a fresh interpreter, which has no stand-in loaded. Return its output."""
    done = subprocess.run(
        [sys.executable, "-c", HEED_CTRL_C + textwrap.dedent(program), *map(str, arguments)],
        env={**os.environ, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    assert (done.returncode, done.stderr) == (0, ""), f"{done.returncode}: {done.stderr}"
    return done.stdout.strip()


def pass_deadlines(*contexts):
    """Bring forward to now every deadline in these contexts.

    A test gives a request `timeout=LONG_S`, waits until it has got far enough, and then calls this.
    On a busy machine, a short timeout could pass before that.
    """

    def expire(dispatcher):
        for op in [op for op in dispatcher.live if op.deadline < math.inf]:
            op.deadline = dispatcher.clock()
            dispatcher._on_deadline(op)

    for ctx in contexts:
        ctx._dispatcher.call(functools.partial(expire, ctx._dispatcher))


def set_stall_timeout(ctx, seconds):
    """Change that option, so that it is short only while the test holds something up."""
    ctx._dispatcher.options = dataclasses.replace(ctx._dispatcher.options, stall_timeout=seconds)


def open_files():
    """Return what each descriptor of this process leads to, by its number."""
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # The descriptor has just been closed.
            found[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return found


def is_open(path):
    """Return whether a descriptor leads to this path, or to one that starts with it."""
    return any(each.startswith(str(path)) for each in open_files().values())


def kernel_threads():
    """Return the name that the kernel has for each thread, by the thread's folder in /proc."""
    found = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has just ended.
            found[task] = (task / "comm").read_text().rstrip("\n")
    return found


def threads_and_descriptors():
    """Return how many threads gpuio has, and how many descriptors the process has."""
    names = [thread.name for thread in threading.enumerate()] + list(kernel_threads().values())
    return sum(name.startswith("gpuio") for name in names), len(os.listdir("/proc/self/fd"))
