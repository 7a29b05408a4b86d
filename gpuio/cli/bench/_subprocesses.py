"""Runs a row, or the other end of one, in a process of its own.

KvikIO leaves a stream behind for each thread that has called it, so the search for its best
settings leaves hundreds, which slow all later work on the default stream. A row that minds them
runs here, and measures gpuio before it searches.
"""

import asyncio
import contextlib
import multiprocessing
import os
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import gpuio
from gpuio.cli.bench._fixture import Rig, Settings
from gpuio.cli.bench._report import Results

Measure = Callable[[Rig, Results], Coroutine[Any, Any, None]]

ENDING_S = 10.0


async def in_new_process(
    measure: Measure, rig: Rig, results: Results, cores: int | None = None
) -> None:
    """The process is born on that many cores, as under taskset."""
    ours = os.sched_getaffinity(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        os.sched_setaffinity(0, sorted(ours)[:cores])
        try:
            child = pool.submit(_run, measure, rig.settings, results)
        finally:
            os.sched_setaffinity(0, ours)
        results.figures += (await asyncio.wrap_future(child)).figures


def _run(measure: Measure, settings: Settings, results: Results) -> Results:
    gpuio.run(measure(Rig(settings), results))
    return results


@contextlib.contextmanager
def companion(run: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    """A second process, which is given one end of a pipe, and is to end when that is closed."""
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    process = spawning.Process(target=run, args=(theirs, *arguments), daemon=True)
    with theirs:
        process.start()
    try:
        with ours:
            yield ours
    except EOFError:
        raise ChildProcessError("the other process failed: see above") from None
    finally:
        process.join(ENDING_S)
        process.kill()
