"""Row J: the disk itself. The ceiling is plain direct IO from threads, at its best settings."""

import ctypes
import functools
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

import numpy as np

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._fixture import GiB, MiB, Rig, Trial, timed
from gpuio.cli.bench._report import Results
from gpuio.device._allocations import aligned

MAX_BYTES = GiB
EVICTIONS = 5
SHAPES = ((2, 16 * MiB), (8, 4 * MiB), (32, 1 * MiB))  # threads, and the bytes of each call


async def direct(rig: Rig, results: Results) -> None:
    nbytes = min(rig.size, MAX_BYTES)
    buffer, copy = rig.big[:nbytes], f"{rig.path}-copy"
    host = aligned(nbytes) if rig.settings.gpu else buffer
    resident: list[float] = []

    def cold(into: Any, read: Callable[[], Any]) -> Trial:
        async def trial() -> float:
            evict(rig.path)
            resident.append(resident_share(rig.path))
            return await rig.filling(into, read)()

        return trial

    def durable(write: Callable[[], Any]) -> Trial:
        async def trial() -> float:
            seconds = await timed(write)
            rig.wipe(host)
            plain_io(copy, host, False, *SHAPES[1])
            rig.verify_start(host)
            delete(copy)
            return nbytes / seconds

        return trial

    def plain(path: str, write: bool) -> list[Callable[[], None]]:
        return [functools.partial(plain_io, path, host, write, *shape) for shape in SHAPES]

    async with gpuio.Context() as ctx:
        reads = {
            "gpuio": cold(buffer, lambda: ctx.read(nvme(rig.path), buffer)),
            "direct IO": await rig.fastest([cold(host, read) for read in plain(rig.path, False)]),
        }
        writes = {
            "gpuio": durable(lambda: ctx.write(nvme(copy), buffer, durable=True)),
            "direct IO": await rig.fastest([durable(write) for write in plain(copy, True)]),
        }
        if rig.settings.gpu:
            reads["KvikIO"] = cold(buffer, lambda: _by_kvikio(rig.path, buffer, False))
            writes["KvikIO"] = durable(lambda: _by_kvikio(copy, buffer, True))
        for work, trials in (("cold read", reads), ("durable write", writes)):
            rates = await rig.medians(trials)
            for name, rate in rates.items():
                results.add(f"{work}: {name}", rate, "GB/s")
            share = rates["gpuio"] / rates["direct IO"]
            results.add(f"{work}: gpuio / direct IO", share, "%", at_least=90)
    results.add("still in memory before a cold read", max(resident), "%", at_most=0)


def plain_io(path: str, memory: Any, write: bool, threads: int, call_bytes: int) -> None:
    fd = os.open(path, os.O_DIRECT | (os.O_WRONLY | os.O_CREAT if write else os.O_RDONLY), 0o600)
    try:
        if write:
            os.posix_fallocate(fd, 0, memory.size)
        move = os.pwritev if write else os.preadv
        with ThreadPoolExecutor(threads) as pool:
            starts = range(0, memory.size, call_bytes)
            list(pool.map(lambda at: move(fd, [memory[at : at + call_bytes]], at), starts))
        if write:
            os.fsync(fd)
    finally:
        os.close(fd)


def _by_kvikio(path: str, buffer: Any, write: bool) -> None:
    kvikio = _kvikio_baseline.kvikio()
    settings = {"num_threads": 16, "task_size": 4 * MiB, "auto_direct_io_read": True}
    with kvikio.defaults.set(settings), kvikio.CuFile(path, "w" if write else "r") as file:
        if write:
            os.posix_fallocate(file.fileno(), 0, buffer.size)
            file.write(buffer)
            os.fsync(file.fileno())
        else:
            file.read(buffer)


def nvme(path: str) -> str:
    return f"nvme://{quote(os.fsencode(path))}"


def evict(path: str) -> None:
    """Pages that a read-ahead or another core has in hand survive a first try."""
    with open(path, "rb") as file:
        for _ in range(EVICTIONS):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if not resident_share(path):
                return
            time.sleep(0.02)


def resident_share(path: str) -> float:
    mapped = np.memmap(path, np.uint8, "r")
    flags = np.empty(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    if mincore(mapped.ctypes.data, mapped.size, flags.ctypes.data):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    return float(np.mean(flags & 1))


def delete(path: str) -> None:
    """And wait for the journal, so that the next trial does not."""
    os.unlink(path)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
