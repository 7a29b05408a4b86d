import contextlib
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest


def system(*command):
    """Run a command and return its output. Skip the test if this machine does not allow it."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


@pytest.fixture
def mount(tmp_path):
    """Return a function that mounts a file system for the test, and returns the mount point."""
    with contextlib.ExitStack() as stack:

        def mount(*arguments):
            (point := tmp_path / "mount").mkdir()
            system("mount", *arguments, point)
            stack.callback(subprocess.run, ["umount", "--lazy", point], check=True)
            return point

        yield mount


@pytest.fixture(params=[512, 4096])
def loop_device(request, tmp_path):
    """A disk of 32 MiB with ext4 on it, which enforces the alignment of its sectors."""
    image = tmp_path / "image"
    system("truncate", "--size=32M", image)
    device = system("losetup", "--find", "--show", "--sector-size", request.param, image)
    system("mkfs.ext4", "-q", "-b", 4096, device)
    yield device
    subprocess.run(["losetup", "--detach", device], check=True)


@pytest.fixture
def slow(tmp_path, path):
    """A FUSE mount whose `file` holds `content`. Touch `flags / call` to hang that call."""
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs /dev/fuse")
    point, flags = tmp_path / "slow", tmp_path / "flags"
    point.mkdir()
    flags.mkdir()
    program = Path(__file__).with_name("slow_fs.py")
    with subprocess.Popen([sys.executable, program, point, path, flags]) as server:
        while not point.is_mount():
            assert server.poll() is None
            time.sleep(0.01)
        yield types.SimpleNamespace(file=point / "x", flags=flags)
        server.kill()
    subprocess.run(["umount", "--lazy", point], check=True)
