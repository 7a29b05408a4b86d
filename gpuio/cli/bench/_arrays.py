"""Rows S to V: on-demand arrays, indexed as applications do, in a blocking context."""

import contextlib
import errno
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _aio_baseline
from gpuio.cli.bench._disk import evict, nvme, resident_share
from gpuio.cli.bench._fixture import WORD, GiB, KiB, MiB, Rig, Trial, timed
from gpuio.cli.bench._latency import SPIN
from gpuio.cli.bench._report import Results
from gpuio.device._allocations import aligned

IDS = 65536
TIMES_MEMMAP = {512: 3, 4 * KiB: 10}  # the bars, for each size of a row
CACHED_CALLS = 20
QUEUES = ((1, 32), (1, 256), (4, 128))  # threads, and the depth of each
SCAN_BYTES, WINDOW_BYTES = 2 * GiB, 16 * MiB


async def warm_rows(rig: Rig, results: Results) -> None:
    with rig.blocking_context() as ctx:
        for nbytes, bar in TIMES_MEMMAP.items():
            mapped = np.memmap(rig.path, np.uint64, "r").reshape(-1, nbytes // WORD)
            with ctx.array(rig.path, mapped.shape, np.uint64) as data:
                peer = functools.partial(_from_memmap, rig, mapped)
                trials = {
                    "gpuio": _lookups(rig, nbytes, data.__getitem__, lambda: _empty_cache(data)),
                    "peer": _lookups(rig, nbytes, peer, lambda: None),
                }
                rates = await rig.medians(trials)
            _compare(results, nbytes, rates, "cupy.asarray(memmap[ids])", "x", bar)


async def cached_rows(rig: Rig, results: Results) -> None:
    with rig.blocking_context(cache_bytes=rig.size * 3 // 2) as ctx:
        ctx.read(rig.path, rig.big)
        for nbytes in TIMES_MEMMAP:
            table = rig.big.view(np.uint64).reshape(-1, nbytes // WORD)
            with ctx.array(rig.path, table.shape, np.uint64) as data:
                data.prefetch(0, len(data)).result()
                trials = {
                    "gpuio": _resident_lookups(rig, nbytes, data),
                    "peer": _resident_lookups(rig, nbytes, table),
                    "gpuio, busy": _resident_lookups(rig, nbytes, data, computed=True),
                    "peer, busy": _resident_lookups(rig, nbytes, table, computed=True),
                }
                rates = await rig.medians(trials)
            _compare(results, nbytes, rates, "table[ids], resident", "%", 50)
            share = rates["gpuio, busy"] / rates["peer, busy"]
            results.add(f"{nbytes} B: the same, with ids that a kernel is still making", share, "%")
        counts = ctx.stats()["cache"]
    results.add("not cached", counts["misses"] / max(counts["hits"], 1), "%", at_most=0)


async def cold_rows(rig: Rig, results: Results) -> None:
    resident: list[float] = []

    def chill() -> None:
        _empty_cache(data)
        evict(rig.path)
        resident.append(resident_share(rig.path))

    with contextlib.ExitStack() as stack:
        ctx = stack.enter_context(rig.blocking_context())
        readers = [
            stack.enter_context(contextlib.closing(_aio_baseline.Reader(*q))) for q in QUEUES
        ]
        for nbytes in TIMES_MEMMAP:
            with ctx.array(nvme(rig.path), (rig.size // nbytes, nbytes // WORD), np.uint64) as data:
                chill()
                disk = await rig.fastest([_direct_reads(rig, nbytes, one) for one in readers])
                ours = _lookups(rig, nbytes, data.__getitem__, chill)
                rates = await rig.medians({"gpuio": ours, "peer": disk})
            _compare(results, nbytes, rates, "the disk's random reads", "%", 80, "k/s")
    results.add("still in memory before a cold read", max(resident), "%", at_most=0)


async def cold_scan(rig: Rig, results: Results) -> None:
    nbytes = min(rig.size, SCAN_BYTES)
    window = min(WINDOW_BYTES, nbytes // 4)
    whole, compute = rig.big[:nbytes], computing(rig)

    async def read() -> float:
        evict(rig.path)
        return await rig.filling(whole, lambda: ctx.read(source, whole))()

    async def scan(step_s: float) -> float:
        _empty_cache(data)
        evict(rig.path)
        windows, began = [], time.perf_counter()
        for start in range(0, nbytes, window):
            windows.append(data[start : start + window])
            compute(step_s)
        rig.settle()
        seconds = time.perf_counter() - began
        for index, part in enumerate(windows):
            rig.verify(part.reshape(1, -1), [index * window])
        return nbytes / seconds

    async def overlapped() -> float:
        """A disk's rate drifts, so each run is set against the IO just before it."""
        rates.append(rate := max(await read(), await scan(0)))
        return rate / await scan(window / rate)

    for name, source in (("nvme://", nvme(rig.path)), ("a path", rig.path)):
        rates: list[float] = []
        with rig.blocking_context() as ctx, ctx.array(source, nbytes) as data:
            ratio = (await rig.medians({name: overlapped}))[name]
        results.add(f"{name}: the IO alone", float(np.median(rates[1:])), "GB/s")
        results.add(f"{name}: time with compute / IO alone", ratio, "x", at_most=1.2)


def _empty_cache(data: gpuio.Array) -> None:
    data.invalidate()
    data[[0]]  # which waits for that


def _offsets(rig: Rig, nbytes: int) -> Any:
    """A small file gets fewer, or most would repeat."""
    return rig.offsets(min(IDS, rig.size // (16 * KiB)), nbytes)


def _lookups(
    rig: Rig, nbytes: int, look_up: Callable[[Any], Any], prepare: Callable[[], None]
) -> Trial:
    async def trial() -> float:
        ids = (offsets := _offsets(rig, nbytes)) // nbytes
        prepare()
        began = time.perf_counter()
        rows = look_up(ids)
        seconds = time.perf_counter() - began
        rig.verify(rows.view(np.uint8), offsets)
        return len(ids) / seconds

    return trial


def _from_memmap(rig: Rig, mapped: Any, ids: Any) -> Any:
    rows = rig.xp.asarray(mapped[ids])
    rig.settle()
    return rows


def _resident_lookups(rig: Rig, nbytes: int, table: Any, computed: bool = False) -> Trial:
    """With one wait at the end, so a resident array's kernels queue up."""

    async def trial() -> float:
        offsets = [_offsets(rig, nbytes) for _ in range(CACHED_CALLS)]
        keys = [rig.xp.asarray(each // nbytes) for each in offsets]
        rig.settle()
        began = time.perf_counter()
        gathered = [table[ids + 0 if computed else ids] for ids in keys]
        rig.settle()
        seconds = time.perf_counter() - began
        for rows, each in zip(gathered, offsets, strict=True):
            rig.verify(rows.view(np.uint8), each)
        return sum(map(len, keys)) / seconds

    return trial


def _direct_reads(rig: Rig, nbytes: int, reader: _aio_baseline.Reader) -> Trial:
    """In the order of the file, and of whole sectors where those are larger than a row."""
    try:
        reader.read(rig.path, aligned(nbytes).reshape(1, -1), nbytes)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        nbytes = 4 * KiB
    memory = aligned(IDS * nbytes).reshape(IDS, -1)

    async def trial() -> float:
        offsets = np.sort(_offsets(rig, nbytes))
        rig.wipe(rows := memory[: len(offsets)])
        seconds = await timed(lambda: reader.read(rig.path, rows, offsets))
        rig.verify(rows, offsets)
        return len(offsets) / seconds

    return trial


def computing(rig: Rig) -> Callable[[float], None]:
    """A kernel on the current stream; or without a GPU, a sleep."""
    if not rig.settings.gpu:
        return time.sleep
    kernel = rig.xp.RawKernel(SPIN, "spin")
    blocks = rig.xp.cuda.Device().attributes["MultiProcessorCount"]
    return lambda seconds: kernel((blocks,), (256,), (np.uint64(seconds * 1e9),))


def _compare(
    results: Results,
    nbytes: int,
    rates: dict[str, float],
    peer: str,
    unit: str,
    bar: float,
    rate_unit: str = "M/s",
) -> None:
    results.add(f"{nbytes} B: gpuio", rates["gpuio"], rate_unit)
    results.add(f"{nbytes} B: {peer}", rates["peer"], rate_unit)
    results.add(f"{nbytes} B: gpuio / that", rates["gpuio"] / rates["peer"], unit, at_least=bar)
