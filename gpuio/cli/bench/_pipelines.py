"""Rows Z4 to Z6: streams and batches of the warm file."""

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
from gpuio.cli.bench._arrays import computing
from gpuio.cli.bench._fixture import MULTIPLIER, WORD, KiB, MiB, Rig, WrongBytesError
from gpuio.cli.bench._report import Results

CHUNK_BYTES = 64 * MiB
ROW_BYTES, BATCH_ROWS = 4 * KiB, 256
UNTIMED_BATCHES, TIMED_BATCHES = 128, 1024
WORKERS = (2, 4, 8, 16)


async def _consume(rig: Rig, ctx: gpuio.Context, compute: Any = None) -> None:
    """Each chunk is copied to where it can be checked, and dropped."""
    async for chunk in ctx.stream(rig.path, chunk_bytes=min(CHUNK_BYTES, rig.size // 8)):
        rig.big[chunk.offset : chunk.offset + chunk.data.size] = chunk.data
        if compute:
            compute(chunk.data.size)
    rig.settle()


def _context(rig: Rig) -> gpuio.Context:
    return gpuio.Context(device="cuda" if rig.settings.gpu else "cpu")


async def beside_compute(rig: Rig, results: Results) -> None:
    compute, rates = computing(rig), []

    async def overlapped() -> float:
        """Each run is set against the IO just before it."""
        read = rig.filling(rig.big, lambda: ctx.read(rig.path, rig.big))
        rates.append(
            rate := max(await read(), await rig.filling(rig.big, lambda: _consume(rig, ctx))())
        )
        busy = functools.partial(_consume, rig, ctx, lambda nbytes: compute(nbytes / rate))
        return rate / await rig.filling(rig.big, busy)()

    async with _context(rig) as ctx:
        ratio = (await rig.medians({"": overlapped}))[""]
    results.add("the IO alone", float(np.median(rates[1:])), "GB/s")
    results.add("time with compute / IO alone", ratio, "x", at_most=1.1)


async def three_streams(rig: Rig, results: Results) -> None:
    async def together(running: int, stalled: int) -> float:
        idle = [
            aiter(ctx.stream(rig.path, chunk_bytes=min(CHUNK_BYTES, rig.size // 8)))
            for _ in range(stalled)
        ]

        def consume() -> Any:
            return asyncio.gather(*(_consume(rig, ctx) for _ in range(running)), *map(anext, idle))

        return running * await rig.filling(rig.big, consume)()

    cases = {"one": (1, 0), "three": (3, 0), "three, of which one stalls": (2, 1)}
    async with _context(rig) as ctx:
        rates = await rig.medians(
            {name: functools.partial(together, *case) for name, case in cases.items()}
        )
    results.add("one", one := rates.pop("one"), "GB/s")
    for name, rate in rates.items():
        results.add(f"{name} / one", rate / one, "%", at_least=90)


class _Rows:
    """A dataset over a memmap, as PyTorch's users write it."""

    def __init__(self, path: str) -> None:
        self._rows = np.memmap(path, np.int64, "r").reshape(-1, ROW_BYTES // WORD)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> Any:
        """A whole batch at a time, which is several times as fast as a row."""
        return np.asarray(self._rows[rows])


async def shuffled(rig: Rig, results: Results) -> None:
    torch: Any = importlib.import_module("torch")
    device, dataset = "cuda:0" if rig.settings.gpu else "cpu", _Rows(rig.path)
    untimed = min(UNTIMED_BATCHES, len(dataset) // BATCH_ROWS // 4)
    count = min(TIMED_BATCHES, len(dataset) // BATCH_ROWS - untimed)

    async def rate_of(source: Iterable[Any]) -> float:
        """Once it is under way, so that the start of workers does not count."""
        on_device = (batch.to(device, non_blocking=True) for batch in source)
        for _ in range(untimed):
            next(on_device)
        began = time.perf_counter()
        kept = list(itertools.islice(on_device, count))
        if rig.settings.gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        _verify(rig, rig.xp.asarray(torch.cat(kept)))
        return count * BATCH_ROWS / seconds

    def loader(workers: int) -> Any:
        data = torch.utils.data
        order = torch.randperm(len(dataset))[: (untimed + count) * BATCH_ROWS].numpy()
        with warnings.catch_warnings(action="ignore"):  # of more workers than cores
            return data.DataLoader(
                dataset,
                batch_size=None,
                sampler=list(order.reshape(-1, BATCH_ROWS)),
                num_workers=workers,
                pin_memory=rig.settings.gpu,
                persistent_workers=True,
                multiprocessing_context="fork",
            )

    with rig.blocking_context() as ctx:
        array = ctx.array(rig.path, (len(dataset), ROW_BYTES // WORD), np.int64, framework="torch")
        epochs, cores = itertools.count(), len(os.sched_getaffinity(0))
        peers = {n: functools.partial(rate_of, loader(n)) for n in WORKERS if n <= max(cores, 2)}
        tried = {n: max(await trial(), await trial()) for n, trial in peers.items()}
        workers = max(tried, key=tried.__getitem__)
        peers = {workers: peers[workers]}

        def ours() -> Any:
            return rate_of(gpuio.batches(array, BATCH_ROWS, shuffle=True, epoch=next(epochs)))

        rates = await rig.medians({"gpuio": ours, "peer": peers[workers]})
    results.add("gpuio", rates["gpuio"], "M/s")
    results.add(f"a DataLoader with {workers} workers", rates["peer"], "M/s")
    results.add("gpuio / that", rates["gpuio"] / rates["peer"], "x", at_least=5)


def _verify(rig: Rig, rows: Any) -> None:
    """A row's first word tells which it is."""
    inverse = np.uint64(pow(int(MULTIPLIER), -1, 1 << 64))
    offsets = (np.array(rows[:, 0].tolist()).view(np.uint64) * inverse - np.uint64(1)) * np.uint64(
        WORD
    )
    if (
        len(np.unique(offsets)) < len(rows)
        or (offsets % ROW_BYTES).any()
        or offsets.max() >= rig.size
    ):
        raise WrongBytesError("the rows that arrived are not different rows of the file")
    rig.verify(rows.view(np.uint8), offsets)
