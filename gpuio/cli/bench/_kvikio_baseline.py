"""KvikIO as a peer, with the settings in which it is fastest on this machine."""

import importlib
import itertools
import statistics
import weakref
from typing import Any, NamedTuple

from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB

THREAD_COUNTS = (2, 4, 8, 16, 32)
TASK_BYTES = (1 * MiB, 2 * MiB, 4 * MiB, 16 * MiB)
FINALISTS = 4
"""Every setting gets one short run. This many of the fastest are then measured in full."""


class KvikioTuning(NamedTuple):
    threads: int
    task_bytes: int

    def __str__(self) -> str:
        return f"KvikIO, {self.threads} threads, {self.task_bytes // MiB} MiB tasks"

    def apply(self) -> None:
        kvikio().defaults.set({"num_threads": self.threads, "task_size": self.task_bytes})


_best_tuning: weakref.WeakKeyDictionary[BenchFixture, KvikioTuning] = weakref.WeakKeyDictionary()


def kvikio() -> Any:
    importlib.import_module("kvikio.defaults")
    return importlib.import_module("kvikio")


async def tune(fixture: BenchFixture) -> KvikioTuning:
    """Apply the settings that read the warm file fastest. The search runs once for a fixture."""
    if fixture not in _best_tuning:
        with kvikio().CuFile(fixture.path) as file:

            async def rate(tuning: KvikioTuning, buffer: Any, runs: int) -> float:
                tuning.apply()
                # A thread's first read is slow, so every new thread gets an untimed one.
                file.read(buffer[: 2 * tuning.threads * tuning.task_bytes])
                read = fixture.read_trial(buffer, lambda: file.read(buffer))
                return statistics.median([await read() for _ in range(runs)])

            tunings = itertools.starmap(KvikioTuning, itertools.product(THREAD_COUNTS, TASK_BYTES))
            first_rates = {
                tuning: await rate(tuning, fixture.buffer[:GiB], 1) for tuning in tunings
            }
            finalists = sorted(first_rates, key=first_rates.__getitem__)[-FINALISTS:]
            _best_tuning[fixture] = max(
                [(await rate(tuning, fixture.buffer, 3), tuning) for tuning in finalists]
            )[1]
    _best_tuning[fixture].apply()
    return _best_tuning[fixture]
