"""KvikIO, at the best of its settings."""

import importlib
import itertools
import statistics
import weakref
from typing import Any, NamedTuple

from gpuio.cli.bench._fixture import GiB, MiB, Rig

THREADS = (2, 4, 8, 16, 32)
TASK_BYTES = (1 * MiB, 2 * MiB, 4 * MiB, 16 * MiB)
FINALISTS = 4


class Tuning(NamedTuple):
    threads: int
    task_bytes: int

    def __str__(self) -> str:
        return f"KvikIO, {self.threads} threads, {self.task_bytes // MiB} MiB tasks"

    def apply(self) -> None:
        kvikio().defaults.set({"num_threads": self.threads, "task_size": self.task_bytes})


_best: weakref.WeakKeyDictionary[Rig, Tuning] = weakref.WeakKeyDictionary()


def kvikio() -> Any:
    importlib.import_module("kvikio.defaults")
    return importlib.import_module("kvikio")


async def tune(rig: Rig) -> Tuning:
    """Apply the settings that read the warm file fastest. They are searched for once."""
    if rig not in _best:
        with kvikio().CuFile(rig.path) as file:

            async def rate(tuning: Tuning, buffer: Any, runs: int) -> float:
                tuning.apply()
                file.read(buffer[: 2 * tuning.threads * tuning.task_bytes])  # new threads are cold
                read = rig.filling(buffer, lambda: file.read(buffer))
                return statistics.median([await read() for _ in range(runs)])

            tunings = itertools.starmap(Tuning, itertools.product(THREADS, TASK_BYTES))
            heats = {tuning: await rate(tuning, rig.big[:GiB], 1) for tuning in tunings}
            finalists = sorted(heats, key=heats.__getitem__)[-FINALISTS:]
            _best[rig] = max([(await rate(tuning, rig.big, 3), tuning) for tuning in finalists])[1]
    _best[rig].apply()
    return _best[rig]
