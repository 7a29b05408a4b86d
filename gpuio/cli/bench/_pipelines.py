"""Benchmarks of streams and of batches, on the warm file."""

import asyncio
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
from gpuio.cli.bench._compute import make_compute_step
from gpuio.cli.bench._fixture import (
    PATTERN_MULTIPLIER,
    WORD_BYTES,
    BenchFixture,
    KiB,
    MiB,
    WrongBytesError,
)
from gpuio.cli.bench._report import RowResults

STREAM_CHUNK_BYTES = 64 * MiB
ROW_BYTES, BATCH_ROWS = 4 * KiB, 256
UNTIMED_BATCHES, TIMED_BATCHES = 128, 1024
DATALOADER_WORKERS = (2, 4, 8, 16)


async def _consume(fixture: BenchFixture, ctx: gpuio.Context, compute: Any = None) -> None:
    """Stream the file, and copy each chunk to the fixture's buffer so that it can be verified."""
    async for chunk in ctx.stream(
        fixture.path, chunk_bytes=min(STREAM_CHUNK_BYTES, fixture.size // 8)
    ):
        fixture.buffer[chunk.offset : chunk.offset + chunk.data.size] = chunk.data
        if compute:
            compute(chunk.data.size)
    fixture.synchronize()


def _context(fixture: BenchFixture) -> gpuio.Context:
    return gpuio.Context(device="cuda" if fixture.settings.gpu else "cpu")


async def stream_beside_compute(fixture: BenchFixture, results: RowResults) -> None:
    """Stream the file with as much compute as IO, which should overlap."""
    compute, rates = make_compute_step(fixture), []

    async def overlapped() -> float:
        """Return the time with compute over that of the IO alone, measured just before it."""
        read = fixture.read_trial(fixture.buffer, lambda: ctx.read(fixture.path, fixture.buffer))
        rates.append(
            rate := max(
                await read(),
                await fixture.read_trial(fixture.buffer, lambda: _consume(fixture, ctx))(),
            )
        )
        busy = functools.partial(_consume, fixture, ctx, lambda nbytes: compute(nbytes / rate))
        return rate / await fixture.read_trial(fixture.buffer, busy)()

    async with _context(fixture) as ctx:
        ratio = (await fixture.median_rates({"": overlapped}))[""]
    results.add("the IO alone", float(np.median(rates[1:])), "GB/s")
    results.add("time with compute / IO alone", ratio, "x", at_most=1.1)


async def three_streams(fixture: BenchFixture, results: RowResults) -> None:
    """Run three streams at once, and again with one whose consumer has stopped."""

    async def together(running: int, stalled: int) -> float:
        idle = [
            aiter(ctx.stream(fixture.path, chunk_bytes=min(STREAM_CHUNK_BYTES, fixture.size // 8)))
            for _ in range(stalled)
        ]

        def consume() -> Any:
            return asyncio.gather(
                *(_consume(fixture, ctx) for _ in range(running)), *map(anext, idle)
            )

        return running * await fixture.read_trial(fixture.buffer, consume)()

    cases = {"one": (1, 0), "three": (3, 0), "three, of which one stalls": (2, 1)}
    async with _context(fixture) as ctx:
        rates = await fixture.median_rates(
            {name: functools.partial(together, *case) for name, case in cases.items()}
        )
    results.add("one", one := rates.pop("one"), "GB/s")
    for name, rate in rates.items():
        results.add(f"{name} / one", rate / one, "%", at_least=90)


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
    """Read shuffled batches, beside a DataLoader with its best number of workers."""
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
