"""Runs the probes side by side, each in a process of its own.

A broken driver or a dead mount hangs its caller, and cuFile may abort it, but the doctor must still
answer. A separate process can also be kept from leaving logs and caches on the disk.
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

from gpuio.cli.doctor._findings import Facts, ProbeResults
from gpuio.cli.doctor._probes import PROBES, PROBES_WITH_ARGS, ProbeArgs

CHILD_PROGRAM = "from gpuio.cli.doctor._isolation import child_main; child_main()"
GPU_IN_USE = "DEVICE_UNAVAILABLE"
"""A GPU in exclusive mode allows one process at a time. A probe that gets this error is run again
after the others have ended.
"""
LOG_TAIL_LINES = 20
LOG_TAIL_BYTES = 1 << 16
KILL_TIMEOUT_S = 1.0
PR_SET_PDEATHSIG = 1
MFD_CLOEXEC = 1


def run(probes: Iterable[str], args: ProbeArgs, timeout_s: float) -> ProbeResults:
    """Run the probes and return their results. Raise ValueError if one finds `args` invalid."""
    deadline = time.monotonic() + timeout_s
    with contextlib.ExitStack() as stack:
        children = {name: _ProbeProcess(stack, name, args) for name in probes}
        results = {name: child.result(deadline, timeout_s) for name, child in children.items()}
        for name, result in results.items():
            if GPU_IN_USE in json.dumps(result):
                results[name] = _ProbeProcess(stack, name, args).result(deadline, timeout_s)
    for result in results.values():
        if "bad_argument" in result:
            raise ValueError(result["bad_argument"])
    return results


def child_main() -> None:
    """Run one probe, in the child. Write each of its facts at once, as a line of JSON."""
    name, args, fd, parent = json.loads(sys.argv[1])
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # The parent died before the prctl took effect.
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(fd, "w") as output:
        try:
            for facts in PROBES[name](ProbeArgs(*args)):
                print(json.dumps(facts), file=output, flush=True)
        except ValueError as error:
            kind = "bad_argument" if name in PROBES_WITH_ARGS else "failure"
            print(json.dumps({kind: str(error)}), file=output)
    sys.stdout.flush()
    os._exit(0)  # This skips the drivers' exit handlers, which could crash or hang.


def _memory_file() -> BinaryIO:
    libc = ctypes.CDLL(None, use_errno=True)  # The `os` module of conda's Python lacks this call.
    if (fd := libc.memfd_create(b"gpuio", MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # cuFile opens the log a second time, so every write must append.
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return open(fd, "a+b")


class _ProbeProcess:
    def __init__(self, stack: contextlib.ExitStack, name: str, args: ProbeArgs) -> None:
        self._output, self._log = (stack.enter_context(_memory_file()) for _ in range(2))
        environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "CUFILE_LOGFILE_PATH": "/proc/self/fd/2",  # The default is ./cufile.log.
            "CUDA_CACHE_DISABLE": "1",  # The cache is in ~/.nv.
        }
        fd = self._output.fileno()
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-B",
                "-P",
                "-c",
                CHILD_PROGRAM,
                json.dumps([name, args, fd, os.getpid()]),
            ],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[fd],
        )
        stack.callback(self._kill)

    def result(self, deadline: float, timeout_s: float) -> Facts:
        """Wait for the probe. Return the facts that it has written, its log, and any failure."""
        try:
            status: int | None = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
            self._kill()
        self._output.seek(0)
        result: Facts = {}
        for line in self._output.read().split(b"\n")[:-1]:
            result |= json.loads(line)
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, 0))
        log = [
            line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()
        ]
        result["log"] = log[-LOG_TAIL_LINES:]
        if status is None:
            result["failure"] = f"there was no answer in {timeout_s:g} s"
        elif status < 0:
            result["failure"] = f"the trial crashed ({signal.strsignal(-status)})"
        elif status:
            result["failure"] = f"the trial failed ({log[-1] if log else f'status {status}'})"
        return result

    def _kill(self) -> None:
        self._process.kill()
        # A process that waits for a dead mount may survive SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_TIMEOUT_S)
