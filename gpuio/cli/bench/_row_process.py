"""Measures a row in a process of its own.

A row that crashes, hangs, runs out of memory or leaves the GPU in an error state then costs the run
nothing but that row. And no row's figures depend on the threads, streams and garbage of another.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Generator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import gpuio
from gpuio.cli.bench._fixture import BenchFixture, BenchSettings, region_uri
from gpuio.cli.bench._report import RowResults

RowFunction = Callable[[BenchFixture, RowResults], Coroutine[Any, Any, None]]

EXIT_TIMEOUT_S = 30.0
"""How long a process whose row is over may take to end, before it is killed."""
UNFINISHED = "the run was stopped before this row had finished"


def measure(
    title: str,
    function: RowFunction,
    settings: BenchSettings,
    timeout_s: float,
    cores: int | None = None,
) -> Generator[RowResults, None, None]:
    """Run a row, and yield its results so far after each figure, and once more at its end.

    Until the end, the results have the error `UNFINISHED`. When the generator ends or is closed,
    the row's process and all that it has started are gone.
    """
    spawn = multiprocessing.get_context("spawn")
    reader, writer = spawn.Pipe(duplex=False)
    process = spawn.Process(target=_run_row, args=(writer, title, function, settings))
    results, deadline = RowResults(title, error=UNFINISHED), time.monotonic() + timeout_s
    with reader:
        with writer:
            _start_on_cores(process, cores)
        try:
            while results.error == UNFINISHED:
                yield results
                if not reader.poll(max(deadline - time.monotonic(), 0)):
                    results.error = f"it took longer than --timeout, which is {timeout_s:g} s"
                    break
                try:
                    results = RowResults(**reader.recv())
                except EOFError:
                    process.join(EXIT_TIMEOUT_S)
                    results.error = _describe_exit(process.exitcode)
            else:
                process.join(EXIT_TIMEOUT_S)
            yield results
        finally:
            _kill_group(process)


def _start_on_cores(process: BaseProcess, cores: int | None) -> None:
    """Start the process so that it sees only `cores` cores, in its imports too."""
    ours = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(ours)[:cores])
    try:
        process.start()
    finally:
        os.sched_setaffinity(0, ours)


def _kill_group(process: BaseProcess) -> None:
    """Kill the process and its servers, and remove the region that it may then have left."""
    assert process.pid
    process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join(EXIT_TIMEOUT_S)
    if process.exitcode != 0:
        with gpuio.Context(blocking=True, device="cpu") as ctx, contextlib.suppress(OSError):
            ctx.remove(region_uri(process.pid))


def _describe_exit(status: int | None) -> str:
    if status is not None and status < 0:
        return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"its process ended early, with status {status}"


def _run_row(pipe: Connection, title: str, function: RowFunction, settings: BenchSettings) -> None:
    os.setpgid(0, 0)  # The servers that the row starts join this process group, and die with it.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.dup2(2, 1)  # What a peer prints must not get into the JSON.
    # A spawned process spawns its own children too, but a peer must start workers as it would
    # for its users.
    multiprocessing.set_start_method(None, force=True)

    results = RowResults(title, error=UNFINISHED, on_figure=lambda: pipe.send(results.as_json()))
    try:
        fixture = BenchFixture(settings)
        fixture.warm_page_cache()
        gpuio.run(function(fixture, results))
        results.error = None
    except Exception as error:
        traceback.print_exc()
        results.error = f"{type(error).__name__}: {error}"
    pipe.send(results.as_json())


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)
