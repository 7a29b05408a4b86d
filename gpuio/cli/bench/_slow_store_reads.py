"""Benchmarks of reads from a server on loopback that is as slow as S3."""

import contextlib
import functools
import importlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

import gpuio
from gpuio.cli.bench import _http_servers
from gpuio.cli.bench._fixture import BenchFixture, timed
from gpuio.cli.bench._http_servers import FIRST_BYTE_S, ServedObject
from gpuio.cli.bench._llama import llama
from gpuio.cli.bench._load_generator import measure_mixed_load
from gpuio.cli.bench._model_file import ModelFile
from gpuio.cli.bench._report import RowResults

COPIES = 4
"""The large object is the file this many times over, and the model has this many shards."""
SLOW_STORE_BAR, URGENT_BAR = 10, 1.2


@contextlib.contextmanager
def _slow_store(fixture: BenchFixture, objects: dict[str, ServedObject]) -> Iterator[str]:
    """Start the server that is like S3, and keep any proxy out of the way to it."""
    with (
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
        _http_servers.slow_store(fixture, objects) as url,
    ):
        yield url


async def from_slow_store(fixture: BenchFixture, results: RowResults) -> None:
    """Read a large object and load a model in four shards, from a server that is as slow as S3.

    The server is on loopback. It takes 30 ms to the first byte, and gives each connection 90 MB/s.
    Each run has a new context, so it includes connecting and finding the number of connections. The
    row needs four times `--size` of GPU memory.
    """
    model = llama(fixture)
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
    """Send urgent reads of 64 KiB by name beside large reads, to the server of `object-read`.

    No answer can take less than that server's 30 ms.
    """
    with _slow_store(fixture, {"/data": ServedObject(b"", fixture.size)}) as url:
        async with gpuio.Context() as ctx:

            def read(buffer: Any, offset: int) -> Any:
                return ctx.read(f"{url}/data", buffer, offset, priority="urgent")

            bulk = functools.partial(ctx.read, f"{url}/data", fixture.buffer)
            found = await measure_mixed_load(fixture, fixture.buffer, bulk, read, fixture.size)
    results.add("p50", found.p50_s, "ms")
    results.add("p99", found.p99_s, "ms")
    results.add("p99 / the server's latency", found.p99_s / FIRST_BYTE_S, "x", at_most=URGENT_BAR)
    results.add("bulk", found.bulk_rate, "GB/s")
