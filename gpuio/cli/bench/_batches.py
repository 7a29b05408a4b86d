"""The benchmark of shuffled batches of the warm file."""

import functools
import importlib
import itertools
import os
import time
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._fixture import (
    PATTERN_MULTIPLIER,
    WORD_BYTES,
    BenchFixture,
    KiB,
    WrongBytesError,
)
from gpuio.cli.bench._report import RowResults

ROW_BYTES, BATCH_ROWS = 4 * KiB, 256
UNTIMED_BATCHES, TIMED_BATCHES = 128, 1024
DATALOADER_WORKERS = (2, 4, 8, 16)


class _MemmapDataset:
    """A dataset over a memmap, as users of PyTorch write it."""

    def __init__(self, path: str) -> None:
        self._rows = np.memmap(path, np.int64, "r").reshape(-1, ROW_BYTES // WORD_BYTES)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> Any:
        """Return a whole batch, which is several times as fast as a row at a time."""
        return np.asarray(self._rows[rows])


async def shuffled_batches(fixture: BenchFixture, results: RowResults) -> None:
    """Read shuffled batches of 256 warm rows of 4 KiB to the GPU, beside a `DataLoader`.

    The `DataLoader` pins its memory, takes a whole batch from a memmap at a time, and has the best
    of 2 to 16 workers. Both are timed over 1,024 batches, after 128.
    """
    torch: Any = importlib.import_module("torch")
    device, dataset = "cuda:0" if fixture.settings.gpu else "cpu", _MemmapDataset(fixture.path)
    untimed = min(UNTIMED_BATCHES, len(dataset) // BATCH_ROWS // 4)
    count = min(TIMED_BATCHES, len(dataset) // BATCH_ROWS - untimed)

    async def rate_of(source: Iterable[Any]) -> float:
        """Return the rows per second, leaving out the first batches, while workers start."""
        on_device = (batch.to(device, non_blocking=True) for batch in source)
        for _ in range(untimed):
            next(on_device)
        started = time.perf_counter()
        kept = list(itertools.islice(on_device, count))
        if fixture.settings.gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        _verify_rows(fixture, fixture.xp.asarray(torch.cat(kept)))
        return count * BATCH_ROWS / seconds

    def loader(workers: int) -> Any:
        data = torch.utils.data
        order = torch.randperm(len(dataset))[: (untimed + count) * BATCH_ROWS].numpy()
        # DataLoader warns if it has more workers than there are cores.
        with warnings.catch_warnings(action="ignore"):
            return data.DataLoader(
                dataset,
                batch_size=None,
                sampler=list(order.reshape(-1, BATCH_ROWS)),
                num_workers=workers,
                pin_memory=fixture.settings.gpu,
                persistent_workers=True,
                multiprocessing_context="fork",
            )

    with fixture.blocking_context() as ctx:
        array = ctx.array(
            fixture.path, (len(dataset), ROW_BYTES // WORD_BYTES), np.int64, framework="torch"
        )
        epochs, cores = itertools.count(), len(os.sched_getaffinity(0))
        peers = {
            n: functools.partial(rate_of, loader(n))
            for n in DATALOADER_WORKERS
            if n <= max(cores, 2)
        }
        tried = {n: max(await trial(), await trial()) for n, trial in peers.items()}
        workers = max(tried, key=tried.__getitem__)
        peers = {workers: peers[workers]}

        def ours() -> Any:
            return rate_of(gpuio.batches(array, BATCH_ROWS, shuffle=True, epoch=next(epochs)))

        rates = await fixture.median_rates({"gpuio": ours, "peer": peers[workers]})
    results.add("gpuio", rates["gpuio"], "M/s")
    results.add(f"a DataLoader with {workers} workers", rates["peer"], "M/s")
    results.add("gpuio / that", rates["gpuio"] / rates["peer"], "x", at_least=5)


def _verify_rows(fixture: BenchFixture, rows: Any) -> None:
    """Verify rows that came in an unknown order. The first word of each gives its offset."""
    inverse = np.uint64(pow(int(PATTERN_MULTIPLIER), -1, 1 << 64))
    offsets = (np.array(rows[:, 0].tolist()).view(np.uint64) * inverse - np.uint64(1)) * np.uint64(
        WORD_BYTES
    )
    if (
        len(np.unique(offsets)) < len(rows)
        or (offsets % ROW_BYTES).any()
        or offsets.max() >= fixture.size
    ):
        raise WrongBytesError("the rows that arrived are not different rows of the file")
    fixture.verify(rows.view(np.uint8), offsets)
