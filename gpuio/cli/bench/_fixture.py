"""The file that every row reads, and the check of what arrived."""

import functools
import importlib
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpuio
from gpuio.device._allocations import aligned

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
MIN_SIZE = 16 * MiB
WORD = 8
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # word i of the file is (i + 1) times this

Trial = Callable[[], Awaitable[float]]
"""Does some work once, checks it, and gives its rate."""


class Settings(NamedTuple):
    folder: Path
    size: int
    runs: int
    samples: int
    gpu: bool


class WrongBytesError(gpuio.Error):
    pass


def why_no_gpu() -> str | None:
    try:
        importlib.import_module("cupy").cuda.runtime.getDeviceCount()
        importlib.import_module("kvikio.defaults")
    except ImportError as error:
        return f"{error.name or 'CuPy'} is not installed (it comes with the extra cu12 or cu13)"
    except RuntimeError as error:
        return str(error)
    return None


class Rig:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.size = settings.size
        self.path = str(settings.folder / "data")
        self.xp: Any = importlib.import_module("cupy") if settings.gpu else np
        self.random = np.random.default_rng(0)

    @functools.cached_property
    def big(self) -> Any:
        """A buffer as large as the file."""
        return self.xp.empty(self.size, np.uint8) if self.settings.gpu else aligned(self.size)

    def make_file(self) -> None:
        with open(self.path, "wb") as file:
            for start in range(0, self.size // WORD, MIN_SIZE // WORD):
                file.write(_words(np, np.uint64(start), MIN_SIZE // WORD).data)
            file.flush()
            os.fsync(file.fileno())

    def warm(self) -> None:
        block = bytearray(MIN_SIZE)
        with open(self.path, "rb", buffering=0) as file:
            while file.readinto(block):
                pass

    def offsets(self, count: int, piece_bytes: int) -> Any:
        return self.random.integers(0, self.size // piece_bytes, count) * piece_bytes

    def wipe(self, buffer: Any) -> None:
        buffer.fill(0)
        if not isinstance(buffer, np.ndarray):
            self.settle()

    def settle(self) -> None:
        if self.settings.gpu:
            self.xp.cuda.get_current_stream().synchronize()

    def full_grid(self, threads: int) -> int:
        """How many blocks of that size the GPU can hold."""
        limits = self.xp.cuda.Device().attributes
        return int(limits["MultiProcessorCount"] * limits["MaxThreadsPerMultiProcessor"] // threads)

    def blocking_context(self, **options: Any) -> gpuio.Context:
        device = "cuda" if self.settings.gpu else "cpu"
        return gpuio.Context(blocking=True, device=device, **options)

    def verify(self, rows: Any, offsets: Any) -> None:
        """Each row must hold the file's bytes from its offset on."""
        xp, words = self.xp, rows.view(np.uint64)
        firsts = xp.asarray(np.asarray(offsets, np.uint64) // np.uint64(WORD))[:, None]
        step = max((64 * MiB if xp is np else 512 * MiB) // rows.shape[1], 1)
        for at in range(0, len(rows), step):
            expected = _words(xp, firsts[at : at + step], words.shape[1])
            if not (xp.asarray(words[at : at + step]) == expected).all():
                raise WrongBytesError("the bytes that arrived are not the file's")

    def verify_start(self, buffer: Any) -> None:
        """The buffer must hold the start of the file."""
        self.verify(buffer.reshape(-1, MiB), np.arange(0, buffer.size, MiB))

    def filling(self, buffer: Any, read: Callable[[], Any]) -> Trial:
        """The trial of a call, which may be awaitable, that reads the start of the file."""

        async def trial() -> float:
            self.wipe(buffer)
            seconds = await timed(read)
            self.verify_start(buffer)
            return float(buffer.size / seconds)

        return trial

    async def fastest(self, trials: list[Trial]) -> Trial:
        rates = [await trial() for trial in trials]
        return trials[rates.index(max(rates))]

    async def medians(self, trials: Mapping[str, Trial]) -> dict[str, float]:
        """After a run to warm up, the trials take turns, so that drift falls on all alike."""
        rounds = [
            {name: await trial() for name, trial in trials.items()}
            for _ in range(1 + self.settings.runs)
        ]
        return {name: statistics.median(rates[name] for rates in rounds[1:]) for name in trials}


async def timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    if isinstance(outcome := work(), Awaitable):
        await outcome
    return time.perf_counter() - began


def _words(xp: Any, first: Any, count: int) -> Any:
    return (first + xp.arange(1, count + 1, dtype=np.uint64)) * MULTIPLIER
