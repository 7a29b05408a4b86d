"""The benchmark of a file on its disk. The ceiling is direct IO at its best settings."""

import functools
import os
from collections.abc import Callable
from typing import Any

import gpuio
from gpuio.cli.bench import _kvikio_baseline
from gpuio.cli.bench._direct_io import (
    DIRECT_IO_SETTINGS,
    cached_fraction,
    delete_and_sync,
    direct_io,
    evict,
    nvme_uri,
)
from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB, Trial, timed
from gpuio.cli.bench._report import RowResults
from gpuio.device import aligned_empty

MAX_DISK_BYTES = GiB


async def cold_read_and_durable_write(fixture: BenchFixture, results: RowResults) -> None:
    """Read 1 GiB of a cold file on `nvme://`, and write as much durably.

    The ceiling is plain direct IO from threads, at the best of three depths. With a GPU, KvikIO
    runs too, with 16 threads and tasks of 4 MiB.
    """
    nbytes = min(fixture.size, MAX_DISK_BYTES)
    buffer, copy = fixture.buffer[:nbytes], f"{fixture.path}-copy"
    host = aligned_empty(nbytes) if fixture.settings.gpu else buffer
    cached_fractions: list[float] = []

    def cold_trial(into: Any, read: Callable[[], Any]) -> Trial:
        async def trial() -> float:
            evict(fixture.path)
            cached_fractions.append(cached_fraction(fixture.path))
            return await fixture.read_trial(into, read)()

        return trial

    def durable_trial(write: Callable[[], Any]) -> Trial:
        async def trial() -> float:
            seconds = await timed(write)
            fixture.clear(host)
            direct_io(copy, host, False, *DIRECT_IO_SETTINGS[1])
            fixture.verify_start(host)
            delete_and_sync(copy)
            return nbytes / seconds

        return trial

    def direct_io_calls(path: str, write: bool) -> list[Callable[[], None]]:
        return [
            functools.partial(direct_io, path, host, write, *shape) for shape in DIRECT_IO_SETTINGS
        ]

    async with gpuio.Context() as ctx:
        reads = {
            "gpuio": cold_trial(buffer, lambda: ctx.read(nvme_uri(fixture.path), buffer)),
            "direct IO": await fixture.fastest(
                [cold_trial(host, read) for read in direct_io_calls(fixture.path, False)]
            ),
        }
        writes = {
            "gpuio": durable_trial(lambda: ctx.write(nvme_uri(copy), buffer, durable=True)),
            "direct IO": await fixture.fastest(
                [durable_trial(write) for write in direct_io_calls(copy, True)]
            ),
        }
        if fixture.settings.gpu:
            reads["KvikIO"] = cold_trial(buffer, lambda: _by_kvikio(fixture.path, buffer, False))
            writes["KvikIO"] = durable_trial(lambda: _by_kvikio(copy, buffer, True))
        for work, trials in (("cold read", reads), ("durable write", writes)):
            rates = await fixture.median_rates(trials)
            for name, rate in rates.items():
                results.add(f"{work}: {name}", rate, "GB/s")
            share = rates["gpuio"] / rates["direct IO"]
            results.add(f"{work}: gpuio / direct IO", share, "%", at_least=90)
    results.add("still in memory before a cold read", max(cached_fractions), "%", at_most=0)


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
