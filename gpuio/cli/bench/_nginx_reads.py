"""Benchmarks of reads from nginx on loopback, beside KvikIO."""

import itertools
import os
import statistics
from typing import Any, NamedTuple

import gpuio
from gpuio._base.cgroup import usable_cores
from gpuio.cli.bench import _http_servers, _kvikio_baseline
from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB, Trial
from gpuio.cli.bench._report import RowResults

KVIKIO_THREADS, KVIKIO_TASK_BYTES = (8, 16, 32), (4 * MiB, 16 * MiB, 64 * MiB)
KVIKIO_FINALISTS = 3


class _RemoteTuning(NamedTuple):
    """Without `threads`, KvikIO uses its reactors, whose number is fixed for the process."""

    threads: int | None
    task_bytes: int

    def __str__(self) -> str:
        how = f"{self.threads} threads" if self.threads else "reactors"
        return f"KvikIO, {how}, {self.task_bytes // MiB} MiB tasks"

    def apply(self) -> None:
        kvikio = _kvikio_baseline.kvikio()
        backend = kvikio.RemoteIOBackend
        settings = {"remote_io_backend": backend.MULTI_POLL, "task_size": self.task_bytes}
        if self.threads:
            settings |= {"remote_io_backend": backend.EASY_THREADPOOL, "num_threads": self.threads}
        # A reactor takes no task that is longer than a bounce buffer.
        settings["bounce_buffer_size"] = 16 * MiB if self.threads else self.task_bytes
        kvikio.defaults.set(settings)


async def nginx_by_http(fixture: BenchFixture, results: RowResults) -> None:
    """Read the whole warm file from nginx on loopback, beside KvikIO.

    KvikIO has the best of 8 to 32 threads with tasks of 4 to 64 MiB, and of its reactors. gpuio's
    handle is opened before the clock starts, as KvikIO's file is. A read by name includes a request
    for the object's version.
    """
    await _beside_kvikio(fixture, results, tls=False)


async def nginx_by_https(fixture: BenchFixture, results: RowResults) -> None:
    """Read the whole warm file from nginx as `http-read` does, through TLS."""
    await _beside_kvikio(fixture, results, tls=True)


async def _beside_kvikio(fixture: BenchFixture, results: RowResults, tls: bool) -> None:
    with _http_servers.nginx(fixture, tls) as (url, certificate):
        # This process is the row's own.
        os.environ.pop("REQUESTS_CA_BUNDLE", None)
        os.environ.update(CURL_CA_BUNDLE=certificate, no_proxy="127.0.0.1")
        # The handle is opened before the clock starts, as KvikIO's file is. A read by name first
        # asks for the object's version.
        async with gpuio.Context() as ctx, ctx.open(url) as handle:
            on_handle = fixture.read_trial(fixture.buffer, lambda: handle.read(fixture.buffer))
            by_name = fixture.read_trial(fixture.buffer, lambda: ctx.read(url, fixture.buffer))
            await on_handle()
            name, peer = await _best_kvikio(fixture, url)
            # With three trials in a round, one of gpuio's would follow the other, and be warmer.
            rates = await fixture.median_rates({"gpuio, on a handle": on_handle, name: peer})
            named = await fixture.median_rates({"gpuio, by name": by_name, name: peer})
    for key, rate in (rates | {"gpuio, by name": named["gpuio, by name"]}).items():
        results.add(key, rate, "GB/s")
    ratio = rates["gpuio, on a handle"] / rates[name]
    results.add("gpuio on a handle / KvikIO", ratio, "x", at_least=1.05 if tls else 1)
    results.add("gpuio by name / KvikIO", named["gpuio, by name"] / named[name], "x")


async def _best_kvikio(fixture: BenchFixture, url: str) -> tuple[str, Trial]:
    """Apply the settings in which KvikIO reads this URL fastest, and return its trial."""
    kvikio = _kvikio_baseline.kvikio()
    kvikio.defaults.set("remote_io_num_reactors", usable_cores())
    kvikio.defaults.set("remote_io_max_concurrent_requests", 2 * usable_cores())
    file = kvikio.RemoteFile.open_http(url)

    async def rate(tuning: _RemoteTuning, buffer: Any, runs: int) -> float:
        tuning.apply()
        file.read(buffer)  # A new thread has yet to connect, and to pin its memory.
        read = fixture.read_trial(buffer, lambda: file.read(buffer))
        return statistics.median([await read() for _ in range(runs)])

    tunings = [
        *itertools.starmap(_RemoteTuning, itertools.product(KVIKIO_THREADS, KVIKIO_TASK_BYTES)),
        *(_RemoteTuning(None, task_bytes) for task_bytes in KVIKIO_TASK_BYTES[:2]),
    ]
    first_rates = {tuning: await rate(tuning, fixture.buffer[: 2 * GiB], 1) for tuning in tunings}
    finalists = sorted(first_rates, key=first_rates.__getitem__)[-KVIKIO_FINALISTS:]
    final_rates = {tuning: await rate(tuning, fixture.buffer, 2) for tuning in finalists}
    best = max(final_rates, key=final_rates.__getitem__)
    best.apply()
    return str(best), fixture.read_trial(fixture.buffer, lambda: file.read(fixture.buffer))
