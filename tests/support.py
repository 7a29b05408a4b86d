"""What many tests share."""

import asyncio
import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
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


def threads_and_descriptors():
    """Return how many threads gpuio has, and how many descriptors the process has."""
    names = [thread.name for thread in threading.enumerate()]
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has just ended.
            names.append((task / "comm").read_text())
    return sum(name.startswith("gpuio") for name in names), len(os.listdir("/proc/self/fd"))
