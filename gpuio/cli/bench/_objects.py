"""Benchmarks of reads by HTTP, from servers on loopback. Without a GPU, they use host memory."""

import contextlib
import functools
import gc
import importlib
import itertools
import json
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import gpuio
from gpuio._base.cgroup import usable_cores
from gpuio.cli.bench import _http_servers, _kvikio_baseline, _models
from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB, Trial, timed
from gpuio.cli.bench._http_servers import FIRST_BYTE_S, ServedObject
from gpuio.cli.bench._load_generator import measure_mixed_load
from gpuio.cli.bench._model_file import ModelFile
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._subprocesses import in_new_process

COPIES = 4
"""The large object is the file this many times over, and the model has this many shards."""
KVIKIO_THREADS, KVIKIO_TASK_BYTES = (8, 16, 32), (4 * MiB, 16 * MiB, 64 * MiB)
KVIKIO_FINALISTS = 3
SLOW_STORE_BAR, URGENT_BAR = 10, 1.2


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
    """Read the whole file from nginx, beside KvikIO."""
    await in_new_process(functools.partial(_beside_kvikio, tls=False), fixture, results)


async def nginx_by_https(fixture: BenchFixture, results: RowResults) -> None:
    """The same under TLS."""
    await in_new_process(functools.partial(_beside_kvikio, tls=True), fixture, results)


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


@contextlib.contextmanager
def _slow_store(fixture: BenchFixture, objects: dict[str, ServedObject]) -> Iterator[str]:
    """Start the server that is like S3, and keep any proxy out of the way to it."""
    before = os.environ.get("no_proxy")
    os.environ["no_proxy"] = "127.0.0.1"
    try:
        with _http_servers.slow_store(fixture, objects) as url:
            yield url
    finally:
        del os.environ["no_proxy"]
        if before is not None:
            os.environ["no_proxy"] = before


async def from_slow_store(fixture: BenchFixture, results: RowResults) -> None:
    """Read a large object and load a sharded model, from a server like S3.

    Each run has a new context, so it includes connecting and finding the number of connections.
    """
    model = _models.llama(fixture)
    objects = {"/large": ServedObject(b"", COPIES * fixture.size), **_sharded(model)}
    with _slow_store(fixture, objects) as url:
        large = fixture.xp.empty((COPIES, fixture.size), np.uint8)

        async def read_object() -> float:
            fixture.clear(large)
            async with gpuio.Context() as ctx:
                seconds = await timed(lambda: ctx.read(f"{url}/large", large))
            for copy in large:
                fixture.verify_start(copy)
            return float(large.size / seconds)

        rates = await fixture.median_rates({f"an object of {large.size / 1e9:.1f} GB": read_object})
        large = None
        if fixture.settings.gpu:
            fixture.xp.get_default_memory_pool().free_all_blocks()
        name = f"a model of {COPIES * model.nbytes / 1e9:.1f} GB in {COPIES} shards"
        load = functools.partial(_load_model, model, f"{url}/model.safetensors.index.json")
        rates |= await fixture.median_rates({name: load})
    for key, rate in rates.items():
        results.add(key, rate, "GB/s", at_least=SLOW_STORE_BAR)


def _sharded(model: ModelFile) -> dict[str, ServedObject]:
    """Return an index and its shards. Each shard is the model, with a prefix to each name."""
    objects: dict[str, ServedObject] = {}
    files: dict[str, str] = {}
    for shard in range(COPIES):
        file = f"model-{shard + 1:05}-of-{COPIES:05}.safetensors"
        header = model.header(f"{shard}.")
        objects[f"/{file}"] = ServedObject(header, len(header) + model.nbytes)
        files |= {f"{shard}.{name}": file for name in model.tensors}
    index = json.dumps({"metadata": {}, "weight_map": files}).encode()
    return {**objects, "/model.safetensors.index.json": ServedObject(index, len(index))}


async def _load_model(model: ModelFile, url: str) -> float:
    if model.fixture.settings.gpu:  # A real load must get its memory from the driver too.
        importlib.import_module("torch").cuda.empty_cache()
    async with gpuio.Context() as ctx:
        started = time.perf_counter()
        tensors = await ctx.load(url, framework="torch", device=model.device)
        seconds = time.perf_counter() - started
    for shard in range(COPIES):
        model.verify({name: tensors.pop(f"{shard}.{name}") for name in model.tensors})
    return COPIES * model.nbytes / seconds


async def urgent_beside_slow_store(fixture: BenchFixture, results: RowResults) -> None:
    """Send urgent reads by name beside large reads, to a server like S3."""
    with _slow_store(fixture, {"/data": ServedObject(b"", fixture.size)}) as url:
        async with gpuio.Context() as ctx:

            def read(buffer: Any, offset: int) -> Any:
                return ctx.read(f"{url}/data", buffer, offset, priority="urgent")

            bulk = functools.partial(ctx.read, f"{url}/data", fixture.buffer)
            gc.collect()  # A collection of what earlier rows have left would delay many reads.
            found = await measure_mixed_load(fixture, fixture.buffer, bulk, read, fixture.size)
    results.add("p50", found.p50_s, "ms")
    results.add("p99", found.p99_s, "ms")
    results.add("p99 / the server's latency", found.p99_s / FIRST_BYTE_S, "x", at_most=URGENT_BAR)
    results.add("bulk", found.bulk_rate, "GB/s")
