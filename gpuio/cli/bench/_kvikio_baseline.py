"""KvikIO as a peer, with the settings in which it is fastest on this machine.

KvikIO leaves a CUDA stream behind for each thread that has called it. The search for its best
settings therefore leaves hundreds, which slow all later work on the default stream. A row that is
sensitive to this measures gpuio before it starts that search.
"""

import asyncio
import contextlib
import importlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB

THREAD_COUNTS = (2, 4, 8, 16, 32)
TASK_BYTES = (1 * MiB, 2 * MiB, 4 * MiB, 16 * MiB)
FINALISTS = 4
"""Every setting gets one short run. This many of the fastest are then measured in full."""
CALLER_THREADS = 128
"""KvikIO's calls block, so this many threads make them on behalf of the event loop."""


class KvikioTuning(NamedTuple):
    threads: int
    task_bytes: int

    def __str__(self) -> str:
        return f"KvikIO, {self.threads} threads, {self.task_bytes // MiB} MiB tasks"

    def apply(self) -> None:
        kvikio().defaults.set({"num_threads": self.threads, "task_size": self.task_bytes})


def kvikio() -> Any:
    importlib.import_module("kvikio.defaults")
    return importlib.import_module("kvikio")


async def tune(fixture: BenchFixture) -> KvikioTuning:
    """Find the settings that read the warm file fastest, apply them and return them."""
    with kvikio().CuFile(fixture.path) as file:

        async def rate(tuning: KvikioTuning, buffer: Any, runs: int) -> float:
            tuning.apply()
            # A thread's first read is slow, so every new thread gets an untimed one.
            file.read(buffer[: 2 * tuning.threads * tuning.task_bytes])
            read = fixture.read_trial(buffer, lambda: file.read(buffer))
            return statistics.median([await read() for _ in range(runs)])

        tunings = itertools.starmap(KvikioTuning, itertools.product(THREAD_COUNTS, TASK_BYTES))
        first_rates = {tuning: await rate(tuning, fixture.buffer[:GiB], 1) for tuning in tunings}
        finalists = sorted(first_rates, key=first_rates.__getitem__)[-FINALISTS:]
        _, best = max([(await rate(tuning, fixture.buffer, 3), tuning) for tuning in finalists])
    best.apply()
    return best


@contextlib.contextmanager
def thread_pool(
    fixture: BenchFixture, threads: int = CALLER_THREADS
) -> Iterator[Callable[..., Any]]:
    """Yield a function that runs a blocking call on a thread that has the CUDA context."""
    loop, runtime = asyncio.get_running_loop(), fixture.xp.cuda.runtime
    with ThreadPoolExecutor(threads, initializer=runtime.free, initargs=(0,)) as pool:
        yield lambda *call: loop.run_in_executor(pool, *call)
