"""Runs the command line as its users do."""

import contextlib
import os
import pty
import subprocess
import sys

from tests.support import ROOT

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def start(*arguments, cwd=None, environment=(), **options):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        **dict(environment),
    }
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    command = [sys.executable, "-m", "gpuio", *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=environment, **options)


def run(*arguments, seconds=100, **options):
    """Return the exit status, the standard output and the standard error."""
    with start(*arguments, **options) as process:
        output = process.communicate(timeout=seconds)
    return process.returncode, *output


def run_on_a_terminal(*arguments, **options):
    """Return all that the command printed to a pseudo-terminal."""
    ours, theirs = pty.openpty()
    terminal = {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""}
    with start(*arguments, stdout=theirs, stderr=theirs, environment=terminal, **options):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 1 << 16):
                shown += data
    os.close(ours)
    return shown.decode()
