"""The file that every row reads, and the means to time a read and to verify its bytes."""

import importlib
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

import gpuio
from gpuio._base.caching import cached_property
from gpuio.device import aligned_empty

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
MIN_FILE_BYTES = 16 * MiB
WORD_BYTES = 8
PATTERN_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""Word `i` of the file is `i + 1` times this, so no two words are equal and none is zero."""

Trial = Callable[[], Awaitable[float]]
"""A function that does some work once, verifies the bytes, and returns the rate."""
Stopwatch = Callable[[Callable[[], Any]], Awaitable[float]]
"""`timed`, or a function like it that also does something else for as long as the work lasts."""


class StopwatchTrial(Protocol):
    """A trial that passes the work, and none of its own clearing or checking, to a stopwatch."""

    def __call__(self, stopwatch: Stopwatch = ..., /) -> Awaitable[float]: ...


class BenchSettings(NamedTuple):
    """What the command line asked for. A child process makes its own fixture from this."""

    folder: Path
    size: int
    runs: int
    """How many timed runs each rate is the median of."""
    samples: int
    """How many latencies each percentile is taken from."""
    gpu: bool


class WrongBytesError(gpuio.Error):
    """A trial ended with bytes that are not the file's, so its timing means nothing."""


def region_uri(pid: int | None = None) -> str:
    """Return the URI of the region that a row's process may make, by default of this process."""
    return f"mem://localhost/gpuio-bench-{pid or os.getpid()}"


def why_no_gpu() -> str | None:
    """Return why the rows that need a GPU cannot run, or None if they can."""
    try:
        importlib.import_module("cupy").cuda.runtime.getDeviceCount()
        importlib.import_module("kvikio.defaults")
    except ImportError as error:
        return f"{error.name or 'CuPy'} is not installed (it comes with the extra cu12 or cu13)"
    except RuntimeError as error:
        return str(error)
    return None


class BenchFixture:
    def __init__(self, settings: BenchSettings) -> None:
        self.settings = settings
        self.size = settings.size
        self.path = str(settings.folder / "data")
        self.xp: Any = importlib.import_module("cupy") if settings.gpu else np
        """The array module: CuPy if there is a GPU, and otherwise NumPy."""
        self.random = np.random.default_rng(0)

    @cached_property
    def buffer(self) -> Any:
        """A buffer as large as the file, on the GPU if there is one."""
        return self.xp.empty(self.size, np.uint8) if self.settings.gpu else aligned_empty(self.size)

    def on_host(self) -> "BenchFixture":
        """Return a fixture for the same file whose buffers are on the host."""
        return BenchFixture(self.settings._replace(gpu=False))

    def make_file(self) -> None:
        words = _pattern_words(np, np.uint64(0), MIN_FILE_BYTES // WORD_BYTES)
        step = words[-1]  # Each block's words exceed those of the block before by this much.
        with open(self.path, "wb") as file:
            for _ in range(self.size // MIN_FILE_BYTES):
                file.write(words.data)
                words += step
            file.flush()
            os.fsync(file.fileno())

    def warm_page_cache(self) -> None:
        block = bytearray(MIN_FILE_BYTES)
        with open(self.path, "rb", buffering=0) as file:
            while file.readinto(block):
                pass

    def random_offsets(self, count: int, piece_bytes: int) -> Any:
        """Return the offsets of random pieces of the file, each a multiple of `piece_bytes`."""
        return self.random.integers(0, self.size // piece_bytes, count) * piece_bytes

    def clear(self, buffer: Any) -> None:
        """Zero a buffer, so that a read that moves nothing cannot pass verification."""
        buffer.fill(0)
        if not isinstance(buffer, np.ndarray):
            self.synchronize()

    def synchronize(self) -> None:
        """Wait for the work on the current stream, if there is a GPU."""
        if self.settings.gpu:
            self.xp.cuda.get_current_stream().synchronize()

    def full_grid_blocks(self, threads: int) -> int:
        """Return how many blocks of `threads` threads the GPU can run at once."""
        limits = self.xp.cuda.Device().attributes
        return int(limits["MultiProcessorCount"] * limits["MaxThreadsPerMultiProcessor"] // threads)

    def blocking_context(self, **options: Any) -> gpuio.BlockingContext:
        device = "cuda" if self.settings.gpu else "cpu"
        ctx: gpuio.BlockingContext = gpuio.Context(blocking=True, device=device, **options)
        return ctx

    def pieces(self, offsets: Any, piece_bytes: int) -> Any:
        """Return what the file holds at each offset, as a row of words, without reading it."""
        first_words = self.xp.asarray(np.asarray(offsets, np.uint64) // np.uint64(WORD_BYTES))
        return _pattern_words(self.xp, first_words[:, None], piece_bytes // WORD_BYTES)

    def verify(self, rows: Any, offsets: Any) -> None:
        """Raise WrongBytesError unless each row holds the file's bytes from its offset on."""
        xp, words = self.xp, rows.view(np.uint64)
        step = max((64 * MiB if xp is np else 512 * MiB) // rows.shape[1], 1)
        for row in range(0, len(rows), step):
            expected = self.pieces(offsets[row : row + step], words.shape[1] * WORD_BYTES)
            if not (xp.asarray(words[row : row + step]) == expected).all():
                raise WrongBytesError("the bytes that arrived are not the file's")

    def verify_start(self, buffer: Any) -> None:
        """Raise WrongBytesError unless the buffer holds the start of the file."""
        self.verify(buffer.reshape(-1, MiB), np.arange(0, buffer.size, MiB))

    def read_trial(self, buffer: Any, read: Callable[[], Any]) -> Trial:
        """Make a trial of `read`, which fills `buffer` from the start of the file.

        `read` may block, or return an awaitable. The rate is in bytes per second.
        """

        async def trial() -> float:
            self.clear(buffer)
            seconds = await timed(read)
            self.verify_start(buffer)
            return float(buffer.size / seconds)

        return trial

    async def fastest(self, trials: Sequence[Trial]) -> Trial:
        """Run each trial once, and return the one that had the highest rate."""
        rates = [await trial() for trial in trials]
        return trials[rates.index(max(rates))]

    async def median_rates(self, trials: Mapping[str, Trial]) -> dict[str, float]:
        """Return each trial's median rate, leaving out a first round that warms up.

        The trials take turns, so that a drift in the machine's speed affects them all alike.
        """
        rounds = [
            {name: await trial() for name, trial in trials.items()}
            for _ in range(1 + self.settings.runs)
        ]
        return {name: statistics.median(rates[name] for rates in rounds[1:]) for name in trials}


async def timed(work: Callable[[], Any]) -> float:
    """Return the seconds taken to call `work`, and to await its result if that is awaitable."""
    started = time.perf_counter()
    if isinstance(result := work(), Awaitable):
        await result
    return time.perf_counter() - started


def _pattern_words(xp: Any, first: Any, count: int) -> Any:
    return (first + xp.arange(1, count + 1, dtype=np.uint64)) * PATTERN_MULTIPLIER
