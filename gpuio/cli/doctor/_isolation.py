"""Runs each trial in a process of its own, side by side.

A broken driver or a dead mount hangs its caller, and cuFile may abort it; the doctor must answer
anyway. And what the libraries would leave on disk can be turned away for that process alone.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import BinaryIO

from gpuio.cli.doctor._findings import Facts, Outcomes
from gpuio.cli.doctor._probes import ASKED, TRIALS, Question

PROGRAM = "from gpuio.cli.doctor._isolation import answer; answer()"
TAKEN = "DEVICE_UNAVAILABLE"
"""A GPU in exclusive mode has one user at a time, so a trial that met this is run again, alone."""
LOG_LINES = 20
LOG_BYTES = 1 << 16
KILLED_S = 1.0
PR_SET_PDEATHSIG = 1
MFD_CLOEXEC = 1


def run(trials: Iterable[str], question: Question, timeout_s: float) -> Outcomes:
    """Raises ValueError if a trial finds the question at fault."""
    deadline = time.monotonic() + timeout_s
    with contextlib.ExitStack() as stack:
        children = {name: _Child(stack, name, question) for name in trials}
        outcomes = {name: child.outcome(deadline, timeout_s) for name, child in children.items()}
        for name, outcome in outcomes.items():
            if TAKEN in json.dumps(outcome):
                outcomes[name] = _Child(stack, name, question).outcome(deadline, timeout_s)
    for outcome in outcomes.values():
        if "mistake" in outcome:
            raise ValueError(outcome["mistake"])
    return outcomes


def answer() -> None:
    """The child's part. Each line of its answer adds to those before it."""
    name, question, fd, parent = json.loads(sys.argv[1])
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before the signal was asked for
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(fd, "w") as answers:
        try:
            for facts in TRIALS[name](Question(*question)):
                print(json.dumps(facts), file=answers, flush=True)
        except ValueError as error:
            kind = "mistake" if name in ASKED else "failure"
            print(json.dumps({kind: str(error)}), file=answers)
    sys.stdout.flush()
    os._exit(0)  # a driver's own clean-up could spoil a good answer


def _file_in_memory() -> BinaryIO:
    libc = ctypes.CDLL(None, use_errno=True)  # conda's `os` lacks the call
    if (fd := libc.memfd_create(b"gpuio", MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)  # as cuFile opens the log a second time
    return open(fd, "a+b")


class _Child:
    def __init__(self, stack: contextlib.ExitStack, name: str, question: Question) -> None:
        self._answers, self._log = (stack.enter_context(_file_in_memory()) for _ in range(2))
        environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "CUFILE_LOGFILE_PATH": "/proc/self/fd/2",  # or it drops cufile.log
            "CUDA_CACHE_DISABLE": "1",  # or compiled kernels go to ~/.nv
        }
        fd = self._answers.fileno()
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-B",
                "-P",
                "-c",
                PROGRAM,
                json.dumps([name, question, fd, os.getpid()]),
            ],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[fd],
        )
        stack.callback(self._end)

    def outcome(self, deadline: float, timeout_s: float) -> Facts:
        try:
            status: int | None = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
            self._end()
        self._answers.seek(0)
        outcome: Facts = {}
        for line in self._answers.read().split(b"\n")[:-1]:
            outcome |= json.loads(line)
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - LOG_BYTES, 0))
        log = [
            line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()
        ]
        outcome["log"] = log[-LOG_LINES:]
        if status is None:
            outcome["failure"] = f"there was no answer in {timeout_s:g} s"
        elif status < 0:
            outcome["failure"] = f"the trial crashed ({signal.strsignal(-status)})"
        elif status:
            outcome["failure"] = f"the trial failed ({log[-1] if log else f'status {status}'})"
        return outcome

    def _end(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a dead mount may keep it
            self._process.wait(KILLED_S)
