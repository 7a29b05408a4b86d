"""Benchmarks of token windows, on the warm file: over many shards, and in a DataLoader."""

import functools
import importlib
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._fixture import BenchFixture, MiB, WrongBytesError
from gpuio.cli.bench._report import RowResults

WINDOW, SHARDS, BATCH_ROWS = 2049, 256, 64
MAX_TOKEN_BYTES = 2048 * MiB
LOADER_BATCHES, LOADER_WORKERS = 256, (0, 2)
LOADER_ROW_WORDS = (128, 1024)
"""The rows in a DataLoader have this many int32."""


async def windows_over_shards(fixture: BenchFixture, results: RowResults) -> None:
    """Read a shuffled epoch of windows from 256 shards, and the same from one file.

    A window is 2,049 uint16, and a batch has 64. The data is up to 2 GiB, in the page cache. Whole
    epochs of `gpuio.batches` are timed, and the last batch of each is verified. The batches of
    shards are read in groups of up to 64 MiB, and those of the one file in groups of up to 16 MiB,
    which favours the shards.
    """
    count = min(fixture.size, MAX_TOKEN_BYTES) // (2 * WINDOW * SHARDS) * SHARDS
    windows = np.memmap(fixture.path, np.uint16, "r", shape=(count, WINDOW))
    numbers, epochs = np.arange(count), itertools.count()

    async def rate_of(array: Any) -> float:
        epoch = gpuio.batches(array, BATCH_ROWS, shuffle=True, epoch=(number := next(epochs)))
        started = time.perf_counter()
        for batch in epoch:  # noqa: B007
            pass
        fixture.synchronize()
        seconds = time.perf_counter() - started
        last = gpuio.batches(
            (array, numbers), BATCH_ROWS, shuffle=True, epoch=number, start=len(epoch) - 1
        )
        ((_, rows),) = last
        if not (batch == fixture.xp.asarray(windows[rows])).all():
            raise WrongBytesError("the windows that arrived are not the file's")
        return count / seconds

    with tempfile.TemporaryDirectory(dir=fixture.settings.folder) as folder:
        paths = [Path(folder, f"{number}.bin") for number in range(SHARDS)]
        for path, part in zip(paths, np.split(windows, SHARDS), strict=True):
            part.tofile(path)
        with fixture.blocking_context() as ctx:
            arrays = {
                "one file": ctx.array(fixture.path, count * WINDOW, np.uint16),
                f"{SHARDS} shards": ctx.array(paths, dtype=np.uint16),
            }
            rates = await fixture.median_rates(
                {name: functools.partial(rate_of, a.windows(WINDOW)) for name, a in arrays.items()}
            )
    for name, rate in rates.items():
        results.add(name, rate, "M/s")
    results.add(
        "shards / one file", rates[f"{SHARDS} shards"] / rates["one file"], "%", at_least=80
    )


class _RowByRow:
    """A dataset as users write it, which hides `__getitems__`."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Any:
        return self._rows[row]


async def in_a_dataloader(fixture: BenchFixture, results: RowResults) -> None:
    """Give a stock DataLoader an array on the host, and then an np.memmap of the same warm file.

    Batches have 64 random rows, of 512 B or 4 KiB, and there are 0 or 2 forked workers. Each of the
    two is the dataset *itself*, and is then indexed *row by row* from a Dataset that has only
    `__getitem__`. The time of 255 batches is taken, after a first one during which the workers
    start. The array checks its file at every call, as it does by default. The memmap checks
    nothing, and its rows are views, which only the DataLoader copies.
    """
    torch: Any = importlib.import_module("torch")
    count = max(results.scale(fixture, LOADER_BATCHES, "batches", 1024 * MiB), 2)

    async def rate_of(dataset: Any, workers: int, expected: Any) -> float:
        """Return the rows per second, leaving out the first batch, while workers start."""
        order = fixture.random.integers(0, len(dataset), count * BATCH_ROWS).tolist()
        # A row's process is spawned, and so by default would its workers be. Each would then get a
        # pickled copy of the memmap's values, and no mapping.
        start = "fork" if workers else None
        loader = torch.utils.data.DataLoader(
            dataset, BATCH_ROWS, sampler=order, num_workers=workers, multiprocessing_context=start
        )
        batch = next(batches := iter(loader))
        started = time.perf_counter()
        for batch in itertools.islice(batches, count - 1):  # noqa: B007
            pass
        seconds = time.perf_counter() - started
        if not np.array_equal(batch, expected[order[-BATCH_ROWS:]]):
            raise WrongBytesError("the rows that arrived are not the file's")
        return (len(order) - BATCH_ROWS) / seconds

    ways: dict[str, Callable[[Any], Any]] = {"itself": lambda rows: rows, "row by row": _RowByRow}
    # PyTorch warns of a memmap that is read-only, and of more workers than cores.
    with (
        gpuio.Context(blocking=True, device="cpu") as ctx,
        warnings.catch_warnings(action="ignore"),
    ):
        for words, workers in itertools.product(LOADER_ROW_WORDS, LOADER_WORKERS):
            mapped = np.memmap(fixture.path, np.int32, "r").reshape(-1, words)
            array = ctx.array(fixture.path, mapped.shape, np.int32)
            for way, wrap in ways.items():
                datasets = {"gpuio": wrap(array), "memmap": wrap(mapped)}
                rates = await fixture.median_rates(
                    {n: functools.partial(rate_of, d, workers, mapped) for n, d in datasets.items()}
                )
                case = f"{4 * words} B, {workers} workers, {way}"
                results.add(f"{case}: gpuio", rates["gpuio"], "M/s")
                results.add(f"{case}: np.memmap", rates["memmap"], "M/s")
                share = rates["gpuio"] / rates["memmap"]
                results.add(f"{case}: gpuio / that", share, "%", at_least=70)
